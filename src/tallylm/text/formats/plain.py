"""Reading plain text: by file, line or paragraph, or as the records of a plug-in format."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import InputError, OptionError, require
from tallylm.text.documents import Texts, count_newlines, normalised, whole_lines, without_line_ends
from tallylm.text.formats.credentials import without_secrets
from tallylm.text.formats.records import BadRecord, Batch, Reading, RecordError, parsed_batch
from tallylm.text.formats.sources import (
    HEAD_BYTES,
    Source,
    check_record_size,
    is_utf8,
    plug_in_format,
    read_chunks,
    record_format,
    undecodable,
)

_PARAGRAPH = re.compile(rb"((?:^[^\S\n]*\S[^\n]*\n?)+)(?:^[^\S\n]*(?:\n|\Z))*", re.MULTILINE)


def read_plain(source: Source, reading: Reading) -> Iterator[Batch]:
    chunks = read_chunks(source, reading.encoding, lenient=reading.sets_aside)
    if not source.format_is_named:
        chunks = _unless_records(chunks, source, reading.field)
    if reading.docs != "file" or reading.whole_files:
        cut = {"line": _by_line, "paragraph": _by_paragraph, "file": _whole}[reading.docs]
        return _screened(cut(source, chunks), source, reading)
    if reading.sets_aside or source.may_hold_secrets:
        lines = _screened(_by_line(source, chunks), source, reading)
        chunks = (_joined(batch.raw) for batch in lines if batch.raw is not None)
    return _in_pieces(chunks) if reading.in_pieces else _whole(source, chunks)


def _unless_records(chunks: Iterator[bytes], source: Source, field: str) -> Iterator[bytes]:
    first = next(chunks)
    if form := record_format(first[:HEAD_BYTES], field):
        raise InputError(
            f"{source.name} opens like {'JSON' if form == 'jsonl' else form.upper()} records; "
            f"give --format {form} to read them, or --format text to take it as plain text"
        )
    yield first
    yield from chunks


def _screened(batches: Iterator[Batch], source: Source, reading: Reading) -> Iterator[Batch]:
    """Without the documents that have undecodable bytes or secrets."""
    if reading.sets_aside:
        batches = (_decodable(batch, source, reading) for batch in batches)
    return without_secrets(batches, source, reading)


def _decodable(batch: Batch, source: Source, reading: Reading) -> Batch:
    lines, raw = batch.lines, batch.raw
    assert lines is not None
    assert raw is not None
    if is_utf8(raw.data):
        return batch
    valid = np.fromiter(map(is_utf8, raw), np.bool_, len(raw))
    for line, record in zip(lines[~valid].tolist(), raw[~valid], strict=True):
        reading.on_bad_record(BadRecord(source, line, undecodable(reading.encoding), record))
    return batch.select(valid)


def _joined(lines: Texts) -> bytes:
    return lines.data if lines.sizes.sum() == len(lines.data) else b"".join(lines)


def _whole(source: Source, chunks: Iterator[bytes]) -> Iterator[Batch]:
    raw = Texts.of_bytes([b"".join(chunks)])
    yield Batch(normalised(raw), False, source, np.ones(1, np.int64), raw)


def _in_pieces(chunks: Iterator[bytes]) -> Iterator[Batch]:
    for number, chunk in enumerate(chunks):
        texts = Texts.of_bytes([chunk.replace(b"\r\n", b"\n") if number else chunk])
        yield Batch(texts if number else normalised(texts), False, continues=number > 0)


def numbered_lines(chunks: Iterator[bytes]) -> Iterator[tuple[Texts, Array]]:
    """The lines of each chunk, with their numbers."""
    number = 1
    for raw in map(whole_lines, chunks):
        yield raw, np.arange(number, number + len(raw))
        number += len(raw)


def _by_line(source: Source, chunks: Iterator[bytes]) -> Iterator[Batch]:
    for raw, numbers in numbered_lines(chunks):
        yield Batch(without_line_ends(raw), True, source, numbers, raw, one_line_each=True)


def _by_paragraph(source: Source, chunks: Iterator[bytes]) -> Iterator[Batch]:
    """A paragraph's raw form includes the blank lines after it."""
    held: list[bytes] = []
    line, size, parted = 1, 0, False

    def batch(data: bytes, matches: list[re.Match[bytes]]) -> Batch:
        starts, text_stops, stops = np.array([(m.start(), m.end(1), m.end()) for m in matches]).T
        texts = without_line_ends(normalised(Texts(data, starts, text_stops)))
        numbers = line + np.searchsorted(whole_lines(data).starts, np.asarray(starts))
        return Batch(texts, True, source, numbers, Texts(data, starts, stops))

    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        parted = parted or bool(re.search(rb"^[^\S\n]*\n", chunk, re.MULTILINE))
        if parted and not chunk.isspace():  # or a long blank run would be searched again and again
            parted = chunk[chunk.rfind(b"\n", 0, -1) + 1 :].isspace()
            data = b"".join(held)
            matches = list(_PARAGRAPH.finditer(data))
            if len(matches) > 1:  # the last may go on in the next chunk
                yield batch(data, matches[:-1])
                line += count_newlines(data[: matches[-1].start()])
                held = [data[matches[-1].start() :]]
                size = len(held[0])
        check_record_size(size, source, line, "paragraph")
    data = b"".join(held)
    if matches := list(_PARAGRAPH.finditer(data)):
        yield batch(data, matches)


def read_plug_in(source: Source, reading: Reading) -> Iterator[Batch]:
    """A record runs from one line that matches the format's `start` to the next."""
    form = plug_in_format(source.format)
    try:
        opens_record, parse = re.compile(form.start).match, partial(_parsed, form)
    except (re.error, TypeError) as error:
        raise OptionError(f"the format's start is not a regular expression: {error}") from None
    held: list[bytes] = []
    line = 1

    def batch(data: bytes, cuts: list[int]) -> Batch:
        bounds = np.unique([0, *cuts, len(data)])
        lines = line + np.searchsorted(whole_lines(data).starts, bounds[:-1])
        return parsed_batch(Texts(data, bounds[:-1], bounds[1:]), lines, source, reading, parse)

    for chunk in read_chunks(source, reading.encoding, lenient=reading.sets_aside):
        lines = whole_lines(chunk)
        texts = zip(lines.starts.tolist(), without_line_ends(lines), strict=True)
        if cuts := [start for start, text in texts if opens_record(text.decode(errors="replace"))]:
            before = b"".join(held)
            data = before + chunk[: cuts[-1]]
            yield batch(data, [len(before) + cut for cut in cuts])
            held, line = [chunk[cuts[-1] :]], line + count_newlines(data)
        else:
            held.append(chunk)
            check_record_size(sum(map(len, held)), source, line, "record")
    yield batch(b"".join(held), [])


def _parsed(form: Any, record: bytes) -> dict[str, Any]:
    text = record.decode().replace("\r\n", "\n")
    try:
        fields = form.parse(text)
    except ValueError as error:
        raise RecordError(str(error)) from None
    require(isinstance(fields, Mapping), "the format's parse must return a dictionary")
    return dict(fields)
