"""Writing records with new fields added, as JSON, CSV or TSV.

`render` runs on worker threads, and `write` takes its results in order.
"""

import base64
import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, Protocol

import orjson

from tallylm import progress
from tallylm.arrays import Array
from tallylm.errors import InputError
from tallylm.text.batches import Batch
from tallylm.text.documents import Texts
from tallylm.text.jsonl import on_one_line
from tallylm.text.lines import without_line_ends
from tallylm.text.rows import join_rows, json_escaped, number_column

Columns = Mapping[str, Array]

_FORMULA = re.compile(r"[=+\-@\t\r](?![0-9.]+(?:[eE][+-]?[0-9]+)?\Z)")


class Writer(Protocol):
    def render(self, batch: Batch, added: Columns) -> Any: ...

    def write(self, file: BinaryIO, rendered: Iterable[Any]) -> None: ...


def records_of(batch: Batch) -> list[dict[str, Any]]:
    """Each record's own fields. Plain text has `file`, `line` and `text`."""
    if batch.records:
        return batch.records()
    assert batch.source
    assert batch.lines is not None
    name, numbered = (
        batch.source.name,
        zip(batch.lines.tolist(), batch.texts.strings(), strict=True),
    )
    return [{"file": name, "line": line, "text": text} for line, text in numbered]


def place_of(batch: Batch, record: int) -> str:
    assert batch.source
    assert batch.lines is not None
    return f"{batch.source.name}, line {batch.lines[record]}"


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
                f"{place_of(batch, record)}: the field {min(clash)!r} exists; "
                "choose another --prefix"
            )


def _plain(value: Any) -> Any:
    """A value that JSON has no type for, as text."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _as_json(record: dict[str, Any]) -> bytes:
    line = orjson.dumps(record, default=_plain)
    return orjson.dumps(_spelled(record), default=_plain) if b"null" in line else line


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
        if batch.storage:
            batch.storage.check_writable()
        columns: list[Texts | bytes]
        if batch.records is None:
            opening = b'{"file":%b,"line":' % orjson.dumps(batch.source.name)
            columns = [
                opening,
                number_column(batch.lines),
                b',"text":"',
                json_escaped(batch.texts),
                b'"',
            ]
        else:
            as_read = batch.raw if batch.source.format == "jsonl" else None
            lines: Iterable[bytes] = as_read or map(_as_json, batch.records())
            lines = map(on_one_line, lines) if batch.in_array else lines
            columns = [Texts.of_bytes([line.strip()[:-1] for line in lines])]
        for name, values in added.items():
            columns += [b",%b:" % orjson.dumps(name), number_column(values)]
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
        if batch.storage:
            batch.storage.check_writable()

        def cell(value: Any) -> str:
            nonlocal marked
            if isinstance(value, dict | list | bool):
                return json.dumps(value, ensure_ascii=False, default=_plain)
            if isinstance(value, str) and not batch.header and _FORMULA.match(value):
                marked += 1
                return "'" + value
            return "" if value is None else _plain(value)

        header, layout = batch.header, (tuple(self._names), self._separator)
        is_alike = header and not header.is_spaced and (header.names, header.separator) == layout
        if is_alike and batch.raw is not None:
            own = without_line_ends(batch.raw)
        else:
            records = records_of(batch)
            own = self._lines(
                [cell(record.get(name)) for name in self._names] for record in records
            )
        columns: list[Texts | bytes] = [own]
        for values in added.values():
            columns += [self._separator.encode(), number_column(values, missing=b"")]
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
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._separator)
        lines = []
        for row in rows:
            writer.writerow(row)
            lines.append(text.getvalue().encode(errors="backslashreplace"))
            text.truncate(text.seek(0))
        return without_line_ends(Texts.of_bytes(lines))
