"""Fitting `ram` to a text, and adding text to a fitted model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._runtime import scratch
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.bench import Network
from tallylm.models.ram.counting import Earlier, TableCounter, Text
from tallylm.models.ram.efforts import Plan
from tallylm.models.ram.fields import extended_traits, token_traits
from tallylm.models.ram.folds import MOST_HELD_OUT, FoldSplit, Lessons, plan_lessons, split_text
from tallylm.models.ram.gate import Gate
from tallylm.models.ram.likeness import Likeness, token_vectors
from tallylm.models.ram.member import Member
from tallylm.models.ram.room import least_counts, within_budget
from tallylm.models.ram.tape import read_tape
from tallylm.models.ram.training import Course, held_out_nats, train_gate
from tallylm.models.ram.tree import Tree, find_hosts, graft, grow_tree
from tallylm.models.ram.vectors import Vectors
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.counts import Counts, KeyShape, rekeyed
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_MOST_PASSES = 3
_GROWTH = 0.25
_FEWEST_TREE_PLACES, _MOST_TREE_PLACES = 2_000, 1 << 22
_HELD_FROM_VECTORS = 0.3
_VECTOR_PASSES, _MOST_VECTOR_TOKENS = 2, 30_000_000
_VECTOR_RATE, _LAST_VECTOR_RATE = 0.06, 0.03


class Fitted(NamedTuple):
    wiring: Wiring
    members: Sequence[Member]
    held_out: dict[str, float] | None
    pruned: dict[str, int]


class Sapling(NamedTuple):
    """A member before its text is counted."""

    split: FoldSplit
    traits: Array
    tree: Tree
    vectors: Vectors
    gate: Gate
    shape: KeyShape
    earlier: Earlier | None = None


def fit_members(text: Text, plan: Plan, seed: int) -> Fitted:
    most = MOST_HELD_OUT
    if plan.wiring.vectors:  # they learn from what the gate does not
        most = min(most, int(_HELD_FROM_VECTORS * len(text.counted)))

    def grow(number: int) -> Sapling:
        split = split_text(text.counted, most, number / len(plan.trees))
        rng = np.random.default_rng([seed, number] if number else seed)
        return plant(text, plan, plan.trees[number], split, rng)

    count = len(plan.trees)
    saplings = list(progress.track(map_shards(grow, range(count)), "Growing trees", count))
    return _learn(text, plan.wiring, saplings, seed)


def plant(
    text: Text, plan: Plan, likeness: Likeness, split: FoldSplit, rng: np.random.Generator
) -> Sapling:
    tokenizer, wiring, tokens = text.tokenizer, plan.wiring, text.docs.tokens
    masses = text.counts + text.stand_ins.sum() * (np.arange(len(tokenizer)) == tokenizer.unknown)
    places = _text_for_tree(split, len(text.counted))
    alike = token_vectors(likeness, tokens, places, masses, tokenizer.pieces, rng)
    tree, vectors = grow_tree(alike, masses, rng), Vectors.none()
    if wiring.vectors:
        counts = np.bincount(tokens[split.rest], minlength=len(tokenizer))
        vectors = Vectors.start(wiring.vectors, tree, alike, counts, rng)
        amount = min(_VECTOR_PASSES * len(split.rest), _MOST_VECTOR_TOKENS)
        read = tokens, text.docs.history()
        vectors = vectors.trained(tree, read, split.rest, amount, _VECTOR_RATE, rng)
    gate = Gate.shaped(wiring.neurons, wiring.hidden).initialised(rng)
    # Eleven spare bits make a false match rare, and leave most entries four bytes long.
    shape = KeyShape.for_symbols(len(tokenizer), max(32, len(text.counted).bit_length() + 11))
    traits = token_traits(tokenizer, tree.codes(), text.counts)
    return Sapling(split, traits, tree, vectors, gate, shape)


def update_members(
    wiring: Wiring, members: Sequence[Member], docs: Documents, tokenizer: Tokenizer, seed: int
) -> Fitted:
    """`tokenizer` has the old tokens first. They keep their codes, so the old counts still hold."""
    known = len(members[0].traits)
    text, hosts = Text.of(docs, tokenizer, known), np.zeros(0, np.int64)
    if len(tokenizer) > known:
        tokens, rng = text.docs.tokens, np.random.default_rng(seed)
        places = scratch.keep(np.arange(0, len(tokens), 1 + len(tokens) // _MOST_TREE_PLACES))
        alike = token_vectors(Likeness(), tokens, places, text.counts, tokenizer.pieces, rng)
        hosts = find_hosts(alike, text.counts, known)
    # A gate misjudges tables much fuller than those it learned on, so it then goes on learning.
    plain = next((n for n in range(len(wiring.counted)) if not wiring.once_within(n)), 0)
    before = members[0].network.tables.unpack(plain).tallies.sum()
    outgrown = len(text.counted) > _GROWTH * before
    split = split_text(text.counted) if outgrown else FoldSplit([], text.counted)

    def regrow(member: Member) -> Sapling:
        traits, (_, _, tables, old_tree, gate, vectors) = member
        tree = old_tree
        if len(hosts):
            tree, old_nodes = graft(tree, hosts)
            traits = extended_traits(traits, tokenizer, hosts)
            vectors = vectors.grafted(hosts, old_nodes)
        moved, old = tree.leaves[old_tree.tokens], tables.shape(0)
        shape = KeyShape.for_symbols(len(tokenizer), old.address_bits)

        def earlier(table: int) -> Counts:
            return rekeyed(tables.unpack(table), old, shape, moved)

        return Sapling(split, traits, tree, vectors, gate.copy(), shape, earlier)

    return _learn(text, wiring, list(map(regrow, members)), seed)


def _text_for_tree(split: FoldSplit, tokens: int) -> Array:
    """A tree that has seen the folds fits them too well, which misleads the gate.

    So it sees none of them where enough text is left, and half otherwise. A tiny text gets a
    tree by frequency alone.
    """
    places = split.rest
    if len(places) < tokens // 2:
        halves = (block[: len(block) // 2] for fold in split.folds for block in fold)
        places = np.concatenate([places, *halves])
    step = 1 + len(places) // _MOST_TREE_PLACES
    places = scratch.keep(scratch.every(scratch.select(places, places > 0), step))
    return places if len(places) >= _FEWEST_TREE_PLACES else places[:0]


def lessons_of(text: Text, blocks: list[Array], tokens: int, rng: np.random.Generator) -> Lessons:
    """What only these blocks have would be unknown to a model fitted on the rest."""
    tokenizer = text.tokenizer
    docs, training, test = plan_lessons(text.docs, blocks, tokenizer.end, tokens, rng)
    own = np.bincount(text.docs.tokens[np.concatenate(blocks)], minlength=len(tokenizer))
    unknown = text.unknowable & (own == text.counts)
    docs = replace(docs, tokens=np.where(unknown[docs.tokens], tokenizer.unknown, docs.tokens))
    return Lessons(docs, training, test)


def _learn(text: Text, wiring: Wiring, saplings: Sequence[Sapling], seed: int) -> Fitted:
    """One member at a time, since counting takes the most memory."""
    raised = [
        _raise(text, wiring, sapling, len(saplings), [seed, number] if number else [seed])
        for number, sapling in enumerate(saplings)
    ]
    nats, tokens = np.sum([tested for _, _, *tested in raised], axis=0).tolist()

    def finish(number: int) -> Member:
        """Now that the gate is done, the vectors may see its text too."""
        member, rng = raised[number][0], np.random.default_rng([seed, number])
        network, amount = member.network, min(len(text.counted), _MOST_VECTOR_TOKENS)
        read, rate = (text.docs.tokens, text.docs.history()), _LAST_VECTOR_RATE
        vectors = network.vectors.trained(network.tree, read, text.counted, amount, rate, rng)
        return member.changed(vectors=vectors)

    members = [member for member, *_ in raised]
    if wiring.vectors:
        members = list(map_shards(finish, range(len(members))))
    held_out = {"cross_entropy": nats / tokens, "tokens": int(tokens)} if tokens else None
    return Fitted(wiring, members, held_out, least_counts(pruned for _, pruned, *_ in raised))


def _raise(
    text: Text, wiring: Wiring, sapling: Sapling, members: int, seed: list[int]
) -> tuple[Member, dict[str, int], float, int]:
    """Count the text, and train the gate on its folds if it has any. Give its test result too."""
    split, traits, tree, vectors, gate, shape, earlier = sapling
    folds = list(map(np.concatenate, split.folds))
    columns = TableCounter(text, traits, tree, [*folds, split.rest], shape).columns(wiring, earlier)
    (*fold_tables, tables), pruned = within_budget(wiring, columns, members)
    del columns
    network = Network(wiring.taps, wiring.recall, tables, tree, gate, vectors)

    def prepare(fold: int) -> Course:
        budget = min(wiring.lessons, _MOST_PASSES * sum(map(len, folds))) // len(folds)
        rng = np.random.default_rng([*seed, fold])
        docs, training, test = lessons_of(text, split.folds[fold], budget, rng)
        return Course(
            fold_tables[fold], read_tape(docs, wiring, traits, tree, True), training, test
        )

    courses = list(map_shards(prepare, range(len(folds))))
    if courses:
        train_gate(network, courses)
    return Member(traits, network), pruned, *held_out_nats(network, courses)
