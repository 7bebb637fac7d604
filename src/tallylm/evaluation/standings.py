"""Ranking models on one course."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tallylm import progress
from tallylm.evaluation.course import Course, Measured
from tallylm.evaluation.intervals import paired, ratio
from tallylm.interface import Adjustable, LanguageModel
from tallylm.text.sketch import Sketch
from tallylm.text.tokenizers.shared import SharedVocabulary

Interval = tuple[float, float]


@dataclass(frozen=True)
class Standing:
    """One model's row. Intervals are 95%."""

    name: str
    kind: str
    tokenizer: str
    bits_per_byte: float
    interval: Interval
    behind_best: float
    behind_interval: Interval
    """Paired: both models are resampled on the same blocks."""
    perplexity: float | None
    """Given only where every model cuts the text into the same tokens."""
    accuracy: float
    tokens: int
    oov: int
    model_bytes: int
    bytes_per_second: float
    fit_seconds: float | None
    context: int | None
    recency: bool | None
    training_tokens: int | None
    training_bytes: int | None
    seen: float | None


class Entry(NamedTuple):
    name: str
    model: LanguageModel
    info: Mapping[str, Any]
    size: int
    trained_on: Sketch | None
    fit_seconds: float | None


def standings(entries: Sequence[Entry], course: Course) -> list[Standing]:
    """From the fewest bits a byte to the most."""
    vocabulary = SharedVocabulary.of(
        [entry.model.tokenizer for entry in sorted(entries, key=lambda entry: entry.name)]
    )
    scoring = progress.track(entries, "Scoring", len(entries))
    results = [course.measure(entry.model, vocabulary) for entry in scoring]
    first, *others = (entry.model.tokenizer for entry in entries)
    same_tokens = len({own.tokens for own in results}) == 1 and all(
        map(first.has_tokens_of, others)
    )
    ranked = sorted(
        zip(entries, results, strict=True), key=lambda pair: (pair[1].bits.sum(), pair[0].name)
    )
    best = ranked[0][1]

    def standing(entry: Entry, own: Measured) -> Standing:
        model, info, sizes = entry.model, entry.info, course.block_sizes
        rate, gap = (
            paired(bits, sizes, compare=ratio) for bits in (own.bits, own.bits - best.bits)
        )
        return Standing(
            name=entry.name,
            kind=info["model"],
            tokenizer=info["tokenizer"],
            bits_per_byte=rate["value"],
            interval=(rate["low"], rate["high"]),
            behind_best=gap["value"],
            behind_interval=(gap["low"], gap["high"]),
            perplexity=math.exp(min(own.nats / own.tokens, 700)) if same_tokens else None,
            accuracy=own.hits / own.tokens,
            tokens=own.tokens,
            oov=own.oov,
            model_bytes=entry.size,
            bytes_per_second=course.speed(model),
            fit_seconds=entry.fit_seconds,
            context=info.get("context"),
            recency=model.options.get("recency") if isinstance(model, Adjustable) else None,
            training_tokens=info["training_tokens"],
            training_bytes=info["training_tokens"] and info["training_bytes"],
            seen=course.seen(entry.trained_on, model.tokenizer.normalization),
        )

    return [standing(*pair) for pair in ranked]
