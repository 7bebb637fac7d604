"""Reading Parquet. A record's line is its row number."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import orjson

from tallylm.errors import InputError
from tallylm.text.batches import BadRecord, Batch, Reading
from tallylm.text.documents import Texts
from tallylm.text.lines import normalised, without_line_ends
from tallylm.text.records import CHOOSING, RecordError, match_name, missing_field
from tallylm.text.sources import CHUNK_BYTES, STANDARD_INPUT, Source, check_record_size


def read_parquet(source: Source, reading: Reading) -> Iterator[Batch]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if source.path == STANDARD_INPUT and not source.copy:
        raise InputError("Parquet cannot be read from standard input")
    try:
        with pq.ParquetFile(source.file, buffer_size=CHUNK_BYTES, pre_buffer=False) as file:
            rows = _rows_per_batch(file)
            first = 1
            for table in file.iter_batches(rows, use_threads=False):
                yield _batch_of(table, first, source, reading)
                first += len(table)
            if first == 1:
                empty = pa.RecordBatch.from_pylist([], file.schema_arrow)
                yield _batch_of(empty, first, source, reading)
    except (pa.ArrowException, OSError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"cannot read {source.name} as Parquet: {reason}") from None
    except RecordError as error:
        raise InputError(f"{source.name}: {error}; {CHOOSING}") from None


def _rows_per_batch(file: Any) -> int:
    """Repeated values are stored once, so the first rows are measured beside the stored size."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = sum(group.total_byte_size for group in groups) / max(file.metadata.num_rows, 1)
    for table in islice(file.iter_batches(16, use_threads=False), 1):
        row_bytes = max(row_bytes, table.nbytes / len(table))
    return int(np.clip(CHUNK_BYTES / max(row_bytes, 1), 1, 8192))


def _records(table: Any, source: Source) -> list[dict[str, Any]]:
    """Times become text here, since Python's own types cannot hold them all."""
    import pyarrow as pa

    try:
        columns = [
            column.cast(pa.string())
            if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type)
            else column
            for column in table.columns
        ]
        records: list[dict[str, Any]] = pa.record_batch(
            columns, names=table.schema.names
        ).to_pylist()
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(
            f"{source.name} has a value that only Parquet can hold ({error})"
        ) from None
    return records


def _batch_of(table: Any, first: int, source: Source, reading: Reading) -> Batch:
    import pyarrow as pa

    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    if any(kind in plain for kind in table.schema.types):  # Arrow cannot filter views
        fields = [field.with_type(plain.get(field.type, field.type)) for field in table.schema]
        table = table.cast(pa.schema(fields, table.schema.metadata))
    column = _find_column(table.to_struct_array(), reading.field)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type not in (pa.string(), pa.large_string(), pa.null()):
        raise RecordError(f"field {reading.field!r} holds {column.type}, not text")
    column = column.cast(pa.large_string())
    column.validate(full=True)
    numbers = np.arange(first, first + len(table))
    if column.null_count:
        present = column.is_valid()
        for row in np.flatnonzero(~present.to_numpy(zero_copy_only=False)).tolist():
            raw = orjson.dumps(_records(table.slice(row, 1), source)[0], default=str) + b"\n"
            reason = f"field {reading.field!r} holds null, not text"
            reading.on_bad_record(BadRecord(source, first + row, reason, raw))
        numbers = numbers[present.to_numpy(zero_copy_only=False)]
        table, column = table.filter(present), column.filter(present)
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64)[column.offset : column.offset + len(column) + 1]
    if len(sizes := np.diff(bounds)):
        check_record_size(sizes.max(), source, numbers[sizes.argmax()], "text")
    texts = Texts(data.to_pybytes() if data else b"", bounds[:-1], bounds[1:])
    found = without_line_ends(normalised(texts))
    return Batch(
        found, True, source, numbers, records=partial(_records, table, source), table=table
    )


def _find_column(struct: Any, field: str) -> Any:
    import pyarrow as pa

    columns = dict(zip((child.name for child in struct.type), struct.flatten(), strict=True))
    if (name := match_name(columns, field)) is not None:
        return columns[name]
    outer, _, inner = field.partition(".")
    name = match_name(columns, outer)
    if name is None or not pa.types.is_struct(columns[name].type):
        raise missing_field(columns, field)
    return _find_column(columns[name], inner)
