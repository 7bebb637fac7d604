"""Finding the score below which so many records lie, from a file of scores of any size."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from tallylm._base.arrays import Array

ENTRY = np.dtype([("score", "<f8"), ("group", "<u4"), ("decision", "u1")])
"""What a first pass records of each record. Only those with decision 0 compete."""
_AT_ONCE = 1 << 19
_SIGN = np.uint64(1 << 63)


class Cutoffs(NamedTuple):
    """For each group: keep what is below its score, and so many of those that equal it."""

    scores: Array
    ties: Array


def apportioned(quotas: Array, spool: BinaryIO) -> Array:
    """Round each group's quota so that the total is kept, which small groups would lose.

    The largest remainders round up, and among equal ones those with the best next record.
    """
    wanted = quotas.astype(np.int64)
    remainders = (quotas - wanted).round(9)
    next_best = np.zeros(1)
    if len(quotas) > 1:
        next_best = find_cutoffs(spool, wanted + (remainders > 0)).scores
    wanted[np.lexsort((next_best, -remainders))[: int(remainders.sum() + 0.5)]] += 1
    return wanted


def find_cutoffs(entries: BinaryIO, wanted: Array) -> Cutoffs:
    """Select the `wanted[g]`-th lowest score of each group by radix, a few bits a pass."""
    bits = 16 if len(wanted) <= 32 else 8 if len(wanted) <= 8192 else 4
    prefixes, left = np.zeros(len(wanted), np.uint64), wanted.copy()
    for shift in range(64 - bits, -1, -bits):
        counts = np.zeros(len(wanted) << bits, np.int64)
        for keys, groups in _sortable(entries):
            high = keys >> np.uint64(shift)
            inside = high >> np.uint64(bits) == prefixes[groups]
            digits = (high[inside] & np.uint64((1 << bits) - 1)).astype(np.int64)
            counts += np.bincount(groups[inside] << bits | digits, minlength=len(counts))
        running = counts.reshape(len(wanted), -1).cumsum(axis=1)
        digits = (running < left[:, None]).sum(axis=1)
        left -= np.where(digits > 0, running[np.arange(len(wanted)), digits - 1], 0)
        prefixes = prefixes << np.uint64(bits) | digits.astype(np.uint64)
    scores = np.where(prefixes & _SIGN, prefixes ^ _SIGN, ~prefixes).view(np.float64)
    return Cutoffs(np.where(wanted > 0, scores, -np.inf), left)


def apply_cutoffs(cutoffs: Cutoffs, scores: Array, groups: Array) -> Array:
    """Mark the scores that stay. The earliest ties do, and `cutoffs.ties` counts them off."""
    kept: Array = scores < cutoffs.scores[groups]
    for position in np.flatnonzero(scores == cutoffs.scores[groups]).tolist():
        kept[position] = cutoffs.ties[groups[position]] > 0
        cutoffs.ties[groups[position]] -= 1
    return kept


def _sortable(entries: BinaryIO) -> Iterator[tuple[Array, Array]]:
    """The competing scores as integers in the same order, with their groups."""
    entries.seek(0)
    while data := entries.read(_AT_ONCE * ENTRY.itemsize):
        chunk = np.frombuffer(data, ENTRY)
        competing = chunk["decision"] == 0
        bits = (chunk["score"][competing] + 0.0).view(np.uint64)  # -0.0 becomes 0.0
        yield (
            np.where(bits & _SIGN, ~bits, bits | _SIGN),
            chunk["group"][competing].astype(np.int64),
        )
