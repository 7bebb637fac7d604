"""A row of weights for each feature, with an entry for each label that the feature was seen with.

A feature that many labels share has a dense row, with every label in order. So thousands of labels
cost little more than their rows' entries, and common features still run as SIMD.
"""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.bfloat16 import load_floats
from tallylm._kernels.integer_lanes import lane_numbers, store_integers
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.lanes import WIDTH, lane_sum, load, splat, store
from tallylm._kernels.memory import choose, keep_rolled, prefetch, read, write
from tallylm.models.classifier.features import KINDS, LABEL_BITS
from tallylm.tables.counts import Counts

MAX_LABELS = (1 << LABEL_BITS) - 1
SPARE = 16  # floats after any array that is read a vector at a time
_RUN = 3 * WIDTH  # labels that are summed in registers at once
_LABEL_MASK = np.uint64(MAX_LABELS)
_ALWAYS_DENSE, _DENSE_SHARE = 8, 8
_HIGHEST_CUT = 1 << 16
_FEATURE_COST = 4  # a feature's address and place, counted in entries


class Matrix(NamedTuple):
    labels: int
    columns: Array  # uint16[entries + SPARE]: the label of each entry
    weights: Array  # float32[entries + SPARE]


class Rows(NamedTuple):
    """Feature `f` owns the entries `offsets[f]:offsets[f + 1]`. Feature 0 is the unknown one."""

    addresses: Array  # uint64[features], rising
    offsets: Array  # int32[features + 1]
    labels: Array  # uint16[entries + SPARE]
    tallies: Array  # float32[entries + SPARE]: how often the feature was seen with that label
    least_counts: Array  # int64[KINDS]: rarer features of each kind were left out

    @classmethod
    def of(
        cls, counts: Counts, labels: int, rarity: Array, least_cut: int, most_entries: int
    ) -> "Rows":
        """Keep the features seen `cut * rarity[kind]` times, for the lowest cut that fits."""
        costs = np.zeros((_HIGHEST_CUT + 1, 2), np.int64)
        _measure(counts, labels, rarity, costs)
        kept = costs[::-1].cumsum(axis=0)[::-1]
        fits = kept[:, 1] + _FEATURE_COST * kept[:, 0] <= most_entries
        cut = max(least_cut, int(fits.argmax())) if fits.any() else _HIGHEST_CUT
        features, entries = kept[cut].tolist()
        rows = cls(
            np.zeros(features + 1, np.uint64),
            np.zeros(features + 2, np.int32),
            np.zeros(entries + SPARE, np.uint16),
            np.zeros(entries + SPARE, np.float32),
            np.maximum(1, cut * rarity),
        )
        _fill(counts, labels, rows)
        return rows


def padded(labels: int) -> int:
    """The length of a vector of scores."""
    return -(-labels // SPARE) * SPARE


class Listed(NamedTuple):
    """Some rows, each times a value: the dense ones whole, and the others entry by entry.

    Rows differ in size at random. Listing them first keeps the loops free of such branches.
    """

    starts: Array  # int32: of the dense rows
    values: Array  # float32
    entries: Array  # int32
    entry_values: Array  # float32

    @classmethod
    def empty(cls, rows: int, entries: int) -> "Listed":
        return cls(*(np.empty(n + 2 * SPARE, t) for n in (rows, entries) for t in ("i4", "f4")))


def longest_sparse_row(labels: int) -> int:
    return 0 if labels <= _ALWAYS_DENSE else 1 + (labels - 1) // _DENSE_SHARE


@inlined
def list_row(
    listed: Listed, rows: int, entries: int, start: int, size: int, labels: int, value: float
) -> tuple[int, int]:
    """Add a row after so many dense rows and entries, and return the new numbers of those."""
    write(listed.starts, rows, start)
    write(listed.values, rows, value)
    if labels <= _ALWAYS_DENSE:
        return rows + (size != 0), entries
    sparse, done = choose(size == labels, 0, size), 0
    while True:
        keep_rolled()
        store_integers(listed.entries, entries + done, lane_numbers() + (start + done))
        store(listed.entry_values, entries + done, splat(value))
        done += WIDTH
        if done >= sparse:
            return rows + (size == labels), entries + sparse


@inlined
def add_dense_rows(weights: Array, labels: int, listed: Listed, rows: int, scores: Array) -> None:
    """Add the listed rows to the scores. What lies past the last label is spoilt."""
    for lane in range(0, labels, _RUN):
        first, second, third = load(scores, lane), splat(0), splat(0)
        for row in range(rows):
            start, value = read(listed.starts, row) + lane, read(listed.values, row)
            prefetch(weights, read(listed.starts, row + SPARE) + lane)
            first += load_floats(weights, start) * value
            if labels - lane > WIDTH:
                prefetch(weights, read(listed.starts, row + SPARE) + lane + _RUN - 1)
                second += load_floats(weights, start + WIDTH) * value
                third += load_floats(weights, start + min(2 * WIDTH, labels - lane)) * value
        store(scores, lane, first)
        if labels - lane > WIDTH:
            store(scores, lane + WIDTH, load(scores, lane + WIDTH) + second)
        if labels - lane > 2 * WIDTH:
            store(scores, lane + 2 * WIDTH, load(scores, lane + 2 * WIDTH) + third)


@subroutine
def add_rows(matrix: Matrix, listed: Listed, rows: int, entries: int, scores: Array) -> None:
    labels, columns, weights = matrix
    add_dense_rows(weights, labels, listed, rows, scores)
    for index in range(entries):
        entry, ahead = read(listed.entries, index), read(listed.entries, index + 2 * SPARE)
        prefetch(weights, ahead)
        prefetch(columns, ahead)
        label, term = read(columns, entry), read(listed.entry_values, index) * read(weights, entry)
        write(scores, label, read(scores, label) + term)


@subroutine
def add_to_rows(matrix: Matrix, listed: Listed, rows: int, entries: int, steps: Array) -> None:
    """Add the steps to each listed row, times its value. They must be 0 past the last label."""
    labels, columns, weights = matrix
    for lane in range(0, labels, WIDTH):
        step = load(steps, lane)
        if lane_sum(step * step) != 0:
            for row in range(rows):
                start = read(listed.starts, row) + lane
                store(weights, start, load(weights, start) + step * read(listed.values, row))
    for index in range(entries):
        entry = read(listed.entries, index)
        term = read(listed.entry_values, index) * read(steps, read(columns, entry))
        write(weights, entry, read(weights, entry) + term)


@inlined
def _next_row(counts: Counts, start: int, labels: int) -> tuple[int, int, int, int]:
    """Where the row of counts stops, its kind, its total, and the entries that it will take."""
    address, stop, total = read(counts.keys, start) & ~_LABEL_MASK, start, 0
    while stop < len(counts.keys) and read(counts.keys, stop) & ~_LABEL_MASK == address:
        total += read(counts.tallies, stop)
        stop += 1
    is_dense = labels <= _ALWAYS_DENSE or (stop - start - 1) * _DENSE_SHARE >= labels
    kind = int64(address >> np.uint64(LABEL_BITS)) % KINDS
    return stop, kind, total, labels if is_dense else stop - start


@kernel
def _measure(counts: Counts, labels: int, rarity: Array, costs: Array) -> None:
    """Count the features and entries that each cut is the last to keep."""
    start = 0
    while start < len(counts.keys):
        start, kind, total, size = _next_row(counts, start, labels)
        cut = min(total // rarity[kind], _HIGHEST_CUT)
        costs[cut, 0] += 1
        costs[cut, 1] += size


@kernel
def _fill(counts: Counts, labels: int, rows: Rows) -> None:
    start, feature, filled = 0, 1, 0
    while start < len(counts.keys):
        stop, kind, total, size = _next_row(counts, start, labels)
        if total >= rows.least_counts[kind]:
            for label in range(size):
                rows.labels[filled + label] = label
            for index in range(start, stop):
                label = int64(counts.keys[index] & _LABEL_MASK)
                entry = filled + (label if size == labels else index - start)
                rows.labels[entry], rows.tallies[entry] = label, counts.tallies[index]
            rows.addresses[feature] = counts.keys[start] & ~_LABEL_MASK
            feature, filled = feature + 1, filled + size
            rows.offsets[feature] = filled
        start = stop
