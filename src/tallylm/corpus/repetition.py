"""Telling degenerate repetition, which every n-gram model finds fluent, from text."""

import re

import numpy as np

from tallylm.arrays import Array
from tallylm.kernels.hashing import GOLDEN
from tallylm.kernels.jit import int64, kernel
from tallylm.kernels.memory import read, write
from tallylm.text.documents import Texts

_SHORTEST = 10
_LONGEST_SPAN = 16
_NEW_SHARE = 0.25
_SLOT_BITS, _SAMPLED_BYTES = 12, 1 << 14
_WORD = re.compile(rb"[\w\x80-\xff]+")
_ROW_END = re.compile(rb"[\n\]});]")


def degenerate(texts: Texts) -> Array:
    """Mark texts in which three quarters of all short spans repeat a recent one.

    A log, a table or a matrix repeats as much, but is told apart by its distinct rows.
    """
    found = np.zeros(len(texts), np.bool_)
    _find_degenerate(*texts.arrays, np.zeros(2 << _SLOT_BITS, np.uint64), found)
    found[found] = [not _has_distinct_rows(text) for text in texts[found]]
    return found


def _has_distinct_rows(text: bytes) -> bool:
    rows = [b" ".join(row.split()) for row in _ROW_END.split(text)]
    size = sum(map(len, rows))
    distinct = [row for row in set(rows) if 3 * len(row) <= size]
    # Rows that differ only in how often they say one thing are no table.
    varied = len(set(_WORD.findall(text[:_SAMPLED_BYTES].lower()))) > 1
    return varied and 2 * sum(map(len, distinct)) > size


@kernel
def _find_degenerate(octets: Array, starts: Array, stops: Array, seen: Array, found: Array) -> None:
    for text in range(len(starts)):
        size = stops[text] - starts[text]
        if size < _SHORTEST:
            continue
        span = min(max(size // 8, 2), _LONGEST_SPAN)
        shift = np.uint64(-(-64 // span))  # so many shifts push a byte out of the hash
        rolling, length, new, previous = np.uint64(0), 0, 0, 32
        for index in range(starts[text], stops[text]):
            octet = max(int64(read(octets, index)), 32)
            if octet != 32 or previous != 32:  # padding is no repetition
                rolling = (rolling << shift) + np.uint64(octet) * GOLDEN
                slot = 2 * int64(rolling * GOLDEN >> np.uint64(64 - _SLOT_BITS))
                repeated = (read(seen, slot) == rolling) & (read(seen, slot + 1) == text + 1)
                write(seen, slot, rolling)
                write(seen, slot + 1, text + 1)
                length += 1
                new += (length >= span) & ~repeated
            previous = octet
        found[text] = length >= max(_SHORTEST, 2 * span) and new < _NEW_SHARE * (length - span + 1)
