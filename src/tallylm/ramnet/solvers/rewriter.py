"""A stack machine that turns a sentence into a sequence, with a grammar that it must find."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from tallylm.errors import require
from tallylm.ramnet.choices import ChoiceTable, EmptyCellError, Read
from tallylm.ramnet.curriculum import word_by_word
from tallylm.ramnet.solvers.base import Answer, Solver, Symbols, Vocabulary

_ROLE, _BINDS_FIRST, _TEMPLATE = range(3)
_VALUE, _POSTFIX, _INFIX = range(3)  # each also the number of its arguments
_ROLES = (_VALUE, 0), (_POSTFIX, 0), (_INFIX, 0)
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
        role, has_value = read((word, _ROLE, 0), _ROLES), len(values) > len(operators)
        if role == _VALUE:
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
    for place in range(_LONGEST_TEMPLATE):
        due = wanted[len(output) : len(output) + 1] if wanted else []
        # An operator that writes a symbol of its own is the less likely story.
        symbols = [(_FIRST_SYMBOL + symbol, 3 if node.arguments else 1) for symbol in due]
        piece = read((node.word, _TEMPLATE, place), pieces + symbols)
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
