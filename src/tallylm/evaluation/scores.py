"""A score for each document: what `score` gives and `filter` ranks by."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, sums_between
from tallylm._kernels.jit import kernel
from tallylm._kernels.memory import read
from tallylm.evaluation.conditional import Conditions, continued
from tallylm.interface import BatchScorer
from tallylm.text.documents import Documents, Texts
from tallylm.text.filler import blank, find_filler
from tallylm.text.formats.records import Batch
from tallylm.text.framing import FOLDED_FORMS, as_scored, frame
from tallylm.text.prefixes import composed
from tallylm.text.tokenizers import Framed, SharedVocabulary

_MOST_NATS = 700  # of a token, so that a perplexity stays finite


@dataclass(frozen=True)
class Scores:
    """What `Model.score` gives: arrays with one entry for each document.

    A blank document has NaN for both rates. Each field also answers to the name that
    `tallylm score` gives it, such as `lm_tokens`.

    Examples:
        >>> scores = model.score(["the cat sat", "a zebra"])
        >>> scores.tokens.tolist(), scores.oov.tolist()
        ([4, 3], [0, 2])
    """

    tokens: Array
    oov: Array
    log_prob: Array
    """The summed natural log."""
    perplexity: Array
    bits_per_byte: Array
    """What `filter` ranks by. Padding and repetition do not lower it."""
    difference: Array | None = None
    """With `against`: bits a byte less that model's, which `filter` then ranks by."""

    @classmethod
    def join(cls, parts: Iterable["Scores"]) -> "Scores":
        none = cls(*np.zeros((2, 0), np.int64), *np.zeros((3, 0)))
        columns = zip(*(part.columns().values() for part in [*parts] or [none]), strict=True)
        return cls(*map(np.concatenate, columns))

    def columns(self, prefix: str = "") -> dict[str, Array]:
        return {prefix + name: value for name, value in vars(self).items() if value is not None}

    def __len__(self) -> int:
        return len(self.tokens)

    def __getattr__(self, name: str) -> Array:
        if not name.startswith("lm_"):
            raise AttributeError(name)
        column: Array = getattr(self, name.removeprefix("lm_"))
        return column


def score_batch(
    model: BatchScorer,
    batch: Batch,
    vocabulary: SharedVocabulary | None = None,
    conditions: Conditions | None = None,
    *,
    lenient: bool = False,
) -> Scores:
    """Filler cannot lower `bits_per_byte`: its bytes are not counted.

    A text with much of it gets the worse of its rates with and without it, or if `lenient` the
    better. With a `vocabulary`, unknown words cost what they cost its other models.
    """
    batch = as_scored(batch, model.tokenizer, trims=not conditions)
    texts, filler = batch.texts, find_filler(batch.texts)
    if len(filler.stuffed):  # what is left of those texts is scored too, after all the others
        batch = replace(batch, texts=texts + filler.remainders)
        conditions = conditions and conditions.with_copies(filler.stuffed.tolist())
    totals = (
        _totals_after(model, batch, conditions) if conditions else _totals(model, batch, vocabulary)
    )
    count = len(texts)
    perplexity, rates = np.empty(count), np.empty(count)
    _fill_rates(
        totals,
        filler.sizes,
        filler.stuffed,
        filler.padding,
        lenient,
        blank(texts),
        perplexity,
        rates,
    )
    tokens, oov, log_prob, _, _ = totals
    return Scores(tokens[:count], oov[:count], log_prob[:count], perplexity, rates)


def score_line(model: BatchScorer, text: str) -> Scores | None:
    """What `score_batch` gives one ordinary line, in half the time. None for any other text."""
    tokenizer = model.tokenizer
    is_plain = tokenizer.ends_lines and tokenizer.normalization not in FOLDED_FORMS
    if not (is_plain and text.replace("\t", " ").isprintable() and text.strip()):
        return None
    texts = Texts.of_bytes([composed(text, tokenizer).encode()])
    if tokenizer.without_skipped(texts) is not texts or len((filler := find_filler(texts)).stuffed):
        return None
    docs, oov, spelling = tokenizer.encode(Framed(texts, True, True))
    logs = model.log_probs(docs).tolist()[docs.given.item() :]
    log_prob = reduce(add, logs)  # in the kernel's order, which `sum` need not keep
    perplexity = math.exp(min(-log_prob / len(logs), _MOST_NATS))
    rate = (spelling.item() - log_prob) / math.log(2) / (len(texts.data) + 1 - filler.sizes.item())
    floats = np.array([log_prob, perplexity, rate])
    return Scores(np.array([len(logs)]), oov, floats[:1], floats[1:2], floats[2:])


@kernel
def _fill_rates(
    totals: "_Totals",
    filler: Array,
    stuffed: Array,
    padding: Array,
    lenient: bool,
    blanks: Array,
    perplexity: Array,
    rates: Array,
) -> None:
    tokens, _, log_prob, bits, sizes = totals
    for text in range(len(rates)):
        perplexity[text] = math.exp(min(-log_prob[text] / tokens[text], _MOST_NATS))
        rates[text] = bits[text] / (sizes[text] - filler[text])
    for number, text in enumerate(stuffed):
        remainder = len(rates) + number
        without = bits[remainder] / (sizes[remainder] - padding[number])
        whole = bits[text] / sizes[text]
        rates[text] = np.minimum(without, whole) if lenient else np.maximum(without, whole)
    for text in range(len(rates)):
        if blanks[text]:
            perplexity[text] = rates[text] = math.nan


@dataclass(frozen=True, eq=False)
class Scorer:
    """`score_batch`, with the difference from a second model if there is one."""

    model: BatchScorer
    against: BatchScorer | None = None

    @cached_property
    def vocabulary(self) -> SharedVocabulary | None:
        return SharedVocabulary.of([each.tokenizer for each in (self.model, self.against) if each])

    def after(self, conditioned: tuple[Batch, Conditions]) -> Scores:
        """The first model's scores for texts that follow contexts or have no end marker."""
        batch, conditions = conditioned
        return score_batch(self.model, batch, conditions=conditions)

    def __call__(self, batch: Batch) -> Scores:
        scores = score_batch(self.model, batch)
        if not self.against:
            return scores
        return replace(scores, difference=self.rates(batch, scores.bits_per_byte))

    def columns(self, prefix: str, batch: Batch) -> dict[str, Array]:
        return self(batch).columns(prefix)

    def of_nothing(self) -> Scores:
        return replace(Scores.join([]), difference=np.zeros(0) if self.against else None)

    def rates(self, batch: Batch, known: Array | None = None) -> Array:
        """What `filter` ranks by. `known` has the first model's own bits a byte."""
        if known is None or self.vocabulary:  # its own charge unknown words by its vocabulary alone
            known = score_batch(self.model, batch, self.vocabulary).bits_per_byte
        if not self.against:
            return known
        # Filler that the second model finds dear must not count in a record's favour.
        rates: Array = (
            known - score_batch(self.against, batch, self.vocabulary, lenient=True).bits_per_byte
        )
        return rates


class _Totals(NamedTuple):
    """One entry for each document."""

    tokens: Array
    oov: Array
    log_prob: Array
    bits: Array  # with the cost of unknown words
    sizes: Array


def _totals(model: BatchScorer, batch: Batch, vocabulary: SharedVocabulary | None) -> _Totals:
    tokenizer = model.tokenizer
    framing = frame(batch, tokenizer.unit, tokenizer.ends_lines)
    docs, oov, spelling = tokenizer.encode(framing.framed)
    if vocabulary and vocabulary.holds(tokenizer):
        spelling = vocabulary.cost_of_unknowns(tokenizer, framing.framed, oov)
    totals = _summed(model, docs, oov, spelling, np.zeros(len(oov)), framing.sizes)
    if framing.offsets is None:
        return totals
    return _Totals(*(sums_between(column, framing.offsets, column.dtype) for column in totals))


def _totals_after(model: BatchScorer, batch: Batch, conditions: Conditions) -> _Totals:
    _, encoded, known, lines = continued(model, batch.texts.strings(), conditions)
    end = conditions.end and model.tokenizer.ends_lines
    totals = _summed(model, *encoded, known, batch.texts.sizes + end)
    if len(known) == len(batch.texts):
        return totals
    columns = (sums_between(column, lines, column.dtype) for column in totals[:-1])
    return _Totals._make([*columns, totals.sizes])


def _summed(
    model: BatchScorer, docs: Documents, oov: Array, spelling: Array, known: Array, sizes: Array
) -> _Totals:
    """`known` is the log probability that each document's is divided by."""
    logs, count = np.asarray(model.log_probs(docs), np.float64), len(oov)
    tokens, log_prob, bits = np.empty(count, np.int64), np.empty(count), np.empty(count)
    _sum_predicted(logs, docs.offsets, docs.given, spelling, known, tokens, log_prob, bits)
    return _Totals(tokens, oov, log_prob, bits, sizes)


@kernel
def _sum_predicted(
    logs: Array,
    offsets: Array,
    given: Array,
    spelling: Array,
    known: Array,
    tokens: Array,
    log_prob: Array,
    bits: Array,
) -> None:
    for document in range(len(tokens)):
        start, stop, total = offsets[document] + given[document], offsets[document + 1], 0.0
        for i in range(start, stop):
            total += read(logs, i)
        if known[document]:  # it comes from a search, and may be a little too low
            total = min(total - known[document], 0.0)
        tokens[document], log_prob[document] = stop - start, total
        bits[document] = (spelling[document] - total) / math.log(2)
