"""Measuring a model on text.

`score_batch` gives a score for each document. `evaluate` gives one token-weighted result for a
whole text, from the model as it is or from an adaptation that goes on learning from that text.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, offsets_of, sums_between
from tallylm._base.errors import InputError, OptionError
from tallylm._kernels.jit import kernel
from tallylm._kernels.memory import read
from tallylm._runtime.parallel import map_shards
from tallylm.evaluation.conditional import Conditions, continued
from tallylm.interface import Adaptation, BatchScorer, LanguageModel, TokenScores
from tallylm.text.documents import Documents, Texts
from tallylm.text.filler import blank, find_filler, padding_of
from tallylm.text.formats.records import Batch
from tallylm.text.framing import as_scored, check_window, frame, windows
from tallylm.text.sketch import Sketch, leak_warning
from tallylm.text.tokenizers import SharedVocabulary, Tokenizer

_MERGED_BYTES = 1 << 18
# How much `_ByUpdates` reads between updates, each of which costs as much as the model is large.
_FEWEST_TOKENS, _SHARE_OF_TRAINING = 256, 1 / 128
_CONTEXT = 1024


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
    batch = as_scored(batch, model.tokenizer)
    filler, count = find_filler(batch.texts), len(batch.texts)
    both = replace(batch, texts=batch.texts + filler.remainders)
    stuffed = filler.stuffed
    if conditions:
        contexts = [*conditions.contexts, *(conditions.contexts[i] for i in stuffed.tolist())]
        totals = _totals_after(model, both, Conditions(contexts, conditions.end))
    else:
        totals = _totals(model, both, vocabulary)
    tokens, oov, log_prob, bits, sizes = (column[:count] for column in totals)
    with np.errstate(invalid="ignore", divide="ignore"):
        rates = bits / (sizes - filler.sizes)
        if len(stuffed):
            without = totals.bits[count:] / (totals.sizes[count:] - filler.padding)
            choose = np.minimum if lenient else np.maximum
            rates[stuffed] = choose(without, bits[stuffed] / sizes[stuffed])
        perplexity = np.exp(np.minimum(-log_prob / tokens, 700))
    blanks = blank(batch.texts)
    perplexity[blanks] = rates[blanks] = np.nan
    return Scores(tokens, oov, log_prob, perplexity, rates)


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
    framing = frame(batch, tokenizer.unit)
    docs, oov, spelling = tokenizer.encode(framing.framed)
    if vocabulary and vocabulary.holds(tokenizer):
        spelling = vocabulary.cost_of_unknowns(tokenizer, framing.framed, oov)
    log_prob = _log_prob_of_each(model, docs)
    bits = (spelling - log_prob) / math.log(2)
    columns = [docs.lengths - docs.given, oov, log_prob, bits, framing.sizes]
    if framing.offsets is not None:
        columns = [sums_between(column, framing.offsets, column.dtype) for column in columns]
    return _Totals(*columns)


def _totals_after(model: BatchScorer, batch: Batch, conditions: Conditions) -> _Totals:
    _, (docs, oov, spelling), known, lines = continued(model, batch.texts.strings(), conditions)
    log_prob = np.minimum(_log_prob_of_each(model, docs) - known, 0)
    columns = [docs.lengths - docs.given, oov, log_prob, (spelling - log_prob) / math.log(2)]
    if len(docs) > len(batch.texts):
        columns = [sums_between(column, lines, column.dtype) for column in columns]
    return _Totals(*columns, batch.texts.sizes + conditions.end)  # type: ignore[call-arg]


def _log_prob_of_each(model: BatchScorer, docs: Documents) -> Array:
    logs, sums = np.asarray(model.log_probs(docs), np.float64), np.empty(len(docs))
    _sum_predicted(logs, docs.offsets, docs.given, sums)
    return sums


@kernel
def _sum_predicted(values: Array, offsets: Array, given: Array, sums: Array) -> None:
    for document in range(len(sums)):
        total = 0.0
        for i in range(offsets[document] + given[document], offsets[document + 1]):
            total += read(values, i)
        sums[document] = total


@dataclass(frozen=True)
class Evaluation:
    """What `Model.evaluate` measured on all the text. `oov` counts the unknown tokens.

    Examples:
        >>> result = model.evaluate(["the cat flew"])
        >>> result.tokens, result.oov
        (4, 1)
    """

    tokens: int
    bytes: int
    oov: int
    cross_entropy: float
    """Nats a token."""
    perplexity: float
    bits_per_byte: float
    """Includes the cost of spelling out unknown words, so it compares across tokenizers."""
    accuracy: float
    """The share of tokens that no other token outranked."""
    seen: float | None
    """The estimated share of the text that was in the training text, if that can be told."""
    protocol: dict[str, Any]


def evaluate(
    model: LanguageModel,
    batches: Iterable[Batch],
    docs: str,
    window: int | None = None,
    stride: int | None = None,
    trained_on: Sketch | None = None,
    adaptation: Adaptation | None = None,
) -> Evaluation:
    check_window(window, stride)

    def measure(batch: Batch) -> list[float]:
        batch = as_scored(batch, model.tokenizer)
        framing = frame(batch, model.tokenizer.unit)
        documents, oov, spelling = model.tokenizer.encode(framing.framed)
        tokens, nats, hits = 0, 0.0, 0
        for blocks in windows(documents, window, stride):
            predicted = blocks.predicted()
            scores = (adaptation or model).score_tokens(blocks)
            tokens += int(predicted.sum())
            nats -= scores.log_probs[predicted].sum(dtype=np.float64)
            hits += int(scores.hits[predicted].sum())
        overlap = trained_on.overlap(batch.texts) if trained_on else (0, 0)
        sizes = framing.sizes.sum(), erased_bytes(model.tokenizer, batch.texts)
        return [tokens, *sizes, oov.sum(), nats, spelling.sum(), hits, *overlap]

    measured = map(measure, _merged(batches)) if adaptation else map_shards(measure, batches)
    totals = sum(map(np.array, measured), np.zeros(9))
    tokens, size, erased, oov, nats, spelling, hits, repeated, sampled = totals.tolist()
    if not tokens:
        raise InputError("there is no text to evaluate")
    protocol = {"tokenizer": model.tokenizer.spec, "docs": docs, "window": window}
    protocol["stride"] = stride or window
    protocol["adapt"] = bool(adaptation)
    if adaptation:
        protocol["adapt_every"] = adaptation.every
    seen = repeated / sampled if sampled else None
    if warning := leak_warning("The model", seen):
        progress.warn(warning)
    return Evaluation(
        tokens=int(tokens),
        bytes=int(size),
        oov=int(oov),
        cross_entropy=nats / tokens,
        perplexity=math.exp(min(nats / tokens, 700)),
        bits_per_byte=(nats + spelling) / (size - erased) / math.log(2),
        accuracy=hits / tokens,
        seen=seen,
        protocol=protocol | dict(model.runtime_options()),
    )


def erased_bytes(tokenizer: Tokenizer, texts: Texts) -> int:
    """The padding that word tokens do not pay for, and so may not count in their favour."""
    return int(padding_of(texts).sum()) if tokenizer.spec == "word" else 0


def _merged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Small files together, since each call of an adaptation has a fixed cost."""
    for closed, run in groupby(batches, lambda batch: batch.closed):
        held: list[bytes] = []
        size = 0
        for batch in run:
            held += batch.texts
            if (size := size + len(batch.texts.data)) >= _MERGED_BYTES:
                yield Batch(Texts.of_bytes(held), closed)
                held, size = [], 0
        if held:
            yield Batch(Texts.of_bytes(held), closed)


def adaptation_of(model: LanguageModel, tokens: int) -> Adaptation:
    """`tokens` is the size of the model's training text. The model itself never changes."""
    if adaptation := model.adapting():
        return adaptation
    try:
        model.check_updatable()
    except OptionError as error:
        raise OptionError(f"--adapt needs a model that can learn, but {error}") from None
    return _ByUpdates(model, tokens)


class _ByUpdates:
    """Scores a stretch of text, then updates the model with it."""

    def __init__(self, model: LanguageModel, tokens: int) -> None:
        self._model, self._tokens = model, tokens
        self._pending: list[Documents] = []
        self._unended = np.zeros(0, np.int32)  # a line or record is learned whole
        self.every = self._due = self._stretch()

    def score_tokens(self, docs: Documents) -> TokenScores:
        size, start = len(docs.tokens), 0
        logs, hits = np.zeros(size), np.zeros(size, np.bool_)
        while start < size:
            if self._due <= 0:
                self._update()
            stop = min(size, start + self._due)
            part = docs.section(start, stop, _CONTEXT)
            found = self._model.score_tokens(part).at(slice(start - stop, None))
            logs[start:stop], hits[start:stop] = found.log_probs, found.hits
            self._pending.append(self._new_in(part))
            self._due -= stop - start
            start = stop
        return TokenScores(logs, hits)

    def _new_in(self, docs: Documents) -> Documents:
        """Without the context, which was learned where it was scored. Windows are joined again."""
        tokens, tokenizer = docs.tokens[docs.predicted()], self._model.tokenizer
        if tokenizer.unit == "stream":
            return Documents(tokens, offsets_of(docs.lengths - docs.given), np.zeros(len(docs)))
        tokens = np.append(self._unended, tokens)
        ends = np.append(0, np.flatnonzero(tokens == tokenizer.end) + 1)
        self._unended = tokens[ends[-1] :]
        return Documents(tokens[: ends[-1]], ends, np.zeros(len(ends) - 1)).as_lines(tokenizer.end)

    def _update(self) -> None:
        docs, self._pending = Documents.join(self._pending), []
        if docs.predicted().any():
            self._model = self._model.updated(docs, self._model.tokenizer, seed=0)
        self._tokens += len(docs.tokens)
        self._due = self._stretch()

    def _stretch(self) -> int:
        return max(_FEWEST_TOKENS, int(_SHARE_OF_TRAINING * self._tokens))
