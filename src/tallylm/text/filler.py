"""Finding white space and repetition, which any count model predicts almost for free.

A text of nothing else is `blank` or `degenerate`, and no filter keeps it. As part of a text, such
filler would lower the bits a byte of whatever it surrounds. In a text that repeats itself
more than prose does, it is each row that mostly occurs in other rows, and each long stretch that
occurs elsewhere, the first copy included. A row ends at a newline or `}`.
"""

import re
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.hashing import fibonacci_hash, roll
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import (
    EACH_BYTE,
    HIGH_BITS,
    load_word,
    read,
    store_word,
    trailing_zeros,
    write,
)
from tallylm.text.documents import Texts, without_line_ends
from tallylm.text.tokenizers.base import character_at

_SHORTEST_IN_ROW, _SHORTEST_ACROSS_ROWS, _LONGEST_GAP = 24, 80, 3  # bytes of a stretch
_NOVEL_SHARE, _MOST_NOVEL = 0.25, 48  # of a repeated row, such as a counter or a time
_LEAST_REMAINDER, _LONGEST_WORD = 48, 16
_IN_ROW, _IN_OTHER_ROW, _COPY, _DROPPED = 1, 2, 4, 8  # marks on a byte
_BYTES_FOR_A_REPEAT = 256  # prose has fewer sampled repeats, and so is not parsed at all
_ORDINARY_SPACES, _ORDINARY_SPACE_SHARE = 8, 1 / 16  # indentation, and gaps after sentences
_LONGEST_INDENT = 32
_STUFFED_SHARE = 0.1
_SLOT_BITS = 12
_LOW_BITS = ~HIGH_BITS
_SPACE, _NEWLINE, _BRACE = b" \n}"
_SPACES = frozen([chr(point).isspace() for point in range(ord("\u3000") + 2)], np.bool_)
_NO_TEXTS = Texts.of([])
# For degenerate text:
_SHORTEST, _LONGEST_SPAN, _NEW_SHARE = 10, 16, 0.25
_SAMPLED_BYTES = 1 << 14
_WORD = re.compile(rb"[\w\x80-\xff]+")
_ROW_END = re.compile(rb"[\n\]});]")


class Filler(NamedTuple):
    sizes: Array
    """The bytes of filler in each text, with any white space beyond the usual."""
    stuffed: Array
    """The indices of the texts that have so much that they are best scored without it."""
    remainders: Texts
    """What is left of those."""
    padding: Array
    """The white space beyond the usual that is still in each remainder."""


def find_filler(texts: Texts) -> Filler:
    sizes, repeats = _surveyed(texts)
    (indices,) = repeats.nonzero()
    if not len(indices):
        return Filler(sizes, indices, _NO_TEXTS, indices)
    suspects = texts[indices]
    longest = int(suspects.sizes.max())
    kept, offsets = np.empty(suspects.sizes.sum(), np.uint8), np.zeros(len(indices) + 1, np.int64)
    _drop_filler(*suspects.arrays, _new_slots(), np.empty(longest, np.uint8), kept, offsets)
    remainders = without_line_ends(Texts(kept[: offsets[-1]].tobytes(), offsets[:-1], offsets[1:]))
    dropped, padding = suspects.sizes - remainders.sizes, padding_of(remainders)
    sizes[indices] = dropped + padding
    stuffed = dropped > _STUFFED_SHARE * suspects.sizes
    return Filler(sizes, indices[stuffed], remainders[stuffed], padding[stuffed])


def padding_of(texts: Texts) -> Array:
    """The bytes of white space that follow other white space, in texts with more than is usual."""
    return _surveyed(texts)[0]


def _surveyed(texts: Texts) -> tuple[Array, Array]:
    """Each text's padding, and whether a sample of its strings repeats more than in prose."""
    padding, repeats = np.empty(len(texts), np.int64), np.empty(len(texts), np.bool_)
    data = np.frombuffer(texts.data + bytes(24), np.uint8)  # whole words are loaded past a text
    _survey(data, *texts.arrays[1:], _new_slots(), padding, repeats)
    return padding, repeats


def _new_slots() -> Array:
    return np.zeros(1 << _SLOT_BITS, np.int64)


@inlined
def _at_most(word: np.uint64, limit: int) -> np.uint64:
    """The high bit of each byte that is `limit` or less."""
    return ~((word & _LOW_BITS) + EACH_BYTE * np.uint64(127 - limit) | word) & HIGH_BITS


@inlined
def _newlines(word: np.uint64) -> np.uint64:
    return _at_most(word ^ EACH_BYTE * np.uint64(_NEWLINE), 0)


@kernel
def _survey(
    data: Array, starts: Array, stops: Array, slots: Array, padding: Array, repeats: Array
) -> None:
    """Every score pays for this pass, so it takes eight bytes a step and samples the repeats."""
    one, two = np.uint64(8), np.uint64(16)
    for text in range(len(starts)):
        start, stop = starts[text], stops[text]
        surplus, evidence, blank_from = np.uint64(0), 0, start
        last_word = last_spaces = np.uint64(0)
        for index in range(start, stop, 8):
            word = load_word(data, index)
            spaces = _at_most(word, _SPACE)
            pairs = spaces & (spaces << one | last_spaces >> np.uint64(56))
            if pairs != 0:  # a line end may have white space on one side for free
                ends = _newlines(word) | _newlines(word << one | last_word >> np.uint64(56))
                pairs &= ~ends | spaces << two | last_spaces >> np.uint64(48)
                pairs &= HIGH_BITS >> np.uint64(8 * max(index + 8 - stop, 0))
                surplus += (pairs >> np.uint64(7)) * EACH_BYTE >> np.uint64(56)
                blank_from = blank_from if last_spaces == HIGH_BITS else index
                evidence += 4 * (index - blank_from >= _LONGEST_INDENT)
            last_word, last_spaces = word, spaces

            # The bytes choose where a sample starts, so that two copies are sampled alike.
            anchors = ~((word & EACH_BYTE * np.uint64(7)) + _LOW_BITS) & HIGH_BITS
            here = index + (trailing_zeros(anchors) >> 3 & 7)
            sample, next_word = load_word(data, here), load_word(data, here + 8)
            slot = fibonacci_hash(sample + (next_word << np.uint64(32)), _SLOT_BITS)
            before = int64(read(slots, slot))
            write(slots, slot, here)
            in_text = np.uint64(before - start) < np.uint64(here - start)
            if (load_word(data, before) ^ sample) + np.uint64(not in_text) == 0:
                if here + 12 > stop or _at_most(sample, _SPACE) == HIGH_BITS:
                    continue
                if here - before <= 24:
                    evidence += 2
                elif here + 24 <= stop and load_word(data, before + 8) == next_word:
                    evidence += load_word(data, before + 16) == load_word(data, here + 16)
        size = stop - start
        usual = max(min(_ORDINARY_SPACES, size / 8), _ORDINARY_SPACE_SHARE * size)
        padding[text] = int64(surplus) * (surplus > usual)
        repeats[text] = evidence >= 2 + size // _BYTES_FOR_A_REPEAT


@kernel
def _drop_filler(
    data: Array,
    starts: Array,
    stops: Array,
    slots: Array,
    marks: Array,
    kept: Array,
    offsets: Array,
) -> None:
    """Copy each text to `kept` without its filler.

    A scrap such as a heading must not stand for a whole song, so a short remainder is topped up
    from the first copy of what repeats.
    """
    size = 0
    for number in range(len(starts)):
        text = data[starts[number] : stops[number]]
        _mark_repeats(text, starts[number], slots, marks)
        _drop_stretches(marks, len(text), int64(_IN_ROW), int64(_SHORTEST_IN_ROW))
        _drop_stretches(marks, len(text), _IN_ROW | _IN_OTHER_ROW, int64(_SHORTEST_ACROSS_ROWS))
        _drop_rows(text, marks)
        lacking, is_kept = _LEAST_REMAINDER, False
        for index in range(len(text)):
            lacking -= read(marks, index) & _DROPPED == 0
        for index in range(len(text)):
            byte, mark = read(text, index), read(marks, index)
            if byte & 0xC0 != 0x80:  # a character stays whole, and so does a word of the top-up
                is_wanted = lacking > 0 or (is_kept and byte > _SPACE and lacking > -_LONGEST_WORD)
                is_kept = mark & _DROPPED == 0 or (is_wanted and mark & _COPY == 0)
            if is_kept:
                write(kept, size, byte)
                size, lacking = size + 1, lacking - (mark & _DROPPED != 0)
        offsets[number + 1] = size


@inlined
def _mark_repeats(text: Array, origin: int, slots: Array, marks: Array) -> None:
    """Mark every 8 bytes that are white space or recur within some kilobytes."""
    for index in range(len(text)):
        write(marks, index, 0)
    row = 0
    for index in range(len(text) - 7):
        word = load_word(text, index)
        slot = fibonacci_hash(word, _SLOT_BITS)
        before = int64(read(slots, slot)) - origin
        write(slots, slot, origin + index)
        if _at_most(word, _SPACE) == HIGH_BITS:
            _mark(marks, index, _IN_ROW | _COPY)
        elif 0 <= before < index and load_word(text, before) == word:
            where = _IN_ROW if before >= row else _IN_OTHER_ROW
            _mark(marks, before, where)
            _mark(marks, index, where | _COPY)
        row = index + 1 if _ends_row(read(text, index)) else row


@inlined
def _mark(marks: Array, index: int, flag: int) -> None:
    store_word(marks, index, load_word(marks, index) | EACH_BYTE * np.uint64(flag))


@inlined
def _ends_row(byte: int) -> bool:
    return (byte == _NEWLINE) | (byte == _BRACE)


@inlined
def _drop(marks: Array, start: int, stop: int) -> None:
    for index in range(start, stop):
        write(marks, index, read(marks, index) | _DROPPED)


@inlined
def _drop_stretches(marks: Array, size: int, flags: int, shortest: int) -> None:
    """Drop the long runs of marks. A short gap does not break one."""
    start = stop = 0
    for index in range(size + _LONGEST_GAP + 1):
        if index < size and read(marks, index) & flags:
            start, stop = start if start < stop else index, index + 1
        elif index - stop == _LONGEST_GAP:
            _drop(marks, start, stop if stop - start >= shortest else start)
            start = stop


@inlined
def _drop_rows(text: Array, marks: Array) -> None:
    row = novel = 0
    for index in range(len(text)):
        novel += read(marks, index) & _IN_OTHER_ROW == 0
        if _ends_row(read(text, index)) or index + 1 == len(text):
            if novel < min(_NOVEL_SHARE * (index + 1 - row), _MOST_NOVEL):
                _drop(marks, row, index + 1)
            row, novel = index + 1, 0


def blank(texts: Texts) -> Array:
    found = np.empty(len(texts), np.bool_)
    _find_blanks(*texts.arrays, _SPACES, found)
    return found


@kernel
def _find_blanks(data: Array, starts: Array, stops: Array, spaces: Array, found: Array) -> None:
    for text in range(len(starts)):
        index = starts[text]
        while index < stops[text]:
            point, length = character_at(data, index)
            if not spaces[min(point, len(spaces) - 1)]:
                break
            index += length
        found[text] = index == stops[text]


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
def _find_degenerate(data: Array, starts: Array, stops: Array, seen: Array, found: Array) -> None:
    for text in range(len(starts)):
        size = stops[text] - starts[text]
        if size < _SHORTEST:
            continue
        span = min(max(size // 8, 2), _LONGEST_SPAN)
        shift = np.uint64(-(-64 // span))  # so many shifts push a byte out of the hash
        rolling, length, new, previous = np.uint64(0), 0, 0, 32
        for index in range(starts[text], stops[text]):
            byte = max(int64(read(data, index)), 32)
            if byte != 32 or previous != 32:  # padding is no repetition
                rolling = roll(rolling, byte, shift)
                slot = 2 * fibonacci_hash(rolling, _SLOT_BITS)
                repeated = (read(seen, slot) == rolling) & (read(seen, slot + 1) == text + 1)
                write(seen, slot, rolling)
                write(seen, slot + 1, text + 1)
                length += 1
                new += (length >= span) & ~repeated
            previous = byte
        found[text] = length >= max(_SHORTEST, 2 * span) and new < _NEW_SHARE * (length - span + 1)
