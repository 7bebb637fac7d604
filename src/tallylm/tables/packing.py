"""Making `packed` tables: choosing a layout, filling it, and pruning."""

import numpy as np

from tallylm._base.errors import InputError
from tallylm._kernels.jit import int64, kernel
from tallylm._kernels.memory import keep_rolled, read, store_word, write
from tallylm._runtime import scratch
from tallylm.tables.counts import MAX_TALLY, Counts, KeyShape
from tallylm.tables.packed import (
    CHECK_BITS,
    MARGIN,
    NARROW_BYTES,
    NARROW_MARGIN,
    ONE,
    ROWS,
    SYMBOL_BITS,
    TOTAL_BITS,
    Tables,
    cursor_of,
    entry_bytes,
    spares_of,
)

_ENTRIES_PER_BUCKET, _NARROW_ENTRIES_PER_BUCKET = 10, 8  # at most, on average
_BITS_AGAINST_FALSE_MATCHES = 8  # in a narrow table, one unseen address in 2**8 finds a row


def pack(counts: Counts, shape: KeyShape, narrow: bool = False) -> Tables:
    """The counts as a single table. To make it `narrow`, where that is cheap, overwrites them."""
    rows, highest = _measure_rows(counts, np.uint64(shape.symbol_bits))
    size = len(counts.keys)
    if max(highest, size) > MAX_TALLY:
        raise InputError(f"the text is too long: a table holds up to {MAX_TALLY:,} tokens")
    total_bits = max(1, highest.bit_length())
    bucket_bits = _smallest_layout(size, shape, total_bits)
    check_bits, margin = shape.address_bits - bucket_bits, MARGIN
    if narrow and (bits := _narrow_layout(size, rows, shape, total_bits)):
        (bucket_bits, check_bits), margin = bits, NARROW_MARGIN
        total_bits = 8 * NARROW_BYTES - check_bits - shape.symbol_bits
    spare_bits = shape.address_bits - bucket_bits - check_bits
    if spare_bits:
        size, rows = _drop_collisions(counts, np.uint64(shape.symbol_bits), np.uint64(spare_bits))
    layout = [0, MARGIN, bucket_bits, check_bits, shape.symbol_bits, total_bits, rows, size]
    nbytes = size * entry_bytes(check_bits + shape.symbol_bits + total_bits)
    table = Tables(
        np.array([[*layout, spare_bits]], np.int64),
        scratch.zeros(2**bucket_bits + 1, np.uint32),
        scratch.zeros(MARGIN + nbytes + rows * entry_bytes(spare_bits) + margin, np.uint8),
    )
    _fill(counts.head(size), table)
    return table


def _narrow_layout(
    size: int, rows: int, shape: KeyShape, total_bits: int
) -> tuple[int, int] | None:
    """The bucket bits and check bits, unless the directory would be too large."""
    check_bits = 8 * NARROW_BYTES - shape.symbol_bits - total_bits
    bucket_bits = max(
        (size // _NARROW_ENTRIES_PER_BUCKET | 1).bit_length(),
        rows.bit_length() + _BITS_AGAINST_FALSE_MATCHES - check_bits,
    )
    check_bits = min(check_bits, shape.address_bits - bucket_bits)
    return (bucket_bits, check_bits) if check_bits > 0 and 1 << bucket_bits <= size + 1024 else None


def _smallest_layout(size: int, shape: KeyShape, total_bits: int) -> int:
    """The bits that choose a bucket. One more doubles the directory, but may shorten each entry."""

    def nbytes(bits: int) -> int:
        return (4 << bits) + size * entry_bytes(sum(shape) + total_bits - bits)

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
    if least <= 1:
        return table
    shape, narrow = table.shape(0), table.layout[0, CHECK_BITS:ROWS].sum() == 8 * NARROW_BYTES
    return pack(trimmed(table.unpack(0), shape, least), shape, narrow)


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
def _drop_collisions(
    counts: Counts, symbol_bits: np.uint64, spare_bits: np.uint64
) -> tuple[int, int]:
    """Of the rows that differ only in their spare bits, keep the heaviest.

    Return the number of entries and of rows that are left.
    """
    keys, tallies = counts
    size = rows = start = kept_start = kept_total = 0
    while start < len(keys):
        row, stop, total = keys[start] >> symbol_bits, start, 0
        while stop < len(keys) and read(keys, stop) >> symbol_bits == row:
            total += int64(read(tallies, stop))
            stop += 1
        collides = size > 0 and (keys[kept_start] >> symbol_bits ^ row) >> spare_bits == 0
        if not collides or total > kept_total:
            size = kept_start = kept_start if collides else size
            kept_total, rows = total, rows + (not collides)
            for entry in range(start, stop):
                keep_rolled()
                keys[size], tallies[size] = read(keys, entry), read(tallies, entry)
                size += 1
        start = stop
    return size, rows


@kernel
def _fill(counts: Counts, table: Tables) -> None:
    cursor, symbol_bits = cursor_of(table, 0), np.uint64(table.layout[0, SYMBOL_BITS])
    key_bits = np.uint64(table.layout[0, CHECK_BITS]) + symbol_bits
    spare_bits, spare_at, spare_bytes = spares_of(table, 0)
    total_at_bit = 8 * cursor.width - table.layout[0, TOTAL_BITS]
    total, previous = 0, ~np.uint64(0)
    for i in range(len(counts.keys)):
        row = read(counts.keys, i) >> symbol_bits
        key = read(counts.keys, i) ^ (row ^ row >> spare_bits) << symbol_bits
        total = total * (row == previous) + int64(read(counts.tallies, i))
        previous = row
        write(table.directory, int64(key >> key_bits) + 1, i + 1)
        # The total starts inside a byte that it may share with the key.
        start, shared = cursor.origin + i * cursor.width, total_at_bit >> 3
        key &= cursor.key_mask
        overlap = key >> np.uint64(8 * shared) if shared < 8 else np.uint64(0)
        store_word(table.entries, start, key)
        store_word(table.entries, start + shared, overlap | np.uint64(total << (total_at_bit & 7)))
    spare_at, previous = spare_at - spare_bytes, ~np.uint64(0)
    for i in range(len(counts.keys) if spare_bits else 0):
        row = read(counts.keys, i) >> symbol_bits
        spare_at += spare_bytes * (row != previous)
        store_word(table.entries, spare_at, row & (ONE << spare_bits) - ONE)
        previous = row
    filled = 0
    for bucket in range(len(table.directory)):
        filled = max(filled, table.directory[bucket])
        table.directory[bucket] = filled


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
