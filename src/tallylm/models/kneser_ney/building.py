"""Between counted levels and the trie, in both directions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, spans
from tallylm.errors import ModelFileError
from tallylm.models.kneser_ney.estimation import Estimate, estimate
from tallylm.models.kneser_ney.trie import (
    LARGE_TALLY,
    START,
    SYMBOL,
    Trie,
    TrieBuilder,
    children_of,
)
from tallylm.parallel import map_shards
from tallylm.tables.ngrams import SYMBOL_BITS, SYMBOL_MASK, Level
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_BITS = np.uint64(SYMBOL_BITS)
_SMALLEST = np.finfo(np.float32).tiny


class Built(NamedTuple):
    trie: Trie
    large_tallies: Array  # those that a node has no room for, level by level
    discounts: list[tuple[float, ...]]


def as_symbols(docs: Documents, tokenizer: Tokenizer) -> Documents:
    """The documents to count, each after `<s>`."""
    starts = docs.offsets[:-1]
    if tokenizer.unit == "stream":
        symbols = np.insert(docs.tokens + 1, starts, START)
        return Documents(symbols, docs.offsets + np.arange(len(docs) + 1), np.ones(len(docs)))
    symbols = docs.tokens + 1
    symbols[starts] = START
    return Documents(symbols, docs.offsets, docs.given)


def build(levels: Sequence[Level], thresholds: Sequence[int], kept_symbols: Array) -> Built:
    """Estimate the model. `kept_symbols` masks those that stay in the vocabulary."""
    kept = [
        kept_symbols,
        *(level.tallies > n for level, n in zip(levels[1:], thresholds[1:], strict=True)),
    ]
    estimates = estimate(levels, kept)
    if any(thresholds):
        levels, estimates = _pruned(levels, estimates, kept)
    builder = TrieBuilder([len(level.keys) for level in levels])

    def fill(index: int) -> Array:
        (keys, tallies, _), (probs, backoffs, _) = levels[index], estimates[index]
        for values in (probs, backoffs):
            np.log10(np.maximum(values, _SMALLEST, out=values), out=values)
        builder.fill(index, keys, tallies, probs, backoffs)
        large: Array = tallies[tallies >= LARGE_TALLY]
        return large

    large = np.concatenate(list(map_shards(fill, range(len(levels)))))
    return Built(builder.trie(), large, [order.discounts for order in estimates])


def _pruned(
    levels: Sequence[Level], estimates: Sequence[Estimate], masks: Sequence[Array]
) -> tuple[list[Level], list[Estimate]]:
    """Thresholds never fall, so an n-gram that stays keeps its context."""
    symbol_ranks, ranks = (
        np.cumsum(masks[0], dtype=np.uint64) - np.uint64(1),
        np.zeros(1, np.uint64),
    )
    new_levels, new_estimates = [], []
    for level, (probs, backoffs, discounts), kept in zip(levels, estimates, masks, strict=True):
        keys = level.keys[kept]
        keys = ranks[keys >> _BITS] << _BITS | symbol_ranks[keys & np.uint64(SYMBOL_MASK)]
        new_levels.append(Level(keys, level.tallies[kept], level.suffixes[:0]))
        new_estimates.append(Estimate(probs[kept], backoffs[kept], discounts))
        ranks = np.cumsum(kept, dtype=np.uint64) - np.uint64(1)
    return new_levels, new_estimates


def counted_levels(trie: Trie, large_tallies: Array, symbols: int) -> list[Level]:
    """The counts that an unpruned trie was built from, with room for `symbols`."""
    levels: list[Level] = []
    for index, suffixes in enumerate(suffix_ranks(trie)):
        tallies = trie.column(index, SYMBOL) >> SYMBOL_BITS
        large = np.flatnonzero(tallies == LARGE_TALLY)
        fits = len(large) <= len(large_tallies) and (suffixes >= 0).all()
        if not (fits and trie.symbols(index).max(initial=0) < trie.sizes[0]):
            raise ModelFileError("the model's counts are damaged, so it cannot be updated")
        tallies[large], large_tallies = np.split(large_tallies, [len(large)])
        if index == 0:
            levels.append(Level.of_symbols(np.pad(tallies, (0, symbols - len(tallies)))))
        else:
            keys = trie.parents(index).astype(np.uint64) << _BITS | trie.symbols(index).view(
                np.uint32
            )
            levels.append(Level(keys, tallies, suffixes))
    return levels


def suffix_ranks(trie: Trie) -> Iterator[Array]:
    """For each level, the rank of each n-gram without its first symbol, or `NO_NODE`."""
    suffixes = np.zeros(trie.sizes[0], np.int32)
    yield suffixes
    for level in range(1, len(trie.layout)):
        symbols = trie.symbols(level)
        suffixes = (
            _children(trie, level - 1, suffixes[trie.parents(level)], symbols)
            if level > 1
            else symbols
        )
        yield suffixes


def _children(trie: Trie, level: int, parents: Array, symbols: Array) -> Array:
    parts = (slice(*span) for span in spans(len(parents), 1 << 18))
    found = map_shards(lambda part: children_of(trie, level, parents[part], symbols[part]), parts)
    return np.concatenate([symbols[:0], *found])
