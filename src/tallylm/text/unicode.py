"""Unicode normalization, at almost no cost for text that needs none."""

import unicodedata
from typing import Literal

import numpy as np

from tallylm.arrays import Array
from tallylm.kernels.jit import kernel
from tallylm.kernels.memory import load_word, read
from tallylm.text.documents import Texts
from tallylm.text.tokenizers.characters import character_at

Normalization = Literal["nfc", "none"]

_UNSEEN, _STABLE, _UNSTABLE = range(3)
_PAGE = 256
_HIGH_BITS = np.uint64(0x8080808080808080)
# Whether NFC can touch each code point. Pages are filled in as text needs them.
_stability = np.zeros(0x110000, np.uint8)


def normalize(texts: Texts, form: str) -> Texts:
    """The texts in this form. They come back as the same object if none changes."""
    if form == "none" or texts.data.isascii():
        return texts
    suspect = np.zeros(len(texts), np.bool_)
    while (point := _find_unstable(*texts.arrays, _stability, suspect)) >= 0:
        first = point - point % _PAGE
        _stability[first : first + _PAGE] = list(map(_stability_of, range(first, first + _PAGE)))
    indices = np.flatnonzero(suspect)
    changed = {
        index: composed
        for index, text in zip(indices.tolist(), texts[indices], strict=True)
        if (composed := unicodedata.normalize("NFC", text.decode()).encode()) != text
    }
    if not changed:
        return texts
    order = np.arange(len(texts))
    order[list(changed)] = len(texts) + np.arange(len(changed))
    return (texts + Texts.of_bytes(list(changed.values())))[order]


def _stability_of(point: int) -> int:
    character = chr(point)
    joins_the_one_before = unicodedata.category(character)[0] == "M" or 0x1160 <= point < 0x1200
    stays = unicodedata.is_normalized("NFC", character)
    return _STABLE if stays and not joins_the_one_before else _UNSTABLE


@kernel
def _find_unstable(data: Array, starts: Array, stops: Array, stability: Array, found: Array) -> int:
    """Mark the texts that NFC may change. Stop at a code point of an unseen page, and return it."""
    for text in range(len(starts)):
        index, stop = starts[text], stops[text]
        while index < stop:
            if index + 8 <= len(data) and load_word(data, index) & _HIGH_BITS == 0:
                index += 8
                continue
            point, length = character_at(data, index)
            if read(stability, point) == _UNSEEN:
                return point
            if read(stability, point) == _UNSTABLE:
                found[text] = True
                break
            index += length
    return -1
