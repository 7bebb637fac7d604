"""What a filter needs to know of each record: its score, its group, and any plain fault."""

import json
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.corpus.repetition import degenerate
from tallylm.corpus.writers import place_of, records_of
from tallylm.errors import InputError
from tallylm.evaluation.scores import score_batch
from tallylm.interface import LanguageModel
from tallylm.text.batches import Batch
from tallylm.text.blanks import blank
from tallylm.text.records import RecordError, find_field


class Verdict(IntEnum):
    KEPT = 0
    BLANK = 1
    REPETITIVE = 2
    TOO_LOW = 3
    TOO_HIGH = 4


class Judged(NamedTuple):
    scores: Array
    verdicts: Array
    groups: list[str] | None


@dataclass(frozen=True, eq=False)
class Judge:
    model: LanguageModel
    against: LanguageModel | None = None
    reuse: str | None = None  # the field that already holds the first model's score
    by: str | None = None
    keep_repetitive: bool = False
    lowest: float = -np.inf
    highest: float = np.inf

    def __call__(self, batch: Batch) -> Judged:
        blanks = blank(batch.texts)
        records = records_of(batch) if self.reuse or self.by else []
        if self.reuse:
            scores = self._stored_scores(batch, _values(batch, records, self.reuse), blanks)
        else:
            scores = score_batch(self.model, batch).bits_per_byte
        if self.against:
            scores = scores - score_batch(self.against, batch).bits_per_byte
        verdicts = np.zeros(len(scores), np.uint8)
        verdicts[scores > self.highest] = Verdict.TOO_HIGH
        verdicts[scores < self.lowest] = Verdict.TOO_LOW
        if not self.keep_repetitive:
            verdicts[degenerate(batch.texts)] = Verdict.REPETITIVE
        verdicts[blanks] = Verdict.BLANK
        groups = list(map(_group_name, _values(batch, records, self.by))) if self.by else None
        return Judged(scores, verdicts, groups)

    def _stored_scores(self, batch: Batch, values: list[Any], blanks: Array) -> Array:
        scores = np.full(len(values), np.nan)
        for record in np.flatnonzero(~blanks).tolist():
            try:
                scores[record] = float(values[record])
            except (TypeError, ValueError, OverflowError):
                scores[record] = np.nan
            if not np.isfinite(scores[record]):
                raise InputError(f"{place_of(batch, record)}: field {self.reuse!r} holds no score")
        return scores


def _values(batch: Batch, records: list[dict[str, Any]], field: str) -> list[Any]:
    values: list[Any] = []
    try:
        values.extend(find_field(record, field) for record in records)
    except RecordError as error:
        raise InputError(f"{place_of(batch, len(values))}: {error}") from None
    return values


def _group_name(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
