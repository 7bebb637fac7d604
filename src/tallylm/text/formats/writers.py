"""Writing records with new fields added, as JSON, CSV or TSV.

`render` runs on worker threads, and `write` takes its results in order.
"""

import base64
import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, BinaryIO, Protocol

import numpy as np
import orjson

from tallylm._base import progress
from tallylm._base.arrays import Array, frozen, offsets_of
from tallylm._base.errors import InputError
from tallylm._kernels.jit import int64, kernel
from tallylm._kernels.memory import load_word, read, store_word, write
from tallylm.text.documents import Texts, without_line_ends
from tallylm.text.formats.records import Batch, on_one_line

_ESCAPED = [orjson.dumps(chr(byte))[1:-1] if byte < 128 else bytes([byte]) for byte in range(256)]
# Each byte's spelling in a JSON string, with its length in the highest byte.
_ESCAPES = frozen(
    [int.from_bytes(text, "little") | len(text) << 56 for text in _ESCAPED], np.uint64
)
Columns = Mapping[str, Array]
_SIGNED_NUMBER = r"[+-](?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_FORMULA = re.compile(rf"(?!{_SIGNED_NUMBER}\Z)[=+\-@\t\r]")


def join_rows(columns: Sequence[Texts | bytes], rows: int) -> Texts:
    """Row `i` is text `i` of each column in turn. Plain bytes stand in every row."""
    texts = [_repeated(column, rows) if isinstance(column, bytes) else column for column in columns]
    offsets = offsets_of(sum((column.sizes for column in texts), np.zeros(rows, np.int64)))
    joined = np.empty(offsets[-1], np.uint8)
    filled = offsets[:-1].copy()
    for column in texts:
        _append_column(*column.arrays, joined, filled, offsets[1:])
    return Texts(joined.tobytes(), offsets[:-1], offsets[1:])


def _number_column(values: Array, missing: bytes = b"null") -> Texts:
    """Each number in the fewest digits that read back to it."""
    data = orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)
    if missing != b"null":
        data = data.replace(b"null", missing)
    commas = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(","))
    bounds = np.concatenate([[0], commas, [len(data) - 1]])[: len(values) + 1]
    return Texts(data, bounds[:-1] + 1, bounds[1:])


def _json_column(values: Array) -> Texts:
    if values.dtype != object:
        return _number_column(values)
    return Texts.of_bytes(list(map(orjson.dumps, values.tolist())))


def _json_escaped(texts: Texts) -> Texts:
    """Each text as it stands between the quotation marks of a JSON string."""
    escaped = np.empty(6 * int(texts.sizes.sum()) + 8, np.uint8)
    offsets = np.zeros(len(texts) + 1, np.int64)
    _escape(*texts.arrays, _ESCAPES, escaped, offsets)
    return Texts(escaped[: offsets[-1]].tobytes(), offsets[:-1], offsets[1:])


def _repeated(text: bytes, rows: int) -> Texts:
    return Texts(text + bytes(8), np.zeros(rows, np.int64), np.full(rows, len(text)))


@kernel
def _append_column(
    data: Array, starts: Array, stops: Array, joined: Array, filled: Array, limits: Array
) -> None:
    for row in range(len(starts)):
        source, target, size = starts[row], filled[row], stops[row] - starts[row]
        filled[row] += size
        # Whole words may spill over, as long as a later column of this row overwrites the spill.
        if source + size + 8 <= len(data) and target + size + 8 <= limits[row]:
            for i in range(0, size, 8):
                store_word(joined, target + i, load_word(data, source + i))
        else:
            for i in range(size):
                write(joined, target + i, read(data, source + i))


@kernel
def _escape(
    data: Array, starts: Array, stops: Array, escapes: Array, escaped: Array, offsets: Array
) -> None:
    size = 0
    for text in range(len(starts)):
        for index in range(starts[text], stops[text]):
            spelling = read(escapes, read(data, index))
            store_word(escaped, size, spelling)
            size += int64(spelling >> np.uint64(56))
        offsets[text + 1] = size


class Writer(Protocol):
    def render(self, batch: Batch, added: Columns) -> Any: ...

    def write(self, file: BinaryIO, rendered: Iterable[Any]) -> None: ...


def refuse_clashes(batch: Batch, added: Iterable[str]) -> None:
    """Stop at a record that already has one of the new fields."""
    names = set(added)
    present: Sequence[Iterable[str]] = []
    if batch.header or batch.table is not None:
        present = [batch.header.names if batch.header else batch.table.schema.names]
        present = present[: len(batch.texts)]
    elif batch.raw and batch.records:
        # Parsing again is slow, so first look for the names, as JSON may have spelled them.
        spellings = [*names, *(json.dumps(name) for name in names)]
        if any(spelling.encode() in batch.raw.data for spelling in spellings):
            present = batch.records()
    for record, fields in enumerate(present):
        if clash := names.intersection(fields):
            raise InputError(
                f"{batch.where(record)}: the field {min(clash)!r} exists; choose another --prefix"
            )


def as_text(value: Any) -> Any:
    """A value that JSON has no type for, as text."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _as_json(record: dict[str, Any]) -> bytes:
    line = orjson.dumps(record, default=as_text)
    return orjson.dumps(_spelled(record), default=as_text) if b"null" in line else line


def _spelled(value: Any) -> Any:
    """With infinities as text, since JSON has no such numbers and null would lose them."""
    if isinstance(value, dict):
        return {name: _spelled(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spelled, value))
    return json.dumps(value) if isinstance(value, float) and math.isinf(value) else value


class JsonWriter:
    """A JSON record keeps its very bytes, and the new fields go before its closing brace."""

    def __init__(self, keeps_array: bool = False) -> None:
        """With `keeps_array`, the output is an array if the first input is one."""
        self._keeps_array = keeps_array

    def render(self, batch: Batch, added: Columns) -> tuple[bytes, bool]:
        assert batch.source
        assert batch.lines is not None
        columns: list[Texts | bytes]
        if batch.records is None:
            opening = b'{"file":%b,"line":' % orjson.dumps(batch.source.name)
            columns = [
                opening,
                _number_column(batch.lines),
                b',"text":"',
                _json_escaped(batch.texts),
                b'"',
            ]
        else:
            as_read = batch.raw if batch.source.format == "jsonl" else None
            lines: Iterable[bytes] = as_read or map(_as_json, batch.records())
            lines = map(on_one_line, lines) if batch.in_array else lines
            columns = [Texts.of_bytes([line.strip()[:-1] for line in lines])]
        for name, values in added.items():
            columns += [b",%b:" % orjson.dumps(name), _json_column(values)]
        return join_rows([*columns, b"}\n"], len(batch.texts)).data, batch.in_array

    def write(self, file: BinaryIO, rendered: Iterable[tuple[bytes, bool]]) -> None:
        array = None
        for number, (lines, in_array) in enumerate(rendered):
            if number == 0 and in_array and self._keeps_array:
                array = JsonArray(file.write)
            if array:
                array.add(lines.splitlines())
            else:
                file.write(lines)
        if array:
            array.close()


class JsonArray:
    """Writes records as the elements of one array."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self._is_empty = write, True

    def add(self, records: Sequence[bytes]) -> None:
        if records:
            self._write((b"[\n" if self._is_empty else b",\n") + b",\n".join(records))
            self._is_empty = False

    def close(self) -> None:
        self._write(b"[]\n" if self._is_empty else b"\n]\n")


class DelimitedWriter:
    """Cells of a CSV or TSV input stay as they are. Other text is kept from being a formula."""

    def __init__(self, names: Sequence[str], added: Sequence[str], separator: str) -> None:
        self._names, self._added, self._separator = names, added, separator

    def render(self, batch: Batch, added: Columns) -> tuple[bytes, int]:
        marked = 0

        def cell(value: Any, was_cell: bool = bool(batch.header)) -> str:
            nonlocal marked
            if isinstance(value, dict | list | bool):
                return json.dumps(value, ensure_ascii=False, default=as_text)
            if isinstance(value, str) and not was_cell and _FORMULA.match(value):
                marked += 1
                return "'" + value
            return "" if value is None else as_text(value)

        header, layout = batch.header, (tuple(self._names), self._separator)
        is_alike = header and not header.is_spaced and (header.names, header.separator) == layout
        if is_alike and batch.raw is not None:
            cells = without_line_ends(batch.raw)
        else:
            records = batch.fields()
            cells = self._lines(
                [cell(record.get(name)) for name in self._names] for record in records
            )
        columns: list[Texts | bytes] = [cells]
        for values in added.values():
            columns.append(self._separator.encode())
            if values.dtype == object:
                columns.append(self._lines([cell(value, False)] for value in values.tolist()))
            else:
                columns.append(_number_column(values, missing=b""))
        return join_rows([*columns, b"\n"], len(batch.texts)).data, marked

    def write(self, file: BinaryIO, rendered: Iterable[tuple[bytes, int]]) -> None:
        names = ["'" * bool(_FORMULA.match(name)) + name for name in (*self._names, *self._added)]
        file.writelines([*self._lines([names]), b"\n"])
        total = 0
        for rows, marked in rendered:
            file.write(rows)
            total += marked
        if total:
            progress.warn(
                f"Put ' before {total:,} cells that a spreadsheet would run as formulas. "
                "JSON Lines and Parquet output need no such mark."
            )

    def _lines(self, rows: Iterable[Sequence[str]]) -> Texts:
        lines: list[str] = []  # the writer makes one call for each row
        csv.writer(SimpleNamespace(write=lines.append), delimiter=self._separator).writerows(rows)
        encoded = [line.encode(errors="backslashreplace") for line in lines]
        return without_line_ends(Texts.of_bytes(encoded))
