"""Labelled texts, shuffled and encoded for training a block at a time.

A block stores each token's features once, and each text as a list of units. Blocks stand alone, so
they are made on any thread or worker, and read from disk in order if memory is short.
"""

import string
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from tallylm._base.arrays import Array, offsets_of, ranges
from tallylm._kernels.hashing import map_setdefault, new_map, prefetch_slot
from tallylm._kernels.jit import int64, kernel
from tallylm._kernels.memory import read, write
from tallylm._runtime import scratch
from tallylm.models.classifier.features import (
    ENDING_PAIR,
    FEATURES_FOR_A_BYTE,
    LABEL_BITS,
    SHAPE_PAIR,
    TOKEN,
    WORD_PAIR,
    Reader,
    count_pairs,
    count_tokens,
    damped,
    fill_facts,
    fill_features,
    find_tokens,
    kinds_of,
    span_of,
)
from tallylm.tables.counts import Counts
from tallylm.text.documents import Texts

_BLOCK_BYTES = 1 << 20
_LOWER_CASE = bytes(range(256)).lower()
_NOT_LETTERS = (string.punctuation + string.whitespace).encode()
_TALLY_BITS = np.uint64(22)


class Ragged(NamedTuple):
    """List `i` is `values[offsets[i]:offsets[i + 1]]`."""

    offsets: Array  # int64[lists + 1]
    values: Array

    def take(self, chosen: Array) -> "Ragged":
        sizes = self.offsets[chosen + 1] - self.offsets[chosen]
        return Ragged(offsets_of(sizes), self.values[ranges(self.offsets[chosen], sizes)])

    def owners(self) -> Array:
        """The list that each value is in."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


class Examples(NamedTuple):
    """Texts with their labels."""

    texts: Texts
    labels: Ragged  # of int32
    ranks: Array  # float64[texts]: from 0 to 1 by a hash, so that equal texts share a fold


class Block(NamedTuple):
    """Some texts as one view reads them: content or style. Features are numbered in the block."""

    text_offsets: Array  # int64[texts + 1]
    units: Array  # int32: those of each text
    values: Array  # float32: what each of them counts as there
    unit_offsets: Array  # int32[units + 1]
    features: Array  # int32: those of each unit


class Encoded(NamedTuple):
    block: Block
    addresses: Array  # uint64[features], rising
    counts: Counts  # of each address with each label


class Tokens(NamedTuple):
    """The tokens of a block."""

    addresses: Array
    counts: Array  # the texts that have each
    spellings: Texts


class EncodedBlock(NamedTuple):
    labels: Ragged
    ranks: Array
    lengths: Array  # int64[texts]: the distinct tokens, which repetition cannot add to
    views: tuple[Encoded, Encoded]
    tokens: Tokens


class ShuffledExamples:
    """Examples in an order that depends on the seed and on their content alone."""

    def __init__(self, batches: Iterable[tuple[Texts, Ragged]], seed: int) -> None:
        data, sizes, labels, label_counts, hashes = ([] for _ in range(5))
        for texts, ids in batches:
            pieces = list(map(bytes.strip, texts))
            digests = [_digest(piece, int(seed) % 2**64) for piece in pieces]
            hashes.append(scratch.keep(np.array(digests, np.uint64)))
            data.append(scratch.keep(np.frombuffer(b"".join(pieces), np.uint8)))
            sizes.append(scratch.keep(np.fromiter(map(len, pieces), np.int64, len(pieces))))
            labels.append(scratch.keep(ids.values))
            label_counts.append(scratch.keep(np.diff(ids.offsets)))
        self._offsets = _offsets(sizes)
        self._data = scratch.concatenate(_spent(data), np.uint8)
        self._hashes = scratch.concatenate(hashes, np.uint64)
        self.labels = Ragged(_offsets(label_counts), scratch.concatenate(labels, np.int32))

    def __len__(self) -> int:
        return len(self._hashes)

    @property
    def size(self) -> int:
        return len(self._data)

    def blocks(self, renumbered: Array) -> Iterator[Examples]:
        """`renumbered` gives each label's final id."""
        data, passes = self._data.data, 1 + len(self) // (1 << 20)
        for low, high in pairwise([*(2**64 * step // passes for step in range(passes + 1))]):
            parts = scratch.slices(len(self))
            rows = np.concatenate([self._rows_between(part, low, high - 1) for part in parts])
            labels = self.labels.take(rows)
            ties = np.bincount(labels.owners(), np.sqrt(2 + renumbered[labels.values]), len(rows))
            rows = rows[np.lexsort((ties, self._hashes[rows]))]
            starts, stops = self._offsets[rows], self._offsets[rows + 1]
            filled = np.cumsum(stops - starts + 16) // _BLOCK_BYTES
            for part in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(filled)) + 1):
                spans = zip(starts[part].tolist(), stops[part].tolist(), strict=True)
                texts = Texts.of_bytes([bytes(data[start:stop]) for start, stop in spans])
                offsets, ids = self.labels.take(rows[part])
                ranks = (self._hashes[rows[part]] % np.uint64(2**32)) / 2**32
                yield Examples(texts, Ragged(offsets, renumbered[ids]), ranks)

    def _rows_between(self, part: slice, low: int, high: int) -> Array:
        hashes = self._hashes[part]
        rows: Array = np.flatnonzero((hashes >= np.uint64(low)) & (hashes <= np.uint64(high)))
        return rows + int(part.start)


def _digest(text: bytes, seed: int) -> int:
    """The low half picks a fold. It ignores case and punctuation, so near copies share one."""
    letters = text.translate(_LOWER_CASE, _NOT_LETTERS)
    whole, rough = (xxhash.xxh3_64_intdigest(each, seed) for each in (text, letters or text))
    return whole >> 32 << 32 | rough >> 32


def _spent(parts: list[Array]) -> Iterator[Array]:
    """Each part, which the list then lets go of."""
    parts.reverse()
    while parts:
        yield parts.pop()


def _offsets(sizes: list[Array]) -> Array:
    offsets = scratch.concatenate([np.zeros(1, np.int64), *sizes], np.int64)
    return np.cumsum(offsets, out=offsets)


def encode(examples: Examples) -> EncodedBlock:
    texts, labels, ranks = examples
    reader, room = Reader.of(texts), 2 * (len(texts.data) // 2 + 2 * len(texts))
    lengths, offsets = np.empty(len(texts), np.int64), np.zeros((2, len(texts) + 1), np.int64)
    addresses, values = np.empty((2, room), np.uint64), np.empty((2, room), np.float32)
    spans = np.empty((room, 2), np.int64)
    _list_units(reader, *texts.arrays[1:], lengths, offsets, addresses, values, spans)
    views = []
    for view in (1, 0):  # content is last, for its tokens are used below
        size = offsets[view, -1]
        units, firsts = _numbered(addresses[view, :size])
        unit_addresses = addresses[view, firsts]
        is_token = kinds_of(unit_addresses) == TOKEN
        unit_spans = spans[firsts] * is_token[:, None]
        unit_offsets, features = _expanded(reader, unit_addresses, unit_spans)
        ids, distinct = _numbered(features)
        order, positions = np.argsort(features[distinct]), np.empty(len(distinct), np.int32)
        positions[order], rising = np.arange(len(order)), features[distinct[order]]
        block = Block(
            offsets[view], units, values[view, :size].copy(), unit_offsets, positions[ids]
        )
        views.append(Encoded(block, rising, _counts(block, rising, labels)))
    seen = np.bincount(units, minlength=len(firsts))
    chosen = np.flatnonzero(is_token)
    tokens = Tokens(unit_addresses[chosen], seen[chosen], Texts(texts.data, *unit_spans[chosen].T))
    return EncodedBlock(labels, ranks, lengths, (views[1], views[0]), tokens)


def _numbered(addresses: Array) -> tuple[Array, Array]:
    """A number for each distinct address, in order of first sight, and where each was seen."""
    ids, firsts = np.empty(len(addresses), np.int32), np.empty(len(addresses) + 1, np.int64)
    return ids, firsts[: _number(addresses, new_map(len(addresses) * 3 // 4 + 1), ids, firsts)]


def _expanded(reader: Reader, addresses: Array, spans: Array) -> tuple[Array, Array]:
    room = FEATURES_FOR_A_BYTE * int((spans[:, 1] - spans[:, 0]).sum()) + 4 * len(addresses)
    offsets, features = np.zeros(len(addresses) + 1, np.int32), np.empty(room, np.uint64)
    _expand(reader, addresses, spans, offsets, features)
    return offsets, features[: offsets[-1]]


def _counts(block: Block, addresses: Array, labels: Ragged) -> Counts:
    """A feature counts once for each distinct unit of a text that has it."""
    order = np.argsort(labels.values, kind="stable")
    texts, ids = labels.owners()[order], labels.values[order]
    sizes = offsets_of(np.diff(block.unit_offsets)[block.units])[block.text_offsets]
    packed = np.empty(int(np.diff(sizes)[texts].sum()), np.uint64)
    by_unit, by_feature = (
        np.zeros((2, n + 1), np.int32) for n in (len(block.units), len(addresses))
    )
    packed = np.sort(packed[: _count(block, texts, ids, by_unit, by_feature, packed)])
    keys, tallies = packed >> _TALLY_BITS, (packed & np.uint64(2**22 - 1)).astype(np.uint32)
    features = (keys >> np.uint64(LABEL_BITS)).view(np.int64)
    return Counts(addresses[features] | keys & np.uint64(2**LABEL_BITS - 1), tallies)


@kernel
def _list_units(
    reader: Reader,
    starts: Array,
    stops: Array,
    lengths: Array,
    offsets: Array,
    addresses: Array,
    values: Array,
    spans: Array,
) -> None:
    for text in range(len(starts)):
        tokens = find_tokens(reader, starts[text], stops[text])
        distinct = lengths[text] = count_tokens(reader, tokens)
        for unit in range(distinct):
            start, stop = span_of(reader, unit)
            fill_facts(reader, start, stop, unit)
            spans[offsets[0, text] + unit, 0], spans[offsets[0, text] + unit, 1] = start, stop
        content = count_pairs(reader, tokens, int64(WORD_PAIR), distinct)
        units = count_pairs(reader, tokens, int64(SHAPE_PAIR), content)
        units = count_pairs(reader, tokens, int64(ENDING_PAIR), units)
        offsets[0, text + 1], offsets[1, text + 1] = offsets[0, text], offsets[1, text]
        for unit in range(units):
            view = int64(unit >= content)
            filled = offsets[view, text + 1]
            addresses[view, filled] = reader.addresses[unit]
            values[view, filled] = damped(reader.counts[unit])
            offsets[view, text + 1] += 1


@kernel
def _number(addresses: Array, slots: Array, ids: Array, firsts: Array) -> int:
    count = 0
    for i in range(len(addresses)):
        prefetch_slot(slots, addresses, i)
        number = map_setdefault(slots, addresses[i], count)
        write(ids, i, number)
        write(firsts, count, i)
        count += number == count
    return count


@kernel
def _expand(
    reader: Reader, addresses: Array, spans: Array, offsets: Array, features: Array
) -> None:
    for unit in range(len(addresses)):
        filled = int64(offsets[unit])
        features[filled], offsets[unit + 1] = addresses[unit], filled + 1
        if spans[unit, 1]:
            start, stop = spans[unit, 0], spans[unit, 1]
            offsets[unit + 1] = fill_features(reader, start, stop, features, filled)


@kernel
def _count(
    block: Block, texts: Array, labels: Array, by_unit: Array, by_feature: Array, packed: Array
) -> int:
    """Write each feature, label and tally as one word. The texts come sorted by label.

    `by_unit` and `by_feature` hold a tally for each, and a list of those that have one.
    """
    units = size = 0
    for i in range(len(texts)):
        for index in range(block.text_offsets[texts[i]], block.text_offsets[texts[i] + 1]):
            unit = read(block.units, index)
            by_unit[1, units] = unit
            units += read(by_unit, unit) == 0
            write(by_unit, unit, read(by_unit, unit) + 1)
        if i + 1 < len(texts) and labels[i + 1] == labels[i]:
            continue
        features = 0
        for unit in by_unit[1, :units]:
            tally, by_unit[0, unit] = by_unit[0, unit], 0
            for index in range(block.unit_offsets[unit], block.unit_offsets[unit + 1]):
                feature = read(block.features, index)
                write(by_feature, by_feature.shape[1] + features, feature)
                features += read(by_feature, feature) == 0
                write(by_feature, feature, read(by_feature, feature) + tally)
        for feature in by_feature[1, :features]:
            key = np.uint64(int64(feature) << LABEL_BITS | labels[i])
            tally, by_feature[0, feature] = min(by_feature[0, feature], 2**22 - 1), 0
            write(packed, size, key << _TALLY_BITS | np.uint64(tally))
            size += 1
        units = 0
    return size
