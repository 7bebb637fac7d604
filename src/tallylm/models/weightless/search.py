"""Searching the wiring of the weightless language models."""

import math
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


class _WeightlessProblem:
    space: Space
    start: Genome

    def __init__(self, docs: Documents, tokenizer: Tokenizer, wiring: BitWiring) -> None:
        written, held = split_positions(docs, tokenizer, _MOST_HELD_OUT)
        require(len(held) >= 100, TOO_LITTLE_TEXT)
        self.final_fit_cost = _FINAL_FIT_COST * max(1, len(written) / _MOST_WRITTEN)
        self.kept_options: Mapping[str, Any] = {}
        written, history = written[:: -(-len(written) // _MOST_WRITTEN)], docs.history()
        self.wiring, self.ids = wiring, len(tokenizer)
        self.written, self.held = (wiring.rows(docs, part, history) for part in (written, held))
        self.targets, self.truth = docs.tokens[written], docs.tokens[held]

    def settings_of(self, genome: Genome) -> Mapping[str, Any]:
        return asdict(replace(self.wiring, clusters=genome))

    def _space(self, sizes: list[tuple[int, int]], widest: int, from_random: bool) -> Space:
        widths, inputs = list(map(len, self.wiring.neurons)), self.wiring.inputs
        allowed = min(1, *widths), min(inputs, max(widest, *widths))
        odds = np.ones(inputs) if from_random else self.wiring.odds
        return Space(sizes, allowed, (min(widths), max(widths)), odds)


class BitClustersProblem(_WeightlessProblem):
    def __init__(
        self,
        docs: Documents,
        tokenizer: Tokenizer,
        wiring: BitWiring,
        random: np.random.Generator | None,
        device: str | None,
    ) -> None:
        super().__init__(docs, tokenizer, wiring)
        clusters = clusters_of(wiring, self.ids)
        counts = list(map(len, wiring.clusters))
        sizes = [(math.ceil(count / 2), math.ceil(count * 1.5)) for count in counts]
        self.space = self._space(sizes, _WIDEST_DENSE, bool(random))
        self.start = self.space.random(random) if random else genome_of(wiring.clusters)
        rows = PopulationData(
            self.written, to_bits(self.targets, clusters).T, self.held, 2, LOG_TALLIES
        )
        self._population = Population(rows, self._verdict, device)

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        return self._population.score(genomes)

    def _verdict(self, genome: Genome, sums: list[Array]) -> Predictions:
        logits = bit_logits(np.array(sums), np.array(list(map(len, genome))))
        return bit_outcomes(logits, self.truth, self.ids)


class TokenClustersProblem(_WeightlessProblem):
    """All tokens share one wiring. In the genome each of its neurons is a cluster."""

    def __init__(
        self,
        docs: Documents,
        tokenizer: Tokenizer,
        wiring: BitWiring,
        random: np.random.Generator | None,
        device: str | None,
    ) -> None:
        require(device is None, "--device is for bit-clusters alone")
        super().__init__(docs, tokenizer, wiring)
        count = len(wiring.neurons)
        self.space = self._space([(1, 1)] + [(0, 1)] * (count * 3 // 2), 64, bool(random))
        spare = [()] * (len(self.space.sizes) - count)
        start = genome_of([[wires] for wires in wiring.neurons] + spare)
        self.start = self.space.random(random) if random else start
        self._trained = lru_cache(_KEPT_NEURONS + 2 * count)(self._train)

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
