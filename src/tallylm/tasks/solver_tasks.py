"""Generated tasks for the solvers of `ramnet`. A task holds data, never a way to solve it."""

import os
import string
import sysconfig
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, zip_longest
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import frozen
from tallylm._base.errors import InputError, require
from tallylm._runtime.parallel import map_processes
from tallylm.evaluation.metrics import log_probs_and_hits
from tallylm.interface import LanguageModel
from tallylm.models.kneser_ney import KneserNeyModel
from tallylm.models.ram import RamModel
from tallylm.ramnet import ComputedSortingAttention, Sorter, from_bits, to_bits
from tallylm.ramnet.solvers import Solver, Transducer
from tallylm.tasks.base import Example, Split, TaskResult
from tallylm.text.documents import Documents, Texts
from tallylm.text.formats.readers import read_inputs
from tallylm.text.formats.records import Reading
from tallylm.text.tokenizers import Framed, new_tokenizer

# --- Running a solver on a task's problems for several seeds, with or without a control.

CONTROLS = ("erased", "shuffled", "renamed")

Location = str | os.PathLike[str]
Figures = dict[str, dict[str, Any]]
"""By split: `accuracy`, `baseline`, `headline`, and any more."""


class Problem(NamedTuple):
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
        require(control in (None, *CONTROLS), f"--control takes {', '.join(CONTROLS)}")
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
        hardest = min(
            (table[n] for n in table if runs[0][n]["headline"]), key=lambda row: row["mean"]
        )
        detail = {"seeds": len(runs), "control": self.control, "runs": runs}
        name, figures = type(self).__name__.lower(), (hardest["mean"], hardest["baseline"])
        return TaskResult(name, *figures, self.reference, "learned", self.structure, table, detail)


class SolverTask(ControlledTask):
    solver: type[Solver]

    @abstractmethod
    def problems(self, rng: Random) -> Iterable[Problem]: ...

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The baseline: the commonest answer in training."""
        commonest = Counter(tuple(example.answer) for example in train).most_common(1)[0][0]
        return lambda prompt: commonest

    def shuffled(self, answers: list[Any], rng: Random) -> list[Any]:
        """Answers change places with others of their length, so each still fits its prompt."""
        by_length = defaultdict(list)
        for index in rng.sample(range(len(answers)), len(answers)):
            by_length[len(answers[index])].append(index)
        source = {own[n]: own[n - 1] for own in by_length.values() for n in range(len(own))}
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
                right = [own == rename(e.answer) for own, e in zip(given, examples, strict=True)]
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
        return tuple(rename(own) if isinstance(own, tuple) else name_of(own) for own in symbols)

    return rename


# --- Parity and sums: short examples to learn from, and very long ones to be tested on.

_LENGTHS = (20, 100, 1000)
_END = "="


class Parity(GeneratedTask):
    """A recurrent table learns from strings of up to 8 bits whether their ones are odd."""

    solver = Transducer
    structure = "one sweep from the left, with up to 4 states; short strings first"

    def problems(self, rng: Random) -> Iterator[Problem]:
        def example(length: int) -> Example:
            bits = f"{rng.getrandbits(length):0{length}b}"
            return Example(bits, str(bits.count("1") % 2))

        tests = {f"{n:,} bits": Split([example(n) for _ in range(self.examples)]) for n in _LENGTHS}
        yield Problem([example(rng.randint(1, 8)) for _ in range(1000)], tests)


class Arithmetic(GeneratedTask):
    """A recurrent table learns sums and differences from 5 digits, with no carries shown."""

    solver = Transducer
    structure = "digits in columns, lowest first; one sweep with up to 4 states; short sums first"

    def problems(self, rng: Random) -> Iterator[Problem]:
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
            yield Problem([in_columns(*draw(digits), digits, sign) for digits in sizes], tests)

    def _split(self, draw: Callable[[int], tuple[int, int]], digits: int, sign: int) -> Split:
        return Split([in_columns(*draw(digits), digits, sign) for _ in range(self.examples)])


def in_columns(a: int, b: int, digits: int, sign: int) -> Example:
    """The answer has one digit more. A difference below 0 is its ten's complement."""
    columns = zip_longest(str(a)[::-1].ljust(digits, "0"), str(b)[::-1], fillvalue="0")
    result = (a + sign * b) % 10 ** (digits + 1)
    return Example((*columns, _END), str(result).zfill(digits + 1)[::-1])


# --- Sorting longer lists, of other values, than any that were shown.

_BITS, _LONGEST = 8, 64


def _spelled(values: Sequence[int]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(f"{value:0{_BITS}b}") for value in values)


class Sorting(GeneratedTask):
    """A recurrent table learns to compare bytes from sorted lists of up to 8."""

    solver = Sorter
    structure = "each pair of items read bit by bit, lowest first; rank by count of wins"

    def problems(self, rng: Random) -> Iterator[Problem]:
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
            name: Split([example(*own) for _ in range(self.examples)])
            for name, own in splits.items()
        }
        yield Problem([example(shown, rng.randint(2, 8)) for _ in range(200)], tests)

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The list as it came."""
        return lambda prompt: prompt

    def shuffled(self, answers: list[Any], rng: Random) -> list[Any]:
        """Another list's answer would still show the order, so each is shuffled in itself."""
        return [rng.sample(answer, len(answer)) for answer in answers]

    def trial(self, seed: int) -> Figures:
        lists = np.random.default_rng(seed).integers(2**_BITS, size=(self.examples, _LONGEST))
        given = [from_bits(ComputedSortingAttention()(own)) for own in to_bits(lists, _BITS)]
        right, easy = ((own == np.sort(lists)).all(1).mean() for own in (np.array(given), lists))
        computed = {"accuracy": float(right), "baseline": float(easy), "headline": False}
        return super().trial(seed) | {f"length {_LONGEST}, computed": computed}


# --- Completing the files of a real project, token by token.

_TOKENS = "bpe:4096"
_ORDERS = (3, 5, 8)
_COPIED = 0.5  # of a file's longer lines
_MOST_BYTES = 20_000_000
_SPLIT = "held-out files"


def without_copies(files: list[str]) -> list[str]:
    """Drop each file of which half the lines, apart from short ones, stood in earlier files."""
    seen: set[str] = set()
    kept = []
    for text in files:
        lines = {own for line in text.splitlines() if len(own := " ".join(line.split())) > 15}
        if len(lines & seen) < _COPIED * len(lines):
            kept.append(text)
            seen |= lines
    return kept


class Code(ControlledTask):
    """`ram` against Kneser-Ney at the next token of unseen source files."""

    reference = "none published; the baseline is Kneser-Ney, its order tuned on other files"
    structure = (
        "`ram`'s wiring; recency neurons that count the file so far, which Kneser-Ney lacks; "
        "a gate trained by gradient descent"
    )

    def __init__(self, *, data: Location | None = None, control: str | None = None) -> None:
        """`data` is a project's folder. Without it, Python's own top-level modules serve."""
        super().__init__(control=control)
        paths = [Path(data)] if data else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        files, size = [], 0
        for batch in read_inputs(paths, Reading("file", format="text")):
            files += batch.texts.strings()
            if (size := size + int(batch.texts.sizes.sum())) > _MOST_BYTES:
                raise InputError(f"{data} passes this task's limit of 20 MB; name a part of it")
        self.files = without_copies(files)
        if len(self.files) < 3:
            raise InputError(f"{data} must hold at least 3 source files that are not copies")

    def trial(self, seed: int) -> Figures:
        rng = Random(seed)
        files = rng.sample(self.files, len(self.files))
        if self.control == "renamed":
            lower = "".join(rng.sample(string.ascii_lowercase, 26))
            names = str.maketrans(string.ascii_letters, lower + lower.upper())
            files = [text.translate(names) for text in files]
        tenth = max(1, len(files) // 10)
        tokenizer, train = new_tokenizer(_TOKENS, "stream").learn(
            [Framed(Texts.of(files[2 * tenth :]))]
        )
        test, validation = (
            tokenizer.encode_all([Framed(Texts.of(files[start : start + tenth]))])
            for start in (0, tenth)
        )
        taught = train
        if self.control == "shuffled":
            taught = replace(train, tokens=np.random.default_rng(seed).permutation(train.tokens))
        ram = RamModel.fit(taught, tokenizer, seed=seed)
        if self.control == "erased":  # the recency neurons are tables too
            (member,) = ram.members
            tables = member.network.tables
            tables = tables._replace(directory=frozen(0 * tables.directory, np.uint32))
            ram = replace(ram, members=[member.changed(tables=tables)], recency=False)
        rivals = (KneserNeyModel.fit(train, tokenizer, order=order) for order in _ORDERS)
        rival = max(rivals, key=lambda model: _accuracy(model, validation))
        figures = {
            "accuracy": _accuracy(ram, test),
            "baseline": _accuracy(rival, test),
            "headline": True,
            "commonest_token": float((test.tokens == np.bincount(train.tokens).argmax()).mean()),
            "kneser_ney_order": rival.order,
            "tokens": len(test.tokens),
        }
        settled = {"accuracy": _accuracy(ram.with_options(recency=False), test), "headline": False}
        return {_SPLIT: figures, "the same, without recency": figures | settled}

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        result = super().run(seeds, folder)
        commonest = float(
            np.mean([run[_SPLIT]["commonest_token"] for run in result.detail["runs"]])
        )
        detail = {"files": len(self.files), "commonest_token": commonest}
        return replace(result, detail=detail | result.detail)


def _accuracy(model: LanguageModel, docs: Documents) -> float:
    return float(log_probs_and_hits(model, docs)[1].mean())
