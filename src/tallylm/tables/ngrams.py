"""Counting n-grams exactly, for models that must be able to list them again.

Here an address is no hash: it is the rank of the context among the n-grams one shorter. Each
shard ranks its own n-grams, and merging maps those ranks to the ranks of the whole.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, offsets_of, spans
from tallylm._base.errors import InputError
from tallylm._kernels.hashing import LOOK_AHEAD
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import choose, prefetch, read, write
from tallylm._runtime import scratch
from tallylm._runtime.budget import MEGABYTE, working_bytes
from tallylm._runtime.parallel import map_anywhere, map_shards, thread_bytes
from tallylm.tables.counts import (
    NO_ADDRESS,
    Counts,
    Taps,
    addresses_of,
    merge,
    ngram,
    shard_spans,
    token_field,
)
from tallylm.text.documents import Documents

SYMBOL_BITS = 24
SYMBOL_MASK = (1 << SYMBOL_BITS) - 1
MAX_NGRAMS = 2**31 - 2  # of one order
_SHARD_BITS = 20
_MERGED_AT_ONCE = 1 << 17
_GATHERED_AT_ONCE = 1 << 18
_MOST_MERGED = 64
_BYTES_FOR_A_RUN = 16 * MEGABYTE  # the pages that stay mapped while it is merged
_SAMPLED = 1 << 16


class Level(NamedTuple):
    """The n-grams of one order. A key is its context's rank, then its last symbol.

    In the end level 1 lists every symbol, seen or not, so that a symbol is its own rank.
    """

    keys: Array  # uint64[n], rising
    tallies: Array  # uint32[n]
    suffixes: Array  # int32[n]: the rank of each n-gram without its first symbol

    @classmethod
    def allocate(cls, size: int) -> "Level":
        return cls(*(scratch.empty(size, kind) for kind in (np.uint64, np.uint32, np.int32)))

    @classmethod
    def of_symbols(cls, size: int, keys: Array, tallies: Array) -> "Level":
        level = cls(np.arange(size, dtype=np.uint64), *(scratch.zeros(size, k) for k in "Ii"))
        level.tallies[keys] = tallies
        return level

    def kept(self) -> "Level":
        return Level(*map(scratch.keep, self))


def count_ngrams(
    docs: Documents, symbols: int, order: int, earlier: list[Level] | None = None
) -> list[Level]:
    """The levels of the n-grams that end in a predicted token, added to any `earlier` ones.

    Counts are exact, so the sizes of shards and merges can follow the memory that there is.
    """
    position_bits = min(_SHARD_BITS, (thread_bytes() // 64).bit_length() - 1)
    shards = -(-len(docs.tokens) // ((1 << position_bits) - order))
    bounds = list(spans(len(docs.tokens), -(-len(docs.tokens) // shards)))
    count = partial(_count_shard, (symbols - 1).bit_length(), order, position_bits)
    counted = map_anywhere(count, (docs.section(*span, order - 1) for span in bounds))
    runs: Iterator[list[Level]] = (
        list(map(Level.kept, run)) for run in progress.track(counted, "Counting", len(bounds))
    )
    widest = min(max(4, working_bytes() // _BYTES_FOR_A_RUN), _MOST_MERGED)
    tiers = max(1, math.ceil(math.log(len(bounds), widest)))
    for _ in range(tiers - 1):
        runs = map(_merge_runs, _groups(runs, math.ceil(len(bounds) ** (1 / tiers))))
    first, *levels = _merge_runs([*runs, *([earlier] if earlier else [])])
    if levels and len(first.keys) < symbols:
        _translate(levels[0], first.keys.astype(np.int32))
    return [Level.of_symbols(symbols, first.keys, first.tallies), *levels]


def estimate_ngrams(docs: Documents, order: int) -> int:
    """About how many different n-grams the text has, from a sample of their hashes."""
    taps, step = Taps.of([ngram(n) for n in range(1, order + 1)]), 1 + len(docs.tokens) // _SAMPLED

    def sample(span: tuple[int, int]) -> Array:
        part = docs.section(*span, order)
        field, history = token_field(part.tokens), part.history()
        hashes = (addresses_of(taps, table, field, history) for table in range(order))
        return np.concatenate([np.unique(keys[keys <= (2**64 - 1) // step]) for keys in hashes])

    sampled = np.concatenate(list(map_shards(sample, shard_spans(len(docs.tokens)))))
    return step * int(np.count_nonzero(np.unique(sampled) != NO_ADDRESS))


def _groups(runs: Iterator[list[Level]], size: int) -> Iterator[list[list[Level]]]:
    while group := list(islice(runs, size)):
        yield group


def _count_shard(symbol_bits: int, order: int, position_bits: int, docs: Documents) -> list[Level]:
    """Sort (context rank, symbol, position) as one 64-bit number, an order at a time."""
    history, levels = docs.history(), []
    # For each position: the rank of the n-gram that ends there, doubled, plus 1 if it counts.
    ranks = docs.predicted().astype(np.int32)
    packed = np.empty(len(ranks), np.uint64)
    for length in range(1, order + 1):
        used = _pack_ngrams(docs.tokens, history, ranks, length, symbol_bits, position_bits, packed)
        packed[:used].sort()
        level = Level(*(np.empty(used, kind) for kind in (np.uint64, np.uint32, np.int32)))
        distinct = _rank_ngrams(packed[:used], symbol_bits, position_bits, ranks, level)
        levels.append(Level(*(column[:distinct] for column in level)).kept())
    return levels


def _merge_runs(runs: list[list[Level]]) -> list[Level]:
    """Merge the levels of several shards, emptying their lists to free memory."""
    if len(runs) == 1:
        return runs[0]
    merged: list[Level] = []
    ranks: list[Array] = []
    while runs[0]:
        levels = [run.pop(0) for run in runs]
        list(map_shards(lambda pair: _translate(*pair), zip(levels, ranks, strict=False)))
        ranks.clear()
        level, ranks = _merge_level(levels)
        merged.append(level.kept())
    return merged


def _merge_level(levels: Sequence[Level]) -> tuple[Level, list[Array]]:
    """Merge ranges of keys side by side. Also return where each part's n-grams went."""
    step = max(1, _MERGED_AT_ONCE // 16)
    samples = np.sort(np.concatenate([scratch.every(level.keys[step:], step) for level in levels]))
    cuts = np.unique(samples[16::16])
    bounds = [[0, *scratch.search_sorted(keys, cuts).tolist(), len(keys)] for keys, _, _ in levels]
    ranks = [scratch.keep(scratch.empty(len(level.keys), np.int32)) for level in levels]

    def slices(piece: int) -> list[slice]:
        return [slice(bound[piece], bound[piece + 1]) for bound in bounds]

    def add(piece: int) -> Counts:
        pairs = zip(levels, slices(piece), strict=True)
        merged = merge(Counts(level.keys[part], level.tallies[part]) for level, part in pairs)
        return Counts(*map(scratch.keep, merged))

    pieces = list(map_shards(add, range(len(cuts) + 1)))
    offsets = offsets_of([len(piece.keys) for piece in pieces])
    if offsets[-1] > MAX_NGRAMS:
        raise InputError(f"the text has more than {MAX_NGRAMS:,} n-grams of one order")
    total = Level.allocate(offsets[-1])

    def copy_piece(piece: int) -> None:
        start, stop = offsets[piece : piece + 2].tolist()
        total.keys[start:stop], total.tallies[start:stop] = pieces[piece]
        for level, moved_to, part in zip(levels, ranks, slices(piece), strict=True):
            _locate(level.keys[part], level.suffixes[part], total, start, stop, moved_to[part])

    list(map_shards(copy_piece, range(len(pieces))))
    return total, ranks


def _translate(level: Level, ranks: Array) -> None:
    """Change a part's ranks of shorter n-grams into the whole's. The order stays as it is."""
    _translate_contexts(level.keys, ranks)
    gather(ranks, level.suffixes, level.suffixes)


@kernel
def _pack_ngrams(
    tokens: Array,
    history: Array,
    ranks: Array,
    length: int,
    symbol_bits: int,
    position_bits: int,
    packed: Array,
) -> int:
    size = 0
    for i in range(len(tokens)):
        key = int64(read(ranks, max(i - 1, 0)) >> 1) << symbol_bits | read(tokens, i)
        write(packed, size, np.uint64(key) << np.uint64(position_bits) | np.uint64(i))
        size += read(history, i) >= length - 1
    return size


@kernel
def _rank_ngrams(
    packed: Array, symbol_bits: int, position_bits: int, ranks: Array, level: Level
) -> int:
    """Fill `level` from the sorted n-grams, and move `ranks` on to it. Return its size."""
    positions = np.uint64((1 << position_bits) - 1)
    rank, tally, previous = -1, 0, -1
    for i in range(len(packed)):
        prefetch(ranks, int64(read(packed, min(i + 2 * LOOK_AHEAD, len(packed) - 1)) & positions))
        key, position = int64(packed[i] >> np.uint64(position_bits)), int64(packed[i] & positions)
        shorter = read(ranks, position)
        rank += key != previous
        tally = tally * (key == previous) + (shorter & 1)
        write(level.keys, rank, key >> symbol_bits << SYMBOL_BITS | key & ((1 << symbol_bits) - 1))
        write(level.tallies, rank, tally)
        write(level.suffixes, rank, shorter >> 1)
        write(ranks, position, rank << 1 | shorter & 1)
        previous = key
    return rank + 1


@kernel
def _translate_contexts(keys: Array, ranks: Array) -> None:
    for i in range(len(keys)):
        key = int64(keys[i])
        keys[i] = int64(read(ranks, key >> SYMBOL_BITS)) << SYMBOL_BITS | key & SYMBOL_MASK


@kernel
def _locate(
    keys: Array, suffixes: Array, total: Level, start: int, stop: int, ranks: Array
) -> None:
    """Find each key in `total.keys[start:stop]`, and give it its suffix there."""
    for i in range(len(keys)):
        key = keys[i]
        while start + 8 < stop and read(total.keys, start + 8) <= key:
            start += 8
        before = 0
        for ahead in range(8):
            before += read(total.keys, min(start + ahead, stop - 1)) < key
        start += before
        ranks[i] = start
        write(total.suffixes, start, suffixes[i])


def windows(size: int, item_bytes: int) -> list[tuple[int, int]]:
    """Cut an array that may not fit in memory into spans, for random access to one at a time."""
    return list(spans(size, thread_bytes() // item_bytes))


def gather(table: Array, indices: Array, out: Array) -> None:
    """`out[:] = table[indices]`, for entries of four bytes.

    `out` may be `indices` if no entry is below its index, since the last window goes first.
    """
    table, out = table.view(np.int32), out.view(np.int32)

    def fill(low: int, high: int, span: tuple[int, int]) -> None:
        _gather(table[low:high], low, indices[slice(*span)], out[slice(*span)])

    for window in reversed(windows(len(table), 4)):
        list(map_shards(partial(fill, *window), spans(len(indices), _GATHERED_AT_ONCE)))


def count_into(table: Array, indices: Array) -> None:
    """Add 1 to `table` at each of the indices."""
    for low, high in windows(len(table), table.itemsize):
        _count_into(table[low:high], low, indices)


@inlined
def _in_window(window: Array, low: int, indices: Array, i: int) -> tuple[int, bool]:
    """Where index `i` falls in the window, or 0 if it is outside."""
    position = int64(read(indices, min(i, len(indices) - 1))) - low
    inside = (position >= 0) & (position < len(window))
    return choose(inside, position, 0), inside


@kernel
def _gather(window: Array, low: int, indices: Array, out: Array) -> None:
    for i in range(len(indices)):
        prefetch(window, _in_window(window, low, indices, i + 2 * LOOK_AHEAD)[0])
        position, inside = _in_window(window, low, indices, i)
        write(out, i, choose(inside, read(window, position), read(out, i)))


@kernel
def _count_into(window: Array, low: int, indices: Array) -> None:
    for i in range(len(indices)):
        prefetch(window, _in_window(window, low, indices, i + 2 * LOOK_AHEAD)[0])
        position, inside = _in_window(window, low, indices, i)
        write(window, position, read(window, position) + inside)
