"""Orders in which to meet examples."""

from collections.abc import Hashable, Iterator, Sequence
from random import Random

import numpy as np
from numpy.typing import ArrayLike

from tallylm.arrays import Array
from tallylm.errors import require

_FOR_EACH_WORD = 40


def stages(difficulties: ArrayLike, count: int) -> Iterator[Array]:
    """The indices in play at each stage. Easier examples stay, and the last stage has all."""
    require(count >= 1, "a curriculum has at least 1 stage")
    own = np.asarray(difficulties)
    levels = np.unique(own)
    ends = np.unique(np.ceil(np.arange(1, count + 1) * len(levels) / count).astype(int))
    return (np.flatnonzero(own <= levels[end - 1]) for end in ends)


def word_by_word(
    prompts: Sequence[Sequence[Hashable]],
    answers: Sequence[Sequence[Hashable]],
    chance: Random,
    more: int,
) -> list[int]:
    """Indices in which new words come as few at a time as can be, each with some practice.

    Up to `more` others follow. Of two prompts as short, the one with the longer answer shows more
    and comes first.
    """
    waiting = chance.sample(range(len(prompts)), len(prompts))
    waiting.sort(key=lambda index: (len(prompts[index]), -len(answers[index])))
    words = [frozenset(prompt) for prompt in prompts]
    known: frozenset[Hashable] = frozenset()
    order: list[int] = []
    rest: list[int] = []
    while waiting:
        known |= words[min(waiting, key=lambda index: len(words[index] - known))]
        ready = [index for index in waiting if words[index] <= known]
        waiting = [index for index in waiting if not words[index] <= known]
        order += ready[:_FOR_EACH_WORD]
        rest += ready[_FOR_EACH_WORD:]
    return order + chance.sample(rest, min(more, len(rest)))
