"""The words that `complete` may offer.

A model of characters gives every spelling some probability, so once the real words run out, its
next best are such as `versionsy`. One that holds its training text is kept to the words of that
text, and to those that have been typed.
"""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Protocol, runtime_checkable
from weakref import WeakKeyDictionary

from tallylm._base.arrays import Array, ranges, spans
from tallylm.decoding.words import APOSTROPHES, Speller
from tallylm.interface import LanguageModel
from tallylm.text.documents import Texts
from tallylm.text.framing import FOLDED_FORMS
from tallylm.text.tokenizers import Tokenizer

_LOST = "ǂ"  # a letter that stands for the rarest tokens, which the held text does not tell apart
_LAST = chr(0x10FFFF)
_PREFIXES_KEPT = 1 << 14
_CHUNK = 1 << 20  # tokens
_TYPED, _BLOCK = 1 << 17, 512  # characters: how far back typed words count; how often all are read


@runtime_checkable
class HoldsText(Protocol):
    """A model that keeps its training text."""

    def training_tokens(self) -> Array:
        """With `NO_TOKEN` for any that was not kept. Empty if it holds none."""


class Lexicon:
    """Words in sorted order, each also with a capital and in capitals."""

    def __init__(self, words: Iterable[str]) -> None:
        plain = set(map(plain_spelling, set(words)))
        forms = (form for w in plain for form in (w, w[:1].upper() + w[1:], w.upper()))
        self.following = lru_cache(_PREFIXES_KEPT)(partial(_following, sorted(set(forms))))


def _following(words: Sequence[str], prefix: str) -> list[str]:
    """Each character that comes next in some word, and "" if the prefix is one."""
    found, size, index = [], len(prefix), bisect_left(words, prefix)
    while index < len(words) and words[index].startswith(prefix):
        found.append(character := words[index][size : size + 1])
        index = bisect_left(words, prefix + character + _LAST) if character else index + 1
    return found


class KnownWords:
    """The words of a model's training text, and of the text before the caret."""

    def __init__(self, trained: Lexicon, rare: frozenset[str], speller: Speller) -> None:
        self._trained, self._rare = trained, rare
        self._losing = dict.fromkeys(map(ord, rare), _LOST)
        self._lexicon_of = lru_cache(4)(lambda text: Lexicon(speller.words_in(text)))
        self._typed: Sequence[Lexicon] = ()

    @classmethod
    def of(cls, model: LanguageModel) -> "KnownWords | None":
        tokenizer = model.tokenizer
        is_spelled = tokenizer.spec != "word" and tokenizer.normalization not in FOLDED_FORMS
        if not (is_spelled and isinstance(model, HoldsText)):
            return None
        if model not in _trained:
            _trained[model] = _read(model.training_tokens(), tokenizer)
        return cls(*found, Speller.of(tokenizer)) if (found := _trained[model]) else None

    def set_typed(self, text: str) -> None:
        """It is cut where the next keystrokes leave it, so that only its end is read again."""
        stop = len(text) - len(text) % _BLOCK
        start, cut = (text.rfind(" ", 0, max(0, each)) + 1 for each in (stop - _TYPED, stop))
        self._typed = self._lexicon_of(text[start:cut]), self._lexicon_of(text[cut:])

    def following(self, prefix: str) -> set[str]:
        """The characters that may come next, and "" if the word may end."""
        prefix = plain_spelling(prefix)
        found = set(self._trained.following(prefix.translate(self._losing)) if self._rare else ())
        for lexicon in (self._trained, *self._typed):
            found.update(lexicon.following(prefix))
        found.update(APOSTROPHES if "'" in found else (), self._rare if _LOST in found else ())
        return found


_trained: "WeakKeyDictionary[object, tuple[Lexicon, frozenset[str]] | None]" = WeakKeyDictionary()


def plain_spelling(word: str) -> str:
    return unicodedata.normalize("NFC", word).replace("’", "'")


def _read(tokens: Array, tokenizer: Tokenizer) -> tuple[Lexicon, frozenset[str]] | None:
    """The words of a text, and the letters of the vocabulary for which it has `_LOST`."""
    pieces = [piece or b" " for piece in tokenizer.token_bytes]
    spelled = Texts.of_bytes([*pieces, _LOST.encode()])  # `NO_TOKEN` is -1
    runs, rest = set[bytes](), b""
    for start, stop in spans(len(tokens), _CHUNK):
        chunk = tokens[start:stop]
        data = spelled.array[ranges(spelled.starts[chunk], spelled.sizes[chunk])].tobytes()
        *whole, rest = (rest + data + b"_").split()
        runs.update(whole)
        rest = rest[:-1]
    text, speller = b" ".join([*runs, rest]).decode(errors="replace"), Speller.of(tokenizer)
    words = set(speller.words_in(text))
    if _LOST not in text:
        return (Lexicon(words), frozenset()) if words else None
    # A lost token may as well have been a mark between two words.
    words.update([part for word in words if _LOST in word for part in word.split(_LOST) if part])
    letters = speller.words_in(b" ".join(pieces).decode(errors="replace"))
    return Lexicon(words), frozenset("".join(letters)).difference(text, APOSTROPHES)
