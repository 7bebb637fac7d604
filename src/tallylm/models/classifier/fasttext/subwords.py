"""The character n-grams of words, hashed as fastText does it.

A word stands between `<` and `>`, and a character is a byte with the UTF-8 continuation bytes
that follow it. N-grams go by start, then by length. `<` or `>` alone is not one.
"""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64
from tallylm._kernels.memory import read, write

FNV_OFFSET, FNV_PRIME = 2166136261, 16777619
_OPEN, _CLOSE = ord("<"), ord(">")


class Subwords(NamedTuple):
    minn: int
    maxn: int  # 0 if the model has none
    buckets: int
    first: int  # the feature of bucket 0


@inlined
def hash_byte(state: int, byte: int) -> int:
    """FNV-1a, except that fastText extends the byte's sign."""
    return (state ^ int64(np.int8(byte))) * FNV_PRIME & 0xFFFFFFFF


@inlined
def is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@inlined
def ngrams_at(
    subwords: Subwords, data: Array, start: int, stop: int, position: int, out: Array, size: int
) -> int:
    """Append the n-grams that begin at a position, which is `start - 1` for the `<`."""
    opens = position < start
    if not opens and is_continuation(read(data, position)):
        return size
    state = int64(FNV_OFFSET)
    for length in range(1, subwords.maxn + 1):
        byte = _OPEN if position < start else _CLOSE if position == stop else read(data, position)
        state, position = hash_byte(state, byte), position + 1
        while position < stop and is_continuation(read(data, position)):
            state, position = hash_byte(state, read(data, position)), position + 1
        if length >= subwords.minn and not (opens and length == 1):
            write(out, size, subwords.first + np.uint32(state) % np.uint32(subwords.buckets))
            size += 1
        if position > stop:
            break
    return size
