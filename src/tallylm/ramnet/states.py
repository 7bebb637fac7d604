"""Finding the hidden states of a finite-state transducer, by expectation-maximisation.

At each row, the input and the state give an output and the next state. Examples show no states, so
the Baum-Welch algorithm counts each path by how well it explains the outputs. The table keeps the
likeliest move of each cell.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, kernel

NO_OUTPUT = -1
_SMOOTHING = 1e-3
_SHARPENING = 1.15  # a power on the counts of moves, which pushes each cell towards one
_SHAKE, _SPLIT_NOISE = 0.33, 0.03
_NEGLIGIBLE = 5e-4


class Transductions(NamedTuple):
    inputs: Array  # int64[rows]
    outputs: Array  # int64[rows], or NO_OUTPUT
    offsets: Array  # int64[examples + 1]


class _Tables(NamedTuple):
    moves: Array  # float32[inputs, state, next]
    emits: Array  # float32[inputs, outputs, state]


class StateLearner:
    """One run of EM, for tables of `shape`, which is `(inputs, states)`.

    It starts from a lopsided guess, or no state would differ from another. A guess that `stays`
    where it is remembers for longer, and the other sort counts better.
    """

    def __init__(
        self,
        data: Transductions,
        shape: tuple[int, int],
        rng: np.random.Generator,
        stays: bool = False,
    ) -> None:
        (inputs, states), outputs = shape, max(data.outputs.max(initial=0), 0) + 1
        self.data, self.rng = data, rng
        self.forward = np.empty((np.diff(data.offsets).max() + 2, states), np.float32)
        self.counts = _Tables(
            np.zeros((inputs, states, states), np.float32),
            np.ones((inputs, outputs, states), np.float32),
        )
        self.counts.moves[:] = self._noise() + stays * states * np.eye(states)

    def learn(self, stages: Iterable[Array], rounds: int, sharpens: bool = True) -> Array:
        """The next state by input and state, after so many rounds on each stage's examples."""
        for examples in stages if self.forward.shape[1] > 1 else ():
            for number in range(rounds):
                power = _SHARPENING if sharpens and 2 * number >= rounds else 1
                tables = _Tables(
                    _shares(self.counts.moves**power, 2), _shares(self.counts.emits, 1)
                )
                self.counts = _Tables(*map(np.zeros_like, tables))
                arrivals = np.ascontiguousarray(tables.moves.swapaxes(1, 2))
                _expect(self.data, examples, tables, arrivals, self.forward, self.counts)
                self.counts.moves[:] *= tables.moves
        best: Array = self.counts.moves.argmax(2)
        return best

    def shake(self) -> None:
        """Blur every move, so that the next rounds can leave a local optimum."""
        moves = self.counts.moves
        moves[:] = (1 - _SHAKE) * _shares(moves, 2) + _SHAKE * _shares(self._noise(), 2)

    def split(self, moves: Array) -> None:
        """Go on from a smaller table, with copies of each of its states that can grow apart."""
        original = np.arange(self.forward.shape[1]) % moves.shape[1]
        copies = (moves[:, original, None] == original) * self.rng.random(self.counts.moves.shape)
        self.counts.moves[:] = _shares(copies, 2) + _SPLIT_NOISE * _shares(self._noise(), 2)
        (inputs, outputs, offsets), shown = self.data, self.data.outputs != NO_OUTPUT
        emits = np.zeros((*self.counts.emits.shape[:2], moves.shape[1]))
        states = run_states(moves, inputs, offsets)
        np.add.at(emits, (inputs[shown], outputs[shown], states[shown]), 1)
        self.counts.emits[:] = emits[:, :, original] + 0.1

    def _noise(self) -> Array:
        return self.rng.random(self.counts.moves.shape) ** 4


def _shares(counts: Array, axis: int) -> Array:
    smoothed = counts + _SMOOTHING
    return np.asarray(smoothed / smoothed.sum(axis, keepdims=True))


def run_states(moves: Array, inputs: Array, offsets: Array) -> Array:
    """The state before each row. An example starts in state 0."""
    if len(inputs) != offsets[-1]:
        raise ValueError("a recurrent table reads a column of other rows")
    states = np.empty(len(inputs), np.int64)
    _run(moves, inputs, offsets, states)
    return states


@kernel
def _run(moves: Array, inputs: Array, offsets: Array, states: Array) -> None:
    for example in range(len(offsets) - 1):
        state = 0
        for row in range(offsets[example], offsets[example + 1]):
            states[row] = state
            state = moves[inputs[row], state]


@inlined
def _add_scaled(total: Array, values: Array, scale: float) -> None:
    for i in range(len(total)):
        total[i] += values[i] * scale


@inlined
def _weigh(values: Array, emits: Array, symbol: int, output: int) -> None:
    """Multiply by each state's probability of the output, and scale to a sum of 1."""
    total = np.float32(1e-30)
    for state in range(len(values)):
        if output != NO_OUTPUT:
            values[state] *= emits[symbol, output, state]
        total += values[state]
    for state in range(len(values)):
        values[state] /= total


@kernel
def _expect(
    data: Transductions,
    examples: Array,
    tables: _Tables,
    arrivals: Array,
    forward: Array,
    counts: _Tables,
) -> None:
    """Add the expected counts. Those of moves have yet to be multiplied by `tables.moves`."""
    states, later, backward = forward.shape[1], forward[-1], forward[-2]
    for example in examples:
        first, length = data.offsets[example], data.offsets[example + 1] - data.offsets[example]
        for step in range(length):
            row = first + step
            for state in range(states):
                forward[step, state] = step == 0 and state == 0
            for state in range(states if step else 0):
                if forward[step - 1, state] > _NEGLIGIBLE:
                    moves = tables.moves[data.inputs[row - 1], state]
                    _add_scaled(forward[step], moves, forward[step - 1, state])
            _weigh(forward[step], tables.emits, data.inputs[row], data.outputs[row])
        for step in range(length - 1, -1, -1):
            symbol, output = data.inputs[first + step], data.outputs[first + step]
            goes_on, total = step < length - 1, np.float32(1e-30)
            for state in range(states):
                backward[state] = not goes_on
            for state in range(states if goes_on else 0):
                if later[state] > _NEGLIGIBLE:
                    _add_scaled(backward, arrivals[symbol, state], later[state])
            for state in range(states):
                total += forward[step, state] * backward[state]
            for state in range(states):
                share = forward[step, state] / total
                if goes_on and forward[step, state] > _NEGLIGIBLE:
                    _add_scaled(counts.moves[symbol, state], later, share)
                if output != NO_OUTPUT:
                    counts.emits[symbol, output, state] += share * backward[state]
            for state in range(states):
                later[state] = backward[state]
            _weigh(later, tables.emits, symbol, output)
