"""The mixer: a small network that turns the neurons' tallies at a node into the odds of a turn.

It works on a tile, whose columns are nodes and whose rows are numbers about them, so SIMD lanes
run across nodes and no column depends on another. A neuron gives one tally or two, and with `n`
tallies in all the first rows are:

    0      .. n        signed numbers: the log odds of each tally
    n      .. signed   more signed numbers: the odds by leaf count, a constant, padding
    signed .. +n       a first tally's evidence; for a second, whether one side only was seen
    then               facts about the node and the position in the text

Each layer's outputs follow. The last layer gives one weight for each signed number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.integer_lanes import coarse_log_ratio
from tallylm._kernels.jit import inlined, int64, subroutine
from tallylm._kernels.lanes import WIDTH, load, rough_log, splat, store, where_less
from tallylm._kernels.matrices import leaky, multiply, splat_four, whole_blocks
from tallylm._kernels.memory import keep_rolled, read

COLUMNS = 64
STRIDE = COLUMNS + 16  # a vector may be stored from the last column
MAX_LOGIT = 16.0
FACTS = 4
DEPTH, BREADTH, RECENCY, POSITION = range(FACTS)

_PITCH_MULTIPLE = 32  # model files hold the weights so padded
_SMOOTHING = 0.3
_EVIDENCE_SCALE = 0.4
LEAK = 0.05
# The columns of `Mixer.layers`.
IN_ROW, INPUTS, OUT_ROW, OUTPUTS, OFFSET, PITCH, USED = range(7)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Mixer(NamedTuple):
    """Layer weights are stored input by input, each input's row `pitch` floats long."""

    neurons: int
    single: int  # so many of them, from the first, give one tally
    tallies: int
    signed: int
    layers: Array
    weights: Array
    coarse: bool  # whether it takes `coarse_log_ratio`; older files have mixers that do not

    @classmethod
    def shaped(
        cls, neurons: int, hidden: tuple[int, ...], single: int = 0, coarse: bool = True
    ) -> "Mixer":
        """A mixer whose weights are all zero."""
        if not all(0 < size <= 1024 and size % 4 == 0 for size in hidden):
            raise ValueError("a mixer layer has an impossible size")
        tallies = 2 * neurons - single
        signed = _round_up(tallies + 2, 4)
        layers = []
        row, inputs, offset = 0, signed + tallies + FACTS, 0
        for outputs in (*hidden, signed):
            # The last input of a layer is always 1, and any others past those `used` are 0.
            used, inputs = inputs, _round_up(inputs + 1, 4)
            pitch = _round_up(outputs, _PITCH_MULTIPLE)
            layers.append((row, inputs, row + inputs, outputs, offset, pitch, used))
            row, inputs, offset = row + inputs, outputs, offset + inputs * pitch
        weights = aligned_zeros(offset)
        return cls(neurons, single, tallies, signed, frozen(layers, np.int64), weights, coarse)

    def matrices(self) -> list[Array]:
        """Views of each layer's weights, as inputs by outputs."""
        return [
            self.weights[offset : offset + inputs * pitch].reshape(inputs, pitch)[:, :outputs]
            for _, inputs, _, outputs, offset, pitch, _ in self.layers.tolist()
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
        output[-1, [self.rows_of(neuron)[0] for neuron in range(self.neurons)]] = 0.15
        output[-1, [0, self.tallies]] = 0.3  # the first neuron and the leaf counts always speak
        return mixer

    def rewired(self, sources: Sequence[int | None], single: int | None = None) -> "Mixer":
        """A mixer whose neuron `i` has the weights of neuron `sources[i]` here, or none.

        It gives the same answers while the neurons that it lacks are silent.
        """
        hidden = tuple(self.layers[:-1, OUTPUTS].tolist())
        mixer = Mixer.shaped(
            len(sources), hidden, self.single if single is None else single, self.coarse
        )
        kept = [(old, new) for new, old in enumerate(sources) if old is not None]

        def rows(owner: Mixer, side: int) -> Array:
            its_rows = [row for pair in kept for row in owner.rows_of(pair[side])]
            one = owner.layers[0, INPUTS] - 1
            return np.array([*its_rows, *owner.fact_rows(), owner.tallies + 1, one])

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
        first = max(neuron, 2 * neuron - self.single)
        rows = [first, self.signed + first, first + 1, self.signed + first + 1]
        return rows[:2] if neuron < self.single else rows

    def fact_rows(self) -> list[int]:
        """The rows of the prior and the facts."""
        first = self.signed + self.tallies
        return [self.tallies, *range(first, first + FACTS)]

    @property
    def weight_row(self) -> int:
        """Where `forward` leaves the weight of the first signed number."""
        return int(self.layers[-1, OUT_ROW])

    def new_tile(self) -> Array:
        tile = aligned_zeros((self.layers[-1, OUT_ROW] + self.signed + 3) * STRIDE)
        rows = tile.reshape(-1, STRIDE)
        rows[self.layers[:, OUT_ROW] - 1] = 1
        return rows


def aligned_zeros(size: int) -> Array:
    """Floats that start on a cache line, so that no vector straddles two."""
    padded = np.zeros(size + 16, np.float32)
    skip = -padded.ctypes.data % 64 // 4
    return padded[skip : skip + size]


@inlined
def tally_rows(mixer: Mixer, neuron: int) -> tuple[int, int, int, int]:
    """Where `forward` expects a neuron's left and right tallies, then those of its second kind.

    If it takes no second tally from this neuron, that goes to a row that is not in use yet.
    """
    left = max(neuron, 2 * neuron - mixer.single) * STRIDE
    right, spare = left + mixer.signed * STRIDE, read(mixer.layers, OUT_ROW) * STRIDE
    if neuron < mixer.single:
        return left, right, spare, spare
    return left, right, left + STRIDE, right + STRIDE


@inlined
def prior_row(mixer: Mixer) -> int:
    """Where `forward` expects the right side's leaves over the left side's."""
    return mixer.tallies * STRIDE


@inlined
def fact_row(mixer: Mixer, fact: int) -> int:
    return (mixer.signed + mixer.tallies + fact) * STRIDE


@inlined
def logit_row(tile: Array) -> int:
    """Where `forward` leaves the log odds of turning right."""
    return (len(tile) - 1) * STRIDE


@inlined
def flip_row(tile: Array) -> int:
    return (len(tile) - 2) * STRIDE


@inlined
def spare_row(tile: Array) -> int:
    return (len(tile) - 3) * STRIDE


@inlined
def _layer_on_one_vector(weights: Array, layer: Array, tile: Array, slope: float) -> None:
    """As `multiply` in `forward`, but eight outputs at a time, which keeps the CPU as busy."""
    for first in range(0, layer[OUTPUTS], 8):
        second = min(first + 4, layer[OUTPUTS] - 4)
        bias, one = layer[OFFSET] + (layer[INPUTS] - 1) * layer[PITCH], int64(1)
        a0, b0, c0, d0 = splat_four(weights, bias + first, one)
        a1, b1, c1, d1 = splat_four(weights, bias + second, one)
        for row in range(layer[USED]):
            x = load(tile, (layer[IN_ROW] + row) * STRIDE)
            a, b, c, d = splat_four(weights, layer[OFFSET] + row * layer[PITCH] + first, one)
            a0, b0, c0, d0 = a0 + a * x, b0 + b * x, c0 + c * x, d0 + d * x
            a, b, c, d = splat_four(weights, layer[OFFSET] + row * layer[PITCH] + second, one)
            a1, b1, c1, d1 = a1 + a * x, b1 + b * x, c1 + c * x, d1 + d * x
        _put_rows(tile, layer[OUT_ROW] + first, (a0, b0, c0, d0), slope)
        _put_rows(tile, layer[OUT_ROW] + second, (a1, b1, c1, d1), slope)


@inlined
def _put_rows(tile: Array, row: int, rows: tuple[Any, ...], slope: float) -> None:
    for i in range(4):
        store(tile, (row + i) * STRIDE, leaky(rows[i], slope))


@inlined
def _log_ratio(above: Any, below: Any, coarse: bool) -> Any:
    return coarse_log_ratio(above, below) if coarse else rough_log(above / below)


@inlined
def _make_inputs(mixer: Mixer, tile: Array, column: int, coarse: bool) -> None:
    """Turn one vector of tallies into the mixer's inputs, in place."""
    consensus = seen = splat(0.0)
    one = splat(1.0)
    cell, plain = column, mixer.signed * STRIDE
    for neuron in range(mixer.neurons):
        keep_rolled()
        left, right = load(tile, cell), load(tile, plain + cell)
        odds = _log_ratio(right + _SMOOTHING, left + _SMOOTHING, coarse)
        store(tile, cell, odds)
        store(tile, plain + cell, _log_ratio(left + right + one, one, coarse) * _EVIDENCE_SCALE)
        consensus += odds
        seen += left + right
        cell += STRIDE
        if neuron >= mixer.single:
            sides = where_less(0.0, right, 1.0, 0.0) - where_less(0.0, left, 1.0, 0.0)
            left, right = load(tile, cell), load(tile, plain + cell)
            store(tile, cell, _log_ratio(right + _SMOOTHING, left + _SMOOTHING, coarse))
            store(tile, plain + cell, sides)
            cell += STRIDE
    prior, breadth = prior_row(mixer) + column, fact_row(mixer, BREADTH) + column
    position, depth = fact_row(mixer, POSITION) + column, fact_row(mixer, DEPTH) + column
    prior_odds = rough_log(load(tile, prior))
    store(tile, breadth, _log_ratio(load(tile, breadth), one, coarse) * 0.2)
    store(tile, position, _log_ratio(load(tile, position), one, coarse) * 0.2)
    store(tile, depth, load(tile, depth) * 0.15)

    # With the consensus made positive, the network need not learn left and right apart.
    flip = where_less(consensus, 0.0, -1.0, 1.0)
    for cell in range(column, prior, STRIDE):
        keep_rolled()
        store(tile, cell, load(tile, cell) * flip)
    for cell in range(plain + column + (mixer.single + 1) * STRIDE, plain + prior, 2 * STRIDE):
        keep_rolled()
        store(tile, cell, load(tile, cell) * flip)
    store(tile, prior, prior_odds * flip)
    store(tile, prior + STRIDE, one)
    store(tile, flip_row(tile) + column, where_less(0.0, seen, flip, 0.0))
    # Where no neuron has seen either side, every leaf is as likely as the next.
    store(tile, logit_row(tile) + column, where_less(0.0, seen, 0.0, prior_odds))


@subroutine
def forward(mixer: Mixer, tile: Array, used: int) -> None:
    """Fill the logit row for the first `used` columns."""
    columns = WIDTH if used <= WIDTH else whole_blocks(used)
    for column in range(used, columns, WIDTH):
        for row in range(mixer.layers[0, INPUTS] - 1):
            store(tile, row * STRIDE + column, splat(0.0))
    for column in range(0, columns, WIDTH):
        if mixer.coarse:  # the test stands here so that it is compiled out of the inner loop
            _make_inputs(mixer, tile, column, True)
        else:
            _make_inputs(mixer, tile, column, False)
    last = len(mixer.layers) - 1
    for layer in range(last + 1):
        at = mixer.layers[layer]
        slope = LEAK if layer < last else 1.0
        if columns == WIDTH:
            _layer_on_one_vector(mixer.weights, at, tile, slope)
            continue
        multiply(
            tile,
            (at[OUT_ROW] * STRIDE, STRIDE),
            mixer.weights,
            (at[OFFSET], 1, at[PITCH]),
            tile,
            (at[IN_ROW] * STRIDE, STRIDE),
            (at[OUTPUTS], at[USED], columns),
            layer < 0,
            slope,
            (at[INPUTS] - 1) * at[PITCH],
        )
    weights = mixer.layers[last, OUT_ROW] * STRIDE
    for column in range(0, columns, WIDTH):
        logit = splat(0.0)
        for cell in range(column, mixer.signed * STRIDE, STRIDE):
            logit += load(tile, weights + cell) * load(tile, cell)
        logit = logit * load(tile, flip_row(tile) + column) + load(tile, logit_row(tile) + column)
        logit = where_less(logit, -MAX_LOGIT, -MAX_LOGIT, logit)
        store(tile, logit_row(tile) + column, where_less(logit, MAX_LOGIT, logit, MAX_LOGIT))
