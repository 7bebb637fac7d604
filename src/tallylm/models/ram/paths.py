"""Walking the tree to each known token: the kernel that scores text and trains the mixer."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.integer_lanes import load_integers, splat_integer, store_integers, to_floats
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.lanes import WIDTH, exp, load, store
from tallylm._kernels.memory import choose, keep_rolled, read, write
from tallylm.models.ram.adam import AdamState, backward, step
from tallylm.models.ram.features import ContextFeatures
from tallylm.models.ram.mixer import (
    COLUMNS,
    FACTS,
    STRIDE,
    Mixer,
    fact_row,
    forward,
    logit_row,
    spare_row,
)
from tallylm.models.ram.network import Network
from tallylm.models.ram.neurons.tally import look_up, tally_neurons
from tallylm.models.ram.workspace import (
    BESIDE,
    BESIDES,
    DONE,
    KEPT,
    OWNER,
    PATTERN_SIZE,
    RUN,
    SEQUEL,
    TURN,
    TURNS,
    Workspace,
    add_node,
    set_group,
    start_pattern,
)

_LEAST_PROB = np.finfo(np.float64).tiny


def floored_log(probs: Array) -> Array:
    """A very long path's product may underflow, and its score must still be finite."""
    logs: Array = np.log(np.maximum(probs, _LEAST_PROB))
    return logs


_LENGTH, _NEXT_NODE, _NEXT_PATTERN = range(SEQUEL, SEQUEL + 3)
_ARRIVED = -1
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

    @classmethod
    def gathering(cls, adam: AdamState) -> "Walk":
        """It adds up the gradient, and leaves the weights as they are."""
        return cls.learning(adam, 1.0, 1 << 62)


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
    mixer, patterns, columns = network.mixer, work.patterns, work.columns
    used = groups = tiles = walked = int64(0)
    work.cursor[RUN] = work.cursor[DONE] = 0
    while work.cursor[RUN] < len(runs):
        size = look_up(network, features, runs, work)
        for number in range(size):
            slot = read(work.slots, number)
            owner = read(work.positions, slot)
            leaf = int64(read(features.leaves, owner))
            if len(walk.asked):
                owner, leaf = walked, int64(walk.asked[walked])
            walked += 1
            node, pattern, before = int64(0), int64(read(work.paths, leaf)), int64(0)
            while node != _ARRIVED:
                if not pattern:
                    pattern = _lay_out_path(work, groups, network.tree.nodes, node, leaf, before)
                set_group(work, groups, slot, used, pattern)
                store_integers(columns, OWNER * STRIDE + used, splat_integer(owner))
                store_integers(
                    columns, TURN * STRIDE + used, load_integers(patterns, pattern + TURNS)
                )
                store_integers(
                    columns, BESIDE * STRIDE + used, load_integers(patterns, pattern + BESIDES)
                )
                used, groups = used + read(patterns, pattern + _LENGTH), groups + 1
                node, before = int64(read(patterns, pattern + _NEXT_NODE)), pattern
                pattern = int64(read(patterns, pattern + _NEXT_PATTERN))
                if used >= COLUMNS or (node == _ARRIVED and number == size - 1):
                    tally_neurons(network, features, work, groups, used)
                    groups = int64(0)
                if used >= COLUMNS:
                    score_tile(mixer, work.tile, columns, int64(COLUMNS), probs, walk, tiles)
                    _carry_over(mixer, work)
                    used, tiles = used - COLUMNS, tiles + 1
    score_tile(mixer, work.tile, columns, used, probs, walk, tiles)


@inlined
def _lay_out_path(
    work: Workspace, group: int, nodes: Array, node: int, leaf: int, before: int
) -> int:
    """Make the pattern from `node` towards `leaf`. Given room, keep it after that `before`."""
    patterns, pattern = work.patterns, (COLUMNS + work.cursor[KEPT]) * PATTERN_SIZE
    if pattern == len(patterns):
        pattern = group * PATTERN_SIZE
    else:
        work.cursor[KEPT] += 1
        if before:
            write(patterns, before + _NEXT_PATTERN, pattern)
        else:
            write(work.paths, leaf, pattern)
    low_lane, high_lane, capacity = start_pattern(work, pattern, nodes, node)
    lane = int64(0)
    while (lane < capacity) & (node != _ARRIVED):
        add_node(work, pattern, lane, nodes, node, low_lane, high_lane)
        low, middle = int64(read(nodes, 4 * node)), int64(read(nodes, 4 * node + 1))
        high, right = int64(read(nodes, 4 * node + 2)), leaf >= middle
        leaves = choose(right, high - middle, middle - low)
        write(patterns, pattern + TURNS + lane, 2 * right - 1)
        write(patterns, pattern + BESIDES + lane, high - low - leaves)
        node = choose(leaves == 1, _ARRIVED, node + choose(right, middle - low, 1))
        low_lane, high_lane = choose(right, lane, low_lane), choose(right, high_lane, lane)
        lane += 1
    write(patterns, pattern + _LENGTH, lane)
    write(patterns, pattern + _NEXT_NODE, node)
    write(patterns, pattern + _NEXT_PATTERN, 0)
    return int64(pattern)


@inlined
def _carry_over(mixer: Mixer, work: Workspace) -> None:
    """Move the columns by which a tile's last group overran it to the start of the next."""
    for start in range(0, fact_row(mixer, FACTS), STRIDE):
        keep_rolled()
        store(work.tile, start, load(work.tile, start + COLUMNS))
    for start in range(0, 3 * STRIDE, STRIDE):
        store_integers(work.columns, start, load_integers(work.columns, start + COLUMNS))


@subroutine
def score_tile(
    mixer: Mixer, tile: Array, columns: Array, used: int, probs: Array, walk: Walk, number: int
) -> None:
    """Run the mixer, credit each branch to its token, and learn from a full tile."""
    _record(tile, walk.record, number, 0)
    forward(mixer, tile, used)
    _record(tile, walk.record, number, 1)
    errors, taken = logit_row(tile), spare_row(tile)
    for column in range(0, used, WIDTH):
        turn = to_floats(load_integers(columns, TURN * STRIDE + column))
        against = exp(load(tile, errors + column) * (0.0 - turn))
        store(tile, taken + column, 1.0 / (1.0 + against))
        store(tile, errors + column, against / (1.0 + against) * (0.0 - turn))
    for column in range(used):
        owner = read(columns, OWNER * STRIDE + column)
        if len(walk.bounds):  # some token under the other branch has at least an even share of it
            other = read(probs, owner) * abs(read(tile, errors + column))
            share = other / read(columns, BESIDE * STRIDE + column)
            write(walk.bounds, 2 * owner, max(read(walk.bounds, 2 * owner), share))
            write(walk.bounds, 2 * owner + 1, max(read(walk.bounds, 2 * owner + 1), other))
        write(probs, owner, read(probs, owner) * read(tile, taken + column))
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
