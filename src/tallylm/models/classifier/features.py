"""What the classifier reads in a text, as 64-bit addresses.

A token is a run of bytes between white space, or one Chinese or Japanese character. It stands for
the lower-case words and character n-grams in it. Two neighbouring tokens also give a pair of words,
and for style a pair of shapes (`Aa,` then `0`) and a pair of last characters.

Tokens and pairs are the units of a text. A unit seen `n` times counts as `1 + log n`,
up to an `n` of 255.
Model files store these addresses, so they must never change.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.hashing import GOLDEN, finish, mix, scramble
from tallylm._kernels.jit import inlined, int64
from tallylm._kernels.memory import (
    EACH_BYTE,
    HIGH_BITS,
    choose,
    load_word,
    read,
    trailing_zeros,
    write,
)
from tallylm.text.documents import Texts
from tallylm.text.tokenizers.base import character_at

# An address is a hash, then its kind in three bits, then room for a label.
TOKEN, WORD, NGRAM, WORD_PAIR, SHAPE_PAIR, ENDING_PAIR = range(1, 7)
KINDS, LABEL_BITS = 8, 16
FEATURES_FOR_A_BYTE = 2
_LONGEST_TOKEN = 64  # bytes; a longer run is cut
MOST_FEATURES = FEATURES_FOR_A_BYTE * (_LONGEST_TOKEN + 4)  # of one token
FACTS = 3  # of a token, for its pairs: hashes of its letters and its shape, and its last character

_PLANE = 0x10000
_IN_WORD = 1 << 32
_SPACE = np.uint64(32)
_DAMPED = frozen([0, *(1 + np.log(np.arange(1, 256)))], np.float32)


class Reader(NamedTuple):
    """Room for the units of one text. Tokens come first among them."""

    data: Array  # uint8: the texts, with spare bytes after them
    characters: Array  # int64: see `character_table`
    sequence: Array  # uint64: the address of each token or pair in turn, and then its unit
    token_units: Array  # int32[tokens]: the unit of each token
    spans: Array  # int64[tokens, 2]: where each token starts and stops
    slots: Array  # int32: a hash set of units, each as its index plus one
    addresses: Array  # uint64[units]
    counts: Array  # int32[units]
    firsts: Array  # int32[units]: where in `sequence` each was first seen
    facts: Array  # uint32[tokens, FACTS]: by unit

    @classmethod
    def of(cls, texts: Texts) -> "Reader":
        tokens = int(texts.sizes.max(initial=0)) // 2 + 2
        return cls(
            np.frombuffer(texts.data + bytes(16), np.uint8),
            character_table(),
            np.empty(tokens, np.uint64),
            np.empty(tokens, np.int32),
            np.empty((tokens, 2), np.int64),
            np.empty(8 * tokens + 64, np.int32),
            np.empty(4 * tokens, np.uint64),
            np.empty(4 * tokens, np.int32),
            np.empty(4 * tokens, np.int32),
            np.empty((tokens, FACTS), np.uint32),
        )


@cache
def character_table() -> Array:
    """For each code point of the basic plane: its lower case, its shape << 16, and `_IN_WORD`."""
    points = np.arange(_PLANE)
    characters = list(map(chr, points.tolist()))
    categories = np.array(list(map(unicodedata.category, characters)))
    cased = np.flatnonzero((categories == "Lu") | (categories == "Lt"))
    lower, shapes, classes = points.copy(), points.copy(), categories.astype("U1")
    lower[cased] = [ord(characters[point].lower()[0]) for point in cased.tolist()]
    shapes[(classes == "L") | (classes == "M")] = ord("a")
    shapes[cased], shapes[classes == "N"] = ord("A"), ord("0")
    return frozen(lower | shapes << 16 | np.isin(classes, list("LMN")) * _IN_WORD, np.int64)


def kinds_of(addresses: Array) -> Array:
    return (addresses >> np.uint64(LABEL_BITS)).astype(np.uint8) % KINDS


@inlined
def _address(state: np.uint64, kind: int) -> np.uint64:
    hashed = finish(state) >> np.uint64(LABEL_BITS + 3) << np.uint64(3)
    return (hashed | np.uint64(kind)) << np.uint64(LABEL_BITS)


@inlined
def damped(count: int) -> np.float32:
    """What a unit that a text holds so many times counts as."""
    return np.float32(_DAMPED[min(count, len(_DAMPED) - 1)])


@inlined
def _breaks(word: np.uint64) -> np.uint64:
    """The high bit of each byte that is white space or opens a character from U+3000 to U+9FFF."""
    low = word & ~HIGH_BITS
    spaces = ~(low + EACH_BYTE * np.uint64(0x5F)) & ~word
    ideographs = (low + EACH_BYTE * np.uint64(0x1D)) & ~(low + EACH_BYTE * np.uint64(0x16)) & word
    return (spaces | ideographs) & HIGH_BITS


@inlined
def find_tokens(reader: Reader, index: int, stop: int) -> int:
    """Fill `sequence` and `spans` from one text, and return the number of tokens."""
    data, tokens = reader.data, 0
    while index < stop:
        word = load_word(data, index)
        if read(data, index) <= 32:
            index += 1
            continue
        start, state = index, GOLDEN
        length = trailing_zeros(_breaks(word)) >> 3
        length = min(choose(length == 0, 3, length), stop - index)
        while length == 8 and (index - start < _LONGEST_TOKEN - 8):
            state, index = mix(state, word), index + 8
            word = load_word(data, index)
            length = min(trailing_zeros(_breaks(word)) >> 3, stop - index)
        if length == 8:
            length = 7
            while length > 4 and read(data, index + length) & 0xC0 == 0x80:
                length -= 1
        state = mix(state, word & ~(~np.uint64(0) << np.uint64(8 * length)))
        index += length
        write(reader.sequence, tokens, _address(state, TOKEN))
        write(reader.spans, 2 * tokens, start)
        write(reader.spans, 2 * tokens + 1, index)
        tokens += 1
        index += read(data, index) == 32
    return tokens


@inlined
def count_units(reader: Reader, length: int, units: int) -> int:
    """Add the distinct addresses of `sequence[:length]` after so many units; return the new total.

    Each address in `sequence` is replaced by its unit.
    """
    size = 16
    while size < 4 * length:
        size *= 2
    slots, addresses = reader.slots, reader.addresses
    for slot in range(size):
        write(slots, slot, 0)
    for position in range(length):
        address = read(reader.sequence, position)
        write(addresses, units, address)
        write(reader.counts, units, 0)
        write(reader.firsts, units, position)
        slot = int64(address >> np.uint64(32)) & (size - 1)
        while True:
            held = int64(read(slots, slot))
            unit = choose(held == 0, units, held - 1)
            if read(addresses, unit) == address:
                break
            slot = (slot + 1) & (size - 1)
        write(slots, slot, unit + 1)
        write(reader.counts, unit, read(reader.counts, unit) + 1)
        write(reader.sequence, position, unit)
        units += unit == units
    return units


@inlined
def count_tokens(reader: Reader, tokens: int) -> int:
    """Make the first units from `find_tokens`' result, and return their number."""
    units = count_units(reader, tokens, int64(0))
    for position in range(tokens):
        write(reader.token_units, position, read(reader.sequence, position))
    return units


@inlined
def count_pairs(reader: Reader, tokens: int, kind: int, units: int) -> int:
    """Add the pairs of one kind, once `facts` is filled. A text's ends count as neighbours."""
    before, fact = np.uint64(0), kind - WORD_PAIR
    for position in range(tokens):
        after = np.uint64(read(reader.facts, read(reader.token_units, position) * FACTS + fact))
        write(reader.sequence, position, _address((before << np.uint64(32) | after) * GOLDEN, kind))
        before = after
    write(reader.sequence, tokens, _address((before << np.uint64(32)) * GOLDEN, kind))
    return count_units(reader, tokens + (tokens > 0), units)


@inlined
def _character(reader: Reader, index: int) -> tuple[np.uint64, np.uint64, bool, int]:
    """Its lower case, its shape, whether words are made of it, and its length."""
    point, length = character_at(reader.data, index)
    if point >= _PLANE:
        return np.uint64(point), np.uint64(_PLANE), False, length
    entry = read(reader.characters, point)
    return np.uint64(entry & 0xFFFF), np.uint64(entry >> 16 & 0xFFFF), entry >= _IN_WORD, length


@inlined
def span_of(reader: Reader, unit: int) -> tuple[int, int]:
    """Where a token is first seen."""
    position = read(reader.firsts, unit)
    return read(reader.spans, 2 * position), read(reader.spans, 2 * position + 1)


@inlined
def fill_facts(reader: Reader, index: int, stop: int, unit: int) -> None:
    letters = shapes = GOLDEN
    lower = shape_before = np.uint64(0)
    while index < stop:
        lower, shape, in_word, length = _character(reader, index)
        letters = mix(letters, lower) if in_word else letters
        shapes = mix(shapes, shape) if shape != shape_before else shapes
        shape_before, index = shape, index + length
    letters = shapes if letters == GOLDEN else letters
    write(reader.facts, unit * FACTS, finish(letters) >> np.uint64(32))
    write(reader.facts, unit * FACTS + 1, finish(shapes) >> np.uint64(32))
    write(reader.facts, unit * FACTS + 2, lower)


@inlined
def fill_features(reader: Reader, index: int, stop: int, features: Array, count: int) -> int:
    """Write a token's words and n-grams after so many features, and return the new number.

    With a space at each end of the token, the n-grams are every trigram, the first and last 4-gram,
    and each character outside ASCII. More would add time and little accuracy. A token of one
    character is just a word.
    """
    lower, _, _, length = _character(reader, index)
    if index + length >= stop:
        write(features, count, _address(mix(GOLDEN, lower), WORD))
        return count + 1
    word, seen, window = GOLDEN, 0, _SPACE  # the last four characters, in 16 bits each
    while index <= stop:
        lower, in_word, length = _SPACE, False, 1
        if index < stop:
            lower, _, in_word, length = _character(reader, index)
        write(features, count, _address(word, WORD))
        count += (word != GOLDEN) & (not in_word)
        word = np.uint64(choose(in_word, int64(mix(word, lower)), int64(GOLDEN)))
        window = window << np.uint64(16) | lower & np.uint64(0xFFFF)
        write(features, count, _address(scramble(window << np.uint64(16)), NGRAM))
        count += window >> np.uint64(32) != 0
        seen += 1
        if seen == 3 or index >= stop:
            write(features, count, _address(scramble(window), NGRAM))
            count += 1
        write(features, count, _address(scramble(lower), NGRAM))
        count += lower >= 128
        index += length
    return count
