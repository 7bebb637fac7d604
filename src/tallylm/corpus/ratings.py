"""What `filter` ranks records by: a language model's bits a byte, or a label's probability."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import InputError
from tallylm.corpus.report import Decision
from tallylm.evaluation.scores import Scorer, score_batch
from tallylm.interface import BatchScorer
from tallylm.text.documents import Texts
from tallylm.text.formats.records import Batch, RecordError, find_field
from tallylm.text.labels import MARK, name_of

_TOLERANCE = 0.002  # for rounded scores, and for a network on another device


class Rating(Protocol):
    sign: ClassVar[int]
    """1 if lower scores are better, and else -1."""

    @property
    def limit(self) -> float:
        """The worst score that may stay."""

    @property
    def fields(self) -> Sequence[str]:
        """Those that it reads from each record."""

    def __call__(self, batch: Batch, blanks: Array) -> tuple[Array, Array]:
        """Each record's score and `Decision`. One that another figure drops has that figure."""


@dataclass(frozen=True, eq=False)
class ByProbability:
    """Or by any score for which higher is better."""

    score: Callable[[Batch], Array]
    least: float | None = None
    fields: Sequence[str] = ()
    sign: ClassVar[int] = -1

    @property
    def limit(self) -> float:
        return -math.inf if self.least is None else self.least

    def __call__(self, batch: Batch, blanks: Array) -> tuple[Array, Array]:
        scores = self.score(batch)
        return scores, (scores < self.limit) * np.uint8(Decision.TOO_LOW)


def stored_probabilities(names: Sequence[str], prefix: str, least: float, batch: Batch) -> Array:
    """What `classify` wrote. A label that it left out must be known to lie below `least`."""
    records, wanted = batch.fields(), set(map(_key_of, names))
    labels = field_values(batch, records, f"{prefix}label")
    best = _numbers(batch, records, f"{prefix}probability", np.zeros(len(records), np.bool_))
    shares = np.empty(len(records))
    for row, record in enumerate(records):
        try:
            lists = [_as_list(record.get(prefix + name)) for name in ("labels", "probabilities")]
            pairs = [(labels[row], best[row]), *zip(*lists, strict=True)]
            stored = {_key_of(label): float(probability) for label, probability in pairs}
        except (TypeError, ValueError):
            raise InputError(f"{batch.where(row)}: {prefix}labels is not as written") from None
        if not wanted & stored.keys() and least < 0.5 and least <= min(stored.values()):
            raise InputError(
                f"{batch.where(row)} holds no probability of {names[0]!r}; give a "
                "--min-probability of 0.5 or more and no --keep, or classify with a higher --top"
            )
        shares[row] = min(1, sum(stored.get(key, 0) for key in wanted))
    return shares


def _key_of(label: Any) -> str:
    """Less the marks that fastText and our CSV put before it."""
    return name_of(label).lower().removeprefix("'").removeprefix(MARK)


def _as_list(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value or []


def _numbers(batch: Batch, records: list[dict[str, Any]], field: str, skipped: Array) -> Array:
    values, numbers = field_values(batch, records, field), np.full(len(records), np.nan)
    for record in np.flatnonzero(~skipped).tolist():
        with suppress(TypeError, ValueError, OverflowError):
            numbers[record] = float(values[record])
        if not np.isfinite(numbers[record]):
            raise InputError(f"{batch.where(record)}: field {field!r} holds no score")
    return numbers


@dataclass(frozen=True, eq=False)
class ByBits:
    scorer: Scorer | None  # none if every score is reused
    reused: str | None  # the prefix of the fields that already hold the first model's scores
    lowest: float
    limit: float
    max_perplexity: float | None
    sign: ClassVar[int] = 1

    @property
    def fields(self) -> Sequence[str]:
        names = ["bits_per_byte", "perplexity"][: 1 + (self.max_perplexity is not None)]
        return [] if self.reused is None else [self.reused + name for name in names]

    def __call__(self, batch: Batch, blanks: Array) -> tuple[Array, Array]:
        own: list[Array] = []  # bits a byte, and perplexity if it is needed
        if self.fields:
            records = batch.fields()
            own = [_numbers(batch, records, field, blanks) for field in self.fields]
            if self.scorer:
                self._check_scores(self.scorer.model, batch, own[0])
        elif self.scorer and self.max_perplexity is not None:
            scored = score_batch(self.scorer.model, batch)
            own = [scored.bits_per_byte, scored.perplexity]
        scores = self.scorer.rates(batch, *own[:1]) if self.scorer else own[0]
        decisions = np.zeros(len(scores), np.uint8)
        decisions[scores > self.limit] = Decision.TOO_HIGH
        decisions[scores < self.lowest] = Decision.TOO_LOW
        if self.max_perplexity is not None:
            is_high = own[1] > self.max_perplexity
            decisions[is_high], scores[is_high] = Decision.HIGH_PERPLEXITY, own[1][is_high]
        return scores, decisions

    def _check_scores(self, model: BatchScorer, batch: Batch, stored: Array) -> None:
        """Score a few records of each batch again, to see that the scores are this model's."""
        rated = np.flatnonzero(np.isfinite(stored))
        for record in np.unique(rated[[0, len(rated) // 2, -1]]) if len(rated) else ():
            [text] = batch.texts[record : record + 1]
            scores = (score_batch(model, each).bits_per_byte[0] for each in _originals(text))
            if not any(abs(x - stored[record]) <= _TOLERANCE * (1 + x) for x in scores):
                raise InputError(
                    f"{batch.where(record)}: {self.fields[0]} is not this model's score; "
                    "name the model and options that scored it, or none"
                )


def _originals(text: bytes) -> Iterator[Batch]:
    """What a scored record may have been: a record or a whole file, and before a CSV's `'`."""
    for unmarked in dict.fromkeys([text, text.removeprefix(b"'")]):
        for ending, closed in ((b"", True), (b"\n", False), (b"", False)):
            yield Batch(Texts.of_bytes([unmarked + ending]), closed)


def field_values(batch: Batch, records: list[dict[str, Any]], field: str) -> list[Any]:
    values: list[Any] = []
    try:
        values.extend(find_field(record, field) for record in records)
    except RecordError as error:
        raise InputError(f"{batch.where(len(values))}: {error}") from None
    return values
