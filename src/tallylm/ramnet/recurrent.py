"""One small table swept along a sequence with a state, which training must discover."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tallylm.arrays import Array
from tallylm.errors import require
from tallylm.ramnet.curriculum import stages
from tallylm.ramnet.layers import RAMTable
from tallylm.ramnet.parts import Part

NO_OUTPUT = -1
_ROUNDS = 20  # in a stage
_HOPELESS = 0.25  # a run that gets less of a stage right goes no further
_SMOOTHING = 0.05
_VALIDATE_EVERY = 8

_Batch = tuple[Array, Array]  # inputs and outputs of one length


class RecurrentRAM(Part):
    """A cell at (input, state) gives the output, and another the next state. The first is 0."""

    states: int
    move: RAMTable
    emit: RAMTable

    def __init__(self, inputs: int, outputs: int, most_states: int = 4) -> None:
        require(min(inputs, outputs, most_states) >= 1, "sizes must be at least 1")
        self.inputs, self.outputs, self.most_states = inputs, outputs, most_states
        self._start(1)

    def __call__(self, rows: ArrayLike) -> Array:
        """`[rows, length]` symbols in and out. After an empty cell, or an input of -1, it is -1."""
        inputs = np.asarray(rows)
        require(inputs.ndim == 2, "give rows of symbols, all of one length")
        states = np.zeros(inputs.shape, np.int64)
        for step in range(1, inputs.shape[1]):
            states[:, step] = self.move.best([inputs[:, step - 1], states[:, step - 1]])
        return self.emit.best([inputs, states])

    def fit(
        self,
        inputs: Sequence[Sequence[int]] | Array,
        outputs: Sequence[Sequence[int]] | Array,
        *,
        seed: int = 0,
        restarts: int = 8,
        curriculum: int = 4,
    ) -> float:
        """Learn from outputs alone, of which any may be -1 for unknown.

        States that reproduce the outputs are drawn and counted, round after round, in
        `curriculum` stages by length. The fewest states that do best on an eighth of the examples
        are kept, and then count that eighth too. Return the share of it that they got right.
        """
        lengths = np.array(list(map(len, inputs)))
        alike = len(lengths) and lengths.tolist() == list(map(len, outputs))
        require(alike, "give some sequences, each with as many outputs as inputs")
        x, y = np.concatenate(list(inputs)), np.concatenate(list(outputs))
        known = (x >= 0) & (x < self.inputs) & (y >= NO_OUTPUT) & (y < self.outputs)
        require(known.all(), "a symbol is outside the numbers of inputs and outputs")
        chance = np.random.default_rng(seed)
        aside = np.arange(len(lengths)) % _VALIDATE_EVERY == _VALIDATE_EVERY - 1

        def batches(chosen: Array) -> list[_Batch]:
            groups = (chosen[lengths[chosen] == length] for length in np.unique(lengths[chosen]))
            return [
                (np.array([inputs[i] for i in own], int), np.array([outputs[i] for i in own], int))
                for own in groups
            ]

        taught = np.flatnonzero(~aside)
        validation = batches(np.flatnonzero(aside) if aside.any() else taught)
        lessons = [batches(taught[own]) for own in stages(lengths[taught], curriculum)]
        best = -1.0, self.states, self.move, self.emit
        for states in [1, *[n for n in range(2, self.most_states + 1) for _ in range(restarts)]]:
            self._start(states)
            for lesson in lessons:
                for _ in range(_ROUNDS if states > 1 else 1):
                    self._recount(lesson, chance)
                if states > 1 and self._share_right(lesson) < _HOPELESS:
                    break
            if (score := self._share_right(validation)) > best[0]:
                best = score, states, self.move, self.emit
            if score == 1:
                break
        score, self.states, self.move, self.emit = best
        self._recount(batches(np.arange(len(lengths))), chance)
        return score

    def _share_right(self, batches: list[_Batch]) -> float:
        right = [((self(x) == y) | (y == NO_OUTPUT)).all(1) for x, y in batches]
        return float(np.concatenate(right).mean())

    def _start(self, states: int) -> None:
        self.states = states
        self.move = RAMTable([self.inputs, states], states)
        self.emit = RAMTable([self.inputs, states], self.outputs)

    def _recount(self, lesson: list[_Batch], chance: np.random.Generator) -> None:
        cells = np.arange(self.inputs)[:, None], np.arange(self.states)
        moves, emits = (table.tallies(cells) + _SMOOTHING for table in (self.move, self.emit))
        if moves.max() == _SMOOTHING:  # a lopsided first guess, or no state would differ
            moves = chance.random(moves.shape) ** 3 + _SMOOTHING
        moves, emits = (each / each.sum(2, keepdims=True) for each in (moves, emits))
        emits = np.concatenate([emits, np.ones((*emits.shape[:2], 1))], 2)  # for NO_OUTPUT
        self.erase()
        for x, y in lesson:
            states = _draw_states(moves[x], emits[x, :, y], chance)
            self.emit.add([x, states], y)
            self.move.add([x[:, :-1], states[:, :-1]], states[:, 1:])


def _draw_states(moves: Array, fits: Array, chance: np.random.Generator) -> Array:
    """A path for each row, as likely as it is given the outputs.

    `moves` is `[rows, steps, state, next]`, and `fits` how well each state gives each output.
    """
    rows, steps, _ = fits.shape
    for step in range(steps - 2, -1, -1):
        fits[:, step] *= np.einsum("rsn,rn->rs", moves[:, step], fits[:, step + 1])
        fits[:, step] /= fits[:, step].sum(1, keepdims=True)
    states = np.zeros((rows, steps), np.int64)
    for step in range(1, steps):
        odds = (moves[np.arange(rows), step - 1, states[:, step - 1]] * fits[:, step]).cumsum(1)
        states[:, step] = (odds < chance.random((rows, 1)) * odds[:, -1:]).sum(1)
    return states
