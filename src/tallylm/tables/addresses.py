"""Addresses: what a table is wired to read before each token, hashed into 64 bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallylm import scratch
from tallylm.arrays import Array, frozen, offsets_of, spans
from tallylm.kernels.hashing import GOLDEN, finish, mix
from tallylm.kernels.jit import kernel
from tallylm.kernels.memory import read, write

NO_ADDRESS = np.uint64(0)  # a tap reaches back past the start of the document
_IN_CACHE = 1 << 15


class Tap(NamedTuple):
    """One wire: the value of a field `distance` tokens back, less its `dropped` lowest bits."""

    field: int
    distance: int
    dropped: int = 0


class Taps(NamedTuple):
    """The taps of several tables. Table `j` owns `wires[bounds[j]:bounds[j + 1]]`."""

    wires: Array
    bounds: Array

    @classmethod
    def of(cls, tables: Sequence[Sequence[Tap]]) -> "Taps":
        wires = np.array([tap for taps in tables for tap in taps], np.int64).reshape(-1, 3)
        return cls(frozen(wires, np.int64), frozen(offsets_of(list(map(len, tables))), np.int64))


def ngram(order: int) -> list[Tap]:
    """The last `order` values of field 0."""
    return [Tap(0, distance) for distance in range(1, order + 1)]


def token_field(tokens: Array) -> Array:
    """The fields of a text that has none but its tokens."""
    return frozen(tokens, np.int32).view(np.uint32)[None]


@kernel
def fill_addresses(
    taps: Taps, table: int, fields: Array, history: Array, start: int, addresses: Array
) -> None:
    """Write the addresses that one table reads for the tokens from `start` on.

    `fields[f, i]` is what field `f` holds once token `i` is known; `history[i]` is the number of
    tokens before `i` in its document.
    """
    count = len(addresses)
    for i in range(count):
        write(addresses, i, GOLDEN)
    reach = 0
    for wire in range(taps.bounds[table], taps.bounds[table + 1]):
        distance = taps.wires[wire, 1]
        dropped = np.uint64(taps.wires[wire, 2])
        origin = taps.wires[wire, 0] * fields.shape[1] + start - distance
        for i in range(max(0, distance - start), count):
            value = np.uint64(read(fields, origin + i)) >> dropped
            write(addresses, i, mix(read(addresses, i), value))
        reach = max(reach, distance)
    for i in range(count):
        address = finish(read(addresses, i))
        write(addresses, i, address if read(history, start + i) >= reach else NO_ADDRESS)


def addresses_of(taps: Taps, table: int, fields: Array, history: Array) -> Array:
    addresses = scratch.empty(len(history), np.uint64)
    for start, stop in spans(len(history), _IN_CACHE):
        fill_addresses(taps, table, fields, history, start, addresses[start:stop])
    return addresses
