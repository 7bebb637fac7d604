"""A text as the neurons read it: its fields, and links to earlier places with the same address."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.hashing import find_slot, new_map, prefetch_slot
from tallylm._kernels.jit import int64, kernel
from tallylm._kernels.memory import read, write
from tallylm._runtime import scratch
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.fields import Field, fill_fields
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.counts import NO_ADDRESS, addresses_of
from tallylm.text.documents import Documents

HORIZON = 1 << 17  # recency neurons recall nothing older than this many tokens
NO_LINK = -1


class Tape(NamedTuple):
    """`links[r, i]` is the last place before `i` where recency neuron `r` read the same address.

    A recency neuron needs no table of its own: it follows these links back. So any position can
    be scored by itself, in any order and on any thread.
    """

    tokens: Array
    leaves: Array
    history: Array
    fields: Array
    links: Array
    learned: Array  # like links for each table, where tables learn from the tape

    @classmethod
    def allocate(cls, size: int, recent: int) -> "Tape":
        history = scratch.empty(size, np.int32)
        for part in scratch.slices(size):
            history[part] = np.arange(part.start, part.stop, dtype=np.int32)
        return cls(
            scratch.zeros(size, np.int32),
            scratch.zeros(size, np.float32),
            history,
            scratch.empty((len(Field), size), np.uint32),
            scratch.empty((recent, size), np.int32),
            np.empty((0, size), np.int32),
        )


def read_tape(
    docs: Documents,
    wiring: Wiring,
    traits: Array,
    tree: Tree,
    recency: bool,
    opening: Array | None = None,
) -> Tape:
    """`opening` gives the fields of the first token, if it goes on from an earlier tape."""
    size = len(docs.tokens)
    tape = Tape.allocate(size, len(wiring.recent) * recency)
    tape.tokens[:], tape.history[:] = docs.tokens, docs.history()
    for part in scratch.slices(size):
        tape.leaves[part] = tree.leaves[docs.tokens[part]]
    if opening is not None:
        tape.fields[:, 0] = opening
    fill_fields(traits, tape.tokens, tape.history, int(opening is not None), size, tape.fields)

    def link(neuron: int) -> None:
        table = wiring.lasting + neuron
        addresses = addresses_of(wiring.taps, table, tape.fields, tape.history)
        link_addresses(addresses, 0, new_map(size), tape.links[neuron])

    list(map_shards(link, range(len(tape.links))))
    return tape


@kernel
def link_addresses(addresses: Array, start: int, last_seen: Array, links: Array) -> None:
    """Link the places from `start` on, whose addresses these are, and enter them in the map."""
    for i in range(len(addresses)):
        prefetch_slot(last_seen, addresses, i)
        if addresses[i] == NO_ADDRESS:
            links[start + i] = NO_LINK
            continue
        slot = find_slot(last_seen, addresses[i])
        links[start + i] = int64(read(last_seen, slot + 1)) - 1
        write(last_seen, slot, addresses[i])
        write(last_seen, slot + 1, start + i + 1)


@kernel
def unlink_addresses(addresses: Array, start: int, last_seen: Array, links: Array) -> None:
    """Undo the latest `link_addresses`. Freeing slots in reverse order breaks no probe chain."""
    for i in range(len(addresses) - 1, -1, -1):
        if addresses[i] != NO_ADDRESS:
            slot = find_slot(last_seen, addresses[i])
            write(last_seen, slot + 1, links[start + i] + 1)
            if links[start + i] == NO_LINK:
                write(last_seen, slot, 0)
