"""Finding filler: white space and repetition, which any count model predicts almost for free.

Left in, filler would lower the bits a byte of whatever it surrounds. It is:

- a run of white space, or of copies of one string, over 16 bytes or more;
- 32 bytes or more that occur earlier in the same row, which ends at a newline or `}`;
- rows, 16 bytes or more together, that occur earlier in the text.

What rows merely share, as those of a log or a table do, is no filler.
"""

from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.kernels.hashing import GOLDEN
from tallylm.kernels.jit import inlined, int64, kernel
from tallylm.kernels.memory import load_word, read, trailing_zeros, write
from tallylm.text.documents import Texts

_SHORTEST_RUN, _SHORTEST_ECHO = 16, 32
_BYTES_FOR_A_REPEAT = 256  # prose has fewer sampled repeats, and so is not parsed at all
_ORDINARY_SPACES, _ORDINARY_SPACE_SHARE = 8, 1 / 16  # indentation, and gaps after sentences
_STUFFED_SHARE = 0.1
_SLOT_BITS = 12
_EACH_BYTE = np.uint64(0x0101010101010101)
_LOW_BITS, _HIGH_BITS = _EACH_BYTE * np.uint64(127), _EACH_BYTE * np.uint64(128)
_SPACE, _NEWLINE, _BRACE = b" \n}"


class Filler(NamedTuple):
    sizes: Array
    """The bytes of filler in each text, with any white space beyond the usual."""
    stuffed: Array
    """The indices of the texts that have so much that they are best scored without it."""
    remainders: Texts
    """What is left of those."""


def find_filler(texts: Texts) -> Filler:
    data = _readable(texts)
    sizes, repeats = _surveyed(data, texts)
    indices = np.flatnonzero(repeats | (sizes >= _SHORTEST_RUN - 1))
    suspects = texts[indices]
    if not len(indices):
        return Filler(sizes, indices, suspects)
    kept, offsets = np.empty(suspects.sizes.sum(), np.uint8), np.zeros(len(indices) + 1, np.int64)
    _drop_filler(data, *suspects.arrays[1:], _new_slots(), kept, offsets)
    remainders = Texts(kept[: offsets[-1]].tobytes(), offsets[:-1], offsets[1:])
    dropped = suspects.sizes - remainders.sizes
    sizes[indices] = dropped + padding_of(remainders)
    stuffed = dropped > _STUFFED_SHARE * suspects.sizes
    return Filler(sizes, indices[stuffed], remainders[stuffed])


def padding_of(texts: Texts) -> Array:
    """The bytes of white space that follow other white space, in texts with more than is usual."""
    return _surveyed(_readable(texts), texts)[0]


def _surveyed(data: Array, texts: Texts) -> tuple[Array, Array]:
    """Each text's padding, and whether a sample of its strings repeats enough to parse it."""
    padding, repeats = np.empty(len(texts), np.int64), np.empty(len(texts), np.bool_)
    _survey(data, *texts.arrays[1:], _new_slots(), padding, repeats)
    return padding, repeats


def _readable(texts: Texts) -> Array:
    """The bytes, with room to load whole words at the end of any text."""
    return np.frombuffer(texts.data + bytes(32), np.uint8)


def _new_slots() -> Array:
    return np.zeros(1 << _SLOT_BITS, np.int64)


@inlined
def _slot_of(word: np.uint64) -> int:
    return int64(word * GOLDEN >> np.uint64(64 - _SLOT_BITS))


@inlined
def _at_most(word: np.uint64, limit: int) -> np.uint64:
    """The high bit of each byte that is `limit` or less."""
    return ~((word & _LOW_BITS) + _EACH_BYTE * np.uint64(127 - limit) | word) & _HIGH_BITS


@inlined
def _newlines(word: np.uint64) -> np.uint64:
    return _at_most(word ^ _EACH_BYTE * np.uint64(_NEWLINE), 0)


@kernel
def _survey(
    data: Array, starts: Array, stops: Array, slots: Array, padding: Array, repeats: Array
) -> None:
    """Every score pays for this pass, so it takes eight bytes a step and samples the repeats."""
    one, two = np.uint64(8), np.uint64(16)
    for text in range(len(starts)):
        start, stop = starts[text], stops[text]
        surplus, evidence = np.uint64(0), 0
        last_word = last_spaces = np.uint64(0)
        for index in range(start, stop, 8):
            word = load_word(data, index)
            spaces = _at_most(word, _SPACE)
            pairs = spaces & (spaces << one | last_spaces >> np.uint64(56))
            if pairs != 0:
                # A line end may have white space on one side for free.
                ends = _newlines(word) | _newlines(word << one | last_word >> np.uint64(56))
                pairs &= ~ends | spaces << two | last_spaces >> np.uint64(48)
                pairs &= _HIGH_BITS >> np.uint64(8 * max(index + 8 - stop, 0))
                surplus += (pairs >> np.uint64(7)) * _EACH_BYTE >> np.uint64(56)
            last_word, last_spaces = word, spaces

            # The bytes choose where a sample starts, so that two copies are sampled alike.
            anchors = ~((word & _EACH_BYTE * np.uint64(7)) + _LOW_BITS) & _HIGH_BITS
            here = index + (trailing_zeros(anchors) >> 3 & 7)
            sample = load_word(data, here)
            before = int64(read(slots, _slot_of(sample)))
            write(slots, _slot_of(sample), here)
            if load_word(data, before) == sample and start <= before < here <= stop - 8:
                if here - before <= 24:
                    evidence += 4
                elif here + 24 <= stop:
                    evidence += (load_word(data, before + 8) == load_word(data, here + 8)) & (
                        load_word(data, before + 16) == load_word(data, here + 16)
                    )
        usual = max(_ORDINARY_SPACES, _ORDINARY_SPACE_SHARE * (stop - start))
        padding[text] = int64(surplus) * (surplus > usual)
        repeats[text] = evidence >= 2 + (stop - start) // _BYTES_FOR_A_REPEAT


@kernel
def _drop_filler(
    data: Array, starts: Array, stops: Array, slots: Array, kept: Array, offsets: Array
) -> None:
    """A greedy LZ77 parse, which copies to `kept` all but the matches that are filler."""
    size = 0
    for text in range(len(starts)):
        start, stop = starts[text], stops[text]
        copied = matched = row = index = start
        while index <= stop:
            first = last = index  # of the filler, if any is found here
            if index < stop and read(data, index) <= _SPACE:
                while last < stop and read(data, last) <= _SPACE:
                    last += 1
                first = index + 1
                last = last if last - index >= _SHORTEST_RUN else first
            if first == last and index + 8 <= stop:
                word = load_word(data, index)
                before = read(slots, _slot_of(word))
                write(slots, _slot_of(word), index)
                is_new = index >= matched or before >= row
                if is_new and start <= before < index and load_word(data, before) == word:
                    first, last, matched = _match(data, start, stop, copied, index, before, row)
            if first < last or index == stop:
                for source in range(copied, min(first, stop)):
                    write(kept, size, read(data, source))
                    size += 1
                copied = last
            following = max(index + 1, last if first < last else 0)
            for passed in range(index, min(following, stop)):
                row = passed + 1 if _ends_row(read(data, passed)) else row
            index = following
        offsets[text + 1] = size


@inlined
def _ends_row(byte: int) -> bool:
    return (byte == _NEWLINE) | (byte == _BRACE)


@inlined
def _match(
    data: Array, start: int, stop: int, copied: int, index: int, before: int, row: int
) -> tuple[int, int, int]:
    """The filler in the repeat that covers `index`, perhaps none, and where the repeat ends."""
    distance, first, last = index - before, index, index
    while last < stop and read(data, last) == read(data, last - distance):
        last += 1
    limit = max(copied, start + distance)
    while first > limit and read(data, first - 1) == read(data, first - 1 - distance):
        first -= 1
    end = last
    while first < last and read(data, first) & 0xC0 == 0x80:
        first += 1
    if last - first >= distance and last - first + distance >= _SHORTEST_RUN:
        return first, last - (last - first) % distance, end  # whole copies only
    if before >= row:  # whole words, in a script that has any
        while last < stop and read(data, last) & 0xC0 == 0x80:
            last -= 1
        left, right = first, last
        while left < right and read(data, left) > _SPACE:
            left += 1
        while left < right < stop and read(data, right) > _SPACE:
            right -= 1
        if last - first >= _SHORTEST_ECHO:
            return (left, right, end) if right - left >= _SHORTEST_RUN else (first, last, end)
        return index, index, end
    while first < last and not (
        _ends_row(read(data, first - 1))
        and (first - distance == start or _ends_row(read(data, first - 1 - distance)))
    ):
        first += 1
    ends_both = last == stop and _ends_row(read(data, last - distance))
    while first < last and not (ends_both or _ends_row(read(data, last - 1))):
        last -= 1
    return (first, last, end) if last - first >= _SHORTEST_RUN else (index, index, end)
