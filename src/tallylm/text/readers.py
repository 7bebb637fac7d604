"""From what a user passes, strings, tables or paths, to batches of documents."""

import os
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, TypeGuard

from tallylm import progress
from tallylm.text.batches import Batch, Reading
from tallylm.text.columnar import read_arrow, read_parquet
from tallylm.text.credentials import without_secrets
from tallylm.text.delimited import read_delimited
from tallylm.text.documents import Texts
from tallylm.text.folders import list_sources as list_sources
from tallylm.text.frames import Table, as_text, is_table, values_of
from tallylm.text.jsonl import read_jsonl
from tallylm.text.lines import normalised, whole_lines, without_line_ends
from tallylm.text.plain import read_plain
from tallylm.text.records import encode_text
from tallylm.text.sources import COLUMNAR, Source

Input = str | os.PathLike[str]
Inputs = Input | Iterable[Any] | Table
"""A string is a document, and a path is a file or folder. Tables and dicts are read by `field`."""

_FILE_NAME = re.compile(r".{1,1000}\.\w{1,8}")
_STRING_BYTES = 3 << 16  # in a batch of strings
_MANY_STRINGS = 1024
_RECORD_READERS: dict[str, Callable[[Source, Reading], Iterator[Batch]]] = {
    "jsonl": read_jsonl,
    "csv": read_delimited,
    "tsv": read_delimited,
    "rawtsv": read_delimited,
    "parquet": read_parquet,
    "arrow": read_arrow,
}


def read_inputs(inputs: Inputs, reading: Reading, label: str | None = None) -> Iterator[Batch]:
    if isinstance(inputs, str) and _FILE_NAME.fullmatch(inputs) and os.path.isfile(inputs):  # noqa: PTH113
        warnings.warn(f"{inputs!r} is read as text; pass a Path to read the file", stacklevel=2)
    return _read_inputs(inputs, reading, label, set())


def reiterable(inputs: Inputs) -> Inputs:
    """The same inputs in a form that can be read several times."""
    return list(inputs) if isinstance(inputs, Iterator) or _is_arrow_stream(inputs) else inputs


def _is_arrow_stream(inputs: Inputs) -> TypeGuard[Iterable[Any]]:
    return hasattr(inputs, "read_next_batch")


def _read_inputs(
    inputs: Inputs, reading: Reading, label: str | None, seen: set[Hashable]
) -> Iterator[Batch]:
    remaining = iter(values_of(inputs, reading.field))
    count = 16
    while group := list(islice(remaining, count)):
        try:
            batches: Iterable[Batch] = [_batch_of(group, reading)]
        except (TypeError, UnicodeEncodeError):  # not all are well-formed strings
            batches = _read_mixed(group, reading, label, seen)
        for batch in batches:
            yield batch
            if batch.source is None and (size := len(batch.texts)):
                fitting = _STRING_BYTES * size // (len(batch.texts.data) + 16 * size)
                count = max(1, min(32 * count, fitting))


def _read_mixed(
    group: list[Any], reading: Reading, label: str | None, seen: set[Hashable]
) -> Iterator[Batch]:
    for kind, items in groupby(group, _kind_of):
        if kind == "path":
            yield from read_sources(list_sources(items, reading, seen), reading, label)
        elif kind == "table":
            for table in items:
                yield from _read_inputs(table, reading, label, seen)
        else:
            strings = [encode_text(as_text(item, reading.field)).decode() for item in items]
            yield _batch_of(strings, reading)


def _kind_of(item: Any) -> str:
    if isinstance(item, str | dict):
        return "text"
    return "path" if isinstance(item, os.PathLike) else "table" if is_table(item) else "text"


def read_sources(
    sources: Sequence[Source], reading: Reading, label: str | None = None
) -> Iterable[Batch]:
    """The batches of each file in turn. With a `label`, progress is reported in bytes."""
    batches = (batch for source in sources for batch in _read_source(source, reading))
    if label is None:
        return batches
    known = all(source.format not in COLUMNAR and source.is_plain_file for source in sources)
    total = sum(source.path.stat().st_size for source in sources) if known else None
    return progress.track(
        batches, label, total, lambda batch: int((batch.raw or batch.texts).sizes.sum())
    )


def _read_source(source: Source, reading: Reading) -> Iterator[Batch]:
    if source.format == "text":
        return read_plain(source, reading)
    return without_secrets(_RECORD_READERS[source.format](source, reading), reading)


def _batch_of(strings: list[str], reading: Reading) -> Batch:
    closed = reading.docs != "file"
    if len(strings) > _MANY_STRINGS:  # so they are short, and far faster to encode as one
        lines = whole_lines("\n".join([*strings, ""]).encode())
        if len(lines) == len(strings):
            texts = Texts(lines.data, lines.starts, lines.stops - 1)
            return Batch(normalised(texts), closed, one_line_each=True)
    texts = normalised(Texts.of_bytes(list(map(str.encode, strings))))
    if b"\n" not in texts.data:
        return Batch(texts, closed, one_line_each=True)
    return Batch(without_line_ends(texts) if closed else texts, closed)
