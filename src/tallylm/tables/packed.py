"""Counts packed for look-up, in a form that is stored and mapped as it is.

The highest bits of a key choose a bucket in a directory. The rest of it (check bits, then the
symbol) goes into an entry of a few bytes, with the running total of its row at the far end. A
row is the run of entries that share an address, in symbol order.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of
from tallylm._base.errors import InputError
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import choose, load_word, prefetch, read, store_word, write
from tallylm._runtime import scratch
from tallylm.tables.counts import MAX_TALLY, NO_ADDRESS, Counts, KeyShape

# The columns of `Tables.layout`.
_BUCKET0, _BYTE0, _BUCKET_BITS, _CHECK_BITS, _SYMBOL_BITS, _TOTAL_BITS, _ROWS, _SIZE = range(8)
_MARGIN = 8  # entries are read as whole words, so each table has spare bytes at both ends
_ENTRIES_PER_BUCKET = 10  # at most, on average
_STEPS_A_TURN = 4  # of a binary search; they settle all but the largest buckets
_ONE = np.uint64(1)


class Tables(NamedTuple):
    """Several tables in three arrays."""

    layout: Array  # int64[tables, 8]: the columns named above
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
        tables = cls(
            frozen(arrays["layout"], np.int64).reshape(count, 8),
            frozen(arrays["directory"], np.uint32).ravel(),
            frozen(arrays["entries"], np.uint8).ravel(),
        )
        for row in tables.layout.tolist():
            bucket0, byte0, bucket_bits, check_bits, symbol_bits, total_bits, _, size = row
            fits = min(row) >= 0 and bucket_bits + check_bits + symbol_bits <= 64
            if not (fits and 0 < bucket_bits <= 32 and 0 < total_bits <= 32 and symbol_bits > 0):
                raise ValueError("a table has an impossible layout")
            buckets = tables.directory[bucket0 : bucket0 + 2**bucket_bits + 1]
            stop = byte0 + size * _entry_bytes(check_bits + symbol_bits + total_bits)
            inside = byte0 >= _MARGIN and stop + _MARGIN <= len(tables.entries)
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
        contexts, transitions = self.layout[:, _ROWS : _SIZE + 1].sum(axis=0).tolist()
        return {"contexts": contexts, "transitions": transitions}

    def shape(self, table: int) -> KeyShape:
        bucket_bits, check_bits, symbol_bits = self.layout[table, _BUCKET_BITS:_TOTAL_BITS].tolist()
        return KeyShape(bucket_bits + check_bits, symbol_bits)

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


def pack(counts: Counts, shape: KeyShape) -> Tables:
    """The counts as a single table."""
    rows, highest = _measure_rows(counts, np.uint64(shape.symbol_bits))
    size = len(counts.keys)
    if max(highest, size) > MAX_TALLY:
        raise InputError(f"the text is too long: a table holds up to {MAX_TALLY:,} tokens")
    total_bits = max(1, highest.bit_length())
    bucket_bits = _smallest_layout(size, shape, total_bits)
    check_bits = shape.address_bits - bucket_bits
    layout = [0, _MARGIN, bucket_bits, check_bits, shape.symbol_bits, total_bits, rows, size]
    width = _entry_bytes(check_bits + shape.symbol_bits + total_bits)
    table = Tables(
        np.array([layout], np.int64),
        scratch.zeros(2**bucket_bits + 1, np.uint32),
        scratch.zeros(size * width + 2 * _MARGIN, np.uint8),
    )
    _fill(counts, table)
    return table


def _smallest_layout(size: int, shape: KeyShape, total_bits: int) -> int:
    """The bits that choose a bucket. One more doubles the directory, but may shorten each entry."""

    def nbytes(bits: int) -> int:
        return (4 << bits) + size * _entry_bytes(sum(shape) + total_bits - bits)

    fewest = min(max(1, (size // _ENTRIES_PER_BUCKET).bit_length()), shape.address_bits)
    return min(range(fewest, min(shape.address_bits, 32) + 1), key=nbytes)


def trimmed(counts: Counts, shape: KeyShape, least: int, most: int = 0) -> Counts:
    """Drop the rows with a total under `least`, and scale down those over `most`, in place."""
    if least <= 1 and not most:
        return counts
    return counts.head(_trim_rows(counts, np.uint64(shape.symbol_bits), least, most or 2**62))


def prune_to(tables: list[Tables], size: int) -> list[int]:
    """Make single tables fit in `size` bytes, in place, by dropping their rarest addresses.

    The largest is pruned again and again. Return the least row total that each one keeps.
    """
    least = [1] * len(tables)
    while sum(table.nbytes for table in tables) > size:
        largest = max(range(len(tables)), key=lambda number: tables[number].nbytes)
        if not tables[largest].describe()["contexts"]:
            break
        least[largest] += -(-least[largest] // 2)
        tables[largest] = pruned(tables[largest], least[largest])
    return least


def pruned(table: Tables, least: int) -> Tables:
    """A single table without the rows that counted fewer than `least` tokens."""
    return (
        pack(trimmed(table.unpack(0), table.shape(0), least), table.shape(0))
        if least > 1
        else table
    )


def _entry_bytes(bits: int) -> int:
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
    symbol_bits = read(tables.layout, 8 * table + _SYMBOL_BITS)
    key_bits = read(tables.layout, 8 * table + _CHECK_BITS) + symbol_bits
    total_bits = read(tables.layout, 8 * table + _TOTAL_BITS)
    return Cursor(
        read(tables.layout, 8 * table + _BYTE0),
        (key_bits + total_bits + 7) >> 3,
        (_ONE << np.uint64(key_bits)) - _ONE,
        np.uint64(symbol_bits),
        np.uint64(64 - total_bits),
    )


@inlined
def _key_at(entries: Array, cursor: Cursor, entry: int) -> np.uint64:
    key: np.uint64 = load_word(entries, cursor.origin + entry * cursor.width) & cursor.key_mask
    return key


@inlined
def symbol_at(entries: Array, cursor: Cursor, entry: int) -> int:
    return int64(_key_at(entries, cursor, entry) & ((_ONE << cursor.symbol_bits) - _ONE))


@inlined
def total_at(entries: Array, cursor: Cursor, entry: int) -> int:
    """The tallies of the entry's row, up to and including this one."""
    word = load_word(entries, cursor.origin + (entry + 1) * cursor.width - 8)
    return int64(word >> cursor.total_shift)


@inlined
def prefetch_entry(entries: Array, cursor: Cursor, entry: int) -> None:
    prefetch(entries, cursor.origin + entry * cursor.width)


@kernel
def find_rows(tables: Tables, table: int, addresses: Array, rows: Array, open_rows: Array) -> None:
    """Write the entry range of each address to `rows[i, 0:2]`; it is empty for an unseen one.

    All the binary searches advance together, each fetching what its next step reads, so cache
    misses overlap. A few hundred addresses at a time is best. `open_rows` is scratch, of the
    shape of `rows`.
    """
    cursor = cursor_of(tables, table)
    entries, directory = tables.entries, tables.directory
    bucket0 = tables.layout[table, _BUCKET0]
    bucket_shift = np.uint64(64 - tables.layout[table, _BUCKET_BITS])
    check_shift = bucket_shift - np.uint64(tables.layout[table, _CHECK_BITS])
    for i in range(len(addresses)):
        prefetch(directory, bucket0 + int64(addresses[i] >> bucket_shift))
    for i in range(len(addresses)):
        bucket = bucket0 + int64(addresses[i] >> bucket_shift)
        start, stop = int64(read(directory, bucket)), int64(read(directory, bucket + 1))
        prefetch_entry(entries, cursor, start)
        prefetch_entry(entries, cursor, stop)
        write(rows, 2 * i, start)
        write(rows, 2 * i + 1, choose(addresses[i] == NO_ADDRESS, start, stop))
    searching = 0
    for i in range(len(addresses)):
        start, stop = read(rows, 2 * i), read(rows, 2 * i + 1)
        low = (addresses[i] >> check_shift << cursor.symbol_bits) & cursor.key_mask
        ends = _key_at(entries, cursor, start) ^ low
        ends |= _key_at(entries, cursor, max(start, stop - 1)) ^ low
        whole = ends >> cursor.symbol_bits == 0  # a wide row mostly has its bucket to itself
        write(rows, 2 * i + 1, choose(whole, stop, start))
        write(open_rows, 2 * searching, i)
        write(open_rows, 2 * searching + 1, stop - start)
        searching += (stop > start) & ~whole
    while searching:
        count, searching = searching, 0
        for slot in range(count):
            i, size = read(open_rows, 2 * slot), read(open_rows, 2 * slot + 1)
            low = (read(addresses, i) >> check_shift << cursor.symbol_bits) & cursor.key_mask
            high = low + (_ONE << cursor.symbol_bits)
            first, last = read(rows, 2 * i), read(rows, 2 * i + 1)
            for _ in range(_STEPS_A_TURN):
                probe, stride = size >> 1, (size + 1) >> 1
                first = choose(_key_at(entries, cursor, first + probe) < low, first + stride, first)
                last = choose(_key_at(entries, cursor, last + probe) < high, last + stride, last)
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


@kernel
def _measure_rows(counts: Counts, symbol_bits: np.uint64) -> tuple[int, int]:
    """The number of rows, and the highest total of one."""
    rows = total = highest = 0
    previous = ~np.uint64(0)
    for i in range(len(counts.keys)):
        row = counts.keys[i] >> symbol_bits
        rows += row != previous
        total = total * (row == previous) + int64(counts.tallies[i])
        highest = max(highest, total)
        previous = row
    return rows, highest


@kernel
def _fill(counts: Counts, table: Tables) -> None:
    cursor = cursor_of(table, 0)
    key_bits = np.uint64(table.layout[0, _CHECK_BITS]) + cursor.symbol_bits
    total_bits = table.layout[0, _TOTAL_BITS]
    total_at_bit = 8 * cursor.width - total_bits
    total = 0
    previous = ~np.uint64(0)
    for i in range(len(counts.keys)):
        key = counts.keys[i]
        total = total * (key >> cursor.symbol_bits == previous) + int64(counts.tallies[i])
        previous = key >> cursor.symbol_bits
        write(table.directory, int64(key >> key_bits) + 1, i + 1)
        # The total starts inside a byte that it may share with the key.
        start, shared = cursor.origin + i * cursor.width, total_at_bit >> 3
        key &= cursor.key_mask
        overlap = key >> np.uint64(8 * shared) if shared < 8 else np.uint64(0)
        store_word(table.entries, start, key)
        store_word(table.entries, start + shared, overlap | np.uint64(total << (total_at_bit & 7)))
    filled = 0
    for bucket in range(len(table.directory)):
        filled = max(filled, table.directory[bucket])
        table.directory[bucket] = filled


@kernel
def _unpack(tables: Tables, table: int, counts: Counts) -> None:
    cursor = cursor_of(tables, table)
    key_bits = np.uint64(tables.layout[table, _CHECK_BITS]) + cursor.symbol_bits
    bucket0 = tables.layout[table, _BUCKET0]
    previous, before = ~np.uint64(0), int64(0)
    for bucket in range(1 << tables.layout[table, _BUCKET_BITS]):
        start, stop = tables.directory[bucket0 + bucket], tables.directory[bucket0 + bucket + 1]
        for entry in range(int64(start), int64(stop)):
            key = np.uint64(bucket) << key_bits | _key_at(tables.entries, cursor, entry)
            total = total_at(tables.entries, cursor, entry)
            counts.keys[entry] = key
            counts.tallies[entry] = total - before * (key >> cursor.symbol_bits == previous)
            previous, before = key >> cursor.symbol_bits, total


@kernel
def _trim_rows(counts: Counts, symbol_bits: np.uint64, least: int, most: int) -> int:
    keys, tallies = counts
    size = row_start = total = 0
    for i in range(len(keys)):
        ends = i + 1 == len(keys) or keys[i + 1] >> symbol_bits != keys[i] >> symbol_bits
        keys[size], tallies[size] = keys[i], tallies[i]
        total += int64(tallies[size])
        size += 1
        if ends:
            if total > most:  # every symbol keeps a count of 1, and the rest is shared out
                share = max(most - (size - row_start), 1) / total
                for entry in range(row_start, size):
                    tallies[entry] = 1 + int64((tallies[entry] - 1) * share)
            size = row_start = size if total >= least else row_start
            total = 0
    return size
