"""From positions of a text to the mixer's inputs, through every kind of neuron.

A neuron fills rows of the tile: one or two tallies of its choice, each for the left and the right
of every node. That is all that the mixer, training, search and `explain` know of it. To add a kind:

1. Write its `tally_...` in a module here, and call it from `tally_neurons`.
2. Put what it stores in `Network`, and what it works out along the text in `ContextFeatures`.
3. Give it a key in `Wiring`, a sentence in `attribution`, and its plain form in `reference`.
"""

from tallylm._base.arrays import Array
from tallylm._kernels.integer_lanes import load_integers, to_floats
from tallylm._kernels.jit import inlined, int64, subroutine
from tallylm._kernels.lanes import splat, store
from tallylm._kernels.memory import read, write
from tallylm.models.ram.features import ContextFeatures
from tallylm.models.ram.mixer import BREADTH, DEPTH, POSITION, RECENCY, fact_row, prior_row
from tallylm.models.ram.network import Network
from tallylm.models.ram.neurons.cache import add_learned, list_learned, list_recent, tally_recent
from tallylm.models.ram.neurons.counts import find_counts, tally_counts
from tallylm.models.ram.neurons.matches import tally_matches
from tallylm.models.ram.neurons.vectors import embed_context, tally_vectors
from tallylm.models.ram.workspace import (
    BATCH,
    DEPTHS,
    DONE,
    LISTED,
    NO_POSITION,
    RUN,
    Workspace,
    bounds_of,
    column_of,
    pattern_of,
    position_of,
    sides,
)
from tallylm.tables.counts import fill_addresses

MAX_POSITION = 4096  # the mixer is told how far into its document a token is, up to this


@subroutine
def look_up(network: Network, features: ContextFeatures, runs: Array, work: Workspace) -> int:
    """Find the tables' rows at the next positions of `runs`, and return how many those are.

    A run is (start, stop). `work.cursor` says how far they have been read, and `work.slots` gets
    the slot of each position.
    """
    wanted = size = stretches = int64(0)
    cursor, positions = work.cursor, work.positions
    while max(size, wanted) + 1 < BATCH and cursor[RUN] < len(runs):
        start, stop = runs[cursor[RUN], 0] + cursor[DONE], runs[cursor[RUN], 1]
        # Long stretches are the fastest to hash, so one goes on over the gap between two lines.
        gap = start - read(positions, size - 1) - 1 if size else BATCH
        if abs(gap) > 1:
            write(work.stretches, stretches, size)
            stretches, gap = stretches + 1, 0
        write(positions, size, start - 1)
        size += gap
        count = min(stop - start, BATCH - max(size, wanted))
        for i in range(count):
            write(positions, size + i, start + i)
            write(work.slots, wanted + i, size + i)
        size, wanted = size + max(count, gap < 0), wanted + count
        stretches -= read(work.stretches, stretches - 1) == size
        cursor[DONE] += count
        if start + count == stop:
            cursor[RUN] += 1
            cursor[DONE] = 0
    write(work.stretches, stretches, size)
    cursor[LISTED] = NO_POSITION
    for table in range(len(work.rows)):
        for stretch in range(stretches):
            first, last = read(work.stretches, stretch), read(work.stretches, stretch + 1)
            start, part = read(positions, first), work.addresses[first:last]
            fill_addresses(network.taps, table, features.fields, features.history, start, part)
        find_counts(network.tables, table, network.mixer, work, size)
    return wanted


@subroutine
def tally_neurons(
    network: Network, features: ContextFeatures, work: Workspace, groups: int, used: int
) -> None:
    """Fill the columns of the first `groups` groups, which end before column `used`."""
    mixer, recall, vectors = network.mixer, network.recall, len(work.embedding) > 0
    tables = len(work.rows)
    _describe_nodes(network, features, work, groups)
    tally_counts(network.tables, mixer, work, groups)
    tally_matches(features.matches, network.tree.leaves, tables + vectors, mixer, work, groups)
    if not (len(recall) or vectors or len(features.learned)):
        return
    # These kinds have work to do for each position, which its groups share.
    for group in range(groups):
        position, first = position_of(work, group), column_of(work, group)
        last = column_of(work, group + 1) if group + 1 < groups else used
        if position != work.cursor[LISTED]:
            work.cursor[LISTED] = position
            list_recent(network.taps, recall, features, work, position)
            list_learned(features, work, position)
            if vectors:
                history = int64(read(features.history, position))
                embed_context(network.vectors, features.tokens, position, history, work.embedding)
        tally_recent(recall, mixer, work, group)
        add_learned(len(features.learned), mixer, work, group, last - first)
        if vectors:
            tally_vectors(network.vectors, tables, mixer, work, group, last - first)


@inlined
def _describe_nodes(
    network: Network, features: ContextFeatures, work: Workspace, groups: int
) -> None:
    mixer, tile = network.mixer, work.tile
    for group in range(groups):
        column, history = column_of(work, group), read(features.history, position_of(work, group))
        left, right = sides(work, group, bounds_of(work, group))
        depths = load_integers(work.patterns, pattern_of(work, group) + DEPTHS)
        store(tile, fact_row(mixer, DEPTH) + column, to_floats(depths))
        store(tile, prior_row(mixer) + column, right / left)
        store(tile, fact_row(mixer, BREADTH) + column, left + right)
        store(tile, fact_row(mixer, RECENCY) + column, splat(network.recency))
        store(tile, fact_row(mixer, POSITION) + column, splat(min(history, MAX_POSITION) + 1))
