"""What solvers share, and the three that are single parts of a RAM Transformer."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm._kernels.jit import Deadline
from tallylm.ramnet.networks import RecurrentRAM
from tallylm.ramnet.parts import Answer, Part, Symbols, Vocabulary
from tallylm.ramnet.programs.sentences import HopReader
from tallylm.ramnet.states import NO_OUTPUT
from tallylm.ramnet.transformer import RAMSortingAttention


class Solver(Part):
    """A small machine of fixed structure, steered by RAM tables that it fills from examples.

    A solver numbers symbols as it meets them, so it can know nothing of them beforehand.
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed, self.fitted = seed, False

    def fit(self, prompts: Sequence[Symbols], answers: Sequence[Symbols], **hints: Any) -> None:
        """Learn from prompts and their answers, each a sequence of hashable symbols."""
        require(len(prompts) == len(answers) > 0, "give some prompts, and an answer for each")
        self.fitted = False
        self._learn(prompts, answers, **hints)
        self.fitted = True

    def __call__(self, prompts: Sequence[Symbols]) -> list[Answer]:
        """A tuple of symbols for each prompt, or None where it meets an empty cell."""
        require(self.fitted, "fit the solver first")
        return self._answer(prompts) if len(prompts) else []

    @abstractmethod
    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None: ...

    @abstractmethod
    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]: ...


class Transducer(Solver):
    """A solver that reads a prompt once, with a few states that it learns, as for parity.

    An answer has a symbol for each symbol of its prompt, or only one for the last.
    """

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        self.inputs, self.outputs = Vocabulary(prompts), Vocabulary(answers)
        self.last_only = all(len(answer) == 1 for answer in answers)
        alike = self.last_only or list(map(len, prompts)) == list(map(len, answers))
        require(alike and all(map(len, prompts)), "answers have one symbol, or as many as prompts")
        self.machine = RecurrentRAM(len(self.inputs), len(self.outputs))
        outputs = [
            [NO_OUTPUT] * (len(prompt) - len(answer)) + self.outputs.encode(answer)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        self.machine.fit(list(map(self.inputs.encode, prompts)), outputs, seed=self.seed)

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        answers: list[Answer] = [None] * len(prompts)
        by_length = defaultdict(list)
        for index, prompt in enumerate(prompts):
            by_length[len(prompt)].append(index)
        by_length.pop(0, None)
        for indices in by_length.values():
            outputs = self.machine(np.array([self.inputs.encode(prompts[i]) for i in indices]))
            for index, output in zip(indices, outputs.tolist(), strict=True):
                answers[index] = self.outputs.decode(output[-1:] if self.last_only else output)
        return answers


class StoryReader(HopReader, Solver):
    """A solver that answers questions about stories in templated language, as in bAbI.

    A prompt is some sentences and last a question, each a row of words. Each neuron follows up to
    three hops from the question, by equal words and recency, and reads a few facts about the
    sentences that it reached. It either copies a word of the last one, or gives one of up to 46
    stored answers. The most confident neuron decides. Hops and wiring are found by search.

    `fit(..., supports=...)` takes, for each prompt, the numbers of the sentences that matter. They
    decide which routes the search extends, and nothing else.
    """

    def _learn(
        self,
        prompts: Sequence[Symbols],
        answers: Sequence[Symbols],
        supports: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.learn(prompts, answers, Deadline(), supports)

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        return self.read(prompts)[0]


class Sorter(Solver):
    """A solver that puts items in the order that its examples show.

    A prompt is a list of items of one length, each written with two symbols, such as `"0110"`.
    """

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        self.digits = Vocabulary(item for prompt in prompts for item in prompt)
        require(len(self.digits) <= 2, "items must be written with two symbols")
        self.attention = RAMSortingAttention(self.seed)
        self.attention.fit(list(map(self._bits, prompts)), list(map(self._bits, answers)))

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        orders = (self.attention.order(self._bits(prompt)) for prompt in prompts)
        return [
            None if order is None else tuple(prompt[position] for position in order)
            for prompt, order in zip(prompts, orders, strict=True)
        ]

    def _bits(self, items: Symbols) -> Array:
        require(len(set(map(len, items))) <= 1, "items must be of one length")
        return np.array(list(map(self.digits.encode, items))) if len(items) else np.zeros((0, 1))
