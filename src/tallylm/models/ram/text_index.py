"""The training text with hash indexes into it, which stand in for tables of long contexts.

Nearly every long context is seen once, so a table of them would be the text many times over. A
match model, as in the PAQ compressors, points at one earlier passage that ends like the context.
It follows that passage for as long as it predicts well, so a match may have any length, and only
every few positions need be indexed. Slots hold no check bits: a candidate is compared with the
text itself.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of
from tallylm._kernels.hashing import GOLDEN, mix
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import (
    choose,
    leading_zeros,
    load_word,
    prefetch,
    read,
    store_word,
    write,
)
from tallylm._runtime import scratch
from tallylm.text.tokenizers import NO_TOKEN

MAX_LENGTH = 64  # a longer match counts as this long
MAX_TOKENS = 2**31 - 1
MARGIN = 8  # bytes are read as whole words, so there are spare ones at both ends
# What `follow_matches` writes for each position.
POINTER, LENGTH, PREDICTED = range(3)
# The columns of `TextIndex.layout`.
_ORDER, _STRIDE, _FIRST_SLOT, _SLOTS = range(4)
_ONE_BYTE_COVERS = 0.99
_RECOVERS_FROM = 8  # a match this long outlives a wrong token, as where one name differs
_CHUNK = 256
_SAMPLED_SLOTS = 1 << 16


class TextIndex(NamedTuple):
    text: Array  # uint8: a code of `width` bytes for each token, between margins
    alphabet: Array  # int32[256 ** width]: each code's token; code 0 is for all the rarest
    codes: Array  # int32[vocabulary]: each token's code
    slots: Array  # uint8: positions in the text, of `slot_width` bytes each; 0 in an empty slot
    layout: Array  # int64[match models, 4]
    size: int  # tokens
    width: int
    slot_width: int

    @classmethod
    def of(
        cls,
        text: Array,
        alphabet: Array,
        matches: Sequence[tuple[int, int]],
        vocabulary: int,
        counts: Sequence[int],
        slots: Array | None = None,
    ) -> "TextIndex":
        """`counts` are each match model's slots. Unsafe arrays raise `ValueError`."""
        width = 1 if len(alphabet) <= 256 else 2
        alphabet = np.append(alphabet, np.full(256**width - len(alphabet), NO_TOKEN))
        size = (len(text) - 2 * MARGIN) // width
        if not (len(counts) == len(matches) and all(0 < n <= size + 1 for n in counts)):
            raise ValueError("the text does not match its index")
        starts, slot_width = offsets_of(counts), max(1, (size.bit_length() + 7) // 8)
        slot_bytes = int(starts[-1]) * slot_width + MARGIN
        slots = scratch.zeros(slot_bytes, np.uint8) if slots is None else slots
        known = NO_TOKEN <= alphabet.min() <= alphabet.max() < vocabulary
        if not (known and len(slots) == slot_bytes and 0 <= size <= MAX_TOKENS):
            raise ValueError("the text does not match its index")
        codes, used = np.zeros(vocabulary, np.int32), np.flatnonzero(alphabet != NO_TOKEN)
        codes[alphabet[used]] = used
        layout = np.column_stack([np.reshape(matches, (-1, 2)), starts[:-1], counts])
        return cls(
            frozen(text, np.uint8),
            frozen(alphabet, np.int32),
            frozen(codes, np.int32),
            frozen(slots, np.uint8),
            frozen(layout, np.int64),
            size,
            width,
            slot_width,
        )

    @classmethod
    def restore(
        cls, arrays: Mapping[str, Array], matches: Sequence[tuple[int, int]], vocabulary: int
    ) -> "TextIndex":
        if not matches:
            return NO_INDEX
        text, slots = (frozen(arrays[name], np.uint8).ravel() for name in ("text", "slots"))
        alphabet, counts = (frozen(arrays[n], np.int32).ravel() for n in ("alphabet", "counts"))
        return cls.of(text, alphabet, matches, vocabulary, counts.tolist(), slots)

    @classmethod
    def build(
        cls, tokens: Array, matches: Sequence[tuple[int, int]], vocabulary: int
    ) -> "TextIndex":
        """`tokens` may hold `NO_TOKEN`, for one that an earlier index had no code for."""
        counts = np.zeros(vocabulary + 1, np.int64)
        for chunk in scratch.chunks(tokens):
            counts += np.bincount(chunk + 1, minlength=vocabulary + 1)
        counts = counts[1:]
        common = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        width = 1 if counts[common[:255]].sum() >= _ONE_BYTE_COVERS * counts.sum() else 2
        common = common[: 256**width - 1]
        codes = np.zeros(vocabulary + 1, f"<u{width}")  # the last is that of `NO_TOKEN`
        codes[common] = 1 + np.arange(len(common))
        text = scratch.zeros(len(tokens) * width + 2 * MARGIN, np.uint8)
        for part in scratch.slices(len(tokens)):
            text[MARGIN:-MARGIN].view(codes.dtype)[part] = codes[tokens[part]]

        def indexed(slots: Sequence[int]) -> "TextIndex":
            index = cls.of(text, np.append(NO_TOKEN, common), matches, vocabulary, slots)
            return index.without(np.zeros((0, 2)))

        # A slot for each indexed position is too many where the text repeats itself.
        return indexed(indexed([len(tokens) // s + 1 for _, s in matches])._distinct_contexts())

    def _distinct_contexts(self) -> list[int]:
        """For each match model, estimated from the share of its first slots that stayed empty."""
        estimates = []
        for first, count in self.layout[:, _FIRST_SLOT:].tolist():
            sampled = min(count, _SAMPLED_SLOTS)
            slots = self.slots[first * self.slot_width :][: sampled * self.slot_width]
            empty = 1 - slots.reshape(sampled, -1).any(axis=1).mean()
            estimates.append(int(np.clip(-count * np.log(max(empty, 0.1)), 1, count)))
        return estimates

    def without(self, spans: Array) -> "TextIndex":
        """The same text, indexed but for some rising (start, stop) spans."""
        slots = scratch.zeros(len(self.slots), np.uint8)
        edges = np.clip([0, *np.ravel(spans), self.size], 0, self.size).astype(np.int64)
        if len(self.layout):
            _fill_slots(self, edges.reshape(-1, 2), slots, np.zeros(_CHUNK, np.int64))
        return self._replace(slots=frozen(slots, np.uint8))

    def tokens(self) -> Array:
        tokens = scratch.empty(self.size, np.int32)
        codes = self.text[MARGIN : MARGIN + self.size * self.width].view(f"<u{self.width}")
        for part in scratch.slices(self.size):
            tokens[part] = self.alphabet[codes[part]]
        return tokens

    def arrays(self) -> dict[str, Array]:
        used = max(np.flatnonzero(self.alphabet != NO_TOKEN), default=0) + 1
        stored = {"text": self.text, "alphabet": self.alphabet[:used], "slots": self.slots}
        stored["counts"] = self.layout[:, _SLOTS].astype(np.int32)
        return stored if len(self.layout) else {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())


NO_INDEX = TextIndex.of(np.zeros(2 * MARGIN, np.uint8), np.array([NO_TOKEN]), (), 0, ())


@inlined
def _slot_of(index: TextIndex, match: int, text: Array, position: int) -> int:
    """The byte where the slot starts, for the context that ends before `position` of `text`."""
    end, state = MARGIN + position * index.width, GOLDEN
    left = read(index.layout, 4 * match + _ORDER) * index.width
    while left > 8:
        state = mix(state, load_word(text, end - 8))
        end, left = end - 8, left - 8
    state = mix(mix(state, load_word(text, end - 8) >> np.uint64(64 - 8 * left)), GOLDEN)
    slot = int64(state >> np.uint64(32)) * read(index.layout, 4 * match + _SLOTS) >> 32
    return int64(read(index.layout, 4 * match + _FIRST_SLOT) + slot) * index.slot_width


@kernel
def _fill_slots(index: TextIndex, spans: Array, slots: Array, pending: Array) -> None:
    """The latest position keeps a slot."""
    others = ~np.uint64((1 << 8 * index.slot_width) - 1)
    for match in range(len(index.layout)):
        order, stride = index.layout[match, _ORDER], index.layout[match, _STRIDE]
        for span in range(len(spans)):
            for start in range(spans[span, 0] + order, spans[span, 1], _CHUNK * stride):
                count = min(_CHUNK, (spans[span, 1] - start + stride - 1) // stride)
                for i in range(count):
                    write(pending, i, _slot_of(index, match, index.text, start + i * stride))
                    prefetch(slots, read(pending, i))
                for i in range(count):
                    at = read(pending, i)
                    word = load_word(slots, at) & others | np.uint64(start + i * stride)
                    store_word(slots, at, word)


@inlined
def _common_length(index: TextIndex, pointer: int, coded: Array, position: int, most: int) -> int:
    """How many tokens agree before `pointer` of the training text and `position` of this one."""
    there, here = MARGIN - 8 + pointer * index.width, MARGIN - 8 + position * index.width
    length = int64(0)
    while True:
        different = load_word(index.text, there - length) ^ load_word(coded, here - length)
        length += leading_zeros(different) >> 3
        if different or length >= most * index.width:
            return min(length >> (index.width - 1), most)


@kernel
def follow_matches(
    index: TextIndex,
    tokens: Array,
    history: Array,
    start: int,
    stop: int,
    coded: Array,
    matches: Array,
) -> None:
    """Work out `matches[:, :, start:stop]`, each position from the tokens and the match before it.

    `coded` takes the tokens in the form of the index's text.
    """
    width = index.width
    slot_mask, code_mask = (1 << 8 * index.slot_width) - 1, (1 << 8 * width) - 1
    for i in range(max(start - 1, 0), (stop - 1) * (len(matches) > 0)):
        store_word(coded, MARGIN + i * width, np.uint64(read(index.codes, read(tokens, i))))
    for match in range(len(matches)):
        order = index.layout[match, _ORDER]
        pointers, lengths = matches[match, POINTER], matches[match, LENGTH]
        predicted, before = matches[match, PREDICTED], max(start - 1, 0)
        pointer, length = int64(read(pointers, before)), int64(read(lengths, before))
        expected = int64(read(predicted, before))
        for first in range(start, stop, _CHUNK):
            # Three passes, each of which fetches what the next reads. `pointers` is their scratch.
            last = min(first + _CHUNK, stop)
            for i in range(max(first, order), last):
                prefetch(index.slots, _slot_of(index, match, coded, i))
            for i in range(first, last):
                found = int64(0)
                if read(history, i) >= order:
                    slot = load_word(index.slots, _slot_of(index, match, coded, i))
                    found = min(int64(slot) & slot_mask, max(index.size - 1, 0))
                prefetch(index.text, MARGIN + found * width - 4)
                write(pointers, i, found)
            for i in range(first, last):
                right = (expected == read(tokens, max(i - 1, 0))) | (expected == NO_TOKEN)
                goes_on = (pointer > 0) & (pointer + 1 < index.size) & (read(history, i) > 0)
                goes_on &= right | (length >= _RECOVERS_FROM)
                pointer = choose(goes_on, pointer + 1, 0)
                length = choose(goes_on & right, min(length + 1, MAX_LENGTH), 0)
                found = int64(read(pointers, i))
                most = min(found, int64(read(history, i)), MAX_LENGTH)
                agreed = _common_length(index, found, coded, i, most)
                better = (agreed >= order) & (agreed > length)
                pointer, length = choose(better, found, pointer), choose(better, agreed, length)
                code = int64(load_word(index.text, MARGIN + pointer * width)) & code_mask
                expected = choose(pointer > 0, int64(read(index.alphabet, code)), NO_TOKEN)
                write(pointers, i, pointer)
                write(lengths, i, length)
                write(predicted, i, expected)
