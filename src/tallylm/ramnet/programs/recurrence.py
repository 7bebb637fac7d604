"""Filling in a recurrent table: runs of EM, and then a merging of the states that act alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import Deadline
from tallylm.ramnet.programs.columns import Recurrent, price_of_moves
from tallylm.ramnet.programs.stream import Stream
from tallylm.ramnet.states import NO_OUTPUT, StateLearner, Transductions, run_states

_MOST_CELLS = 1 << 21  # inputs, times states, times states or outputs
_STAGES = 0.1, 0.3, 1.0  # shares of the examples, from the first
_ROUNDS = 24
_SLOW_STAGES, _SLOW_ROUNDS = (0.05, 0.13, 0.33), 90
_MOST_SPLITS, _PATIENCE, _PROGRESS = 25, 6, 0.95
_STATE_NATS = 1.5  # for each input: what a merge may lose, doubled after each idle turn
_SPARE_STATES = 4
_NATS_A_CELL = 2.0
_CLEAR_GAIN = 0.9  # of the cost with no states


class TableFitter:
    """Fills in a recurrent table so that its inputs and states explain some outputs.

    Each way to do so returns the table in a list, which is empty if no table helps.
    """

    def __init__(
        self, table: Recurrent, stream: Stream, outputs: Array, rng: np.random.Generator
    ) -> None:
        addresses, offsets = table.sequences(stream)
        self.known, inputs = np.unique(addresses, return_inverse=True)
        labels = np.unique(np.append(outputs, NO_OUTPUT), return_inverse=True)[1][:-1] - 1
        self.table, self.data, self.rng = table, Transductions(inputs, labels, offsets), rng
        self.stateless = _nats(self.data, np.zeros((len(self.known), 1), np.int64))

    def best_of(self, sizes: Sequence[int]) -> list[Recurrent]:
        """The best of two short runs for each number of states."""
        runs = [
            _pruned(self.data, self._learner(size, stays).learn(self._stages(_STAGES), _ROUNDS))
            for size, stays in product(filter(self._fits, sizes), (False, True))
        ]
        prices = [_nats(self.data, moves) + 0.3 * price_of_moves(moves) for moves in runs]
        return self._finished(runs[np.argmin(prices)]) if runs else []

    def large(self, size: int, deadline: Deadline) -> list[Recurrent]:
        """One long run, whose states are merged and split again for as long as that helps."""
        if not self._fits(size):
            return []
        learner, everything = self._learner(size, False), self._stages([1])
        best = learner.learn(self._stages(_SLOW_STAGES), _SLOW_ROUNDS, sharpens=False)
        least, idle = math.inf, 0
        for _ in deadline.cut(range(_MOST_SPLITS)):
            learner.learn(everything, _ROUNDS // 2, sharpens=False)
            learner.shake()
            moves = _pruned(self.data, learner.learn(everything, _ROUNDS))
            if _nats(self.data, moves) > _CLEAR_GAIN * self.stateless:
                break
            moves = _merged(self.data, moves, _STATE_NATS * len(moves) * 2 ** min(idle, 3))
            nats = _nats(self.data, moves, 0.0)
            idle = 0 if nats < _PROGRESS * least else idle + 1
            if nats < least:
                best, least = moves, nats
            # It is worth waiting for a table that is nearly right.
            patience = _PATIENCE * (1 - least / self.stateless) ** 2
            if least < 1 or idle > patience:
                break
            learner.split(moves)
        return self._finished(_pruned(self.data, best))

    def refined(self) -> list[Recurrent]:
        """The table, which was filled from fewer examples, with its rarest moves put right."""
        held = dict(zip(self.table.addresses, self.table.moves, strict=True))
        stays = range(len(self.table.moves[0]))
        moves = np.array([held.get(address, stays) for address in self.known.tolist()])
        learner = self._learner(moves.shape[1] + _SPARE_STATES, False)
        learner.split(moves)
        return self._finished(_pruned(self.data, learner.learn(self._stages([1]), _ROUNDS)))

    def _fits(self, size: int) -> bool:
        return bool(len(self.known) * size * max(size, self.data.outputs.max()) <= _MOST_CELLS)

    def _learner(self, size: int, stays: bool) -> StateLearner:
        return StateLearner(self.data, (len(self.known), size), self.rng, stays)

    def _stages(self, shares: Sequence[float]) -> list[Array]:
        return [np.arange(math.ceil(share * (len(self.data.offsets) - 1))) for share in shares]

    def _finished(self, moves: Array) -> list[Recurrent]:
        if _nats(self.data, moves) > _CLEAR_GAIN * self.stateless:
            return []
        merged = tuple(map(tuple, _merged(self.data, moves).tolist()))
        return [replace(self.table, addresses=tuple(self.known.tolist()), moves=merged)]


def _nats(data: Transductions, moves: Array, cell_nats: float = _NATS_A_CELL) -> float:
    """A code for the outputs, by input and state."""
    cells = data.inputs * moves.shape[1] + run_states(moves, data.inputs, data.offsets)
    cells, labels = cells[data.outputs >= 0], data.outputs[data.outputs >= 0]
    joint, totals = np.bincount(cells * (labels.max() + 1) + labels), np.bincount(cells)
    joint, totals = joint[joint > 0], totals[totals > 0]
    return float(totals @ np.log(totals) - joint @ np.log(joint) + cell_nats * len(joint))


def _pruned(data: Transductions, moves: Array) -> Array:
    """Without the states that no example reaches. A move that none makes stays where it is."""
    visited = run_states(moves, data.inputs, data.offsets)
    made = np.ones(len(visited), np.bool_)
    made[data.offsets[1:] - 1] = False
    kept = np.tile(np.arange(moves.shape[1]), (len(moves), 1))
    kept[data.inputs[made], visited[made]] = moves[data.inputs[made], visited[made]]
    used = np.flatnonzero(np.bincount(visited))
    return np.asarray(np.searchsorted(used, kept[:, used]))


def _merged(data: Transductions, moves: Array, allowed: float = _NATS_A_CELL) -> Array:
    """Spare states help EM, but fail on inputs longer than any that showed them."""
    nats = _nats(data, moves)
    for old, new in permutations(range(moves.shape[1] - 1, -1, -1), 2):
        if old and (moves == old).any() and (moves == new).any() | (new == 0):
            tried = np.where(moves == old, new, moves)
            tried[:, old] = new
            cost = _nats(data, tried)
            if cost <= nats + allowed:
                moves, nats = tried, cost
    return _pruned(data, moves)
