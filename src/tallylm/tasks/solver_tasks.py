"""How a solver of `ramnet` is tested, and the generated tasks: parity, arithmetic and sorting.

A task holds data, never a way to solve it. It trains on short examples and tests on far longer
ones, for several seeds. A *control* checks that the score comes from learning: with the tables
`erased` or the answers `shuffled` it must fall, and with every symbol `renamed` it must hold.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import count, zip_longest
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.errors import require
from tallylm._runtime.parallel import map_processes
from tallylm.ramnet import ComputedSortingAttention, Sorter, from_bits, to_bits
from tallylm.ramnet.solvers import Solver, Transducer
from tallylm.tasks.base import Example, Split, TaskResult

_CONTROLS = ("erased", "shuffled", "renamed")
_LENGTHS = (20, 100, 1000)  # of the tests of parity and arithmetic
_END = "="  # the column after the last digits
_BITS, _LONGEST = 8, 64  # of each value to sort, and of the lists


Figures = dict[str, dict[str, Any]]
"""By split: `accuracy`, `baseline`, `headline`, and any more."""


class SolverProblem(NamedTuple):
    """What one solver is fitted on, and its tests."""

    train: list[Example]
    tests: dict[str, Split]
    hints: Mapping[str, Any] = {}


class ControlledTask(ABC):
    """A task that is scored by mean and worst of several seeds, and can be run as a control."""

    reference = "none"
    structure: str
    default_seeds = 5

    def __init__(self, *, control: str | None = None) -> None:
        require(control in (None, *_CONTROLS), f"--control takes {', '.join(_CONTROLS)}")
        self.control = control

    @abstractmethod
    def trial(self, seed: int) -> Figures: ...

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        runs = list(progress.track(map_processes(self.trial, seeds), "Seeds", len(seeds)))
        table = {
            name: {
                "mean": float(np.mean([run[name]["accuracy"] for run in runs])),
                "worst": min(run[name]["accuracy"] for run in runs),
                "baseline": float(np.mean([run[name]["baseline"] for run in runs])),
            }
            for name in runs[0]
        }
        headline = (row for name, row in table.items() if runs[0][name]["headline"])
        hardest = min(headline, key=lambda row: row["mean"])
        detail = {"seeds": len(runs), "control": self.control, "runs": runs}
        name, figures = type(self).__name__.lower(), (hardest["mean"], hardest["baseline"])
        return TaskResult(name, *figures, self.reference, "learned", self.structure, table, detail)


class SolverTask(ControlledTask):
    solver: type[Solver]

    @abstractmethod
    def problems(self, rng: Random) -> Iterable[SolverProblem]: ...

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The baseline: the commonest answer in training."""
        commonest = Counter(tuple(example.answer) for example in train).most_common(1)[0][0]
        return lambda prompt: commonest

    def shuffled(self, answers: list[Any], rng: Random) -> list[Any]:
        """Answers are swapped with others of their length, so each still fits its prompt."""
        by_length = defaultdict(list)
        for index in rng.sample(range(len(answers)), len(answers)):
            by_length[len(answers[index])].append(index)
        source = {ring[n]: ring[n - 1] for ring in by_length.values() for n in range(len(ring))}
        return [answers[source[index]] for index in range(len(answers))]

    def trial(self, seed: int) -> Figures:
        figures: Figures = {}
        rng = Random(f"control {seed}")
        for train, tests, hints in self.problems(Random(seed)):
            rename = _renamer(rng) if self.control == "renamed" else tuple
            answers = [rename(example.answer) for example in train]
            solver, trivial = self.solver(seed), self.trivial(train)
            solver.fit(
                [rename(example.prompt) for example in train],
                self.shuffled(answers, rng) if self.control == "shuffled" else answers,
                **hints,
            )
            if self.control == "erased":
                solver.erase()
            seen = {tuple(example.prompt) for example in train}
            for name, (examples, headline) in tests.items():
                given = solver([rename(example.prompt) for example in examples])
                right = [got == rename(e.answer) for got, e in zip(given, examples, strict=True)]
                easy = [tuple(trivial(e.prompt)) == tuple(e.answer) for e in examples]
                figures[name] = {
                    "accuracy": float(np.mean(right)),
                    "baseline": float(np.mean(easy)),
                    "headline": headline,
                    "examples": len(examples),
                    "abstained": given.count(None),
                    "seen_in_training": sum(tuple(e.prompt) in seen for e in examples),
                }
        return figures


class GeneratedTask(SolverTask):
    def __init__(self, *, examples: int = 200, control: str | None = None) -> None:
        """`examples` is the size of each test split."""
        super().__init__(control=control)
        require(1 <= examples <= 100_000, "--examples must be from 1 to 100,000")
        self.examples = examples


def _renamer(rng: Random) -> Callable[[Any], Any]:
    """Gives every symbol a new name at random, the same wherever it stands."""
    numbers = count()
    name_of = cache(lambda symbol: f"{rng.getrandbits(32):x}-{next(numbers)}")

    def rename(symbols: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(rename(part) if isinstance(part, tuple) else name_of(part) for part in symbols)

    return rename


class Parity(GeneratedTask):
    """A recurrent table learns from strings of up to 8 bits whether their ones are odd."""

    solver = Transducer
    structure = "one sweep from the left, with up to 4 states; short strings first"

    def problems(self, rng: Random) -> Iterator[SolverProblem]:
        def example(length: int) -> Example:
            bits = f"{rng.getrandbits(length):0{length}b}"
            return Example(bits, str(bits.count("1") % 2))

        tests = {f"{n:,} bits": Split([example(n) for _ in range(self.examples)]) for n in _LENGTHS}
        yield SolverProblem([example(rng.randint(1, 8)) for _ in range(1000)], tests)


class Arithmetic(GeneratedTask):
    """A recurrent table learns sums and differences from 5 digits, with no carries shown."""

    solver = Transducer
    structure = "digits in columns, lowest first; one sweep with up to 4 states; short sums first"

    def problems(self, rng: Random) -> Iterator[SolverProblem]:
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
            yield SolverProblem(
                [in_columns(*draw(digits), digits, sign) for digits in sizes], tests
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
    """A recurrent table learns to compare bytes from sorted lists of up to 8."""

    solver = Sorter
    structure = "each pair of items read bit by bit, lowest first; rank by count of wins"

    def problems(self, rng: Random) -> Iterator[SolverProblem]:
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
        yield SolverProblem([example(shown, rng.randint(2, 8)) for _ in range(200)], tests)

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The list as it came."""
        return lambda prompt: prompt

    def shuffled(self, answers: list[Any], rng: Random) -> list[Any]:
        """Another list's answer would still show the order, so each is shuffled in itself."""
        return [rng.sample(answer, len(answer)) for answer in answers]

    def trial(self, seed: int) -> Figures:
        lists = np.random.default_rng(seed).integers(2**_BITS, size=(self.examples, _LONGEST))
        given = [from_bits(ComputedSortingAttention()(bits)) for bits in to_bits(lists, _BITS)]
        right, easy = ((got == np.sort(lists)).all(1).mean() for got in (np.array(given), lists))
        computed = {"accuracy": float(right), "baseline": float(easy), "headline": False}
        return super().trial(seed) | {f"length {_LONGEST}, computed": computed}
