"""The gate: a small network that turns the neurons' tallies at a node into the odds of a turn.

It works on a tile, whose columns are nodes and whose rows are numbers about them, so SIMD lanes
run across nodes and no column depends on another. With `n` neurons the first rows are:

    0      .. 2n       signed numbers: the log odds of each neuron's two kinds of tally
    2n     .. signed   more signed numbers: the odds by leaf count, a constant, padding
    signed .. +2n      each neuron's evidence, and whether it has seen one side only
    then               facts about the node and the place in the text

Each layer's outputs follow. The last layer gives one weight for each signed number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.jit import inlined, subroutine
from tallylm._kernels.lanes import WIDTH, load, rough_log, splat, sqrt, store, where_less
from tallylm._kernels.memory import keep_rolled, read, write

COLUMNS = 64
BLOCK = 32  # the gate runs on a multiple of this many columns
STRIDE = COLUMNS + 16  # a vector may be stored from the last column
MAX_LOGIT = 16.0
FACTS = 4
DEPTH, BREADTH, RECENCY, PLACE = range(FACTS)

_SMOOTHING = 0.3
_EVIDENCE_SCALE = 0.4
_LEAK = 0.05
_MOMENTUM, _VARIANCE_MEMORY = 0.9, 0.998
# The columns of `Gate.layers`.
_IN_ROW, _INPUTS, _OUT_ROW, _OUTPUTS, _OFFSET, _PITCH = range(6)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Gate(NamedTuple):
    """Layer weights are stored input by input, each input's row `pitch` floats long."""

    neurons: int
    signed: int
    layers: Array
    weights: Array

    @classmethod
    def shaped(cls, neurons: int, hidden: tuple[int, ...]) -> "Gate":
        """A gate whose weights are all zero."""
        if not all(0 < size <= 1024 and size % 4 == 0 for size in hidden):
            raise ValueError("a gate layer has an impossible size")
        signed = _round_up(2 * neurons + 2, 4)
        layers = []
        row, inputs, offset = 0, signed + 2 * neurons + FACTS, 0
        for outputs in (*hidden, signed):
            inputs = _round_up(inputs + 1, 4)  # the last input of a layer is always 1
            pitch = _round_up(outputs, BLOCK)
            layers.append((row, inputs, row + inputs, outputs, offset, pitch))
            row, inputs, offset = row + inputs, outputs, offset + inputs * pitch
        return cls(neurons, signed, frozen(layers, np.int64), aligned_zeros(offset))

    def matrices(self) -> list[Array]:
        """Views of each layer's weights, as inputs by outputs."""
        return [
            self.weights[offset : offset + inputs * pitch].reshape(inputs, pitch)[:, :outputs]
            for _, inputs, _, outputs, offset, pitch in self.layers.tolist()
        ]

    def copy(self) -> "Gate":
        weights = aligned_zeros(len(self.weights))
        weights[:] = self.weights
        return self._replace(weights=weights)

    def initialised(self, rng: np.random.Generator) -> "Gate":
        """Random hidden layers, under a fixed sum that is a fair model for a tiny text."""
        gate = self.copy()
        *hidden, output = gate.matrices()
        for matrix in hidden:
            matrix[:] = rng.standard_normal(matrix.shape) / np.sqrt(len(matrix))
        output[-1, : 2 * self.neurons : 2] = 0.15
        output[-1, [0, 2 * self.neurons]] = 0.3  # the first neuron and the leaf counts always speak
        return gate

    def rewired(self, sources: Sequence[int | None]) -> "Gate":
        """A gate whose neuron `i` has the weights of neuron `sources[i]` here, or none.

        It gives the same answers while the neurons that it lacks are silent.
        """
        gate = Gate.shaped(len(sources), tuple(self.layers[:-1, _OUTPUTS].tolist()))
        kept = [(old, new) for new, old in enumerate(sources) if old is not None]

        def rows(owner: Gate, side: int) -> Array:
            own = [row for pair in kept for row in owner.rows_of(pair[side])]
            one = owner.layers[0, _INPUTS] - 1
            return np.array([*own, *owner.fact_rows(), 2 * owner.neurons + 1, one])

        before, after, last = rows(self, 0), rows(gate, 1), len(self.layers) - 1
        for layer, (old, new) in enumerate(zip(self.matrices(), gate.matrices(), strict=True)):
            inputs = (before, after) if layer == 0 else [np.arange(len(old))] * 2
            outputs = [np.arange(old.shape[1])] * 2
            if layer == last:
                outputs = [before[before < self.signed], after[after < gate.signed]]
            new[np.ix_(inputs[1], outputs[1])] = old[np.ix_(inputs[0], outputs[0])]
        return gate

    def rows_of(self, neuron: int) -> list[int]:
        """The rows of the tile that `tally_rows` points to."""
        plain = self.signed + 2 * neuron
        return [2 * neuron, plain, 2 * neuron + 1, plain + 1]

    def fact_rows(self) -> list[int]:
        """The rows of the prior and the facts."""
        first = self.signed + 2 * self.neurons
        return [2 * self.neurons, *range(first, first + FACTS)]

    @property
    def weight_row(self) -> int:
        """Where `forward` leaves the weight of the first signed number."""
        return int(self.layers[-1, _OUT_ROW])

    def new_tile(self) -> Array:
        tile = aligned_zeros((self.layers[-1, _OUT_ROW] + self.signed + 2) * STRIDE)
        rows = tile.reshape(-1, STRIDE)
        rows[self.layers[:, _OUT_ROW] - 1] = 1
        return rows


class Learner(NamedTuple):
    """What Adam needs beside the weights."""

    gradient: Array
    momentum: Array
    variance: Array
    errors: Array  # the loss's derivative by each number of the tile
    transposed: Array
    steps: Array  # updates made, and tiles since the last one

    @classmethod
    def for_gate(cls, gate: Gate) -> "Learner":
        gradient, momentum, variance = (aligned_zeros(len(gate.weights)) for _ in range(3))
        errors = gate.new_tile()
        errors[:] = 0
        transposed = aligned_zeros(COLUMNS * gate.layers[:, _PITCH].max())
        return cls(gradient, momentum, variance, errors, transposed, np.zeros(2, np.int64))

    @classmethod
    def idle(cls) -> "Learner":
        """For a walk that only scores."""
        return cls.for_gate(Gate.shaped(0, ()))


def aligned_zeros(size: int) -> Array:
    """Floats that start on a cache line, so that no vector straddles two."""
    padded = np.zeros(size + 16, np.float32)
    skip = -padded.ctypes.data % 64 // 4
    return padded[skip : skip + size]


@inlined
def tally_rows(gate: Gate, neuron: int) -> tuple[int, int, int, int]:
    """Where `forward` expects a neuron's left and right tallies, then those of its second kind."""
    plain = gate.signed + 2 * neuron
    return 2 * neuron * STRIDE, plain * STRIDE, (2 * neuron + 1) * STRIDE, (plain + 1) * STRIDE


@inlined
def prior_row(gate: Gate) -> int:
    """Where `forward` expects the right side's leaves over the left side's."""
    return 2 * gate.neurons * STRIDE


@inlined
def fact_row(gate: Gate, fact: int) -> int:
    return (gate.signed + 2 * gate.neurons + fact) * STRIDE


@inlined
def logit_row(tile: Array) -> int:
    """Where `forward` leaves the log odds of turning right."""
    return (len(tile) - 1) * STRIDE


@inlined
def _flip_row(tile: Array) -> int:
    return (len(tile) - 2) * STRIDE


@subroutine
def _multiply(
    out: Array,
    out_at: tuple[int, int],
    left: Array,
    left_at: tuple[int, int, int],
    right: Array,
    right_at: tuple[int, int],
    shape: tuple[int, int, int],
    add: bool,
    slope: float,
) -> None:
    """`out = left @ right [+ out]`, negatives times `slope`. An `_at` is an origin and strides."""
    rows, inner, columns = shape
    for row in range(0, rows, 4):
        for column in range(0, columns, 2 * WIDTH):
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0.0)
            factor, vector, step = left_at[0] + row * left_at[1], right_at[0] + column, left_at[1]
            for _ in range(inner):
                x0, x1 = load(right, vector), load(right, vector + WIDTH)
                a, b = splat(read(left, factor)), splat(read(left, factor + step))
                c, d = splat(read(left, factor + 2 * step)), splat(read(left, factor + 3 * step))
                a0, a1, b0, b1 = a0 + a * x0, a1 + a * x1, b0 + b * x0, b1 + b * x1
                c0, c1, d0, d1 = c0 + c * x0, c1 + c * x1, d0 + d * x0, d1 + d * x1
                factor += left_at[2]
                vector += right_at[1]
            place = out_at[0] + row * out_at[1] + column
            _put(out, place, a0, a1, add, slope)
            _put(out, place + out_at[1], b0, b1, add, slope)
            _put(out, place + 2 * out_at[1], c0, c1, add, slope)
            _put(out, place + 3 * out_at[1], d0, d1, add, slope)


@inlined
def _put(out: Array, place: int, first: Array, second: Array, add: bool, slope: float) -> None:
    if add:
        first, second = first + load(out, place), second + load(out, place + WIDTH)
    store(out, place, where_less(first, 0.0, first * slope, first))
    store(out, place + WIDTH, where_less(second, 0.0, second * slope, second))


@subroutine
def _describe(gate: Gate, tile: Array, column: int) -> None:
    """Turn one vector of tallies into the gate's inputs, in place."""
    consensus = seen = splat(0.0)
    for neuron in range(gate.neurons):
        first, evidence, second, one_sided = tally_rows(gate, neuron)
        left, right = load(tile, first + column), load(tile, evidence + column)
        other_left, other_right = load(tile, second + column), load(tile, one_sided + column)
        odds = rough_log((right + _SMOOTHING) / (left + _SMOOTHING))
        other_odds = rough_log((other_right + _SMOOTHING) / (other_left + _SMOOTHING))
        store(tile, first + column, odds)
        store(tile, second + column, other_odds)
        store(tile, evidence + column, rough_log(left + right + 1.0) * _EVIDENCE_SCALE)
        sides = where_less(0.0, right, 1.0, 0.0) - where_less(0.0, left, 1.0, 0.0)
        store(tile, one_sided + column, sides)
        consensus += odds
        seen += left + right
    prior, breadth = prior_row(gate) + column, fact_row(gate, BREADTH) + column
    store(tile, prior, rough_log(load(tile, prior)))
    store(tile, prior + STRIDE, splat(1.0))
    store(tile, breadth, rough_log(load(tile, breadth)) * 0.2)
    place = fact_row(gate, PLACE) + column
    store(tile, place, rough_log(load(tile, place)) * 0.2)

    # With the consensus made positive, the network need not learn left and right apart.
    flip = where_less(consensus, 0.0, -1.0, 1.0)
    for row in range(2 * gate.neurons + 1):
        store(tile, row * STRIDE + column, load(tile, row * STRIDE + column) * flip)
    for neuron in range(gate.neurons):
        sides_at = tally_rows(gate, neuron)[3] + column
        store(tile, sides_at, load(tile, sides_at) * flip)
    store(tile, _flip_row(tile) + column, where_less(0.0, seen, flip, 0.0))
    # Where no neuron has seen either side, every leaf is as likely as the next.
    store(tile, logit_row(tile) + column, where_less(0.0, seen, 0.0, load(tile, prior) * flip))


@subroutine
def forward(gate: Gate, tile: Array, used: int) -> None:
    """Fill the logit row for the first `used` columns."""
    columns = (used + BLOCK - 1) // BLOCK * BLOCK
    for column in range(used, columns, WIDTH):
        for row in range(gate.layers[0, _INPUTS] - 1):
            store(tile, row * STRIDE + column, splat(0.0))
    for column in range(0, columns, WIDTH):
        _describe(gate, tile, column)
    last = len(gate.layers) - 1
    for layer in range(last + 1):
        at = gate.layers[layer]
        _multiply(
            tile,
            (at[_OUT_ROW] * STRIDE, STRIDE),
            gate.weights,
            (at[_OFFSET], 1, at[_PITCH]),
            tile,
            (at[_IN_ROW] * STRIDE, STRIDE),
            (at[_OUTPUTS], at[_INPUTS], columns),
            layer < 0,
            _LEAK if layer < last else 1.0,
        )
    weights = gate.layers[last, _OUT_ROW] * STRIDE
    for column in range(0, columns, WIDTH):
        logit = splat(0.0)
        for place in range(column, gate.signed * STRIDE, STRIDE):
            logit += load(tile, weights + place) * load(tile, place)
        logit = logit * load(tile, _flip_row(tile) + column) + load(tile, logit_row(tile) + column)
        logit = where_less(logit, -MAX_LOGIT, -MAX_LOGIT, logit)
        store(tile, logit_row(tile) + column, where_less(logit, MAX_LOGIT, logit, MAX_LOGIT))


@subroutine
def backward(gate: Gate, tile: Array, learner: Learner) -> None:
    """Add a full tile's gradient, given the loss's derivatives in the logit row."""
    errors = learner.errors
    last = len(gate.layers) - 1
    weights = gate.layers[last, _OUT_ROW] * STRIDE
    for column in range(0, COLUMNS, WIDTH):
        error = load(tile, logit_row(tile) + column) * load(tile, _flip_row(tile) + column)
        for place in range(column, gate.signed * STRIDE, STRIDE):
            store(errors, weights + place, error * load(tile, place))
    for layer in range(last, -1, -1):
        at = gate.layers[layer]
        inputs, outputs, pitch = at[_IN_ROW] * STRIDE, at[_OUT_ROW] * STRIDE, at[_PITCH]
        for column in range(COLUMNS):
            for output in range(at[_OUTPUTS]):
                error_of_one = read(errors, outputs + output * STRIDE + column)
                write(learner.transposed, column * pitch + output, error_of_one)
            for padding in range(at[_OUTPUTS], pitch):
                keep_rolled()
                write(learner.transposed, column * pitch + padding, 0.0)
        _multiply(
            learner.gradient,
            (at[_OFFSET], pitch),
            tile,
            (inputs, STRIDE, 1),
            learner.transposed,
            (0, pitch),
            (at[_INPUTS], COLUMNS, pitch),
            layer >= 0,
            1.0,
        )
        if layer > 0:
            units = gate.layers[layer - 1, _OUTPUTS]
            _multiply(
                errors,
                (inputs, STRIDE),
                gate.weights,
                (at[_OFFSET], pitch, 1),
                errors,
                (outputs, STRIDE),
                (units, at[_OUTPUTS], COLUMNS),
                layer < 0,
                1.0,
            )
            for place in range(inputs, inputs + units * STRIDE, WIDTH):
                slope = where_less(0.0, load(tile, place), 1.0, _LEAK)
                store(errors, place, load(errors, place) * slope)


@subroutine
def step(gate: Gate, learner: Learner, rate: float) -> None:
    """One Adam update from the gradient so far."""
    learner.steps[0] += 1
    updates = float(learner.steps[0])
    rate *= np.sqrt(1 - _VARIANCE_MEMORY**updates) / (1 - _MOMENTUM**updates)
    for i in range(0, len(gate.weights), WIDTH):
        gradient = load(learner.gradient, i) + 1e-12  # keeps dead units clear of slow subnormals
        momentum = load(learner.momentum, i) * _MOMENTUM + gradient * (1 - _MOMENTUM)
        variance = load(learner.variance, i) * _VARIANCE_MEMORY
        variance += gradient * gradient * (1 - _VARIANCE_MEMORY)
        store(learner.gradient, i, splat(0.0))
        store(learner.momentum, i, momentum)
        store(learner.variance, i, variance)
        store(gate.weights, i, load(gate.weights, i) - momentum * rate / (sqrt(variance) + 1e-4))
