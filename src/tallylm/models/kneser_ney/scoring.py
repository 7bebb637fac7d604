"""Scoring symbols against the trie, a block at a time and one order after another."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import int64, kernel, subroutine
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
SYMBOLS, STARTS, LENGTHS, _PLACES, _QUERIES, _WANTED, NODES = range(7)


class ScoringBlock(NamedTuple):
    """Working memory. Row `NODES + n` is the node of the n+1 symbols that end at each place."""

    rows: Array
    logs: Array  # log10
    work: Array

    @classmethod
    def for_trie(cls, trie: Trie) -> "ScoringBlock":
        rows = np.zeros((NODES + len(trie.layout), BLOCK), np.int32)
        return cls(rows, np.zeros(BLOCK), np.zeros(4 * BLOCK, np.int64))


@subroutine
def score_block(trie: Trie, block: ScoringBlock, size: int) -> None:
    """Score the first `size` of the row `SYMBOLS`. `STARTS` marks those that have no context.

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
        write(rows, _PLACES * BLOCK + active, i)
        active += (i > 0) & (read(rows, STARTS * BLOCK + i) == 0)

    # Only a place whose context is in the trie can find a longer n-gram, so the list shrinks.
    for level in range(1, len(trie.layout)):
        above, own = (NODES + level - 1) * BLOCK, (NODES + level) * BLOCK
        for i in range(size):
            write(rows, own + i, NO_NODE)
        for slot in range(active):
            keep_rolled()
            i = read(rows, _PLACES * BLOCK + slot)
            write(rows, _QUERIES * BLOCK + slot, read(rows, above + i - 1))
            write(rows, _WANTED * BLOCK + slot, read(rows, i))
        find_children(trie, level, rows[_QUERIES][:active], rows[_WANTED][:active], block.work)
        context_origin = origin
        origin, stride = node_origin(trie, level)
        count, active = active, 0
        for slot in range(count):
            keep_rolled()
            i, node = read(rows, _PLACES * BLOCK + slot), read(rows, _QUERIES * BLOCK + slot)
            found = node != NO_NODE
            backoff = context_origin + 4 * int64(read(rows, above + i - 1)) + BACKOFF
            value = float_at(trie, choose(found, origin + node * stride + PROB, backoff))
            write(logs, i, read(logs, i) * (1 - found) + value)
            write(
                rows, LENGTHS * BLOCK + i, choose(found, level + 1, read(rows, LENGTHS * BLOCK + i))
            )
            write(rows, own + i, node)
            write(rows, _PLACES * BLOCK + active, i + 1)
            active += found & (i + 1 < size) & (read(rows, STARTS * BLOCK + i + 1) == 0)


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
            write(block.rows, STARTS * BLOCK + i, 0)
        while document > 0 and offsets[document - 1] >= first:
            document -= 1
        while offsets[document] < first + size:
            i = offsets[document] - first
            if i >= 0:
                write(block.rows, STARTS * BLOCK + i, 1)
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


@kernel
def find_best_other(
    trie: Trie, best: Array, block: ScoringBlock, first: int, floor: float, logs: Array
) -> None:
    """For the places from `first` on in a scored block, write the natural log of a likelier symbol.

    Where there is none, that is the place's own. Given a `floor` below 0, in log10, it is the
    likeliest symbol or else the floor. Otherwise any likelier one will do.
    """
    rows = block.rows
    for i in range(first, first + len(logs)):
        own = block.logs[i]
        found, passed = max(own, floor) if floor < 0 else own, 0.0
        longest = 0 if i == 0 or rows[STARTS, i] else len(trie.layout) - 1
        for level in range(longest, -1, -1):
            context = int64(rows[NODES + level - 1, i - 1]) if level else 0
            if context != NO_NODE and (floor < 0 or found == own):
                found = _rival(trie, best, block, i, level, longest, passed, found, floor < 0)
                if level:
                    passed += float_at(
                        trie, node_origin(trie, level - 1)[0] + 4 * context + BACKOFF
                    )
        logs[i - first] = found * LN_10


@subroutine
def _rival(
    trie: Trie,
    best: Array,
    block: ScoringBlock,
    i: int,
    level: int,
    longest: int,
    passed: float,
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
        score = float_at(trie, origin + node * stride + PROB) + passed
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


@kernel
def spread_block(trie: Trie, block: ScoringBlock, last: int, unigrams: Array, logs: Array) -> None:
    """Write the natural log of every token after place `last` of a scored block, or after none."""
    levels = len(trie.layout) if last >= 0 else 1
    passed = 0.0
    for level in range(1, levels):
        context = int64(block.rows[NODES + level - 1, last])
        if context != NO_NODE:
            passed += float_at(trie, node_origin(trie, level - 1)[0] + 4 * context + BACKOFF)
    for token in range(len(logs)):
        logs[token] = (unigrams[token] + passed) * LN_10
    for level in range(1, levels):
        context = int64(block.rows[NODES + level - 1, last])
        if context != NO_NODE:
            passed -= float_at(trie, node_origin(trie, level - 1)[0] + 4 * context + BACKOFF)
            origin, stride = node_origin(trie, level)
            start, stop = row_of(trie, level, context)
            for node in range(stop - 1, start - 1, -1):
                token = int64(read(trie.words, origin + node * stride) & SYMBOL_MASK) - 1
                if 0 <= token < len(logs):
                    logs[token] = (float_at(trie, origin + node * stride + PROB) + passed) * LN_10
