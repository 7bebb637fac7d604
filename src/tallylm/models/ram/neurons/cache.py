"""Cache tables: the tokens that followed a context earlier in the text that is being read.

They store no counts. Each follows the links of `ContextFeatures` back from the position, and lists
the leaves that it meets. Weights are in fixed point, since sums below two bounds are subtracted and
an empty side must come out as exactly 0. A count table that adapts keeps such a list too.
"""

from typing import Any

from tallylm._base.arrays import Array
from tallylm._kernels.integer_lanes import (
    load_integers,
    splat_integer,
    store_integers,
    to_floats,
    to_integers,
)
from tallylm._kernels.jit import inlined, int64
from tallylm._kernels.lanes import WIDTH, load, splat, store
from tallylm._kernels.memory import keep_rolled, read, write
from tallylm.models.ram.features import COUNTS, HORIZON, NEW_TOKEN, ContextFeatures
from tallylm.models.ram.mixer import Mixer, tally_rows
from tallylm.models.ram.workspace import (
    LIMIT,
    LINK,
    START,
    STOP,
    Workspace,
    bounds_of,
    column_of,
    sides,
)
from tallylm.tables.counts import Taps

LEARNED = 48  # the latest occurrences that an adapting table adds to its row
_LINKS_A_TURN = 4
_FULL_LIST = 2.0**29  # the fixed-point sum of a full list with weights of 1


@inlined
def list_recent(
    taps: Taps, recall: Array, features: ContextFeatures, work: Workspace, position: int
) -> None:
    """List each cache's successors. One that stood `d` tokens back has weights `h / (h + d)`."""
    successors, lists, capacity = work.successors, work.lists, work.successors.shape[1]
    first = len(taps.bounds) - 1 - len(recall)
    oldest = position - min(read(features.history, position), HORIZON)
    chains = int64(0)
    for cache in range(len(recall)):
        if read(taps.bounds, first + cache) < read(taps.bounds, first + cache + 1):
            chains += _start_chain(features.links, cache, work, cache, chains, position, oldest)
        else:  # with no taps every link leads one step back, so there is nothing to chase
            start = read(lists, 4 * cache + START)
            count = min(read(lists, 4 * cache + LIMIT) - start, position - oldest)
            for i in range(count):
                write(successors, start + i, read(features.leaves, position - count + i))
                write(successors, capacity + start + i, count - i)
            write(lists, 4 * cache + STOP, start + count)
    _chase(features.links, features.leaves, work, int64(0), chains, position, oldest)
    for cache in range(len(recall)):
        one = _FULL_LIST / read(recall, 3 * cache)
        slow, fast = splat(read(recall, 3 * cache + 1)), splat(read(recall, 3 * cache + 2))
        start, stop = read(lists, 4 * cache + START), read(lists, 4 * cache + STOP)
        for i in range(capacity + start, capacity + stop, WIDTH):
            keep_rolled()
            # Lanes past the list's end hold old weights, which are harmless as distances.
            distance = to_floats(load_integers(successors, i))
            store_integers(successors, i, to_integers(slow * one / (slow + distance)) + 1)
            weight = to_integers(fast * (2 * one) / (fast + distance))
            store_integers(successors, capacity + i, weight)


@inlined
def tally_recent(recall: Array, mixer: Mixer, work: Workspace, group: int) -> None:
    """The first tally forgets slowly, and the second fast."""
    for cache in range(len(recall)):
        rows = tally_rows(mixer, mixer.neurons - len(recall) + cache)
        tallies, unit = _tally_list(work, group, cache), read(recall, 3 * cache) / _FULL_LIST
        for kind in range(4):
            store(work.tile, rows[kind] + column_of(work, group), tallies[kind] * unit)


@inlined
def list_learned(features: ContextFeatures, work: Workspace, position: int) -> None:
    """List what followed each count table's address in all the text that it has adapted to."""
    successors, lists = work.successors, work.lists
    capacity, length, tables = successors.shape[1], len(features.tokens), len(features.learned)
    first, chains, oldest = len(lists) - tables, int64(0), int64(0)
    for table in range(tables):
        chains += _start_chain(
            features.learned, table, work, first + table, chains, position, oldest
        )
    _chase(features.learned, features.leaves, work, first, chains, position, oldest)
    for table in range(tables):
        at = 4 * (first + table)
        for i in range(capacity + read(lists, at + START), capacity + read(lists, at + STOP)):
            keep_rolled()
            earlier = position - read(successors, i)
            flags = read(features.novel, table * length + earlier)
            write(successors, i, flags & COUNTS)
            write(successors, capacity + i, flags >= NEW_TOKEN)


@inlined
def add_learned(tables: int, mixer: Mixer, work: Workspace, group: int, columns: int) -> None:
    """Add those lists to the tables' tallies, in the group's own `columns` alone."""
    for table in range(tables):
        rows = tally_rows(mixer, table)
        tallies = _tally_list(work, group, len(work.lists) - tables + table)
        for kind in range(4):
            at = rows[kind] + column_of(work, group)
            next_group = load(work.tile, at + columns)
            store(work.tile, at, load(work.tile, at) + tallies[kind])
            store(work.tile, at + columns, next_group)


@inlined
def _start_chain(
    links: Array, row: int, work: Workspace, number: int, chains: int, position: int, oldest: int
) -> bool:
    """Empty a list, and say whether it has a link to follow."""
    earlier = int64(read(links, row * links.shape[1] + position))
    write(work.lists, 4 * number + STOP, read(work.lists, 4 * number + START))
    write(work.lists, 4 * number + LINK, earlier)
    write(work.chasing, chains, number)
    return earlier >= oldest


@inlined
def _chase(
    links: Array,
    leaves: Array,
    work: Workspace,
    first: int,
    chains: int,
    position: int,
    oldest: int,
) -> None:
    """Fill the lists with leaves and distances. `links` has a row for each, from list `first` on.

    The chains take turns, so that their cache misses overlap.
    """
    successors, lists, chasing = work.successors, work.lists, work.chasing
    while chains:
        count, chains = chains, int64(0)
        for turn in range(count):
            keep_rolled()
            number = read(chasing, turn)
            earlier, size = read(lists, 4 * number + LINK), read(lists, 4 * number + STOP)
            row, at, limit = (
                (number - first) * links.shape[1],
                size,
                read(lists, 4 * number + LIMIT),
            )
            for i in range(_LINKS_A_TURN):  # a list has room for those past its end
                write(successors, at + i, read(leaves, max(earlier, 0)))
                write(successors, successors.shape[1] + at + i, position - earlier)
                size += earlier >= oldest
                earlier = int64(read(links, row + max(earlier, 0)))
            write(lists, 4 * number + LINK, earlier)
            write(lists, 4 * number + STOP, min(size, limit))
            write(chasing, chains, number)
            chains += (earlier >= oldest) & (size < limit)


@inlined
def _tally_list(work: Workspace, group: int, number: int) -> tuple[Any, Any, Any, Any]:
    successors, capacity, bounds = work.successors, work.successors.shape[1], bounds_of(work, group)
    first = second = splat_integer(0)
    for i in range(read(work.lists, 4 * number + START), read(work.lists, 4 * number + STOP)):
        keep_rolled()
        below = splat_integer(read(successors, i)) < bounds
        first += below & read(successors, capacity + i)
        second += below & read(successors, 2 * capacity + i)
    return sides(work, group, first) + sides(work, group, second)
