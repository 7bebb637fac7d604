"""What may follow a context in a KenLM binary, whose n-grams are found from their last word.

The words that a 2-gram lists after a word can only be found by trying them all. That is done once
for each word, and a longer context lists none but those.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm.models.kneser_ney.arpa_syntax import NEVER
from tallylm.models.kneser_ney.block import NO_NODE, NODES, ScoringBlock
from tallylm.models.kneser_ney.packed import BACKOFF, PROB, Packed, extended
from tallylm.text.tokenizers import Tokenizer


class Listed(NamedTuple):
    """A distribution in log10. Any other token has its 1-gram's value plus `backoff`."""

    tokens: Array  # rising
    logs: Array
    backoff: float


class Followers:
    """Threads may share it. At most, it comes to hold 16 bytes for each 2-gram."""

    def __init__(self, ngrams: Packed, tokenizer: Tokenizer) -> None:
        self._ngrams, self._words = ngrams, ngrams.ids[1:].astype(np.int64)
        self._unigrams = ngrams.values(0, PROB, self._words).astype(np.float64)
        if not tokenizer.ends_lines:  # or it would get the share of <unk>, whose id it has
            self._unigrams[tokenizer.end], self._words[tokenizer.end] = NEVER, NO_NODE
        self._bigrams: dict[int, tuple[Array, Array, Array]] = {}

    def _bigrams_after(self, word: int) -> tuple[Array, Array, Array]:
        """Their last tokens, their nodes and their values."""
        if word not in self._bigrams:
            nodes = extended(self._ngrams, 1, word, self._words)
            tokens = np.flatnonzero(nodes != NO_NODE).astype(np.int32)
            nodes = nodes[tokens]
            self._bigrams[word] = tokens, nodes, self._ngrams.values(1, PROB, nodes)
        return self._bigrams[word]

    def after(self, block: ScoringBlock, last: int) -> Listed:
        """After this position of a scored block, where -1 is no context."""
        ngrams, contexts = self._ngrams, block.rows[NODES:-1, last]
        earlier = block.rows[NODES, : last + 1][::-1].tolist()
        tokens, logs, backoff = np.zeros(0, np.int32), np.zeros(0), 0.0
        for level, (context, word) in enumerate(zip(contexts, earlier, strict=False), 1):
            if context == NO_NODE:
                break
            weight = ngrams.values(level - 1, BACKOFF, np.array([context])).item()
            backoff += weight
            if level == 1:
                tokens, nodes, values = self._bigrams_after(word)
                logs, rows = values.astype(np.float64), np.arange(len(tokens))
            else:
                logs += weight
                nodes = extended(ngrams, level, word, nodes)
                rows, nodes = rows[found := nodes != NO_NODE], nodes[found]
                logs[rows] = ngrams.values(level, PROB, nodes)
        return Listed(tokens, logs, backoff)

    def spread(self, listed: Listed) -> Array:
        """Every token's value."""
        logs = self._unigrams + listed.backoff
        logs[listed.tokens] = listed.logs
        return logs

    @cached_property
    def _ranked(self) -> tuple[Array, Array]:
        """The tokens from the likeliest 1-gram down, and minus their values."""
        tokens = np.argsort(-self._unigrams, kind="stable").astype(np.int32)
        return tokens, -self._unigrams[tokens]

    def likeliest(self, listed: Listed, k: int, min_prob: float) -> tuple[Array, Array]:
        """At most `k` tokens that reach `min_prob`, best first, and their values."""
        (tokens, logs, backoff), (ranked, costs) = listed, self._ranked
        least = math.log10(min_prob)
        others = ranked[: min(k + len(tokens), costs.searchsorted(backoff - least, "right"))]
        if len(tokens):
            others = others[tokens.take(tokens.searchsorted(others), mode="clip") != others][:k]
        likely = ~(logs < least)  # a damaged value stays, to be refused
        tokens = np.concatenate([tokens[likely], others])
        logs = np.concatenate([logs[likely], self._unigrams[others] + backoff])
        best = np.lexsort((tokens, -logs))[:k]
        return tokens[best], logs[best]
