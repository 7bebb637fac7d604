"""How much a text is like some examples, learned against a sample of the pool that it is from.

1. Rank the sample by its words' closeness to the examples' mean.
2. Smooth the ranking over each text's nearest neighbours, and count the best as examples too.
3. Fit ridge regression to tell those from the rest, rank again, and repeat from 2.

A hash puts every text in one of eight folds. Eight models are trained at once, as the labels of one
table, each without its own fold. So no text is scored by a model that was trained on it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tallylm._base.arrays import Array, offsets_of, spans
from tallylm._kernels.jit import kernel
from tallylm._runtime.parallel import map_shards
from tallylm.models.classifier import svm
from tallylm.models.classifier.assembly import assembled
from tallylm.models.classifier.examples import Examples, Ragged
from tallylm.models.classifier.features import KINDS, NGRAM, WORD, WORD_PAIR, kinds_of
from tallylm.models.classifier.folds import Fold
from tallylm.models.classifier.model import TableClassifier
from tallylm.models.classifier.training_set import TrainingSet
from tallylm.text.documents import Texts
from tallylm.text.framing import normalize

FOLDS = 8
SAMPLED_TEXTS, _SAMPLED_BYTES = 10_000, 6000  # of each text
_TEXTS_IN_A_BLOCK = 1000
_ROUNDS, _EPOCHS = 3, 2
_TRUSTED, _DOUBTED = 0.7, 1.3  # times the share to keep: taken as examples, and left out
_COST = 330.0  # shared among the examples, and again among the others
_NEIGHBOURS, _COMMONEST_LINK = 10, 300
_SMOOTHING, _SMOOTHING_STEPS = 0.8, 5


@dataclass(frozen=True, eq=False)
class Likeness:
    """Scores are standard deviations above the mean of the sample."""

    model: TableClassifier
    means: Array  # of each fold
    deviations: Array
    seed: int

    def __call__(self, texts: Texts) -> Array:
        texts = normalize(texts, "nfc")
        folds = _folds_of(texts, self.seed)
        scores = self.model.logits(texts)[np.arange(len(texts)), folds]
        standard: Array = (scores - self.means[folds]) / self.deviations[folds]
        return standard


def _hashes(texts: Iterable[bytes], seed: int) -> Array:
    """Of the part that a sample holds, so that a text and its part share a fold."""
    seed = int(seed)
    digests = [xxhash.xxh3_64_intdigest(text[: _SAMPLED_BYTES - 4], seed % 2**64) for text in texts]
    return np.array(digests, np.uint64)


def _folds_of(texts: Iterable[bytes], seed: int) -> Array:
    return (_hashes(texts, seed) % np.uint64(FOLDS)).astype(np.int64)


def sample_of(batches: Iterable[Texts], seed: int) -> list[bytes]:
    """The distinct texts with the lowest hashes, whatever their order. Long ones are cut."""
    chosen: dict[int, bytes] = {}
    limit = np.uint64(2**64 - 1)
    for batch in batches:
        texts = normalize(batch, "nfc")
        hashes = _hashes(texts, seed)
        for digest, text in zip(
            hashes[hashes <= limit].tolist(), texts[hashes <= limit], strict=True
        ):
            if text.strip():
                chosen[digest] = text[:_SAMPLED_BYTES].decode(errors="ignore").encode()
        if len(chosen) > 2 * SAMPLED_TEXTS:
            chosen = dict(sorted(chosen.items())[:SAMPLED_TEXTS])
            limit = np.uint64(max(chosen))
    return [text for _, text in sorted(chosen.items())[:SAMPLED_TEXTS]]


def fit_likeness(examples: list[bytes], sample: list[bytes], share: float, seed: int) -> Likeness:
    """`share` is about how much of the pool is wanted."""
    order = np.random.default_rng(seed).permutation(len(examples) + len(sample))
    texts = np.array(examples + sample, object)[order].tolist()
    in_pool, folds = order >= len(examples), _folds_of(texts, seed)
    trains_on = ~(in_pool[:, None] & (folds[:, None] == np.arange(FOLDS)))
    data = TrainingSet.of(_blocks(texts), FOLDS)
    by_words = _Learner(data, {WORD: 1.0})
    learner = _Learner(data, {WORD: 1.0, NGRAM: 0.4, WORD_PAIR: 0.35})
    links = _nearest_neighbours(by_words, in_pool)

    def standard(scores: Array) -> tuple[Array, Array, Array]:
        own = scores[np.arange(len(folds)), folds]
        pools = [own[in_pool & (folds == fold)] for fold in range(FOLDS)]
        if min(map(len, pools)) < 100:  # too few to measure each fold by
            pools = [own[in_pool] if in_pool.any() else own] * FOLDS
        means, deviations = np.array([(pool.mean(), pool.std() + 1e-9) for pool in pools]).T
        return (own - means[folds]) / deviations[folds], means, deviations

    targets = np.where(in_pool, -1, 1)
    by_words.add_means(_weights(targets, trains_on))
    scores, means, deviations = standard(by_words.scores())
    for round_ in range(_ROUNDS):
        ranked = np.flatnonzero(in_pool)[
            np.argsort(-_smoothed(scores, links)[in_pool], kind="stable")
        ]
        wanted = min(min(share, 0.5) * len(sample), len(examples) * 4 * 2**round_)
        targets = np.where(in_pool, -1, 1)
        targets[ranked[: int(wanted * _DOUBTED)]] = 0
        targets[ranked[: int(wanted * _TRUSTED)]] = 1
        learner.regress(_weights(targets, trains_on), seed + round_)
        scores, means, deviations = standard(learner.scores())
    names = list(map(str, range(FOLDS)))
    return Likeness(assembled(data, [learner.fold], names), means, deviations, seed)


def _blocks(texts: list[bytes]) -> Iterator[Examples]:
    for start, stop in spans(len(texts), _TEXTS_IN_A_BLOCK):
        labels = Ragged(np.arange(stop - start + 1), np.zeros(stop - start, np.int32))
        yield Examples(Texts.of_bytes(texts[start:stop]), labels, np.zeros(stop - start))


def _weights(targets: Array, trains_on: Array) -> Array:
    """`[texts, folds]`. In each fold the examples' sum to 1, and the others' to -1."""
    sides = [(targets == side)[:, None] & trains_on for side in (1, -1)]
    ones, others = (side / np.maximum(side.sum(axis=0), 1) for side in sides)
    weights: Array = (ones - others).astype(np.float32)
    return weights


class _Learner:
    """A linear model for each fold, on features weighted by their rarity and their kind."""

    def __init__(self, data: TrainingSet, kind_scales: dict[int, float]) -> None:
        view, by_kind = data.views[0], np.zeros(KINDS, np.float32)
        by_kind[list(kind_scales)] = list(kind_scales.values())
        self.counts = np.append(0, view.rows.tallies[view.rows.offsets[1:-1]])
        rarity = np.log1p(len(data.lengths) / self.counts.clip(1)) * (self.counts > 1)
        self.fold = Fold(
            view, scales=(rarity * by_kind[kinds_of(view.rows.addresses)]).astype("f4")
        )
        self.blocks = [self.fold.vectors(part) for part in range(len(view.parts))]

    def by_block(self, *arrays: Array) -> Iterator[tuple[Any, ...]]:
        for number, (vectors, work) in enumerate(self.blocks):
            rows = slice(number * _TEXTS_IN_A_BLOCK, (number + 1) * _TEXTS_IN_A_BLOCK)
            yield vectors, np.arange(len(vectors.norms)), work, *(array[rows] for array in arrays)

    def add_means(self, weights: Array) -> None:
        self.fold.svm.biases[:] = 0
        labels = np.tile(np.arange(FOLDS, dtype=np.uint16), (len(weights), 1))
        for vectors, texts, work, *duals in self.by_block(labels, weights):
            svm.add_texts(self.fold.svm, vectors, texts, work, svm.Duals(*duals))

    def regress(self, weights: Array, seed: int) -> None:
        model, rng = self.fold.svm, np.random.default_rng(seed)
        model.matrix.weights[:], model.biases[:] = 0, 0
        blocks = list(self.by_block(weights * _COST, np.zeros_like(weights)))
        for _ in range(_EPOCHS):
            for vectors, texts, work, costs, duals in blocks:
                svm.regress(model, vectors, rng.permutation(texts), work, costs, duals)

    def scores(self) -> Array:
        scores = np.empty((sum(len(vectors.norms) for vectors, _ in self.blocks), FOLDS), "f4")
        list(map_shards(lambda job: svm.fill_scores(self.fold.svm, *job), self.by_block(scores)))
        return scores


def _nearest_neighbours(learner: _Learner, in_pool: Array) -> tuple[Array, Array]:
    """Links, each way, between each text of the pool and those that best share its rare words."""
    sizes, features, values = [], [], []
    for vectors, _, work in learner.by_block():
        room = int(np.diff(vectors.block.unit_offsets)[vectors.block.units].sum())
        listed = (
            np.zeros(len(vectors.norms) + 1, np.int64),
            np.empty(room, "i4"),
            np.empty(room, "f4"),
        )
        svm.list_vectors(vectors, FOLDS, work, *listed)
        sizes.append(np.diff(listed[0]))
        features.append(listed[1][: listed[0][-1]] // FOLDS + 1)
        values.append(listed[2][: listed[0][-1]].copy())
    texts = np.repeat(np.arange(len(in_pool)), np.concatenate(sizes))
    words = np.concatenate(features)
    kept = (learner.counts[words] <= _COMMONEST_LINK) & in_pool[texts]
    texts, words, weights = texts[kept], words[kept], np.concatenate(values)[kept]
    order, count = np.argsort(words, kind="stable"), len(in_pool)
    by_text = offsets_of(np.bincount(texts, minlength=count)), words.astype(np.int64), weights
    by_word = offsets_of(np.bincount(words)), texts[order], weights[order]
    nearest = np.full((count, _NEIGHBOURS), -1)
    _fill_nearest(by_text, by_word, np.zeros(count, "f4"), np.empty(_NEIGHBOURS, "f4"), nearest)
    ones, others = np.nonzero(nearest >= 0)[0], nearest[nearest >= 0]
    return np.append(ones, others), np.append(others, ones)


@kernel
def _fill_nearest(by_text: Any, by_word: Any, sums: Array, best: Array, nearest: Array) -> None:
    """The first two are one sparse matrix, by row and by column: offsets, ids and values."""
    for text in range(len(nearest)):
        for entry in range(by_text[0][text], by_text[0][text + 1]):
            word, weight = by_text[1][entry], by_text[2][entry]
            for index in range(by_word[0][word], by_word[0][word + 1]):
                sums[by_word[1][index]] += weight * by_word[2][index]
        sums[text] = 0
        for rank in range(len(best)):
            best[rank] = 0
        for other in range(len(sums)):
            rank = len(best) - 1
            if sums[other] > best[rank]:
                while rank and sums[other] > best[rank - 1]:
                    best[rank], nearest[text, rank] = best[rank - 1], nearest[text, rank - 1]
                    rank -= 1
                best[rank], nearest[text, rank] = sums[other], other
            sums[other] = 0


def _smoothed(scores: Array, links: tuple[Array, Array]) -> Array:
    texts, neighbours = links
    degrees, smooth = np.bincount(texts, minlength=len(scores)), scores
    for _ in range(_SMOOTHING_STEPS):
        sums = np.bincount(texts, smooth[neighbours], len(scores))
        around = np.where(degrees, sums / np.maximum(degrees, 1), smooth)
        smooth = (1 - _SMOOTHING) * scores + _SMOOTHING * around
    return smooth
