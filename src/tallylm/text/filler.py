"""Finding filler: white space and repetition, which any count model predicts almost for free.

Left in, filler would lower the bits a byte of whatever it surrounds. In a text that repeats itself
more than prose does, it is each row that mostly occurs in other rows, and each long stretch that
occurs elsewhere, the first copy included. A row ends at a newline or `}`.
"""

from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, offsets_of, ranges, sums_between
from tallylm.kernels.hashing import GOLDEN
from tallylm.kernels.jit import inlined, int64, kernel
from tallylm.kernels.memory import load_word, read, store_word, trailing_zeros, write
from tallylm.text.documents import Texts

_SHORTEST_IN_ROW, _SHORTEST_ACROSS_ROWS, _LONGEST_GAP = 24, 80, 3  # bytes of a stretch
_NOVEL_SHARE, _MOST_NOVEL = 0.25, 48  # of a repeated row, such as a counter or a time
_IN_ROW, _IN_OTHER_ROW, _COPY = 1, 2, 4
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
    sizes, repeats = _surveyed(texts)
    indices = np.flatnonzero(repeats)
    suspects = texts[indices]
    if not len(indices):
        return Filler(sizes, indices, suspects)
    remainders = _without_filler(suspects)
    dropped = suspects.sizes - remainders.sizes
    sizes[indices] = dropped + padding_of(remainders)
    stuffed = dropped > _STUFFED_SHARE * suspects.sizes
    return Filler(sizes, indices[stuffed], remainders[stuffed])


def _without_filler(texts: Texts) -> Texts:
    """Of a text that is all filler, what is left is its opening, up to the first copy."""
    gap = b"\n" * 8  # so that no row or stretch runs on into the next text
    data = np.frombuffer(gap.join([*texts, b""]), np.uint8)
    starts = offsets_of(texts.sizes + len(gap))[:-1]
    stops, marks = starts + texts.sizes, np.zeros(len(data), np.uint8)
    _mark_repeats(data, starts, stops, _new_slots(), marks)
    kept = np.ones(len(data), np.bool_)
    for begins, ends in (
        _stretches(marks & _IN_ROW, _SHORTEST_IN_ROW),
        _stretches(marks, _SHORTEST_ACROSS_ROWS),
        _repeated_rows(data, marks),
    ):
        kept[ranges(begins, ends - begins)] = False
    remainders = []
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        text = data[start:stop]
        rest = text[kept[start:stop]].tobytes().decode(errors="ignore")  # a cut may split a letter
        if not rest.strip():
            opening = text[: (marks[start:stop] & _COPY).argmax() or None]
            rest = opening.tobytes().decode(errors="ignore").strip()
        remainders.append(rest)
    return Texts.of(remainders)


def _stretches(marks: Array, shortest: int) -> tuple[Array, Array]:
    """Where the long runs of marks begin and end. Short gaps do not break one."""
    edges = np.flatnonzero(np.diff(marks > 0, prepend=False))
    begins, ends = edges[::2], edges[1::2]
    breaks = np.flatnonzero(begins[1:] - ends[:-1] > _LONGEST_GAP)
    begins, ends = np.append(begins[:1], begins[breaks + 1]), np.append(ends[breaks], ends[-1:])
    long = ends - begins >= shortest
    return begins[long], ends[long]


def _repeated_rows(data: Array, marks: Array) -> tuple[Array, Array]:
    bounds = np.append(0, 1 + np.flatnonzero((data == _NEWLINE) | (data == _BRACE)))
    sizes = np.diff(bounds)
    novel = sizes - sums_between(marks & _IN_OTHER_ROW > 0, bounds, np.int64)
    repeated = novel < np.minimum(_NOVEL_SHARE * sizes, _MOST_NOVEL)
    return bounds[:-1][repeated], bounds[1:][repeated]


def padding_of(texts: Texts) -> Array:
    """The bytes of white space that follow other white space, in texts with more than is usual."""
    return _surveyed(texts)[0]


def _surveyed(texts: Texts) -> tuple[Array, Array]:
    """Each text's padding, and whether a sample of its strings repeats more than in prose."""
    padding, repeats = np.empty(len(texts), np.int64), np.empty(len(texts), np.bool_)
    data = np.frombuffer(texts.data + bytes(16), np.uint8)  # whole words are loaded past a text
    _survey(data, *texts.arrays[1:], _new_slots(), padding, repeats)
    return padding, repeats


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
                evidence += 4 * (pairs == _HIGH_BITS)
            last_word, last_spaces = word, spaces

            # The bytes choose where a sample starts, so that two copies are sampled alike.
            anchors = ~((word & _EACH_BYTE * np.uint64(7)) + _LOW_BITS) & _HIGH_BITS
            here = index + (trailing_zeros(anchors) >> 3 & 7)
            sample = load_word(data, here)
            before = int64(read(slots, _slot_of(sample)))
            write(slots, _slot_of(sample), here)
            if load_word(data, before) == sample and start <= before < here <= stop - 8:
                if here - before <= 24:
                    evidence += 2
                elif here + 24 <= stop:
                    evidence += (load_word(data, before + 8) == load_word(data, here + 8)) & (
                        load_word(data, before + 16) == load_word(data, here + 16)
                    )
        usual = max(_ORDINARY_SPACES, _ORDINARY_SPACE_SHARE * (stop - start))
        padding[text] = int64(surplus) * (surplus > usual)
        repeats[text] = evidence >= 2 + (stop - start) // _BYTES_FOR_A_REPEAT


@kernel
def _mark_repeats(data: Array, starts: Array, stops: Array, slots: Array, marks: Array) -> None:
    """Mark every 8 bytes that are white space, or that recur within some kilobytes."""
    for text in range(len(starts)):
        row = start = starts[text]
        for index in range(start, stops[text] - 7):
            word = load_word(data, index)
            before = int64(read(slots, _slot_of(word)))
            write(slots, _slot_of(word), index)
            if _at_most(word, _SPACE) == _HIGH_BITS:
                _mark(marks, index, _IN_ROW)
            elif load_word(data, before) == word and start <= before < index:
                where = _IN_ROW if before >= row else _IN_OTHER_ROW
                _mark(marks, before, where)
                _mark(marks, index, where | _COPY)
            if read(data, index) == _NEWLINE or read(data, index) == _BRACE:
                row = index + 1


@inlined
def _mark(marks: Array, index: int, flags: int) -> None:
    store_word(marks, index, load_word(marks, index) | _EACH_BYTE * np.uint64(flags))
