"""A cluster of neurons for each token. Its score is the share of them that hold TRUE."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from tallylm.arrays import Array
from tallylm.interface import Evidence
from tallylm.models.weightless.base import Verdict, WeightlessModel
from tallylm.models.weightless.wiring import BitWiring
from tallylm.ramnet.clusters import Ballots, LabelClusters
from tallylm.ramnet.odds import log_shares
from tallylm.text.documents import Documents

_NEURONS = 32


def verdict_of(ballots: Ballots, tokens: Array) -> Verdict:
    own, spread, leader = ballots
    return Verdict(lambda gain: log_shares(own, spread, gain), lambda gain: leader == tokens)


class TokenClusters(WeightlessModel):
    name: ClassVar[str] = "token-clusters"

    @classmethod
    def widths(cls, ids: int, tokens: int, neurons: int | None, bits: int | None) -> Array:
        """Narrow neurons know many tokens a little, and wide ones a few well."""
        width = ids.bit_length()
        spread = np.linspace(width * 0.5, min(64, width * 2 + 12), neurons or _NEURONS).round()
        return (np.full(len(spread), bits) if bits else spread.astype(np.int64))[None]

    @classmethod
    def new_layer(cls, wiring: BitWiring, ids: int, tokens: int) -> LabelClusters:
        return LabelClusters(wiring.inputs, wiring.neurons, ids)

    def write(self, docs: Documents, places: Array) -> None:
        self.layer.write(self.wiring.rows(docs, places, docs.history()), docs.tokens[places])

    def verdict(self, rows: Array, tokens: Array) -> Verdict:
        return verdict_of(self.layer.ballots(rows, tokens), tokens)

    def likely(self, rows: Array, floor: float) -> tuple[Array, Array, Array]:
        spread = self.layer.ballots(rows, np.zeros(len(rows), np.int32)).spread
        by_votes = np.exp(log_shares(np.arange(spread.shape[1])[:, None], spread, self.gain))
        places, tokens, votes = self.layer.with_votes(rows, (by_votes < floor).sum(axis=0))
        return places, tokens, by_votes[votes, places]

    def testimony(self, rows: Array, tokens: Array) -> Evidence:
        """A neuron's vote is shared among the tokens that it holds TRUE for."""
        own, totals = self.layer.tallies(rows, tokens)
        names = [f"neuron {n}, {len(wires)} bits" for n, wires in enumerate(self.wiring.neurons)]
        sentences = [
            f"Table {number}, which reads parts of {{1-{reach}}}, "
            "lists {token} {times} among the {total} that may follow"
            for number, wires in enumerate(self.wiring.neurons, 1)
            for reach in [max(wires, default=0) // self.wiring.token_bits + 1]
        ]
        return Evidence(names, "share", own / np.maximum(totals, 1), own, totals, sentences)

    def distribution(self, row: Array) -> Array:
        votes = self.layer.votes(row)[0]
        return log_shares(votes, np.bincount(votes, minlength=len(self.layer) + 1)[None], self.gain)

    def check(self) -> None:
        if not isinstance(self.layer, LabelClusters) or self.layer.labels != len(self.tokenizer):
            raise ValueError("the clusters do not match the tokens")

    def describe(self) -> Mapping[str, Any]:
        return {**super().describe(), **self.layer.sizes()}
