"""Building a trie from n-grams that are listed with their scores, in any order."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, frozen, spans
from tallylm.models.kneser_ney.building import keys_and_suffixes
from tallylm.models.kneser_ney.scoring import LN_10, Block, score_tokens
from tallylm.models.kneser_ney.trie import (
    BACKOFF,
    NO_NODE,
    PROB,
    Trie,
    TrieBuilder,
    children_of,
)
from tallylm.parallel import map_shards
from tallylm.tables.ngrams import SYMBOL_BITS
from tallylm.text.tokenizers import NO_TOKEN


class Ngrams(NamedTuple):
    symbols: Array  # a row for each n-gram
    probs: Array
    backoffs: Array

    @classmethod
    def none(cls, order: int) -> "Ngrams":
        return cls(np.zeros((0, order), np.int32), *np.zeros((2, 0), np.float32))


def with_every_suffix(trie: Trie) -> Trie:
    """The same scores from a trie that lacks no suffix. KenLM refuses a file that lacks many."""
    if all((ranks != NO_NODE).all() for _, ranks in keys_and_suffixes(trie)):
        return trie
    orders, symbols = [], np.zeros((trie.sizes[0], 0), np.int32)
    for level, size in enumerate(trie.sizes):
        symbols = np.column_stack(
            [symbols[trie.parents(level)] if level else symbols, trie.symbols(level)]
        )
        last = level == len(trie.sizes) - 1
        backoffs = np.zeros(size, np.float32) if last else trie.column(level, BACKOFF)
        orders.append([Ngrams(symbols, trie.column(level, PROB), backoffs)])
    return build_trie(orders, suffixes=True)


def build_trie(orders: list[list[Ngrams]], suffixes: bool = False) -> Trie:
    """Missing prefixes, and `suffixes` if asked, get the scores that backing off gives."""
    added = [np.zeros((0, order), np.int32) for order in range(1, len(orders) + 1)]
    while True:
        builder = TrieBuilder([sum(len(part.probs) for part in parts) for parts in orders])
        for level, parts in enumerate(orders):
            trie = builder.trie()
            parents = list(map_shards(partial(_find_parents, trie), parts))
            orphans = [
                part.symbols[own == NO_NODE, :-1] for part, own in zip(parts, parents, strict=True)
            ]
            if suffixes and level:
                ends = [part.symbols[:, 1:] for part in parts]
                orphans += [end[_find_nodes(trie, end) == NO_NODE] for end in ends]
            if any(map(len, orphans)):
                missing = np.unique(np.concatenate(orphans), axis=0)
                added[level - 1] = np.concatenate([added[level - 1], missing])
                orders[level - 1].append(Ngrams(missing, *np.zeros((2, len(missing)), np.float32)))
                break
            _fill_level(builder, level, parts, parents)
        else:
            trie = builder.trie()
            for level, missing in enumerate(added):
                if len(missing):
                    _score_added(trie, builder.nodes, level, missing)
            return trie


def _find_nodes(trie: Trie, symbols: Array) -> Array:
    nodes = symbols[:, 0]
    for level in range(1, symbols.shape[1]):
        nodes = children_of(trie, level, nodes, symbols[:, level])
    return nodes


def _find_parents(trie: Trie, part: Ngrams) -> Array:
    prefixes = part.symbols[:, :-1]
    return _find_nodes(trie, prefixes) if prefixes.size else np.zeros(len(prefixes), np.int32)


def _fill_level(
    builder: TrieBuilder, level: int, parts: Sequence[Ngrams], parents: list[Array]
) -> None:
    """Group the n-grams by parent. Within a row they keep the file's order."""
    parts = [Ngrams.none(level + 1), *parts]
    places = np.concatenate([np.zeros(0, np.int32), *parents]).astype(np.uint64) << np.uint64(32)
    places |= np.arange(len(places), dtype=np.uint64)
    places.sort()
    # One row of three words for each n-gram, so that gathering it is one cache miss.
    rows = np.concatenate(
        [np.column_stack([s[:, -1], p.view(np.int32), b.view(np.int32)]) for s, p, b in parts]
    )
    floats = np.empty((2, len(rows)), np.int32)

    def gather(span: tuple[int, int]) -> None:
        part = slice(*span)
        chosen = rows.take((places[part] & np.uint64(0xFFFFFFFF)).view(np.int64), axis=0)
        floats[:, part] = chosen[:, 1:].T
        rows_of_parents = places[part] >> np.uint64(32) << np.uint64(SYMBOL_BITS)
        places[part] = rows_of_parents | chosen[:, 0].astype(np.uint64)

    list(map_shards(gather, spans(len(rows), 1 << 16)))
    builder.fill(level, places, np.zeros(len(rows), np.uint32), *floats.view(np.float32))


def _score_added(trie: Trie, writable: Trie, level: int, ngrams: Array) -> None:
    """Each gets its context's back-off plus the score of its suffix."""
    tokens = frozen(ngrams[:, 1:] - 1, np.int32).ravel()
    offsets, logs = frozen(np.arange(len(ngrams) + 1) * level, np.int64), np.empty(len(tokens))
    score_tokens(trie, tokens, offsets, NO_TOKEN, 0, Block.for_trie(trie), logs)
    backoffs = trie.column(level - 1, BACKOFF)[_find_nodes(trie, ngrams[:, :-1])]
    writable.column(level, PROB)[_find_nodes(trie, ngrams)] = (
        backoffs + logs[level - 1 :: level] / LN_10
    )
