"""The words of a text that surprised a model most, apart from the punctuation around them."""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np
import regex

from tallylm.arrays import Array
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed, Tokenizer
from tallylm.text.unicode import normalize

_FEWEST, _SHARE = 20, 0.02
# In scripts that put no space between words, each character stands for one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}&&\p{L}]"
_LETTER = rf"[A-Za-z[\p{{L}}--{_UNSPACED}]]"
_REST = rf"[{_LETTER}\p{{M}}\p{{N}}\u200c]*"
_APOSTROPHES = "'\u2019"
_WORD = regex.compile(
    r"<(?:/?s|unk)>(*SKIP)(*FAIL)|"  # markers are no words
    rf"{_LETTER}{_REST}(?:[{_APOSTROPHES}]{_LETTER}{_REST})*|{_UNSPACED}\p{{M}}*",
    regex.V1,
)


class Word(NamedTuple):
    text: str
    bits: float
    start: int  # in characters
    token: int  # the most surprising of its tokens


def surprising_words(
    text: str, stops: Array, bits: Array, spelling: Array, tokenizer: Tokenizer
) -> list[Word]:
    """The worst 2% of the words, or 20 if that is more. `bits` include `spelling`."""
    bounds = np.fromiter(chain.from_iterable(m.span() for m in _WORD.finditer(text)), np.int32)
    starts, ends = bounds.reshape(-1, 2).T
    firsts = np.searchsorted(stops, starts, "right")
    if tokenizer.spec == "word":
        lasts, costs = firsts + 1, bits[firsts] - spelling[firsts]
        unknown = np.flatnonzero(spelling[firsts])
        costs[unknown] += _spelling([text[starts[i] : ends[i]] for i in unknown], tokenizer)
    else:
        # Each token is charged to its last character. A space says that the word ends here.
        last = np.frombuffer(text.encode("utf-32-le"), np.uint32)[stops - 1]
        bits = np.where(
            np.isin(last, list(map(ord, _APOSTROPHES))), np.float32(0), bits.astype(np.float32)
        )
        lasts = np.maximum(np.searchsorted(stops, ends, "right"), firsts + 1)
        lasts += last.take(lasts, mode="clip") == ord(" ")
        sums = np.zeros(len(bits) + 1)
        np.cumsum(bits, dtype=np.float64, out=sums[1:])
        costs = sums.take(lasts, mode="clip") - sums[firsts]
    worst = np.argsort(-costs, kind="stable")[: max(_FEWEST, int(_SHARE * len(costs)))]
    return [
        Word(text[start:end], cost, start, first + int(bits[first:after].argmax()))
        for start, end, cost, first, after in zip(
            *(column[worst].tolist() for column in (starts, ends, costs, firsts, lasts)),
            strict=True,
        )
    ]


def _spelling(words: list[str], tokenizer: Tokenizer) -> Array:
    """The bits to spell each word. One that is known without a capital or a curly mark is free."""
    plain = [word.replace("\u2019", "'") for word in words]
    forms = normalize(Texts.of([*words, *plain, *map(str.lower, plain)]), tokenizer.normalization)
    nats = tokenizer.encode(Framed(forms)).spelling.reshape(3, -1)
    bits: Array = nats.min(axis=0) / math.log(2)
    return bits
