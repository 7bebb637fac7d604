"""Solvers that sweep one recurrent table along their input."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tallylm.arrays import Array
from tallylm.errors import require
from tallylm.ramnet.recurrent import NO_OUTPUT, RecurrentRAM
from tallylm.ramnet.routing import RAMSortingAttention
from tallylm.ramnet.solvers.base import Answer, Solver, Symbols, Vocabulary


class Transducer(Solver):
    """Reads a prompt once, and answers with a symbol for each of its symbols, or for the last."""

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


class Sorter(Solver):
    """Puts items in the order that its examples show. An item is a row of two kinds of symbol."""

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        self.digits = Vocabulary(item for prompt in prompts for item in prompt)
        require(len(self.digits) <= 2, "items must be written with two symbols")
        self.attention = RAMSortingAttention(self.seed)
        self.attention.fit(list(map(self._bits, prompts)), list(map(self._bits, answers)))

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        orders = (self.attention.order(self._bits(prompt)) for prompt in prompts)
        return [
            None if order is None else tuple(prompt[place] for place in order)
            for prompt, order in zip(prompts, orders, strict=True)
        ]

    def _bits(self, items: Symbols) -> Array:
        require(len(set(map(len, items))) <= 1, "items must be of one length")
        return np.array(list(map(self.digits.encode, items))) if len(items) else np.zeros((0, 1))
