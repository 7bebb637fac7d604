"""Many documents as one flat array plus offsets: `Texts` of bytes, `Documents` of tokens.

The functions after the two classes find and cut the lines of `Texts`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of, ranges
from tallylm._base.errors import InputError
from tallylm._kernels.jit import kernel
from tallylm._runtime import scratch

_NEWLINE, _RETURN = ord("\n"), ord("\r")
_FEW = 32  # texts, up to which Python is done before NumPy has started


@dataclass(frozen=True)
class Texts:
    """UTF-8 texts. Text `i` is `data[starts[i]:stops[i]]`; bytes between texts mean nothing."""

    data: bytes
    starts: Array  # int64[texts]
    stops: Array  # int64[texts]

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Texts":
        return cls.of_bytes(list(map(utf8, strings)))

    @classmethod
    def of_bytes(cls, pieces: Sequence[bytes]) -> "Texts":
        if len(pieces) <= _FEW:
            offsets = np.array([0, *accumulate(map(len, pieces))], np.int64)
        else:
            offsets = offsets_of(np.fromiter(map(len, pieces), np.int64, len(pieces)))
        return cls(b"".join(pieces), offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[bytes]:
        data = self.data
        return (data[a:b] for a, b in zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    def __getitem__(self, chosen: Array | slice) -> "Texts":
        return Texts(self.data, self.starts[chosen], self.stops[chosen])

    def __add__(self, other: "Texts") -> "Texts":
        if not len(other):
            return self
        shift = len(self.data)
        starts, stops = other.starts + shift, other.stops + shift
        return Texts(
            self.data + other.data, np.append(self.starts, starts), np.append(self.stops, stops)
        )

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, np.uint8)

    @property
    def sizes(self) -> Array:
        sizes: Array = self.stops - self.starts
        return sizes

    @property
    def total_size(self) -> int:
        if len(self.starts) <= _FEW:
            return int(sum(self.stops.tolist()) - sum(self.starts.tolist()))
        return int(self.sizes.sum())

    @cached_property
    def arrays(self) -> tuple[Array, Array, Array]:
        """The texts as kernels take them."""
        return self.array, frozen(self.starts, np.int64), frozen(self.stops, np.int64)

    def __reduce__(self) -> tuple[type, tuple[bytes, Array, Array]]:
        """Without `arrays`, which would be a second copy."""
        return Texts, (self.data, self.starts, self.stops)

    def strings(self) -> list[str]:
        return [text.decode() for text in self]


@dataclass(frozen=True, init=False)
class Documents:
    """Token ids. Document `i` is `tokens[offsets[i]:offsets[i + 1]]`.

    The first `given[i]` tokens of a document are context alone. Fitting does not count them as
    outcomes and evaluation ignores their scores, so a model may skip them.
    """

    tokens: Array  # int32[tokens]
    offsets: Array  # int64[documents + 1]
    given: Array  # int64[documents]

    def __init__(self, tokens: Array, offsets: Array, given: Array) -> None:
        vars(self).update(
            tokens=frozen(tokens, np.int32),
            offsets=frozen(offsets, np.int64),
            given=frozen(given, np.int64),
        )

    @classmethod
    def of(cls, documents: Sequence[Sequence[int] | Array]) -> "Documents":
        tokens = np.concatenate([np.zeros(0, np.int32), *documents])
        return cls(tokens, offsets_of(list(map(len, documents))), np.zeros(len(documents)))

    @classmethod
    def join(cls, parts: Iterable["Documents"]) -> "Documents":
        tokens, offsets, given = [], [np.zeros(1, np.int64)], []
        for part in parts:
            tokens.append(scratch.keep(part.tokens))
            given.append(scratch.keep(part.given))
            if len(part):
                offsets.append(scratch.keep(part.offsets[1:] + offsets[-1][-1]))
        columns = (tokens, np.int32), (offsets, np.int64), (given, np.int64)
        return cls(*(scratch.concatenate(*column) for column in columns))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return (self.tokens[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    @property
    def lengths(self) -> Array:
        lengths: Array = self.offsets[1:] - self.offsets[:-1]
        return lengths

    def are_within(self, vocabulary: int) -> bool:
        """Whether every token is one of so many."""
        return _count_outside(self.tokens, vocabulary) == 0

    def predicted(self) -> Array:
        """A mask of the tokens that are not given."""
        mask = scratch.full(len(self.tokens), True, np.bool_)
        for part in scratch.slices(len(self)):
            mask[ranges(self.offsets[part], self.given[part])] = False
        return mask

    def take(self, chosen: Array) -> "Documents":
        lengths = self.lengths[chosen]
        tokens = self.tokens[ranges(self.offsets[chosen], lengths)]
        return Documents(tokens, offsets_of(lengths), self.given[chosen])

    def none_given(self) -> "Documents":
        return Documents(self.tokens, self.offsets, np.zeros(len(self)))

    def history(self) -> Array:
        """For each token, how many precede it in its document."""
        history = scratch.empty(len(self.tokens), np.int32)
        _fill_history(self.offsets, history)
        return frozen(history, np.int32)

    def as_lines(self, newline: int) -> "Documents":
        """Each document after a given newline, unless it has one, and with one at its end."""
        starts, stops = self.offsets[:-1], self.offsets[1:]
        unended = (stops > starts) & (self.tokens[stops - 1] != newline)
        bare = self.given == 0
        tokens = scratch.inserted(
            self.tokens, np.sort(np.append(starts[bare], stops[unended])), newline
        )
        return Documents(tokens, offsets_of(self.lengths + bare + unended), np.ones(len(self)))

    def section(self, start: int, stop: int, context: int = 0) -> "Documents":
        """The tokens `start:stop`, after up to `context` given ones from the same document."""
        first = int(np.searchsorted(self.offsets, start, "right")) - 1
        last = int(np.searchsorted(self.offsets, stop, "left"))
        begin = max(start - context, int(self.offsets[first]))
        offsets = np.clip(self.offsets[first : last + 1], begin, stop)
        predicted_from = np.clip(self.offsets[first:last] + self.given[first:last], start, stop)
        return Documents(self.tokens[begin:stop], offsets - begin, predicted_from - offsets[:-1])


@kernel
def _count_outside(tokens: Array, vocabulary: int) -> int:
    count = 0
    for i in range(len(tokens)):
        count += (tokens[i] < 0) | (tokens[i] >= vocabulary)
    return count


@kernel
def _fill_history(offsets: Array, history: Array) -> None:
    for document in range(len(offsets) - 1):
        counts = history[offsets[document] : offsets[document + 1]]
        for i in range(len(counts)):
            counts[i] = i


def utf8(string: str) -> bytes:
    try:
        return string.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text holds {string[error.start]!a}, half of a surrogate pair"
        ) from None


def open_characters(data: bytes | Array) -> Array:
    """A mask of the UTF-8 bytes that start a character."""
    opens: Array = np.frombuffer(memoryview(data), np.uint8) & 0xC0 != 0x80  # type: ignore[arg-type]
    return opens


def count_newlines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == _NEWLINE))


def whole_lines(data: bytes) -> Texts:
    """Each line with its line end."""
    stops = np.flatnonzero(np.frombuffer(data, np.uint8) == _NEWLINE) + 1
    if data and not data.endswith(b"\n"):
        stops = np.append(stops, len(data))
    return Texts(data, np.concatenate([np.zeros(1, np.int64), stops])[:-1], stops)


def without_line_ends(texts: Texts) -> Texts:
    """Drop a final LF or CRLF from each text."""
    if not texts.data:
        return texts
    data, starts, stops = texts.arrays
    ended = (stops > starts) & (data[stops - 1] == _NEWLINE)
    stops = stops - ended
    if b"\r" in texts.data:
        stops -= ended & (stops > starts) & (data[stops - 1] == _RETURN)
    return Texts(texts.data, starts, stops)


def normalised(texts: Texts) -> Texts:
    """Each text with LF for CRLF, and with no byte-order mark."""
    bom = "\ufeff".encode()
    has_marks = bom[0] in texts.data and bom[0] in texts.array[texts.starts[texts.sizes > 0]]
    if b"\r" not in texts.data and not has_marks:
        return texts
    return Texts.of_bytes([text.removeprefix(bom).replace(b"\r\n", b"\n") for text in texts])


def split_lines(texts: Texts) -> tuple[Texts, Array]:
    """Cut texts at their newlines. Text `i` becomes the lines `offsets[i]:offsets[i + 1]`."""
    newlines = np.flatnonzero(texts.array == _NEWLINE)
    first = np.searchsorted(newlines, texts.starts)
    inner = np.searchsorted(newlines, texts.stops) - first
    offsets = offsets_of(inner + 1)
    starts, stops = np.repeat(texts.starts, inner + 1), np.repeat(texts.stops, inner + 1)
    cuts, ended = newlines[ranges(first, inner)], ranges(offsets[:-1], inner)
    stops[ended], starts[ended + 1] = cuts, cuts + 1
    return Texts(texts.data, starts, stops), offsets
