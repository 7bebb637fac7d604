"""The working memory of a thread that reads a model, and how tree nodes are laid out in it.

Each column of the mixer's tile is one node at one position of the text. A *group* is a few
connected nodes at one position, in neighbouring columns: a stretch of a path, or the top of a
subtree. A node divides the leaves `low:high` at `middle`, and a child's `low` and `high` are
bounds of its parent. So one SIMD vector holds all the bounds of a group:

    lane      0    1    2    ...    -2    -1
    bound     the nodes' middles    low   high   (of the first node; a low of 0 needs no lane)

A neuron sums its counts below each bound, with one comparison for each token that it has seen.
Two permutations and two subtractions then give every node's left and right sides.

Those vectors are the group's *pattern*. It does not depend on the position, so the patterns of the
first paths that a workspace meets are kept for the next time.
"""

from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array, offsets_of
from tallylm._kernels.integer_lanes import load_integers, permute, select, to_floats
from tallylm._kernels.jit import inlined, int64
from tallylm._kernels.lanes import WIDTH
from tallylm._kernels.memory import choose, read, write
from tallylm.models.ram.mixer import COLUMNS, STRIDE, Mixer, aligned_zeros

BATCH = 128  # positions whose rows are found together, so that their cache misses overlap
NO_LANE = NO_POSITION = -1
# The entries of `Workspace.cursor`.
RUN, DONE, LISTED, KEPT = range(4)
# The rows of `Workspace.columns`.
OWNER, TURN, BESIDE = range(3)  # `BESIDE` counts the leaves under the branch not taken
# The columns of `Workspace.lists`.
START, STOP, LIMIT, LINK = range(4)
# The vectors of a pattern. Those from `TURNS` on are for a stretch of a path.
PATTERN_SIZE = 8 * WIDTH
_BOUNDS, _LOW_LANES, _HIGH_LANES, NODES, DEPTHS, TURNS, BESIDES, SEQUEL = range(0, 8 * WIDTH, WIDTH)
MOST_KEPT = 1024  # patterns of paths


class Workspace(NamedTuple):
    cursor: Array  # int64[4]: the next run, its positions done, the one last listed, patterns kept
    positions: Array  # int64[BATCH]
    slots: Array  # int64[BATCH]: the index in `positions` of each that was asked for
    stretches: Array  # int64[BATCH + 1]: where in `positions` each run of neighbours starts
    addresses: Array  # uint64[BATCH]
    rows: Array  # int64[tables, BATCH, 2]: the range of entries at each position
    keys: Array  # int64[tables, BATCH]: the lowest key of each position's row
    open_rows: Array  # int64[BATCH, 2]: scratch for `find_rows`
    groups: Array  # int64[COLUMNS, 3]: each group's slot, first column and pattern
    patterns: Array  # int32[COLUMNS + MOST_KEPT, PATTERN_SIZE], flat: each group's, then kept ones
    paths: Array  # int32[leaves]: the kept pattern that a leaf's path starts with, or 0
    columns: Array  # int32[3, STRIDE]
    tile: Array  # float32[rows, STRIDE]
    found: Array  # int64[2, WIDTH]: where each bound falls in a wide row, and its key
    sums: Array  # int32[2, WIDTH]: the sums below those
    successors: Array  # int32[3, capacity]: lists of (leaf, weight, second weight)
    lists: Array  # int64[lists, 4]: each list's part of `successors`
    chasing: Array  # int64[lists]: the lists that have links left to follow
    embedding: Array  # float32[width]: the vector neuron's, of the position last listed

    @classmethod
    def allocate(
        cls, mixer: Mixer, leaves: int, tables: int, list_sizes: Array, width: int
    ) -> "Workspace":
        starts = offsets_of(list_sizes + WIDTH)
        lists = np.zeros((len(list_sizes), 4), np.int64)
        lists[:, START], lists[:, LIMIT] = starts[:-1], starts[:-1] + list_sizes
        return cls(
            np.zeros(4, np.int64),
            np.zeros(BATCH, np.int64),
            np.zeros(BATCH, np.int64),
            np.zeros(BATCH + 1, np.int64),
            np.zeros(BATCH, np.uint64),
            np.zeros((tables, BATCH, 2), np.int64),
            np.zeros((tables, BATCH), np.int64),
            np.zeros((BATCH, 2), np.int64),
            np.zeros((COLUMNS, 3), np.int64),
            aligned_zeros((COLUMNS + min(leaves, MOST_KEPT)) * PATTERN_SIZE).view(np.int32),
            np.zeros(leaves, np.int32),
            np.zeros((3, STRIDE), np.int32),
            mixer.new_tile(),
            np.zeros((2, WIDTH), np.int64),
            aligned_zeros(2 * WIDTH).view(np.int32),
            np.zeros((3, starts[-1]), np.int32),
            lists,
            np.zeros(len(lists), np.int64),
            np.zeros(width, np.float32),
        )


@inlined
def start_pattern(work: Workspace, pattern: int, nodes: Array, node: int) -> tuple[int, int, int]:
    """Begin at `node`. Return the lanes of its low and high, and how many nodes there may be."""
    low, end = read(nodes, 4 * node), pattern + _BOUNDS + WIDTH
    write(work.patterns, end - 2, low)
    write(work.patterns, end - 1, read(nodes, 4 * node + 2))
    return choose(low > 0, WIDTH - 2, NO_LANE), int64(WIDTH - 1), WIDTH - 1 - (low > 0)


@inlined
def add_node(
    work: Workspace, pattern: int, lane: int, nodes: Array, node: int, low_lane: int, high_lane: int
) -> None:
    at = pattern + lane
    write(work.patterns, at + _BOUNDS, read(nodes, 4 * node + 1))
    write(work.patterns, at + _LOW_LANES, low_lane)
    write(work.patterns, at + _HIGH_LANES, high_lane)
    write(work.patterns, at + NODES, node)
    write(work.patterns, at + DEPTHS, read(nodes, 4 * node + 3))


@inlined
def set_group(work: Workspace, group: int, slot: int, column: int, pattern: int) -> None:
    write(work.groups, 3 * group, slot)
    write(work.groups, 3 * group + 1, column)
    write(work.groups, 3 * group + 2, pattern)


@inlined
def slot_of(work: Workspace, group: int) -> int:
    return int64(read(work.groups, 3 * group))


@inlined
def position_of(work: Workspace, group: int) -> int:
    return int64(read(work.positions, slot_of(work, group)))


@inlined
def column_of(work: Workspace, group: int) -> int:
    return int64(read(work.groups, 3 * group + 1))


@inlined
def pattern_of(work: Workspace, group: int) -> int:
    return int64(read(work.groups, 3 * group + 2))


@inlined
def bounds_of(work: Workspace, group: int) -> Any:
    return load_integers(work.patterns, pattern_of(work, group) + _BOUNDS)


@inlined
def bound_at(work: Workspace, group: int, lane: int) -> int:
    return int64(read(work.patterns, pattern_of(work, group) + _BOUNDS + lane))


@inlined
def sides(work: Workspace, group: int, below: Any) -> tuple[Any, Any]:
    """From sums below a group's bounds, those on the left and right of its nodes, as floats.

    The lanes past its last node mean nothing. Groups are stored in the tile from left to right,
    so the next one overwrites them.
    """
    low_lanes = load_integers(work.patterns, pattern_of(work, group) + _LOW_LANES)
    high_lanes = load_integers(work.patterns, pattern_of(work, group) + _HIGH_LANES)
    left = below - select(low_lanes, 0, permute(below, low_lanes))
    return to_floats(left), to_floats(permute(below, high_lanes) - below)
