"""A linear support vector machine for each label, by dual coordinate descent on the squared hinge.

This is LIBLINEAR's method (Hsieh et al., 2008), with all labels trained in one pass. A text keeps
dual variables only for the few labels that it matters most to, so many labels need little memory.
"""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.memory import keep_rolled, read, write
from tallylm.models.classifier.examples import Block, Ragged
from tallylm.models.classifier.rows import Listed, Matrix, add_rows, add_to_rows, list_row, padded

_COST = 1.0  # the SVM's C; from 0.3 to 3 made no difference on ten sets
_BIAS_INPUT = np.float32(0.3)


class Linear(NamedTuple):
    matrix: Matrix
    biases: Array  # float32[padded(labels)]


class Vectors(NamedTuple):
    """A block's texts as feature vectors. A value is a count times a scale, over a norm."""

    block: Block
    places: Array  # int32[features, 2]: the first entry of each feature's row, and its size
    scales: Array  # float32[features]
    norms: Array  # float32[texts]


class Duals(NamedTuple):
    """For each text, some labels and their dual variables, signed as the targets are."""

    labels: Array  # uint16[texts, slots]
    values: Array  # float32[texts, slots]


class Workspace(NamedTuple):
    totals: Array  # float32[features]: zero between texts
    features: Array  # int32[features + 1]: those of one text
    listed: Listed
    scores: Array  # float32[padded(labels)]
    steps: Array  # float32[padded(labels)]: zero between texts
    candidates: Array  # int32[labels + 1]

    @classmethod
    def of(cls, vectors: Vectors, labels: int) -> "Workspace":
        size = len(vectors.scales)
        return cls(
            np.zeros(size, np.float32),
            np.empty(size + 1, np.int32),
            Listed.empty(size, int(vectors.places[:, 1].sum()) if labels > 2 else 0),
            np.zeros(padded(labels), np.float32),
            np.zeros(padded(labels), np.float32),
            np.empty(labels + 1, np.int32),
        )


@subroutine
def _gather(vectors: Vectors, text: int, labels: int, work: Workspace) -> tuple[int, int, float]:
    """List a text's rows. Return the numbers that `list_row` does, and its squared length."""
    block, totals, count = vectors.block, work.totals, 0
    for index in range(block.text_offsets[text], block.text_offsets[text + 1]):
        unit, value = read(block.units, index), read(block.values, index)
        for member in range(read(block.unit_offsets, unit), read(block.unit_offsets, unit + 1)):
            keep_rolled()
            feature = read(block.features, member)
            write(work.features, count, feature)
            count += read(totals, feature) == 0
            write(totals, feature, read(totals, feature) + value)
    rows, entries, squares = int64(0), int64(0), np.float32(0)
    factor = np.float32(1) / vectors.norms[text]
    for index in range(count):
        feature = read(work.features, index)
        value = read(totals, feature) * read(vectors.scales, feature) * factor
        write(totals, feature, 0)
        start, size = read(vectors.places, 2 * feature), read(vectors.places, 2 * feature + 1)
        rows, entries = list_row(work.listed, rows, entries, start, size, labels, value)
        squares += value * value
    return rows, entries, float(squares)


@inlined
def _forward(model: Linear, work: Workspace, rows: int, entries: int) -> None:
    for label in range(len(model.biases)):
        write(work.scores, label, read(model.biases, label))
    add_rows(model.matrix, work.listed, rows, entries, work.scores)


@inlined
def _backward(model: Linear, work: Workspace, rows: int, entries: int) -> None:
    """Add the text's vector times `steps` to the weights, and clear `steps`."""
    add_to_rows(model.matrix, work.listed, rows, entries, work.steps)
    for label in range(len(model.biases)):
        step = read(work.steps, label) * _BIAS_INPUT**2
        write(model.biases, label, read(model.biases, label) + step)
        write(work.steps, label, 0)


@kernel
def fill_scores(model: Linear, vectors: Vectors, texts: Array, work: Workspace, out: Array) -> None:
    for row in range(len(texts)):
        rows, entries, _ = _gather(vectors, texts[row], model.matrix.labels, work)
        _forward(model, work, rows, entries)
        for label in range(model.matrix.labels):
            out[row, label] = work.scores[label]


@kernel
def add_texts(model: Linear, vectors: Vectors, texts: Array, work: Workspace, duals: Duals) -> None:
    """Add each text's vector to the weights of some labels, so many times for each."""
    for text in texts:
        moves = False
        for slot in range(duals.labels.shape[1]):
            work.steps[duals.labels[text, slot]] += duals.values[text, slot]
            moves |= duals.values[text, slot] != 0
        if moves:
            rows, entries, _ = _gather(vectors, text, model.matrix.labels, work)
            _backward(model, work, rows, entries)


@inlined
def _largest(values: Array, candidates: Array, labels: int, most: int) -> int:
    """List the labels of at most so many values that are furthest from 0; return their number."""
    count, highest = 0, np.float32(0)
    for label in range(labels):
        write(candidates, count, label)
        count += read(values, label) != 0
        highest = np.maximum(highest, abs(read(values, label)))
    least = highest / 256
    while count > most and least <= highest:
        total, kept = 0.0, 0
        for index in range(count):
            label = read(candidates, index)
            write(candidates, kept, label)
            kept += abs(read(values, label)) >= least
            total += abs(read(values, label))
        count, least = kept, max(least * 1.25, total / count / 2)
    return min(count, most)


@kernel
def descend(
    model: Linear,
    vectors: Vectors,
    texts: Array,
    work: Workspace,
    duals: Duals,
    targets: Ragged,
) -> None:
    """Take a step on each of the texts."""
    scores, steps, ridge = work.scores, work.steps, np.float32(0.5 / _COST)
    labels, slots = model.matrix.labels, duals.labels.shape[1]
    for text in texts:
        rows, entries, squares = _gather(vectors, text, labels, work)
        _forward(model, work, rows, entries)
        rate = np.float32(1 / (squares + _BIAS_INPUT**2 + ridge))
        for slot in range(slots):
            steps[duals.labels[text, slot]] -= duals.values[text, slot]
        # `scores` becomes each label's best dual variable, first as if none were a target.
        for label in range(labels):
            old = -read(steps, label)
            write(scores, label, old - (read(scores, label) + np.float32(1) + ridge * old) * rate)
        wanted = targets.values[targets.offsets[text] : targets.offsets[text + 1]]
        for label in wanted:
            scores[label] = -max(0, scores[label] + 2 * rate)
        for label in range(labels):
            write(scores, label, min(0, read(scores, label)))
        for label in wanted:
            scores[label] = -scores[label]
        kept, moves = _largest(scores, work.candidates, labels, int64(slots)), False
        for slot in range(slots):
            label = work.candidates[slot] if slot < kept else 0
            moves |= slot < kept or duals.values[text, slot] != 0
            duals.labels[text, slot] = label
            duals.values[text, slot] = scores[label] if slot < kept else 0
            steps[label] += duals.values[text, slot]
        if moves:
            _backward(model, work, rows, entries)


@kernel
def regress(
    model: Linear, vectors: Vectors, texts: Array, work: Workspace, costs: Array, duals: Array
) -> None:
    """`descend` for ridge regression. `costs[text, label]` is signed as the target, ±1, is."""
    for text in texts:
        rows, entries, squares = _gather(vectors, text, model.matrix.labels, work)
        _forward(model, work, rows, entries)
        for label in range(model.matrix.labels):
            cost, dual = costs[text, label], duals[text, label]
            error = 2 * (cost - abs(cost) * work.scores[label]) - dual
            work.steps[label] = error / (2 * abs(cost) * (squares + _BIAS_INPUT**2) + 1)
            duals[text, label] += work.steps[label]
        _backward(model, work, rows, entries)


@kernel
def list_vectors(
    vectors: Vectors, labels: int, work: Workspace, offsets: Array, starts: Array, values: Array
) -> None:
    """Write out each text's dense rows, by their first entries, and their values."""
    for text in range(len(offsets) - 1):
        rows = _gather(vectors, text, labels, work)[0]
        for row in range(rows):
            starts[offsets[text] + row] = work.listed.starts[row]
            values[offsets[text] + row] = work.listed.values[row]
        offsets[text + 1] = offsets[text] + rows
