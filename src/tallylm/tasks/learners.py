"""What `--model` chooses, behind one interface: fit on a list of examples, then answer prompts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from tallylm._base.errors import needing_extra, require
from tallylm._base.options import given, refuse_unknown
from tallylm._runtime.parallel import map_processes
from tallylm.ramnet import RAMTransformer
from tallylm.ramnet.parts import Answer
from tallylm.ramnet.solvers import Solver
from tallylm.tasks.base import Example, Split

RAM_TRANSFORMER, SPECIALIST, NETWORKS = "ram-transformer", "specialist", ("gpt", "looped")

T = TypeVar("T")


class Problem(NamedTuple):
    """What one model is fitted on, and its tests."""

    name: str
    train: list[Example]
    tests: dict[str, Split]
    hints: Mapping[str, Any] = {}  # for a specialist's `fit`


class Fitted(NamedTuple):
    model: Any
    # From prompts and, for a model that may never stop, the most symbols to write for each.
    answers: Callable[[Sequence[Sequence[Any]], Sequence[int]], Sequence[Answer]]
    erase: Callable[[], None]
    facts: dict[str, Any]  # for the result's `detail`


class Learner(ABC):
    """A kind of model, with its options."""

    structure: ClassVar[str]

    @abstractmethod
    def fit(self, problem: Problem, seed: int) -> Fitted: ...

    def map_seeds(self, trial: Callable[[int], T], seeds: range) -> Iterator[T]:
        return map_processes(trial, seeds)


@dataclass(frozen=True)
class Specialist(Learner):
    solver: type[Solver]

    def fit(self, problem: Problem, seed: int) -> Fitted:
        solver = self.solver(seed)
        solver.fit(*_unzipped(problem.train), **problem.hints)
        return Fitted(solver, lambda prompts, _: solver(prompts), solver.erase, {})


@dataclass(frozen=True)
class RamLearner(Learner):
    seconds: float | None

    structure = "general kinds of hard attention head and table, from which a search chooses"

    def fit(self, problem: Problem, seed: int) -> Fitted:
        model = RAMTransformer(seed=seed, **given({"seconds": self.seconds}))
        share = model.fit(*_unzipped(problem.train))
        facts = {"training_accuracy": share, "program": model.describe()}
        return Fitted(model, lambda prompts, _: model.answers(prompts), model.erase, facts)


def _unzipped(examples: Sequence[Example]) -> tuple[list[Any], list[Any]]:
    return [example.prompt for example in examples], [example.answer for example in examples]


def choose_learner(
    task: str, model: str, solver: type[Solver] | None, settings: Mapping[str, Any]
) -> Learner:
    """Refuses any of the `settings` that this model does not have."""
    names = ", ".join([*[SPECIALIST] * bool(solver), RAM_TRANSFORMER, " or ".join(NETWORKS)])
    settings, owner = given(settings), f"task {task} with --model {model}"
    if model in NETWORKS:
        with needing_extra("neural", f"--model {model}"):
            from tallylm.tasks.network_learner import NetworkLearner
        return NetworkLearner(model, settings)
    if model == SPECIALIST and solver:
        refuse_unknown(settings, owner)
        return Specialist(solver)
    require(model == RAM_TRANSFORMER, f"--model takes {names} here, not {model!r}")
    seconds = settings.pop("seconds", None)
    refuse_unknown(settings, owner)
    require(seconds is None or seconds > 0, "--seconds must be above 0")
    return RamLearner(seconds)
