"""What a reader sees as one character, and offsets that survive Unicode normalization."""

import numpy as np
import regex

from tallylm._base.arrays import Array
from tallylm.text.documents import open_characters

# Runs of ASCII are passed over whole, since each of their characters stands alone.
_GRAPHEME = regex.compile(r"[\x00-\x7f]+(?![^\x00-\x7f])|(\X)")


def opens_grapheme(text: str) -> Array:
    """A mask of the characters that start what a reader sees as one, and of the text's end."""
    opens = np.ones(len(text) + 1, np.bool_)
    for match in _GRAPHEME.finditer(text):
        if match.lastindex:
            opens[match.start() + 1 : match.end()] = False
    return opens


def before_normalizing(offsets: Array, typed: bytes, normal: bytes) -> Array:
    """Offsets in the `normal` form of a text, as offsets in the text as it was `typed`."""
    # Normalization keeps the boundaries of graphemes. A cut in one that it resized goes to its end.
    before, after = _grapheme_offsets(typed), _grapheme_offsets(normal)
    ends = np.searchsorted(after, offsets)
    resized = np.diff(before, prepend=0)[ends] != np.diff(after, prepend=0)[ends]
    moved: Array = before[ends] - np.where(resized, 0, after[ends] - offsets)
    return moved


def _grapheme_offsets(data: bytes) -> Array:
    offsets: Array = np.flatnonzero(open_characters(data + b" "))[opens_grapheme(data.decode())]
    return offsets
