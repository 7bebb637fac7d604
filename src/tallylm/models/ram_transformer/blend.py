"""Blending the neurons by counts alone.

A token is a path of left and right turns in a tree, and the *belief* is the log odds of turning
right. It passes through the neurons in order, and each adds a correction from a table. The address
is what the neuron counted at this turn, the belief so far, and which of the two foresaw the
earlier turns better.

A table is learned by iterative proportional fitting. Each cell counts the turns that were taken
and those that were expected, and is scaled by their ratio.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import read, write

UNIT = 1024  # one occurrence; counts are whole numbers, so that their sums have no order
SILENT = 0  # the reading of a neuron that counted nothing under a node

# A table's axes. It is interpolated along the last two, and mirrored so that the neuron's own log
# odds are never negative.
_SIZES, _LEADS, _ODDS, _BELIEFS = SHAPE = (7, 15, 9, 17)
CELLS = math.prod(SHAPE)
_STEPS = 16  # log odds are stored in sixteenths
_BUCKETS_A_BIT, _EVEN_LEAD, _BUCKET = 0.7, 4, 256
_KNOTS_A_NAT = np.float32(0.7)
_SUREST = np.float32(16)
_ADDED = 0.4  # to both of a neuron's counts
# The surprise of a turn, in `_BUCKET`s, by the belief in it in eighths.
_SURPRISE = np.logaddexp2(0, -(np.arange(257) / 8 - 16) / math.log(2)) * _BUCKETS_A_BIT * _BUCKET
_SURPRISE = _SURPRISE.round().astype(np.int32)

_TRUST = 0.4  # the weight of a neuron before any held-out text is counted
# The axes that each round sums over. Coarse rounds let rare cells learn from their neighbours.
_ROUNDS = ((0, 1), (1,), (0,), ())
# A count added to every cell keeps it from following noise. The less text, the more it takes.
_PSEUDO_COUNT, _AT_TURNS, _FALLS_BY = 100, 20_000, 0.33


class Paths(NamedTuple):
    """Token `i` takes the turns `offsets[i]:offsets[i + 1]`."""

    offsets: Array  # int64[tokens + 1]
    right: Array  # bool[turns]

    @classmethod
    def join(cls, parts: Sequence["Paths"]) -> "Paths":
        depths = np.concatenate([np.diff(part.offsets) for part in parts])
        return cls(offsets_of(depths), np.concatenate([part.right for part in parts]))

    def log_probs(self, beliefs: Array) -> Array:
        against = np.exp(np.where(self.right, -beliefs, beliefs), dtype=np.float64)
        return np.add.reduceat(-np.log1p(against), self.offsets[:-1])


@inlined
def _log2(value: float) -> float:
    """To within 0.01, from the bits of a float."""
    scaled = np.float32(value).view(np.int32) / 2.0**23 - 127
    fraction = scaled - math.floor(scaled)
    return float(scaled + 0.346 * fraction * (1 - fraction))


@inlined
def reading_of(left: int, right: int, total: int) -> int:
    """A neuron's counts in 16 bits: their size, their share of its `total`, and their log odds."""
    both = left + right
    if min(left, right) < 0 or both == 0:
        return SILENT
    bits, added = _log2(both / UNIT), _ADDED * min(both, UNIT)
    size = min(max(int64(2.5 + _BUCKETS_A_BIT * bits), 1), _SIZES)
    share = min(max(int64(2 * _BUCKETS_A_BIT * (_log2(total / UNIT) - bits) + 0.5), 0), 31)
    odds = (_log2(right + added) - _log2(left + added)) * (math.log(2) * _STEPS)
    return size << 13 | share << 8 | min(max(int64(odds + 128.5), 1), 255)


def first_beliefs(readings: Array) -> Array:
    """The log odds of the first neuron, as they are."""
    odds = np.where(readings == SILENT, 128, readings & 255).astype(np.float32)
    return (odds - 128) / _STEPS


@inlined
def first_belief(reading: int) -> np.float32:
    return np.float32(0 if reading == SILENT else ((reading & 255) - 128) / _STEPS)


@inlined
def surprise_of(belief: np.float32) -> int:
    """How unlikely a right turn was thought, in the units that `corrected` takes."""
    return int64(_SURPRISE[int64((belief + _SUREST) * np.float32(8) + np.float32(0.5))])


@inlined
def _address(
    reading: int, belief: np.float32, surprise: int
) -> tuple[int, np.float32, np.float32, np.float32]:
    """The first of four cells, how far to go towards the others, and the side that is favoured."""
    odds = (reading & 255) - 128
    side = np.float32(2 * (odds >= 0) - 1)
    lead = (surprise - (reading >> 8 & 31) * (_BUCKET // 2) + _EVEN_LEAD * _BUCKET) >> 8
    row = ((reading >> 13) - 1) * _LEADS + min(max(lead, 0), _LEADS - 1)
    knot = side * belief * _KNOTS_A_NAT + np.float32(_BELIEFS // 2)
    knot = min(max(knot, np.float32(0)), np.float32(_BELIEFS - 1.001))
    cell = (row * _ODDS + (abs(odds) >> 4)) * _BELIEFS + int64(knot)
    return cell, np.float32(abs(odds) & 15) / np.float32(_STEPS), knot - np.floor(knot), side


@inlined
def _interpolated(tables: Array, cell: int, down: np.float32, across: np.float32) -> np.float32:
    a, b = np.float32(read(tables, cell)), np.float32(read(tables, cell + 1))
    c, d = np.float32(read(tables, cell + _BELIEFS)), np.float32(read(tables, cell + _BELIEFS + 1))
    upper, lower = a + across * (b - a), c + across * (d - c)
    return np.float32((upper + down * (lower - upper)) * np.float32(1 / _STEPS))


@inlined
def corrected(
    tables: Array, stage: int, reading: int, belief: np.float32, surprise: int
) -> np.float32:
    """The belief after one stage. `surprise` is that of its input at the earlier turns."""
    cell, down, across, side = _address(reading, belief, surprise)
    belief += side * _interpolated(tables, stage * CELLS + cell, down, across)
    return min(max(belief, -_SUREST), _SUREST)


@kernel
def correct(table: Array, readings: Array, paths: Paths, beliefs: Array) -> None:
    """Take the beliefs through one stage. A neuron that falls silent on a path stays so."""
    for token in range(len(paths.offsets) - 1):
        surprise = 0
        for turn in range(read(paths.offsets, token), read(paths.offsets, token + 1)):
            reading, belief = int64(read(readings, turn)), read(beliefs, turn)
            if reading == SILENT:
                break
            write(beliefs, turn, corrected(table, int64(0), reading, belief, surprise))
            surprise += surprise_of(belief * np.float32(2 * read(paths.right, turn) - 1))


@kernel
def _count(table: Array, readings: Array, paths: Paths, beliefs: Array, counts: Array) -> None:
    """In each cell: the turns, those to the favoured side, and how many such were expected."""
    for token in range(len(paths.offsets) - 1):
        surprise = 0
        for turn in range(read(paths.offsets, token), read(paths.offsets, token + 1)):
            reading, belief = int64(read(readings, turn)), read(beliefs, turn)
            if reading == SILENT:
                break
            taken = np.float32(2 * read(paths.right, turn) - 1)
            cell, down, across, side = _address(reading, belief, surprise)
            expected = 1 / (1 + np.exp(-side * belief - _interpolated(table, cell, down, across)))
            for row in range(2):
                for column in range(2):
                    weight = (down if row else 1 - down) * (across if column else 1 - across)
                    at = 3 * (cell + row * _BELIEFS + column)
                    write(counts, at, read(counts, at) + weight)
                    write(counts, at + 1, read(counts, at + 1) + weight * (side == taken))
                    write(counts, at + 2, read(counts, at + 2) + weight * expected)
            surprise += surprise_of(belief * taken)


@cache
def _interpolation() -> Array:
    """The table that mixes a neuron in linearly, by its weight after the earlier turns."""
    _, lead, odds, knot = np.indices(SHAPE)
    weight = _TRUST / (1 - _TRUST) * 2 ** ((lead + 0.5 - _EVEN_LEAD) / _BUCKETS_A_BIT)
    weight = np.minimum(weight, 4)
    belief = (knot - _BELIEFS // 2) / _KNOTS_A_NAT
    right, left = (
        1 / (1 + np.exp(-s * belief)) + weight / (1 + np.exp(-s * odds)) for s in (1, -1)
    )
    return frozen(np.log(right / left) - belief, np.float64)


def _stored(log_odds: Array) -> Array:
    return frozen((log_odds * _STEPS).round().clip(-127, 127).ravel(), np.int8)


def learn_table(readings: Array, paths: Paths, beliefs: Array, is_new: bool) -> Array:
    """A stage's table, from held-out paths. A neuron that is not new is in the beliefs already."""
    log_odds = _interpolation() * is_new
    added = _PSEUDO_COUNT * (1 + len(paths.right) / _AT_TURNS) ** -_FALLS_BY
    for axes in _ROUNDS:
        counts = np.zeros((*SHAPE, 3))
        _count(_stored(log_odds), readings, paths, beliefs, counts)
        turns, taken, expected = np.moveaxis(counts.sum(axes, keepdims=True), -1, 0)
        log_odds += np.log((taken + added) / (expected + added))
        log_odds -= np.log((turns - taken + added) / (turns - expected + added))
    return _stored(log_odds)
