"""Scoring symbols against the trie, a block at a time and one order after another.

Going through a whole block at each order lets the cache misses of its look-ups overlap. Once a
block is scored, its nodes also give the whole distribution, or the likeliest symbol, at a position.
"""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.memory import choose, keep_rolled, prefetch, read, write
from tallylm.models.kneser_ney.trie import (
    BACKOFF,
    CHILDREN,
    NO_NODE,
    PROB,
    START,
    Trie,
    find_children,
    float_at,
    node_origin,
    row_of,
)
from tallylm.tables.ngrams import SYMBOL_MASK

BLOCK = 512
LN_10 = float(np.log(10))
# The rows of `ScoringBlock.rows`. The nodes of each level follow them.
SYMBOLS, _STARTS, LENGTHS, _ACTIVE, _QUERIES, _WANTED, NODES = range(7)


class ScoringBlock(NamedTuple):
    """Working memory. Row `NODES + n` has the node of the n+1 symbols that end at each position."""

    rows: Array  # int32[NODES + levels, BLOCK]
    logs: Array  # float64[BLOCK]: log10 probabilities
    work: Array  # int64[4 * BLOCK]: for `find_children`

    @classmethod
    def for_trie(cls, trie: Trie) -> "ScoringBlock":
        rows = np.zeros((NODES + len(trie.layout), BLOCK), np.int32)
        return cls(rows, np.zeros(BLOCK), np.zeros(4 * BLOCK, np.int64))


@subroutine
def score_block(trie: Trie, block: ScoringBlock, size: int) -> None:
    """Score the first `size` of the row `SYMBOLS`. `_STARTS` marks those that have no context.

    `LENGTHS` gets the length of the n-gram that gave each score.
    """
    rows, logs = block.rows, block.logs
    origin, stride = node_origin(trie, 0)
    for i in range(size):
        keep_rolled()
        prefetch(trie.words, origin + read(rows, i) * stride)
        prefetch(trie.words, origin + (read(rows, i) + 1) * stride + CHILDREN)
    active = 0
    for i in range(size):
        keep_rolled()
        write(logs, i, float_at(trie, origin + read(rows, i) * stride + PROB))
        write(rows, NODES * BLOCK + i, read(rows, i))
        write(rows, LENGTHS * BLOCK + i, 1)
        write(rows, _ACTIVE * BLOCK + active, i)
        active += (i > 0) & (read(rows, _STARTS * BLOCK + i) == 0)

    # Only a context that is in the trie can lead to a longer n-gram, so the active list shrinks.
    for level in range(1, len(trie.layout)):
        above, here = (NODES + level - 1) * BLOCK, (NODES + level) * BLOCK
        for i in range(size):
            write(rows, here + i, NO_NODE)
        for slot in range(active):
            keep_rolled()
            i = read(rows, _ACTIVE * BLOCK + slot)
            write(rows, _QUERIES * BLOCK + slot, read(rows, above + i - 1))
            write(rows, _WANTED * BLOCK + slot, read(rows, i))
        find_children(trie, level, rows[_QUERIES][:active], rows[_WANTED][:active], block.work)
        context_origin = origin
        origin, stride = node_origin(trie, level)
        count, active = active, 0
        for slot in range(count):
            keep_rolled()
            i, node = read(rows, _ACTIVE * BLOCK + slot), read(rows, _QUERIES * BLOCK + slot)
            found = node != NO_NODE
            backoff = context_origin + 4 * int64(read(rows, above + i - 1)) + BACKOFF
            value = float_at(trie, choose(found, origin + node * stride + PROB, backoff))
            write(logs, i, read(logs, i) * (1 - found) + value)
            length = choose(found, level + 1, read(rows, LENGTHS * BLOCK + i))
            write(rows, LENGTHS * BLOCK + i, length)
            write(rows, here + i, node)
            write(rows, _ACTIVE * BLOCK + active, i + 1)
            active += found & (i + 1 < size) & (read(rows, _STARTS * BLOCK + i + 1) == 0)


@kernel
def score_tokens(
    trie: Trie,
    tokens: Array,
    offsets: Array,
    lead: int,
    start: int,
    block: ScoringBlock,
    logs: Array,
) -> int:
    """Write the natural logs of the tokens from `start` on, and return the last block's size.

    The token `lead` stands for `<s>` where it opens a document.
    """
    overlap, stop = len(trie.layout) - 1, start + len(logs)
    document = size = 0
    done = start
    while done < stop:
        first = max(done - overlap, 0)
        size = min(BLOCK, stop - first)
        for i in range(size):
            write(block.rows, i, read(tokens, first + i) + 1)
            write(block.rows, _STARTS * BLOCK + i, 0)
        while document > 0 and offsets[document - 1] >= first:
            document -= 1
        while offsets[document] < first + size:
            i = offsets[document] - first
            if i >= 0:
                write(block.rows, _STARTS * BLOCK + i, 1)
                write(block.rows, i, choose(tokens[first + i] == lead, START, read(block.rows, i)))
            document += 1
        score_block(trie, block, size)
        origin, stride = node_origin(trie, 0)
        opening = float_at(trie, origin + (lead + 1) * stride + PROB)
        for i in range(done - first, size):
            log10 = opening if read(block.rows, i) == START else read(block.logs, i)
            write(logs, first + i - start, log10 * LN_10)
        done = first + size
    return size


@inlined
def _backoff(trie: Trie, level: int, node: int) -> float:
    return float_at(trie, node_origin(trie, level)[0] + 4 * node + BACKOFF)


@kernel
def spread_block(trie: Trie, block: ScoringBlock, last: int, unigrams: Array, logs: Array) -> None:
    """Write every token's natural log after position `last` of a scored block; -1 is no context."""
    levels = len(trie.layout) if last >= 0 else 1
    backed_off = 0.0
    for level in range(1, levels):
        context = int64(block.rows[NODES + level - 1, last])
        if context != NO_NODE:
            backed_off += _backoff(trie, level - 1, context)
    for token in range(len(logs)):
        logs[token] = (unigrams[token] + backed_off) * LN_10
    for level in range(1, levels):
        context = int64(block.rows[NODES + level - 1, last])
        if context != NO_NODE:
            backed_off -= _backoff(trie, level - 1, context)
            origin, stride = node_origin(trie, level)
            start, stop = row_of(trie, level, context)
            for node in range(stop - 1, start - 1, -1):
                token = int64(read(trie.words, origin + node * stride) & SYMBOL_MASK) - 1
                if 0 <= token < len(logs):
                    listed = float_at(trie, origin + node * stride + PROB)
                    logs[token] = (listed + backed_off) * LN_10


@kernel
def find_best_other(
    trie: Trie, best: Array, block: ScoringBlock, first: int, min_log10: float, logs: Array
) -> None:
    """From position `first` of a scored block on, write the natural log of a likelier symbol.

    Where there is none, it is that of the actual symbol. If `min_log10` is below 0, the likeliest
    symbol is sought, down to that bound. Otherwise any likelier one will do. `best` comes from
    `likeliest_children`.
    """
    rows, thorough = block.rows, min_log10 < 0
    for i in range(first, first + len(logs)):
        actual = block.logs[i]
        found, backed_off = max(actual, min_log10) if thorough else actual, 0.0
        longest = 0 if i == 0 or rows[_STARTS, i] else len(trie.layout) - 1
        for level in range(longest, -1, -1):
            context = int64(rows[NODES + level - 1, i - 1]) if level else 0
            if context != NO_NODE and (thorough or found == actual):
                found = _best_at(trie, best, block, i, level, longest, backed_off, found, thorough)
                if level:
                    backed_off += _backoff(trie, level - 1, context)
        logs[i - first] = found * LN_10


@subroutine
def _best_at(
    trie: Trie,
    best: Array,
    block: ScoringBlock,
    i: int,
    level: int,
    longest: int,
    backed_off: float,
    found: float,
    thorough: bool,
) -> float:
    """A score above `found` that this level lists and no longer context overrides, or `found`."""
    rows = block.rows
    origin, stride = node_origin(trie, level)
    start, stop, top = 1, trie.layout[0, 1], int64(best[len(best) - 1])
    if level:
        context = int64(rows[NODES + level - 1, i - 1])
        start, stop = row_of(trie, level, context)
        top = int64(best[node_origin(trie, level - 1)[0] // 4 + context])
    for step in range(stop - start):
        node = start + (top - start + step) % (stop - start)
        score = float_at(trie, origin + node * stride + PROB) + backed_off
        if score > found + 1e-9:
            rows[_WANTED, 0] = read(trie.words, origin + node * stride) & SYMBOL_MASK
            overridden = rows[_WANTED, 0] == START
            for longer in range(level + 1, longest + 1):
                rows[_QUERIES, 0] = rows[NODES + longer - 1, i - 1]
                find_children(trie, longer, rows[_QUERIES][:1], rows[_WANTED][:1], block.work)
                overridden |= rows[_QUERIES, 0] != NO_NODE
            if not overridden:
                found = score
                if step == 0 or not thorough:
                    break
        elif step == 0:
            break
    return found


def likeliest_children(trie: Trie) -> Array:
    """The likeliest child of each node that can have one, then the likeliest unigram."""
    best = np.zeros(trie.layout[-1, 0] // 4 + 1, np.uint32)
    best[-1] = 1 + trie.column(0, PROB)[1:].argmax()
    _find_likeliest(trie, best)
    return best


@kernel
def _find_likeliest(trie: Trie, best: Array) -> None:
    for level in range(1, len(trie.layout)):
        origin, stride = node_origin(trie, level)
        for parent in range(trie.layout[level - 1, 1]):
            start, stop = row_of(trie, level, parent)
            top, highest = start, -np.inf
            for node in range(start, stop):
                keep_rolled()
                prob = float_at(trie, origin + node * stride + PROB)
                top, highest = choose(prob > highest, node, top), max(prob, highest)
            best[node_origin(trie, level - 1)[0] // 4 + parent] = top
