"""Counting a text into the neurons' tables: all of it, and without each fold."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tallylm import progress
from tallylm.arrays import Array, spans
from tallylm.models.duplicates import later_copies
from tallylm.models.ram.tape import read_tape
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.wiring import Wiring
from tallylm.parallel import map_shards
from tallylm.tables.addresses import addresses_of
from tallylm.tables.counts import SHARD_TOKENS, Counts, KeyShape, count_successors, leave_out, merge
from tallylm.tables.packed import Tables, pack
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer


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

    @property
    def stand_ins(self) -> Array:
        """Tokens seen once also count as `<unk>`, so that the tables know where it stands."""
        stand_ins: Array = self.unknowable & (self.counts == 1)
        return stand_ins


def count_tables(
    text: Text,
    wiring: Wiring,
    traits: Array,
    tree: Tree,
    folds: Sequence[Array],
    rest: Array,
    shape: KeyShape,
    earlier: Callable[[int], Counts] | None,
) -> list[Tables]:
    """The tables without each fold, then those of all the text. Each includes `earlier` counts."""
    tape = read_tape(text.docs, wiring, traits, tree, False)
    parts = [_shards(text, tree, positions) for positions in (*folds, rest)]

    def count(table: int) -> list[Tables]:
        addresses = addresses_of(wiring.taps, table, tape.fields, tape.history)
        counts = [
            merge(count_successors(addresses, *shard, shape) for shard in part) for part in parts
        ]
        total = merge([earlier(table), *counts] if earlier else counts)
        without = (pack(leave_out(total, fold, shape), shape) for fold in counts[:-1])
        return [*without, pack(total, shape)]

    tables = range(len(wiring.counted))
    packed = progress.track(map_shards(count, tables), "Counting", len(tables))
    return [Tables.join(column) for column in zip(*packed, strict=True)]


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
