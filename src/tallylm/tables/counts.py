"""Addressing, counting and merging.

A table's taps say what it reads before each token, and their values hash into a 64-bit address.
An address and the symbol that follows it make a key. Each shard of text becomes sorted `Counts`
of keys, and any number of those merge into one.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of, spans
from tallylm._base.errors import InputError
from tallylm._kernels.hashing import GOLDEN, finish, mix
from tallylm._kernels.jit import int64, kernel
from tallylm._kernels.memory import read, write
from tallylm._runtime import budget, scratch
from tallylm._runtime.parallel import thread_bytes

NO_ADDRESS = np.uint64(0)  # a tap reaches back past the start of the document
_IN_CACHE = 1 << 15  # addresses made at once

SHARD_TOKENS = 1 << 22
MAX_TALLY = 2**32 - 1


class Tap(NamedTuple):
    """One wire: the value of a field `distance` tokens back, less its `dropped` lowest bits."""

    field: int
    distance: int
    dropped: int = 0


class Taps(NamedTuple):
    """The taps of several tables. Table `j` owns `wires[bounds[j]:bounds[j + 1]]`."""

    wires: Array  # int64[taps, 3]: a `Tap` in each row
    bounds: Array  # int64[tables + 1]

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
    """The address that one table reads before each token."""
    addresses = scratch.empty(len(history), np.uint64)
    for start, stop in spans(len(history), _IN_CACHE):
        fill_addresses(taps, table, fields, history, start, addresses[start:stop])
    return addresses


class KeyShape(NamedTuple):
    """A key is the highest `address_bits` of an address, then a symbol."""

    address_bits: int
    symbol_bits: int

    @classmethod
    def for_symbols(cls, symbols: int, address_bits: int = 64) -> "KeyShape":
        symbol_bits = max(1, (symbols - 1).bit_length())
        return cls(min(address_bits, 64 - symbol_bits), symbol_bits)


class Counts(NamedTuple):
    """Distinct keys in rising order, and how often each was seen."""

    keys: Array  # uint64[n]
    tallies: Array  # uint32[n]

    @classmethod
    def allocate(cls, size: int) -> "Counts":
        return cls(scratch.empty(size, np.uint64), scratch.empty(size, np.uint32))

    def head(self, size: int) -> "Counts":
        return Counts(self.keys[:size], self.tallies[:size])


def shard_spans(size: int) -> list[tuple[int, int]]:
    """Pieces that one thread can count at once."""
    return list(spans(size, min(SHARD_TOKENS, thread_bytes() // 64)))


def count_keys(keys: Array) -> Counts:
    """Tally the keys. The array is overwritten."""
    keys.sort()
    counts = Counts(keys, np.empty(len(keys), np.uint32))
    return counts.head(_collapse_runs(keys, counts.tallies))


def count_successors(addresses: Array, positions: Array, symbols: Array, shape: KeyShape) -> Counts:
    """Count each of `symbols` as a successor of the address at its position."""
    keys = np.empty(len(positions), np.uint64)
    size = _make_keys(addresses, positions, symbols, shape.address_bits, shape.symbol_bits, keys)
    return count_keys(keys[:size])


def merge(parts: Iterable[Counts]) -> Counts:
    """The sum of the parts. Similar sizes merge first, so few are held at a time."""
    stack: list[Counts] = []
    for part in parts:
        while stack and len(stack[-1].keys) < 1.5 * len(part.keys):
            part = _add(stack.pop(), part)
        stack.append(part)
    total = stack.pop() if stack else Counts.allocate(0)
    while stack:
        total = _add(stack.pop(), total)
    return total


def leave_out(total: Counts, part: Counts, shape: KeyShape) -> Counts:
    """What the rest of the text counted at the addresses that `part` holds."""
    rest = Counts.allocate(len(total.keys))
    size = _subtract(total, part, np.uint64(shape.symbol_bits), rest)
    return rest.head(size)


def types_within(total: Counts, part: Counts, variant_bits: int) -> Counts:
    """Drop the lowest bits of `part`'s keys, and count the variants of each that only it has."""
    types = Counts.allocate(len(part.keys))
    return types.head(_count_types(total, part, np.uint64(variant_bits), types))


def rekeyed(counts: Counts, old: KeyShape, new: KeyShape, symbols: Array | None = None) -> Counts:
    """The counts in a shape with no more address bits, their symbols mapped in rising order."""
    keys, tallies = counts
    parts = (Counts(keys[a:b], tallies[a:b]) for a, b in shard_spans(len(keys)))
    return merge(_rekeyed(part, old, new, symbols) for part in parts)


def _rekeyed(counts: Counts, old: KeyShape, new: KeyShape, symbols: Array | None) -> Counts:
    successors = counts.keys & np.uint64((1 << old.symbol_bits) - 1)
    if symbols is not None:
        successors = symbols.take(successors.view(np.int64), mode="clip").astype(np.uint64)
    rows = counts.keys >> np.uint64(old.symbol_bits + old.address_bits - new.address_bits)
    keys = rows << np.uint64(new.symbol_bits) | successors
    if (keys[1:] > keys[:-1]).all():
        return Counts(keys, counts.tallies)
    distinct, ranks = np.unique(keys, return_inverse=True)  # shorter addresses made two rows one
    return Counts(distinct, np.bincount(ranks, counts.tallies).astype(np.uint32))


def _add(left: Counts, right: Counts) -> Counts:
    total = Counts.allocate(len(left.keys) + len(right.keys))
    budget.relieve()
    size = _merge_pair(left, right, total)
    if size < 0:
        raise InputError(f"the text is too long: a table counts up to {MAX_TALLY:,} of one thing")
    return total.head(size)


@kernel
def _make_keys(
    addresses: Array,
    positions: Array,
    symbols: Array,
    address_bits: int,
    symbol_bits: int,
    keys: Array,
) -> int:
    size = 0
    for i in range(len(positions)):
        address = read(addresses, positions[i])
        row = address >> np.uint64(64 - address_bits)
        write(keys, size, (row << np.uint64(symbol_bits)) | np.uint64(symbols[i]))
        size += address != NO_ADDRESS
    return size


@kernel
def _collapse_runs(keys: Array, tallies: Array) -> int:
    if len(keys) == 0:
        return 0
    last, run, previous = 0, 0, keys[0]
    for i in range(len(keys)):
        key = keys[i]
        last += key != previous
        run = run * (key == previous) + 1
        write(keys, last, key)
        write(tallies, last, run)
        previous = key
    return last + 1


@kernel
def _merge_pair(left: Counts, right: Counts, total: Counts) -> int:
    """Return the size of the sum, or -1 if a tally overflows."""
    i = j = size = highest = 0
    while i < len(left.keys) and j < len(right.keys):
        a, b = read(left.keys, i), read(right.keys, j)
        from_left, from_right = int64(a <= b), int64(b <= a)
        tally = from_left * read(left.tallies, i) + from_right * read(right.tallies, j)
        write(total.keys, size, min(a, b))
        write(total.tallies, size, tally)
        highest = max(highest, tally)
        i += from_left
        j += from_right
        size += 1
    rest, start = (left, i) if i < len(left.keys) else (right, j)
    for k in range(start, len(rest.keys)):
        write(total.keys, size, read(rest.keys, k))
        write(total.tallies, size, read(rest.tallies, k))
        size += 1
    return size if highest <= MAX_TALLY else -1


@kernel
def _count_types(total: Counts, part: Counts, variant_bits: np.uint64, types: Counts) -> int:
    i = j = size = run = 0
    previous = ~np.uint64(0)
    while j < len(part.keys):
        key = read(part.keys, j)
        while read(total.keys, i) < key:
            i += 1
        run *= key >> variant_bits == previous
        run += read(total.tallies, i) == read(part.tallies, j)
        size += key >> variant_bits != previous
        previous = key >> variant_bits
        write(types.keys, size - 1, previous)
        write(types.tallies, size - 1, run)
        i, j = i + 1, j + 1
    return size


@kernel
def _subtract(total: Counts, part: Counts, symbol_bits: np.uint64, rest: Counts) -> int:
    i = j = size = 0
    while j < len(part.keys):
        row = read(part.keys, j) >> symbol_bits
        while read(total.keys, i) >> symbol_bits < row:
            i += 1
        while i < len(total.keys) and read(total.keys, i) >> symbol_bits == row:
            key = read(total.keys, i)
            tally = int64(read(total.tallies, i))
            if j < len(part.keys) and read(part.keys, j) == key:
                tally -= read(part.tallies, j)
                j += 1
            write(rest.keys, size, key)
            write(rest.tallies, size, tally)
            size += tally > 0
            i += 1
    return size
