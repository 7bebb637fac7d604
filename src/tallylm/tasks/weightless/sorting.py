"""Sorting longer lists, of other values, than any that were shown."""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

import numpy as np

from tallylm.ramnet import ComputedSortingAttention, Sorter, from_bits, to_bits
from tallylm.tasks.interface import Example, Split
from tallylm.tasks.weightless.base import Figures, GeneratedTask, Problem

_BITS, _LONGEST = 8, 64


def _spelled(values: Sequence[int]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(f"{value:0{_BITS}b}") for value in values)


class Sorting(GeneratedTask):
    """A recurrent table learns to compare bytes from sorted lists of up to 8."""

    solver = Sorter
    structure = "each pair of items read bit by bit, lowest first; rank by count of wins"

    def problems(self, chance: Random) -> Iterator[Problem]:
        def example(values: Sequence[int], length: int) -> Example:
            drawn = chance.choices(values, k=length)
            return Example(_spelled(drawn), _spelled(sorted(drawn)))

        every = chance.sample(range(2**_BITS), 2**_BITS)
        shown, unseen = every[::2], every[1::2]
        splits = {
            "length 16": (every, 16),
            f"length {_LONGEST}": (every, _LONGEST),
            f"length {_LONGEST}, unseen values": (unseen, _LONGEST),
            f"length {_LONGEST}, 6 unseen values": (unseen[:6], _LONGEST),
        }
        tests = {
            name: Split([example(*own) for _ in range(self.examples)])
            for name, own in splits.items()
        }
        yield Problem([example(shown, chance.randint(2, 8)) for _ in range(200)], tests)

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The list as it came."""
        return lambda prompt: prompt

    def shuffled(self, answers: list[Any], chance: Random) -> list[Any]:
        """Another list's answer would still show the order, so each is shuffled in itself."""
        return [chance.sample(answer, len(answer)) for answer in answers]

    def trial(self, seed: int) -> Figures:
        lists = np.random.default_rng(seed).integers(2**_BITS, size=(self.examples, _LONGEST))
        given = [from_bits(ComputedSortingAttention()(own)) for own in to_bits(lists, _BITS)]
        right, easy = ((own == np.sort(lists)).all(1).mean() for own in (np.array(given), lists))
        computed = {"accuracy": float(right), "baseline": float(easy), "headline": False}
        return super().trial(seed) | {f"length {_LONGEST}, computed": computed}
