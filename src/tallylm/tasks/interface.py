"""What every task offers, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

Label = Literal["computed", "taught", "learned"]


class Example(NamedTuple):
    """Two sequences of symbols, such as strings."""

    prompt: Sequence[Any]
    answer: Sequence[Any]


class Split(NamedTuple):
    examples: list[Example]
    headline: bool = True  # whether it counts toward the score


@dataclass(frozen=True)
class TaskResult:
    task: str
    score: float
    """The hardest headline figure, from 0 to 1: the worst split, as a mean over seeds."""
    baseline: float
    """What a trivial answer scores."""
    reference: str
    """What others have published."""
    label: Label
    """Whether code gives the answer, intermediate labels fill the tables, or pairs alone do."""
    structure: str
    """What the solver is given rather than learns."""
    table: dict[str, dict[str, float]]
    """Figures by split."""
    detail: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    folder: str | None = None
    files: Sequence[str] = ()


class Task(Protocol):
    """Its class takes the task's own options as keywords, and the first line of its docstring
    is its entry in `task --list`."""

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        """`folder` outlasts a kill. At the end its files are published, but for hidden ones."""

    @property
    def default_seeds(self) -> int: ...
