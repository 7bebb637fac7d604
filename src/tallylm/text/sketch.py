"""A small sample of a text's passages, to tell later how much of another text repeats it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.hashing import GOLDEN, roll
from tallylm._kernels.jit import kernel
from tallylm._kernels.memory import read, write
from tallylm.text.documents import Texts

_PASSAGE_BYTES = 32
_SAMPLE = 1 << 14
_ALL = 2**64 - 1


class Sketch(NamedTuple):
    """The lowest passage hashes of `size` bytes of text, distinct and in order."""

    hashes: Array  # uint64[n]
    size: int

    @classmethod
    def of(cls, texts: Texts, size: int) -> "Sketch":
        """One part's share of the sketch of `size` bytes."""
        return cls(_sample(texts, _limit(size)), size)

    @classmethod
    def merge(cls, parts: Iterable["Sketch"], size: int) -> "Sketch":
        hashes = np.concatenate([np.zeros(0, np.uint64), *(part.hashes for part in parts)])
        return cls(np.unique(hashes[hashes <= np.uint64(_limit(size))]), size)

    def overlap(self, texts: Texts) -> tuple[int, int]:
        """How many sampled passages of `texts` the sketched text has, and how many there are."""
        hashes = _sample(texts, _limit(self.size))
        return int(np.isin(hashes, self.hashes).sum()), len(hashes)


def share_seen(sketch: Sketch | None, texts: Iterable[Texts]) -> float | None:
    """About how much of the texts the sketched one has, if that can be told."""
    overlaps = [sketch.overlap(part) for part in texts] if sketch else []
    repeated, sampled = np.sum([(0, 0), *overlaps], axis=0).tolist()
    return repeated / sampled if sampled else None


def leak_warning(model: str, seen: float | None, text: str = "this text") -> str | None:
    return f"{model} was fitted on about {seen:.0%} of {text}." if seen and seen > 0.5 else None


def _limit(size: int) -> int:
    """The highest hash that is kept, so that about `_SAMPLE` are."""
    return min(_ALL, _ALL * _SAMPLE // max(size, 1))


def _sample(texts: Texts, limit: int) -> Array:
    hashes = np.empty(int(texts.sizes.sum()) + len(texts) + 1, np.uint64)
    return hashes[: _hash_passages(*texts.arrays, np.uint64(limit), hashes)].copy()


@kernel
def _hash_passages(
    data: Array, starts: Array, stops: Array, limit: np.uint64, hashes: Array
) -> int:
    """Hash every run of 32 bytes in a line, and each shorter line whole.

    So neither `--docs` nor the order of the lines makes a difference.
    """
    size = 0
    for text in range(len(starts)):
        rolling, length = np.uint64(0), 0
        for index in range(starts[text], stops[text] + 1):
            if index < stops[text] and read(data, index) != ord("\n"):
                rolling = roll(rolling, read(data, index), np.uint64(64 // _PASSAGE_BYTES))
                length += 1
                passage, whole = rolling, length >= _PASSAGE_BYTES
            else:
                passage, whole = rolling, 0 < length < _PASSAGE_BYTES
                rolling, length = np.uint64(0), 0
            if passage * GOLDEN <= limit and whole:
                write(hashes, size, passage * GOLDEN)
                size += 1
    return size
