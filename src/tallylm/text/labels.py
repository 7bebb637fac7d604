"""Reading texts with their labels: from a field, fastText's marks, a file's place, or a list."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.errors import InputError, OptionError, require
from tallylm._io.urls import as_path, places_apart
from tallylm.text.documents import Texts
from tallylm.text.formats.folders import list_sources
from tallylm.text.formats.readers import (
    Inputs,
    column_values,
    is_table,
    items_of,
    read_inputs,
    read_sources,
    values_of,
)
from tallylm.text.formats.records import (
    BadRecord,
    Batch,
    Reading,
    RecordError,
    find_field,
    is_null,
    match_name,
    plain_value,
)
from tallylm.text.formats.sources import Source, head_of, without_compression

Label = str | int | float | bool
MARK, FOLDER, FILE = "__label__", "folder", "file"
LONGEST_LABEL = 1000
_MARKED = re.compile(rb"(?<!\S)__label__(\S*)[ \t]*")
_CHOICES = "--label takes a field of records, `folder`, `file`, or `__label__` for fastText's lines"


class Labelled(NamedTuple):
    batch: Batch
    labels: list[tuple[Label, ...]]  # of each text


def name_of(label: Label) -> str:
    """How a label is spelled, so that 1 in JSON and in CSV are the same one."""
    return label if isinstance(label, str) else json.dumps(label)


def find_label(names: Sequence[str], label: Label) -> int:
    """The index of a label that a user names."""
    name = name_of(plain_value(label)).removeprefix(MARK)
    if (found := match_name(names, name)) is None:
        listed = ", ".join(repr(each[:40]) for each in names[:12]) + ", …" * (len(names) > 12)
        raise OptionError(f"there is no label {name!r:.60}; the labels are {listed}")
    return names.index(found)


def listed_labels(labels: Any) -> list[Label]:
    """One label, or any collection of them."""
    is_one = isinstance(labels, str) or not isinstance(labels, Iterable)
    listed = list(map(plain_value, [labels] if is_one else labels))
    require(listed, "give at least one label")
    return listed


def without_marks(batch: Batch) -> Batch:
    """Lines of plain text less fastText's labels, which would give the answer away."""
    if batch.records or batch.source is None or MARK.encode() not in batch.texts.data:
        return batch
    return _unmarked(batch)


def _unmarked(batch: Batch) -> Batch:
    return replace(batch, texts=Texts.of_bytes([_MARKED.sub(b"", text) for text in batch.texts]))


def read_labelled(
    texts: Inputs,
    reading: Reading,
    field: str,
    labels: Iterable[Any] | None = None,
    folder_docs: str | None = None,
    record_field: str | None = None,
) -> Iterator[Labelled]:
    """`labels` has one entry for each text. Without it, `field` says where they are.

    A file that is labelled by its folder is one document, unless `folder_docs` says otherwise.
    `record_field` replaces `field` for the records that have it.
    """
    if labels is not None:
        is_listed = isinstance(labels, Iterable) and not isinstance(labels, str | bytes | Mapping)
        require(is_listed, "labels takes one label for each text; to name a field, use label=")
        return _zipped(read_inputs(texts, reading, "Reading"), _by_text(labels))
    require(field.lower() != reading.field.lower(), f"--label names the text itself, {field!r}")
    if is_table(texts):
        return _zipped(read_inputs(texts, reading), column_values(texts, record_field or field))
    items = iter(values_of(texts, reading.field))
    first = list(islice(items, 1))
    items = chain(first, items)
    if first and isinstance(first[0], os.PathLike):
        return _from_files(list(items), reading, field, folder_docs, record_field or field)
    if first and isinstance(first[0], str):
        if MARK not in first[0]:
            raise InputError("strings have no fields; give labels=, with one for each text")
        return (_marked(batch, reading) for batch in read_inputs(items, reading))
    items, records = tee(items)
    return _zipped(
        read_inputs(items, reading),
        (_field_of(record, record_field or field) for record in records),
    )


def _by_text(labels: Any) -> Iterable[Any]:
    """A matrix of 0 and 1 has a column for each label, which a table names."""
    if len(getattr(labels, "shape", ())) != 2:
        return items_of(labels)
    matrix = np.asarray(labels.toarray() if hasattr(labels, "toarray") else labels)
    if matrix.shape[1] == 1 or not np.isin(matrix, [0, 1]).all():
        return items_of(matrix)
    names = np.array(list(getattr(labels, "columns", range(matrix.shape[1]))), object)
    return (names[row] for row in matrix.astype(np.bool_))


def _field_of(record: Any, field: str) -> Any:
    try:
        return find_field(record._asdict() if hasattr(record, "_asdict") else record, field)
    except (RecordError, TypeError) as error:
        raise InputError(f"a record has no label: {error}; choose with label=") from None


def _zipped(batches: Iterable[Batch], values: Iterable[Any]) -> Iterator[Labelled]:
    remaining, count = iter(values), 0
    for batch in batches:
        labels = []
        try:
            for value in islice(remaining, len(batch.texts)):
                labels.append(_labels_in(value))
        except RecordError as error:
            raise InputError(f"text {count + len(labels)}: {error}") from None
        count += len(labels)
        if len(labels) < len(batch.texts):
            raise InputError(f"there are more texts than the {count:,} labels")
        yield Labelled(without_marks(batch), labels)
    if list(islice(remaining, 1)):
        raise InputError(f"there are more labels than the {count:,} texts")


def _labels_in(value: Any) -> tuple[Label, ...]:
    """A list is several labels, or if it is empty, none."""
    if type(value) is int:
        return (value,)
    if isinstance(value, list | tuple | set | frozenset) or np.ndim(value) > 0:
        labels = [label for item in value for label in _labels_in(item)]
        if len(labels) > 2 and set(labels) <= {0, 1}:
            raise RecordError("its label is a row of 0 and 1; list the labels that it has")
        return tuple(dict.fromkeys(labels))
    if isinstance(value, str) and value.startswith('["'):  # a list, as a CSV cell holds one
        with suppress(ValueError):
            return _labels_in(json.loads(value))
    value = (
        unicodedata.normalize("NFC", value.strip())
        if isinstance(value, str)
        else plain_value(value)
    )
    if is_null(value) or value == "":
        raise RecordError("its label is missing")
    if not isinstance(value, Label):
        raise RecordError(f"its label is {value!r:.40}, not a name, a number or a list of them")
    if isinstance(value, str) and len(value) > LONGEST_LABEL:
        raise RecordError(f"its label passes the limit of {LONGEST_LABEL:,} characters")
    return (value.removeprefix(MARK) or value if isinstance(value, str) else value,)


def _from_files(
    paths: list[Path], reading: Reading, field: str, folder_docs: str | None, record_field: str
) -> Iterator[Labelled]:
    sources = list_sources(paths, reading)
    folders = _folder_names(sources)
    place = field.lower() if field.lower() in (FOLDER, FILE) else None
    in_folders = len(set(folders.values())) > 1 and any(as_path(path).is_dir() for path in paths)
    for source in sources:
        is_plain = source.format == "text"
        names = {FOLDER: folders[source], FILE: without_compression(source.path).stem}
        if is_plain and not place and (field == MARK or _has_marks(source)):
            batches = read_sources([source], replace(reading, docs="line"), "Reading")
            yield from (_marked(batch, reading) for batch in batches)
        elif not is_plain:
            for batch in read_sources([source], reading, "Reading"):
                yield _from_records(batch, reading, record_field, names.get(place or ""))
        elif place or in_folders:
            docs = reading.docs if place == FILE else folder_docs or "file"
            for batch in read_sources([source], replace(reading, docs=docs)):
                yield _placed(batch, reading, names[place or FOLDER])
        else:
            raise InputError(f"{source.name} is plain text with no labels; {_CHOICES}")


def _has_marks(source: Source) -> bool:
    """A pipe cannot be looked into, and has no other way to give labels."""
    return source.is_pipe or MARK.encode() in head_of(source.file).replace(b"\0", b"")


def _folder_names(sources: Sequence[Source]) -> dict[Source, str]:
    """The first folder in which each file's path differs from others, or else the one of all."""
    root, parents = places_apart([source.file for source in sources])
    shared = "" if len(set(parents)) > 1 else root
    names = [(*parent, shared)[0] for parent in parents]
    return dict(zip(sources, names, strict=True))


def _placed(batch: Batch, reading: Reading, name: str) -> Labelled:
    value = name or RecordError("it is in no label's folder")
    return _checked(_without_blanks(batch), reading, [value] * len(batch.texts))


def _without_blanks(batch: Batch) -> Batch:
    """Between lines of plain text, a blank one is no example."""
    filled = np.array([bool(text.strip()) for text in batch.texts], np.bool_)
    return batch if filled.all() else batch.select(filled)


def _marked(batch: Batch, reading: Reading) -> Labelled:
    batch = _without_blanks(batch)
    missing = RecordError(f"it has no {MARK}")
    values = [[mark.decode() for mark in _MARKED.findall(text)] or missing for text in batch.texts]
    return _checked(_unmarked(batch), reading, values)


def _from_records(batch: Batch, reading: Reading, field: str, otherwise: str | None) -> Labelled:
    values = []
    for record in batch.fields():
        try:
            values.append(find_field(record, field))
        except RecordError as error:
            values.append(otherwise or RecordError(f"no label, as it has {error}"))
    return _checked(batch, reading, values)


def _checked(batch: Batch, reading: Reading, values: Iterable[Any]) -> Labelled:
    """Without the records whose value is no label, or is the error that says why they have none."""
    labels, valid = [], np.ones(len(batch.texts), np.bool_)
    for record, value in zip(range(len(valid)), values, strict=False):
        try:
            if isinstance(value, RecordError):
                raise value
            labels.append(_labels_in(value))
        except RecordError as error:
            if batch.source is None or batch.lines is None:
                raise InputError(f"a text cannot be used: {error}") from None
            [raw] = (batch.texts if batch.raw is None else batch.raw)[record : record + 1]
            reading.on_bad_record(
                BadRecord(batch.source, batch.lines[record].item(), str(error), raw)
            )
            valid[record] = False
    return Labelled(batch if valid.all() else batch.select(valid), labels)
