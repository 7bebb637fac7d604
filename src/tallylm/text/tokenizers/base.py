"""What every tokenizer offers."""

import codecs
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from tallylm import scratch
from tallylm.arrays import Array, frozen, offsets_of, ranges
from tallylm.parallel import map_shards
from tallylm.text.documents import Documents, Texts

Unit = Literal["stream", "line", "record"]
"""What a model was fitted on. A record may hold newlines, so it needs an end marker of its own."""

NO_TOKEN = -1
MAX_VOCABULARY = 2**24 - 3
UNKNOWN_PIECE = b"<unk>"
END_NAME = "</s>"
RECORD_END_PIECE = b"\n\n"  # no splitter yields it, and it prints as a paragraph break
SPELLING_STOP = 256


class Framed(NamedTuple):
    """Texts, and whether the end marker stands before and after each."""

    texts: Texts
    opened: bool = False
    closed: bool = False


class Encoded(NamedTuple):
    documents: Documents
    oov: Array  # unknown words or characters in each document
    spelling: Array  # the nats that it takes to spell them out


class TokenBuffers(NamedTuple):
    """What an encoding kernel fills."""

    tokens: Array
    offsets: Array
    oov: Array
    spelling: Array

    @classmethod
    def allocate(cls, tokens: int, texts: int) -> "TokenBuffers":
        return cls(
            np.empty(tokens, np.int32),
            np.zeros(texts + 1, np.int64),
            np.zeros(texts, np.int64),
            np.zeros(texts, np.float64),
        )

    def encoded(self, framed: Framed) -> Encoded:
        given = np.full(len(self.oov), framed.opened, np.int64)
        documents = Documents(self.tokens[: self.offsets[-1]], self.offsets, given)
        return Encoded(documents, self.oov, self.spelling)


class Tokenizer(ABC):
    """Turns text into token ids and back.

    `pieces` holds the bytes that each token prints as. `end` is the end marker, which also
    stands before a line or record as its only context. For streams and lines it is the newline.
    """

    spec: str
    unit: Unit
    pieces: Texts
    end: int
    unknown: int = NO_TOKEN
    by_subwords: bool = False
    joins_line_end: bool = False  # a line's newline is tokenized with it, and is no marker
    leads: bool = True  # not for a model with a start token of its own
    normalization: str = "none"  # the Unicode form that text is brought to before `encode`

    @abstractmethod
    def encode(self, framed: Framed) -> Encoded: ...

    @abstractmethod
    def token_stops(self, text: bytes) -> Array:
        """The byte before which each of the text's tokens ends. Markers are not among them."""

    @abstractmethod
    def grown(self, batches: Iterable[Framed]) -> Self:
        """This tokenizer with the new tokens of the text added. Known tokens keep their ids."""

    def without_skipped(self, texts: Texts) -> Texts:
        """The texts less any markup that `encode` skips."""
        return texts

    def with_pieces(self, pieces: Texts) -> Self:
        """The same kind of tokenizer over these tokens, of which the first few are fixed."""
        raise NotImplementedError

    def normalizing(self, form: str) -> Self:
        """The same tokens, for text in this Unicode form."""
        tokenizer = copy.copy(self)
        tokenizer.normalization = form
        return tokenizer

    def keeping(self, wanted: Array) -> tuple[Self, Array]:
        """This tokenizer with only the wanted tokens and its markers, and a mask of those.

        Only a tokenizer that learns an unknown token can lose any.
        """
        if self.spec not in ("word", "char"):
            return self, np.ones(len(self), np.bool_)
        kept = wanted.copy()
        kept[[self.unknown, self.end]] = True
        return self.with_pieces(self.pieces[kept]).normalizing(self.normalization), kept

    def learn(self, batches: Iterable[Framed]) -> tuple[Self, Documents]:
        """Grow on the text, and encode it. The batches may be gone through twice."""
        tokenizer = self.grown(batches)
        return tokenizer, tokenizer.encode_all(batches)

    def encode_all(self, batches: Iterable[Framed]) -> Documents:
        return Documents.join(part.documents for part in map_shards(self.encode, batches))

    def __len__(self) -> int:
        return len(self.pieces)

    @cached_property
    def vocabulary(self) -> Sequence[str]:
        names = self._names()
        if self.unit != "stream":
            names[self.end] = END_NAME
        return tuple(names)

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        """Whether both cut text into the same ids, apart from a record's end marker."""
        shared = min(len(self), len(other))
        extra = sum(each.unit == "record" and each.by_subwords for each in (self, other)) == 1
        alike = self.spec == other.spec or (self.by_subwords and other.by_subwords)
        if not alike or abs(len(self) - len(other)) != extra:
            return False
        return self._names()[:shared] == other._names()[:shared]

    def _names(self) -> list[str]:
        return [
            f"<0x{piece[0]:02X}>" if len(piece) == 1 and piece[0] > 127 else piece.decode()
            for piece in self.pieces
        ]

    def printer(self, prompt: str) -> Callable[[int], str]:
        """A function that gives the text of each token that follows `prompt`, in turn."""
        pieces = self._piece_list
        decode = codecs.getincrementaldecoder("utf-8")("ignore").decode
        return lambda token: decode(pieces[token])

    @cached_property
    def printed_sizes(self) -> list[int]:
        """The bytes that each token adds to a text, at least one."""
        sizes: list[int] = (self.pieces.sizes + (self.spec == "word")).clip(1).tolist()
        return sizes

    @property
    def by_letters(self) -> bool:
        return self.spec != "word" and not self.by_subwords

    @cached_property
    def _piece_list(self) -> list[bytes]:
        return list(self.pieces)

    def arrays(self) -> dict[str, Array]:
        """What the model file holds of this tokenizer."""
        return {"pieces": self._piece_octets(), "sizes": self.pieces.sizes.astype(np.uint32)}

    def _piece_octets(self) -> Array:
        octets, starts, stops = self.pieces.arrays
        if len(starts) and np.array_equal(starts[1:], stops[:-1]):
            return octets[starts[0] : stops[-1]]
        parts = (self.pieces[part] for part in scratch.slices(len(starts)))
        return scratch.concatenate((octets[ranges(p.starts, p.sizes)] for p in parts), np.uint8)

    def _markers(self, framed: Framed) -> tuple[int, int]:
        return self.end if framed.opened else NO_TOKEN, self.end if framed.closed else NO_TOKEN

    def spelling_cost(self, piece: bytes) -> float:
        """The nats that it takes to spell out an unknown token."""
        return float(self._spelling_costs[[*piece, SPELLING_STOP]].sum())

    @cached_property
    def _spelling_costs(self) -> Array:
        """Nats for each byte of an unknown token and for its end, from the known tokens' bytes."""
        counts = np.append(scratch.histogram(self._piece_octets(), 256), len(self)) + 1.0
        return frozen(np.log(counts.sum() / counts), np.float64)


def end_piece(unit: Unit) -> bytes:
    return RECORD_END_PIECE if unit == "record" else b"\n"


def stored_pieces(arrays: dict[str, Array]) -> Texts:
    offsets = offsets_of(arrays["sizes"].astype(np.uint32))
    if offsets[-1] != arrays["pieces"].nbytes:
        raise ValueError("the vocabulary does not match its sizes")
    return Texts(arrays["pieces"].tobytes(), offsets[:-1], offsets[1:])
