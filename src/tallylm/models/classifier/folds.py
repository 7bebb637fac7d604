"""Training one view, content or style, on all the texts but some that are held out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import kernel
from tallylm._kernels.memory import read
from tallylm._runtime import budget, scratch
from tallylm.models.classifier.examples import Block, Ragged
from tallylm.models.classifier.features import KINDS, NGRAM, WORD_PAIR, kinds_of
from tallylm.models.classifier.rows import Matrix, Rows, padded
from tallylm.models.classifier.svm import (
    Duals,
    Linear,
    Vectors,
    Workspace,
    add_texts,
    descend,
    fill_scores,
)

_KIND_SCALES = np.ones(KINDS, np.float32)
_KIND_SCALES[[NGRAM, WORD_PAIR]] = 0.65, 0.6
_UNKNOWN_MASS = 0.03  # of a rare word's
_PIVOT = 0.1  # of the median text's mass; it keeps a very short text from looking sure
_SMOOTHING = 0.02  # of naive Bayes' counts


class Part(NamedTuple):
    """A block of one view, with the row of each of its features."""

    block: Block
    rows: Array  # int32[features]
    counted: Array  # bool[features]: whether it adds to a length, as all but word pairs do
    labels: Ragged
    ranks: Array


class View(NamedTuple):
    parts: Sequence[Part]
    rows: Rows
    labels: int
    slots: int  # for each text's dual variables


class Fold:
    """The counts, feature scales and SVM of the texts whose rank is not in `held_out`."""

    def __init__(
        self, view: View, held_out: tuple[float, float] = (0, 0), scales: Array | None = None
    ) -> None:
        self.view, self._held_out, rows, parts = view, held_out, view.rows, view.parts
        low, high = held_out
        self.held = [np.flatnonzero((low <= p.ranks) & (p.ranks < high)) for p in parts]
        self.tallies = self._training_tallies() if low < high else rows.tallies
        self.totals = np.zeros(view.labels)
        _add_by_label(rows.labels, self.tallies, self.totals)
        self._balance = ((self.totals.mean() + 1) / (self.totals + 1)).astype(np.float32)
        texts = sum(len(part.ranks) for part in parts) - sum(map(len, self.held))
        self.scales = self._scales(texts) if scales is None else scales
        self.unknown_mass = np.float32(_UNKNOWN_MASS * np.log1p(texts) ** 2)
        masses = [scratch.keep(self._masses(part)) for part in parts]
        self.pivot = np.float32(_PIVOT * np.median(masses[0].sum(axis=1)) + 1e-3)
        self.norms = [scratch.keep(np.sqrt(mass.sum(axis=1) + self.pivot)) for mass in masses]
        held = np.concatenate([mass[held] for mass, held in zip(masses, self.held, strict=True)])
        self.known = held[:, 0] / (held.sum(axis=1) + 1e-9)
        self.svm = self._linear(np.zeros_like(rows.tallies))
        self.svm.biases[: view.labels] = -(view.labels > 2)  # most labels are wrong
        shapes = [(len(part.ranks), view.slots) for part in parts]
        self.duals = [Duals(*(scratch.keep(np.zeros(s, t)) for t in ("u2", "f4"))) for s in shapes]

    def _scales(self, texts: int) -> Array:
        rows = self.view.rows
        kinds, scales = kinds_of(rows.addresses), np.zeros(len(rows.addresses), np.float32)
        _fill_scales(rows, self.tallies, kinds, self._balance, texts, scales)
        scales *= _KIND_SCALES[kinds]
        return scales

    def vectors(self, part: int) -> tuple[Vectors, Workspace]:
        return self._vectors(self.view.parts[part], self.scales, self.norms[part])

    def _linear(self, weights: Array) -> Linear:
        labels = self.view.labels
        return Linear(
            Matrix(labels, self.view.rows.labels, weights), np.zeros(padded(labels), np.float32)
        )

    def _vectors(self, part: Part, scales: Array, norms: Array) -> tuple[Vectors, Workspace]:
        places = np.empty((len(part.rows), 2), np.int32)
        vectors = Vectors(part.block, places, np.empty(len(part.rows), np.float32), norms)
        _look_up(part.rows, self.view.rows.offsets, scales, vectors)
        budget.relieve()
        return vectors, Workspace.of(vectors, self.view.labels)

    def _training_tallies(self) -> Array:
        model = self._linear(self.view.rows.tallies.copy())
        ones = np.ones(len(self.view.rows.addresses), np.float32)
        for part, held in zip(self.view.parts, self.held, strict=True):
            block = part.block._replace(values=np.ones_like(part.block.values))
            norms = np.ones(len(part.ranks), np.float32)
            vectors, work = self._vectors(part._replace(block=block), ones, norms)
            add_texts(model, vectors, held, work, _less_each_label(part.labels))
        return model.matrix.weights

    def _masses(self, part: Part) -> Array:
        """Each text's squared length, from its known features and from its unknown ones."""
        units = np.empty((len(part.block.unit_offsets) - 1, 2), np.float32)
        masses = np.zeros((len(part.ranks), 2), np.float32)
        _fill_masses(
            part.block, part.counted, self.scales[part.rows], self.unknown_mass, units, masses
        )
        return masses

    def train(self, seed: int) -> None:
        """One pass over the texts, in a random order."""
        rng, (low, high) = np.random.default_rng(seed), self._held_out
        for index in rng.permutation(len(self.view.parts)).tolist():
            part = self.view.parts[index]
            texts = rng.permutation(np.flatnonzero((part.ranks < low) | (high <= part.ranks)))
            vectors, work = self.vectors(index)
            descend(self.svm, vectors, texts, work, self.duals[index], part.labels)

    def settle(self, epochs: int, seed: int) -> None:
        """Train some more, and take the mean of the weights after each pass, which is steadier."""
        current = self.svm.matrix.weights, self.svm.biases
        totals = [np.zeros_like(each) for each in current]
        for epoch in range(epochs):
            self.train(seed + epoch)
            for total, each in zip(totals, current, strict=True):
                total += each
        for total, each in zip(totals, current, strict=True):
            np.divide(total, epochs, out=each)

    def resume(self, duals: list[Duals]) -> None:
        """Go on from where another fold's training stands."""
        self.duals = duals
        for part, norms, part_duals in zip(self.view.parts, self.norms, duals, strict=True):
            vectors, work = self._vectors(part, self.scales, norms)
            add_texts(self.svm, vectors, np.arange(len(norms)), work, part_duals)

    def naive_bayes(self) -> Array:
        """Each entry's log probability, less that of a feature that the label never had."""
        balance = (self._balance / _SMOOTHING).astype(np.float32)
        weights: Array = np.log1p(self.tallies.clip(0) * balance[self.view.rows.labels])
        return weights

    def held_out_margins(self) -> Array:
        return self._held_out_scores(self.svm, self.scales)

    def held_out_pair_margins(self) -> Array:
        """The part of the margins that comes from word pairs."""
        scales = self.scales * (kinds_of(self.view.rows.addresses) == WORD_PAIR)
        return self._held_out_scores(self._linear(self.svm.matrix.weights), scales)

    def held_out_likelihoods(self, kinds: Sequence[int]) -> Array:
        """Naive Bayes scores from each kind of feature."""
        model, all_kinds = self._linear(self.naive_bayes()), kinds_of(self.view.rows.addresses)
        masks = ((all_kinds == kind) & (self.scales > 0) for kind in kinds)
        return np.array([self._held_out_scores(model, mask.astype("f4")) for mask in masks])

    def _held_out_scores(self, model: Linear, scales: Array) -> Array:
        scores = []
        for part, held, norms in zip(self.view.parts, self.held, self.norms, strict=True):
            scores.append(np.empty((len(held), self.view.labels), np.float32))
            vectors, work = self._vectors(part, scales, norms)
            fill_scores(model, vectors, held, work, scores[-1])
        return np.concatenate(scores)


def _less_each_label(labels: Ragged) -> Duals:
    sizes = np.diff(labels.offsets)
    filled = np.arange(sizes.max(initial=0)) < sizes[:, None]
    duals = Duals(np.zeros(filled.shape, np.uint16), -filled.astype(np.float32))
    duals.labels[filled] = labels.values
    return duals


@kernel
def _add_by_label(labels: Array, tallies: Array, totals: Array) -> None:
    for entry in range(len(labels)):
        totals[labels[entry]] += tallies[entry]


@kernel
def _look_up(rows: Array, offsets: Array, scales: Array, vectors: Vectors) -> None:
    for feature in range(len(rows)):
        row = read(rows, feature)
        vectors.places[feature, 0] = read(offsets, row)
        size = read(offsets, row + 1) - read(offsets, row)
        vectors.places[feature, 1] = size * (read(scales, row) != 0)
        vectors.scales[feature] = read(scales, row)


@kernel
def _fill_scales(
    rows: Rows, tallies: Array, kinds: Array, balance: Array, texts: int, scales: Array
) -> None:
    """A feature counts for more if it is rare, and if few labels share it."""
    labels = len(balance)
    prior = np.float32(1 / labels)
    unseen = prior * np.log(prior)
    for feature in range(len(scales)):
        count = total = weighted_logs = np.float32(0)
        seen = 0
        for entry in range(rows.offsets[feature], rows.offsets[feature + 1]):
            if tallies[entry] > 0:
                share = np.float32(tallies[entry] * balance[rows.labels[entry]])
                weighted_logs += (share + prior) * np.log(share + prior)
                count, total, seen = count + tallies[entry], total + share, seen + 1
        if count >= rows.least_counts[kinds[feature]]:
            entropy = np.log(total + 1) - (weighted_logs + (labels - seen) * unseen) / (total + 1)
            purity = max(1 - entropy / np.log(labels), 1e-4)
            scales[feature] = np.log(1 + texts / count) * np.sqrt(np.sqrt(purity))


@kernel
def _fill_masses(
    block: Block, counted: Array, scales: Array, unknown: np.float32, units: Array, masses: Array
) -> None:
    """Units are taken to share no feature, so that scoring can add up a length as it adds rows."""
    for unit in range(len(units)):
        known, missing = np.float32(0), 0
        for index in range(block.unit_offsets[unit], block.unit_offsets[unit + 1]):
            scale = read(scales, read(block.features, index))
            known, missing = known + scale * scale, missing + (scale == 0)
        is_counted = counted[block.features[block.unit_offsets[unit]]]
        units[unit, 0], units[unit, 1] = known * is_counted, missing * unknown * is_counted
    for text in range(len(masses)):
        for index in range(block.text_offsets[text], block.text_offsets[text + 1]):
            unit, square = read(block.units, index), read(block.values, index) ** 2
            masses[text, 0] += square * read(units, 2 * unit)
            masses[text, 1] += square * read(units, 2 * unit + 1)
