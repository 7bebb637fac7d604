"""A `ram` model as kernels take it, and the working memory of a thread that reads it."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, offsets_of
from tallylm._kernels.jit import inlined
from tallylm._kernels.lanes import WIDTH
from tallylm._kernels.memory import read
from tallylm.models.ram.gate import COLUMNS, STRIDE, Gate
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.vectors import Vectors
from tallylm.tables.counts import Taps
from tallylm.tables.packed import Tables

LOOKUPS = 256  # places whose rows are found together, so that their cache misses overlap
NO_COLUMN = -1
NARROW = 32  # a row up to this wide is scanned; a wider one is searched
LEARNED = 96  # how many places of the tape a learning table adds to its row
ROW_ROOM = NARROW + LEARNED + 16  # an odd number of cache lines
# The rows of `Bench.columns`.
NODE, PARENT, OWNER, TURN, LOW, MIDDLE, HIGH = range(7)
# The columns of `Bench.lists`.
START, STOP, LIMIT, LINK = range(4)
QUERIES = 3 * COLUMNS + 2
SPREAD_ROWS, _FEW_LEAVES = 1021, 512


class Network(NamedTuple):
    taps: Taps
    recall: Array
    tables: Tables
    tree: Tree
    gate: Gate
    vectors: Vectors

    def without_recency(self) -> "Network":
        gate = self.gate.rewired(range(self.gate.neurons - len(self.recall)))
        return self._replace(recall=self.recall[:0], gate=gate)


class Bench(NamedTuple):
    """It remembers rows, so it serves one set of tables."""

    cursor: Array  # the run to look up next, and how many of its places are done
    places: Array  # (position, whether recency is on) of each look-up
    addresses: Array
    rows: Array  # the entry range of each table for each look-up
    open_rows: Array
    successors: Array  # the rows being scanned: leaves, tallies, tallies of the second kind
    lists: Array  # about each neuron's part of `successors`
    chasing: Array  # the recency neurons that have links left to follow
    wide: Array  # how many rows are too wide to scan, then their tables
    queries: Array  # the leaves sought in wide rows
    found: Array  # for each wide row, the first entry from each of those leaves on
    spread: Array  # with few leaves, the wide rows met lately, by start and table
    below: Array  # in each of those, the tally << 16 | the entries below each leaf
    columns: Array  # about each column of the tile
    bounds: Array  # each column's (low, middle, high), as floats
    tile: Array
    context: Array  # the vector neuron's

    @classmethod
    def for_network(cls, network: Network) -> "Bench":
        tables = len(network.tables.layout)
        lasting = network.gate.neurons - len(network.recall)
        sizes = [ROW_ROOM] * lasting + [int(size) + WIDTH for size in network.recall[:, 0]]
        lists = np.zeros((len(sizes), 4), np.int64)
        lists[:, START] = offsets_of(sizes)[:-1]
        lists[lasting:, LIMIT] = lists[lasting:, START] + network.recall[:, 0]
        leaves = len(network.tree.leaves)
        spread = SPREAD_ROWS * (leaves <= _FEW_LEAVES)
        return cls(
            np.zeros(2, np.int64),
            np.zeros((LOOKUPS, 2), np.int64),
            np.zeros((tables, LOOKUPS), np.uint64),
            np.zeros((tables, LOOKUPS, 2), np.int64),
            np.zeros((LOOKUPS, 2), np.int64),
            np.zeros((3, sum(sizes)), np.float32),
            lists,
            np.zeros(len(sizes), np.int64),
            np.zeros(tables + 1, np.int64),
            np.zeros(QUERIES, np.int64),
            np.zeros((tables, QUERIES), np.int64),
            np.full(spread, -1, np.int64),
            np.empty((spread, leaves + 1), np.int64),
            np.zeros((7, COLUMNS), np.int64),
            np.zeros((3, STRIDE), np.float32),
            network.gate.new_tile(),
            np.zeros(network.vectors.nodes.shape[1], np.float32),
        )


@inlined
def row_of(bench: Bench, table: int, lookup: int) -> tuple[int, int]:
    at = 2 * (table * LOOKUPS + lookup)
    return read(bench.rows, at), read(bench.rows, at + 1)
