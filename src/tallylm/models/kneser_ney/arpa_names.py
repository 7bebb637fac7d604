"""How tokens are spelled in an ARPA file.

White space, NUL and bytes that are not UTF-8 are written `<0xNN>`. So is the `<` of a token that
would otherwise read as a marker or as such an escape.
"""

import re

import numpy as np

from tallylm import scratch
from tallylm.arrays import offsets_of
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Tokenizer

SENTENCE_START, SENTENCE_END, UNKNOWN = b"<s>", b"</s>", b"<unk>"
UNKNOWN_NAMES = (UNKNOWN, b"<UNK>")
_MARKERS = (SENTENCE_START, SENTENCE_END, *UNKNOWN_NAMES)
_FIRST_WORDS = [SENTENCE_START, UNKNOWN, SENTENCE_END]  # lmplz and SRILM have other orders

_NEEDS_ESCAPE = re.compile(rb"[\0\s]|\A<(?=/?s>\Z|UNK>\Z)|<(?=0x[0-9A-F]{2}>)|\A[\x80-\xff]\Z")
_SUBWORD_NEEDS_ESCAPE = re.compile(rb"\A<(?=/?s>\Z|unk>\Z|UNK>\Z)|[\0\s]")
_ESCAPE = re.compile(rb"<0x([0-9A-F]{2})>")
_WORD_ESCAPE = re.compile(rb"<0x(00|3C)>")


def escaped(name: bytes, needing: re.Pattern[bytes] = _NEEDS_ESCAPE) -> bytes:
    return needing.sub(lambda match: b"<0x%02X>" % match[0][0], name)


def unescaped(name: bytes, pattern: re.Pattern[bytes] = _ESCAPE) -> bytes:
    return pattern.sub(lambda match: bytes([int(match[1], 16)]), name) if b"<0x" in name else name


def words_named(names: list[bytes], first_names: list[bytes]) -> list[bytes]:
    """Only a file that opens as tallylm's do has escapes. In others, `<0x00>` is a word."""
    if first_names[: len(_FIRST_WORDS)] != _FIRST_WORDS:
        return names
    return [_word_named(name) if 60 in name else name for name in names]


def _word_named(name: bytes) -> bytes:
    word = unescaped(name, _WORD_ESCAPE)
    return word if word == name or escaped(word) == name else name


def _name_of_word(word: bytes) -> bytes:
    """A word keeps its spelling wherever it can, since other readers know no escapes."""
    return escaped(word) if 0 in word or word in _MARKERS or _word_named(word) != word else word


def symbol_names(tokenizer: Tokenizer) -> Texts:
    """The spelling of each symbol: `<s>`, then the tokens."""
    fixed = {tokenizer.end: SENTENCE_END, tokenizer.unknown: UNKNOWN}
    spelled, sizes = [SENTENCE_START], [np.array([len(SENTENCE_START)])]
    for part in scratch.slices(len(tokenizer)):
        names = _token_names(tokenizer, part)
        for token, name in fixed.items():
            if part.start <= token < part.stop:
                names[token - part.start] = name
        spelled.append(b"".join(names))
        sizes.append(np.fromiter(map(len, names), np.int64))
    offsets = offsets_of(np.concatenate(sizes))
    return Texts(b"".join(spelled), offsets[:-1], offsets[1:])


def _token_names(tokenizer: Tokenizer, part: slice) -> list[bytes]:
    if tokenizer.by_subwords:  # subwords go by the names that their own library gives them
        names = (escaped(own.encode(), _SUBWORD_NEEDS_ESCAPE) for own in tokenizer.vocabulary[part])
        return [name or b"<unused%d>" % token for token, name in enumerate(names, part.start)]
    if tokenizer.spec == "word":
        return [_name_of_word(w) if 60 in w or 0 in w else w for w in tokenizer.pieces[part]]
    return list(map(escaped, tokenizer.pieces[part]))
