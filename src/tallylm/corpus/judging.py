"""What a filter needs to know of each record: its score, its group, and any plain fault."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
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
from tallylm.text.documents import Texts
from tallylm.text.records import RecordError, find_field
from tallylm.text.tokenizers.shared import SharedVocabulary

_TOLERANCE = 0.002  # for rounded scores, and for a network on another device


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
    model: LanguageModel | None  # none if every score is reused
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
        # A stored score charges unknown words by the model's own vocabulary.
        if self.model and (self._vocabulary or not self.reuse):
            scores = score_batch(self.model, batch, self._vocabulary).bits_per_byte
        if self.against:  # filler that it finds dear must not count in a record's favour
            other = score_batch(self.against, batch, self._vocabulary, lenient=True)
            scores = scores - other.bits_per_byte
        verdicts = np.zeros(len(scores), np.uint8)
        verdicts[scores > self.highest] = Verdict.TOO_HIGH
        verdicts[scores < self.lowest] = Verdict.TOO_LOW
        if not self.keep_repetitive:
            verdicts[degenerate(batch.texts)] = Verdict.REPETITIVE
        verdicts[blanks] = Verdict.BLANK
        groups = list(map(_group_name, _values(batch, records, self.by))) if self.by else None
        return Judged(scores, verdicts, groups)

    @cached_property
    def _vocabulary(self) -> SharedVocabulary | None:
        return SharedVocabulary.of([each.tokenizer for each in (self.model, self.against) if each])

    def _stored_scores(self, batch: Batch, values: list[Any], blanks: Array) -> Array:
        scores = np.full(len(values), np.nan)
        for record in np.flatnonzero(~blanks).tolist():
            try:
                scores[record] = float(values[record])
            except (TypeError, ValueError, OverflowError):
                scores[record] = np.nan
            if not np.isfinite(scores[record]):
                raise InputError(f"{place_of(batch, record)}: field {self.reuse!r} holds no score")
        if self.model:
            self._check_scores(self.model, batch, scores)
        return scores

    def _check_scores(self, model: LanguageModel, batch: Batch, stored: Array) -> None:
        """Score a few records of each batch again, to see that the scores are this model's."""
        rated = np.flatnonzero(np.isfinite(stored))
        for record in np.unique(rated[[0, len(rated) // 2, -1]]) if len(rated) else ():
            [text] = batch.texts[record : record + 1]
            closest = math.inf
            for original in _originals(text):
                score = score_batch(model, original).bits_per_byte[0]
                closest = min(closest, score, key=lambda each: abs(each - stored[record]))
                if abs(closest - stored[record]) <= _TOLERANCE * (1 + stored[record]):
                    break
            else:
                raise InputError(
                    f"{place_of(batch, record)}: {self.reuse} is {stored[record]:.4g} and this "
                    f"model gives {closest:.4g}; name the model and options that scored it, or none"
                )


def _originals(text: bytes) -> Iterator[Batch]:
    """What a scored record may have been: a record or a whole file, and before a CSV's `'`."""
    for unmarked in dict.fromkeys([text, text.removeprefix(b"'")]):
        for ending, closed in ((b"", True), (b"\n", False), (b"", False)):
            yield Batch(Texts.of_bytes([unmarked + ending]), closed)


def _values(batch: Batch, records: list[dict[str, Any]], field: str) -> list[Any]:
    values: list[Any] = []
    try:
        values.extend(find_field(record, field) for record in records)
    except RecordError as error:
        raise InputError(f"{place_of(batch, len(values))}: {error}") from None
    return values


def _group_name(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
