"""Walking the tree to each known token: the kernel that scores text and trains the gate."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.lanes import WIDTH, exp, load, store
from tallylm._kernels.memory import read, write
from tallylm.models.ram.bench import NO_COLUMN, OWNER, TURN, Bench, Network
from tallylm.models.ram.gate import COLUMNS, Gate, Learner, backward, forward, logit_row, step
from tallylm.models.ram.neurons import gather, look_up, place_node, tally
from tallylm.models.ram.tape import Tape


def floored_log(probs: Array) -> Array:
    """A very long path's product may underflow, and its score must still be finite."""
    logs: Array = np.log(np.maximum(probs, np.finfo(np.float64).tiny))
    return logs


_NOTHING_ASKED = frozen([], np.int32)
_NO_RECORD = np.zeros((0, 0, 0, 0), np.float32)
_idle = cache(Learner.idle)


class Walk(NamedTuple):
    """What a walk does beside scoring the tape's own tokens."""

    learner: Learner
    rate: float  # the gate learns if this is positive
    tiles_per_step: int
    asked: Array  # if any, the leaf to walk to from each place of the runs, and `probs` is as long
    record: Array  # if any, room for each tile before the gate, and perhaps after it

    @classmethod
    def plain(cls, asked: Array = _NOTHING_ASKED, record: Array = _NO_RECORD) -> "Walk":
        return cls(_idle(), 0.0, 1, frozen(asked, np.int32), record)

    @classmethod
    def learning(cls, learner: Learner, rate: float, tiles_per_step: int = 2) -> "Walk":
        return cls(learner, rate, tiles_per_step, _NOTHING_ASKED, _NO_RECORD)


@kernel
def walk_paths(
    network: Network, tape: Tape, runs: Array, bench: Bench, probs: Array, walk: Walk
) -> None:
    """Multiply `probs` by each token's probability.

    Paths are laid end to end in the tile, so the gate always runs on full vectors.
    """
    nodes = network.tree.nodes
    used = tiles = walked = int64(0)
    bench.cursor[0] = bench.cursor[1] = 0
    while bench.cursor[0] < len(runs):
        for lookup in range(look_up(network, tape, runs, bench)):
            gather(network, tape, bench, lookup)
            owner = bench.places[lookup, 0]
            leaf = int64(read(tape.leaves, owner))
            if len(walk.asked):
                owner, leaf = walked, int64(walk.asked[walked])
            walked += 1
            node, first, arrived = int64(0), used, False
            while not arrived:
                place_node(network, bench, used, node, used - 1 if used > first else NO_COLUMN)
                low, middle = read(nodes, 4 * node), read(nodes, 4 * node + 1)
                right = leaf >= middle
                arrived = (read(nodes, 4 * node + 2) - middle if right else middle - low) == 1
                node += middle - low if right else 1
                write(bench.columns, OWNER * COLUMNS + used, owner)
                write(bench.columns, TURN * COLUMNS + used, right)
                used += 1
                if arrived or used == COLUMNS:
                    tally(network, tape, bench, lookup, first, used)
                if used == COLUMNS:
                    settle(network.gate, bench.tile, bench.columns, used, probs, walk, tiles)
                    first = used = int64(0)
                    tiles += 1
    settle(network.gate, bench.tile, bench.columns, used, probs, walk, tiles)


@subroutine
def settle(
    gate: Gate, tile: Array, columns: Array, used: int, probs: Array, walk: Walk, number: int
) -> None:
    """Run the gate, credit each turn to its token, and learn from a full tile."""
    _record(tile, walk.record, number, 0)
    forward(gate, tile, used)
    _record(tile, walk.record, number, 1)
    logits = logit_row(tile)
    for column in range(0, used, WIDTH):
        store(tile, logits + column, exp(load(tile, logits + column)))
    for column in range(used):
        right, odds = (
            read(columns, TURN * COLUMNS + column),
            np.float64(read(tile, logits + column)),
        )
        sign = 2 * right - 1
        taken = (right * odds + (1 - right)) / (1.0 + odds)
        owner = read(columns, OWNER * COLUMNS + column)
        write(probs, owner, read(probs, owner) * taken)
        write(tile, logits + column, sign * (taken - 1.0))
    if walk.rate > 0 and used == COLUMNS:
        backward(gate, tile, walk.learner)
        walk.learner.steps[1] += 1
        if walk.learner.steps[1] % walk.tiles_per_step == 0:
            step(gate, walk.learner, walk.rate)


@inlined
def _record(tile: Array, record: Array, number: int, stage: int) -> None:
    if number < len(record) and stage < record.shape[1]:
        for row in range(record.shape[2]):
            for column in range(COLUMNS):
                record[number, stage, row, column] = tile[row, column]
