"""One vocabulary for models that are set against each other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tallylm.arrays import Array
from tallylm.text.tokenizers.base import Framed, Tokenizer


class SharedVocabulary(NamedTuple):
    """The words, or the characters, of several models together.

    A model's `<unk>` is split evenly among those that it lacks and one more, which stands for any
    that no model has. Those are then spelled out at one price for all.
    """

    union: Tokenizer

    @classmethod
    def of(cls, tokenizers: Sequence[Tokenizer]) -> "SharedVocabulary | None":
        """None unless at least two have vocabularies of one kind, with an unknown token."""
        for spec in ("word", "char"):
            if len(alike := [each for each in tokenizers if each.spec == spec]) > 1:
                first, *others = sorted(alike, key=len, reverse=True)
                return cls(first.grown([Framed(other.pieces[2:]) for other in others]))
        return None

    def holds(self, tokenizer: Tokenizer) -> bool:
        return tokenizer.spec == self.union.spec

    def cost_of_unknowns(self, tokenizer: Tokenizer, framed: Framed, oov: Array) -> Array:
        """The nats for each text, in which this tokenizer finds `oov` unknown tokens."""
        choice = math.log(len(self.union) - len(tokenizer) + 1)
        costs: Array = oov * choice + self.union.encode(framed).spelling
        return costs
