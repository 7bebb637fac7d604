"""What a word is to `complete`, and what each token would add to one.

A word is a run of letters, digits and underscores, with any apostrophes inside it. Scripts such as
Chinese and Thai mark no end, so a word of theirs ends where the model is no longer sure of it.
"""

import codecs
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import regex

from tallylm._base.arrays import Array
from tallylm.text.prefixes import TokenIndex
from tallylm.text.tokenizers import Tokenizer

APOSTROPHES = "'’"
NO_WORD = 0
"""The first branch of any table, for the tokens that lead to no word."""

# Complex_Context is Thai, Lao, Khmer, Burmese and their like.
_UNSPACED = r"[\w&&[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=Complex_Context}]]"
_TABLES_KEPT = 4096
_LONGEST_BEGUN = 256  # characters
_spellers: "WeakKeyDictionary[Tokenizer, Speller]" = WeakKeyDictionary()


class Stage(IntEnum):
    BEFORE = auto()
    INSIDE = auto()
    AFTER_APOSTROPHE = auto()
    UNSPACED = auto()


class Place(NamedTuple):
    """All that decides what the next token does to a word."""

    stage: Stage
    pending: bytes = b""  # the first bytes of a character
    missing: bytes = b""  # of the prompt's tail, which the token must start with


class Branch(NamedTuple):
    """What a token adds. Those that end a word alike, as `cat,` and `cat.` do, share a branch."""

    text: str
    place: Place | None = None  # none once the word has ended
    token: int = -1


class Table(NamedTuple):
    """The branches from one place."""

    tokens: Array | None  # the only ones that have a branch, if that is not all
    numbers: Array  # int64: the branch of each
    branches: Sequence[Branch]
    go_on: Array  # bool: the branches after which the word has not ended
    # The branches by the first character that they add, or "" if they end the word at once.
    by_initial: Mapping[str, list[int]]
    by_pending: Mapping[bytes, list[int]]  # the others, by the bytes that they leave pending

    def leading_to(self, initials: Collection[str]) -> list[int]:
        """The branches that may add one of these characters next."""
        numbers = [number for each in initials for number in self.by_initial.get(each, ())]
        wide = [each.encode() for each in initials if each > "\x7f"]
        for start in {b"", *(each[:size] for each in wide for size in range(1, len(each)))}:
            numbers += self.by_pending.get(start, ())
        return numbers


class Speller:
    """A tokenizer's tables, each made when it is first wanted."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.index, self._bytes = TokenIndex.of(tokenizer), tokenizer.token_bytes
        # Text for the `word` tokenizer has spaces, whatever its script.
        unspaced = r"[^\s\S]" if tokenizer.spec == "word" else _UNSPACED
        letter = rf"[\w--{unspaced}]"
        rest = rf"(?:{letter}|[{APOSTROPHES}](?={letter}|\Z))*"
        self._begun = regex.compile(rf"(?V1r){letter}{rest}\Z")
        self.words_in = regex.compile(rf"(?V1){letter}+(?:[{APOSTROPHES}]{letter}+)*").findall
        self._start = regex.compile(rf"(?V1)(\s*)(?:({unspaced}+)|({letter}{rest}))?")
        self._rest = regex.compile(rf"(?V1){rest}")
        self._after_apostrophe = regex.compile(rf"(?V1)(?:{letter}{rest})?")
        self._unspaced = regex.compile(rf"(?V1){unspaced}*")
        self.table = lru_cache(_TABLES_KEPT)(self._table)

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Speller":
        if tokenizer not in _spellers:
            _spellers[tokenizer] = cls(tokenizer)
        return _spellers[tokenizer]

    def __len__(self) -> int:
        return len(self._bytes)

    def word_begun(self, text: str) -> tuple[str, Stage]:
        """The part of a word that ends the text."""
        match = self._begun.search(text[-_LONGEST_BEGUN:])
        return (match[0], _stage_after(match[0])) if match else ("", Stage.BEFORE)

    def branch(self, place: Place, token: int) -> Branch | None:
        data = place.pending + self._bytes[token][len(place.missing) :]
        try:
            text, size = codecs.utf_8_decode(data)
        except UnicodeDecodeError:
            return None
        stage = place.stage
        if stage is Stage.BEFORE:
            match = self._start.match(text)
            if match[2]:
                stage = Stage.UNSPACED
            elif match[3]:
                stage = _stage_after(match[3])
            elif match[0] != text:
                return None
        elif stage is Stage.UNSPACED:
            match = self._unspaced.match(text)
        else:
            match = (self._rest if stage is Stage.INSIDE else self._after_apostrophe).match(text)
            stage = _stage_after(match[0]) if match[0] else stage
        if match[0] != text:
            return Branch(match[0])
        return Branch(text, Place(stage, data[size:]), token)

    def _table(self, place: Place) -> Table:
        tokens = None
        if place.missing:
            tokens = self.index.starting_with(place.missing)
        elif place.pending:
            tokens = self.index.between(b"\x80", b"\xc0")
        numbers, found = [], dict[Branch, int]()
        for token in range(len(self._bytes)) if tokens is None else tokens.tolist():
            branch = self.branch(place, token)
            numbers.append(found.setdefault(branch, 1 + len(found)) if branch else NO_WORD)
        branches = [Branch(""), *found]
        go_on = np.array([branch.place is not None for branch in branches])
        by_initial, by_pending = dict[str, list[int]](), dict[bytes, list[int]]()
        for (text, after, _), number in found.items():
            if text or not after:
                by_initial.setdefault(text[:1], []).append(number)
            else:
                by_pending.setdefault(after.pending, []).append(number)
        return Table(tokens, np.array(numbers, np.int64), branches, go_on, by_initial, by_pending)


def _stage_after(word: str) -> Stage:
    return Stage.AFTER_APOSTROPHE if word[-1] in APOSTROPHES else Stage.INSIDE
