"""Cutting documents into blocks that start with no context."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, offsets_of, ranges, spans
from tallylm.errors import require
from tallylm.text.documents import Documents

_TOKENS_AT_ONCE = 1 << 20


def check_window(window: int | None, stride: int | None) -> None:
    require(window is None or 1 <= window < 2**31, "--window must be from 1 to 2,147,483,647")
    require(stride is None or window is not None, "--stride needs --window")
    require(stride is None or 1 <= stride <= (window or 0), "--stride must be from 1 to --window")


class Blocks(NamedTuple):
    """Stretches of a token array. The first `given` tokens of each are context alone."""

    starts: Array
    stops: Array
    given: Array


def blocks_of(docs: Documents, window: int, stride: int) -> Blocks:
    """Blocks of `window` tokens, `stride` apart. Where they overlap, the overlap is given.

    A document's own given tokens stay in front of its first block.
    """
    counts = 1 + np.maximum(0, -((window + docs.given - docs.lengths) // stride))
    owner = np.repeat(np.arange(len(docs)), counts)
    rank = ranges(np.zeros(len(docs), np.int64), counts)
    starts = (docs.offsets[:-1] + docs.given)[owner] + rank * stride
    stops = np.minimum(starts + window, docs.offsets[owner + 1])
    starts[rank == 0] = docs.offsets[:-1]
    return Blocks(starts, stops, np.where(rank == 0, docs.given[owner], window - stride))


def windows(docs: Documents, window: int | None, stride: int | None) -> Iterator[Documents]:
    """Each of `blocks_of` as a document of its own."""
    if window is None:
        yield docs
        return
    starts, stops, given = blocks_of(docs, window, stride or window)
    longest = int((stops - starts).max(initial=1))
    for span in spans(len(starts), max(1, _TOKENS_AT_ONCE // max(longest, 1))):
        part = slice(*span)
        lengths = stops[part] - starts[part]
        yield Documents(
            docs.tokens[ranges(starts[part], lengths)], offsets_of(lengths), given[part]
        )


def last_window(tokens: list[int], given: int, window: int | None, stride: int | None) -> list[int]:
    """What `windows` leaves of `tokens` as the context of one more."""
    if window is None or len(tokens) - given < window:
        return tokens
    stride = stride or window
    return tokens[given + ((len(tokens) - given - window) // stride + 1) * stride :]
