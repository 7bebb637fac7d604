"""Fitting `ram`: grow the tree, count the tables, and train the gate on held-out folds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tallylm import progress
from tallylm.arrays import Array, spans
from tallylm.models.ram.duplicates import later_copies
from tallylm.models.ram.fields import token_traits
from tallylm.models.ram.folds import Split, plan_lessons, split_text
from tallylm.models.ram.gate import Gate
from tallylm.models.ram.neurons import Network
from tallylm.models.ram.tape import Tape, read_tape
from tallylm.models.ram.training import Course, held_out_loss, train_gate
from tallylm.models.ram.tree import Tree, grow_tree
from tallylm.models.ram.wiring import Wiring, default_wiring
from tallylm.parallel import map_shards
from tallylm.tables.addresses import addresses_of
from tallylm.tables.counts import SHARD_TOKENS, Counts, KeyShape, count_successors, leave_out, merge
from tallylm.tables.packed import Tables, pack
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

_TRAINING_TOKENS = 450_000
_MOST_PASSES = 3
_FEWEST_TREE_PAIRS, _MOST_TREE_PAIRS = 2_000, 1 << 22


def fit_network(
    docs: Documents, tokenizer: Tokenizer, seed: int
) -> tuple[Wiring, Array, Network, dict[str, float] | None]:
    """Return the wiring, the tokens' traits, the network and its held-out loss."""
    rng = np.random.default_rng(seed)
    docs, counted = prepare_text(docs, tokenizer)
    counts = np.bincount(docs.tokens[counted], minlength=len(tokenizer))
    wiring = default_wiring(tokenizer, counts)
    split = split_text(counted)
    rare = stand_ins_for_unknown(tokenizer, counts, np.bincount(docs.tokens, minlength=len(counts)))

    pairs = _text_for_tree(split, len(counted))
    masses = counts + rare.sum() * (np.arange(len(counts)) == tokenizer.unknown)
    tree = grow_tree(docs.tokens[pairs - 1], docs.tokens[pairs], masses, rng)
    traits = token_traits(tokenizer, tree.codes(), counts)

    counter = Counter(
        read_tape(docs, wiring, traits, tree, False), wiring, tree, rare, tokenizer.unknown
    )
    *fold_tables, tables = _count_folds(counter, split, len(counted))
    del counter
    gate = Gate.shaped(wiring.neurons, wiring.hidden).initialised(rng)
    network = Network(wiring.taps, wiring.recall, tables, tree, gate)
    budget = min(_TRAINING_TOKENS, _MOST_PASSES * len(counted)) // len(split.folds)

    def prepare(fold: int) -> Course:
        blocks, own_rng = split.folds[fold], np.random.default_rng([seed, fold])
        text, training, test = plan_lessons(docs, blocks, tokenizer.end, budget, own_rng)
        if rare.any():  # what only this fold has would be unknown to a model fitted on the rest
            new = counts == np.bincount(docs.tokens[np.concatenate(blocks)], minlength=len(counts))
            new[tokenizer.end] = False
            text = replace(text, tokens=np.where(new[text.tokens], tokenizer.unknown, text.tokens))
        return Course(
            fold_tables[fold], read_tape(text, wiring, traits, tree, True), training, test
        )

    courses = list(map_shards(prepare, range(len(split.folds))))
    train_gate(network, courses)
    return wiring, traits, network, held_out_loss(network, courses)


def prepare_text(docs: Documents, tokenizer: Tokenizer) -> tuple[Documents, Array]:
    """The documents as they are counted, and the positions of the tokens that count."""
    if tokenizer.unit == "stream" and len(docs) > 1:
        # Separate texts show how a line starts and ends, which `score` will ask of the model.
        docs = docs.as_lines(tokenizer.end)
    predicted = np.flatnonzero(docs.predicted())
    copied = later_copies(docs.tokens[predicted], tokenizer.pieces.sizes, tokenizer.end)
    return docs, predicted[~copied]


def _text_for_tree(split: Split, tokens: int) -> Array:
    """A tree that has seen the folds fits them too well, which misleads the gate.

    So it sees none of them where enough text is left, and half otherwise. A tiny text gets a
    tree by frequency alone.
    """
    places = split.rest
    if len(places) < tokens // 2:
        halves = (block[: len(block) // 2] for fold in split.folds for block in fold)
        places = np.concatenate([places, *halves])
    places = places[places > 0][:: 1 + len(places) // _MOST_TREE_PAIRS]
    return places if len(places) >= _FEWEST_TREE_PAIRS else places[:0]


def stand_ins_for_unknown(tokenizer: Tokenizer, counts: Array, present: Array) -> Array:
    """The tokens seen once, which also count as `<unk>` so that the tables know where it stands.

    There are none if the text spells out `<unk>` itself, or if some token is not `present` in it,
    since the vocabulary then came from elsewhere.
    """
    once: Array = counts == 1
    once[tokenizer.end] = False
    if tokenizer.unknown == NO_TOKEN or counts[tokenizer.unknown] >= once.sum():
        return np.zeros_like(once)
    unseen = present == 0
    unseen[[tokenizer.unknown, tokenizer.end]] = False
    return np.zeros_like(once) if unseen.any() else once


class Counter:
    """Counts parts of one text, a table at a time."""

    def __init__(self, tape: Tape, wiring: Wiring, tree: Tree, rare: Array, unknown: int) -> None:
        self._tape, self._tree, self._rare, self._unknown = tape, tree, rare, unknown
        self.wiring, self.symbols = wiring, len(tree.leaves)

    def shards(self, positions: Array) -> list[tuple[Array, Array]]:
        """Positions, each with the leaf that is counted there."""
        shards = []
        for span in spans(len(positions), SHARD_TOKENS):
            part = positions[slice(*span)]
            tokens = self._tape.tokens[part]
            twice = part[self._rare[tokens]]
            tokens = np.append(tokens, np.full(len(twice), self._unknown))
            shards.append((np.append(part, twice), self._tree.leaves[tokens]))
        return shards

    def count(
        self, table: int, parts: Sequence[list[tuple[Array, Array]]], shape: KeyShape
    ) -> list[Counts]:
        addresses = addresses_of(self.wiring.taps, table, self._tape.fields, self._tape.history)
        return [
            merge(count_successors(addresses, *shard, shape) for shard in part) for part in parts
        ]


def _count_folds(counter: Counter, split: Split, tokens: int) -> list[Tables]:
    """The tables without each fold, then those of all the text."""
    # Eleven spare bits make a false match rare, and leave most entries four bytes long.
    shape = KeyShape.for_symbols(counter.symbols, max(32, tokens.bit_length() + 11))
    parts = [counter.shards(part) for part in (*map(np.concatenate, split.folds), split.rest)]

    def count(table: int) -> list[Tables]:
        counts = counter.count(table, parts, shape)
        total = merge(counts)
        return [
            *(pack(leave_out(total, fold, shape), shape) for fold in counts[:-1]),
            pack(total, shape),
        ]

    tables = range(len(counter.wiring.counted))
    packed = progress.track(map_shards(count, tables), "Counting", len(tables))
    return [Tables.join(column) for column in zip(*packed, strict=True)]
