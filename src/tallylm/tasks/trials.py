"""Fitting a model on a list of examples and testing it on splits, for several seeds.

A task holds data, never a way to solve it. A *control* checks that the score comes from learning:
with the model `erased` or the answers `shuffled` it must fall, and with every symbol `renamed` it
must hold.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from tallylm._base import progress
from tallylm._base.errors import require
from tallylm._runtime.parallel import map_processes
from tallylm.ramnet.parts import Answer
from tallylm.ramnet.solvers import Solver
from tallylm.tasks.base import Example, Split, TaskResult
from tallylm.tasks.learners import SPECIALIST, Problem, choose_learner

TRAINING_EXAMPLES = 10_000
CONTROLS = ("erased", "shuffled", "renamed")

Figures = dict[str, dict[str, Any]]
"""By split: `accuracy`, `baseline`, `headline`, and any more."""


class Trial(NamedTuple):
    """What one seed gave."""

    figures: Figures
    fits: Sequence[dict[str, Any]] = ()  # the facts of each model that was fitted


class ControlledTask(ABC):
    """A task that is scored by mean and worst of several seeds, and can be run as a control."""

    reference = "none"
    structure = ""
    default_seeds = 5

    def __init__(self, *, control: str | None = None) -> None:
        require(control in (None, *CONTROLS), f"--control takes {', '.join(CONTROLS)}")
        self.control = control

    @abstractmethod
    def trial(self, seed: int) -> Trial: ...

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        return self.result(list(progress.track(self._trials(seeds), "Seeds", len(seeds))))

    def _trials(self, seeds: range) -> Iterator[Trial]:
        return map_processes(self.trial, seeds)

    def result(self, trials: Sequence[Trial]) -> TaskResult:
        runs = [trial.figures for trial in trials]
        table = {
            name: {
                "mean": fmean(run[name]["accuracy"] for run in runs),
                "worst": min(run[name]["accuracy"] for run in runs),
                "baseline": fmean(run[name]["baseline"] for run in runs),
            }
            for name in runs[0]
        }
        headline = (row for name, row in table.items() if runs[0][name]["headline"])
        hardest = min(headline, key=lambda row: row["mean"])
        detail = {"seeds": len(runs), "control": self.control, "runs": runs}
        name, figures = type(self).__name__.lower(), (hardest["mean"], hardest["baseline"])
        return TaskResult(name, *figures, self.reference, "learned", self.structure, table, detail)


class ExampleTask(ControlledTask):
    """A task that any model can learn from its `problems`. `structure` is that of its `solver`."""

    default_model: ClassVar[str]
    solver: ClassVar[type[Solver] | None] = None  # the specialist, if it has one
    layout = ""  # any help that the form of the examples gives to every model
    # What follows each item of a nested sequence, and the last. With None, items are symbols.
    separators: tuple[str, str] | None = None

    def __init__(
        self, *, model: str | None = None, control: str | None = None, **settings: Any
    ) -> None:
        """`settings` are the model's."""
        super().__init__(control=control)
        self.model = model or self.default_model
        name = type(self).__name__.lower()
        self.learner = choose_learner(name, self.model, self.solver, settings)

    @abstractmethod
    def problems(self, seed: int) -> Iterable[Problem]: ...

    @property
    def is_specialist(self) -> bool:
        return self.model == SPECIALIST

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

    def scores(
        self, split: str, given: Sequence[Answer], wanted: Sequence[Sequence[Any]]
    ) -> dict[str, float]:
        """`accuracy`, and any more."""
        return {"accuracy": fmean(a == b for a, b in zip(given, wanted, strict=True))}

    def trial(self, seed: int) -> Trial:
        rng = Random(f"control {seed}")
        parts = [self._fit_and_test(problem, seed, rng) for problem in self.problems(seed)]
        figures = {name: row for part in parts for name, row in part.figures.items()}
        return Trial(figures, [fit for part in parts for fit in part.fits])

    def _fit_and_test(self, problem: Problem, seed: int, rng: Random) -> Trial:
        rename = _renamer(rng) if self.control == "renamed" else tuple
        separators = None if self.is_specialist else self.separators

        def shown(symbols: Sequence[Any]) -> tuple[Any, ...]:
            return rename(flattened(symbols, *separators) if separators else symbols)

        def all_shown(examples: Iterable[tuple[Any, Any]]) -> list[Example]:
            return [Example(shown(prompt), shown(answer)) for prompt, answer in examples]

        prompts, answers = zip(*problem.train, strict=True)
        taught = self.shuffled(list(answers), rng) if self.control == "shuffled" else answers
        train = all_shown(zip(prompts, taught, strict=True))
        tests = {name: Split(all_shown(s.examples)) for name, s in problem.tests.items()}
        require(all(split.examples for split in tests.values()), "a split has no examples")
        started = time.perf_counter()
        fitted = self.learner.fit(problem._replace(train=train, tests=tests), seed)
        trained = time.perf_counter()
        if self.control == "erased":
            fitted.erase()
        figures: Figures = {}
        trivial, seen = self.trivial(problem.train), set(map(tuple, prompts))
        for name, (examples, headline) in problem.tests.items():
            asked, wanted = zip(*tests[name].examples, strict=True)
            given = fitted.answers(asked, [len(answer) + 1 for answer in wanted])
            easy = [shown(trivial(example.prompt)) for example in examples]
            figures[name] = self.scores(name, given, wanted) | {
                "baseline": self.scores(name, easy, wanted)["accuracy"],
                "headline": headline,
                "examples": len(examples),
                "abstained": given.count(None),
                "seen_in_training": sum(tuple(e.prompt) in seen for e in examples),
            }
        facts = {
            "name": problem.name,
            "seed": seed,
            "training_examples": len(train),
            "seconds": round(trained - started, 3),
            "test_seconds": round(time.perf_counter() - trained, 3),
        }
        self.keep(fitted.model, seed)
        return Trial(figures, [facts | fitted.facts])

    def keep(self, model: Any, seed: int) -> None:
        """Save a model that has been tested, if the task wants it."""

    def _trials(self, seeds: range) -> Iterator[Trial]:
        return self.learner.map_seeds(self.trial, seeds)

    def result(self, trials: Sequence[Trial]) -> TaskResult:
        result, fits = super().result(trials), [fit for trial in trials for fit in trial.fits]
        if self.is_specialist and self.solver:
            structure = f"the specialist {self.solver.__name__}: {self.structure}"
        else:
            structure = self.learner.structure
        detail = {
            "model": self.model,
            "seconds_a_fit": round(fmean(fit["seconds"] for fit in fits), 3),
            "longest_fit": max(fit["seconds"] for fit in fits),
            **result.detail,
            "programs": {fit["name"]: fit["program"] for fit in trials[0].fits if "program" in fit},
            "fits": fits,
        }
        structure = "; ".join(filter(None, [structure, self.layout]))
        return replace(result, structure=structure, detail=detail)


def flattened(symbols: Sequence[Any], separator: str, last: str) -> list[Any]:
    """Each tuple gives way to its members and a separator, or `last` if it ends the sequence."""
    flat: list[Any] = []
    for number, item in enumerate(symbols, 1):
        ending = last if number == len(symbols) else separator
        flat += [*item, ending] if isinstance(item, tuple) else [item]
    return flat


def with_mean(trial: Trial, names: Collection[str], row: str, headline: bool = True) -> Trial:
    """With one more row, which is the mean of those splits."""
    rows = [trial.figures[name] for name in names]
    shares = [key for key, value in rows[0].items() if isinstance(value, float)]
    means = {key: fmean(each[key] for each in rows) for key in shares}
    return trial._replace(figures=trial.figures | {row: means | {"headline": headline}})


def chosen(only: str | None, names: Collection[str]) -> list[str]:
    """Those of the names that `--only` lists, in their usual order."""
    asked = set(names) if only is None else {name.strip() for name in only.split(",")}
    unknown = min(asked - set(names), default=None)
    require(unknown is None, f"--only takes some of {', '.join(names)}; not {unknown!r}")
    return [name for name in names if name in asked]


def checked_count(count: int, flag: str, most: int = 10**6) -> int:
    require(1 <= count <= most, f"{flag} must be from 1 to {most:,}")
    return count


def _renamer(rng: Random) -> Callable[[Any], Any]:
    """Gives every symbol a new name at random, the same wherever it stands."""
    numbers = count()
    name_of = cache(lambda symbol: f"{rng.getrandbits(32):x}-{next(numbers)}")

    def rename(symbols: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(rename(part) if isinstance(part, tuple) else name_of(part) for part in symbols)

    return rename
