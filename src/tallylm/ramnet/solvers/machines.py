"""Solvers that are small machines, whose hidden choices are found by running them."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from random import Random
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm.ramnet.choices import ChoiceTable, EmptyCellError, Read
from tallylm.ramnet.layers import RAMTable
from tallylm.ramnet.networks import word_by_word
from tallylm.ramnet.solvers.base import Answer, Solver, Symbols, Vocabulary

# --- One table that fires rules, applied until nothing changes.

MOST_SYMBOLS = 8  # in a sentence
_YIELDS, _FIRES, _ANSWERS = range(3)
_NO_YES = (0, 0), (1, 1)  # a sentence fires only where it must


class Chainer(Solver):
    """A prompt is some sentences and last a question, each a row of symbols.

    The machine keeps a set of symbols, and sees only which of a sentence's are in it. Its cells
    say which symbol a sentence yields, when it does, and what to answer.
    """

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        self.answers = Vocabulary([map(tuple, answers)])
        values = max(MOST_SYMBOLS, len(self.answers))
        self.cells = ChoiceTable([MOST_SYMBOLS + 1, 3, 2**MOST_SYMBOLS], values)
        cases = zip(prompts, self.answers.encode(map(tuple, answers)), strict=True)

        def explains(case: tuple[Symbols, int], read: Read) -> bool:
            return self._run(case[0], read) == case[1]

        self.cells.learn(explains, sorted(cases, key=lambda case: sum(map(len, case[0]))))

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        read = self.cells.reader()

        def answer(prompt: Symbols) -> Any:
            try:
                return self.answers.symbols[self._run(prompt, read)]
            except EmptyCellError:
                return None

        return list(map(answer, prompts))

    def _run(self, prompt: Symbols, read: Read) -> int:
        fits = prompt and all(1 <= len(sentence) <= MOST_SYMBOLS for sentence in prompt)
        require(fits, f"a prompt is some sentences of 1 to {MOST_SYMBOLS} symbols")
        held: set[Any] = set()

        def matches(sentence: Symbols) -> int:
            return sum((symbol in held) << position for position, symbol in enumerate(sentence))

        size = -1
        while size < len(held):
            size = len(held)
            for sentence in prompt[:-1]:
                positions = [(position, 0) for position in range(len(sentence))]
                yielded = sentence[read((len(sentence), _YIELDS, 0), positions)]
                if yielded not in held and read(
                    (len(sentence), _FIRES, matches(sentence)), _NO_YES
                ):
                    held.add(yielded)
        labels = [(label, 0) for label in range(len(self.answers))]
        return read((len(prompt[-1]), _ANSWERS, matches(prompt[-1])), labels)


# --- A stack machine that turns a sentence into a sequence, with a grammar that it must find.

_ROLE, _BINDS_FIRST, _TEMPLATE = range(3)
_PHRASE, _POSTFIX, _INFIX = range(3)  # each also the number of its arguments
_WORD_ROLES = (_PHRASE, 0), (_POSTFIX, 0), (_INFIX, 0)
_YES_NO = (1, 0), (0, 1)  # where both readings fit, the earlier operator binds first
_STOP, _FIRST_ARGUMENT, _FIRST_SYMBOL = 0, 1, 3
_LONGEST_TEMPLATE = 12
_LONGEST_OUTPUT = 10_000
_MORE_CASES = 1500
MOST_WORDS = 256  # in a prompt


class _Node(NamedTuple):
    word: int
    arguments: tuple["_Node", ...]


class Rewriter(Solver):
    """Its cells say whether a word is a value, a postfix or an infix operator; which of two
    operators binds first; and each word's template, a row of arguments and output symbols.

    Two values side by side are joined by one more infix operator, which has no word.
    """

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        self.words, self.outputs = Vocabulary(prompts), Vocabulary(answers)
        size = max(len(self.words) + 1, _LONGEST_TEMPLATE)
        self.cells = ChoiceTable([size, 3, size], _FIRST_SYMBOL + len(self.outputs))

        def explains(case: tuple[list[int], list[int]], read: Read) -> bool:
            return self._run(case[0], read, case[1]) == case[1]

        order = word_by_word(prompts, answers, Random(self.seed), _MORE_CASES)
        cases = ((self.words.encode(prompts[i]), self.outputs.encode(answers[i])) for i in order)
        self.cells.learn(explains, cases)

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        read = self.cells.reader()

        def answer(prompt: Symbols) -> Answer:
            try:
                output = self._run(self.words.encode(prompt), read, None)
            except EmptyCellError:
                return None
            return None if output is None else self.outputs.decode(output)

        return list(map(answer, prompts))

    def _run(self, words: list[int], read: Read, wanted: list[int] | None) -> list[int] | None:
        require(len(words) <= MOST_WORDS, f"a prompt has at most {MOST_WORDS} words")
        tree, output = _parse(words, len(self.words), read), list[int]()
        return output if tree and _write(tree, read, output, wanted) else None


def _parse(words: list[int], joiner: int, read: Read) -> _Node | None:
    values: list[_Node] = []
    operators: list[int] = []

    def reduce(before: int | None) -> None:
        while operators and (
            before is None or read((operators[-1], _BINDS_FIRST, before), _YES_NO)
        ):
            values[-2:] = [_Node(operators.pop(), (*values[-2:],))]

    for word in words:
        role, has_value = read((word, _ROLE, 0), _WORD_ROLES), len(values) > len(operators)
        if role == _PHRASE:
            if has_value:
                reduce(joiner)
                operators.append(joiner)
            values.append(_Node(word, ()))
        elif not has_value:
            return None
        else:
            reduce(word)
            if role == _INFIX:
                operators.append(word)
            else:
                values[-1] = _Node(word, (values[-1],))
    if len(values) <= len(operators):
        return None
    reduce(None)
    return values[0]


def _write(node: _Node, read: Read, output: list[int], wanted: list[int] | None) -> bool:
    """Fill in templates from the left, and stop at the first symbol that is not `wanted`."""
    pieces = [(_STOP, 0), *((_FIRST_ARGUMENT + n, 1) for n in range(len(node.arguments)))]
    for position in range(_LONGEST_TEMPLATE):
        due = wanted[len(output) : len(output) + 1] if wanted else []
        # An operator that writes a symbol of its own is the less likely story.
        symbols = [(_FIRST_SYMBOL + symbol, 3 if node.arguments else 1) for symbol in due]
        piece = read((node.word, _TEMPLATE, position), pieces + symbols)
        if piece == _STOP:
            break
        if piece < _FIRST_SYMBOL:
            if not _write(node.arguments[piece - _FIRST_ARGUMENT], read, output, wanted):
                return False
        elif len(output) == _LONGEST_OUTPUT or (
            wanted is not None and due != [piece - _FIRST_SYMBOL]
        ):
            return False
        else:
            output.append(piece - _FIRST_SYMBOL)
    return True


# --- A stack that finds the nesting of an expression, and tables that give each operator's value.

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
        orders, positions = np.divmod(np.maximum(plans - 1, 0), len(_PLACES))
        ranks = np.where(arguments < 0, len(self.values), self.ranks[orders[:, None], arguments])
        ordered = np.take_along_axis(arguments, ranks.argsort(1), 1)
        return np.take_along_axis(ordered, np.array(_PLACES)[positions], 1).T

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

        positions = [n for n, pair in enumerate(_PLACES) if pair[1] < arguments.shape[1]]
        positions.sort(key=lambda n: len(set(_PLACES[n])))  # of equals, the simplest is taken
        return max(
            [_FOLD, *(1 + int(o) * len(_PLACES) + n for n in positions for o in orders)], key=merit
        )
