"""Fitting `ram` to a text, and adding text to a fitted model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._runtime import scratch
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.counting import Earlier, TableCounter, Text
from tallylm.models.ram.efforts import Plan
from tallylm.models.ram.fields import extended_traits, token_traits
from tallylm.models.ram.folds import (
    MOST_HELD_OUT,
    FoldSample,
    FoldSplit,
    draw_sample,
    split_text,
    with_unseen_characters,
)
from tallylm.models.ram.member import Member
from tallylm.models.ram.memory import index_within_budget, least_counts, within_budget
from tallylm.models.ram.mixer import Mixer
from tallylm.models.ram.network import Network
from tallylm.models.ram.neurons.vectors import Vectors
from tallylm.models.ram.similarity import Similarity, token_vectors
from tallylm.models.ram.text_index import TextIndex
from tallylm.models.ram.training import FoldData, held_out_nats, train_mixers
from tallylm.models.ram.tree import Tree, add_leaves, build_tree, find_hosts
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.counts import Counts, KeyShape, rekeyed
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_MOST_PASSES = 4
_FOLDS_WITH_UNSEEN = 2
_GROWTH = 0.25
_FEWEST_TREE_POSITIONS, _MOST_TREE_POSITIONS = 2_000, 1 << 22
_HELD_FROM_VECTORS = 0.3
_VECTOR_PASSES, _MOST_VECTOR_TOKENS = 2, 30_000_000
_VECTOR_RATE, _LAST_VECTOR_RATE = 0.06, 0.03


class Fitted(NamedTuple):
    wiring: Wiring
    members: Sequence[Member]
    held_out: dict[str, float] | None
    pruned: dict[str, int]


class InitialParameters(NamedTuple):
    """A member before its text is counted."""

    split: FoldSplit
    traits: Array
    tree: Tree
    vectors: Vectors
    mixer: Mixer
    plain_mixer: Mixer
    shape: KeyShape
    earlier: Earlier | None = None


def fit_members(text: Text, plan: Plan, seed: int) -> Fitted:
    most = MOST_HELD_OUT
    if plan.wiring.vectors:  # they learn from what the mixer does not
        most = min(most, int(_HELD_FROM_VECTORS * len(text.counted)))

    def start(number: int) -> InitialParameters:
        split = split_text(text.counted, most, number / len(plan.trees))
        rng = np.random.default_rng([seed, number] if number else seed)
        return initialise(text, plan, plan.trees[number], split, rng)

    count = len(plan.trees)
    initials = list(progress.track(map_shards(start, range(count)), "Growing trees", count))
    index = index_within_budget(text, plan.wiring)
    return _learn(text, plan.wiring, initials, index, seed)


def initialise(
    text: Text, plan: Plan, similarity: Similarity, split: FoldSplit, rng: np.random.Generator
) -> InitialParameters:
    tokenizer, wiring, tokens = text.tokenizer, plan.wiring, text.docs.tokens
    masses = text.counts + text.stand_ins.sum() * (np.arange(len(tokenizer)) == tokenizer.unknown)
    positions = _text_for_tree(split, len(text.counted))
    alike = token_vectors(similarity, tokens, positions, masses, tokenizer.pieces, rng)
    tree, vectors = build_tree(alike, masses, rng), Vectors.none()
    if wiring.vectors:
        counts = np.bincount(tokens[split.rest], minlength=len(tokenizer))
        vectors = Vectors.start(wiring.vectors, tree, alike, counts, rng)
        amount = min(_VECTOR_PASSES * len(split.rest), _MOST_VECTOR_TOKENS)
        read = tokens, text.docs.history()
        vectors = vectors.trained(tree, read, split.rest, amount, _VECTOR_RATE, rng)
    mixer, plain = (wiring.mixer(recency).initialised(rng) for recency in (True, False))
    # Eight spare bits make a false match rare, and leave most entries four bytes long.
    shape = KeyShape.for_symbols(len(tokenizer), max(29, len(text.counted).bit_length() + 8))
    traits = token_traits(tokenizer, tree.codes(), text.counts)
    return InitialParameters(split, traits, tree, vectors, mixer, plain, shape)


def update_members(
    wiring: Wiring, members: Sequence[Member], docs: Documents, tokenizer: Tokenizer, seed: int
) -> Fitted:
    """`tokenizer` has the old tokens first. They keep their codes, so the old counts still hold."""
    known = len(members[0].traits)
    text, hosts = Text.of(docs, tokenizer, known), np.zeros(0, np.int64)
    if len(tokenizer) > known:
        tokens, rng = text.docs.tokens, np.random.default_rng(seed)
        positions = scratch.keep(np.arange(0, len(tokens), 1 + len(tokens) // _MOST_TREE_POSITIONS))
        alike = token_vectors(Similarity(), tokens, positions, text.counts, tokenizer.pieces, rng)
        hosts = find_hosts(alike, text.counts, known)
    # A mixer misjudges tables much fuller than those it learned on, so it then goes on learning.
    index, tables = members[0].network.text_index, members[0].network.tables
    before = index.size or max(tables.unpack(n).tallies.sum() for n in range(len(wiring.counted)))
    outgrown = len(text.counted) > _GROWTH * before
    split = split_text(text.counted) if outgrown else FoldSplit([], text.counted)

    def resume(member: Member) -> InitialParameters:
        traits, network, plain = member
        tables, vectors, tree, old_tree = network.tables, network.vectors, *[network.tree] * 2
        if len(hosts):
            tree, old_nodes = add_leaves(tree, hosts)
            traits = extended_traits(traits, tokenizer, hosts)
            vectors = vectors.extended(hosts, old_nodes)
        moved, old = tree.leaves[old_tree.tokens], tables.shape(0)
        shape = KeyShape.for_symbols(len(tokenizer), old.address_bits)

        def earlier(table: int) -> Counts:
            return rekeyed(tables.unpack(table), old, shape, moved)

        mixers = network.mixer.copy(), plain.copy()
        return InitialParameters(split, traits, tree, vectors, *mixers, shape, earlier)

    index = index_within_budget(text, wiring, index)
    return _learn(text, wiring, list(map(resume, members)), index, seed)


def _text_for_tree(split: FoldSplit, tokens: int) -> Array:
    """A tree that has seen the folds fits them too well, which misleads the mixer.

    So it sees none of them where enough text is left, and half otherwise. A tiny text gets a
    tree by frequency alone.
    """
    positions = split.rest
    if len(positions) < tokens // 2:
        halves = (block[: len(block) // 2] for fold in split.folds for block in fold)
        positions = np.concatenate([positions, *halves])
    step = 1 + len(positions) // _MOST_TREE_POSITIONS
    positions = scratch.keep(scratch.every(scratch.select(positions, positions > 0), step))
    return positions if len(positions) >= _FEWEST_TREE_POSITIONS else positions[:0]


def fold_sample(
    text: Text, blocks: list[Array], tokens: int, rng: np.random.Generator
) -> FoldSample:
    """What only these blocks have would be unknown to a model fitted on the rest."""
    tokenizer = text.tokenizer
    docs, training, test = draw_sample(text.docs, blocks, tokenizer.end, tokens, rng)
    in_blocks = np.bincount(text.docs.tokens[np.concatenate(blocks)], minlength=len(tokenizer))
    unknown = text.unknowable & (in_blocks == text.counts)
    docs = replace(docs, tokens=np.where(unknown[docs.tokens], tokenizer.unknown, docs.tokens))
    return FoldSample(docs, training, test)


def _learn(
    text: Text, wiring: Wiring, initials: Sequence[InitialParameters], index: TextIndex, seed: int
) -> Fitted:
    """One member at a time, since counting takes the most memory."""
    results = [
        _fit_member(
            text, wiring, initial, index, len(initials), [seed, number] if number else [seed]
        )
        for number, initial in enumerate(initials)
    ]
    nats, tokens = np.sum([tested for _, _, *tested in results], axis=0).tolist()

    def finish(number: int) -> Member:
        """Now that the mixer is done, the vectors may see its text too."""
        member, rng = results[number][0], np.random.default_rng([seed, number])
        network, amount = member.network, min(len(text.counted), _MOST_VECTOR_TOKENS)
        read, rate = (text.docs.tokens, text.docs.history()), _LAST_VECTOR_RATE
        vectors = network.vectors.trained(network.tree, read, text.counted, amount, rate, rng)
        return member.changed(vectors=vectors.rounded())

    members = [member for member, *_ in results]
    if wiring.vectors:
        members = list(map_shards(finish, range(len(members))))
    held_out = {"cross_entropy": nats / tokens, "tokens": int(tokens)} if tokens else None
    return Fitted(wiring, members, held_out, least_counts(pruned for _, pruned, *_ in results))


def _fit_member(
    text: Text,
    wiring: Wiring,
    initial: InitialParameters,
    index: TextIndex,
    members: int,
    seed: list[int],
) -> tuple[Member, dict[str, int], float, int]:
    """Count the text, and train the mixers on its folds if it has any. Give the test result too."""
    split, traits, tree, vectors, mixer, plain, shape, earlier = initial
    folds = list(map(np.concatenate, split.folds))
    columns = TableCounter(text, traits, tree, [*folds, split.rest], shape).columns(wiring, earlier)
    (*fold_tables, tables), pruned = within_budget(wiring, columns, members, index.nbytes)
    del columns
    network = Network(wiring.taps, tables, vectors, index, wiring.recall, tree, mixer)
    member = Member(traits, network, plain)

    def prepare(fold: int) -> list[FoldData]:
        budget = min(2 * wiring.lessons, _MOST_PASSES * sum(map(len, folds))) // len(folds)
        rng, blocks = np.random.default_rng([*seed, fold]), split.folds[fold]
        sample = fold_sample(text, blocks, budget, rng)
        # The indexed text ends with the counted tokens.
        starts = np.searchsorted(text.counted, [block[0] for block in blocks])
        starts += index.size - len(text.counted)
        others = index.without(np.column_stack([starts, starts + list(map(len, blocks))]))
        samples = [
            sample,
            fold < _FOLDS_WITH_UNSEEN and with_unseen_characters(sample, text.tokenizer, rng),
        ]
        read = member.changed(text_index=others).read
        return [
            FoldData(fold_tables[fold], read(each.docs, wiring), each) for each in samples if each
        ]

    prepared = list(map_shards(prepare, range(len(folds))))
    data, unseen = [each[0] for each in prepared], [x for each in prepared for x in each[1:]]
    if data:
        train_mixers(network, member.without_recency().network, data, unseen, wiring.lessons)
    return member, pruned, *held_out_nats(network, data)
