"""A text as the neurons read it: its fields, its matches, and links to repeats of an address."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.hashing import GOLDEN, find_slot, new_map, prefetch_slot
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import read, write
from tallylm._runtime import scratch
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.fields import Field, fill_fields
from tallylm.models.ram.text_index import MARGIN, NO_INDEX, TextIndex, follow_matches
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.counts import NO_ADDRESS, Taps, addresses_of, fill_addresses
from tallylm.text.documents import Documents

HORIZON = 1 << 17  # caches recall nothing older than this many tokens
NO_LINK = -1
COUNTS, NEW_TOKEN = 1, 2


class ContextFeatures(NamedTuple):
    """All that must be worked out from left to right.

    With these, any position can be scored by itself, in any order and on any thread.
    """

    tokens: Array  # int32[size]
    leaves: Array  # int32[size]
    history: Array  # int32[size]: the tokens before each in its document
    fields: Array  # uint32[fields, size]
    coded: Array  # uint8: the tokens as `TextIndex.text` spells them
    matches: Array  # int32[match models, 3, size]: what `follow_matches` writes
    links: Array  # int32[caches, size]: the last earlier position with the same address
    learned: Array  # int32[tables, size]: the same for each count table, if those adapt
    novel: Array  # uint8[tables, size]: whether the token there `COUNTS`, and is a `NEW_TOKEN`

    @classmethod
    def allocate(cls, size: int, caches: int, matches: int = 0) -> "ContextFeatures":
        history = scratch.empty(size, np.int32)
        for part in scratch.slices(size):
            history[part] = np.arange(part.start, part.stop, dtype=np.int32)
        return cls(
            scratch.zeros(size, np.int32),
            scratch.zeros(size, np.int32),
            history,
            scratch.empty((len(Field), size), np.uint32),
            scratch.zeros(2 * size * bool(matches) + 2 * MARGIN, np.uint8),
            scratch.zeros((matches, 3, size), np.int32),
            scratch.empty((caches, size), np.int32),
            np.empty((0, size), np.int32),
            np.empty((0, size), np.uint8),
        )


def read_features(
    docs: Documents,
    wiring: Wiring,
    traits: Array,
    tree: Tree,
    recency: bool,
    opening: Array | None = None,
    index: TextIndex = NO_INDEX,
) -> ContextFeatures:
    """`opening` gives the fields of the first token, if it goes on from an earlier section."""
    size = len(docs.tokens)
    features = ContextFeatures.allocate(size, len(wiring.recent) * recency, len(index.layout))
    tokens, leaves, history, fields, coded, matches, links, _, _ = features
    tokens[:], history[:] = docs.tokens, docs.history()
    for part in scratch.slices(size):
        tree.leaves.take(tokens[part], out=leaves[part], mode="clip")
    if opening is not None:
        fields[:, 0] = opening
    fill_fields(traits, tokens, history, int(opening is not None), size, fields)
    if size and len(matches):
        follow_matches(index, tokens, history, 0, size, coded, matches)

    def link(cache: int) -> None:
        addresses = addresses_of(wiring.taps, wiring.lasting + cache, fields, history)
        link_addresses(addresses, 0, new_map(size), links[cache])

    list(map_shards(link, range(len(links))))
    return features


def link_pairs(addresses: Array, tokens: Array) -> Array:
    """For each position, the last earlier one with the same address and the same token."""
    pairs = (addresses + 2 * tokens.astype(np.uint64)) * GOLDEN
    links = np.empty(len(pairs), np.int32)
    link_addresses(pairs, 0, new_map(len(pairs)), links)
    return links


@inlined
def extend_features(
    features: ContextFeatures,
    traits: Array,
    taps: Taps,
    last_seen: Array,
    address: Array,
    prepared: int,
    position: int,
) -> None:
    """Bring the fields and links from `prepared` positions up to `position`, for the step path.

    `last_seen` has a map for each cache, and `address` is scratch for one.
    """
    fields, history, links = features.fields, features.history, features.links
    fill_fields(traits, features.tokens, history, max(prepared - 1, 0), position, fields)
    for cache in range(len(links)):
        neuron = len(taps.bounds) - 1 - len(links) + cache
        for earlier in range(prepared, position + 1):
            fill_addresses(taps, neuron, fields, history, earlier, address)
            link_addresses(address, earlier, last_seen[cache], links[cache])


@kernel
def link_addresses(addresses: Array, start: int, last_seen: Array, links: Array) -> None:
    """Link the positions from `start` on, whose addresses these are, and enter them in the map."""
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
