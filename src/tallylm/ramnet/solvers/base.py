"""What solvers share."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from tallylm.errors import require
from tallylm.ramnet.parts import Part

Symbols = Sequence[Any]
Answer = tuple[Any, ...] | None
"""None where an empty cell left the solver without one."""


class Solver(Part):
    def __init__(self, seed: int = 0) -> None:
        self.seed, self.fitted = seed, False

    def fit(self, prompts: Sequence[Symbols], answers: Sequence[Symbols], **hints: Any) -> None:
        require(len(prompts) == len(answers) > 0, "give some prompts, and an answer for each")
        self.fitted = False
        self._learn(prompts, answers, **hints)
        self.fitted = True

    def __call__(self, prompts: Sequence[Symbols]) -> list[Answer]:
        require(self.fitted, "fit the solver first")
        return self._answer(prompts) if len(prompts) else []

    @abstractmethod
    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None: ...

    @abstractmethod
    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]: ...


class Vocabulary(Part):
    """Numbers symbols as they first appear, so their spelling cannot matter. Any other is -1."""

    def __init__(self, sequences: Iterable[Iterable[Hashable]]) -> None:
        self.symbols = list(dict.fromkeys(symbol for own in sequences for symbol in own))
        self._restored()

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, sequence: Iterable[Hashable]) -> list[int]:
        return [self._numbers.get(symbol, -1) for symbol in sequence]

    def decode(self, numbers: Sequence[int]) -> Answer:
        return None if -1 in numbers else tuple(self.symbols[number] for number in numbers)

    def erase(self) -> None:
        """It has no cells."""

    def _restored(self) -> None:
        self._numbers = {symbol: number for number, symbol in enumerate(self.symbols)}
