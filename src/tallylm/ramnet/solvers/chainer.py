"""One table that fires rules, applied until nothing changes."""

from collections.abc import Sequence
from typing import Any

from tallylm.errors import require
from tallylm.ramnet.choices import ChoiceTable, EmptyCellError, Read
from tallylm.ramnet.solvers.base import Answer, Solver, Symbols, Vocabulary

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
            return sum((symbol in held) << place for place, symbol in enumerate(sentence))

        size = -1
        while size < len(held):
            size = len(held)
            for sentence in prompt[:-1]:
                places = [(place, 0) for place in range(len(sentence))]
                yielded = sentence[read((len(sentence), _YIELDS, 0), places)]
                if yielded not in held and read(
                    (len(sentence), _FIRES, matches(sentence)), _NO_YES
                ):
                    held.add(yielded)
        labels = [(label, 0) for label in range(len(self.answers))]
        return read((len(prompt[-1]), _ANSWERS, matches(prompt[-1])), labels)
