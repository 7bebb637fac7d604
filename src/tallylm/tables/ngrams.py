"""Counting n-grams exactly, for models that must be able to list them again.

Here an address is no hash: it is the rank of the context among the n-grams one shorter. Each
shard ranks its own n-grams, and merging maps those ranks to the ranks of the whole.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, offsets_of, spans
from tallylm.errors import InputError
from tallylm.kernels.hashing import LOOK_AHEAD
from tallylm.kernels.jit import int64, kernel
from tallylm.kernels.memory import prefetch, read, write
from tallylm.parallel import map_shards
from tallylm.tables.counts import Counts, merge
from tallylm.text.documents import Documents

SYMBOL_BITS = 24
SYMBOL_MASK = (1 << SYMBOL_BITS) - 1
MAX_NGRAMS = 2**31 - 2  # of one order
_SHARD_BITS = 20
_MERGED_AT_ONCE = 1 << 17


class Level(NamedTuple):
    """The n-grams of one order. A key is its context's rank, then its last symbol.

    Level 1 lists every symbol, seen or not, so that a symbol is its own rank.
    """

    keys: Array
    tallies: Array
    suffixes: Array  # the rank of each n-gram without its first symbol

    @classmethod
    def of_symbols(cls, tallies: Array) -> "Level":
        keys = np.arange(len(tallies), dtype=np.uint64)
        return cls(keys, tallies.astype(np.uint32), np.zeros(len(tallies), np.int32))


def count_ngrams(
    docs: Documents, symbols: int, order: int, earlier: Sequence[Level] | None = None
) -> list[Level]:
    """The levels of the n-grams that end in a predicted token, added to any `earlier` ones."""
    symbol_bits = (symbols - 1).bit_length()
    # A shard sorts (context rank, symbol, position) as one 64-bit number.
    place_bits = min(_SHARD_BITS, (64 - symbol_bits) // 2, 64 - 2 * symbol_bits)
    shards = -(-len(docs.tokens) // ((1 << place_bits) - order))

    def count(span: tuple[int, int]) -> list[Level]:
        return _count_shard(docs.section(*span, order - 1), symbols, order, place_bits)

    parts = list(map_shards(count, spans(len(docs.tokens), -(-len(docs.tokens) // shards))))
    return _merge_levels([list(earlier), *parts] if earlier else parts)


def _count_shard(docs: Documents, symbols: int, order: int, place_bits: int) -> list[Level]:
    size, symbol_bits = len(docs.tokens), (symbols - 1).bit_length()
    history, predicted = docs.history(), docs.predicted()
    levels = [Level.of_symbols(np.bincount(docs.tokens[predicted], minlength=symbols))]
    # For each place: the rank of the n-gram that ends there, doubled, plus 1 if it counts.
    ranks = docs.tokens << 1 | predicted
    packed = np.empty(size, np.uint64)
    for length in range(2, order + 1):
        used = _pack_ngrams(docs.tokens, history, ranks, length, symbol_bits, place_bits, packed)
        packed[:used].sort()
        level = Level(
            np.empty(used, np.uint64), np.empty(used, np.uint32), np.empty(used, np.int32)
        )
        distinct = _rank_ngrams(packed[:used], symbol_bits, place_bits, ranks, level)
        levels.append(Level(*(column[:distinct] for column in level)))
    return levels


def _merge_levels(parts: list[list[Level]]) -> list[Level]:
    """The parts are used up."""
    if len(parts) == 1:
        return parts[0]
    symbols = merge(Counts(*part.pop(0)[:2]) for part in parts)
    merged = [Level.of_symbols(symbols.tallies)]
    ranks = [np.arange(len(symbols.keys), dtype=np.int32)] * len(parts)
    while parts[0]:
        levels = [part.pop(0) for part in parts]
        list(map_shards(lambda pair: _translate(*pair), zip(levels, ranks, strict=True)))
        level, ranks = _merge_level(levels)
        merged.append(level)
    return merged


def _merge_level(levels: Sequence[Level]) -> tuple[Level, list[Array]]:
    """Merge ranges of keys side by side. Also return where each part's n-grams went."""
    step = max(1, _MERGED_AT_ONCE // 16)
    samples = np.sort(np.concatenate([level.keys[step::step] for level in levels]))
    cuts = np.unique(samples[16::16])
    bounds = [
        np.concatenate([[0], np.searchsorted(keys, cuts), [len(keys)]]) for keys, _, _ in levels
    ]
    ranks = [np.empty(len(level.keys), np.int32) for level in levels]

    def slices(piece: int) -> list[slice]:
        return [slice(bound[piece], bound[piece + 1]) for bound in bounds]

    def add(piece: int) -> Counts:
        pairs = zip(levels, slices(piece), strict=True)
        return merge(Counts(level.keys[part], level.tallies[part]) for level, part in pairs)

    pieces = list(map_shards(add, range(len(cuts) + 1)))
    offsets = offsets_of([len(piece.keys) for piece in pieces])
    if offsets[-1] > MAX_NGRAMS:
        raise InputError(f"the text has more than {MAX_NGRAMS:,} n-grams of one order")
    total = Level(*(np.empty(offsets[-1], column.dtype) for column in levels[0]))

    def place(piece: int) -> None:
        start, stop = offsets[piece : piece + 2].tolist()
        total.keys[start:stop], total.tallies[start:stop] = pieces[piece]
        for level, own, part in zip(levels, ranks, slices(piece), strict=True):
            _locate(level.keys[part], level.suffixes[part], total, start, stop, own[part])

    list(map_shards(place, range(len(pieces))))
    return total, ranks


@kernel
def _pack_ngrams(
    tokens: Array,
    history: Array,
    ranks: Array,
    length: int,
    symbol_bits: int,
    place_bits: int,
    packed: Array,
) -> int:
    size = 0
    for i in range(1, len(tokens)):
        key = int64(read(ranks, i - 1) >> 1) << symbol_bits | read(tokens, i)
        write(packed, size, np.uint64(key) << np.uint64(place_bits) | np.uint64(i))
        size += read(history, i) >= length - 1
    return size


@kernel
def _rank_ngrams(
    packed: Array, symbol_bits: int, place_bits: int, ranks: Array, level: Level
) -> int:
    """Fill `level` from the sorted n-grams, and move `ranks` on to it. Return its size."""
    places = np.uint64((1 << place_bits) - 1)
    rank, tally, previous = -1, 0, -1
    for i in range(len(packed)):
        prefetch(ranks, int64(read(packed, min(i + 2 * LOOK_AHEAD, len(packed) - 1)) & places))
        key, place = int64(packed[i] >> np.uint64(place_bits)), int64(packed[i] & places)
        shorter = read(ranks, place)
        rank += key != previous
        tally = tally * (key == previous) + (shorter & 1)
        write(level.keys, rank, key >> symbol_bits << SYMBOL_BITS | key & ((1 << symbol_bits) - 1))
        write(level.tallies, rank, tally)
        write(level.suffixes, rank, shorter >> 1)
        write(ranks, place, rank << 1 | shorter & 1)
        previous = key
    return rank + 1


@kernel
def _translate(level: Level, ranks: Array) -> None:
    """Change a part's ranks of shorter n-grams into the whole's. The order stays as it is."""
    for i in range(len(level.keys)):
        prefetch(ranks, read(level.suffixes, min(i + 2 * LOOK_AHEAD, len(level.keys) - 1)))
        key = int64(level.keys[i])
        level.keys[i] = int64(read(ranks, key >> SYMBOL_BITS)) << SYMBOL_BITS | key & SYMBOL_MASK
        level.suffixes[i] = read(ranks, level.suffixes[i])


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
