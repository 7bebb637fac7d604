"""Scoring texts with a fitted table.

A common token has a record with the sum of its features' rows, so it costs one look-up. The other
tokens' features, and the pairs, wait in a queue so that their look-ups overlap.
"""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.bfloat16 import high_half
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.lanes import WIDTH, splat, store
from tallylm._kernels.memory import choose, keep_rolled, prefetch, read, write
from tallylm.models.classifier.features import (
    ENDING_PAIR,
    FACTS,
    MOST_FEATURES,
    SHAPE_PAIR,
    WORD_PAIR,
    Reader,
    count_pairs,
    count_tokens,
    damped,
    fill_facts,
    fill_features,
    find_tokens,
    span_of,
)
from tallylm.models.classifier.rows import (
    SPARE,
    Listed,
    add_dense_rows,
    list_row,
    longest_sparse_row,
    padded,
)
from tallylm.tables.perfect import slot_of

# A cell is a check of its address, where its row starts, the row's size, and its feature's scale.
CHECK_SHIFT, START_SHIFT, SIZE_SHIFT = 49, 23, 9
DENSE = (1 << START_SHIFT - SIZE_SHIFT) - 1  # in place of a size
SCALE_STEPS = 24
# A record is a check of its token's address, its facts, its two masses and then its row.
_FACTS, _MASSES, RECORD_HEAD = 1, 1 + FACTS, 2 + FACTS  # in words of 32 bits
KNOWN, UNKNOWN = range(2)
_LEAST_TRUST = 1e-3  # above 0, so that the labels keep their order
_QUEUE = 256


class Table(NamedTuple):
    """Weights are bfloat16, since look-ups wait on memory. Slots come from a perfect hash."""

    labels: int
    is_binary: bool  # a cell then holds the second label's lead, in place of a row's start
    reads_pairs: bool
    reads_style: bool
    pilots: Array
    cells: Array  # uint64[slots]
    weights: Array  # uint16: the dense rows, and `SPARE` more
    entries: Array  # uint32: those of the other rows, each a weight << 16 | its label
    token_pilots: Array
    records: Array  # uint32[slots + SPARE, record_words(labels)]
    record_halves: Array  # uint16: the same memory


def record_words(labels: int) -> int:
    return RECORD_HEAD + (labels + 1) // 2


class Output(NamedTuple):
    """What turns a text's sums into logits. The squared length of a vector is its mass."""

    unknown_masses: Array  # float32[views]: what an unknown feature adds to a mass
    pivots: Array  # float32[views]: what every text adds to it
    biases: Array  # float32[labels]
    slopes: Array  # float32[labels]
    lengths: Array  # float32[2]: the range of log(1 + distinct tokens) that the slopes hold for
    usual_known: Array  # float32[1]: few held-out texts had a lower share of known mass


class Sums(NamedTuple):
    """Of one text, for content and for style."""

    scores: Array  # float32[2, padded(labels)]
    masses: Array  # float32[3, 2]: known and unknown; word pairs add theirs to a spare third row
    factors: Array  # float32[2]: what the scores are multiplied by

    @classmethod
    def empty(cls, labels: int) -> "Sums":
        return cls(*(np.zeros(shape, np.float32) for shape in ((2, padded(labels)), (3, 2), 2)))


class Queue(NamedTuple):
    addresses: Array  # uint64
    slots: Array  # int64
    values: Array  # float32
    listed: Listed
    missing: Array  # int32: the units that have no record

    @classmethod
    def empty(cls, labels: int) -> "Queue":
        size = _QUEUE + MOST_FEATURES + SPARE
        addresses, slots, values, missing = (np.empty(size, t) for t in ("u8", "i8", "f4", "i4"))
        listed = Listed.empty(size, size * longest_sparse_row(labels))
        return cls(addresses, slots, values, listed, missing)


def cell_checks(addresses: Array) -> Array:
    return addresses >> np.uint64(19) & np.uint64(2 ** (64 - CHECK_SHIFT) - 1)


def record_checks(addresses: Array) -> Array:
    """Never 0, as a free slot's is."""
    return addresses >> np.uint64(19) & np.uint64(2**32 - 1) | np.uint64(1)


_cell_check, _record_check = inlined(cell_checks), inlined(record_checks)


@inlined
def _flush(table: Table, queue: Queue, size: int, scores: Array, masses: Array) -> int:
    """Add the queued features, and return the queue's new size."""
    for index in range(size):
        slot = slot_of(table.pilots, len(table.cells), read(queue.addresses, index))
        prefetch(table.cells, slot)
        write(queue.slots, index, slot)
    rows, entries, labels = int64(0), int64(0), table.labels
    known = unknown = second = np.float32(0)
    for index in range(size):
        bits, value = read(table.cells, read(queue.slots, index)), read(queue.values, index)
        is_found = bits >> np.uint64(CHECK_SHIFT) == _cell_check(read(queue.addresses, index))
        cell = choose(is_found, int64(bits) & (1 << CHECK_SHIFT) - 1, 0)
        scale = cell & (1 << SIZE_SHIFT) - 1
        known += (value * np.float32(scale)) ** 2
        unknown += value * value * np.float32((1 << SIZE_SHIFT) - scale >> SIZE_SHIFT)  # no branch
        if table.is_binary:
            second += value * high_half(cell >> START_SHIFT - 16)
            continue
        start, length = cell >> START_SHIFT, cell >> SIZE_SHIFT & DENSE
        prefetch(table.weights, choose(length == DENSE, start, 0))
        length = choose(length == DENSE, labels, length)
        rows, entries = list_row(queue.listed, rows, entries, start, length, labels, value)
    scores[1] += second
    listed = queue.listed
    for index in range(min(entries, 2 * SPARE)):
        prefetch(table.entries, read(listed.entries, index))
    add_dense_rows(table.weights, labels, listed, rows, scores)
    for index in range(entries):
        prefetch(table.entries, read(listed.entries, index + 2 * SPARE))
        entry = int64(read(table.entries, read(listed.entries, index)))
        term = read(listed.entry_values, index) * high_half(entry)
        write(scores, entry & 0xFFFF, read(scores, entry & 0xFFFF) + term)
    masses[KNOWN] += known / SCALE_STEPS**2
    masses[UNKNOWN] += unknown
    return 0


@inlined
def _add_pairs(
    table: Table, reader: Reader, queue: Queue, first: int, last: int, scores: Array, masses: Array
) -> None:
    for start in range(first, last, _QUEUE):
        size = min(_QUEUE, last - start)
        for index in range(size):
            write(queue.addresses, index, read(reader.addresses, start + index))
            write(queue.values, index, damped(read(reader.counts, start + index)))
        _flush(table, queue, size, scores, masses)


@inlined
def _add_records(
    table: Table, reader: Reader, queue: Queue, first: int, last: int, scores: Array, masses: Array
) -> int:
    """List the units that have no record in `missing`, and return their number."""
    records, listed = table.records, queue.listed
    slots, width = len(records) - SPARE, records.shape[1]
    for unit in range(first, last):
        record = slot_of(table.token_pilots, slots, read(reader.addresses, unit)) * width
        prefetch(records, record)
        prefetch(records, record + min(width, 17) - 1)
        write(queue.slots, unit - first, record)
    rows, missing, known, unknown = int64(0), 0, np.float32(0), np.float32(0)
    for unit in range(first, last):
        record = read(queue.slots, unit - first)
        is_found = read(records, record) == _record_check(read(reader.addresses, unit))
        for fact in range(FACTS):
            write(reader.facts, unit * FACTS + fact, read(records, record + _FACTS + fact))
        value = damped(read(reader.counts, unit) * is_found)
        both = int64(read(records, record + _MASSES))
        known += value * value * high_half(both << 16)
        unknown += value * value * high_half(both)
        write(listed.starts, rows, 2 * (record + RECORD_HEAD))
        write(listed.values, rows, value)
        write(queue.missing, missing, unit)
        rows, missing = rows + is_found, missing + (not is_found)
    add_dense_rows(table.record_halves, table.labels, listed, rows, scores)
    masses[KNOWN] += known
    masses[UNKNOWN] += unknown
    return missing


@inlined
def _add_tokens(
    table: Table, reader: Reader, queue: Queue, first: int, last: int, scores: Array, masses: Array
) -> None:
    """Also fill in their facts."""
    size = int64(0)
    for run in range(first, last, _QUEUE):
        missing = _add_records(table, reader, queue, run, min(run + _QUEUE, last), scores, masses)
        for unit in queue.missing[:missing]:
            start, stop = span_of(reader, unit)
            if table.reads_pairs | table.reads_style:
                fill_facts(reader, start, stop, unit)
            filled = fill_features(reader, start, stop, queue.addresses, size)
            for index in range(size, filled, WIDTH):
                store(queue.values, index, splat(damped(read(reader.counts, unit))))
            size = filled
            if size >= _QUEUE or unit == queue.missing[missing - 1]:
                size = _flush(table, queue, size, scores, masses)


@inlined
def _pair_kinds(table: Table) -> tuple[int, int]:
    last = ENDING_PAIR if table.reads_style else WORD_PAIR
    return WORD_PAIR if table.reads_pairs else SHAPE_PAIR, last + 1


@inlined
def _clear(sums: Sums) -> None:
    for lane in range(0, sums.scores.size, WIDTH):
        keep_rolled()
        store(sums.scores, lane, splat(0))
    for index in range(4):
        write(sums.masses, index, 0)


@inlined
def _write_logits(output: Output, sums: Sums, tokens: int, logits: Array) -> None:
    trust = np.float32(1)
    for view in range(len(output.pivots)):
        known = sums.masses[view, KNOWN]
        mass = known + sums.masses[view, UNKNOWN] * output.unknown_masses[view]
        if view == 0 and output.usual_known[0] > 0:
            share = known / (mass * output.usual_known[0] + np.float32(1e-9))
            trust = np.float32(max(min(share, np.float32(1)) ** 4, _LEAST_TRUST))
        sums.factors[view] = trust / np.sqrt(mass + output.pivots[view])
    length = min(max(np.log(np.float32(1 + tokens)), output.lengths[0]), output.lengths[1])
    content, style, width = sums.factors[0], sums.factors[1], sums.scores.shape[1]
    for label in range(len(logits)):
        prior = read(output.biases, label) + read(output.slopes, label) * length
        evidence = read(sums.scores, label) * content + read(sums.scores, width + label) * style
        write(logits, label, evidence + prior * trust)


@kernel
def fill_logits(
    table: Table,
    output: Output,
    reader: Reader,
    queue: Queue,
    sums: Sums,
    starts: Array,
    stops: Array,
    logits: Array,
) -> None:
    scores, masses = sums.scores, sums.masses
    for text in range(len(starts)):
        _clear(sums)
        tokens = find_tokens(reader, starts[text], stops[text])
        distinct = count_tokens(reader, tokens)
        _add_tokens(table, reader, queue, int64(0), distinct, scores[0], masses[0])
        for kind in range(*_pair_kinds(table)):
            units, view = count_pairs(reader, tokens, kind, distinct), int64(kind >= SHAPE_PAIR)
            _add_pairs(table, reader, queue, distinct, units, scores[view], masses[2 - view])
        _write_logits(output, sums, distinct, logits[text])


@kernel
def fill_records(
    table: Table,
    reader: Reader,
    queue: Queue,
    sums: Sums,
    starts: Array,
    stops: Array,
    facts: Array,
    rows: Array,
) -> None:
    """Each text is one token. Its row gets its two masses, and then its scores."""
    for token in range(len(starts)):
        _clear(sums)
        fill_facts(reader, starts[token], stops[token], 0)
        size = fill_features(reader, starts[token], stops[token], queue.addresses, int64(0))
        for index in range(size):
            write(queue.values, index, 1)
        _flush(table, queue, size, sums.scores[0], rows[token])
        for label in range(table.labels):
            rows[token, 2 + label] = sums.scores[0, label]
        for fact in range(FACTS):
            facts[token, fact] = reader.facts[0, fact]


@kernel
def share_out(
    table: Table, reader: Reader, queue: Queue, size: int, sums: Sums, sides: Array, shares: Array
) -> int:
    """Split a text's sums among its tokens, each weighed by `sides[label]`. Return their number.

    `shares` is `[tokens + 2, 2]`, by view, with the ends at the ends.
    """
    tokens = find_tokens(reader, int64(0), size)
    distinct, scores, masses = count_tokens(reader, tokens), sums.scores[0], sums.masses[0]
    for kind in range(WORD_PAIR - 1, _pair_kinds(table)[1]):
        if kind == WORD_PAIR and not table.reads_pairs:
            continue
        if kind >= WORD_PAIR:
            count_pairs(reader, tokens, kind, distinct)
        for position in range(tokens + (kind >= WORD_PAIR and tokens > 0)):
            for label in range(len(scores)):
                scores[label] = 0
            if kind < WORD_PAIR:
                unit = int64(reader.token_units[position])
                _add_tokens(table, reader, queue, unit, unit + 1, scores, masses)
            else:
                unit = int64(reader.sequence[position])
                _add_pairs(table, reader, queue, unit, unit + 1, scores, masses)
            share = 0.0
            for label in range(len(sides)):
                share += scores[label] * sides[label] / reader.counts[unit] / 2
            shares[position + (kind < WORD_PAIR), int64(kind >= SHAPE_PAIR)] += share
            shares[position + 1, int64(kind >= SHAPE_PAIR)] += share
    return tokens
