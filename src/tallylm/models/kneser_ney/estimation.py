"""From counts to probabilities, by the rules of Chen and Goodman as KenLM applies them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tallylm import scratch
from tallylm.arrays import Array
from tallylm.kernels.jit import int64, kernel
from tallylm.kernels.memory import read, write
from tallylm.models.kneser_ney.trie import START
from tallylm.parallel import map_shards
from tallylm.tables.ngrams import SYMBOL_BITS, Level
from tallylm.tables.windows import count_into, gather

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
_AT_ONCE = 1 << 18


class Estimate(NamedTuple):
    """One order, as plain probabilities."""

    probs: Array
    backoffs: Array
    discounts: tuple[float, ...]


def estimate(levels: Sequence[Level], kept: Sequence[Array]) -> list[Estimate]:
    """An n-gram that is not `kept` gives its mass to the back-off."""
    starting = [1]  # how many n-grams of each order start with <s>; they come first
    for level in levels[1:]:
        starting.append(int(np.searchsorted(level.keys, np.uint64(starting[-1] << SYMBOL_BITS))))

    def adjust(index: int) -> tuple[Array, tuple[float, ...]]:
        adjusted = levels[index].tallies
        if index + 1 < len(levels):
            adjusted = scratch.zeros(len(adjusted), np.uint32)
            adjusted[: starting[index]] = levels[index].tallies[: starting[index]]
            count_into(adjusted, levels[index + 1].suffixes)
        return adjusted, _discounts(adjusted)

    estimates: list[Estimate] = []
    vocabulary = int(kept[0].sum()) - 1  # without <s>
    below = Estimate(np.full(1, 1 / vocabulary, np.float32), np.ones(1, np.float32), ())
    adjustments = list(map_shards(adjust, range(len(levels))))
    for level, mask in zip(levels, kept, strict=True):
        size, (adjusted, discounts) = len(level.keys), adjustments.pop(0)
        own = Estimate(
            scratch.empty(size, np.float32), scratch.full(size, 1, np.float32), discounts
        )
        _interpolate_level(level, adjusted, mask, own, below)
        estimates.append(below := own)
    estimates[0].probs[START] = 1
    return estimates


def _interpolate_level(
    level: Level, adjusted: Array, kept: Array, own: Estimate, below: Estimate
) -> None:
    row_keys = (
        scratch.every(level.keys, _AT_ONCE) >> np.uint64(SYMBOL_BITS) << np.uint64(SYMBOL_BITS)
    )
    bounds = np.unique(np.append(scratch.search_sorted(level.keys, row_keys), len(level.keys)))
    discounts = np.array([0.0, *own.discounts])

    def interpolate(span: tuple[int, int]) -> None:
        _interpolate(level, adjusted, discounts, kept, *span, below.backoffs, own.probs)

    gather(below.probs, level.suffixes, own.probs)
    list(map_shards(interpolate, pairwise(bounds.tolist())))


def _discounts(adjusted: Array) -> tuple[float, ...]:
    seen = [0] * 5
    for chunk in scratch.chunks(adjusted):
        for count in range(1, 5):
            seen[count] += int(np.count_nonzero(chunk == count))
    if not all(seen[1:4]):
        return FALLBACK_DISCOUNTS
    ratio = seen[1] / (seen[1] + 2 * seen[2])
    discounts = tuple(float(k - (k + 1) * ratio * seen[k + 1] / seen[k]) for k in (1, 2, 3))
    # A discount of 0 is refused too: it could leave a context no mass for what it never saw.
    return discounts if all(0 < d <= k for k, d in enumerate(discounts, 1)) else FALLBACK_DISCOUNTS


@kernel
def _interpolate(
    level: Level,
    adjusted: Array,
    discounts: Array,
    kept: Array,
    start: int,
    stop: int,
    lower_backoffs: Array,
    probs: Array,
) -> None:
    """Turn `probs` from the suffixes' into the n-grams' own, for the whole rows `start:stop`."""
    while start < stop:
        context = int64(read(level.keys, start)) >> SYMBOL_BITS
        end, total, spared = start, 0.0, 0.0
        while end < stop and int64(read(level.keys, end)) >> SYMBOL_BITS == context:
            count = int64(read(adjusted, end))
            total += count
            spared += read(discounts, min(count, 3)) if read(kept, end) else count
            end += 1
        scale = 1 / total
        write(lower_backoffs, context, spared * scale)
        for i in range(start, end):
            count = int64(read(adjusted, i))
            own = count - read(discounts, min(count, 3)) if read(kept, i) else 0.0
            write(probs, i, (own + spared * read(probs, i)) * scale)
        start = end
