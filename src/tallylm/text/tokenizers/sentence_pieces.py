"""The tokenizer of a SentencePiece `.model` file, on the `sentencepiece` library."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from tallylm._base.arrays import Array, offsets_of, sums_between
from tallylm._base.errors import OptionError, require
from tallylm._io.urls import as_path, local_file, size_of_file
from tallylm._kernels.jit import int64, kernel
from tallylm._kernels.memory import read, write
from tallylm.text.documents import Documents, Texts, open_characters
from tallylm.text.tokenizers.base import (
    ERASED_BYTE,
    NO_TOKEN,
    SPELLING_STOP,
    UNKNOWN_PIECE,
    Encoded,
    Framed,
    TokenBuffers,
    Tokenizer,
    Unit,
    end_piece,
    stops_in_bytes,
    stored_pieces,
)
from tallylm.text.tokenizers.close_calls import APART, CONTINUES, NEWLINE, OPENS, Unigrams
from tallylm.text.tokenizers.word_cache import SPACE_MARK, WordCache

_LARGEST_FILE = 1 << 28
_BYTE_NAME = re.compile(r"<0x([0-9A-F]{2})>")
_SPANS_WORDS = re.compile(f"[^{SPACE_MARK}\n]{SPACE_MARK}")
_SAMPLED_NAMES, _MOST_FOREIGN = 1000, 0.05
# Ids past the library's own: a newline, a later character of an unknown run, and that run's token.
_NEWLINE, _MORE_UNKNOWN, _UNKNOWN_RUN = range(3)


class _ModelFile(NamedTuple):
    """A `.model` file, as the library reads it."""

    definition: bytes
    backend: Any
    names: list[str]  # by the library's id, as are the masks
    is_special: Array
    is_byte: Array
    added_bytes: int  # most put a space before a line

    @classmethod
    def parse(cls, definition: bytes) -> Self:
        from sentencepiece import SentencePieceProcessor

        try:
            backend = SentencePieceProcessor.from_proto(definition)
            ids = list(range(len(backend)))
            tests = backend.is_control, backend.is_unknown, backend.is_unused, backend.is_byte
            masks: Array = np.array([test(ids) for test in tests], np.bool_)
            names, added_bytes = backend.id_to_piece(ids), len(backend.normalize("a")) - 1
        except (RuntimeError, ValueError, OSError):
            raise ValueError("it is not a SentencePiece model") from None
        return cls(definition, backend, names, masks.max(axis=0), masks[-1], added_bytes)


class SentencePieceTokenizer(Tokenizer):
    """The library cuts each line into pieces, and a piece's token is found by its name.

    The names are the model's own pieces, or else the words of a KenLM model. Those may lack some
    pieces, and may have runs of characters that are unknown to SentencePiece.
    """

    spec, by_subwords = "sentencepiece", True
    unknown, end = 0, 1

    def __init__(self, unit: Unit, file: _ModelFile, names: Sequence[str] | None = None) -> None:
        self.unit, self._file = unit, file
        if names is None:
            usable = zip(file.names, file.is_byte | ~file.is_special, strict=True)
            names = [name for name, is_usable in usable if is_usable and name != "\n"]
        fixed = [UNKNOWN_PIECE.decode(), end_piece(unit).decode(), *"\n" * (unit == "record")]
        self.fixed, self._all_names = len(fixed), [*fixed, *names]

    @classmethod
    def open(cls, name: str, unit: Unit) -> Self:
        path = as_path(name)
        require(path.is_file(), f"there is no SentencePiece file {path}")
        is_small = size_of_file(path) <= _LARGEST_FILE
        require(is_small, f"{path} is too large for a SentencePiece model")
        try:
            return cls(unit, _ModelFile.parse(local_file(path).read_bytes()))
        except ValueError as error:
            raise OptionError(f"cannot use {path}: {error}") from None

    @classmethod
    def restore(cls, unit: Unit, arrays: dict[str, Array]) -> Self:
        file = _ModelFile.parse(arrays["definition"].tobytes())
        return cls(unit, file, stored_pieces(arrays).strings())

    def arrays(self) -> dict[str, Array]:
        names = Texts.of(self._all_names[self.fixed :])
        definition = np.frombuffer(self.definition, np.uint8)
        return {"definition": definition, "pieces": names.array, "sizes": names.sizes.astype("u4")}

    @property
    def definition(self) -> bytes:
        return self._file.definition

    def with_names(self, names: Sequence[str]) -> Self:
        return type(self)(self.unit, self._file, names)

    def can_give(self, names: Sequence[str]) -> bool:
        """Whether nearly all are its pieces, or runs of characters that it does not know."""
        own, sample = set(self._file.names), names[:: 1 + len(names) // _SAMPLED_NAMES]
        others = [name for name in sample if name not in own]
        foreign = sum(name not in self._file.backend.encode_as_pieces(name) for name in others)
        return foreign <= _MOST_FOREIGN * len(sample)

    def cuts_like(self, other: Tokenizer) -> bool:
        return isinstance(other, SentencePieceTokenizer) and other.definition == self.definition

    def has_tokens_of(self, other: Tokenizer) -> bool:
        return self.cuts_like(other) and self._names() == other._names()

    def grown(self, batches: Iterable[Framed]) -> Self:
        return self

    def _names(self) -> list[str]:
        return list(self._all_names)

    def __len__(self) -> int:
        return len(self._all_names)

    @cached_property
    def pieces(self) -> Texts:  # type: ignore[override]
        return self._spelled(self._all_names)

    def _spelled(self, names: Sequence[str]) -> Texts:
        spelled = [name.replace(SPACE_MARK, " ").encode() for name in names]
        for number, name in enumerate(names if self._file.is_byte.any() else ()):
            if byte := _BYTE_NAME.fullmatch(name):
                spelled[number] = bytes.fromhex(byte[1])
        return Texts.of_bytes(spelled)

    @cached_property
    def _own_pieces(self) -> Texts:
        return self._spelled(self._file.names)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: token for token, name in enumerate(self._all_names) if token >= self.fixed}

    @cached_property
    def _tokens_and_costs(self) -> tuple[Array, Array]:
        """For each id below `_UNKNOWN_RUN`: its token, and the nats to spell it out."""
        tokens = [self._ids.get(name, self.unknown) for name in self._file.names]
        pieces, costs = self._own_pieces, self._spelling_costs
        spelling = sums_between(costs[pieces.array], offsets_of(pieces.sizes), np.float64)
        return np.array([*tokens, self.fixed - 1, NO_TOKEN]), spelling + costs[SPELLING_STOP]

    @cached_property
    def _cache(self) -> WordCache:
        may_cut = not _SPANS_WORDS.search("\n".join(self._file.names))
        return WordCache(self._library_ids, by_lines=True, may_cut=may_cut)

    @cached_property
    def _unigrams(self) -> Unigrams | None:
        """None for a model of another kind, which shows in that it cuts words otherwise."""
        names, pieces = self._file.names, self._own_pieces
        firsts = pieces.array.take(pieces.starts, mode="clip")
        kinds = np.where(
            self._file.is_special, APART, np.where(firsts == ord(" "), OPENS, CONTINUES)
        )
        model = Unigrams.of(
            Texts.of([*names, "", "", ""]),
            np.append(kinds, [NEWLINE, APART, APART]),
            np.append(self._file.backend.get_score(list(range(len(names)))), [0, 0, 0]),
            np.append(open_characters(firsts), [0, 1, 1]),
        )
        words = "".join(names[:: 1 + len(names) // _SAMPLED_NAMES]).replace(SPACE_MARK, "")
        probes = [words[start : start + 12].encode() for start in range(0, len(words), 5)]
        docs = self._library_ids(probes).documents
        return model if np.array_equal(model.settled(docs, 200).tokens, docs.tokens) else None

    def encode(self, framed: Framed) -> Encoded:
        docs, _, spelling = self._cache.encode(Framed(framed.texts), NO_TOKEN)
        if self._cache.cuts and self._unigrams:
            docs = self._unigrams.settled(docs, int(framed.texts.sizes.max(initial=0)))
        buffers = TokenBuffers.allocate(len(docs.tokens) + 2 * len(docs) + 1, len(docs))
        buffers.spelling[:] = spelling
        lead, end = (self.end if wanted else NO_TOKEN for wanted in (framed.opened, framed.closed))
        _find_tokens(docs.tokens, docs.offsets, *self._tokens_and_costs, lead, end, buffers)
        return buffers.encoded(framed)

    def _library_ids(self, lines: list[bytes]) -> Encoded:
        """With the cost of unknown runs, and of bytes that are erased, such as spaces in a row."""
        backend, size = self._file.backend, len(self._file.names)
        listed: list[list[int]] = backend.encode(lines, num_threads=1)
        typed, spelling = np.fromiter(map(len, lines), np.int64), np.zeros(len(lines))
        spelled, unknown = np.zeros_like(typed), backend.unk_id()
        for number in [n for n, ids in enumerate(listed) if unknown in ids or lines[n] == b"\n"]:
            if lines[number] == b"\n":
                listed[number], spelled[number] = [size + _NEWLINE], 1 + self._file.added_bytes
                continue
            ids, listed[number] = listed[number], []
            for piece, name in zip(
                ids, backend.encode_as_pieces(lines[number].decode()), strict=True
            ):
                if piece != unknown:
                    listed[number].append(piece)
                    continue
                token, more = self._ids.get(name, self.unknown), len(name) - 1
                listed[number] += [size + _UNKNOWN_RUN + token, *[size + _MORE_UNKNOWN] * more]
                spelled[number] += len(name.encode())
                spelling[number] += self.spelling_cost(name.encode()) * (token == self.unknown)
        offsets = offsets_of(np.fromiter(map(len, listed), np.int64))
        flat = np.fromiter(chain.from_iterable(listed), np.int32, offsets[-1])
        (_, starts, stops), own = self._own_pieces.arrays, flat.clip(max=size - 1)
        spelled += sums_between((stops[own] - starts[own]) * (flat < size), offsets, np.int64)
        added = self._file.added_bytes * np.fromiter((line[:1] != b" " for line in lines), np.bool_)
        spelling += ERASED_BYTE * (typed + added - spelled).clip(0, typed)
        none = np.zeros_like(typed)
        return Encoded(Documents(flat, offsets, none), none, spelling)

    def token_stops(self, text: bytes) -> Array:
        ends, origin = [], 0
        for line in text.decode().split("\n"):
            found = self._file.backend.encode_as_offset_mapping(line)["offsets"]
            ends += [*(origin + stop for _, stop in found), origin := origin + len(line) + 1]
        stops = stops_in_bytes(text, ends[:-1])
        # One for each token, even if another version of the library settles a close call otherwise.
        count = len(self.encode(Framed(Texts.of_bytes([text]))).documents.tokens)
        return np.append(stops, len(text)).take(np.arange(count), mode="clip")

    def printer(self, prompt: str) -> Callable[[int], str]:
        spell, after_space = super().printer(prompt), not prompt or prompt[-1].isspace()

        def print_piece(token: int) -> str:
            nonlocal after_space
            text = spell(token).removeprefix(" " * (after_space * self._file.added_bytes))
            after_space = text.endswith("\n")
            return text

        return print_piece


@kernel
def _find_tokens(
    ids: Array, offsets: Array, tokens: Array, costs: Array, lead: int, end: int, out: TokenBuffers
) -> None:
    size = 0
    for text in range(len(offsets) - 1):
        write(out.tokens, size, lead)
        size += lead != NO_TOKEN
        for i in range(offsets[text], offsets[text + 1]):
            piece = int64(read(ids, i))
            token = read(tokens, piece) if piece < len(tokens) else piece - len(tokens)
            write(out.tokens, size, token)
            size += token != NO_TOKEN
            if token == 0:
                out.oov[text] += 1
                out.spelling[text] += costs[piece] if piece < len(costs) else 0
        write(out.tokens, size, end)
        size += end != NO_TOKEN
        out.offsets[text + 1] = size
