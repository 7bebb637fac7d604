"""Solvers that are small machines, whose choices a `ChoiceTable` finds by running them.

`Chainer` applies rules, `Rewriter` translates by a grammar, and `TreeFolder` evaluates nested
lists.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import combinations_with_replacement
from random import Random
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm.ramnet.choices import ChoiceTable, EmptyCellError, Read
from tallylm.ramnet.layers import RAMTable
from tallylm.ramnet.parts import Answer, Symbols, Vocabulary
from tallylm.ramnet.solvers.base import Solver

# For `Chainer`.
_MOST_SYMBOLS = 8  # in a sentence
_YIELDS, _FIRES, _ANSWERS = range(3)
_NO_YES = (0, 0), (1, 1)  # a sentence fires only where it must

# For `Rewriter`.
_ROLE, _BINDS_FIRST, _TEMPLATE = range(3)
_PHRASE, _POSTFIX, _INFIX = range(3)  # each also the number of its arguments
_WORD_ROLES = (_PHRASE, 0), (_POSTFIX, 0), (_INFIX, 0)
_YES_NO = (1, 0), (0, 1)  # where both readings fit, the earlier operator binds first
_STOP, _FIRST_ARGUMENT, _FIRST_SYMBOL = 0, 1, 3
_LONGEST_TEMPLATE = 12
_LONGEST_OUTPUT = 10_000
_FOR_EACH_WORD, _MORE_CASES = 40, 1500  # examples
_MOST_WORDS = 256  # in a prompt
_Output = list[int] | None  # None if the words do not parse, or give other symbols than wanted

# For `TreeFolder`.
_MOST_ARGUMENTS = 8
_VALUE, _OPENS, _CLOSES = range(3)
_ROLES = ((_VALUE, 0),), ((_OPENS, 0), (_CLOSES, 0))  # of a value, and of any other symbol
_FOLD = 0
_PICKS = list(combinations_with_replacement(range(_MOST_ARGUMENTS), 2))
_ROUNDS = 2
_VALIDATE_EVERY = 5


def _run_each(
    cells: ChoiceTable, run: Callable[[Any, Read], Any], prompts: Iterable[Any], default: Any = None
) -> list[Any]:
    """A machine's result for each prompt, or `default` where it meets an empty cell."""
    read, results = cells.reader(), []
    for prompt in prompts:
        try:
            results.append(run(prompt, read))
        except EmptyCellError:
            results.append(default)
    return results


class Chainer(Solver):
    """A solver for deduction by forward chaining: it applies rules until nothing changes.

    A prompt is some sentences and last a question, each a row of up to 8 symbols. The machine keeps
    a set of symbols, and sees only which of a sentence's are in it. It learns which symbol a
    sentence adds to the set, when it does so, and what to answer. It expects few wrong answers.
    """

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        self.answers = Vocabulary([map(tuple, answers)])
        values = max(_MOST_SYMBOLS, len(self.answers))
        self.cells = ChoiceTable([_MOST_SYMBOLS + 1, 3, 2**_MOST_SYMBOLS], values)
        cases = zip(prompts, self.answers.encode(map(tuple, answers)), strict=True)

        def explains(case: tuple[Symbols, int], read: Read) -> bool:
            return self._run(case[0], read) == case[1]

        self.cells.learn(explains, sorted(cases, key=lambda case: sum(map(len, case[0]))))

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        return _run_each(
            self.cells, lambda prompt, read: self.answers.symbols[self._run(prompt, read)], prompts
        )

    def _run(self, prompt: Symbols, read: Read) -> int:
        fits = prompt and all(1 <= len(sentence) <= _MOST_SYMBOLS for sentence in prompt)
        require(fits, f"a prompt is some sentences of 1 to {_MOST_SYMBOLS} symbols")
        held: set[Any] = set()

        def matches(sentence: Symbols) -> int:
            return sum((symbol in held) << position for position, symbol in enumerate(sentence))

        size = -1
        while size < len(held):
            size = len(held)
            for sentence in prompt[:-1]:
                positions = [(position, 0) for position in range(len(sentence))]
                yielded = sentence[read((len(sentence), _YIELDS, 0), positions)]
                if yielded in held:
                    continue
                if read((len(sentence), _FIRES, matches(sentence)), _NO_YES):
                    held.add(yielded)
        labels = [(label, 0) for label in range(len(self.answers))]
        return read((len(prompt[-1]), _ANSWERS, matches(prompt[-1])), labels)


class _Node(NamedTuple):
    word: int
    arguments: tuple["_Node", ...]


class Rewriter(Solver):
    """A solver that translates a prompt of up to 256 words by a grammar that it finds, as in SCAN.

    It learns whether each word is a value, a postfix or an infix operator; which of two operators
    binds first; and each word's template, a row of its arguments and output symbols. Two values
    side by side are joined by one more infix operator, which has no word.

    Examples:
        >>> from tallylm.ramnet import Rewriter
        >>> pairs = {"dax": "R", "wif": "B", "dax fep": "R R R", "lug": "G", "wif fep": "B B B"}
        >>> solver = Rewriter()
        >>> solver.fit([p.split() for p in pairs], [a.split() for a in pairs.values()])
        >>> solver([["lug", "fep"]])
        [('G', 'G', 'G')]
    """

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        self.words, self.outputs = Vocabulary(prompts), Vocabulary(answers)
        size = max(len(self.words) + 1, _LONGEST_TEMPLATE)
        self.cells = ChoiceTable([size, 3, size], _FIRST_SYMBOL + len(self.outputs))

        def explains(case: tuple[list[int], list[int]], read: Read) -> bool:
            return self._run(case[0], read, case[1]) == case[1]

        order = _word_by_word(prompts, answers, Random(self.seed), _MORE_CASES)
        cases = ((self.words.encode(prompts[i]), self.outputs.encode(answers[i])) for i in order)
        self.cells.learn(explains, cases)

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        outputs = _run_each(self.cells, self._run, map(self.words.encode, prompts))
        return [None if output is None else self.outputs.decode(output) for output in outputs]

    def _run(self, words: list[int], read: Read, wanted: list[int] | None = None) -> _Output:
        require(len(words) <= _MOST_WORDS, f"a prompt has at most {_MOST_WORDS} words")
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
        # An operator that writes a symbol itself is the less likely explanation.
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


class _Forest(NamedTuple):
    """Operators' nodes. A node is named by its row, after as many names as there are values."""

    operators: Array  # int64[nodes]
    arguments: Array  # int64[nodes, _MOST_ARGUMENTS]: names, padded with -1
    heights: Array  # int64[nodes]
    roots: Array  # int64[prompts]: the name of each expression's value; -1 if it does not parse


class TreeFolder(Solver):
    """A solver that evaluates nested lists, such as `[MAX 2 [MIN 4 7 ] ]` in ListOps.

    An answer is one symbol, and the symbols seen as answers are the values. It learns which other
    symbols open a list and which close it. For each operator and number of arguments, up to 8,
    held-out examples pick one of two plans: fold the operator's two-argument table along the list,
    or sort the list and read two positions of it. Values are sorted by how often some operator's
    two-argument table gives each.
    """

    def _learn(self, prompts: Sequence[Symbols], answers: Sequence[Symbols]) -> None:
        require(all(len(answer) == 1 for answer in answers), "an answer is one symbol")
        self.values = Vocabulary(answers)
        self.symbols = Vocabulary([self.values.symbols, *prompts])
        size, count = len(self.symbols), len(self.values)
        self.roles = ChoiceTable([size], 3)
        cases = (prompts[i] for i in _word_by_word(prompts, answers, Random(self.seed), 0))
        self.roles.learn(lambda case, read: self._root_of(case, read, []) >= 0, cases)
        self.pairs = RAMTable([size, count, count], count)
        self.picks = RAMTable([size, _MOST_ARGUMENTS + 1, count, count], count)
        self.plans = RAMTable([size, _MOST_ARGUMENTS + 1], 1 + size * len(_PICKS))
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
            elif len(stack) == 1 or not 2 < len(stack[-1]) <= 2 + _MOST_ARGUMENTS:
                return -1
            else:
                nodes.append(stack.pop())
                stack[-1][1] = max(stack[-1][1], nodes[-1][1] + 1)
                stack[-1].append(count + len(nodes) - 1)
        return stack[0][2] if len(stack) == 1 and len(stack[0]) == 3 else -1

    def _parse(self, prompts: Sequence[Symbols]) -> _Forest:
        nodes: list[list[int]] = []
        roots = _run_each(self.roles, partial(self._root_of, nodes=nodes), prompts, -1)
        padding = [-1] * (2 + _MOST_ARGUMENTS)
        padded = [node + padding[len(node) :] for node in nodes]
        table = np.array(padded, int).reshape(-1, len(padding))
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
            folded = self._folded(operators, arguments)
            values[count + nodes] = np.where(plans > _FOLD, picked, folded)
        return values

    def _folded(self, operators: Array, arguments: Array) -> Array:
        result: Array = arguments[:, 0]
        for column in arguments.T[1:]:
            result = np.where(column < 0, result, self.pairs.best([operators, result, column]))
        return result

    def _picked(self, arguments: Array, plans: Array) -> Array:
        """The two sorted arguments that each plan reads."""
        orders, positions = np.divmod(np.maximum(plans - 1, 0), len(_PICKS))
        ranks = np.where(arguments < 0, len(self.values), self.ranks[orders[:, None], arguments])
        ordered = np.take_along_axis(arguments, ranks.argsort(1), 1)
        return np.take_along_axis(ordered, np.array(_PICKS)[positions], 1).T

    def _count(self, operators: Array, arguments: Array, results: Array) -> None:
        for table in (self.pairs, self.picks, self.plans):
            table.erase()
        sizes, every = (arguments >= 0).sum(1), np.arange(len(self.values))
        self.pairs.add([operators[sizes == 2], *arguments[sizes == 2, :2].T], results[sizes == 2])
        for operator in np.unique(operators):
            outcomes = self.pairs.best([operator, every[:, None], every])
            self.ranks[operator] = (outcomes.ravel() == every[:, None]).sum(1).argsort().argsort()
        for operator, size in np.unique(np.column_stack([operators, sizes]), axis=0).tolist():
            these = (operators == operator) & (sizes == size)
            plan = self._choose(
                operator, arguments[these, :size], results[these], np.unique(operators)
            )
            self.plans.add([operator, size], plan)
            picked = self._picked(arguments[these], np.full(these.sum(), plan))
            self.picks.add([operator, size, *picked], results[these] if plan > _FOLD else -1)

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

        positions = [n for n, pair in enumerate(_PICKS) if pair[1] < arguments.shape[1]]
        positions.sort(key=lambda n: len(set(_PICKS[n])))  # of equals, the simplest is taken
        plans = (1 + int(order) * len(_PICKS) + n for n in positions for order in orders)
        return max([_FOLD, *plans], key=merit)


def _word_by_word(
    prompts: Sequence[Sequence[Hashable]],
    answers: Sequence[Sequence[Hashable]],
    rng: Random,
    more: int,
) -> list[int]:
    """Indices in which new words come as few at a time as can be, each with some practice.

    Up to `more` others follow. Of two prompts as short, the one with the longer answer shows more
    and comes first.
    """
    waiting = rng.sample(range(len(prompts)), len(prompts))
    waiting.sort(key=lambda index: (len(prompts[index]), -len(answers[index])))
    words = [frozenset(prompt) for prompt in prompts]
    known: frozenset[Hashable] = frozenset()
    order: list[int] = []
    rest: list[int] = []
    while waiting:
        known |= words[min(waiting, key=lambda index: len(words[index] - known))]
        ready = [index for index in waiting if words[index] <= known]
        waiting = [index for index in waiting if not words[index] <= known]
        order += ready[:_FOR_EACH_WORD]
        rest += ready[_FOR_EACH_WORD:]
    return order + rng.sample(rest, min(more, len(rest)))
