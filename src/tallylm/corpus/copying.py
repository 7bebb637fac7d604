"""Writing chosen records unchanged, in the format that they came in."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from tallylm.arrays import Array
from tallylm.corpus.columnar import ColumnarSink
from tallylm.corpus.outputs import open_output
from tallylm.corpus.writers import JsonArray
from tallylm.errors import InputError, require
from tallylm.text.batches import Batch, Reading
from tallylm.text.jsonl import on_one_line
from tallylm.text.rows import join_rows
from tallylm.text.sources import Source, format_of, without_compression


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
    """One output. It takes its header, schema or JSON layout from the first batch."""

    def __init__(
        self, file: BinaryIO, path: Path | None, reading: Reading, stack: ExitStack
    ) -> None:
        self._file, self._path, self._stack = file, path, stack
        self._by_paragraph = reading.docs == "paragraph"
        is_utf8 = codecs.lookup(reading.encoding).name == "utf-8"
        self._encode = None if is_utf8 else codecs.getincrementalencoder(reading.encoding)().encode
        self._columns: Any = None
        self._sink: ColumnarSink | None = None
        self._array: JsonArray | None = None
        self._is_started = False
        self._missing = b""  # what the last record lacks before another can follow

    def add(self, batch: Batch, chosen: Array) -> None:
        self._check_columns(batch)
        if not self._is_started and batch.in_array and not self._is_named_for_lines():
            self._array = JsonArray(self._write_encoded)
        self._is_started = True
        if self._sink and batch.storage:
            batch.storage.check_writable()
            self._sink.add(batch.table.filter(chosen))
        elif batch.raw is not None and self._array:
            self._array.add([record.strip() for record in batch.raw[chosen]])
        elif batch.raw is not None and batch.in_array and chosen.any():
            self._write(b"".join(on_one_line(record) + b"\n" for record in batch.raw[chosen]))
        elif batch.raw is not None and chosen.any():
            data = join_rows([batch.raw[chosen]], int(chosen.sum())).data
            self._write(data)
            if self._by_paragraph and batch.records is None:
                ending = data[len(data.rstrip()) :]
                self._missing = b"\n" * max(0, 2 - ending.count(b"\n"))

    def finish(self) -> None:
        if self._array:
            self._array.close()

    def _is_named_for_lines(self) -> bool:
        suffix = self._path and without_compression(self._path).suffix.lower()
        return suffix in (".jsonl", ".ndjson")

    def _check_columns(self, batch: Batch) -> None:
        header = batch.header
        columns = replace(header, raw=b"") if header else getattr(batch.table, "schema", None)
        if self._columns is None and columns is not None:
            self._columns = columns
            if header:
                self._write(header.raw)
            elif batch.source and batch.storage:
                sink = ColumnarSink(self._file, batch.source.format, self._path, batch.storage)
                self._sink = self._stack.enter_context(sink)
        if columns != self._columns and batch.source:
            raise InputError(
                f"{batch.source.name} has other columns than the first file; give -o a folder"
            )

    def _write(self, data: bytes) -> None:
        for part in (self._missing, data):
            self._write_encoded(part)
        self._missing = b"" if data.endswith(b"\n") else b"\n"

    def _write_encoded(self, data: bytes) -> None:
        self._file.write(self._encode(data.decode()) if self._encode else data)


@contextmanager
def open_copier(path: Path | None, reading: Reading) -> Iterator[Copier]:
    with open_output(path) as file, ExitStack() as stack:
        copier = Copier(file, path, reading, stack)
        yield copier
        copier.finish()
