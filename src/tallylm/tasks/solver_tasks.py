"""Generated tasks that train on short examples and test on far longer ones."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from random import Random
from typing import Any

import numpy as np

from tallylm.ramnet import ComputedSortingAttention, Sorter, from_bits, to_bits
from tallylm.ramnet.solvers import Transducer
from tallylm.tasks.base import Example, Split
from tallylm.tasks.learners import Problem
from tallylm.tasks.trials import ExampleTask, Trial, checked_count

_LENGTHS = (20, 100, 1000)  # of the tests of parity and arithmetic
_END = "="  # the column after the last digits
_BITS, _LONGEST = 8, 64  # of each value to sort, and of the lists


class GeneratedTask(ExampleTask):
    def __init__(self, *, examples: int = 200, **options: Any) -> None:
        """`examples` is the size of each test split."""
        super().__init__(**options)
        self.examples = checked_count(examples, "--examples", 100_000)


class Parity(GeneratedTask):
    """Whether a string's ones are odd, learned from strings of up to 8 bits."""

    default_model = "ram-transformer"
    solver = Transducer
    structure = "one sweep from the left, with up to 4 states; short strings first"

    def problems(self, seed: int) -> Iterator[Problem]:
        rng = Random(seed)

        def example(length: int) -> Example:
            bits = f"{rng.getrandbits(length):0{length}b}"
            return Example(bits, str(bits.count("1") % 2))

        tests = {f"{n:,} bits": Split([example(n) for _ in range(self.examples)]) for n in _LENGTHS}
        yield Problem("parity", [example(rng.randint(1, 8)) for _ in range(1000)], tests)


class Arithmetic(GeneratedTask):
    """Sums and differences, learned from 5 digits with no carries shown."""

    default_model = "ram-transformer"
    solver = Transducer
    structure = "one sweep with up to 4 states; short sums first"
    layout = "digits in columns, lowest first"

    def problems(self, seed: int) -> Iterator[Problem]:
        rng = Random(seed)

        def draw(digits: int) -> tuple[int, int]:
            return rng.randrange(10**digits), rng.randrange(10**digits)

        def carrying(digits: int) -> tuple[int, int]:
            a = rng.randrange(1, 10**digits)
            return a, 10**digits - a

        def borrowing(digits: int) -> tuple[int, int]:
            a = rng.randrange(10**digits - 1)
            return a, a + 1

        for name, sign, chained in (("sums", 1, carrying), ("differences", -1, borrowing)):
            tests = {f"{name} of {n:,} digits": self._split(draw, n, sign) for n in _LENGTHS}
            tests[f"{name} with one long carry"] = self._split(chained, _LENGTHS[-1], sign)
            sizes = (rng.randint(1, 5) for _ in range(5000))
            yield Problem(
                name, [in_columns(*draw(digits), digits, sign) for digits in sizes], tests
            )

    def _split(self, draw: Callable[[int], tuple[int, int]], digits: int, sign: int) -> Split:
        return Split([in_columns(*draw(digits), digits, sign) for _ in range(self.examples)])


def in_columns(a: int, b: int, digits: int, sign: int) -> Example:
    """The answer has one digit more. A difference below 0 is its ten's complement."""
    columns = zip_longest(str(a)[::-1].ljust(digits, "0"), str(b)[::-1], fillvalue="0")
    result = (a + sign * b) % 10 ** (digits + 1)
    return Example((*columns, _END), str(result).zfill(digits + 1)[::-1])


def _spelled(values: Sequence[int]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(f"{value:0{_BITS}b}") for value in values)


class Sorting(GeneratedTask):
    """Sorting bytes, learned from lists of up to 8."""

    default_model = "ram-transformer"
    solver = Sorter
    structure = "each pair of items read bit by bit, lowest first; rank by count of wins"
    separators = ",", ","

    def problems(self, seed: int) -> Iterator[Problem]:
        rng = Random(seed)

        def example(values: Sequence[int], length: int) -> Example:
            drawn = rng.choices(values, k=length)
            return Example(_spelled(drawn), _spelled(sorted(drawn)))

        every = rng.sample(range(2**_BITS), 2**_BITS)
        shown, unseen = every[::2], every[1::2]
        splits = {
            "length 16": (every, 16),
            f"length {_LONGEST}": (every, _LONGEST),
            f"length {_LONGEST}, unseen values": (unseen, _LONGEST),
            f"length {_LONGEST}, 6 unseen values": (unseen[:6], _LONGEST),
        }
        tests = {
            name: Split([example(*split) for _ in range(self.examples)])
            for name, split in splits.items()
        }
        yield Problem("sorting", [example(shown, rng.randint(2, 8)) for _ in range(200)], tests)

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The list as it came."""
        return lambda prompt: prompt

    def shuffled(self, answers: list[Any], rng: Random) -> list[Any]:
        """Another list's answer would still show the order, so each is shuffled in itself."""
        return [rng.sample(answer, len(answer)) for answer in answers]

    def trial(self, seed: int) -> Trial:
        trial = super().trial(seed)
        if not self.is_specialist:
            return trial
        lists = np.random.default_rng(seed).integers(2**_BITS, size=(self.examples, _LONGEST))
        given = [from_bits(ComputedSortingAttention()(bits)) for bits in to_bits(lists, _BITS)]
        right, easy = ((got == np.sort(lists)).all(1).mean() for got in (np.array(given), lists))
        computed = {"accuracy": float(right), "baseline": float(easy), "headline": False}
        return trial._replace(figures=trial.figures | {f"length {_LONGEST}, computed": computed})
