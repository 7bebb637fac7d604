"""Telling which texts hold nothing but white space."""

import numpy as np

from tallylm.arrays import Array, frozen
from tallylm.kernels.jit import kernel
from tallylm.text.documents import Texts
from tallylm.text.tokenizers.characters import character_at

_SPACES = frozen([chr(point).isspace() for point in range(ord("\u3000") + 2)], np.bool_)


def blank(texts: Texts) -> Array:
    found = np.empty(len(texts), np.bool_)
    _find_blanks(*texts.arrays, _SPACES, found)
    return found


@kernel
def _find_blanks(octets: Array, starts: Array, stops: Array, spaces: Array, found: Array) -> None:
    for text in range(len(starts)):
        index = starts[text]
        while index < stops[text]:
            point, length = character_at(octets, index)
            if not spaces[min(point, len(spaces) - 1)]:
                break
            index += length
        found[text] = index == stops[text]
