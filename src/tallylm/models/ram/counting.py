"""Counting a text into the neurons' tables: all of it, and without each fold."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, spans
from tallylm._runtime import scratch
from tallylm._runtime.parallel import Local, map_anywhere
from tallylm.models.common import original_positions
from tallylm.models.ram.features import NO_LINK, link_pairs, read_features
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.counts import (
    NO_ADDRESS,
    Counts,
    KeyShape,
    Taps,
    addresses_of,
    count_successors,
    leave_out,
    merge,
    ngram,
    shard_spans,
    types_within,
)
from tallylm.tables.packed import Tables
from tallylm.tables.packing import pack, trimmed
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

_STRETCHES = 24
_REPEATS_AT_ONCE = 1 << 17

Earlier = Callable[[int], Counts]
"""What a model had counted before, by table."""


class Text(NamedTuple):
    """A text as `ram` learns from it."""

    docs: Documents
    tokenizer: Tokenizer
    counted: Array  # the positions of the tokens that count
    counts: Array  # of each token there
    unknowable: Array  # masks the tokens that would be <unk> had this text not shown them

    @classmethod
    def of(cls, docs: Documents, tokenizer: Tokenizer, known: int = 0) -> "Text":
        """The first `known` tokens are a model's already."""
        if tokenizer.unit == "stream" and len(docs) > 1:
            # Separate texts show how a line starts and ends, which `score` will ask of the model.
            docs = docs.as_lines(tokenizer.end)
        counted, size = original_positions(docs, tokenizer), len(tokenizer)
        counts = np.zeros(size, np.int64)
        for chunk in scratch.chunks(counted):
            np.add.at(counts, docs.tokens[chunk], 1)

        learned = (np.arange(size) >= known) & (tokenizer.unknown != NO_TOKEN)
        learned[[tokenizer.unknown, tokenizer.end]] = False
        from_elsewhere = (scratch.histogram(docs.tokens, size)[learned] == 0).any()
        spells_unknown = counts[tokenizer.unknown] >= (counts[learned] == 1).sum()
        return cls(docs, tokenizer, counted, counts, learned & ~(from_elsewhere | spells_unknown))

    def sample(self, tokens: int) -> "Text":
        """About so many of its tokens, in long stretches from all over it."""
        size = len(self.docs.tokens)
        if len(self.counted) <= tokens:
            return self
        starts = [number * size // _STRETCHES for number in range(_STRETCHES)]
        length = tokens * size // len(self.counted) // _STRETCHES
        docs = Documents.join([self.docs.section(start, start + length, 1) for start in starts])
        return Text.of(docs, self.tokenizer)

    @property
    def stand_ins(self) -> Array:
        """Tokens seen once also count as `<unk>`, so that the tables know where it stands."""
        stand_ins: Array = self.unknowable & (self.counts == 1)
        return stand_ins


class TableCounter:
    """Counts any wiring on one text. Sent to a cluster, it is five bytes a token."""

    def __init__(
        self, text: Text, traits: Array, tree: Tree, parts: Sequence[Array], shape: KeyShape
    ) -> None:
        """`parts` are the positions of each fold, then those of no fold."""
        self._owners, self._shape = scratch.zeros(len(text.docs.tokens), np.uint8), shape
        for number, positions in enumerate(parts, 1):
            for chunk in scratch.chunks(positions):
                self._owners[chunk] = number
        self._features = Local(
            partial(read_features, text.docs, Wiring((), (), ()), traits, tree, False)
        )
        also = np.where(text.stand_ins, tree.leaves[text.tokenizer.unknown], NO_TOKEN)
        leaves = tree.leaves, also.astype(np.int32)
        self._shards = Local(partial(_shards, text.docs.tokens, self._owners, len(parts), *leaves))

    def columns(self, wiring: Wiring, earlier: Earlier | None = None) -> list[list[Tables]]:
        """The tables without each fold, then those of all the text, with `earlier` counts."""
        tables = range(len(wiring.counted))
        packed: Iterable[list[Tables]] = map_anywhere(partial(self.count, wiring, earlier), tables)
        kept = (
            list(map(Tables.kept, each)) for each in progress.track(packed, "Counting", len(tables))
        )
        return list(map(list, zip(*kept, strict=True)))

    def count(self, wiring: Wiring, earlier: Earlier | None, table: int) -> list[Tables]:
        features, shape = self._features(), self._shape
        addresses = addresses_of(wiring.taps, table, features.fields, features.history)
        if distance := wiring.once_within(table):
            _drop_repeats(addresses, features.tokens, distance, self._owners)
        if order := wiring.continuation(table):
            total, folds = self._continuations(addresses, order)
        else:
            total, folds = _merged(
                (count_successors(addresses, *shard, shape) for shard in part)
                for part in self._shards()
            )
        del addresses
        total = merge([earlier(table), total]) if earlier else total

        def packed(counts: Counts) -> Tables:
            return pack(
                trimmed(counts, shape, *wiring.count_limits(table)), shape, wiring.tallies == 1
            )

        return [*(packed(leave_out(total, fold, shape)) for fold in folds), packed(total)]

    def _continuations(self, addresses: Array, order: int) -> tuple[Counts, list[Counts]]:
        """As in Kneser-Ney: in how many longer contexts each token was seen, and in a fold alone.

        Each symbol is counted with a hash of that context below it.
        """
        features, (address_bits, symbol_bits) = self._features(), self._shape
        bits = min(31 - symbol_bits, 64 - address_bits - symbol_bits)
        longer = addresses_of(Taps.of([ngram(order)]), 0, features.fields, features.history)
        hashes, shape = longer.view(np.uint32)[1::2], KeyShape(address_bits, symbol_bits + bits)
        mask = (1 << bits) - 1

        def count(positions: Array, leaves: Array) -> Counts:
            found = hashes[positions]
            # Near a document's start there is no such context, and every occurrence counts.
            variants = leaves << bits | np.where(found, found, positions).astype(np.int32) & mask
            return count_successors(addresses, positions, variants, shape)

        total, folds = _merged(starmap(count, part) for part in self._shards())
        return types_within(total, total, bits), [types_within(total, f, bits) for f in folds]


def _merged(parts: Iterable[Iterable[Counts]]) -> tuple[Counts, list[Counts]]:
    """The counts of all the text, and of each fold."""
    counts = list(map(merge, parts))
    return merge(counts), counts[:-1]


def _drop_repeats(addresses: Array, tokens: Array, distance: int, owners: Array) -> None:
    """Take the address from each token that also followed it within `distance` before.

    Both must lie in one part, or the other parts' counts would betray what a fold holds.
    """
    for start, stop in reversed(list(spans(len(tokens), max(_REPEATS_AT_ONCE, distance)))):
        part = slice(max(0, start - distance), stop)
        links = link_pairs(addresses[part], tokens[part])
        near = (links != NO_LINK) & (np.arange(len(links), dtype=np.int32) - links < distance)
        repeats = near & (owners[part][links] == owners[part])
        addresses[start:stop][repeats[start - part.start :]] = NO_ADDRESS


def _shards(
    tokens: Array, owners: Array, parts: int, leaves: Array, second_leaves: Array
) -> list[list[tuple[Array, Array]]]:
    """For each part: positions, each with the leaf that is counted there."""
    shards: list[list[tuple[Array, Array]]] = [[] for _ in range(parts)]
    for start, stop in shard_spans(len(tokens)):
        for number, part in enumerate(shards, 1):
            if len(once := start + np.flatnonzero(owners[start:stop] == number)):
                twice = once[second_leaves[tokens[once]] != NO_TOKEN]
                counted = np.append(leaves[tokens[once]], second_leaves[tokens[twice]])
                part.append((scratch.keep(np.append(once, twice)), scratch.keep(counted)))
    return shards
