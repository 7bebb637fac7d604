"""From positions of a text to the mixer's inputs, through every kind of neuron.

A neuron fills four rows of the tile: two tallies of its choice, each for the left and the right of
every node. That is all that the mixer, training, search and `explain` know of it. To add a kind:

1. Write its `tally_...` in a module here, and call it from `tally_neurons`.
2. Put what it stores in `Network`, and what it works out along the text in `ContextFeatures`.
3. Give it a key in `Wiring`, a sentence in `attribution`, and its plain form in `reference`.
"""

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64, subroutine
from tallylm._kernels.lanes import splat, store
from tallylm._kernels.memory import read, write
from tallylm.models.ram.features import ContextFeatures
from tallylm.models.ram.mixer import BREADTH, POSITION, RECENCY, fact_row, prior_row
from tallylm.models.ram.network import Network
from tallylm.models.ram.neurons.cache import add_learned, list_learned, list_recent, tally_recent
from tallylm.models.ram.neurons.counts import tally_counts
from tallylm.models.ram.neurons.matches import tally_matches
from tallylm.models.ram.neurons.vectors import embed_context, tally_vectors
from tallylm.models.ram.workspace import (
    BATCH,
    DONE,
    LISTED,
    NO_POSITION,
    RUN,
    Workspace,
    bounds_of,
    column_of,
    position_of,
    sides,
)
from tallylm.tables.counts import Taps, fill_addresses
from tallylm.tables.packed import find_rows

MAX_POSITION = 4096  # the mixer is told how far into its document a token is, up to this


@subroutine
def look_up(network: Network, features: ContextFeatures, runs: Array, work: Workspace) -> int:
    """Find the tables' rows at the next positions of `runs`, and return how many those are.

    A run is (start, stop). `work.cursor` says how far they have been read.
    """
    size, cursor, positions = int64(0), work.cursor, work.positions
    while size < BATCH and cursor[RUN] < len(runs):
        start, stop = runs[cursor[RUN], 0] + cursor[DONE], runs[cursor[RUN], 1]
        count = min(stop - start, BATCH - size)
        for i in range(count):
            write(positions, size + i, start + i)
        size += count
        cursor[DONE] += count
        if start + count == stop:
            cursor[RUN] += 1
            cursor[DONE] = 0
    cursor[LISTED] = NO_POSITION
    for table in range(len(work.rows)):
        _address(network.taps, table, features, work, size)
        find_rows(network.tables, table, work.addresses[:size], work.rows[table], work.open_rows)
    return size


@inlined
def _address(taps: Taps, table: int, features: ContextFeatures, work: Workspace, size: int) -> None:
    """Neighbouring positions are hashed together."""
    first, positions = int64(0), work.positions
    for slot in range(1, size + 1):
        if slot == size or read(positions, slot) != read(positions, slot - 1) + 1:
            start, part = read(positions, first), work.addresses[first:slot]
            fill_addresses(taps, table, features.fields, features.history, start, part)
            first = slot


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
            tally_vectors(network.vectors, tables, mixer, work, first, last)


@inlined
def _describe_nodes(
    network: Network, features: ContextFeatures, work: Workspace, groups: int
) -> None:
    mixer, tile = network.mixer, work.tile
    for group in range(groups):
        column, history = column_of(work, group), read(features.history, position_of(work, group))
        left, right = sides(work, group, bounds_of(work, group))
        store(tile, prior_row(mixer) + column, right / left)
        store(tile, fact_row(mixer, BREADTH) + column, left + right)
        store(tile, fact_row(mixer, RECENCY) + column, splat(network.recency))
        store(tile, fact_row(mixer, POSITION) + column, splat(min(history, MAX_POSITION) + 1))
