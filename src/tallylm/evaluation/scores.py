"""A score for each document."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, sums_between
from tallylm.interface import LanguageModel
from tallylm.kernels.jit import kernel
from tallylm.kernels.memory import read
from tallylm.text.batches import Batch
from tallylm.text.blanks import blank
from tallylm.text.filler import find_filler
from tallylm.text.framing import as_scored, frame
from tallylm.text.tokenizers.shared import SharedVocabulary


@dataclass(frozen=True)
class Scores:
    """One entry for each document. A blank one has NaN for both rates.

    Each field also answers to the name that `tallylm score` gives it, such as `lm_tokens`.
    """

    tokens: Array
    oov: Array
    log_prob: Array
    """The summed natural log."""
    perplexity: Array
    bits_per_byte: Array
    """What `filter` ranks by. Padding and repetition do not lower it."""

    @classmethod
    def join(cls, parts: Iterable["Scores"]) -> "Scores":
        none = cls(*np.zeros((2, 0), np.int64), *np.zeros((3, 0)))
        columns = zip(*(part.columns().values() for part in (none, *parts)), strict=True)
        return cls(*map(np.concatenate, columns))

    def columns(self, prefix: str = "") -> dict[str, Array]:
        return {prefix + field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.tokens)

    def __getattr__(self, name: str) -> Array:
        if not name.startswith("lm_"):
            raise AttributeError(name)
        column: Array = getattr(self, name.removeprefix("lm_"))
        return column


def score_batch(
    model: LanguageModel,
    batch: Batch,
    vocabulary: SharedVocabulary | None = None,
    *,
    lenient: bool = False,
) -> Scores:
    """Filler cannot lower `bits_per_byte`: its bytes are not counted.

    A text with much of it gets the worse of its rates with and without it, or if `lenient` the
    one without. With a `vocabulary`, unknown words cost what they cost its other models.
    """
    batch = as_scored(batch, model.tokenizer)
    filler, count = find_filler(batch.texts), len(batch.texts)
    both = replace(batch, texts=batch.texts + filler.remainders)
    totals, stuffed = _totals(model, both, vocabulary), filler.stuffed
    tokens, oov, log_prob, bits, sizes = (column[:count] for column in totals)
    with np.errstate(invalid="ignore", divide="ignore"):
        rates = bits / (sizes - filler.sizes)
        if len(stuffed):
            without = totals.bits[count:] / (totals.sizes[count:] - filler.padding)
            rates[stuffed] = np.maximum(without, 0 if lenient else bits[stuffed] / sizes[stuffed])
        perplexity = np.exp(np.minimum(-log_prob / tokens, 700))
    blanks = blank(batch.texts)
    perplexity[blanks] = rates[blanks] = np.nan
    return Scores(tokens, oov, log_prob, perplexity, rates)


class _Totals(NamedTuple):
    """One entry for each document."""

    tokens: Array
    oov: Array
    log_prob: Array
    bits: Array  # with the cost of unknown words
    sizes: Array


def _totals(model: LanguageModel, batch: Batch, vocabulary: SharedVocabulary | None) -> _Totals:
    tokenizer = model.tokenizer
    framing = frame(batch, tokenizer.unit)
    docs, oov, spelling = tokenizer.encode(framing.framed)
    if vocabulary and vocabulary.holds(tokenizer):
        spelling = vocabulary.cost_of_unknowns(tokenizer, framing.framed, oov)
    log_prob = np.empty(len(docs))
    _sum_predicted(
        np.asarray(model.log_probs(docs), np.float64), docs.offsets, docs.given, log_prob
    )
    bits = (spelling - log_prob) / math.log(2)
    columns = [docs.lengths - docs.given, oov, log_prob, bits, framing.sizes]
    if framing.offsets is not None:
        columns = [sums_between(column, framing.offsets, column.dtype) for column in columns]
    return _Totals(*columns)


@kernel
def _sum_predicted(values: Array, offsets: Array, given: Array, sums: Array) -> None:
    for document in range(len(sums)):
        total = 0.0
        for i in range(offsets[document] + given[document], offsets[document + 1]):
            total += read(values, i)
        sums[document] = total
