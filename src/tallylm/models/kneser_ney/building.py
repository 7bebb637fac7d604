"""Between counted levels and the trie, in both directions."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tallylm import scratch
from tallylm.arrays import Array
from tallylm.errors import ModelFileError
from tallylm.models.kneser_ney.estimation import Estimate, estimate
from tallylm.models.kneser_ney.trie import (
    LARGE_TALLY,
    NO_NODE,
    START,
    SYMBOL,
    Trie,
    TrieBuilder,
    children_of,
)
from tallylm.parallel import map_shards
from tallylm.tables.ngrams import SYMBOL_BITS, SYMBOL_MASK, Level
from tallylm.tables.windows import windows
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_BITS, _MASK = np.uint64(SYMBOL_BITS), np.uint64(SYMBOL_MASK)
_DAMAGED = "the model's counts are damaged"
_SMALLEST = np.finfo(np.float32).tiny


class Built(NamedTuple):
    trie: Trie
    large_tallies: Array  # those that a node has no room for, level by level
    discounts: list[tuple[float, ...]]


def as_symbols(docs: Documents, tokenizer: Tokenizer) -> Documents:
    """The documents to count, each after `<s>`."""
    starts = docs.offsets[:-1]
    if tokenizer.unit == "stream":
        symbols = scratch.inserted(docs.tokens, starts, START - 1)
        symbols += 1
        return Documents(symbols, docs.offsets + np.arange(len(docs) + 1), np.ones(len(docs)))
    symbols = np.add(docs.tokens, 1, out=scratch.empty(len(docs.tokens), np.int32))
    for chunk in scratch.chunks(starts):
        symbols[chunk] = START
    return Documents(symbols, docs.offsets, docs.given)


def build(levels: list[Level], thresholds: Sequence[int], kept_symbols: Array) -> Built:
    """Estimate the model. `kept_symbols` masks those that stay. The levels are used up."""
    kept = [
        kept_symbols,
        *(_above(own.tallies, n) for own, n in zip(levels[1:], thresholds[1:], strict=True)),
    ]
    estimates = estimate(levels, kept)
    levels[:] = [level._replace(suffixes=np.zeros(0, np.int32)) for level in levels]
    if any(thresholds):
        _prune(levels, estimates, kept)
    del kept
    builder = TrieBuilder([len(level.keys) for level in levels])

    def fill(index: int) -> Array:
        (keys, tallies, _), (probs, backoffs, _) = levels[index], estimates[index]
        for values in (probs, backoffs):
            np.log10(np.maximum(values, _SMALLEST, out=values), out=values)
        builder.fill(index, keys, tallies, probs, backoffs)
        return scratch.select(tallies, _above(tallies, LARGE_TALLY - 1))

    large = np.concatenate(list(map_shards(fill, range(len(levels)))))
    discounts = [order.discounts for order in estimates]
    levels.clear()
    estimates.clear()
    return Built(builder.trie(), large, discounts)


def _above(tallies: Array, threshold: int) -> Array:
    return np.greater(tallies, threshold, out=scratch.empty(len(tallies), np.bool_))


def _prune(levels: list[Level], estimates: list[Estimate], masks: Sequence[Array]) -> None:
    """Thresholds never fall, so an n-gram that stays keeps its context."""
    symbol_ranks, ranks = _ranks_among(masks[0]), np.zeros(1, np.uint64)
    for index, kept in enumerate(masks):
        level, (probs, backoffs, discounts) = levels[index], estimates[index]
        columns = (level.keys, level.tallies, probs, backoffs)
        keys, tallies, probs, backoffs = (scratch.select(column, kept) for column in columns)
        for chunk in scratch.chunks(keys):
            chunk[:] = ranks[chunk >> _BITS] << _BITS | symbol_ranks[chunk & _MASK]
        levels[index] = Level(keys, tallies, level.suffixes)
        estimates[index], ranks = Estimate(probs, backoffs, discounts), _ranks_among(kept)


def _ranks_among(kept: Array) -> Array:
    ranks, before = scratch.empty(len(kept), np.uint64), 0
    for part in scratch.slices(len(kept)):
        ranks[part] = np.cumsum(kept[part]) - kept[part] + before
        before += int(np.count_nonzero(kept[part]))
    return ranks


def counted_levels(trie: Trie, large_tallies: Array) -> list[Level]:
    """The counts that an unpruned trie was built from."""
    levels: list[Level] = []
    for (keys, suffixes), tallies in zip(
        keys_and_suffixes(trie), tallies_of(trie, large_tallies), strict=True
    ):
        for part in scratch.slices(len(keys)):
            if suffixes[part].min() < 0 or (keys[part] & _MASK).max() >= trie.sizes[0]:
                raise ModelFileError(_DAMAGED)
        levels.append(Level(keys, tallies, suffixes))
    return levels


def tallies_of(trie: Trie, large_tallies: Array) -> Iterator[Array]:
    """For each level, how often each n-gram was seen."""
    for index, size in enumerate(trie.sizes):
        tallies = scratch.empty(size, np.uint32)
        for part in scratch.slices(size):
            own = trie.column(index, SYMBOL)[part] >> SYMBOL_BITS
            large = np.flatnonzero(own == LARGE_TALLY)
            if len(large) > len(large_tallies):
                raise ModelFileError(_DAMAGED)
            own[large], large_tallies = np.split(large_tallies, [len(large)])
            tallies[part] = own
        yield tallies


def keys_and_suffixes(trie: Trie) -> Iterator[tuple[Array, Array]]:
    """For each level, its keys and the rank of each n-gram's suffix, or `NO_NODE`."""
    shorter = np.arange(trie.sizes[0], dtype=np.uint64), np.zeros(trie.sizes[0], np.int32)
    yield shorter
    for level in range(1, len(trie.layout)):
        keys = trie.keys(level)
        own = keys, scratch.full(len(keys), NO_NODE, np.int32)
        # A pass looks only at the rows that lie in one window of the level above.
        cuts = [int(shorter[0][low] >> _BITS) for low, _ in windows(len(shorter[0]), 32)]
        for rows in pairwise([0, *cuts[1:], 2**31] if level > 1 else [0, 1]):
            find = partial(_find_suffixes, trie, level, shorter[1], *own, rows)
            list(map_shards(find, scratch.slices(len(keys))))
        yield (shorter := own)


def _find_suffixes(
    trie: Trie,
    level: int,
    shorter: Array,
    keys: Array,
    suffixes: Array,
    rows: tuple[int, int],
    part: slice,
) -> None:
    parents, symbols = shorter[keys[part] >> _BITS], keys[part] & _MASK
    inside = np.flatnonzero((rows[0] <= parents) & (parents < rows[1]))
    found = children_of(trie, level - 1, parents[inside], symbols[inside]) if level > 1 else symbols
    suffixes[part][inside] = found
