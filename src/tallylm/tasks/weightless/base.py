"""Running a solver on a task's problems for several seeds, with or without a control."""

import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from tallylm import progress
from tallylm.errors import require
from tallylm.parallel import map_processes
from tallylm.ramnet.solvers import Solver
from tallylm.tasks.interface import Example, Split, TaskResult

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
    def problems(self, chance: Random) -> Iterable[Problem]: ...

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The baseline: the commonest answer in training."""
        commonest = Counter(tuple(example.answer) for example in train).most_common(1)[0][0]
        return lambda prompt: commonest

    def shuffled(self, answers: list[Any], chance: Random) -> list[Any]:
        """Answers change places with others of their length, so each still fits its prompt."""
        by_length = defaultdict(list)
        for index in chance.sample(range(len(answers)), len(answers)):
            by_length[len(answers[index])].append(index)
        source = {own[n]: own[n - 1] for own in by_length.values() for n in range(len(own))}
        return [answers[source[index]] for index in range(len(answers))]

    def trial(self, seed: int) -> Figures:
        figures: Figures = {}
        chance = Random(f"control {seed}")
        for train, tests, hints in self.problems(Random(seed)):
            rename = _renamer(chance) if self.control == "renamed" else tuple
            answers = [rename(example.answer) for example in train]
            solver, trivial = self.solver(seed), self.trivial(train)
            solver.fit(
                [rename(example.prompt) for example in train],
                self.shuffled(answers, chance) if self.control == "shuffled" else answers,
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


def _renamer(chance: Random) -> Callable[[Any], Any]:
    """Gives every symbol a new name at random, the same wherever it stands."""
    numbers = count()
    name_of = cache(lambda symbol: f"{chance.getrandbits(32):x}-{next(numbers)}")

    def rename(symbols: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(rename(own) if isinstance(own, tuple) else name_of(own) for own in symbols)

    return rename
