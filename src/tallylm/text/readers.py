"""From what a user passes, strings or paths, to batches of documents."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import cast

from tallylm import progress
from tallylm.errors import InputError
from tallylm.text.batches import Batch, Reading
from tallylm.text.delimited import read_delimited
from tallylm.text.documents import Texts, utf8
from tallylm.text.jsonl import read_jsonl
from tallylm.text.lines import normalised, whole_lines, without_line_ends
from tallylm.text.parquet import read_parquet
from tallylm.text.plain import read_plain
from tallylm.text.sources import Source, find_sources

Input = str | os.PathLike[str]
Inputs = Input | Iterable[Input]
"""A string is a document, and a path is a file or folder."""

_FILE_NAME = re.compile(r".{1,1000}\.\w{1,8}")
_STRING_BYTES = 3 << 16  # in a batch of strings
_READERS: dict[str, Callable[[Source, Reading], Iterator[Batch]]] = {
    "text": read_plain,
    "jsonl": read_jsonl,
    "csv": read_delimited,
    "tsv": read_delimited,
    "rawtsv": read_delimited,
    "parquet": read_parquet,
}


def read_inputs(inputs: Inputs, reading: Reading, label: str | None = None) -> Iterator[Batch]:
    if isinstance(inputs, str) and _FILE_NAME.fullmatch(inputs) and os.path.isfile(inputs):  # noqa: PTH113
        warnings.warn(f"{inputs!r} is read as text; pass a Path to read the file", stacklevel=2)
    if isinstance(inputs, Mapping):
        raise InputError("texts must be strings or paths, not a mapping of them")
    listed = [inputs] if isinstance(inputs, str | bytes | os.PathLike) else inputs
    remaining = iter(listed)
    count = 16
    while group := list(islice(remaining, count)):
        kinds = set(map(type, group))
        runs = [group] if len(kinds) == 1 else [list(run) for _, run in groupby(group, type)]
        for run in runs:
            if isinstance(run[0], str):
                batch = _batch_of(cast("list[str]", run), reading)
                yield batch
                fitting = _STRING_BYTES * len(run) // (len(batch.texts.data) + 16 * len(run))
                count = max(1, min(32 * count, fitting))
            elif isinstance(run[0], os.PathLike):
                yield from read_sources(list_sources(run, reading), reading, label)
            else:
                raise InputError(f"texts must be strings or paths, not {type(run[0]).__name__}")


def list_sources(paths: Iterable[Input], reading: Reading) -> list[Source]:
    return [
        source
        for path in paths
        for source in find_sources(Path(path), reading.include, reading.format, reading.encoding)
    ]


def read_sources(
    sources: Sequence[Source], reading: Reading, label: str | None = None
) -> Iterable[Batch]:
    """The batches of each file in turn. With a `label`, progress is reported in bytes."""
    batches = (batch for source in sources for batch in _READERS[source.format](source, reading))
    if label is None:
        return batches
    known = all(source.format != "parquet" and source.is_plain_file for source in sources)
    total = sum(source.path.stat().st_size for source in sources) if known else None
    return progress.track(
        batches, label, total, lambda batch: int((batch.raw or batch.texts).sizes.sum())
    )


def _batch_of(strings: Sequence[str], reading: Reading) -> Batch:
    closed = reading.docs != "file"
    # Encoding one joined string is several times faster than encoding each.
    data = utf8("\n".join(strings) + "\n")
    lines = whole_lines(data)
    if len(lines) == len(strings):
        return Batch(
            normalised(Texts(data, lines.starts, lines.stops - 1)), closed, one_line_each=True
        )
    texts = normalised(Texts.of(strings))
    return Batch(without_line_ends(texts) if closed else texts, closed)
