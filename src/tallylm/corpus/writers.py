"""Writing records with new fields added, as JSON Lines, CSV, TSV or Parquet.

`render` runs on worker threads, and `write` takes its results in order.
"""

import base64
import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO, Protocol, Self

import numpy as np
import orjson

from tallylm import progress
from tallylm.arrays import Array
from tallylm.errors import InputError
from tallylm.text.batches import Batch
from tallylm.text.documents import Texts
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


class JsonWriter:
    """A JSON record keeps its very bytes, and the new fields go before its closing brace."""

    def render(self, batch: Batch, added: Columns) -> bytes:
        assert batch.source
        assert batch.lines is not None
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
            lines = as_read or [orjson.dumps(record, default=_plain) for record in batch.records()]
            columns = [Texts.of_bytes([line.strip()[:-1] for line in lines])]
        for name, values in added.items():
            columns += [b",%b:" % orjson.dumps(name), number_column(values)]
        return join_rows([*columns, b"}\n"], len(batch.texts)).data

    def write(self, file: BinaryIO, rendered: Iterable[bytes]) -> None:
        file.writelines(rendered)


class DelimitedWriter:
    """Cells of a CSV or TSV input stay as they are. Other text is kept from being a formula."""

    def __init__(self, names: Sequence[str], added: Sequence[str], separator: str) -> None:
        self._names, self._added, self._separator = names, added, separator

    def render(self, batch: Batch, added: Columns) -> tuple[bytes, int]:
        marked = 0

        def cell(value: Any) -> str:
            nonlocal marked
            if isinstance(value, dict | list | bool):
                return json.dumps(value, ensure_ascii=False, default=_plain)
            if isinstance(value, str) and not batch.header and _FORMULA.match(value):
                marked += 1
                return "'" + value
            return "" if value is None else _plain(value)

        header, layout = batch.header, (tuple(self._names), self._separator)
        if header and batch.raw is not None and (header.names, header.separator) == layout:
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
            progress.notice(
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


class ParquetSink:
    """Gathers small Arrow batches into row groups of a useful size."""

    _ROW_GROUP_BYTES = 1 << 25

    def __init__(self, file: BinaryIO, schema: Any) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            self._writer, self._schema = pq.ParquetWriter(file, schema), schema
        except pa.ArrowException as error:
            raise InputError(
                f"the fields do not fit Parquet columns ({error}); write JSON Lines"
            ) from None
        self._held: list[Any] = []
        self._size = 0

    def add(self, table: Any) -> None:
        self._held.append(table)
        self._size += table.nbytes
        if self._size > self._ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        import pyarrow as pa

        self._writer.write_table(pa.Table.from_batches(self._held, self._schema))
        self._held, self._size = [], 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._writer:
            self._flush()


class ParquetWriter:
    def __init__(self, schema: Any, added: Columns) -> None:
        import pyarrow as pa

        self._own = schema
        for name, values in added.items():
            schema = schema.append(pa.field(name, pa.from_numpy_dtype(values.dtype)))
        self._schema = schema

    def render(self, batch: Batch, added: Columns) -> Any:
        import pyarrow as pa

        table = arrow_rows(batch, self._own)
        new = [pa.array(values, mask=np.isnan(values)) for values in added.values()]
        return pa.RecordBatch.from_arrays([*table.columns, *new], schema=self._schema)

    def write(self, file: BinaryIO, rendered: Iterable[Any]) -> None:
        with ParquetSink(file, self._schema) as sink:
            for table in rendered:
                sink.add(table)


def arrow_rows(batch: Batch, schema: Any = None) -> Any:
    """The records as an Arrow batch, in `schema` or in the one that they suggest."""
    import pyarrow as pa

    try:
        if batch.table is not None:
            table, names = batch.table, batch.table.schema.names
            if schema is None or table.schema.equals(schema):
                return table
            columns = [
                table[f.name].cast(f.type) if f.name in names else pa.nulls(len(table), f.type)
                for f in schema
            ]
            return pa.RecordBatch.from_arrays(columns, schema=schema)
        records = records_of(batch)
        kinds = {(name, type(value)) for record in records for name, value in record.items()}
        for name, kind in kinds:
            if kind is bool and (name, float) in kinds:  # Arrow would turn true into 1.0
                raise pa.ArrowInvalid(f"{name!r} holds both numbers and true or false")
        rows = pa.array(records, None if schema is None else pa.struct(schema))
        return pa.RecordBatch.from_struct_array(
            rows if len(rows) or schema else rows.cast(pa.struct([]))
        )
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise InputError(
            f"{place_of(batch, 0)} or after: the fields do not fit Parquet columns ({error}); "
            "write JSON Lines"
        ) from None
