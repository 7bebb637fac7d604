"""What a task of prompts and answers must say about itself. This needs no PyTorch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any, ClassVar

from tallylm.errors import needing_extra
from tallylm.tasks.interface import Example, Split, TaskResult

_VALIDATION_EXAMPLES = 400


class PromptTask(ABC):
    symbols: Sequence[str]
    context: int = 128  # the most symbols in a prompt and its answer, and one more
    reference: str = "none"
    default_seeds: int = 4
    defaults: ClassVar[Mapping[str, Any]] = {}  # changes to a default preset
    training_size: int | None = None  # in symbols, if examples are not drawn afresh

    def __init__(
        self,
        *,
        model: str = "looped",
        preset: str = "default",
        device: str = "auto",
        examples: int = 500,
        **settings: Any,
    ) -> None:
        """`examples` is the size of each generated split. `settings` change the preset."""
        with needing_extra("neural", "this task"):
            from tallylm.tasks.prompted.study import Study
        self.examples = examples
        self.study = Study(self, model, preset, device, settings)

    @abstractmethod
    def draw(self, chance: Random, level: float) -> Example:
        """A training example. `level` rises from 0 to 1 as the curriculum opens up."""

    @abstractmethod
    def splits(self, chance: Random) -> dict[str, Split]:
        """The test examples."""

    def validation(self, chance: Random) -> list[Example]:
        return [self.draw(chance, 1.0) for _ in range(_VALIDATION_EXAMPLES)]

    def trivial_answer(self) -> Sequence[str]:
        """The commonest answer in training."""
        chance = Random(0)
        answers = Counter(tuple(self.draw(chance, 1.0).answer) for _ in range(2000))
        return answers.most_common(1)[0][0]

    def facts(self) -> dict[str, Any]:
        """More for the result's `detail`. It also tells one run's checkpoints from another's."""
        return {}

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        return self.study.run(seeds, folder)
