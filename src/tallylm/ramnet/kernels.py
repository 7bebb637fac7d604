"""The loops under `Memory` and `RAMLayer`. Addresses and cell numbers are `[neurons, rows]`."""

import numpy as np

from tallylm.arrays import Array
from tallylm.kernels.hashing import GOLDEN, LOOK_AHEAD, finish, mix
from tallylm.kernels.jit import inlined, int64, kernel
from tallylm.kernels.memory import prefetch, read, write

_MOST = 2**32 - 1


@kernel
def gather_addresses(words: Array, wiring: Array, addresses: Array) -> None:
    """One wire at a time across all rows, which the compiler turns into vector code."""
    rows = words.shape[1]
    for neuron in range(len(wiring)):
        own = addresses[neuron]
        for row in range(rows):
            write(own, row, 0)
        for wire in wiring[neuron]:
            if wire >= 0:
                source, shift = words[wire >> 6], np.uint64(wire & 63)
                for row in range(rows):
                    bit = read(source, row) >> shift & np.uint64(1)
                    write(own, row, read(own, row) << np.uint64(1) | bit)


@inlined
def _home(slots: Array, neuron: int, address: np.uint64) -> int:
    key = finish(mix(mix(GOLDEN, np.uint64(neuron)), address))
    return int64(key >> np.uint64(30)) & (len(slots) - 1)


@inlined
def _slot_of(slots: Array, keys: Array, neuron: int, address: np.uint64) -> int:
    """A whole key is compared, since a hash of 64 address bits and a neuron could collide."""
    slot = _home(slots, neuron, address)
    while True:
        cell = int64(read(slots, slot))
        if cell == 0 or (keys[cell, 1] == address and keys[cell, 0] == np.uint64(neuron)):
            return slot
        slot = (slot + 1) & (len(slots) - 1)


@kernel
def find_cells(
    slots: Array, keys: Array, used: int, addresses: Array, create: Array, cells: Array
) -> int:
    """Cell 0 stands for all that were never written. Return how many cells are now in use."""
    rows = addresses.shape[1]
    for neuron in range(len(addresses)):
        for row in range(rows):
            prefetch(
                slots, _home(slots, neuron, addresses[neuron, min(row + LOOK_AHEAD, rows - 1)])
            )
            slot = _slot_of(slots, keys, neuron, addresses[neuron, row])
            if slots[slot] == 0 and len(create) and create[min(neuron, len(create) - 1), row] >= 0:
                keys[used, 0], keys[used, 1] = neuron, addresses[neuron, row]
                slots[slot] = used
                used += 1
            cells[neuron, row] = slots[slot]
    return used


@kernel
def index_keys(keys: Array, used: int, slots: Array) -> None:
    for cell in range(1, used):
        slots[_slot_of(slots, keys, int64(keys[cell, 0]), keys[cell, 1])] = cell


@kernel
def read_codes(contents: Array, cells: Array, codes: Array) -> None:
    for i in range(cells.size):
        cell = read(cells, i)
        write(codes, i, read(contents, cell >> 2) >> (2 * (cell & 3)) & 3)


@kernel
def write_codes(contents: Array, cells: Array, targets: Array, rule: Array) -> int:
    """`rule[code, target]` is the next code, and whether that was a conflict."""
    conflicts = 0
    for neuron in range(len(cells)):
        own = targets[min(neuron, len(targets) - 1)]
        for row in range(cells.shape[1]):
            if own[row] >= 0:
                place, shift = cells[neuron, row] >> 2, 2 * (cells[neuron, row] & 3)
                code = contents[place] >> shift & 3
                contents[place] ^= (code ^ rule[code, own[row], 0]) << shift
                conflicts += rule[code, own[row], 1]
    return conflicts


@kernel
def add_tallies(tallies: Array, cells: Array, labels: Array, amounts: Array) -> None:
    rows, width = cells.shape[1], tallies.shape[1]
    for neuron in range(len(cells)):
        own, places = labels[min(neuron, len(labels) - 1)], cells[neuron]
        for row in range(rows):
            prefetch(tallies, read(places, min(row + LOOK_AHEAD, rows - 1)) * width)
            if read(own, row) >= 0:
                place = read(places, row) * width + read(own, row)
                write(tallies, place, min(read(tallies, place) + read(amounts, row), _MOST))


@kernel
def bleached_winners(tallies: Array, cells: Array, votes: Array, winners: Array) -> None:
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
                    write(
                        votes,
                        label,
                        read(votes, label) + (read(tallies, start + label) > threshold),
                    )
            most, tied = 0, False
            for label in range(width):
                if votes[label] > most:
                    most, tied, winners[row] = votes[label], False, label
                elif votes[label] == most:
                    tied = True
            if most == 0 or not tied:
                break
            least = _MOST
            for neuron in range(len(cells)):
                for tally in tallies[cells[neuron, row]]:
                    least = min(least, int64(tally) if tally > threshold else _MOST)
            threshold = least
