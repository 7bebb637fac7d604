"""The two weightless models: a cluster of neurons for each token, or for each bit of its id."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from tallylm._base.arrays import Array, offsets_of, spans
from tallylm._base.errors import require
from tallylm.interface import Evidence, Stored, WiringProblem
from tallylm.models.weightless.base import BitWiring, WeightlessModel
from tallylm.ramnet.clusters import (
    LOG_TALLIES,
    LabelClusters,
    Predictions,
    VoteCounts,
    bit_logits,
    bit_shares,
    id_log_probs,
    is_likeliest_id,
    likely_ids,
    log_shares,
)
from tallylm.ramnet.layers import RAMLayer, to_bits
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_TOKEN_NEURONS, _BIT_NEURONS = 32, 8
_ROWS_AT_ONCE = 1 << 14


def token_outcomes(ballots: VoteCounts, tokens: Array) -> Predictions:
    votes, spread, winner = ballots
    return Predictions(lambda gain: log_shares(votes, spread, gain), lambda gain: winner == tokens)


class TokenClusters(WeightlessModel):
    """A cluster of neurons for each token. Its score is the share of them that hold TRUE."""

    name: ClassVar[str] = "token-clusters"

    @classmethod
    def problem_class(cls) -> Callable[..., WiringProblem]:
        from tallylm.models.weightless.search import TokenClustersProblem  # it imports this module

        return TokenClustersProblem

    @classmethod
    def widths(cls, ids: int, tokens: int, neurons: int | None, bits: int | None) -> Array:
        """Narrow neurons know many tokens a little, and wide ones a few well."""
        width = ids.bit_length()
        spread = np.linspace(
            width * 0.5, min(64, width * 2 + 12), neurons or _TOKEN_NEURONS
        ).round()
        return (np.full(len(spread), bits) if bits else spread.astype(np.int64))[None]

    @classmethod
    def new_layer(cls, wiring: BitWiring, ids: int, tokens: int) -> LabelClusters:
        return LabelClusters(wiring.inputs, wiring.neurons, ids)

    def write(self, docs: Documents, positions: Array) -> None:
        self.layer.write(self.wiring.rows(docs, positions, docs.history()), docs.tokens[positions])

    def predictions(self, rows: Array, tokens: Array) -> Predictions:
        return token_outcomes(self.layer.vote_counts(rows, tokens), tokens)

    def likely(self, rows: Array, min_prob: float) -> tuple[Array, Array, Array]:
        spread = self.layer.vote_counts(rows, np.zeros(len(rows), np.int32)).histogram
        by_votes = np.exp(log_shares(np.arange(spread.shape[1])[:, None], spread, self.gain))
        positions, tokens, votes = self.layer.with_votes(rows, (by_votes < min_prob).sum(axis=0))
        return positions, tokens, by_votes[votes, positions]

    def evidence_for(self, rows: Array, tokens: Array) -> Evidence:
        """A neuron's vote is shared among the tokens that it holds TRUE for."""
        counts, totals = self.layer.tallies(rows, tokens)
        names = [f"neuron {n}, {len(wires)} bits" for n, wires in enumerate(self.wiring.neurons)]
        sentences = [
            f"Table {number}, which reads parts of {{1-{reach}}}, "
            "lists {token} {times} among the {total} that may follow"
            for number, wires in enumerate(self.wiring.neurons, 1)
            for reach in [max(wires, default=0) // self.wiring.token_bits + 1]
        ]
        return Evidence(names, "share", counts / np.maximum(totals, 1), counts, totals, sentences)

    def distribution(self, row: Array) -> Array:
        votes = self.layer.votes(row)[0]
        return log_shares(votes, np.bincount(votes, minlength=len(self.layer) + 1)[None], self.gain)

    def check(self) -> None:
        if not isinstance(self.layer, LabelClusters) or self.layer.labels != len(self.tokenizer):
            raise ValueError("the clusters do not match the tokens")

    def describe(self) -> Mapping[str, Any]:
        return {**super().describe(), **self.layer.sizes()}


def id_bits(ids: int) -> int:
    return max(1, (ids - 1).bit_length())


def clusters_of(wiring: BitWiring, ids: int) -> int:
    """Their number, if it is one for each bit of an id."""
    require(len(wiring.clusters) == id_bits(ids), f"the wiring must have {id_bits(ids)} clusters")
    return len(wiring.clusters)


def bit_outcomes(logits: Array, tokens: Array, ids: int) -> Predictions:
    bits = np.ascontiguousarray(to_bits(tokens, len(logits)).T, np.bool_)
    return Predictions(
        lambda gain: id_log_probs(bit_shares(logits, gain), bits, ids),
        lambda gain: is_likeliest_id(bit_shares(logits, gain), bits, ids),
    )


class BitClusters(WeightlessModel):
    """A cluster of counting neurons for each bit of the next token's id."""

    name: ClassVar[str] = "bit-clusters"

    @classmethod
    def problem_class(cls) -> Callable[..., WiringProblem]:
        from tallylm.models.weightless.search import BitClustersProblem  # it imports this module

        return BitClustersProblem

    @classmethod
    def widths(cls, ids: int, tokens: int, neurons: int | None, bits: int | None) -> Array:
        width = bits or int(np.clip(tokens.bit_length() - 3, 2, 16))
        return np.full((id_bits(ids), neurons or _BIT_NEURONS), width)

    @classmethod
    def new_layer(cls, wiring: BitWiring, ids: int, tokens: int) -> RAMLayer:
        clusters_of(wiring, ids)
        cells = sum(1 << len(wires) for wires in wiring.neurons)
        dense = cells <= min(tokens * len(wiring.neurons), 1 << 28)
        backend = "dense" if dense else "sparse"
        return RAMLayer(wiring.inputs, wiring.neurons, "counting", backend=backend)  # type: ignore[arg-type]

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        # Rebuilding the layer allocates 2**width cells, so `check` would come too late.
        if max(stored.settings["layer"]["state"]["memory"]["state"]["widths"]) > 64:
            raise ValueError("a neuron reads up to 64 bits")
        return super().restore(stored, tokenizer)

    @property
    def _sizes(self) -> Array:
        return np.array(list(map(len, self.wiring.clusters)))

    def write(self, docs: Documents, positions: Array) -> None:
        history, sizes = docs.history(), self._sizes
        for span in spans(len(positions), _ROWS_AT_ONCE):
            part = positions[slice(*span)]
            targets = to_bits(docs.tokens[part], len(sizes)).repeat(sizes, axis=1)
            self.layer.write(self.wiring.rows(docs, part, history), targets)

    def _logits(self, rows: Array) -> Array:
        responses = LOG_TALLIES.take(self.layer.tallies(rows), mode="clip").swapaxes(0, 1)
        return bit_logits(np.add.reduceat(responses, offsets_of(self._sizes)[:-1]), self._sizes)

    def predictions(self, rows: Array, tokens: Array) -> Predictions:
        return bit_outcomes(self._logits(rows), tokens, len(self.tokenizer))

    def likely(self, rows: Array, min_prob: float) -> tuple[Array, Array, Array]:
        return likely_ids(bit_shares(self._logits(rows), self.gain), len(self.tokenizer), min_prob)

    def evidence_for(self, rows: Array, tokens: Array) -> Evidence:
        ones, shares = (
            to_bits(tokens, len(self._sizes)) > 0,
            bit_shares(self._logits(rows), self.gain).T,
        )
        tallies = np.add.reduceat(self.layer.tallies(rows), offsets_of(self._sizes)[:-1], 1, float)
        counts = np.where(ones, tallies[..., 1], tallies[..., 0])
        names = [f"bit {bit} of the id" for bit in range(len(self._sizes))]
        sentences = [
            f"In contexts like this, binary digit {bit + 1} of the next token's number "
            "matched that of {token} {times} in {total}"
            for bit in range(len(self._sizes))
        ]
        gains = 1 + np.log2(np.where(ones, shares, 1 - shares))
        return Evidence(names, "bits", gains, counts, tallies.sum(2), sentences)

    def distribution(self, row: Array) -> Array:
        products = np.ones(1)
        for one in bit_shares(self._logits(row), self.gain)[::-1, 0]:
            products = np.concatenate([products * (1 - one), products * one])
        real = products[: len(self.tokenizer)]
        logs: Array = np.log(real / real.sum())
        return logs

    def check(self) -> None:
        counting = isinstance(self.layer, RAMLayer) and self.layer.memory.cells == "counting"
        fits = len(self.wiring.clusters) == id_bits(len(self.tokenizer))
        if not (counting and self.layer.memory.labels == 2 and fits):
            raise ValueError("the clusters do not match the tokens")
