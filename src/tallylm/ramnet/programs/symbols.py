"""A program on the user's own symbols, which are numbered for it from the commonest down."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from tallylm._base.errors import OptionError
from tallylm.ramnet.parts import Answer, Part, Symbols, Vocabulary
from tallylm.ramnet.programs.growth import grow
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
        alphabetical = list(counts)
        with suppress(TypeError):  # symbols of several types have no order
            alphabetical = sorted(counts)
        encode = self.vocabulary.encode
        examples = list(map(encode, prompts)), list(map(encode, answers))
        self.program, self.share_right = grow(*examples, encode(alphabetical), seed, seconds)

    def answers(self, prompts: Sequence[Symbols]) -> list[Answer]:
        vocabulary, encoded = self._encoded(prompts)
        rows = self.program.answers(encoded)
        return [None if row is None else vocabulary.decode(row) for row in rows]

    def in_form(self, answer: Answer) -> Any:
        if answer is None or self.form == "tuple":
            return answer
        return np.array(answer) if self.form == "array" else "".join(map(str, answer))

    def describe(self) -> list[str]:
        return self.program.describe(Words(self.vocabulary.symbols))

    def trace(self, prompt: Symbols) -> dict[str, list[int]]:
        (encoded,), words = self._encoded([prompt])[1], Words(self.vocabulary.symbols)
        self.program.describe(words)  # which numbers the heads
        return self.program.trace(encoded, len(self.program.answers([encoded])[0] or ()), words)

    def _restored(self) -> None:
        self.trace(self.vocabulary.symbols[1:4])  # a trial run finds parts that do not fit

    def _encoded(self, prompts: Sequence[Symbols]) -> tuple[Vocabulary, list[Ids]]:
        prompts = _plain(prompts)
        vocabulary = Vocabulary([self.vocabulary.symbols, *prompts])
        return vocabulary, list(map(vocabulary.encode, prompts))


def _plain(sequences: Sequence[Symbols]) -> list[Symbols]:
    """A row of an array, such as a token's bits, is one symbol."""
    rows = [each.tolist() if isinstance(each, np.ndarray) else each for each in sequences]
    try:
        return [
            row if isinstance(row, str) else [tuple(s) if isinstance(s, list) else s for s in row]
            for row in rows
        ]
    except TypeError:
        raise OptionError("each prompt and answer is a sequence, such as a string") from None
