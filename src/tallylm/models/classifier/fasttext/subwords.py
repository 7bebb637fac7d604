"""The character n-grams of words, hashed as fastText does it.

A word stands between `<` and `>`, and a character is a byte with the UTF-8 continuation bytes
that follow it. N-grams go by start, then by length. `<` or `>` alone is not one.

The characters of many words are laid in a row, one to a uint32, and all n-grams of one length are
hashed in a loop that LLVM vectorises. A word that does not fit there goes through `ngrams_at`.
"""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64
from tallylm._kernels.memory import HIGH_BITS, choose, keep_rolled, load_word, read, write
from tallylm.models.classifier.fasttext.intrinsics import remainder

FNV_OFFSET, FNV_PRIME = 2166136261, 16777619
ROW = 1040  # characters; no power of two, so that the rows of a table share no cache sets
DOES_NOT_FIT = -1
_OPEN, _CLOSE = ord("<"), ord(">")
_WORD_END = 0  # stands for `>` in a row. No word holds a zero byte
_SPARE = 32


class Subwords(NamedTuple):
    minn: int
    maxn: int  # 0 if the model has none
    buckets: int
    first: int  # the feature of bucket 0


class CharacterRow(NamedTuple):
    """A thread's buffers. The row opens with the end of a word, so that each word follows one."""

    characters: Array  # uint32[ROW + maxn]: the bytes of each, the first one highest
    states: Array  # uint32[ROW]: the hash so far of the n-gram that starts at each character
    ended: Array  # uint32[ROW]: 0, or `buckets` once that n-gram has met the end of its word
    table: Array  # uint32[lengths, ROW]: each n-gram's feature

    @classmethod
    def allocate(cls, subwords: Subwords) -> "CharacterRow":
        lengths = max(subwords.maxn - subwords.minn + 1, 0)
        sizes = ROW + subwords.maxn, ROW, ROW, (lengths, ROW)
        return cls(*(np.zeros(size, np.uint32) for size in sizes))


@inlined
def hash_byte(state: int, byte: int | np.uint32) -> int:
    """FNV-1a, except that fastText extends the byte's sign."""
    return int64(np.uint32((state ^ int64(np.int8(byte))) * FNV_PRIME))


@inlined
def _is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@inlined
def append_word(
    characters: Array, size: int, data: Array, start: int, stop: int
) -> tuple[int, int]:
    """Return the row's new size or `DOES_NOT_FIT`, and the union of the characters' bits."""
    if size + stop - start > ROW - _SPARE:
        return DOES_NOT_FIT, 0
    character = union = int64(_OPEN)
    write(characters, size, character)
    if stop - start <= 16 and start + 16 <= len(data) and _is_ascii(data, start):
        for i in range(16):
            write(characters, size + 1 + i, read(data, start + i))
        size += stop - start
    else:
        for position in range(start, stop):
            keep_rolled()
            byte = int64(read(data, position))
            character = choose(_is_continuation(byte), character << 8, 0) | byte
            size += not _is_continuation(byte)
            write(characters, size, character)
            union |= character
    write(characters, size + 1, _WORD_END)
    return (DOES_NOT_FIT, 0) if union >> 32 else (size + 2, union)


@inlined
def _is_ascii(data: Array, start: int) -> bool:
    return bool((load_word(data, start) | load_word(data, start + 8)) & HIGH_BITS == 0)


@inlined
def fill_table(subwords: Subwords, row: CharacterRow, size: int, union: int) -> None:
    """Where no n-gram starts, the table gets the feature after the last bucket."""
    characters, states, ended, table = row
    size = size + 15 & -16  # leaves no remainder to a scalar loop
    buckets, first = np.uint32(subwords.buckets), np.uint32(subwords.first)
    for i in range(size):
        write(states, i, FNV_OFFSET)
        write(ended, i, 0)
    for last in range(subwords.minn - 1):
        _hash_leading_bytes(row, size, last, union)
        for i in range(size):
            _extend(row, i, last, buckets)
    for line in range(len(table)):
        last = subwords.minn - 1 + line
        _hash_leading_bytes(row, size, last, union)
        for i in range(size):
            write(table, line * ROW + i, first + _extend(row, i, last, buckets))
    if subwords.minn == 1:
        for i in range(1, size):
            is_bracket = min(read(characters, i - 1), read(characters, i)) == _WORD_END
            write(table, i, np.uint32(first + buckets) if is_bracket else read(table, i))


@inlined
def _hash_leading_bytes(row: CharacterRow, size: int, last: int, union: int) -> None:
    """Hash all but the last byte of each n-gram's character number `last`."""
    for shift in range(24, 0, -8):
        for i in range(size if union >> shift else 0):
            leading = np.uint32(read(row.characters, i + last) >> np.uint32(shift))
            factor = np.uint32(FNV_PRIME if leading else 1)  # a shorter character waits
            state = read(row.states, i) ^ np.uint32(np.int8(leading))
            write(row.states, i, np.uint32(state * factor))


@inlined
def _extend(row: CharacterRow, i: int, last: int, buckets: np.uint32) -> np.uint32:
    """Hash the last byte of character number `last`. Return its bucket, or `buckets`."""
    character, ended = read(row.characters, i + last), read(row.ended, i)
    byte = np.uint32(_CLOSE) if character == _WORD_END else character
    state = np.uint32(hash_byte(read(row.states, i), byte))
    write(row.states, i, state)
    write(row.ended, i, buckets if character == _WORD_END else ended)
    return np.uint32(max(remainder(state, buckets), ended))


@inlined
def ngrams_at(
    subwords: Subwords, data: Array, start: int, stop: int, position: int, out: Array
) -> int:
    """Write the n-grams that begin at a position, `start - 1` for the `<`. Return their count."""
    opens, size = position < start, 0
    if not opens and _is_continuation(read(data, position)):
        return size
    state = int64(FNV_OFFSET)
    for length in range(1, subwords.maxn + 1):
        byte = _OPEN if position < start else _CLOSE if position == stop else read(data, position)
        state, position = hash_byte(state, byte), position + 1
        while position < stop and _is_continuation(read(data, position)):
            state, position = hash_byte(state, read(data, position)), position + 1
        if length >= subwords.minn and not (opens and length == 1):
            write(out, size, subwords.first + np.uint32(state) % np.uint32(subwords.buckets))
            size += 1
        if position > stop:
            break
    return size
