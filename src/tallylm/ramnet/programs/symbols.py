"""A program on the user's own symbols, which are numbered for it from the commonest down."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import OptionError, require
from tallylm._kernels.jit import Deadline
from tallylm.ramnet.parts import Answer, Part, Symbols, Vocabulary
from tallylm.ramnet.programs.growth import grow
from tallylm.ramnet.programs.heads import LAST_BIT
from tallylm.ramnet.programs.stream import Ids, Words

_EDGE = ("tallylm", "edge")  # stands for no symbol of the user's


class SymbolProgram(Part):
    """Grows a program from prompts and answers. A symbol that is new later can still be copied."""

    def __init__(
        self, prompts: Sequence[Symbols], answers: Sequence[Symbols], seed: int, seconds: float
    ) -> None:
        first = answers[0]
        self.form = "string" if isinstance(first, str) else "tuple"
        self.form = "array" if isinstance(first, np.ndarray) else self.form
        prompts, answers = _plain(prompts), _plain(answers)
        counts = Counter(chain.from_iterable([*prompts, *answers]))
        self.vocabulary = Vocabulary([[_EDGE], (symbol for symbol, _ in counts.most_common())])
        encode = self.vocabulary.encode
        examples = list(map(encode, prompts)), list(map(encode, answers))
        self.program = grow(*examples, encode(_alphabetical(counts)), seed, Deadline(seconds))

    def answers(self, prompts: Iterable[Symbols]) -> list[Answer]:
        require(not isinstance(prompts, str), "give a list of prompts; for one, call the model")
        vocabulary, encoded, ranks = self._encoded(prompts)
        rows = self.program.answers(encoded, ranks)
        return [None if row is None else vocabulary.decode(row) for row in rows]

    def in_form(self, answer: Answer) -> Any:
        if answer is None or self.form == "tuple":
            return answer
        return np.array(answer) if self.form == "array" else "".join(map(str, answer))

    def describe(self) -> list[str]:
        return self.program.describe(Words(self.vocabulary.symbols))

    def trace(self, prompt: Symbols) -> dict[str, list[int]]:
        _, (encoded,), ranks = self._encoded([prompt])
        self.program.describe(words := Words(self.vocabulary.symbols))  # which numbers the heads
        return self.program.trace(encoded, ranks, words)

    def _restored(self) -> None:
        self.trace(self.vocabulary.symbols[1:4])  # a trial run finds parts that do not fit

    def _encoded(self, prompts: Iterable[Symbols]) -> tuple[Vocabulary, list[Ids], Array | None]:
        """New symbols get numbers that no table tells apart, so no prompt affects another."""
        rows, vocabulary, ranks = _plain(prompts), self.vocabulary, None
        known = vocabulary.symbols[1:]
        if new := set(chain.from_iterable(rows)).difference(known):
            unused = ((*_EDGE, number) for number in range(len(vocabulary), LAST_BIT))
            vocabulary = Vocabulary([vocabulary.symbols, unused, _alphabetical(new)])
            order = vocabulary.encode(_alphabetical([*known, *new]))
            ranks = np.full(len(vocabulary), len(order))
            ranks[order] = np.arange(len(order))
        return vocabulary, list(map(vocabulary.encode, rows)), ranks


def _alphabetical(symbols: Collection[Any]) -> list[Any]:
    try:
        return sorted(symbols)
    except TypeError:  # they are of several types
        return sorted(symbols, key=repr)


def _plain(sequences: Iterable[Symbols]) -> list[Symbols]:
    """A row of an array, such as a token's bits, is one symbol."""
    rows = [each.tolist() if isinstance(each, np.ndarray) else each for each in sequences]
    try:
        return [
            row if isinstance(row, str) else [tuple(s) if isinstance(s, list) else s for s in row]
            for row in rows
        ]
    except TypeError:
        raise OptionError("each prompt and answer is a sequence, such as a string") from None
