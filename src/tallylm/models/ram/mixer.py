"""The mixer: a small network that turns the neurons' tallies at a node into the odds of a turn.

It works on a tile, whose columns are nodes and whose rows are numbers about them, so SIMD lanes
run across nodes and no column depends on another. With `n` neurons the first rows are:

    0      .. 2n       signed numbers: the log odds of each neuron's two kinds of tally
    2n     .. signed   more signed numbers: the odds by leaf count, a constant, padding
    signed .. +2n      each neuron's evidence, and whether it has seen one side only
    then               facts about the node and the position in the text

Each layer's outputs follow. The last layer gives one weight for each signed number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.jit import inlined, subroutine
from tallylm._kernels.lanes import WIDTH, load, rough_log, splat, sqrt, store, where_less
from tallylm._kernels.memory import keep_rolled, read, write

COLUMNS = 64
STRIDE = COLUMNS + 16  # a vector may be stored from the last column
MAX_LOGIT = 16.0
FACTS = 4
DEPTH, BREADTH, RECENCY, POSITION = range(FACTS)

_PITCH_MULTIPLE = 32  # model files hold the weights so padded
_SMOOTHING = 0.3
_EVIDENCE_SCALE = 0.4
_LEAK = 0.05
_MOMENTUM, _VARIANCE_MEMORY = 0.9, 0.998
# The columns of `Mixer.layers`.
_IN_ROW, _INPUTS, _OUT_ROW, _OUTPUTS, _OFFSET, _PITCH = range(6)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Mixer(NamedTuple):
    """Layer weights are stored input by input, each input's row `pitch` floats long."""

    neurons: int
    signed: int
    layers: Array
    weights: Array

    @classmethod
    def shaped(cls, neurons: int, hidden: tuple[int, ...]) -> "Mixer":
        """A mixer whose weights are all zero."""
        if not all(0 < size <= 1024 and size % 4 == 0 for size in hidden):
            raise ValueError("a mixer layer has an impossible size")
        signed = _round_up(2 * neurons + 2, 4)
        layers = []
        row, inputs, offset = 0, signed + 2 * neurons + FACTS, 0
        for outputs in (*hidden, signed):
            inputs = _round_up(inputs + 1, 4)  # the last input of a layer is always 1
            pitch = _round_up(outputs, _PITCH_MULTIPLE)
            layers.append((row, inputs, row + inputs, outputs, offset, pitch))
            row, inputs, offset = row + inputs, outputs, offset + inputs * pitch
        return cls(neurons, signed, frozen(layers, np.int64), aligned_zeros(offset))

    def matrices(self) -> list[Array]:
        """Views of each layer's weights, as inputs by outputs."""
        return [
            self.weights[offset : offset + inputs * pitch].reshape(inputs, pitch)[:, :outputs]
            for _, inputs, _, outputs, offset, pitch in self.layers.tolist()
        ]

    def copy(self) -> "Mixer":
        weights = aligned_zeros(len(self.weights))
        weights[:] = self.weights
        return self._replace(weights=weights)

    def initialised(self, rng: np.random.Generator) -> "Mixer":
        """Random hidden layers, under a fixed sum that is a fair model for a tiny text."""
        mixer = self.copy()
        *hidden, output = mixer.matrices()
        for matrix in hidden:
            matrix[:] = rng.standard_normal(matrix.shape) / np.sqrt(len(matrix))
        output[-1, : 2 * self.neurons : 2] = 0.15
        output[-1, [0, 2 * self.neurons]] = 0.3  # the first neuron and the leaf counts always speak
        return mixer

    def rewired(self, sources: Sequence[int | None]) -> "Mixer":
        """A mixer whose neuron `i` has the weights of neuron `sources[i]` here, or none.

        It gives the same answers while the neurons that it lacks are silent.
        """
        mixer = Mixer.shaped(len(sources), tuple(self.layers[:-1, _OUTPUTS].tolist()))
        kept = [(old, new) for new, old in enumerate(sources) if old is not None]

        def rows(owner: Mixer, side: int) -> Array:
            its_rows = [row for pair in kept for row in owner.rows_of(pair[side])]
            one = owner.layers[0, _INPUTS] - 1
            return np.array([*its_rows, *owner.fact_rows(), 2 * owner.neurons + 1, one])

        before, after, last = rows(self, 0), rows(mixer, 1), len(self.layers) - 1
        for layer, (old, new) in enumerate(zip(self.matrices(), mixer.matrices(), strict=True)):
            inputs = (before, after) if layer == 0 else [np.arange(len(old))] * 2
            outputs = [np.arange(old.shape[1])] * 2
            if layer == last:
                outputs = [before[before < self.signed], after[after < mixer.signed]]
            new[np.ix_(inputs[1], outputs[1])] = old[np.ix_(inputs[0], outputs[0])]
        return mixer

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


class AdamState(NamedTuple):
    """What Adam needs beside the weights."""

    gradient: Array
    momentum: Array
    variance: Array
    errors: Array  # the loss's derivative by each number of the tile
    transposed: Array
    steps: Array  # updates made, and tiles since the last one

    @classmethod
    def for_mixer(cls, mixer: Mixer) -> "AdamState":
        gradient, momentum, variance = (aligned_zeros(len(mixer.weights)) for _ in range(3))
        errors = mixer.new_tile()
        errors[:] = 0
        transposed = aligned_zeros(COLUMNS * mixer.layers[:, _PITCH].max())
        return cls(gradient, momentum, variance, errors, transposed, np.zeros(2, np.int64))

    @classmethod
    def idle(cls) -> "AdamState":
        """For a walk that only scores."""
        return cls.for_mixer(Mixer.shaped(0, ()))


def aligned_zeros(size: int) -> Array:
    """Floats that start on a cache line, so that no vector straddles two."""
    padded = np.zeros(size + 16, np.float32)
    skip = -padded.ctypes.data % 64 // 4
    return padded[skip : skip + size]


@inlined
def tally_rows(mixer: Mixer, neuron: int) -> tuple[int, int, int, int]:
    """Where `forward` expects a neuron's left and right tallies, then those of its second kind."""
    plain = mixer.signed + 2 * neuron
    return 2 * neuron * STRIDE, plain * STRIDE, (2 * neuron + 1) * STRIDE, (plain + 1) * STRIDE


@inlined
def prior_row(mixer: Mixer) -> int:
    """Where `forward` expects the right side's leaves over the left side's."""
    return 2 * mixer.neurons * STRIDE


@inlined
def fact_row(mixer: Mixer, fact: int) -> int:
    return (mixer.signed + 2 * mixer.neurons + fact) * STRIDE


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
            cell = out_at[0] + row * out_at[1] + column
            _put(out, cell, a0, a1, add, slope)
            _put(out, cell + out_at[1], b0, b1, add, slope)
            _put(out, cell + 2 * out_at[1], c0, c1, add, slope)
            _put(out, cell + 3 * out_at[1], d0, d1, add, slope)


@inlined
def _put(out: Array, cell: int, first: Array, second: Array, add: bool, slope: float) -> None:
    if add:
        first, second = first + load(out, cell), second + load(out, cell + WIDTH)
    store(out, cell, _leaky(first, slope))
    store(out, cell + WIDTH, _leaky(second, slope))


@inlined
def _leaky(values: Any, slope: float) -> Any:
    return where_less(values, 0.0, values * slope, values)


@inlined
def _whole_blocks(size: int) -> int:
    """`_multiply` takes two vectors at a time."""
    return (size + 2 * WIDTH - 1) // (2 * WIDTH) * (2 * WIDTH)


@inlined
def _layer_on_one_vector(weights: Array, layer: Array, tile: Array, slope: float) -> None:
    """As `_multiply` in `forward`, but eight outputs at a time, which keeps the CPU as busy."""
    for first in range(0, layer[_OUTPUTS], 8):
        second = min(first + 4, layer[_OUTPUTS] - 4)
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0.0)
        for row in range(layer[_INPUTS]):
            x = load(tile, (layer[_IN_ROW] + row) * STRIDE)
            i = layer[_OFFSET] + row * layer[_PITCH] + first
            j = i + second - first
            a0, b0 = a0 + x * read(weights, i), b0 + x * read(weights, i + 1)
            c0, d0 = c0 + x * read(weights, i + 2), d0 + x * read(weights, i + 3)
            a1, b1 = a1 + x * read(weights, j), b1 + x * read(weights, j + 1)
            c1, d1 = c1 + x * read(weights, j + 2), d1 + x * read(weights, j + 3)
        _put_rows(tile, layer[_OUT_ROW] + first, (a0, b0, c0, d0), slope)
        _put_rows(tile, layer[_OUT_ROW] + second, (a1, b1, c1, d1), slope)


@inlined
def _put_rows(tile: Array, row: int, rows: tuple[Any, ...], slope: float) -> None:
    for i in range(4):
        store(tile, (row + i) * STRIDE, _leaky(rows[i], slope))


@subroutine
def _describe(mixer: Mixer, tile: Array, column: int) -> None:
    """Turn one vector of tallies into the mixer's inputs, in place."""
    consensus = seen = splat(0.0)
    for neuron in range(mixer.neurons):
        first, evidence, second, one_sided = tally_rows(mixer, neuron)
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
    prior, breadth = prior_row(mixer) + column, fact_row(mixer, BREADTH) + column
    store(tile, prior, rough_log(load(tile, prior)))
    store(tile, prior + STRIDE, splat(1.0))
    store(tile, breadth, rough_log(load(tile, breadth)) * 0.2)
    position, depth = fact_row(mixer, POSITION) + column, fact_row(mixer, DEPTH) + column
    store(tile, position, rough_log(load(tile, position)) * 0.2)
    store(tile, depth, load(tile, depth) * 0.15)

    # With the consensus made positive, the network need not learn left and right apart.
    flip = where_less(consensus, 0.0, -1.0, 1.0)
    for row in range(2 * mixer.neurons + 1):
        store(tile, row * STRIDE + column, load(tile, row * STRIDE + column) * flip)
    for neuron in range(mixer.neurons):
        sides_at = tally_rows(mixer, neuron)[3] + column
        store(tile, sides_at, load(tile, sides_at) * flip)
    store(tile, _flip_row(tile) + column, where_less(0.0, seen, flip, 0.0))
    # Where no neuron has seen either side, every leaf is as likely as the next.
    store(tile, logit_row(tile) + column, where_less(0.0, seen, 0.0, load(tile, prior) * flip))


@subroutine
def forward(mixer: Mixer, tile: Array, used: int) -> None:
    """Fill the logit row for the first `used` columns."""
    columns = WIDTH if used <= WIDTH else _whole_blocks(used)
    for column in range(used, columns, WIDTH):
        for row in range(mixer.layers[0, _INPUTS] - 1):
            store(tile, row * STRIDE + column, splat(0.0))
    for column in range(0, columns, WIDTH):
        _describe(mixer, tile, column)
    last = len(mixer.layers) - 1
    for layer in range(last + 1):
        at = mixer.layers[layer]
        slope = _LEAK if layer < last else 1.0
        if columns == WIDTH:
            _layer_on_one_vector(mixer.weights, at, tile, slope)
            continue
        _multiply(
            tile,
            (at[_OUT_ROW] * STRIDE, STRIDE),
            mixer.weights,
            (at[_OFFSET], 1, at[_PITCH]),
            tile,
            (at[_IN_ROW] * STRIDE, STRIDE),
            (at[_OUTPUTS], at[_INPUTS], columns),
            layer < 0,
            slope,
        )
    weights = mixer.layers[last, _OUT_ROW] * STRIDE
    for column in range(0, columns, WIDTH):
        logit = splat(0.0)
        for cell in range(column, mixer.signed * STRIDE, STRIDE):
            logit += load(tile, weights + cell) * load(tile, cell)
        logit = logit * load(tile, _flip_row(tile) + column) + load(tile, logit_row(tile) + column)
        logit = where_less(logit, -MAX_LOGIT, -MAX_LOGIT, logit)
        store(tile, logit_row(tile) + column, where_less(logit, MAX_LOGIT, logit, MAX_LOGIT))


@subroutine
def backward(mixer: Mixer, tile: Array, adam: AdamState) -> None:
    """Add a full tile's gradient, given the loss's derivatives in the logit row."""
    errors = adam.errors
    last = len(mixer.layers) - 1
    weights = mixer.layers[last, _OUT_ROW] * STRIDE
    for column in range(0, COLUMNS, WIDTH):
        error = load(tile, logit_row(tile) + column) * load(tile, _flip_row(tile) + column)
        for cell in range(column, mixer.signed * STRIDE, STRIDE):
            store(errors, weights + cell, error * load(tile, cell))
    for layer in range(last, -1, -1):
        at = mixer.layers[layer]
        inputs, outputs, pitch = at[_IN_ROW] * STRIDE, at[_OUT_ROW] * STRIDE, at[_PITCH]
        padded = _whole_blocks(at[_OUTPUTS])
        for column in range(COLUMNS):
            for output in range(at[_OUTPUTS]):
                error_of_one = read(errors, outputs + output * STRIDE + column)
                write(adam.transposed, column * pitch + output, error_of_one)
            for padding in range(at[_OUTPUTS], padded):
                keep_rolled()
                write(adam.transposed, column * pitch + padding, 0.0)
        _multiply(
            adam.gradient,
            (at[_OFFSET], pitch),
            tile,
            (inputs, STRIDE, 1),
            adam.transposed,
            (0, pitch),
            (at[_INPUTS], COLUMNS, padded),
            layer >= 0,
            1.0,
        )
        if layer > 0:
            units = mixer.layers[layer - 1, _OUTPUTS]
            _multiply(
                errors,
                (inputs, STRIDE),
                mixer.weights,
                (at[_OFFSET], pitch, 1),
                errors,
                (outputs, STRIDE),
                (units, at[_OUTPUTS], COLUMNS),
                layer < 0,
                1.0,
            )
            for cell in range(inputs, inputs + units * STRIDE, WIDTH):
                slope = where_less(0.0, load(tile, cell), 1.0, _LEAK)
                store(errors, cell, load(errors, cell) * slope)


@subroutine
def step(mixer: Mixer, adam: AdamState, rate: float) -> None:
    """One Adam update from the gradient so far."""
    adam.steps[0] += 1
    updates = float(adam.steps[0])
    rate *= np.sqrt(1 - _VARIANCE_MEMORY**updates) / (1 - _MOMENTUM**updates)
    for i in range(0, len(mixer.weights), WIDTH):
        gradient = load(adam.gradient, i) + 1e-12  # keeps dead units clear of slow subnormals
        momentum = load(adam.momentum, i) * _MOMENTUM + gradient * (1 - _MOMENTUM)
        variance = load(adam.variance, i) * _VARIANCE_MEMORY
        variance += gradient * gradient * (1 - _VARIANCE_MEMORY)
        store(adam.gradient, i, splat(0.0))
        store(adam.momentum, i, momentum)
        store(adam.variance, i, variance)
        store(mixer.weights, i, load(mixer.weights, i) - momentum * rate / (sqrt(variance) + 1e-4))
