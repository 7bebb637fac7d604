"""A score for each document."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from tallylm.arrays import Array, sums_between
from tallylm.interface import LanguageModel
from tallylm.kernels.jit import kernel
from tallylm.kernels.memory import read
from tallylm.text.batches import Batch
from tallylm.text.blanks import blank
from tallylm.text.framing import frame, in_form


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


def score_batch(model: LanguageModel, batch: Batch) -> Scores:
    batch = in_form(batch, model.tokenizer.normalization)
    framing = frame(batch, model.tokenizer.unit)
    docs, oov, spelling = model.tokenizer.encode(framing.framed)
    log_prob = np.empty(len(docs))
    _sum_predicted(
        np.asarray(model.log_probs(docs), np.float64), docs.offsets, docs.given, log_prob
    )
    columns = [docs.lengths - docs.given, oov, log_prob, spelling, framing.sizes]
    if framing.offsets is not None:
        columns = [sums_between(column, framing.offsets, column.dtype) for column in columns]
    tokens, oov, log_prob, spelling, sizes = columns
    rated = np.where(blank(batch.texts), np.nan, log_prob)
    with np.errstate(invalid="ignore", divide="ignore"):
        perplexity = np.exp(np.minimum(-rated / tokens, 700))
        return Scores(tokens, oov, log_prob, perplexity, (spelling - rated) / sizes / math.log(2))


@kernel
def _sum_predicted(values: Array, offsets: Array, given: Array, sums: Array) -> None:
    for document in range(len(sums)):
        total = 0.0
        for i in range(offsets[document] + given[document], offsets[document + 1]):
            total += read(values, i)
        sums[document] = total
