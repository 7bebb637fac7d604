"""Counts packed for look-up, in a form that is stored and mapped as it is.

The highest bits of a key choose a bucket in a directory. The rest of it (check bits, then the
symbol) goes into an entry of a few bytes, with the running total of its row at the far end. A
row is the run of entries that share an address, in symbol order.

A *narrow* table has entries of four bytes, so that SIMD can read a whole bucket at once. Where an
address does not fit in those, look-ups ignore its last bits. They are kept after the entries, once
for each row, since a table needs more of them as text is added to it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import (
    choose,
    load_word,
    prefetch,
    read,
    write,
)
from tallylm._runtime import scratch
from tallylm.tables.counts import NO_ADDRESS, Counts, KeyShape

# The columns of `Tables.layout`.
_COLUMNS = 9
_BUCKET0, _BYTE0, BUCKET_BITS, CHECK_BITS, SYMBOL_BITS, TOTAL_BITS, ROWS, _SIZE = range(8)
SPARE_BITS = 8
MARGIN = 8  # entries are read as whole words, so each table has spare bytes at both ends
NARROW_BYTES = 4
NARROW_MARGIN = 64  # the widest SIMD vector
_STEPS_A_TURN = 4  # of a binary search; they settle all but the largest buckets
ONE = np.uint64(1)


class Tables(NamedTuple):
    """Several tables in three arrays."""

    layout: Array  # int64[tables, 9]: the columns named above
    directory: Array  # uint32[buckets]: the first entry of each bucket, table after table
    entries: Array  # uint8[bytes]

    @classmethod
    def join(cls, parts: Sequence["Tables"]) -> "Tables":
        """Put single tables side by side."""
        layout = np.concatenate([part.layout for part in parts])
        layout[:, _BUCKET0] += offsets_of([len(part.directory) for part in parts])[:-1]
        layout[:, _BYTE0] += offsets_of([len(part.entries) for part in parts])[:-1]
        return cls(
            frozen(layout, np.int64),
            frozen(scratch.concatenate((part.directory for part in parts), np.uint32), np.uint32),
            frozen(scratch.concatenate((part.entries for part in parts), np.uint8), np.uint8),
        )

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], count: int) -> "Tables":
        """Take `count` stored tables, once it is sure that no look-up can leave their arrays."""
        layout = np.zeros((count, _COLUMNS), np.int64)  # format 1 has no spare bits
        layout[:, : arrays["layout"].size // max(count, 1)] = arrays["layout"].reshape(count, -1)
        tables = cls(
            frozen(layout, np.int64),
            frozen(arrays["directory"], np.uint32).ravel(),
            frozen(arrays["entries"], np.uint8).ravel(),
        )
        for row in tables.layout.tolist():
            bucket0, byte0, bucket_bits, check_bits, symbol_bits, total_bits, rows, size, spare = (
                row
            )
            fits = min(row) >= 0 and bucket_bits + check_bits + spare + symbol_bits <= 64
            if not (fits and 0 < bucket_bits <= 32 and 0 < total_bits <= 32 and symbol_bits > 0):
                raise ValueError("a table has an impossible layout")
            buckets = tables.directory[bucket0 : bucket0 + 2**bucket_bits + 1]
            stop = byte0 + size * entry_bytes(check_bits + symbol_bits + total_bits)
            stop += rows * entry_bytes(spare)
            inside = byte0 >= MARGIN and stop + MARGIN <= len(tables.entries)
            whole = len(buckets) == 2**bucket_bits + 1 and (buckets[0], buckets[-1]) == (0, size)
            if not (inside and whole and (buckets[1:] >= buckets[:-1]).all()):
                raise ValueError("a table does not match its directory")
        return tables

    def check_symbols(self, symbols: int, address_bits: int) -> None:
        """Adding text to stored tables relies on their having the shape that a fit gives."""
        expected = KeyShape.for_symbols(symbols, address_bits)
        if any(self.shape(table) != expected for table in range(len(self.layout))):
            raise ValueError("a table does not match the vocabulary")

    @property
    def nbytes(self) -> int:
        return self.directory.nbytes + self.entries.nbytes

    def kept(self) -> "Tables":
        return Tables(self.layout, scratch.keep(self.directory), scratch.keep(self.entries))

    def describe(self) -> dict[str, int]:
        contexts, transitions = self.layout[:, ROWS : _SIZE + 1].sum(axis=0).tolist()
        return {"contexts": contexts, "transitions": transitions}

    def shape(self, table: int) -> KeyShape:
        bucket_bits, check_bits, symbol_bits = self.layout[table, BUCKET_BITS:TOTAL_BITS].tolist()
        spare_bits = int(self.layout[table, SPARE_BITS])
        return KeyShape(bucket_bits + check_bits + spare_bits, symbol_bits)

    def tallies(self, table: int, addresses: Array, symbols: Array) -> Array:
        """`[2, addresses]`: the tally of each symbol at its address, and the total there."""
        rows, spare = np.empty((2, len(addresses), 2), np.int64)
        find_rows(self, table, addresses, rows, spare)
        found = np.zeros((2, len(addresses)))
        _tally_rows(self, table, rows, frozen(symbols, np.int32), found)
        return found

    def unpack(self, table: int) -> Counts:
        counts = Counts.allocate(self.layout[table, _SIZE])
        _unpack(self, table, counts)
        return counts


def entry_bytes(bits: int) -> int:
    return (bits + 7) // 8


class Cursor(NamedTuple):
    """One table's layout, worked out for reading its entries."""

    origin: int  # the byte where the entries start
    width: int  # bytes in an entry
    key_mask: np.uint64
    symbol_bits: np.uint64
    total_shift: np.uint64


@inlined
def cursor_of(tables: Tables, table: int) -> Cursor:
    symbol_bits = read(tables.layout, _COLUMNS * table + SYMBOL_BITS)
    key_bits = read(tables.layout, _COLUMNS * table + CHECK_BITS) + symbol_bits
    total_bits = read(tables.layout, _COLUMNS * table + TOTAL_BITS)
    return Cursor(
        read(tables.layout, _COLUMNS * table + _BYTE0),
        (key_bits + total_bits + 7) >> 3,
        (ONE << np.uint64(key_bits)) - ONE,
        np.uint64(symbol_bits),
        np.uint64(64 - total_bits),
    )


@inlined
def is_narrow(tables: Tables, table: int) -> bool:
    cursor = cursor_of(tables, table)
    key_bits = read(tables.layout, _COLUMNS * table + CHECK_BITS) + int64(cursor.symbol_bits)
    end = cursor.origin + NARROW_BYTES * read(tables.layout, _COLUMNS * table + _SIZE)
    fills = key_bits + 64 - int64(cursor.total_shift) == 8 * NARROW_BYTES
    return bool(fills and end + NARROW_MARGIN <= len(tables.entries))


@inlined
def key_at(entries: Array, cursor: Cursor, entry: int) -> np.uint64:
    key: np.uint64 = load_word(entries, cursor.origin + entry * cursor.width) & cursor.key_mask
    return key


@inlined
def symbol_at(entries: Array, cursor: Cursor, entry: int) -> int:
    return int64(key_at(entries, cursor, entry) & ((ONE << cursor.symbol_bits) - ONE))


@inlined
def total_at(entries: Array, cursor: Cursor, entry: int) -> int:
    """The tallies of the entry's row, up to and including this one."""
    word = load_word(entries, cursor.origin + (entry + 1) * cursor.width - 8)
    return int64(word >> cursor.total_shift)


@inlined
def prefetch_entry(entries: Array, cursor: Cursor, entry: int) -> None:
    prefetch(entries, cursor.origin + entry * cursor.width)


@inlined
def find_buckets(tables: Tables, table: int, addresses: Array, rows: Array) -> None:
    """Write the entry range of each address's bucket to `rows[i, 0:2]`."""
    directory, bucket0 = tables.directory, tables.layout[table, _BUCKET0]
    bucket_shift = np.uint64(64 - tables.layout[table, BUCKET_BITS])
    for i in range(len(addresses)):
        prefetch(directory, bucket0 + int64(read(addresses, i) >> bucket_shift))
    for i in range(len(addresses)):
        bucket = bucket0 + int64(read(addresses, i) >> bucket_shift)
        start, stop = int64(read(directory, bucket)), int64(read(directory, bucket + 1))
        write(rows, 2 * i, start)
        write(rows, 2 * i + 1, choose(read(addresses, i) == NO_ADDRESS, start, stop))


@inlined
def check_shift_of(tables: Tables, table: int) -> np.uint64:
    """For `lowest_key`."""
    return np.uint64(64 - tables.layout[table, BUCKET_BITS] - tables.layout[table, CHECK_BITS])


@inlined
def lowest_key(cursor: Cursor, check_shift: np.uint64, address: np.uint64) -> np.uint64:
    """What the entries of an address's row hold beside their symbols."""
    return (address >> check_shift << cursor.symbol_bits) & cursor.key_mask


@kernel
def find_rows(tables: Tables, table: int, addresses: Array, rows: Array, open_rows: Array) -> None:
    """Write the entry range of each address to `rows[i, 0:2]`; it is empty for an unseen one.

    All the binary searches advance together, each fetching what its next step reads, so cache
    misses overlap. A few hundred addresses at a time is best. `open_rows` is scratch, of the
    shape of `rows`.
    """
    cursor, entries = cursor_of(tables, table), tables.entries
    check_shift = check_shift_of(tables, table)
    find_buckets(tables, table, addresses, rows)
    for i in range(2 * len(addresses)):
        prefetch_entry(entries, cursor, read(rows, i))
    searching = 0
    for i in range(len(addresses)):
        start, stop = read(rows, 2 * i), read(rows, 2 * i + 1)
        low = lowest_key(cursor, check_shift, read(addresses, i))
        ends = key_at(entries, cursor, start) ^ low
        ends |= key_at(entries, cursor, max(start, stop - 1)) ^ low
        whole = ends >> cursor.symbol_bits == 0  # a wide row mostly has its bucket to itself
        write(rows, 2 * i + 1, choose(whole, stop, start))
        write(open_rows, 2 * searching, i)
        write(open_rows, 2 * searching + 1, stop - start)
        searching += (stop > start) & ~whole
    while searching:
        count, searching = searching, 0
        for slot in range(count):
            i, size = read(open_rows, 2 * slot), read(open_rows, 2 * slot + 1)
            low = lowest_key(cursor, check_shift, read(addresses, i))
            high = low + (ONE << cursor.symbol_bits)
            first, last = read(rows, 2 * i), read(rows, 2 * i + 1)
            for _ in range(_STEPS_A_TURN):
                probe, stride = size >> 1, (size + 1) >> 1
                first = choose(key_at(entries, cursor, first + probe) < low, first + stride, first)
                last = choose(key_at(entries, cursor, last + probe) < high, last + stride, last)
                size = probe
            prefetch_entry(entries, cursor, first + (size >> 1))
            prefetch_entry(entries, cursor, last + (size >> 1))
            write(rows, 2 * i, first)
            write(rows, 2 * i + 1, last)
            write(open_rows, 2 * searching, i)
            write(open_rows, 2 * searching + 1, size)
            searching += size > 0


@kernel
def _tally_rows(tables: Tables, table: int, rows: Array, symbols: Array, found: Array) -> None:
    cursor = cursor_of(tables, table)
    for i in range(len(rows)):
        start, stop = rows[i, 0], rows[i, 1]
        entry, size = start, stop - start
        while size:
            below = symbol_at(tables.entries, cursor, entry + (size >> 1)) < symbols[i]
            entry, size = entry + below * ((size + 1) >> 1), size >> 1
        if entry < stop and symbol_at(tables.entries, cursor, entry) == symbols[i]:
            before = total_at(tables.entries, cursor, entry - 1) if entry > start else 0
            found[0, i] = total_at(tables.entries, cursor, entry) - before
        if stop > start:
            found[1, i] = total_at(tables.entries, cursor, stop - 1)


@inlined
def spares_of(tables: Tables, table: int) -> tuple[np.uint64, int, int]:
    """The number of spare bits, the byte where the first row's start, and the bytes for a row."""
    cursor, bits = cursor_of(tables, table), tables.layout[table, SPARE_BITS]
    return (
        np.uint64(bits),
        cursor.origin + tables.layout[table, _SIZE] * cursor.width,
        bits + 7 >> 3,
    )


@kernel
def _unpack(tables: Tables, table: int, counts: Counts) -> None:
    cursor, symbol_bits = cursor_of(tables, table), np.uint64(tables.layout[table, SYMBOL_BITS])
    key_bits = np.uint64(tables.layout[table, CHECK_BITS]) + symbol_bits
    spare_bits, spares, spare_bytes = spares_of(tables, table)
    bucket0, last_row = tables.layout[table, _BUCKET0], max(tables.layout[table, ROWS] - 1, 0)
    previous, before, number = ~np.uint64(0), int64(0), int64(-1)
    for bucket in range(1 << tables.layout[table, BUCKET_BITS]):
        start, stop = tables.directory[bucket0 + bucket], tables.directory[bucket0 + bucket + 1]
        for entry in range(int64(start), int64(stop)):
            key = np.uint64(bucket) << key_bits | key_at(tables.entries, cursor, entry)
            row, total = key >> symbol_bits, total_at(tables.entries, cursor, entry)
            number = min(number + (row != previous), last_row)
            spare = load_word(tables.entries, spares + max(number, 0) * spare_bytes)
            address = row << spare_bits | spare & (ONE << spare_bits) - ONE
            counts.keys[entry] = key ^ (row ^ address) << symbol_bits
            counts.tallies[entry] = total - before * (row == previous)
            previous, before = row, total
