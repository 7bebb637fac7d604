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
_NEGLIGIBLE = 1e-5


class Transductions(NamedTuple):
    inputs: Array  # int64[rows]
    outputs: Array  # int64[rows], or NO_OUTPUT
    offsets: Array  # int64[examples + 1]


class _Tables(NamedTuple):
    moves: Array  # float32[inputs, state, next]
    emits: Array  # float32[inputs, outputs, state]


def learn_moves(
    data: Transductions,
    shape: tuple[int, int],
    stages: Iterable[Array],
    rounds: int,
    rng: np.random.Generator,
    stays: bool = False,
) -> Array:
    """The next state by input and state, after so many rounds on each stage's examples."""
    (inputs, states), outputs = shape, max(data.outputs.max(initial=0), 0) + 1
    # A lopsided first guess, or no state would differ from another.
    # One that mostly stays where it is remembers for longer, and the other kind counts better.
    guess = rng.random((inputs, states, states)) ** 4 + stays * states * np.eye(states)
    counts = _Tables(
        guess.astype(np.float32),
        np.ones((inputs, outputs, states), np.float32),
    )
    forward = np.empty((np.diff(data.offsets).max() + 2, states), np.float32)
    for examples in stages if states > 1 else ():
        for number in range(rounds):
            moves = counts.moves ** (_SHARPENING if 2 * number >= rounds else 1) + _SMOOTHING
            emits = counts.emits + _SMOOTHING
            tables = _Tables(
                moves / moves.sum(2, keepdims=True), emits / emits.sum(1, keepdims=True)
            )
            counts = _Tables(np.zeros_like(moves), np.zeros_like(emits))
            arrivals = np.ascontiguousarray(tables.moves.swapaxes(1, 2))
            _expect(data, examples, tables, arrivals, forward, counts)
            counts.moves[:] *= tables.moves
    best: Array = counts.moves.argmax(2)
    return best


def run_states(moves: Array, inputs: Array, offsets: Array) -> Array:
    """The state before each row. An example starts in state 0."""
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
