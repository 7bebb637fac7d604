"""The output neurons: how a wiring is scored, and the tables that it writes.

A wiring has two sorts of wires. Most make up an address, and a `Copied` one offers a symbol. A cell
holds an action: to write a fixed symbol, or to copy an offered one. A wiring's cost is the length
of a code for the answers, cell by cell, plus the price of every part that it needs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.hashing import GOLDEN, finish, map_setdefault, mix, new_map
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.memory import choose, read, write
from tallylm.ramnet.parts import Part
from tallylm.ramnet.programs.stream import NO_SYMBOL, Column, Stream, Words

MOST_WIRES = 8
_WIRE_NATS, _NO_WIRE = 3.0, -1
_LOG_2 = math.log(2)
_ROWS, _LAST_TARGET, _RUN, _DISTINCT, _COPIES = range(5)  # then the copies of each further wire
_SHOWN_CELLS = 12  # for each action


@dataclass(frozen=True)
class Copied(Column):
    """A wire whose symbol a cell may copy."""

    column: Column

    nats = 0.0

    def write(self, stream: Stream) -> Array:
        return stream[self.column]

    def phrase(self, words: Words) -> str:
        return self.column.phrase(words)


class _Rows(NamedTuple):
    """The steps of some answers, sorted by target, and room to tally them."""

    targets: Array  # int32[rows]
    surprises: Array  # float64[rows]: minus the log of the target's share
    n_log_n: Array  # float64[rows + 1]
    slots: Array  # a hash map from addresses to cells
    cells: Array  # int32[2, rows]: each row's cell, before and after the wire on trial
    hits: Array  # int32[rows]: a mask of the offers that hold the target
    splits: Array  # int32[at least rows * 8]: by old cell and value, 1 more than the new cell
    counts: Array  # int32[rows, _COPIES + MOST_WIRES], by cell
    sums: Array  # float64[rows, 2], by cell: the nats of no table, and of a table of counts


class Scorer:
    """Gives the cost of any wiring on one stream. A wire is a number, from `wires`."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.order = stream, np.argsort(stream.targets, kind="stable")
        targets, size = stream.targets[self.order], len(self.order)
        counts = np.arange(size + 1)
        self.rows = _Rows(
            targets,
            np.log(size / np.bincount(targets)[targets]),
            counts * np.log(counts.clip(1)),
            new_map(size),
            np.empty((2, size), np.int32),
            np.empty(size, np.int32),
            np.zeros(max(8 * size, 1 << 16), np.int32),
            np.empty((size, _COPIES + MOST_WIRES), np.int32),
            np.empty((size, 2)),
        )
        self.columns: list[Column] = []
        self._values, self._offers = np.empty((16, size), np.int32), np.empty(16, np.bool_)
        self._wires: dict[Column, int] = {}
        self._parts: dict[Column, int] = {}
        self._needs: list[dict[int, float]] = []  # by wire, the price of each of its parts
        self._prices: list[float] = []
        self._costs: dict[frozenset[int], float] = {}

    def wires(self, columns: Iterable[Column]) -> list[int]:
        return [self._wire(column) for column in columns]

    def cost(self, wiring: Sequence[int]) -> float:
        if len(wiring) > MOST_WIRES:
            return math.inf
        if (cost := self._costs.get(key := frozenset(wiring))) is None:
            needs = {part: price for wire in wiring for part, price in self._needs[wire].items()}
            nats = self._code_lengths(wiring, np.array([_NO_WIRE]))[0]
            cost = self._costs[key] = nats + sum(needs.values()) + _WIRE_NATS * len(wiring)
        return cost

    def best_additions(self, wiring: Sequence[int], wires: Sequence[int], count: int) -> list[int]:
        """The wires that would lower the cost most. This is far faster than `cost` for each."""
        tried = np.array(wires if len(wiring) < MOST_WIRES else [], np.int64)
        costs = self._code_lengths(wiring, tried) + np.array(self._prices)[tried]
        return list(tried[np.argsort(costs, kind="stable")[:count]].tolist())

    def _code_lengths(self, wiring: Sequence[int], tried: Array) -> Array:
        nats, wires = np.empty(len(tried)), np.array(wiring, np.int64)
        _code_lengths(self.rows, self._values, self._offers, wires, tried, nats)
        return nats

    def _wire(self, column: Column) -> int:
        if (wire := self._wires.setdefault(column, len(self._wires))) == len(self.columns):
            if wire == len(self._values):
                self._values = np.concatenate([self._values, np.empty_like(self._values)])
                self._offers = np.tile(self._offers, 2)
            self.columns.append(column)
            self._values[wire] = self.stream[column][self.order]
            self._offers[wire] = isinstance(column, Copied)
            parts = self._parts
            self._needs.append({parts.setdefault(p, len(parts)): p.price for p in column.parts()})
            self._prices.append(sum(self._needs[-1].values()))
        return wire


@kernel
def _code_lengths(
    rows: _Rows, values: Array, offers: Array, wiring: Array, tried: Array, nats: Array
) -> None:
    """The nats of the targets under the wiring, with each tried wire added in turn."""
    for slot in range(len(rows.slots)):
        rows.slots[slot] = 0
    count, offered, before, after = int64(0), int64(0), rows.cells[0], rows.cells[1]
    for row in range(len(before)):
        address, hits, offered = GOLDEN, 0, int64(0)
        for wire in wiring:
            if offers[wire]:
                hits |= (values[wire, row] == rows.targets[row]) << offered
                offered += 1
            else:
                address = mix(address, np.uint64(values[wire, row]))
        before[row], rows.hits[row] = map_setdefault(rows.slots, finish(address), count), hits
        count += before[row] == count
    least = _tally(rows, before, count, offered)
    for n in range(len(tried)):
        wire = tried[n]
        if wire == _NO_WIRE:
            nats[n] = least
        elif offers[wire]:
            nats[n] = _with_offer(rows, values[wire], count)
    for n in range(len(tried)):  # these overwrite the tallies
        if tried[n] != _NO_WIRE and not offers[tried[n]]:
            nats[n] = _tally(rows, after, _split(rows, values[tried[n]], count), offered)


@inlined
def _split(rows: _Rows, values: Array, cells: int) -> int:
    """Divide the cells by one more wire, and count them. Its rarest values may share a cell."""
    width, count = min(len(rows.splits) // cells, 256), int64(0)
    before, after = rows.cells[0], rows.cells[1]
    for row in range(len(values)):
        index = read(before, row) * width + min(read(values, row), width - 1)
        cell = read(rows.splits, index)
        count += cell == 0
        cell = choose(cell == 0, count, int64(cell))
        write(rows.splits, index, cell)
        write(after, row, cell - 1)
    for row in range(len(values)):
        write(rows.splits, read(before, row) * width + min(read(values, row), width - 1), 0)
    return count


@inlined
def _as_copies(n_log_n: Array, n: int, hits: int, plain: float) -> float:
    misses = (n - hits) * plain / n + 0.5 * n_log_n[n] / n * (hits < n)
    return float(1 + n_log_n[n] - n_log_n[hits] - n_log_n[n - hits] + misses)


@subroutine
def _tally(rows: _Rows, cell_of: Array, cells: int, offered: int) -> float:
    """Each cell is coded in the shortest of three ways: with no table, by counts, or as a copy."""
    counts, sums, n_log_n = rows.counts, rows.sums, rows.n_log_n
    for cell in range(cells):
        for i in range(_COPIES + MOST_WIRES):
            counts[cell, i] = 0
        counts[cell, _LAST_TARGET], sums[cell, 0], sums[cell, 1] = NO_SYMBOL, 0.0, 0.0
    for row in range(len(cell_of)):
        # An unsigned index needs no test for a negative one.
        at, target = np.uint64(read(cell_of, row)), read(rows.targets, row)
        is_new, surprise = counts[at, _LAST_TARGET] != target, read(rows.surprises, row)
        run = choose(is_new, 0, int64(counts[at, _RUN]))
        counts[at, _LAST_TARGET], counts[at, _RUN] = target, run + 1
        counts[at, _DISTINCT] += is_new
        counts[at, _ROWS] += 1
        sums[at, 0] += surprise
        sums[at, 1] += surprise * is_new - read(n_log_n, run + 1) + read(n_log_n, run)
        for i in range(offered):
            counts[at, _COPIES + i] += read(rows.hits, row) >> i & 1
    total = 0.0
    for cell in range(cells):
        n, plain = int64(counts[cell, _ROWS]), sums[cell, 0]
        counted = sums[cell, 1] + n_log_n[n] * (1 + 0.5 * (counts[cell, _DISTINCT] - 1) / n)
        least = min(plain, counted)
        for i in range(offered):
            least = min(least, _as_copies(n_log_n, n, int64(counts[cell, _COPIES + i]), plain))
        sums[cell, 1] = least
        total += least + _LOG_2 * (n > 1)
    return total


@inlined
def _with_offer(rows: _Rows, values: Array, cells: int) -> float:
    """The same with one more symbol to copy, from the tallies that `_tally` has left."""
    hits, total = rows.cells[1], 0.0
    for cell in range(cells):
        hits[cell] = 0
    for row in range(len(values)):
        hits[np.uint64(rows.cells[0, row])] += read(values, row) == read(rows.targets, row)
    for cell in range(cells):
        n = int64(rows.counts[cell, _ROWS])
        copies = _as_copies(rows.n_log_n, n, int64(hits[cell]), rows.sums[cell, 0])
        total += min(rows.sums[cell, 1], copies) + _LOG_2 * (n > 1)
    return total


class OutputTables(Part):
    """Counting neurons on ever more of the address. The last whose cell is written decides.

    Only a cell that disagrees with the narrower neurons is kept. An action of `-2 - n` copies
    offer `n`, and any other is a symbol.
    """

    def __init__(self, stream: Stream, address: Sequence[Column], offers: Sequence[Column]) -> None:
        self.address, self.offers = tuple(address), tuple(offers)
        self.cells: list[Array] = []  # each int64[cells, wires + 1]: an address, then its action
        values = stream.table(address)
        hits = [stream[column] == stream.targets for column in offers]
        actions = np.full(len(stream.targets), NO_SYMBOL)
        for width in range(len(address) + 1):
            _, rows, cell = np.unique(_hashed(values[:width]), True, True)
            chosen = _best_actions(cell, stream.targets, hits, actions[rows])
            new = chosen != actions[rows]
            self.cells.append(np.column_stack([values[:width, rows[new]].T, chosen[new]]))
            actions = chosen[cell]
        self._restored()

    def symbols(self, values: Array, offered: Array) -> Array:
        """For `[wires, rows]` of addresses and of offers, each row's symbol or `NO_SYMBOL`."""
        actions = np.full(values.shape[1], NO_SYMBOL)
        for width, (keys, held) in enumerate(self._index):
            if len(keys):
                hashes = _hashed(values[:width])
                found = np.searchsorted(keys, hashes).clip(max=len(keys) - 1)
                actions = np.where(keys[found] == hashes, held[found], actions)
        copying = np.flatnonzero(actions < NO_SYMBOL)
        actions[copying] = offered[-2 - actions[copying], copying]
        return actions

    def describe(self, words: Words) -> list[str]:
        lines = []
        for width, cells in enumerate(self.cells):
            wires = self.address[:width]
            if width and len(cells):
                lines.append(f"unless, by {' and '.join(wire.phrase(words) for wire in wires)}:")
            for action in np.unique(cells[:, -1]).tolist():
                addresses = sorted(cells[cells[:, -1] == action, :-1].tolist())
                shown = [" ".join(map(words.value, wires, row)) for row in addresses[:_SHOWN_CELLS]]
                shown += [f"{len(addresses) - len(shown):,} more"] * (len(addresses) > len(shown))
                if action < NO_SYMBOL:
                    does = f"copy {self.offers[-2 - action].phrase(words)}"
                else:
                    does = f"write {words.symbol(action)}" if action else "stop"
                lines.append(f"  {does} at {', '.join(shown)}" if width else f"output: {does}")
        return lines

    def erase(self) -> None:
        super().erase()
        self.cells = [cells[:0] for cells in self.cells]
        self._restored()

    def _restored(self) -> None:
        self._index = []
        for width, cells in enumerate(self.cells):
            if cells.shape[1] != width + 1 or cells[:, -1].min(initial=0) < -1 - len(self.offers):
                raise ValueError("an output cell does not suit its wiring")
            order = np.argsort(hashes := _hashed(cells[:, :-1].T))
            self._index.append((hashes[order], cells[order, -1]))


def _hashed(values: Array) -> Array:
    hashes = np.zeros(values.shape[1], np.uint64)
    for column in values.astype(np.uint64):
        hashes = (hashes ^ hashes >> np.uint64(29)) * GOLDEN + column + GOLDEN
    return hashes


def _best_actions(cell: Array, targets: Array, hits: list[Array], inherited: Array) -> Array:
    """The action that is right most often. In a tie it is the inherited one, or else a copy."""
    pairs, counts = np.unique(cell.astype(np.int64) << 32 | targets, return_counts=True)
    cells, actions, merits = [pairs >> 32], [pairs & 0xFFFFFFFF], [counts.astype(float)]
    for number, hit in enumerate(hits):
        cells.append(np.arange(len(inherited)))
        actions.append(np.full(len(inherited), -2 - number))
        merits.append(np.bincount(cell, hit) + 0.1 + 0.1 * hit.mean())
    cell, action, merit = map(np.concatenate, (cells, actions, merits))
    order = np.lexsort((-merit - 0.5 * (action == inherited[cell]), cell))
    best: Array = action[order[np.flatnonzero(np.diff(cell[order], prepend=-1))]]
    return best
