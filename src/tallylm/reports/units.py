"""A text in the units that a view colours: tokens, joined wherever they split a grapheme."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.decoding.regulators.trace import abridged
from tallylm.evaluation.explaining import Aside, Explanation
from tallylm.evaluation.placing import opens_grapheme

LEVELS = (1, 2, 4, 7, 11, 16)  # the bits from which each colour starts


class Mark(NamedTuple):
    """What stands between two units."""

    kind: str  # section, prompt or dropped
    title: str = ""
    aside: Aside | None = None


class Units(NamedTuple):
    firsts: Array  # each unit's first token, and then the number of tokens
    offsets: Array  # likewise in characters
    bits: Array

    @classmethod
    def of(cls, explanation: Explanation) -> "Units":
        docs, tokenizer = explanation.scored.docs, explanation.scored.model.tokenizer
        offsets = np.append(np.int32(0), explanation.stops)
        # An end marker may have no text, and is still no part of the character before it.
        apart = (offsets[1:] > offsets[:-1]) | (docs.tokens[docs.predicted()] == tokenizer.end)
        opens = np.append(apart & opens_grapheme(explanation.text)[offsets[:-1]], True)
        opens[[0, *(token for token, _ in explanation.sections)]] = True
        firsts = np.flatnonzero(opens)
        bits = np.add.reduceat(explanation.bits, firsts[:-1]).astype(np.float32)
        return cls(firsts.astype(np.int32), offsets[firsts], bits)

    def holding(self, tokens: Array | list[int]) -> Array:
        return np.searchsorted(self.firsts, tokens, "right") - 1

    def marks(self, explanation: Explanation) -> dict[int, list[Mark]]:
        """By the unit before which they stand."""
        sections = explanation.sections if len(explanation.sections) > 1 else []
        named = sum(bool(title) for _, title in sections) > 1
        listed = [(token, Mark("section", title * named)) for token, title in sections]
        if explanation.prompt_tokens is not None:
            listed.append((explanation.prompt_tokens, Mark("prompt", "End of the prompt")))
        for aside in explanation.asides:
            shown = aside._replace(text=abridged(aside.text))
            listed.append((aside.before, Mark("dropped", f"Dropped: {aside.reason}", shown)))
        marks = defaultdict(list)
        units = np.searchsorted(self.firsts, [token for token, _ in listed]).tolist()
        for unit, (_, mark) in zip(units, listed, strict=True):
            if unit or mark != Mark("section"):
                marks[unit].append(mark)
        return dict(marks)
