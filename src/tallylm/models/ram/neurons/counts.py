"""Count tables: the tokens that followed a context in the training text.

A row lists leaves in order, each with the running total of their counts. So the count below a
bound is the total of the last entry below it, and the number of distinct tokens is its rank.
"""

from typing import Any

from tallylm._base.arrays import Array
from tallylm._kernels.integer_lanes import (
    lane_numbers,
    load_integers,
    select,
    splat_bytes,
    splat_integer,
    store_integers,
    unsigned_min,
)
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
from tallylm.tables.packed import (
    NARROW_BYTES,
    Cursor,
    Tables,
    check_shift_of,
    cursor_of,
    find_buckets,
    find_rows,
    is_narrow,
    key_at,
    lowest_key,
    prefetch_entry,
    total_at,
)

_WIDEST_SCANNED, _WIDEST_SWEPT = 64, 160  # more entries than this are searched


@inlined
def _is_swept(tables: Tables, table: int, mixer: Mixer) -> bool:
    return table < mixer.single and is_narrow(tables, table)


@inlined
def find_counts(tables: Tables, table: int, mixer: Mixer, work: Workspace, size: int) -> None:
    """Note the entries to read for `work.addresses`: a row, or for a sweep its whole bucket."""
    addresses, cursor = work.addresses[:size], cursor_of(tables, table)
    if _is_swept(tables, table, mixer):
        find_buckets(tables, table, addresses, work.rows[table])
    else:
        find_rows(tables, table, addresses, work.rows[table], work.open_rows)
    shift = check_shift_of(tables, table)
    for slot in range(size):
        write(work.keys, table * BATCH + slot, lowest_key(cursor, shift, read(addresses, slot)))


@subroutine
def tally_counts(tables: Tables, mixer: Mixer, work: Workspace, groups: int) -> None:
    """The first tally counts tokens, and the second distinct tokens."""
    for table in range(len(tables.layout)):
        if _is_swept(tables, table, mixer):
            _tally_buckets(tables, table, mixer, work, groups)
        else:
            _tally_rows(tables, table, mixer, work, groups)


@inlined
def _tally_buckets(tables: Tables, table: int, mixer: Mixer, work: Workspace, groups: int) -> None:
    entries, rows = tables.entries, tally_rows(mixer, table)
    origin, _, key_mask, symbol_bits, total_shift = cursor_of(tables, table)
    cursor = Cursor(origin, int64(NARROW_BYTES), key_mask, symbol_bits, total_shift)
    next_table = min(table + 1, len(tables.layout) - 1)
    next_cursor = cursor_of(tables, next_table)
    for group in range(groups):
        start, stop, _ = _entries_of(work, next_table, group)
        prefetch_entry(entries, next_cursor, start)
        prefetch_entry(entries, next_cursor, stop)
        start, stop, low = _entries_of(work, table, group)
        if stop - start > _WIDEST_SWEPT:
            totals = _search(entries, cursor, start, stop, low, work, group)[0]
        else:
            totals = _sweep(entries, cursor, start, stop, low, bounds_of(work, group), work.sums)
        left, right = sides(work, group, totals)
        store(work.tile, rows[0] + column_of(work, group), left)
        store(work.tile, rows[1] + column_of(work, group), right)


@inlined
def _tally_rows(tables: Tables, table: int, mixer: Mixer, work: Workspace, groups: int) -> None:
    entries, cursor, rows = tables.entries, cursor_of(tables, table), tally_rows(mixer, table)
    for group in range(groups):
        start, stop, low = _entries_of(work, table, group)
        if stop - start > _WIDEST_SCANNED:
            totals, ranks = _search(entries, cursor, start, stop, low, work, group)
        else:
            totals, ranks = _scan(entries, cursor, start, stop, bounds_of(work, group))
        column = column_of(work, group)
        left, right = sides(work, group, totals)
        store(work.tile, rows[0] + column, _unsigned(left))
        store(work.tile, rows[1] + column, _unsigned(right))
        left, right = sides(work, group, ranks)
        store(work.tile, rows[2] + column, left)
        store(work.tile, rows[3] + column, right)


@inlined
def _entries_of(work: Workspace, table: int, group: int) -> tuple[int, int, int]:
    """Their start and stop, and the key of the row's leaf 0."""
    at = table * BATCH + slot_of(work, group)
    return read(work.rows, 2 * at), read(work.rows, 2 * at + 1), read(work.keys, at)


@inlined
def _sweep(
    entries: Array, cursor: Cursor, start: int, stop: int, low: int, bounds: Any, spare: Array
) -> Any:
    """The totals alone, from all the entries of a bucket, a vector of them at a time.

    With its key turned to the high end, an entry is one number: check bits, leaf and total. The
    key of a bound less such a number is least for the last leaf below it: the difference wraps
    around for later leaves, and for every entry of another row.
    """
    total_bits = splat_integer(64 - int64(cursor.total_shift))
    least = below = (bounds << total_bits) - 1
    floor = low << total_bits
    bars = below + floor
    at, end = cursor.origin + cursor.width * start, cursor.origin + cursor.width * stop
    last = splat_integer(stop - start - 1)
    while True:
        words = load_integers(entries, at)
        turned = words << total_bits | words >> 32 - total_bits
        store_integers(spare, 0, select(last < lane_numbers(), floor, turned))
        keep_rolled()  # it also keeps these loads, which cost less than shuffles
        for i in range(WIDTH):
            least = unsigned_min(least, bars - read(spare, i))
        at, last = at + cursor.width * WIDTH, last - WIDTH
        if at >= end:
            return (below - least) & (1 << total_bits) - 1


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
    entries: Array, cursor: Cursor, start: int, stop: int, low: int, work: Workspace, group: int
) -> tuple[Any, Any]:
    """A binary search for each bound. They advance together, so that none waits for another."""
    found, size = work.found, stop - start
    for lane in range(WIDTH):
        write(found, lane, start)
        write(found, WIDTH + lane, low + bound_at(work, group, lane))
    while size:
        probe, stride = cursor.origin + (size >> 1) * cursor.width, (size + 1) >> 1
        for lane in range(WIDTH):
            at = read(found, lane)
            key = int64(load_word(entries, probe + at * cursor.width) & cursor.key_mask)
            write(found, lane, choose(key < read(found, WIDTH + lane), at + stride, at))
        size >>= 1
    for lane in range(WIDTH):
        entry = read(found, lane)
        before = max(entry - 1, start)
        in_row = (entry > start) & (int64(key_at(entries, cursor, before)) >= low)
        write(work.sums, lane, total_at(entries, cursor, before) * in_row)
        write(work.sums, WIDTH + lane, entry - start)
    return load_integers(work.sums, 0), load_integers(work.sums, WIDTH)
