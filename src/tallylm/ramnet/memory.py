"""The cells of some neurons, by address, and the kernels that read and write them.

A dense memory has a cell for every address. A sparse one keeps only those that were written, with
a hash index. Ternary and four-level cells are two-bit codes, four to a byte. Counting cells hold a
uint32 for each label; unlike the sorted tables of `tallylm.tables`, they change in place.
"""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from tallylm._base.arrays import Array, offsets_of
from tallylm._base.errors import require
from tallylm._kernels.hashing import GOLDEN, LOOK_AHEAD, finish, mix, slots_for
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import prefetch, read, write
from tallylm.ramnet.parts import Part

_MAX_TALLY = 2**32 - 1

Cells = Literal["ternary", "four-level", "counting"]
Backend = Literal["auto", "dense", "sparse"]

EMPTY, FALSE, TRUE = range(3)
LEVEL_OF_CODE = np.array([1, 0, 2, 3], np.uint8)  # so that a code of 0 is the first level, 1
# By code and target: the next code, and whether the cell disagreed.
_FILL = np.array([[[1, 0], [2, 0]], [[1, 0], [1, 1]], [[2, 1], [2, 0]], [[3, 0], [3, 0]]])
_OVERWRITE = np.array([[[1, 0], [2, 0]], [[1, 0], [2, 1]], [[1, 1], [2, 0]], [[3, 0], [3, 0]]])
_NUDGE = np.array([[[1, 0], [2, 0]], [[1, 0], [0, 1]], [[0, 1], [3, 0]], [[2, 1], [3, 0]]])
_AUTO_DENSE_BYTES = 1 << 23  # past this, touching fresh pages costs more than hashing
_MOST_DENSE_BYTES = 1 << 32
_LOOK_ONLY = np.zeros((0, 0), np.int64)


class Memory(Part):
    """Addresses, targets and results are `[neurons, rows]`. A target of -1 writes nothing."""

    _used: int  # sparse cells
    _masks: Array  # of each dense neuron's addresses
    _starts: Array

    def __init__(
        self, widths: Sequence[int], cells: Cells, labels: int = 2, backend: Backend = "auto"
    ) -> None:
        require(cells in get_args(Cells), f"cells are {', '.join(get_args(Cells))}")
        require(backend in get_args(Backend), f"the back end is {', '.join(get_args(Backend))}")
        sized = len(widths) and 0 <= min(widths) <= max(widths) <= 64
        require(sized, "a neuron reads 0 to 64 bits")
        counting = cells == "counting"
        require(labels >= 1 if counting else labels == 2, "only counting cells have labels")
        self.widths, self.cells, self.labels = list(map(int, widths)), cells, labels
        size = sum(1 << width for width in self.widths) * (4 * labels if counting else 0.25)
        self.dense = size <= _AUTO_DENSE_BYTES if backend == "auto" else backend == "dense"
        require(not self.dense or size <= _MOST_DENSE_BYTES, "that is over 4 GB dense; use sparse")
        self.erase()

    def erase(self) -> None:
        self.conflicts = 0
        self.keys = np.zeros((1, 2), np.uint64)  # the neuron and address of each sparse cell
        self.contents = self._blank(sum(1 << w for w in self.widths) if self.dense else 1)
        self._restored()

    def codes(self, addresses: Array) -> Array:
        cells, codes = self._find(addresses), np.empty(addresses.shape, np.uint8)
        _read_codes(self.contents, cells, codes)
        return codes

    def tallies(self, addresses: Array) -> Array:
        return self.contents[self._find(addresses)]

    def winners(self, addresses: Array) -> Array:
        winners, votes = np.empty(addresses.shape[1], np.int64), np.zeros(self.labels, np.int32)
        _bleached_winners(self.contents, self._find(addresses), votes, winners)
        return winners

    def write(
        self,
        addresses: Array,
        targets: Array,
        overwrite: bool = False,
        amounts: Array | None = None,
    ) -> int:
        """One row of `targets` serves every neuron. Return how many cells disagreed."""
        self.check_targets(targets)
        targets = np.ascontiguousarray(targets, np.int64)
        cells = self._find(addresses, targets)
        if self.cells == "counting":
            each = np.broadcast_to(1 if amounts is None else amounts, cells.shape[1])
            each = each.astype(np.int64)
            require(each.min(initial=0) >= 0, "an amount is 0 or more")
            _add_tallies(self.contents, cells, targets, each)
            return 0
        rule = _NUDGE if self.cells == "four-level" else _OVERWRITE if overwrite else _FILL
        conflicts = _write_codes(self.contents, cells, targets, rule)
        self.conflicts += conflicts
        return conflicts

    def check_targets(self, targets: Array) -> None:
        valid = not targets.size or (
            targets.dtype.kind in "iub"
            and -1 <= int(targets.min()) <= int(targets.max()) < self.labels
        )
        require(valid, f"a target is a whole number from 0 to {self.labels - 1}, or -1 for none")

    def _find(self, addresses: Array, create: Array = _LOOK_ONLY) -> Array:
        addresses = np.ascontiguousarray(addresses, np.uint64)
        if self.dense:  # the mask keeps any address inside its neuron
            cells: Array = addresses.view(np.int64) & self._masks
            cells += self._starts
            return cells
        cells = np.empty(addresses.shape, np.int64)
        if len(create) and self._used + addresses.size > len(self.keys):
            self._grow(2 * self._used + addresses.size)
        self._used = _find_cells(self._slots, self.keys, self._used, addresses, create, cells)
        return cells

    def _blank(self, count: int) -> Array:
        if self.cells == "counting":
            return np.zeros((count, self.labels), np.uint32)
        return np.zeros(-(-count // 4), np.uint8)

    def _grow(self, capacity: int) -> None:
        require(capacity < 2**32, "a sparse memory holds at most 2 billion cells")
        keys, contents = np.zeros((capacity, 2), np.uint64), self._blank(capacity)
        keys[: len(self.keys)], contents[: len(self.contents)] = self.keys, self.contents
        self.keys, self.contents = keys, contents
        self._index()

    def _index(self) -> None:
        self._slots = np.zeros(slots_for(len(self.keys)) // 2, np.uint32)
        _index_keys(self.keys, self._used, self._slots)

    def _state(self) -> dict[str, object]:
        if self.dense:
            return super()._state()
        contents = self.contents[: len(self._blank(self._used))]
        return super()._state() | {"keys": self.keys[: self._used], "contents": contents}

    def _restored(self) -> None:
        sizes = [1 << width for width in self.widths]
        self._used = len(self.keys)
        self.keys = self.keys.astype(np.uint64).reshape(self._used, 2)
        blank = self._blank(sum(sizes) if self.dense else max(1, self._used))
        if (self.contents.shape, self.contents.dtype) != (blank.shape, blank.dtype):
            raise ValueError("the cells do not match the neurons")
        if self.dense:
            self._masks, self._starts = np.array(sizes)[:, None] - 1, offsets_of(sizes)[:-1, None]
        else:
            self._index()


@kernel
def gather_addresses(words: Array, wiring: Array, addresses: Array) -> None:
    """Fill `addresses[neurons, rows]` from the bits that `layers.packed` put in `words`.

    It takes one wire at a time across all rows, which the compiler turns into vector code.
    """
    rows = words.shape[1]
    for neuron in range(len(wiring)):
        found = addresses[neuron]
        for row in range(rows):
            write(found, row, 0)
        for wire in wiring[neuron]:
            if wire >= 0:
                source, shift = words[wire >> 6], np.uint64(wire & 63)
                for row in range(rows):
                    bit = read(source, row) >> shift & np.uint64(1)
                    write(found, row, read(found, row) << np.uint64(1) | bit)


@inlined
def _home(slots: Array, neuron: int, address: np.uint64) -> int:
    key = finish(mix(mix(GOLDEN, np.uint64(neuron)), address))
    return int64(key >> np.uint64(30)) & (len(slots) - 1)


@inlined
def _slot_of(slots: Array, keys: Array, neuron: int, address: np.uint64) -> int:
    """Unlike `hashing`'s map, this compares whole keys: a neuron and an address pass 64 bits."""
    slot = _home(slots, neuron, address)
    while True:
        cell = int64(read(slots, slot))
        if cell == 0 or (keys[cell, 1] == address and keys[cell, 0] == np.uint64(neuron)):
            return slot
        slot = (slot + 1) & (len(slots) - 1)


@kernel
def _find_cells(
    slots: Array, keys: Array, used: int, addresses: Array, create: Array, cells: Array
) -> int:
    """Cell 0 stands for all that were never written. Return how many cells are now in use."""
    rows = addresses.shape[1]
    for neuron in range(len(addresses)):
        for row in range(rows):
            ahead = addresses[neuron, min(row + LOOK_AHEAD, rows - 1)]
            prefetch(slots, _home(slots, neuron, ahead))
            slot = _slot_of(slots, keys, neuron, addresses[neuron, row])
            if slots[slot] == 0 and len(create) and create[min(neuron, len(create) - 1), row] >= 0:
                keys[used, 0], keys[used, 1] = neuron, addresses[neuron, row]
                slots[slot] = used
                used += 1
            cells[neuron, row] = slots[slot]
    return used


@kernel
def _index_keys(keys: Array, used: int, slots: Array) -> None:
    for cell in range(1, used):
        slots[_slot_of(slots, keys, int64(keys[cell, 0]), keys[cell, 1])] = cell


@kernel
def _read_codes(contents: Array, cells: Array, codes: Array) -> None:
    for i in range(cells.size):
        cell = read(cells, i)
        write(codes, i, read(contents, cell >> 2) >> (2 * (cell & 3)) & 3)


@kernel
def _write_codes(contents: Array, cells: Array, targets: Array, rule: Array) -> int:
    """`rule[code, target]` is the next code, and whether that was a conflict."""
    conflicts = 0
    for neuron in range(len(cells)):
        wanted = targets[min(neuron, len(targets) - 1)]
        for row in range(cells.shape[1]):
            if wanted[row] >= 0:
                position, shift = cells[neuron, row] >> 2, 2 * (cells[neuron, row] & 3)
                code = contents[position] >> shift & 3
                contents[position] ^= (code ^ rule[code, wanted[row], 0]) << shift
                conflicts += rule[code, wanted[row], 1]
    return conflicts


@kernel
def _add_tallies(tallies: Array, cells: Array, labels: Array, amounts: Array) -> None:
    rows, width = cells.shape[1], tallies.shape[1]
    for neuron in range(len(cells)):
        wanted, positions = labels[min(neuron, len(labels) - 1)], cells[neuron]
        for row in range(rows):
            prefetch(tallies, read(positions, min(row + LOOK_AHEAD, rows - 1)) * width)
            if read(wanted, row) >= 0:
                position = read(positions, row) * width + read(wanted, row)
                write(
                    tallies, position, min(read(tallies, position) + read(amounts, row), _MAX_TALLY)
                )


@kernel
def _bleached_winners(tallies: Array, cells: Array, votes: Array, winners: Array) -> None:
    """Each neuron votes for the labels whose tallies pass a threshold, raised until one leads.

    The winner is -1 if no neuron has seen its address, and the first label if a tie never breaks.
    """
    rows, width = cells.shape[1], tallies.shape[1]
    for row in range(rows):
        threshold, winners[row] = 0, -1
        while True:
            for label in range(width):
                write(votes, label, 0)
            for neuron in range(len(cells)):
                prefetch(tallies, cells[neuron, min(row + 2, rows - 1)] * width)
                start = cells[neuron, row] * width
                for label in range(width):
                    passes = read(tallies, start + label) > threshold
                    write(votes, label, read(votes, label) + passes)
            most, tied = 0, False
            for label in range(width):
                if votes[label] > most:
                    most, tied, winners[row] = votes[label], False, label
                elif votes[label] == most:
                    tied = True
            if most == 0 or not tied:
                break
            least = _MAX_TALLY
            for neuron in range(len(cells)):
                for tally in tallies[cells[neuron, row]]:
                    least = min(least, int64(tally) if tally > threshold else _MAX_TALLY)
            threshold = least
