"""A KenLM binary as a model. It is mapped, and only the pages that a text needs are read."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from tallylm._base.arrays import Array, frozen, spans
from tallylm._base.errors import ModelFileError, OptionError, require
from tallylm._io import store
from tallylm._runtime.parallel import map_shards
from tallylm.interface import Stored, TokenScores, TopK
from tallylm.models.common import TokenState
from tallylm.models.kneser_ney import binary
from tallylm.models.kneser_ney.arpa_syntax import SENTENCE_END, SENTENCE_START, symbol_names
from tallylm.models.kneser_ney.backoff import BackoffModel, checked
from tallylm.models.kneser_ney.block import START
from tallylm.models.kneser_ney.followers import Followers, Listed
from tallylm.models.kneser_ney.packed import HASHED, Packed
from tallylm.models.kneser_ney.scoring import LN_10
from tallylm.models.kneser_ney.vocabulary import (
    are_pieces,
    pieces_need_tokens,
    symbols_for,
    tokenizer_for,
)
from tallylm.text.documents import Documents, Texts
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer
from tallylm.text.tokenizers.hashed_words import HashedWordTokenizer, murmur_keys
from tallylm.text.tokenizers.sentence_pieces import SentencePieceTokenizer
from tallylm.text.tokenizers.word_cache import SPACE_MARK

_LEAST_SHARED = 0.9  # of the smaller vocabulary, between a file and the tokenizer that made it
_POSITIONS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class KenlmModel(BackoffModel):
    """Ranking the next tokens costs far more than a score, so `eval` counts no hits."""

    scores_sparsely: ClassVar[bool] = True
    counts_hits = False

    tokenizer: Tokenizer
    ngrams: Packed
    file: binary.Binary

    @classmethod
    def open(cls, path: Path, spec: str | None) -> Self:
        """`spec` says how text is to be cut into the file's tokens."""
        with path.open("rb") as opened:
            data = np.frombuffer(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        try:
            file = binary.parse(data)
            if not spec and _has_pieces(file):
                raise pieces_need_tokens(path)
            return cls._of(data, file, *_matched(path, file, tokenizer_for(spec)))
        except binary.UnreadableError as error:
            raise ModelFileError(f"{path} {error}") from None
        except OptionError:
            raise
        except ValueError as error:
            raise store.damaged(path, error) from None

    @classmethod
    def _of(cls, data: Array, file: binary.Binary, tokenizer: Tokenizer, ids: Array) -> Self:
        ngrams = Packed.of(file.levels, data, ids, file.search)
        return cls(tokenizer.ending_lines(bool(ids[tokenizer.end + 1])), ngrams, file)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        data, ids = frozen(stored.arrays["file"], np.uint8).ravel(), stored.arrays["ids"].ravel()
        if len(ids) != len(tokenizer) + 1 or tokenizer.unit != "line":
            raise ValueError("its words do not match its tokens")
        try:
            model = cls._of(data, binary.parse(data), tokenizer, ids.astype(np.int32))
        except binary.UnreadableError as error:
            raise ValueError(f"it {error}") from None
        return model.up_to(max(store.count(stored.settings["order"]), 1))

    def stored(self) -> Stored:
        return Stored({"order": self.order}, {"file": self.ngrams.data, "ids": self.ngrams.ids})

    @property
    def writes_arpa(self) -> bool:  # type: ignore[override]
        return self.ngrams.search != HASHED

    def up_to(self, order: int) -> Self:
        return replace(self, ngrams=self.ngrams._replace(layout=self.ngrams.layout[:order]))

    def describe(self) -> Mapping[str, Any]:
        facts = {"structure": self.file.structure, "order": self.order, "context": self.order - 1}
        return facts | {"ngrams": self.file.counts[: self.order]}

    @cached_property
    def _followers(self) -> Followers:
        return Followers(self.ngrams, self.tokenizer)

    def _listed_after(self, context: list[int]) -> Listed:
        self._read_context(self.ngrams, context, block := self.ngrams.new_block())
        return self._followers.after(block, len(context) - 1)

    def _log_probs_after(self, context: list[int]) -> Array:
        return checked(self._followers.spread(self._listed_after(context)) * LN_10)

    def start(self) -> TokenState:
        return TokenState(self._log_probs_after, self.order, len(self.tokenizer))

    def score_tokens(self, docs: Documents, top_k: TopK | None = None) -> TokenScores:
        if top_k is None:
            return super().score_tokens(docs)
        positions, history = top_k.positions_in(docs), docs.history()
        probs = np.zeros((len(positions), top_k.k), np.float32)
        tokens = np.full(probs.shape, NO_TOKEN, np.int32)

        @lru_cache(_POSITIONS_AT_ONCE)  # many lines open alike
        def likeliest(*context: int) -> tuple[Array, Array]:
            listed = self._listed_after(list(context))
            best, logs = self._followers.likeliest(listed, top_k.k, top_k.min_prob)
            return best, np.exp(checked(logs * LN_10))

        def fill(span: tuple[int, int]) -> None:
            for row, at in enumerate(positions[slice(*span)].tolist(), span[0]):
                best, found = likeliest(
                    *docs.tokens[at - min(history[at], self.order) : at].tolist()
                )
                tokens[row, : len(best)], probs[row, : len(best)] = best, found

        list(map_shards(fill, spans(len(positions) if top_k.k else 0, _POSITIONS_AT_ONCE)))
        return TokenScores(self.log_probs(docs)[positions], top_probs=probs, top_tokens=tokens)


def _has_pieces(file: binary.Binary) -> bool:
    """Whether the words are SentencePiece's, of which nearly every model has the bare mark."""
    if file.words is None:
        return bool(_ids_of(Texts.of([SPACE_MARK]), file.hashes).any())
    return are_pieces(file.words)


def _matched(path: Path, file: binary.Binary, tokenizer: Tokenizer) -> tuple[Tokenizer, Array]:
    """The tokenizer with the file's words, and each symbol's id: 0, if the file lacks it."""
    words = file.words
    if tokenizer.spec == "word":  # there may be millions, so none passes through Python
        markers = _ids_of(Texts.of_bytes([SENTENCE_START, SENTENCE_END]), file.hashes)
        plain = np.setdiff1d(
            _readable(words) if words else np.arange(len(file.hashes)), [0, *markers]
        )
        ids = np.concatenate([[markers[0], 0, markers[1]], plain])
        if words is None:
            return HashedWordTokenizer(file.hashes[plain]), ids
        return tokenizer.with_pieces(tokenizer.pieces + words[plain]), ids
    if words is None:
        return _matched_by_hash(path, file.hashes, tokenizer)
    readable = _readable(words)
    tokenizer, symbols = symbols_for(path, list(words[readable]), tokenizer)
    ids = np.zeros(len(tokenizer) + 1, np.int64)
    ids[symbols[symbols >= START]] = readable[symbols >= START]
    return tokenizer, ids


def _matched_by_hash(path: Path, hashes: Array, tokenizer: Tokenizer) -> tuple[Tokenizer, Array]:
    """`_matched`, for a file without its words and a tokenizer that has its own."""
    problem = f"{path} was built without its words, so --tokens {tokenizer.spec} cannot read it"
    require(tokenizer.by_subwords or tokenizer.spec == "byte", problem)
    ids = _ids_of(symbol_names(tokenizer), hashes)
    fits = 1 + np.count_nonzero(ids) >= _LEAST_SHARED * min(len(ids), len(hashes))
    require(fits, f"{path} was not made with this tokenizer, which lacks its tokens")
    if isinstance(tokenizer, SentencePieceTokenizer):  # a piece that the file lacks is unknown
        markers, pieces = np.split(ids, [1 + tokenizer.fixed])
        names = list(compress(tokenizer.vocabulary[tokenizer.fixed :], pieces))
        return tokenizer.with_names(names), np.append(markers, pieces[pieces > 0])
    return tokenizer, ids


def _ids_of(words: Texts, hashes: Array) -> Array:
    keys = murmur_keys(words)
    ids = np.flatnonzero(np.isin(hashes, keys))
    found = dict(zip(hashes[ids].tolist(), ids.tolist(), strict=True))
    return np.array([found.get(key, 0) for key in keys.tolist()])


def _readable(words: Texts) -> Array:
    """The ids of the words that are UTF-8, as any text is."""
    with suppress(UnicodeDecodeError):
        words.data.decode()
        return np.arange(len(words))
    return np.flatnonzero([word.decode(errors="ignore").encode() == word for word in words])
