"""Training and reading whole populations of counting neurons, without storing their tables.

Only the cells that the held-out rows address can matter, so only those are counted.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tallylm.arrays import Array
from tallylm.kernels.hashing import GOLDEN
from tallylm.kernels.jit import inlined, int64, kernel, subroutine
from tallylm.kernels.memory import keep_rolled, read, write
from tallylm.parallel import map_shards
from tallylm.ramnet.layers import NO_WIRE, padded_wiring
from tallylm.search.genomes import Neuron

MAX_HELD_OUT = 60_000
_INDEX_BITS = 20
_BLOCK = 2048
_UNUSED = 8  # cells that take turns with the rows that no held-out row shares an address with


class Rows(NamedTuple):
    """A problem's data."""

    written: Array  # [rows, inputs] bits
    targets: Array  # [tasks, rows]: the labels that a neuron may be asked to learn
    held_out: Array  # [rows, inputs] bits
    labels: int
    responses: Array  # what a cell says for a label, by its tally; the last stands for more


class Tallier(Protocol):
    def sums(self, jobs: Sequence[tuple[int, Sequence[Neuron]]]) -> list[Array]:
        """For each task and some neurons, their summed `[held-out rows, labels]` responses."""


class _Scratch(NamedTuple):
    octets: Array  # three bytes of a block's addresses
    words: Array  # the same bytes, eight rows to a word
    addresses: Array
    directory: Array  # the cell of each address, or of its hash
    keys: Array  # the address of each cell
    homes: Array  # and its place in the directory
    cells: Array  # of the held-out rows
    tallies: Array


class CompiledTallier:
    def __init__(self, rows: Rows) -> None:
        self._rows, self._local = rows, threading.local()
        self._targets = np.ascontiguousarray(rows.targets, np.int32)
        self._planes = _planes(rows.written), _planes(rows.held_out)

    def sums(self, jobs: Sequence[tuple[int, Sequence[Neuron]]]) -> list[Array]:
        return list(map_shards(self._sum, jobs))

    def _sum(self, job: tuple[int, Sequence[Neuron]]) -> Array:
        rows, (task, neurons) = self._rows, job
        total = np.zeros((len(rows.held_out), rows.labels), np.int32)
        if not hasattr(self._local, "scratch"):
            octets, cells = np.zeros(3 * _BLOCK, np.uint8), _UNUSED + len(total)
            self._local.scratch = _Scratch(
                octets,
                octets.view(np.uint64),
                np.zeros(_BLOCK, np.uint64),
                np.zeros(1 << _INDEX_BITS, np.uint16),
                np.zeros(cells, np.uint64),
                np.zeros(cells, np.int64),
                np.zeros(cells, np.int64),
                np.zeros((cells, rows.labels), np.uint32),
            )
        if neurons:
            wiring, targets = padded_wiring(neurons), self._targets[task]
            _add_neurons(*self._planes, wiring, targets, rows.responses, self._local.scratch, total)
        return total


def _planes(bits: Array) -> Array:
    """A byte for each input and row, and a last input of zeros for `NO_WIRE`."""
    planes = np.zeros((bits.shape[1] + 1, -(-len(bits) // _BLOCK) * _BLOCK), np.uint8)
    planes[:-1, : len(bits)] = bits.T
    return planes.view(np.uint64)


@subroutine
def _address_block(planes: Array, wires: Array, width: int, start: int, scratch: _Scratch) -> None:
    """Eight wires fill a byte, so one shift of a word serves eight rows."""
    words, octets, addresses = scratch.words, scratch.octets, scratch.addresses
    for first in range(0, max(width, 1), 24):
        for byte in range(3):
            own = words[byte * _BLOCK // 8 :]
            for i in range(_BLOCK // 8):
                write(own, i, 0)
            for wire in range(first + 8 * byte, min(first + 8 * byte + 8, width)):
                plane = planes[wires[wire]][start >> 3 :]
                for i in range(_BLOCK // 8):
                    write(own, i, read(own, i) << np.uint64(1) | read(plane, i))
        shift, kept = np.uint64(first), ~np.uint64(0) if first else np.uint64(0)
        for i in range(_BLOCK):
            three = (
                read(octets, i) | read(octets, _BLOCK + i) << 8 | read(octets, 2 * _BLOCK + i) << 16
            )
            write(addresses, i, read(addresses, i) & kept | np.uint64(three) << shift)


@inlined
def _home(scratch: _Scratch, address: np.uint64, width: int) -> int:
    if width <= _INDEX_BITS:
        return int64(address)
    home = int64((address ^ address >> np.uint64(32)) * GOLDEN >> np.uint64(64 - _INDEX_BITS))
    while (
        read(scratch.directory, home)
        and read(scratch.keys, read(scratch.directory, home)) != address
    ):
        home = (home + 1) & ((1 << _INDEX_BITS) - 1)
    return home


@kernel
def _add_neurons(
    written: Array,
    held_out: Array,
    wiring: Array,
    targets: Array,
    responses: Array,
    scratch: _Scratch,
    total: Array,
) -> None:
    index, tallies, addresses = scratch.directory, scratch.tallies, scratch.addresses
    rows, labels = total.shape
    for wires in wiring:
        width, used = int64(0), _UNUSED
        while width < len(wires) and wires[width] != NO_WIRE:
            width += 1
        for start in range(0, rows, _BLOCK):
            _address_block(held_out, wires, width, start, scratch)
            for i in range(min(_BLOCK, rows - start)):
                home = _home(scratch, read(addresses, i), width)
                cell = int64(read(index, home))
                write(scratch.keys, used, read(addresses, i))
                write(scratch.homes, used, home)
                fresh = cell == 0
                cell += fresh * used
                used += fresh
                write(index, home, cell)
                write(scratch.cells, start + i, cell)
        for start in range(0, len(targets), _BLOCK):
            _address_block(written, wires, width, start, scratch)
            count = min(_BLOCK, len(targets) - start)
            for i in range(count):  # apart from the counting, so that the cache misses overlap
                write(addresses, i, read(index, _home(scratch, read(addresses, i), width)))
            for i in range(count):
                cell = int64(read(addresses, i))
                place = max(cell, i & (_UNUSED - 1)) * labels + read(targets, start + i)
                write(tallies, place, read(tallies, place) + 1)
        for row in range(rows):
            at = read(scratch.cells, row) * labels
            for label in range(labels):
                keep_rolled()
                response = read(
                    responses, min(int64(read(tallies, at + label)), len(responses) - 1)
                )
                write(total, row * labels + label, read(total, row * labels + label) + response)
        for cell in range(_UNUSED, used):
            write(index, read(scratch.homes, cell), 0)
        for i in range(used * labels):
            write(tallies, i, 0)
