"""Reading JSON Lines."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import orjson

from tallylm.text.batches import BadRecord, Batch, Reading
from tallylm.text.documents import Texts
from tallylm.text.lines import normalised, without_line_ends
from tallylm.text.plain import numbered_lines
from tallylm.text.records import RecordError, find_field, text_field
from tallylm.text.sources import Source, read_chunks


def read_jsonl(source: Source, reading: Reading) -> Iterator[Batch]:
    """A blank line is no record."""
    for raw, first in numbered_lines(read_chunks(source, reading.encoding)):
        kept, texts = [], []
        for index, line in enumerate(raw):
            try:
                if not line.isspace():
                    record = parse_record(line)
                    for field in reading.other_fields:
                        find_field(record, field)
                    texts.append(text_field(record, reading.field))
                    kept.append(index)
            except RecordError as error:
                reading.on_bad_record(BadRecord(source, first + index, str(error), line))
        chosen = np.array(kept, np.int64)
        found = without_line_ends(normalised(Texts.of_bytes(texts)))
        records = partial(_exact_records, raw[chosen])
        yield Batch(found, True, source, first + chosen, raw[chosen], records=records)


def _exact_records(lines: Texts) -> list[dict[str, Any]]:
    """Unlike orjson, the standard parser keeps integers of any size."""
    return [json.loads(line) for line in lines.strings()]


def parse_record(line: bytes) -> dict[str, Any]:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            record = json.loads(line.decode())  # Python writes NaN and Infinity, and reads them
        except (ValueError, RecursionError) as error:
            raise RecordError(
                f"not valid JSON ({getattr(error, 'msg', error)}); each line must be one object"
            ) from None
    if not isinstance(record, dict):
        raise RecordError("not a JSON object")
    return record
