"""The `char`, `byte` and `char+byte` tokenizers."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

import numpy as np

from tallylm.arrays import Array, frozen
from tallylm.kernels.jit import inlined, int64, kernel
from tallylm.kernels.memory import read, write
from tallylm.text.documents import Texts, open_characters
from tallylm.text.tokenizers.base import (
    NO_TOKEN,
    RECORD_END_PIECE,
    SPELLING_STOP,
    UNKNOWN_PIECE,
    Encoded,
    Framed,
    TokenBuffers,
    Tokenizer,
    Unit,
    end_piece,
)

_CODE_POINTS = 0x110000
# A character seen once stays in bytes, which teaches the model how new ones are spelled.
_MIN_COUNT = {"char": 1, "char+byte": 2, "byte": np.inf}


class CharacterTokenizer(Tokenizer):
    """One token a known character. Any other is `<unk>` for `char`, and else its UTF-8 bytes."""

    def __init__(self, spec: str, unit: Unit, pieces: Texts | None = None) -> None:
        self.spec, self.unit = spec, unit
        if spec == "char":
            self.unknown, self.end = 0, 1
            first = [UNKNOWN_PIECE, end_piece(unit)]
        else:
            self.end = 256 if unit == "record" else ord("\n")
            first = [bytes([octet]) for octet in range(256)]
            first += [RECORD_END_PIECE] * (unit == "record")
        self.pieces = Texts.of_bytes(first) if pieces is None else pieces
        if list(self.pieces[: len(first)]) != first:
            raise ValueError("the vocabulary lacks its fixed tokens")

    @cached_property
    def _ids(self) -> Array:
        """The token of each code point, up to one past the highest that is known."""
        texts = (piece.decode(errors="ignore") for piece in self.pieces)
        known = {ord(text): token for token, text in enumerate(texts) if len(text) == 1}
        ids = np.full(max(known, default=0) + 2, NO_TOKEN, np.int32)
        ids[list(known)] = list(known.values())
        return frozen(ids, np.int32)

    def grown(self, batches: Iterable[Framed]) -> Self:
        counts = np.zeros(_CODE_POINTS + 1, np.int64)
        for batch in batches:
            _count_characters(*batch.texts.arrays, counts)
        counts[np.flatnonzero(self._ids != NO_TOKEN)] = 0
        new = [chr(point).encode() for point in np.flatnonzero(counts >= _MIN_COUNT[self.spec])]
        return self.with_pieces(Texts.of_bytes([*self.pieces, *new]))

    def token_stops(self, text: bytes) -> Array:
        opens = open_characters(text)
        if self.unknown == NO_TOKEN and not opens.all():
            points = np.frombuffer(text.decode().encode("utf-32-le"), np.int32)
            opens |= (self._ids.take(points, mode="clip") == NO_TOKEN)[np.cumsum(opens) - 1]
        return np.flatnonzero(np.append(opens, True))[1:]

    def with_pieces(self, pieces: Texts) -> Self:
        return type(self)(self.spec, self.unit, pieces)

    def encode(self, framed: Framed) -> Encoded:
        texts = framed.texts
        buffers = TokenBuffers.allocate(int(texts.sizes.sum()) + 2 * len(texts), len(texts))
        lead, end = self._markers(framed)
        _encode(*texts.arrays, self._ids, self._spelling_costs, self.unknown, lead, end, buffers)
        return buffers.encoded(framed)


@inlined
def character_at(octets: Array, index: int) -> tuple[int, int]:
    """The code point that starts here in valid UTF-8, and its length."""
    point = int64(read(octets, index))
    if point < 0x80:
        return point, 1
    length = 2 + int(point >= 0xE0) + int(point >= 0xF0)
    point &= 0x7F >> length
    for following in range(index + 1, index + length):
        point = point << 6 | read(octets, following) & 0x3F
    return point, length


@kernel
def _count_characters(octets: Array, starts: Array, stops: Array, counts: Array) -> None:
    for text in range(len(starts)):
        index = starts[text]
        while index < stops[text]:
            point, length = character_at(octets, index)
            counts[point] += 1
            index += length


@kernel
def _encode(
    octets: Array,
    starts: Array,
    stops: Array,
    ids: Array,
    costs: Array,
    unknown: int,
    lead: int,
    end: int,
    out: TokenBuffers,
) -> None:
    size = 0
    for text in range(len(starts)):
        write(out.tokens, size, lead)
        size += lead != NO_TOKEN
        index = starts[text]
        while index < stops[text]:
            point, length = character_at(octets, index)
            token = read(ids, min(point, len(ids) - 1))
            if token != NO_TOKEN:
                write(out.tokens, size, token)
                size += 1
            elif unknown == NO_TOKEN:
                for octet in range(index, index + length):
                    write(out.tokens, size, octets[octet])
                    size += 1
            else:
                write(out.tokens, size, unknown)
                size += 1
                out.oov[text] += 1
                out.spelling[text] += costs[SPELLING_STOP]
                for octet in range(index, index + length):
                    out.spelling[text] += costs[octets[octet]]
            index += length
        write(out.tokens, size, end)
        size += end != NO_TOKEN
        out.offsets[text + 1] = size
