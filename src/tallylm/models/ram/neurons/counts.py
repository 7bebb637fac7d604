"""Count tables: the tokens that followed a context in the training text.

A row lists leaves in order, each with the running total of their counts. So the count below a
bound is the total of the last entry below it, and the number of distinct tokens is its rank.
"""

from typing import Any

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.integer_lanes import load_integers, select, splat_bytes, splat_integer
from tallylm._kernels.jit import inlined, int64, subroutine
from tallylm._kernels.lanes import WIDTH, store, where_less
from tallylm._kernels.memory import choose, keep_rolled, load_word, read, write
from tallylm.models.ram.mixer import Mixer, tally_rows
from tallylm.models.ram.workspace import (
    BATCH,
    Workspace,
    bound_at,
    bounds_of,
    column_of,
    sides,
    slot_of,
)
from tallylm.tables.packed import Cursor, Tables, cursor_of, total_at

_WIDEST_SCANNED = 64  # a wider row is searched


@subroutine
def tally_counts(tables: Tables, mixer: Mixer, work: Workspace, groups: int) -> None:
    """The first tally counts tokens, and the second distinct tokens."""
    entries, tile = tables.entries, work.tile
    for table in range(len(tables.layout)):
        cursor, rows = cursor_of(tables, table), tally_rows(mixer, table)
        for group in range(groups):
            row = 2 * (table * BATCH + slot_of(work, group))
            start, stop = read(work.rows, row), read(work.rows, row + 1)
            if stop - start > _WIDEST_SCANNED:
                totals, ranks = _search(entries, cursor, start, stop, work, group)
            else:
                totals, ranks = _scan(entries, cursor, start, stop, bounds_of(work, group))
            column = column_of(work, group)
            left, right = sides(work, group, totals)
            store(tile, rows[0] + column, _unsigned(left))
            store(tile, rows[1] + column, _unsigned(right))
            left, right = sides(work, group, ranks)
            store(tile, rows[2] + column, left)
            store(tile, rows[3] + column, right)


@inlined
def _unsigned(counts: Any) -> Any:
    return where_less(counts, 0.0, counts + 2.0**32, counts)


@inlined
def _symbol_mask(cursor: Cursor) -> int:
    return (1 << int64(cursor.symbol_bits)) - 1


@inlined
def _scan(entries: Array, cursor: Cursor, start: int, stop: int, bounds: Any) -> tuple[Any, Any]:
    """Compare each entry with all bounds at once."""
    width, mask = cursor.width, splat_integer(_symbol_mask(cursor))
    totals = ranks = splat_integer(0)
    at, end = cursor.origin + start * width, cursor.origin + stop * width
    while at < end:
        keep_rolled()
        below = (splat_bytes(entries, at) & mask) < bounds
        at += width
        totals = select(below, splat_bytes(entries, at - 4), totals)
        ranks -= below
    return totals >> (int64(cursor.total_shift) - 32), ranks


@inlined
def _search(
    entries: Array, cursor: Cursor, start: int, stop: int, work: Workspace, group: int
) -> tuple[Any, Any]:
    """A binary search for each bound. They advance together, so that none waits for another."""
    found, mask, size = work.found, np.uint64(_symbol_mask(cursor)), stop - start
    for lane in range(WIDTH):
        write(found, lane, start)
    while size:
        probe, stride = cursor.origin + (size >> 1) * cursor.width, (size + 1) >> 1
        for lane in range(WIDTH):
            entry = read(found, lane)
            leaf = int64(load_word(entries, probe + entry * cursor.width) & mask)
            write(found, lane, choose(leaf < bound_at(work, group, lane), entry + stride, entry))
        size >>= 1
    for lane in range(WIDTH):
        entry = read(found, lane)
        write(work.sums, lane, total_at(entries, cursor, max(entry - 1, start)) * (entry > start))
        write(work.sums, WIDTH + lane, entry - start)
    return load_integers(work.sums, 0), load_integers(work.sums, WIDTH)
