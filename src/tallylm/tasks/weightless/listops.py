"""ListOps (Nangia and Bowman, 2018), with its parse brackets removed."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import median

from tallylm.errors import InputError, require
from tallylm.ramnet.solvers import TreeFolder
from tallylm.tasks.interface import Example, Split
from tallylm.tasks.weightless.base import Location, Problem, SolverTask
from tallylm.tasks.weightless.files import lines_of, locate

OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(median(values)),
    "[SM": lambda values: sum(values) % 10,
}
_NAMES, _DIGITS = list(OPERATORS), "0123456789"
_DEEPEST, _SHALLOW = 19, 4


def listops_example(chance: Random, deepest: int) -> Example:
    tokens: list[str] = []

    def operator(room: int) -> int:
        tokens.append(name := _NAMES[chance.getrandbits(2)])
        values = []
        for _ in range(2 + chance.getrandbits(2)):
            if room > 1 and chance.random() < 0.25:
                values.append(operator(room - 1))
            else:
                values.append(int(10 * chance.random()))
                tokens.append(_DIGITS[values[-1]])
        tokens.append("]")
        return OPERATORS[name](values)

    value = operator(deepest)
    return Example(tuple(tokens), (_DIGITS[value],))


def depth_of(tokens: Sequence[str]) -> int:
    return max(accumulate(token.startswith("[") - (token == "]") for token in tokens))


def read_listops(path: Path) -> list[Example]:
    examples = []
    for line, place in lines_of(path):
        answer, *tokens = (token for token in line.upper().split() if token not in ("(", ")"))
        if not tokens:
            raise InputError(f"{place}: a line is an answer, a tab and an expression")
        examples.append(Example(tuple(tokens), (answer,)))
    return examples


class ListOps(SolverTask):
    """A stack and tables learn nested list operations from their answers alone."""

    solver = TreeFolder
    reference = "LSTM: 0.744; TreeLSTM, given the parse: 0.987"
    structure = (
        "a stack; lists that open with an operator and close; the answer symbols are the values; "
        "a table is folded along a list, or reads two places of it once sorted"
    )

    def __init__(
        self, *, data: Location | None = None, examples: int = 90_000, control: str | None = None
    ) -> None:
        """`examples` are generated to train on, unless `data` also has `train_d20s.tsv`."""
        super().__init__(control=control)
        require(1 <= examples <= 10**6, "--examples must be from 1 to 1,000,000")
        test = locate(data, "listops/test_d20s.tsv")
        if test is None:
            raise InputError(f"{data} holds no test_d20s.tsv")
        self.test, self.examples = test, examples
        self.train = None if data is None else locate(data, "listops/train_d20s.tsv")

    def problems(self, chance: Random) -> Iterator[Problem]:
        test = read_listops(self.test)
        tested = {example.prompt for example in test}

        def training(deepest: int) -> list[Example]:
            if self.train:
                drawn = [e for e in read_listops(self.train) if depth_of(e.prompt) <= deepest]
            else:
                drawn = [listops_example(chance, deepest) for _ in range(self.examples)]
            return [example for example in drawn if example.prompt not in tested]

        yield Problem(training(_DEEPEST), {"public test": Split(test)})
        if deep := [example for example in test if depth_of(example.prompt) > _SHALLOW]:
            name = f"its deeper rows, trained to depth {_SHALLOW}"
            yield Problem(training(_SHALLOW), {name: Split(deep)})
