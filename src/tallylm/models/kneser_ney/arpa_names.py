"""How tokens are spelled in an ARPA file.

White space, NUL and bytes that are not UTF-8 are written `<0xNN>`. So is the `<` of a token that
would otherwise read as `<s>`, `</s>` or such an escape.
"""

import re

import numpy as np

from tallylm import scratch
from tallylm.arrays import offsets_of
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Tokenizer

SENTENCE_START, SENTENCE_END, UNKNOWN = b"<s>", b"</s>", b"<unk>"

_NEEDS_ESCAPE = re.compile(rb"[\0\s]|\A<(?=/?s>\Z)|<(?=0x[0-9A-F]{2}>)|\A[\x80-\xff]\Z")
_SUBWORD_NEEDS_ESCAPE = re.compile(rb"\A<(?=/?s>\Z|unk>\Z)|[\0\s]")
_ESCAPE = re.compile(rb"<0x([0-9A-F]{2})>")
_WORD_ESCAPE = re.compile(rb"<0x(00|0A|3C)>")


def escaped(name: bytes, needing: re.Pattern[bytes] = _NEEDS_ESCAPE) -> bytes:
    return needing.sub(lambda match: b"<0x%02X>" % match[0][0], name)


def unescaped(name: bytes, spec: str) -> bytes:
    """With word tokens, only what `escaped` can make of a word is read as an escape."""
    pattern = _WORD_ESCAPE if spec == "word" else _ESCAPE
    return pattern.sub(lambda match: bytes([int(match[1], 16)]), name) if b"<0x" in name else name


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
    plain = tokenizer.spec == "word"
    return [
        n if plain and not (60 in n or 0 in n or 10 in n) else escaped(n)
        for n in tokenizer.pieces[part]
    ]
