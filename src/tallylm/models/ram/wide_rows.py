"""Tallying the rows that are too wide to scan."""

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64, subroutine
from tallylm._kernels.memory import choose, keep_rolled, read, write
from tallylm.models.ram.bench import (
    HIGH,
    LOW,
    MIDDLE,
    NO_COLUMN,
    NODE,
    PARENT,
    QUERIES,
    SPREAD_ROWS,
    Bench,
    row_of,
)
from tallylm.models.ram.gate import COLUMNS, STRIDE, Gate, tally_rows
from tallylm.tables.packed import Tables, cursor_of, prefetch_entry, symbol_at, total_at


@inlined
def read_wide_rows(
    tables: Tables, gate: Gate, bench: Bench, lookup: int, first: int, last: int
) -> None:
    """With few leaves, the same few wide rows recur. So each is spread out over all leaves once."""
    below, bounds, size = bench.below, bench.bounds, bench.below.shape[1]
    for wide in range(bench.wide[0]):
        table = read(bench.wide, wide + 1)
        start, stop = row_of(bench, table, lookup)
        key = start * len(bench.addresses) + table
        slot = key % SPREAD_ROWS
        if read(bench.spread, slot) != key:
            write(bench.spread, slot, key)
            _spread_row(tables, table, start, stop, below[slot])
        rows, at = tally_rows(gate, table), slot * size
        for column in range(first, last):
            keep_rolled()
            middle = read(below, at + int64(read(bounds, STRIDE + column)))
            left = middle - read(below, at + int64(read(bounds, column)))
            right = read(below, at + int64(read(bounds, 2 * STRIDE + column))) - middle
            _add_wide(
                bench.tile, rows, column, left >> 16, right >> 16, left & 0xFFFF, right & 0xFFFF
            )


@subroutine
def _spread_row(tables: Tables, table: int, start: int, stop: int, below: Array) -> None:
    cursor, so_far = cursor_of(tables, table), int64(0)
    for leaf in range(len(below)):
        write(below, leaf, 0)
    for entry in range(start, stop):
        above = min(symbol_at(tables.entries, cursor, entry) + 1, len(below) - 1)
        write(below, above, total_at(tables.entries, cursor, entry) << 16 | entry + 1 - start)
    for leaf in range(len(below)):
        so_far = max(so_far, read(below, leaf))
        write(below, leaf, so_far)


@inlined
def _add_wide(tile: Array, rows: tuple[int, int, int, int], column: int, *tallies: int) -> None:
    """A learning table may have tallied some of the first kind already."""
    write(tile, rows[0] + column, read(tile, rows[0] + column) + np.float32(tallies[0]))
    write(tile, rows[1] + column, read(tile, rows[1] + column) + np.float32(tallies[1]))
    write(tile, rows[2] + column, tallies[2])
    write(tile, rows[3] + column, tallies[3])


@inlined
def _list_queries(bench: Bench, first: int, last: int) -> int:
    """List the distinct bounds of the columns, and point each column at its three."""
    columns, bounds, queries = bench.columns, bench.bounds, bench.queries
    size = 2  # the first two stand for a row's ends
    for column in range(first, last):
        parent = read(columns, PARENT * COLUMNS + column)
        low, high = 0, 1
        if parent != NO_COLUMN:
            side = (LOW + int(read(bounds, column) != read(bounds, parent))) * COLUMNS + parent
            low, high = read(columns, side), read(columns, side + COLUMNS)
        elif read(columns, NODE * COLUMNS + column) != 0:
            low, high = size, size + 1
            write(queries, low, read(bounds, column))
            write(queries, high, read(bounds, 2 * STRIDE + column))
            size += 2
        write(queries, size, read(bounds, STRIDE + column))
        write(columns, LOW * COLUMNS + column, low)
        write(columns, MIDDLE * COLUMNS + column, size)
        write(columns, HIGH * COLUMNS + column, high)
        size += 1
    return size


@inlined
def search_wide_rows(
    tables: Tables, gate: Gate, bench: Bench, lookup: int, first: int, last: int
) -> None:
    """Tally wide rows from their running totals.

    Every bound is sought in every row, a step at a time. That is more steps than narrowing the
    range along a path, but no cache miss waits for another.
    """
    entries, columns, found = tables.entries, bench.columns, bench.found
    queries = _list_queries(bench, first, last)
    widest = 0
    for wide in range(bench.wide[0]):
        start, stop = row_of(bench, read(bench.wide, wide + 1), lookup)
        for query in range(queries):
            keep_rolled()
            write(found, wide * QUERIES + query, start)
        write(found, wide * QUERIES + 1, stop)
        widest = max(widest, stop - start)
    steps = 0
    while widest >> steps:
        for wide in range(bench.wide[0]):
            table = read(bench.wide, wide + 1)
            start, stop = row_of(bench, table, lookup)
            size = (stop - start) >> steps
            if size:
                cursor = cursor_of(tables, table)
                probe, stride = size >> 1, (size + 1) >> 1
                for query in range(2, queries):
                    keep_rolled()
                    entry = read(found, wide * QUERIES + query)
                    below = symbol_at(entries, cursor, entry + probe) < read(bench.queries, query)
                    entry = choose(below, entry + stride, entry)
                    prefetch_entry(entries, cursor, entry + (probe >> 1))
                    write(found, wide * QUERIES + query, entry)
        steps += 1
    for wide in range(bench.wide[0]):
        table = read(bench.wide, wide + 1)
        cursor, rows = cursor_of(tables, table), tally_rows(gate, table)
        start = read(found, wide * QUERIES)
        for column in range(first, last):
            keep_rolled()
            low = read(found, wide * QUERIES + read(columns, LOW * COLUMNS + column))
            middle = read(found, wide * QUERIES + read(columns, MIDDLE * COLUMNS + column))
            high = read(found, wide * QUERIES + read(columns, HIGH * COLUMNS + column))
            before = total_at(entries, cursor, max(low - 1, start)) * (low > start)
            between = total_at(entries, cursor, max(middle - 1, start)) * (middle > start)
            after = total_at(entries, cursor, max(high - 1, start)) * (high > start)
            _add_wide(
                bench.tile,
                rows,
                column,
                between - before,
                after - between,
                middle - low,
                high - middle,
            )
