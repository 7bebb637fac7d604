"""Filling in a recurrent table: runs of EM, and then a merging of the states that act alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from tallylm._base.arrays import Array
from tallylm.ramnet.programs.columns import Recurrent, price_of_moves
from tallylm.ramnet.programs.stream import Stream
from tallylm.ramnet.states import NO_OUTPUT, Transductions, learn_moves, run_states

_MOST_CELLS = 1 << 21  # inputs, times states, times states or outputs
_STAGES = 0.1, 0.3, 1.0  # shares of the examples, from the first
_ROUNDS = 24
_NATS_A_CELL = 2.0
_CLEAR_GAIN = 0.8  # of the cost with no states


def trained(
    table: Recurrent, stream: Stream, outputs: Array, sizes: Sequence[int], rng: np.random.Generator
) -> Recurrent | None:
    """The best table of two runs for each number of states, if it helps to explain the outputs."""
    addresses, offsets = table.sequences(stream)
    known, inputs = np.unique(addresses, return_inverse=True)
    labels = np.unique(np.append(outputs, NO_OUTPUT), return_inverse=True)[1][:-1] - 1
    data = Transductions(inputs, labels, offsets)
    stages = [np.arange(math.ceil(share * len(stream.prompts))) for share in _STAGES]
    runs = [
        _pruned(data, learn_moves(data, (len(known), size), stages, _ROUNDS, rng, stays))
        for size, stays in product(sizes, (False, True))
        if len(known) * size * max(size, labels.max()) <= _MOST_CELLS
    ]
    if not runs:
        return None
    best = min(runs, key=lambda moves: _nats(data, moves) + 0.3 * price_of_moves(moves))
    if _nats(data, best) > _CLEAR_GAIN * _nats(data, np.zeros((len(known), 1), np.int64)):
        return None
    moves = tuple(map(tuple, _merged(data, best).tolist()))
    return replace(table, addresses=tuple(known.tolist()), moves=moves)


def _nats(data: Transductions, moves: Array) -> float:
    """A code for the outputs, by input and state."""
    cells = data.inputs * moves.shape[1] + run_states(moves, data.inputs, data.offsets)
    cells, labels = cells[data.outputs >= 0], data.outputs[data.outputs >= 0]
    joint, totals = np.bincount(cells * (labels.max() + 1) + labels), np.bincount(cells)
    joint, totals = joint[joint > 0], totals[totals > 0]
    return float(totals @ np.log(totals) - joint @ np.log(joint) + _NATS_A_CELL * len(joint))


def _pruned(data: Transductions, moves: Array) -> Array:
    """Without the states that no example reaches. A move that none makes stays where it is."""
    visited = run_states(moves, data.inputs, data.offsets)
    made = np.ones(len(visited), np.bool_)
    made[data.offsets[1:] - 1] = False
    kept = np.tile(np.arange(moves.shape[1]), (len(moves), 1))
    kept[data.inputs[made], visited[made]] = moves[data.inputs[made], visited[made]]
    used = np.flatnonzero(np.bincount(visited))
    return np.searchsorted(used, kept[:, used])  # type: ignore[no-any-return]


def _merged(data: Transductions, moves: Array) -> Array:
    """Spare states help EM, but fail on inputs longer than any that showed them."""
    nats = _nats(data, moves)
    for old, new in permutations(range(moves.shape[1] - 1, -1, -1), 2):
        if old and (moves == old).any() and (moves == new).any() | (new == 0):
            tried = np.where(moves == old, new, moves)
            tried[:, old] = new
            cost = _nats(data, tried)
            if cost <= nats + _NATS_A_CELL:
                moves, nats = tried, cost
    return _pruned(data, moves)
