"""Fitting `ram` to a text, and adding text to a fitted model."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.models.ram.counting import Text, count_tables
from tallylm.models.ram.fields import extended_traits, token_traits
from tallylm.models.ram.folds import Split, plan_lessons, split_text
from tallylm.models.ram.gate import Gate
from tallylm.models.ram.neurons import Network
from tallylm.models.ram.tape import read_tape
from tallylm.models.ram.training import Course, held_out_loss, train_gate
from tallylm.models.ram.tree import Tree, find_hosts, graft, grow_tree
from tallylm.models.ram.wiring import Wiring, default_wiring
from tallylm.parallel import map_shards
from tallylm.tables.counts import Counts, KeyShape, rekeyed
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_TRAINING_TOKENS = 450_000
_MOST_PASSES = 3
_GROWTH = 0.25
_FEWEST_TREE_PAIRS, _MOST_TREE_PAIRS = 2_000, 1 << 22


class Fitted(NamedTuple):
    wiring: Wiring
    traits: Array
    network: Network
    held_out: dict[str, float] | None


def fit_network(docs: Documents, tokenizer: Tokenizer, seed: int) -> Fitted:
    rng, text = np.random.default_rng(seed), Text.of(docs, tokenizer)
    wiring, split = default_wiring(tokenizer, text.counts), split_text(text.counted)
    pairs, tokens = _text_for_tree(split, len(text.counted)), text.docs.tokens
    masses = text.counts + text.stand_ins.sum() * (np.arange(len(tokenizer)) == tokenizer.unknown)
    tree = grow_tree(tokens[pairs - 1], tokens[pairs], masses, rng)
    traits = token_traits(tokenizer, tree.codes(), text.counts)
    gate = Gate.shaped(wiring.neurons, wiring.hidden).initialised(rng)
    # Eleven spare bits make a false match rare, and leave most entries four bytes long.
    shape = KeyShape.for_symbols(len(tokenizer), max(32, len(text.counted).bit_length() + 11))
    return _learn(text, split, wiring, traits, tree, gate, shape, None, seed)


def update_network(
    wiring: Wiring,
    traits: Array,
    network: Network,
    docs: Documents,
    tokenizer: Tokenizer,
    seed: int,
) -> Fitted:
    """`tokenizer` has the old tokens first. They keep their codes, so the old counts still hold."""
    known, tree, tables = len(traits), network.tree, network.tables
    text = Text.of(docs, tokenizer, known)
    if len(tokenizer) > known:
        hosts = find_hosts(text.docs.tokens, text.counts, known, np.random.default_rng(seed))
        tree, traits = graft(tree, hosts), extended_traits(traits, tokenizer, hosts)
    moved, old = tree.leaves[network.tree.tokens], tables.shape(0)
    shape = KeyShape.for_symbols(len(tokenizer), old.address_bits)

    def earlier(table: int) -> Counts:
        return rekeyed(tables.unpack(table), old, shape, moved)

    # A gate misjudges tables much fuller than those it learned on, so it then goes on learning.
    outgrown = len(text.counted) > _GROWTH * earlier(0).tallies.sum()
    split = split_text(text.counted) if outgrown else Split([], text.counted)
    return _learn(text, split, wiring, traits, tree, network.gate.copy(), shape, earlier, seed)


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


def _learn(
    text: Text,
    split: Split,
    wiring: Wiring,
    traits: Array,
    tree: Tree,
    gate: Gate,
    shape: KeyShape,
    earlier: Callable[[int], Counts] | None,
    seed: int,
) -> Fitted:
    """Count the text, and train the gate on its folds if it has any."""
    folds, tokenizer = list(map(np.concatenate, split.folds)), text.tokenizer
    *fold_tables, tables = count_tables(
        text, wiring, traits, tree, folds, split.rest, shape, earlier
    )
    network = Network(wiring.taps, wiring.recall, tables, tree, gate)

    def prepare(fold: int) -> Course:
        rng = np.random.default_rng([seed, fold])
        budget = min(_TRAINING_TOKENS, _MOST_PASSES * len(text.counted)) // len(folds)
        docs, training, test = plan_lessons(
            text.docs, split.folds[fold], tokenizer.end, budget, rng
        )
        # What only this fold has would be unknown to a model fitted on the rest.
        own = np.bincount(text.docs.tokens[folds[fold]], minlength=len(tokenizer))
        unknown = text.unknowable & (own == text.counts)
        docs = replace(docs, tokens=np.where(unknown[docs.tokens], tokenizer.unknown, docs.tokens))
        return Course(
            fold_tables[fold], read_tape(docs, wiring, traits, tree, True), training, test
        )

    courses = list(map_shards(prepare, range(len(folds))))
    if courses:
        train_gate(network, courses)
    return Fitted(wiring, traits, network, held_out_loss(network, courses))
