"""Tasks of prompts and answers, for a transformer or a RAM Transformer. This needs no PyTorch.

`PromptTask` is the base class, and the one to extend for a new task. A network is trained and
tested in `prompted_study`, and a RAM Transformer in `trials`.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Literal

from tallylm._base.errors import require
from tallylm._base.options import given
from tallylm.tasks.base import Example, Split, TaskResult
from tallylm.tasks.learners import NETWORKS, Problem
from tallylm.tasks.trials import CONTROLS, TRAINING_EXAMPLES, ExampleTask, Trial, checked_count

_VALIDATION_EXAMPLES = 400
LOOP_CONTROLS = ("one-loop", "unshared")

_VALIDATION_SHARE = 0.05  # of a listed task's prompts, up to `_VALIDATION_EXAMPLES`

Placed = tuple[Example, Sequence[int] | None]
"""With a position for each symbol and for the separator, if those are not their indices."""


class PromptTask(ExampleTask):
    """A subclass gives its `symbols`, and says how to `draw` examples and make test `splits`."""

    default_model = "looped"
    symbols: Sequence[str]
    context: int = 128  # the most symbols in a prompt and its answer, and one more
    reference: str = "none"
    default_seeds: int = 4
    defaults: ClassVar[Mapping[str, Any]] = {}  # changes to a default preset
    training_size: int | None = None  # in symbols, if examples are not drawn afresh
    loop_counts: Sequence[int] = (1, 2, 4, 8, 16, 32)  # at which a looped network is tested
    # How many loops its score is taken at: any from the trained count up, as many as `tied`
    # says, or as many as its state takes to settle.
    loop_rule: Literal["any", "tied", "settled"] = "any"
    trains_on_prefixes = False  # whether a network also learns the `prefix_answers`

    def __init__(
        self,
        *,
        model: str | None = None,
        examples: int = 500,
        training_examples: int | None = None,
        control: str | None = None,
        **settings: Any,
    ) -> None:
        """`examples` is the size of each generated split. `settings` are the model's."""
        known = *CONTROLS, *LOOP_CONTROLS
        require(control in (None, *known), f"--control takes {', '.join(known)}")
        ablation, control = (control, None) if control in LOOP_CONTROLS else (None, control)
        super().__init__(model=model, control=control, **settings)
        require(
            not ablation or self.model == "looped", f"--control {ablation} needs --model looped"
        )
        self.examples = checked_count(examples, "--examples")
        count = TRAINING_EXAMPLES if training_examples is None else training_examples
        self.training_examples = checked_count(count, "--training-examples")
        if self.model in NETWORKS:
            from tallylm.tasks.prompted_study import Study

            for flag, value in (("--control", control), ("--training-examples", training_examples)):
                require(value is None, f"{flag} needs --model ram-transformer in this task")
            self.study = Study(self, self.model, ablation=ablation, **given(settings))

    @abstractmethod
    def draw(self, rng: Random, level: float) -> Example:
        """A training example. `level` rises from 0 to 1 as the curriculum opens up."""

    @abstractmethod
    def splits(self, rng: Random) -> dict[str, Split]:
        """The test examples."""

    def validation(self, rng: Random) -> list[Example]:
        return [self.draw(rng, 1.0) for _ in range(_VALIDATION_EXAMPLES)]

    def tied(self, example: Example) -> tuple[Example, int]:
        """An example as it is given if `loop_rule` is `tied`, and its loops, in training too."""
        raise NotImplementedError

    def prefix_answers(self, example: Example) -> Sequence[str]:
        """For each symbol of the prompt, the one-symbol answer were it the last; "" for none."""
        raise NotImplementedError

    def placed(self, example: Example, kind: str, rng: Random | None) -> Placed:
        """An example for a network with this `kind` of positions. Training gives an `rng`."""
        return example, None

    def trivial_answer(self) -> Sequence[str]:
        """The commonest answer in training."""
        rng = Random(0)
        answers = Counter(tuple(self.draw(rng, 1.0).answer) for _ in range(2000))
        return answers.most_common(1)[0][0]

    def facts(self) -> dict[str, Any]:
        """More for the result's `detail`. It also tells one run's checkpoints from another's."""
        return {}

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        return (
            self.study.run(seeds, folder) if self.model in NETWORKS else super().run(seeds, folder)
        )

    def training_set(self, rng: Random) -> list[Example]:
        """For a model that learns from a fixed list."""
        return [self.draw(rng, 1.0) for _ in range(self.training_examples)]

    def problems(self, seed: int) -> Iterator[Problem]:
        tests = self.splits(Random(f"test {seed}"))  # those that a network gets
        yield Problem(type(self).__name__.lower(), self.training_set(Random(seed)), tests)

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        answer = self.trivial_answer()
        return lambda prompt: answer

    def result(self, trials: Sequence[Trial]) -> TaskResult:
        result = super().result(trials)
        return replace(result, detail=result.detail | self.facts())


class ListedTask(PromptTask):
    """A task whose examples are given, and not drawn afresh."""

    def __init__(self, training: list[Example], test: list[Example], **options: Any) -> None:
        self.training, self.test = training, test
        # A network's validation takes whole prompts, so that none of them is trained on.
        prompts = list(dict.fromkeys(example.prompt for example in training))
        count = min(int(len(prompts) * _VALIDATION_SHARE), _VALIDATION_EXAMPLES)
        held = set(Random(0).sample(prompts, count))
        self.train = [example for example in training if example.prompt not in held]
        self.held_out = list(dict.fromkeys(e for e in training if e.prompt in held))
        every = [*training, *test]
        self.symbols = sorted({symbol for e in every for part in e for symbol in part}, key=str)
        self.context = max(len(prompt) + len(answer) for prompt, answer in every) + 1
        self.training_size = sum(len(prompt) + len(answer) + 1 for prompt, answer in self.train)
        super().__init__(**options)

    def draw(self, rng: Random, level: float) -> Example:
        return rng.choice(self.train)

    def training_set(self, rng: Random) -> list[Example]:
        return self.training

    def validation(self, rng: Random) -> list[Example]:
        return self.held_out or self.train[:_VALIDATION_EXAMPLES]

    def splits(self, rng: Random) -> dict[str, Split]:
        return {"test": Split(self.test)}
