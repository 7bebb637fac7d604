"""Reading JSON records: one to a line, in an array, or indented one after another."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import orjson

from tallylm._base.arrays import Array
from tallylm._base.errors import InputError
from tallylm.text.documents import Texts
from tallylm.text.formats import sources
from tallylm.text.formats.plain import numbered_lines
from tallylm.text.formats.records import (
    Batch,
    Reading,
    RecordError,
    on_one_line,
    parsed_batch,
    text_field,
)
from tallylm.text.formats.sources import (
    Source,
    at_line_ends,
    check_record_size,
    read_blocks,
)

_ARRAY = re.compile(rb'\s*\[\s*[{\]"]')
_INDENTED = re.compile(rb'\s*\{[ \t\r]*\n\s*"')
_SPACE = re.compile(r"[ \t\r\n]*")
_SAMPLED_RECORDS = 32
_LONGEST_LITERAL = 16  # an error this near the end of a block may only be a value cut short


def read_jsonl(source: Source, reading: Reading) -> Iterator[Batch]:
    """A blank line is no record."""
    opening, blocks = _opening(source, reading)
    in_array = bool(_ARRAY.match(opening))
    if not in_array and not _INDENTED.match(opening):
        for raw, lines in numbered_lines(at_line_ends(blocks, source)):
            yield _batch_of(raw, lines, source, reading)
        return
    for values in _in_groups(_Scanner(blocks, source).values(in_array)):
        raw = Texts.of_bytes(
            [data if in_array else on_one_line(data) + b"\n" for _, data in values]
        )
        lines = np.array([line for line, _ in values], np.int64)
        yield _batch_of(raw, lines, source, reading, in_array)


def holds_records(source: Source, reading: Reading) -> bool:
    """Whether a file in a folder is data, rather than some program's settings."""
    try:
        opening, blocks = _opening(source, reading)
    except InputError:
        return True  # reading it will name the cause
    in_array = bool(_ARRAY.match(opening))
    if not in_array and not opening.lstrip().startswith(b"{"):
        return False
    try:
        values = _Scanner(blocks, source).values(in_array)
        first = [data for _, data in islice(values, _SAMPLED_RECORDS if in_array else 2)]
    except InputError:
        return in_array or not _INDENTED.match(opening)
    if len(first) > 1 and not in_array:
        return True
    for data in first:
        with suppress(RecordError):
            text_field(_parse_record(data.decode(errors="replace").encode()), reading.field, True)
            return True
    return False


def _opening(source: Source, reading: Reading) -> tuple[bytes, Iterator[bytes]]:
    """Enough of the file to show its layout, and all of its blocks."""
    blocks = read_blocks(source, reading.encoding, lenient=reading.sets_aside)
    read, visible = [], 0
    for block in blocks:
        read.append(block)
        if (visible := visible + len(block.strip())) >= 2:
            break
    return b"".join(read), chain(read, blocks)


def _batch_of(
    raw: Texts, lines: Array, source: Source, reading: Reading, in_array: bool = False
) -> Batch:
    batch = parsed_batch(raw, lines, source, reading, _parse_record)
    return replace(batch, records=partial(_exact_records, batch.raw), in_array=in_array)


class _Scanner:
    """Cuts JSON into its values as it streams by, wherever its lines end."""

    def __init__(self, blocks: Iterator[bytes], source: Source) -> None:
        self._blocks, self._source = blocks, source
        self._decoder = json.JSONDecoder(parse_int=str, strict=False)
        self._text, self._position, self._line = "", 0, 1

    def values(self, in_array: bool) -> Iterator[tuple[int, bytes]]:
        """Each value's line and bytes."""
        if in_array:
            self._skip("[")
        while self._peek() not in ("", "]"):
            yield self._line, self._value()
            if in_array and self._peek() != "]":
                self._skip(",")
        if in_array:
            self._skip("]")
        if self._peek():
            raise self._broken("more follows the closing bracket")

    def _peek(self) -> str:
        """The next character that is not white space, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space
            self._advance(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _skip(self, character: str) -> None:
        if (found := self._peek()) != character:
            raise self._broken(f"{character!r} is missing" if found else "the array is cut short")
        self._position += 1

    def _value(self) -> bytes:
        while True:
            try:
                stop = self._decoder.raw_decode(self._text, self._position)[1]
                if stop < len(self._text) - _LONGEST_LITERAL or not self._read_more():
                    data = self._text[self._position : stop].encode(errors="surrogateescape")
                    self._advance(stop)
                    return data
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - _LONGEST_LITERAL
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    self._advance(error.pos)
                    raise self._broken(error.msg) from None
            except RecursionError:
                raise self._broken("it is nested too deeply") from None

    def _read_more(self) -> bool:
        """At least double what is held, so that a long value is parsed only a few times."""
        held = len(self._text) - self._position
        check_record_size(held, self._source, self._line, "record")
        more, size = [], 0
        for block in self._blocks:
            more.append(block.decode(errors="surrogateescape"))
            if (size := size + len(block)) > held:
                break
        if size:
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return size > 0

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _broken(self, reason: str) -> InputError:
        return InputError(f"{self._source.name}, line {self._line}: not valid JSON ({reason})")


def _in_groups(values: Iterable[tuple[int, bytes]]) -> Iterator[list[tuple[int, bytes]]]:
    """About a chunk's worth at a time. Even no values give one group."""
    group: list[tuple[int, bytes]] = []
    size = 0
    for value in values:
        if size >= sources.CHUNK_BYTES:
            yield group
            group, size = [], 0
        group.append(value)
        size += len(value[1])
    yield group


def _exact_records(lines: Any) -> list[dict[str, Any]]:
    """Unlike orjson, the standard parser keeps integers of any size."""
    return [json.loads(line) for line in lines.strings()]


def _parse_record(line: bytes) -> dict[str, Any]:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        text = line.decode()
        try:
            record = json.loads(text)  # Python writes NaN and Infinity, and reads them
        except (ValueError, RecursionError) as error:
            raise RecordError(
                f"not valid JSON ({getattr(error, 'msg', error)}); each line must be one object"
            ) from None
    if not isinstance(record, dict):
        raise RecordError("not a JSON object")
    return record
