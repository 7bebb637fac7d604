"""Prompts and their answers, from two fields of records."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any

from tallylm._base import progress
from tallylm._base.errors import InputError, require
from tallylm.text.formats.readers import Inputs, column_values, is_table, read_inputs, values_of
from tallylm.text.formats.records import Reading, RecordError, find_field, is_null, plain_value

LONGEST_PAIR = 1 << 14  # characters

_Row = tuple[str, Any, str]
"""A prompt, the value of its answer's field, and where it stands."""


def read_pairs(inputs: Inputs, reading: Reading, field: str) -> list[tuple[str, str]]:
    """Records whose answer is null or an empty cell are left out, as yet to be filled in."""
    require(field.lower() != reading.field.lower(), f"--answer names the prompt itself, {field!r}")
    pairs, unanswered = [], 0
    try:
        for prompt, value, where in _rows(inputs, replace(reading, other_fields=[field]), field):
            if is_null(value):
                unanswered += 1
                continue
            value = plain_value(value) if isinstance(value, Real) else value
            if not isinstance(value, str | int | float):
                raise InputError(f"{where}: the answer must be text or a number")
            answer = value.replace("\r\n", "\n") if isinstance(value, str) else json.dumps(value)
            if len(prompt) + len(answer) > LONGEST_PAIR:
                raise InputError(f"{where} passes the limit of {LONGEST_PAIR:,} characters")
            pairs.append((prompt, answer))
    except RecordError as error:
        raise InputError(f"--answer: a record has {error}") from None
    if not pairs:
        raise InputError(f"no record has an answer in the field {field!r}")
    if unanswered:
        progress.notice(f"Learning from {len(pairs):,} records; {unanswered:,} have no answer.")
    return pairs


def _rows(inputs: Inputs, reading: Reading, field: str) -> Iterator[_Row]:
    if is_table(inputs):
        items, values = inputs, column_values(inputs, field, "answer")
    else:
        items = list(values_of(inputs, reading.field))
        if all(isinstance(item, os.PathLike) for item in items):
            return _in_files(items, reading, field)
        are_records = all(isinstance(item, Mapping) for item in items)
        require(are_records, "--answer takes a table, records, or the Path of a file of them")
        values = (find_field(record, field) for record in items)
    prompts = chain.from_iterable(batch.texts.strings() for batch in read_inputs(items, reading))
    pairs = enumerate(zip(prompts, values, strict=True), 1)
    return ((prompt, value, f"record {number}") for number, (prompt, value) in pairs)


def _in_files(paths: Inputs, reading: Reading, field: str) -> Iterator[_Row]:
    for batch in read_inputs(paths, reading, "Reading"):
        if not batch.records:
            assert batch.source
            raise InputError(
                f"{batch.source.name} is plain text, which has no fields; give --format, or "
                "for lines such as abc=cba, --model ram-transformer --separator ="
            )
        rows = zip(batch.texts.strings(), batch.records(), strict=True)
        for index, (prompt, record) in enumerate(rows):
            value = find_field(record, field)
            yield prompt, None if batch.header and value == "" else value, batch.where(index)
