"""Walking the tree to each known token: the kernel that scores text and trains the mixer."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.lanes import WIDTH, exp, load, store
from tallylm._kernels.memory import choose, read, write
from tallylm.models.ram.adam import AdamState, backward, step
from tallylm.models.ram.features import ContextFeatures
from tallylm.models.ram.mixer import COLUMNS, Mixer, forward, logit_row
from tallylm.models.ram.network import Network
from tallylm.models.ram.neurons.tally import look_up, tally_neurons
from tallylm.models.ram.workspace import (
    BESIDE,
    DONE,
    OWNER,
    RUN,
    TURN,
    Workspace,
    add_node,
    start_group,
)


def floored_log(probs: Array) -> Array:
    """A very long path's product may underflow, and its score must still be finite."""
    logs: Array = np.log(np.maximum(probs, np.finfo(np.float64).tiny))
    return logs


_NOTHING_ASKED = frozen([], np.int32)
_NO_RECORD = np.zeros((0, 0, 0, 0), np.float32)
_NO_BOUNDS = np.zeros((0, 2))
_idle = cache(AdamState.idle)


class Walk(NamedTuple):
    """What a walk does beside scoring the text's tokens."""

    adam: AdamState
    rate: float  # the mixer learns if this is positive
    tiles_per_step: int
    asked: Array  # if any, the leaf to walk to from each position, and `probs` is as long
    record: Array  # if any, it takes each tile before the mixer, and perhaps after it
    bounds: Array = _NO_BOUNDS  # if any, [like `probs`, 2]: bounds on the likeliest other token

    @classmethod
    def plain(cls, asked: Array = _NOTHING_ASKED, record: Array = _NO_RECORD) -> "Walk":
        return cls(_idle(), 0.0, 1, frozen(asked, np.int32), record)

    @classmethod
    def learning(cls, adam: AdamState, rate: float, tiles_per_step: int = 2) -> "Walk":
        return cls(adam, rate, tiles_per_step, _NOTHING_ASKED, _NO_RECORD)


@kernel
def walk_paths(
    network: Network,
    features: ContextFeatures,
    runs: Array,
    work: Workspace,
    probs: Array,
    walk: Walk,
) -> None:
    """Multiply `probs` by each token's probability, over some (start, stop) runs of positions.

    Paths are laid end to end in the tile, so the mixer always runs on full vectors.
    """
    nodes, mixer = network.tree.nodes, network.mixer
    used = groups = tiles = walked = int64(0)
    work.cursor[RUN] = work.cursor[DONE] = 0
    while work.cursor[RUN] < len(runs):
        size = look_up(network, features, runs, work)
        for slot in range(size):
            owner = read(work.positions, slot)
            leaf = int64(read(features.leaves, owner))
            if len(walk.asked):
                owner, leaf = walked, int64(walk.asked[walked])
            walked += 1
            node, arrived = int64(0), False
            while not arrived:
                low_lane, high_lane, capacity = start_group(work, groups, slot, used, nodes, node)
                full = min(used + capacity, COLUMNS)
                while (used < full) & (not arrived):
                    lane = add_node(work, mixer, groups, used, nodes, node, low_lane, high_lane)
                    low, middle = int64(read(nodes, 4 * node)), int64(read(nodes, 4 * node + 1))
                    right = leaf >= middle
                    high = int64(read(nodes, 4 * node + 2))
                    leaves = choose(right, high - middle, middle - low)
                    arrived = leaves == 1
                    write(work.columns, BESIDE * COLUMNS + used, high - low - leaves)
                    node += choose(right, middle - low, 1)
                    low_lane = choose(right, lane, low_lane)
                    high_lane = choose(right, high_lane, lane)
                    write(work.columns, OWNER * COLUMNS + used, owner)
                    write(work.columns, TURN * COLUMNS + used, right)
                    used += 1
                groups += 1
                if used == COLUMNS or (arrived and slot == size - 1):
                    tally_neurons(network, features, work, groups, used)
                    groups = int64(0)
                if used == COLUMNS:
                    score_tile(mixer, work.tile, work.columns, used, probs, walk, tiles)
                    used, tiles = int64(0), tiles + 1
    score_tile(mixer, work.tile, work.columns, used, probs, walk, tiles)


@subroutine
def score_tile(
    mixer: Mixer, tile: Array, columns: Array, used: int, probs: Array, walk: Walk, number: int
) -> None:
    """Run the mixer, credit each branch to its token, and learn from a full tile."""
    _record(tile, walk.record, number, 0)
    forward(mixer, tile, used)
    _record(tile, walk.record, number, 1)
    logits = logit_row(tile)
    for column in range(0, used, WIDTH):
        store(tile, logits + column, exp(load(tile, logits + column)))
    for column in range(used):
        right = read(columns, TURN * COLUMNS + column)
        odds = np.float64(read(tile, logits + column))
        taken = (right * odds + (1 - right)) / (1.0 + odds)
        owner = read(columns, OWNER * COLUMNS + column)
        if len(walk.bounds):  # some token under the other branch has at least an even share of it
            other = read(probs, owner) * (1.0 - taken)
            share = other / read(columns, BESIDE * COLUMNS + column)
            write(walk.bounds, 2 * owner, max(read(walk.bounds, 2 * owner), share))
            write(walk.bounds, 2 * owner + 1, max(read(walk.bounds, 2 * owner + 1), other))
        write(probs, owner, read(probs, owner) * taken)
        write(tile, logits + column, (2 * right - 1) * (taken - 1.0))
    if walk.rate > 0 and used == COLUMNS:
        backward(mixer, tile, walk.adam)
        walk.adam.steps[1] += 1
        if walk.adam.steps[1] % walk.tiles_per_step == 0:
            step(mixer, walk.adam, walk.rate)


@inlined
def _record(tile: Array, record: Array, number: int, stage: int) -> None:
    if number < len(record) and stage < record.shape[1]:
        for row in range(record.shape[2]):
            for column in range(COLUMNS):
                record[number, stage, row, column] = tile[row, column]
