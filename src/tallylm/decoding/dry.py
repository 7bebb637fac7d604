"""DRY, "don't repeat yourself" (p-e-w, 2024): a penalty that grows with a repeat."""

from collections.abc import Sequence

import numpy as np

from tallylm.arrays import Array
from tallylm.decoding.sampling import Outcomes, Sampling
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

_WINDOW, _LONGEST = 2048, 32
_MOST_NATS = 60.0
_LETTERS_A_TOKEN = 4  # so that the same settings suit characters and subwords


class Dry:
    def __init__(
        self, tokenizer: Tokenizer, sampling: Sampling, across_lines: bool = False
    ) -> None:
        self._unit, self._sampling = _LETTERS_A_TOKEN if tokenizer.by_letters else 1, sampling
        self._newline, self._size = NO_TOKEN if across_lines else tokenizer.end, len(tokenizer)

    def penalties(self, tokens: Sequence[int]) -> tuple[Array, Array]:
        """The tokens that would extend a repeat, and the nats that each loses."""
        text, sampling = np.array(tokens[-_WINDOW * self._unit :], np.int64), self._sampling
        lengths = np.zeros(len(text), np.int64)  # of the match that ends before each token
        places = np.arange(1, len(text))
        for back in range(1, min(len(text), _LONGEST * self._unit + 1)):
            places = places[(places >= back) & (text[places - back] == text[-back])]
            if not len(places) or text[-back] == self._newline:
                break
            lengths[places] = back
        found = np.flatnonzero(lengths >= sampling.dry_allowed * self._unit)
        found = found[np.argsort(-lengths[found], kind="stable")]
        extending, longest = np.unique(text[found], return_index=True)
        beyond = lengths[found[longest]] / self._unit - sampling.dry_allowed
        return extending, np.minimum(sampling.dry * sampling.dry_base**beyond, _MOST_NATS)

    def applied(self, outcomes: Outcomes, tokens: Sequence[int]) -> Outcomes:
        """A group keeps its probability, which is then a bound on its tokens' as samplers allow."""
        extending, nats = self.penalties(tokens)
        if not len(extending):
            return outcomes
        factors = np.ones(self._size + 1)
        factors[extending] = np.exp(-nats)

        def penalised(group: int, floor: float) -> tuple[Array, Array]:
            ids, probs = outcomes(group, floor)
            return ids, probs * factors[np.maximum(ids, -1)]

        return penalised
