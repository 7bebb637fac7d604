"""Searching the wiring of the weightless language models."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm._runtime.parallel import map_shards
from tallylm.models.weightless.base import BitWiring, split_positions
from tallylm.models.weightless.clusters import (
    bit_outcomes,
    clusters_of,
    token_outcomes,
)
from tallylm.ramnet.clusters import LOG_TALLIES, LabelClusters, Predictions, bit_logits
from tallylm.ramnet.layers import to_bits
from tallylm.ramnet.population import Population, PopulationData, score_of
from tallylm.search.engine import TOO_LITTLE_TEXT
from tallylm.search.genomes import Genome, Neuron, Score, Space, genome_of
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_MOST_WRITTEN, _MOST_HELD_OUT = 1_000_000, 10_000
_WIDEST_DENSE = 18
_KEPT_NEURONS = 160
_FINAL_FIT_COST = 4  # on a text that is not sampled


class _WeightlessProblem(ABC):
    def __init__(
        self,
        docs: Documents,
        tokenizer: Tokenizer,
        wiring: BitWiring,
        rng: np.random.Generator | None,  # for a random start
        device: str | None,
    ) -> None:
        written, held = split_positions(docs, tokenizer, _MOST_HELD_OUT)
        require(len(held) >= 100, TOO_LITTLE_TEXT)
        self.final_fit_cost = _FINAL_FIT_COST * max(1, len(written) / _MOST_WRITTEN)
        self.kept_options: Mapping[str, Any] = {}
        written, history = written[:: -(-len(written) // _MOST_WRITTEN)], docs.history()
        self.wiring, self.ids = wiring, len(tokenizer)
        self.written, self.held = (wiring.rows(docs, part, history) for part in (written, held))
        self.targets, self.truth = docs.tokens[written], docs.tokens[held]
        start, sizes, widest = self._prepare(device)
        widths, inputs = list(map(len, wiring.neurons)), wiring.inputs
        allowed = min(1, *widths), min(inputs, max(widest, *widths))
        odds = np.ones(inputs) if rng else wiring.odds
        self.space = Space(sizes, allowed, (min(widths), max(widths)), odds)
        self.start = self.space.random(rng) if rng else start

    @abstractmethod
    def _prepare(self, device: str | None) -> tuple[Genome, list[tuple[int, int]], int]:
        """Return the wiring's genome, each cluster's range of sizes, and the widest address."""

    def settings_of(self, genome: Genome) -> Mapping[str, Any]:
        return asdict(replace(self.wiring, clusters=genome))


class BitClustersProblem(_WeightlessProblem):
    def _prepare(self, device: str | None) -> tuple[Genome, list[tuple[int, int]], int]:
        targets = to_bits(self.targets, clusters_of(self.wiring, self.ids)).T
        data = PopulationData(self.written, targets, self.held, 2, LOG_TALLIES)
        self._population = Population(data, self._predictions, device)
        counts = map(len, self.wiring.clusters)
        sizes = [(math.ceil(count / 2), math.ceil(count * 1.5)) for count in counts]
        return genome_of(self.wiring.clusters), sizes, _WIDEST_DENSE

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        return self._population.score(genomes)

    def _predictions(self, genome: Genome, sums: list[Array]) -> Predictions:
        logits = bit_logits(np.array(sums), np.array(list(map(len, genome))))
        return bit_outcomes(logits, self.truth, self.ids)


class TokenClustersProblem(_WeightlessProblem):
    """All tokens share one wiring. In the genome each of its neurons is a cluster."""

    def _prepare(self, device: str | None) -> tuple[Genome, list[tuple[int, int]], int]:
        require(device is None, "--device is for bit-clusters alone")
        count = len(self.wiring.neurons)
        self._trained = lru_cache(_KEPT_NEURONS + 2 * count)(self._train)
        sizes = [(1, 1)] + [(0, 1)] * (count * 3 // 2)
        spare = [()] * (len(sizes) - count)
        return genome_of([[wires] for wires in self.wiring.neurons] + spare), sizes, 64

    def settings_of(self, genome: Genome) -> Mapping[str, Any]:
        return super().settings_of((sum(genome, ()),))

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        def score(genome: Genome) -> Score:
            layer = LabelClusters.join(list(map_shards(self._trained, sum(genome, ()))))
            return score_of(token_outcomes(layer.vote_counts(self.held, self.truth), self.truth))

        return list(map_shards(score, genomes))

    def _train(self, wires: Neuron) -> LabelClusters:
        neuron = LabelClusters(self.wiring.inputs, [wires], self.ids)
        neuron.write(self.written, self.targets)
        return neuron
