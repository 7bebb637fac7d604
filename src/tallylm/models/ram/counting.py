"""Counting a text into the neurons' tables: all of it, and without each fold."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tallylm import progress
from tallylm.arrays import Array, spans
from tallylm.kernels.hashing import GOLDEN, new_map
from tallylm.models.duplicates import later_copies
from tallylm.models.ram.tape import NO_LINK, Tape, link_addresses
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.wiring import Wiring
from tallylm.parallel import map_shards
from tallylm.tables.addresses import NO_ADDRESS, addresses_of
from tallylm.tables.counts import SHARD_TOKENS, Counts, KeyShape, count_successors, leave_out, merge
from tallylm.tables.packed import Tables, pack
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

_STRETCHES = 24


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
        predicted = np.flatnonzero(docs.predicted())
        copied = later_copies(docs.tokens[predicted], tokenizer.pieces.sizes, tokenizer.end)
        counted, size = predicted[~copied], len(tokenizer)
        counts = np.bincount(docs.tokens[counted], minlength=size)

        learned = (np.arange(size) >= known) & (tokenizer.unknown != NO_TOKEN)
        learned[[tokenizer.unknown, tokenizer.end]] = False
        from_elsewhere = (np.bincount(docs.tokens, minlength=size)[learned] == 0).any()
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


def count_tables(
    text: Text,
    wiring: Wiring,
    tape: Tape,
    tree: Tree,
    folds: Sequence[Array],
    rest: Array,
    shape: KeyShape,
    earlier: Callable[[int], Counts] | None,
) -> list[Tables]:
    """The tables without each fold, then those of all the text. Each includes `earlier` counts."""
    parts = [_shards(text, tree, positions) for positions in (*folds, rest)]

    def count(table: int) -> list[Tables]:
        addresses = addresses_of(wiring.taps, table, tape.fields, tape.history)
        if distance := wiring.once_within(table):
            addresses[_repeats(addresses, tape.tokens, distance, (*folds, rest))] = NO_ADDRESS
        counts = [
            merge(count_successors(addresses, *shard, shape) for shard in part) for part in parts
        ]
        total = merge([earlier(table), *counts] if earlier else counts)
        without = (pack(leave_out(total, fold, shape), shape) for fold in counts[:-1])
        return [*without, pack(total, shape)]

    tables = range(len(wiring.counted))
    packed: Iterable[list[Tables]] = map_shards(count, tables)
    if len(tables) > 1:
        packed = progress.track(packed, "Counting", len(tables))
    return [Tables.join(column) for column in zip(*packed, strict=True)]


def _repeats(addresses: Array, tokens: Array, distance: int, parts: Sequence[Array]) -> Array:
    """A mask of the tokens that also followed their address within `distance` before.

    Both must lie in one part, or the other parts' counts would betray what a fold holds.
    """
    pairs = (addresses + 2 * tokens.astype(np.uint64)) * GOLDEN
    links, owners = np.empty(len(pairs), np.int32), np.zeros(len(pairs), np.uint8)
    link_addresses(pairs, 0, new_map(len(pairs)), links)
    for number, positions in enumerate(parts, 1):
        owners[positions] = number
    near = (links != NO_LINK) & (np.arange(len(links), dtype=np.int32) - links < distance)
    repeats: Array = near & (owners[links] == owners)
    return repeats


def _shards(text: Text, tree: Tree, positions: Array) -> list[tuple[Array, Array]]:
    """Positions, each with the leaf that is counted there."""
    shards = []
    for span in spans(len(positions), SHARD_TOKENS):
        part = positions[slice(*span)]
        tokens = text.docs.tokens[part]
        twice = part[text.stand_ins[tokens]]
        tokens = np.append(tokens, np.full(len(twice), text.tokenizer.unknown))
        shards.append((np.append(part, twice), tree.leaves[tokens]))
    return shards
