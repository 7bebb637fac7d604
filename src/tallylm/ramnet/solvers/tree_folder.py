"""A stack that finds the nesting of an expression, and tables that give each operator's value."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from random import Random
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.errors import require
from tallylm.ramnet.choices import ChoiceTable, EmptyCellError, Read
from tallylm.ramnet.curriculum import word_by_word
from tallylm.ramnet.layers import RAMTable
from tallylm.ramnet.solvers.base import Answer, Solver, Symbols, Vocabulary

MOST_ARGUMENTS = 8
_VALUE, _OPENS, _CLOSES = range(3)
_ROLES = ((_VALUE, 0),), ((_OPENS, 0), (_CLOSES, 0))  # of a value, and of any other symbol
_FOLD = 0
_PLACES = list(combinations_with_replacement(range(MOST_ARGUMENTS), 2))
_ROUNDS = 2
_VALIDATE_EVERY = 5


class _Forest(NamedTuple):
    """Operators' nodes. A node is named by its row, after as many names as there are values."""

    operators: Array
    arguments: Array  # padded with -1
    heights: Array
    roots: Array  # the name of each expression's value; -1 if it does not parse


class TreeFolder(Solver):
    """An answer is one symbol, and those symbols are the values.

    Cells say which other symbols open a list and which close it. For each operator and count of
    arguments, a plan picks one of two readers on held-out examples: fold the operator's table
    for two arguments along the list, or sort the list and read two places of it. An order to
    sort by is how often each value comes out of some operator's table for two.
    """

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        require(all(len(answer) == 1 for answer in answers), "an answer is one symbol")
        self.values = Vocabulary(answers)
        self.symbols = Vocabulary([self.values.symbols, *prompts])
        size, count = len(self.symbols), len(self.values)
        self.roles = ChoiceTable([size], 3)
        cases = (prompts[i] for i in word_by_word(prompts, answers, Random(self.seed), 0))
        self.roles.learn(lambda case, read: self._root_of(case, read, []) >= 0, cases)
        self.pairs = RAMTable([size, count, count], count)
        self.picks = RAMTable([size, MOST_ARGUMENTS + 1, count, count], count)
        self.plans = RAMTable([size, MOST_ARGUMENTS + 1], 1 + size * len(_PLACES))
        self.ranks = np.zeros((size, count), np.int64)
        forest = self._parse(prompts)
        nested = forest.roots >= count
        tops = forest.roots[nested] - count
        results = np.array(self.values.encode(answer[0] for answer in answers))[nested]
        # Only an answer is ever given. Each round, more expressions have known arguments.
        for _ in range(_ROUNDS):
            given = forest.arguments[tops]
            arguments = self._evaluate(forest)[given]
            known = ((arguments >= 0) | (given < 0)).all(1)
            self._count(forest.operators[tops[known]], arguments[known], results[known])

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        forest = self._parse(prompts)
        return [self.values.decode([value]) for value in self._evaluate(forest)[forest.roots]]

    def _root_of(self, prompt: Symbols, read: Read, nodes: list[list[int]]) -> int:
        """Add its nodes: each the operator, the height, then the arguments."""
        count, stack = len(self.values), [[0, 0]]
        for symbol in self.symbols.encode(prompt):
            role = read((symbol,), _ROLES[symbol >= count])
            if role == _VALUE:
                stack[-1].append(symbol)
            elif role == _OPENS:
                stack.append([symbol, 0])
            elif len(stack) == 1 or not 2 < len(stack[-1]) <= 2 + MOST_ARGUMENTS:
                return -1
            else:
                nodes.append(stack.pop())
                stack[-1][1] = max(stack[-1][1], nodes[-1][1] + 1)
                stack[-1].append(count + len(nodes) - 1)
        return stack[0][2] if len(stack) == 1 and len(stack[0]) == 3 else -1

    def _parse(self, prompts: Sequence[Symbols]) -> _Forest:
        read, nodes, roots = self.roles.reader(), list[list[int]](), []
        for prompt in prompts:
            try:
                roots.append(self._root_of(prompt, read, nodes))
            except EmptyCellError:
                roots.append(-1)
        padding = [-1] * (2 + MOST_ARGUMENTS)
        table = np.array([node + padding[len(node) :] for node in nodes], int).reshape(
            -1, len(padding)
        )
        return _Forest(table[:, 0], table[:, 2:], table[:, 1], np.array(roots))

    def _evaluate(self, forest: _Forest) -> Array:
        """The value of each name, or -1. The name -1 has one too."""
        count = len(self.values)
        values = np.append(np.arange(count), np.full(len(forest.heights) + 1, -1))
        for height in np.unique(forest.heights):
            nodes = np.flatnonzero(forest.heights == height)
            given = forest.arguments[nodes]
            nodes = nodes[((values[given] >= 0) | (given < 0)).all(1)]
            operators, arguments = forest.operators[nodes], values[forest.arguments[nodes]]
            sizes = (arguments >= 0).sum(1)
            plans = self.plans.best([operators, sizes])
            picked = self.picks.best([operators, sizes, *self._picked(arguments, plans)])
            values[count + nodes] = np.where(
                plans > _FOLD, picked, self._folded(operators, arguments)
            )
        return values

    def _folded(self, operators: Array, arguments: Array) -> Array:
        result: Array = arguments[:, 0]
        for column in arguments.T[1:]:
            result = np.where(column < 0, result, self.pairs.best([operators, result, column]))
        return result

    def _picked(self, arguments: Array, plans: Array) -> Array:
        """The two sorted arguments that each plan reads."""
        orders, places = np.divmod(np.maximum(plans - 1, 0), len(_PLACES))
        ranks = np.where(arguments < 0, len(self.values), self.ranks[orders[:, None], arguments])
        ordered = np.take_along_axis(arguments, ranks.argsort(1), 1)
        return np.take_along_axis(ordered, np.array(_PLACES)[places], 1).T

    def _count(self, operators: Array, arguments: Array, results: Array) -> None:
        for table in (self.pairs, self.picks, self.plans):
            table.erase()
        sizes, every = (arguments >= 0).sum(1), np.arange(len(self.values))
        self.pairs.add([operators[sizes == 2], *arguments[sizes == 2, :2].T], results[sizes == 2])
        for operator in np.unique(operators):
            outcomes = self.pairs.best([operator, every[:, None], every])
            self.ranks[operator] = (outcomes.ravel() == every[:, None]).sum(1).argsort().argsort()
        for operator, size in np.unique(np.column_stack([operators, sizes]), axis=0).tolist():
            own = (operators == operator) & (sizes == size)
            plan = self._choose(operator, arguments[own, :size], results[own], np.unique(operators))
            self.plans.add([operator, size], plan)
            picked = self._picked(arguments[own], np.full(own.sum(), plan))
            self.picks.add([operator, size, *picked], results[own] if plan > _FOLD else -1)

    def _choose(self, operator: int, arguments: Array, results: Array, orders: Array) -> int:
        aside = np.arange(len(results)) % _VALIDATE_EVERY == 0

        def merit(plan: int) -> int:
            if plan == _FOLD:
                guesses = self._folded(np.array(operator), arguments[aside])
            else:
                picked = self._picked(arguments, np.full(len(results), plan))
                table = RAMTable([len(self.values)] * 2, len(self.values))
                table.add(list(picked[:, ~aside]), results[~aside])
                guesses = table.best(list(picked[:, aside]))
            return int((guesses == results[aside]).sum())

        places = [n for n, pair in enumerate(_PLACES) if pair[1] < arguments.shape[1]]
        places.sort(key=lambda n: len(set(_PLACES[n])))  # of equals, the simplest is taken
        return max(
            [_FOLD, *(1 + int(o) * len(_PLACES) + n for n in places for o in orders)], key=merit
        )
