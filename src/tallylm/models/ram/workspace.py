"""The working memory of a thread that reads a model, and how tree nodes are laid out in it.

Each column of the mixer's tile is one node at one position of the text. A *group* is a few
connected nodes at one position, in neighbouring columns: a stretch of a path, or the top of a
subtree. A node divides the leaves `low:high` at `middle`, and a child's `low` and `high` are
bounds of its parent. So one SIMD vector holds all the bounds of a group:

    lane      0    1    2    ...    -2    -1
    bound     the nodes' middles    low   high   (of the first node; a low of 0 needs no lane)

A neuron sums its counts below each bound, with one comparison for each token that it has seen.
Two permutations and two subtractions then give every node's left and right sides.
"""

from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array, offsets_of
from tallylm._kernels.integer_lanes import load_integers, permute, select, to_floats
from tallylm._kernels.jit import inlined, int64
from tallylm._kernels.lanes import WIDTH
from tallylm._kernels.memory import choose, read, write
from tallylm.models.ram.mixer import COLUMNS, DEPTH, Mixer, fact_row

BATCH = 128  # positions whose rows are found together, so that their cache misses overlap
NO_LANE = NO_POSITION = -1
# The entries of `Workspace.cursor`.
RUN, DONE, LISTED = range(3)
# The rows of `Workspace.columns`.
OWNER, TURN, NODE, BESIDE = range(4)  # `BESIDE` counts the leaves under the branch not taken
# The columns of `Workspace.lists`.
START, STOP, LIMIT, LINK = range(4)
# The vectors of a group in `Workspace.lanes`.
_BOUNDS, _LOW_LANES, _HIGH_LANES = 0, WIDTH, 2 * WIDTH
_GROUP_SIZE = 3 * WIDTH


class Workspace(NamedTuple):
    cursor: Array  # int64[3]: the next run, its positions that are done, the position last listed
    positions: Array  # int64[BATCH]
    addresses: Array  # uint64[BATCH]
    rows: Array  # int64[tables, BATCH, 2]: the range of entries at each position
    open_rows: Array  # int64[BATCH, 2]: scratch for `find_rows`
    groups: Array  # int64[COLUMNS, 2]: each group's index in `positions`, and its first column
    lanes: Array  # int32[COLUMNS, 3, WIDTH]: its bounds, and the lanes of each node's low and high
    columns: Array  # int64[4, COLUMNS]
    tile: Array  # float32[rows, STRIDE]
    found: Array  # int64[WIDTH]: where each bound falls in a wide row
    sums: Array  # int32[2, WIDTH]: the sums below those
    successors: Array  # int32[3, capacity]: lists of (leaf, weight, second weight)
    lists: Array  # int64[lists, 4]: each list's part of `successors`
    chasing: Array  # int64[lists]: the lists that have links left to follow
    embedding: Array  # float32[width]: the vector neuron's, of the position last listed

    @classmethod
    def allocate(cls, mixer: Mixer, tables: int, list_sizes: Array, width: int) -> "Workspace":
        starts = offsets_of(list_sizes + WIDTH)
        lists = np.zeros((len(list_sizes), 4), np.int64)
        lists[:, START], lists[:, LIMIT] = starts[:-1], starts[:-1] + list_sizes
        return cls(
            np.zeros(3, np.int64),
            np.zeros(BATCH, np.int64),
            np.zeros(BATCH, np.uint64),
            np.zeros((tables, BATCH, 2), np.int64),
            np.zeros((BATCH, 2), np.int64),
            np.zeros((COLUMNS, 2), np.int64),
            np.zeros((COLUMNS, 3, WIDTH), np.int32),
            np.zeros((4, COLUMNS), np.int64),
            mixer.new_tile(),
            np.zeros(WIDTH, np.int64),
            np.zeros((2, WIDTH), np.int32),
            np.zeros((3, starts[-1]), np.int32),
            lists,
            np.zeros(len(lists), np.int64),
            np.zeros(width, np.float32),
        )


@inlined
def start_group(
    work: Workspace, group: int, slot: int, column: int, nodes: Array, node: int
) -> tuple[int, int, int]:
    """Begin at `node`. Return the lanes of its low and high, and how many nodes the group holds."""
    low, end = read(nodes, 4 * node), group * _GROUP_SIZE + _BOUNDS + WIDTH
    write(work.groups, 2 * group, slot)
    write(work.groups, 2 * group + 1, column)
    write(work.lanes, end - 2, low)
    write(work.lanes, end - 1, read(nodes, 4 * node + 2))
    return choose(low > 0, WIDTH - 2, NO_LANE), int64(WIDTH - 1), WIDTH - 1 - (low > 0)


@inlined
def add_node(
    work: Workspace,
    mixer: Mixer,
    group: int,
    column: int,
    nodes: Array,
    node: int,
    low_lane: int,
    high_lane: int,
) -> int:
    """Put a node in the group's next column, and return the lane of its middle."""
    lane = column - int64(read(work.groups, 2 * group + 1))
    at = group * _GROUP_SIZE + lane
    write(work.lanes, at + _BOUNDS, read(nodes, 4 * node + 1))
    write(work.lanes, at + _LOW_LANES, low_lane)
    write(work.lanes, at + _HIGH_LANES, high_lane)
    write(work.columns, NODE * COLUMNS + column, node)
    write(work.tile, fact_row(mixer, DEPTH) + column, read(nodes, 4 * node + 3))
    return lane


@inlined
def slot_of(work: Workspace, group: int) -> int:
    return int64(read(work.groups, 2 * group))


@inlined
def position_of(work: Workspace, group: int) -> int:
    return int64(read(work.positions, slot_of(work, group)))


@inlined
def column_of(work: Workspace, group: int) -> int:
    return int64(read(work.groups, 2 * group + 1))


@inlined
def bounds_of(work: Workspace, group: int) -> Any:
    return load_integers(work.lanes, group * _GROUP_SIZE + _BOUNDS)


@inlined
def bound_at(work: Workspace, group: int, lane: int) -> int:
    return int64(read(work.lanes, group * _GROUP_SIZE + _BOUNDS + lane))


@inlined
def sides(work: Workspace, group: int, below: Any) -> tuple[Any, Any]:
    """From sums below a group's bounds, those on the left and right of its nodes, as floats.

    The lanes past its last node mean nothing. Groups are stored in the tile from left to right,
    so the next one overwrites them.
    """
    low_lanes = load_integers(work.lanes, group * _GROUP_SIZE + _LOW_LANES)
    high_lanes = load_integers(work.lanes, group * _GROUP_SIZE + _HIGH_LANES)
    left = below - select(low_lanes, 0, permute(below, low_lanes))
    return to_floats(left), to_floats(permute(below, high_lanes) - below)
