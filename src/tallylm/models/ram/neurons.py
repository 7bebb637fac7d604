"""Reading the neurons: from a place in the text to each one's tallies on both sides of a node."""

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64, subroutine
from tallylm._kernels.lanes import WIDTH, add_within, load, splat, store
from tallylm._kernels.memory import choose, keep_rolled, read, write
from tallylm.models.ram import gate as gates
from tallylm.models.ram.bench import (
    LEARNED,
    LIMIT,
    LINK,
    LOOKUPS,
    NARROW,
    NODE,
    PARENT,
    ROW_ROOM,
    START,
    STOP,
    Bench,
    Network,
    row_of,
)
from tallylm.models.ram.gate import COLUMNS, STRIDE, Gate, fact_row, prior_row, tally_rows
from tallylm.models.ram.tape import HORIZON, NO_LINK, Tape
from tallylm.models.ram.vectors import SILENT, Vectors, read_context, share_right
from tallylm.models.ram.wide_rows import read_wide_rows, search_wide_rows
from tallylm.tables.counts import fill_addresses
from tallylm.tables.packed import cursor_of, find_rows, prefetch_entry, symbol_at, total_at

_SURE, _HEDGED = 1000.0, 3.0  # the vector neuron speaks as if it had counted so many tokens
_MAX_PLACE = 4096


@subroutine
def look_up(network: Network, tape: Tape, runs: Array, bench: Bench) -> int:
    """Find the rows of the next places in `runs`, and return how many places that is.

    A run is (start, stop, whether recency is on).
    """
    size = int64(0)
    tables, cursor = len(bench.addresses), bench.cursor
    while size < LOOKUPS and cursor[0] < len(runs):
        run = cursor[0]
        start = runs[run, 0] + cursor[1]
        count = min(runs[run, 1] - start, LOOKUPS - size)
        for table in range(tables):
            addresses = bench.addresses[table][size : size + count]
            fill_addresses(network.taps, table, tape.fields, tape.history, start, addresses)
        for i in range(count):
            bench.places[size + i, 0] = start + i
            bench.places[size + i, 1] = runs[run, 2]
        size += count
        cursor[1] += count
        if start + count == runs[run, 1]:
            cursor[0], cursor[1] = run + 1, 0
    for table in range(tables):
        addresses = bench.addresses[table][:size]
        find_rows(network.tables, table, addresses, bench.rows[table], bench.open_rows)
    return size


@inlined
def gather(network: Network, tape: Tape, bench: Bench, lookup: int) -> None:
    """List what followed this place's address, for each narrow row and each recency neuron."""
    successors, lists, entries = bench.successors, bench.lists, network.tables.entries
    room = successors.shape[1]
    tables = len(bench.addresses)
    wide = 0
    for table in range(tables):
        cursor = cursor_of(network.tables, table)
        start, stop = row_of(bench, table, min(lookup + 1, LOOKUPS - 1))
        prefetch_entry(entries, cursor, (start + stop) >> 1)
        start, stop = row_of(bench, table, lookup)
        write(bench.wide, wide + 1, table)
        wide += stop - start > NARROW
        size, before = table * ROW_ROOM, int64(0)
        for entry in range(start, choose(stop - start > NARROW, start, stop)):
            keep_rolled()
            total = total_at(entries, cursor, entry)
            write(successors, size, symbol_at(entries, cursor, entry))
            write(successors, room + size, total - before)
            write(successors, 2 * room + size, 1.0)
            before = total
            size += 1
        write(lists, 4 * table + STOP, size)
    write(bench.wide, 0, wide)
    for neuron in range(tables, len(lists)):
        write(lists, 4 * neuron + STOP, read(lists, 4 * neuron + START))
    position = bench.places[lookup, 0]
    if len(tape.learned):
        _add_learned(tape, bench, position)
    if len(bench.context):
        history = int64(read(tape.history, position))
        read_context(network.vectors, tape.tokens, position, history, bench.context)
    if bench.places[lookup, 1]:
        _recall(network, tape, bench, position)


@subroutine
def _add_learned(tape: Tape, bench: Bench, position: int) -> None:
    """Add to each table's list what followed its address on the tape."""
    successors, lists = bench.successors, bench.lists
    for table in range(len(tape.learned)):
        earlier = tape.learned[table, position]
        for _ in range(LEARNED):
            if earlier == NO_LINK:
                break
            i, stop = lists[table, START], lists[table, STOP]
            while i < stop and successors[0, i] != tape.leaves[earlier]:
                i += 1
            if i == stop:
                successors[0, i], successors[1, i], successors[2, i] = tape.leaves[earlier], 0, 1
                lists[table, STOP] += 1
            successors[1, i] += 1
            earlier = tape.learned[table, earlier]


@subroutine
def _recall(network: Network, tape: Tape, bench: Bench, position: int) -> None:
    """List the recency neurons' successors, each weighted by how long ago it stood."""
    successors, lists, chasing = bench.successors, bench.lists, bench.chasing
    room, length = successors.shape[1], tape.links.shape[1]
    lasting = len(lists) - len(network.recall)
    oldest = position - min(read(tape.history, position), HORIZON)
    active = 0
    for neuron in range(lasting, len(lists)):
        if network.taps.bounds[neuron] == network.taps.bounds[neuron + 1]:
            # With no taps every link leads one step back, so there is nothing to chase.
            start = lists[neuron, START]
            count = min(lists[neuron, LIMIT] - start, position - oldest)
            for i in range(count):
                write(successors, start + i, read(tape.leaves, position - count + i))
                write(successors, room + start + i, np.int32(count - i))
            lists[neuron, STOP] = start + count
        else:
            lists[neuron, LINK] = read(tape.links, (neuron - lasting) * length + position)
            write(chasing, active, neuron)
            active += lists[neuron, LINK] >= oldest
    while active:  # the chains take turns, so that their cache misses overlap
        count, active = active, 0
        for slot in range(count):
            neuron = read(chasing, slot)
            earlier, size = read(lists, 4 * neuron + LINK), read(lists, 4 * neuron + STOP)
            write(successors, size, read(tape.leaves, earlier))
            write(successors, room + size, position - earlier)
            earlier = int64(read(tape.links, (neuron - lasting) * length + earlier))
            write(lists, 4 * neuron + LINK, earlier)
            write(lists, 4 * neuron + STOP, size + 1)
            write(chasing, active, neuron)
            active += (earlier >= oldest) & (size + 1 < read(lists, 4 * neuron + LIMIT))
    for neuron in range(lasting, len(lists)):
        recall = network.recall[neuron - lasting]
        slow, fast = splat(recall[1]), splat(recall[2])
        for i in range(room + lists[neuron, START], room + lists[neuron, STOP], WIDTH):
            keep_rolled()
            distance = load(successors, i)
            store(successors, i, slow / (slow + distance))
            store(successors, room + i, fast / (fast + distance) * 2.0)


@inlined
def place_node(network: Network, bench: Bench, column: int, node: int, parent: int) -> None:
    """Put a node in a column. `parent` is its parent's column, if `tally` gets both at once."""
    nodes, gate = network.tree.nodes, network.gate
    low, middle, high = read(nodes, 4 * node), read(nodes, 4 * node + 1), read(nodes, 4 * node + 2)
    write(bench.columns, NODE * COLUMNS + column, node)
    write(bench.columns, PARENT * COLUMNS + column, parent)
    write(bench.bounds, column, low)
    write(bench.bounds, STRIDE + column, middle)
    write(bench.bounds, 2 * STRIDE + column, high)
    write(bench.tile, fact_row(gate, gates.DEPTH) + column, read(nodes, 4 * node + 3) * 0.15)


@inlined
def tally(network: Network, tape: Tape, bench: Bench, lookup: int, first: int, last: int) -> None:
    """Fill the columns `first:last` of the tile for the place that was last gathered."""
    gate, tile, successors, lists = network.gate, bench.tile, bench.successors, bench.lists
    room = successors.shape[1]
    place = min(read(tape.history, bench.places[lookup, 0]), _MAX_PLACE) + 1
    for column in range(first, last, WIDTH):
        low, middle = load(bench.bounds, column), load(bench.bounds, STRIDE + column)
        high = load(bench.bounds, 2 * STRIDE + column)
        store(tile, prior_row(gate) + column, (high - middle) / (middle - low))
        store(tile, fact_row(gate, gates.BREADTH) + column, high - low)
        store(tile, fact_row(gate, gates.RECENCY) + column, splat(bench.places[lookup, 1]))
        store(tile, fact_row(gate, gates.PLACE) + column, splat(place))
        for neuron in range(gate.neurons):
            left = right = other_left = other_right = splat(0.0)
            for i in range(read(lists, 4 * neuron + START), read(lists, 4 * neuron + STOP)):
                keep_rolled()
                leaf = splat(read(successors, i))
                amount, other = read(successors, room + i), read(successors, 2 * room + i)
                left = add_within(left, amount, leaf, low, middle)
                right = add_within(right, amount, leaf, middle, high)
                other_left = add_within(other_left, other, leaf, low, middle)
                other_right = add_within(other_right, other, leaf, middle, high)
            rows = tally_rows(gate, neuron)
            store(tile, rows[0] + column, left)
            store(tile, rows[1] + column, right)
            store(tile, rows[2] + column, other_left)
            store(tile, rows[3] + column, other_right)
    if len(bench.spread):
        read_wide_rows(network.tables, gate, bench, lookup, first, last)
    elif bench.wide[0]:
        search_wide_rows(network.tables, gate, bench, lookup, first, last)
    if len(bench.context):
        _tally_vectors(network.vectors, gate, bench, first, last)


@subroutine
def _tally_vectors(vectors: Vectors, gate: Gate, bench: Bench, first: int, last: int) -> None:
    rows = tally_rows(gate, len(bench.addresses))
    for column in range(first, last):
        row = int64(vectors.node_rows[bench.columns[NODE, column]])
        if row != SILENT:
            right = share_right(vectors, row, bench.context)
            write(bench.tile, rows[0] + column, _SURE * (1 - right))
            write(bench.tile, rows[1] + column, _SURE * right)
            write(bench.tile, rows[2] + column, _HEDGED * (1 - right))
            write(bench.tile, rows[3] + column, _HEDGED * right)
