"""Writing chosen records unchanged, in the format that they came in."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tallylm.arrays import Array
from tallylm.corpus.outputs import open_output
from tallylm.corpus.writers import ParquetSink
from tallylm.errors import InputError, require
from tallylm.text.batches import Batch, Reading
from tallylm.text.rows import join_rows
from tallylm.text.sources import Source, format_of


def check_formats(sources: Sequence[Source], path: Path | None) -> None:
    formats = sorted({source.format for source in sources})
    require(
        len(formats) == 1,
        f"records keep their format, and these are {' and '.join(formats)}; give -o a folder",
    )
    named = path and format_of(path)
    require(
        named in (None, formats[0], *(format_of(source.path) for source in sources)),
        f"records stay in their own format, {formats[0]}, which {path} does not suit",
    )


class Copier:
    """One output. It takes its header or schema from the first batch."""

    def __init__(self, file: BinaryIO, reading: Reading, stack: ExitStack) -> None:
        self._file, self._stack = file, stack
        self._by_paragraph = reading.docs == "paragraph"
        is_utf8 = codecs.lookup(reading.encoding).name == "utf-8"
        self._encode = None if is_utf8 else codecs.getincrementalencoder(reading.encoding)().encode
        self._columns: Any = None
        self._parquet: ParquetSink | None = None
        self._missing = b""  # what the last record lacks before another can follow

    def add(self, batch: Batch, chosen: Array) -> None:
        self._check_columns(batch)
        if self._parquet:
            self._parquet.add(batch.table.filter(chosen))
        elif batch.raw is not None and chosen.any():
            data = join_rows([batch.raw[chosen]], int(chosen.sum())).data
            self._write(data)
            if self._by_paragraph and batch.records is None:
                ending = data[len(data.rstrip()) :]
                self._missing = b"\n" * max(0, 2 - ending.count(b"\n"))

    def _check_columns(self, batch: Batch) -> None:
        header = batch.header
        columns = (
            (header.names, header.separator) if header else getattr(batch.table, "schema", None)
        )
        if self._columns is None and columns is not None:
            self._columns = columns
            if header:
                self._write(header.raw)
            else:
                self._parquet = self._stack.enter_context(ParquetSink(self._file, columns))
        if columns != self._columns and batch.source:
            raise InputError(
                f"{batch.source.name} has other columns than the first file; give -o a folder"
            )

    def _write(self, data: bytes) -> None:
        for part in (self._missing, data):
            self._file.write(self._encode(part.decode()) if self._encode else part)
        self._missing = b"" if data.endswith(b"\n") else b"\n"


@contextmanager
def open_copier(path: Path | None, reading: Reading) -> Iterator[Copier]:
    with open_output(path) as file, ExitStack() as stack:
        yield Copier(file, reading, stack)
