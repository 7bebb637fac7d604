"""Parity and sums: short examples to learn from, and very long ones to be tested on."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from random import Random

from tallylm.ramnet.solvers import Transducer
from tallylm.tasks.interface import Example, Split
from tallylm.tasks.weightless.base import GeneratedTask, Problem

_LENGTHS = (20, 100, 1000)
_END = "="


class Parity(GeneratedTask):
    """A recurrent table learns from strings of up to 8 bits whether their ones are odd."""

    solver = Transducer
    structure = "one sweep from the left, with up to 4 states; short strings first"

    def problems(self, chance: Random) -> Iterator[Problem]:
        def example(length: int) -> Example:
            bits = f"{chance.getrandbits(length):0{length}b}"
            return Example(bits, str(bits.count("1") % 2))

        tests = {f"{n:,} bits": Split([example(n) for _ in range(self.examples)]) for n in _LENGTHS}
        yield Problem([example(chance.randint(1, 8)) for _ in range(1000)], tests)


class Arithmetic(GeneratedTask):
    """A recurrent table learns sums and differences from 5 digits, with no carries shown."""

    solver = Transducer
    structure = "digits in columns, lowest first; one sweep with up to 4 states; short sums first"

    def problems(self, chance: Random) -> Iterator[Problem]:
        def draw(digits: int) -> tuple[int, int]:
            return chance.randrange(10**digits), chance.randrange(10**digits)

        def carrying(digits: int) -> tuple[int, int]:
            a = chance.randrange(1, 10**digits)
            return a, 10**digits - a

        def borrowing(digits: int) -> tuple[int, int]:
            a = chance.randrange(10**digits - 1)
            return a, a + 1

        for name, sign, chained in (("sums", 1, carrying), ("differences", -1, borrowing)):
            tests = {f"{name} of {n:,} digits": self._split(draw, n, sign) for n in _LENGTHS}
            tests[f"{name} with one long carry"] = self._split(chained, _LENGTHS[-1], sign)
            sizes = (chance.randint(1, 5) for _ in range(5000))
            yield Problem([in_columns(*draw(digits), digits, sign) for digits in sizes], tests)

    def _split(self, draw: Callable[[int], tuple[int, int]], digits: int, sign: int) -> Split:
        return Split([in_columns(*draw(digits), digits, sign) for _ in range(self.examples)])


def in_columns(a: int, b: int, digits: int, sign: int) -> Example:
    """The answer has one digit more. A difference below 0 is its ten's complement."""
    columns = zip_longest(str(a)[::-1].ljust(digits, "0"), str(b)[::-1], fillvalue="0")
    result = (a + sign * b) % 10 ** (digits + 1)
    return Example((*columns, _END), str(result).zfill(digits + 1)[::-1])
