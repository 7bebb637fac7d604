"""Genomes and what changes them. What a wire means is the problem's own affair."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tallylm.arrays import Array

Neuron = tuple[int, ...]  # its wires, in rising order
Cluster = tuple[Neuron, ...]
Genome = tuple[Cluster, ...]

_CROSSOVER = 0.7
_MOVED_SHARE = 0.01
_TRIES = 100


class Move(NamedTuple):
    """One neuron of a cluster goes, or comes, or gives way to another."""

    cluster: int
    old: Neuron | None
    new: Neuron | None


def genome_of(lists: Iterable[Any]) -> Genome:
    return tuple(tuple(sorted(tuple(sorted(wires)) for wires in cluster)) for cluster in lists)


def crossover(one: Genome, other: Genome, rng: np.random.Generator) -> Genome:
    """Mostly each cluster from either parent, and otherwise the first as it is."""
    if rng.random() >= _CROSSOVER:
        return one
    return tuple(pair[rng.integers(2)] for pair in zip(one, other, strict=True))


@dataclass(frozen=True, eq=False)
class Space:
    """The genomes that a search may try. Each range includes both ends."""

    sizes: Sequence[tuple[int, int]]  # the neurons in each cluster
    widths: tuple[int, int]
    new_widths: tuple[int, int]  # of a neuron drawn afresh
    odds: Array  # of each wire

    def random(self, rng: np.random.Generator) -> Genome:
        counts = (rng.integers(low, high + 1) for low, high in self.sizes)
        return genome_of([self._neuron(rng) for _ in range(count)] for count in counts)

    def mutated(self, genome: Genome, heat: int, rng: np.random.Generator) -> Genome:
        for _ in range(heat * max(1, round(_MOVED_SHARE * sum(map(len, genome))))):
            genome = self.moved(genome, [self.move(genome, rng)])
        return genome

    def move(self, genome: Genome, rng: np.random.Generator) -> Move:
        """Rewire a neuron, widen or narrow it, or add or drop one."""
        for _ in range(_TRIES):
            index = int(rng.integers(len(genome)))
            cluster, (fewest, most), chance = genome[index], self.sizes[index], rng.random()
            if len(cluster) < most and (not cluster or chance < 0.2):
                kin = genome[rng.integers(len(genome))]
                related = kin and rng.random() < 0.7
                new = self._varied(_any_of(kin, rng), rng) if related else self._neuron(rng)
                move = Move(index, None, new)
            elif cluster:
                old, dropped = _any_of(cluster, rng), len(cluster) > fewest and chance > 0.85
                move = Move(index, old, None if dropped else self._varied(old, rng))
            else:
                continue
            if move.new not in cluster:
                return move
        return Move(0, None, None)

    def moved(self, genome: Genome, moves: Iterable[Move]) -> Genome:
        """After those of the moves that can still be made."""
        clusters = list(genome)
        for index, old, new in moves:
            if old is None or old in clusters[index]:
                neurons = [*clusters[index], *([] if new is None else [new])]
                if old is not None:
                    neurons.remove(old)
                if self.sizes[index][0] <= len(neurons) <= self.sizes[index][1]:
                    clusters[index] = tuple(sorted(neurons))
        return tuple(clusters)

    def _neuron(self, rng: np.random.Generator) -> Neuron:
        return self._widened((), int(rng.integers(*self.new_widths, endpoint=True)), (), rng)

    def _varied(self, wires: Neuron, rng: np.random.Generator) -> Neuron:
        step = int(rng.integers(-1, 2))
        step = 0 if not self.widths[0] <= len(wires) + step <= self.widths[1] else step
        lost = int(rng.integers(len(wires))) if wires and step <= 0 else len(wires)
        return self._widened(wires[:lost] + wires[lost + 1 :], int(step >= 0), wires, rng)

    def _widened(
        self, wires: Neuron, count: int, barred: Neuron, rng: np.random.Generator
    ) -> Neuron:
        """Wires race with exponential times, and the first to arrive win."""
        times = rng.exponential(size=len(self.odds)) / self.odds
        times[list(barred)] *= 1e12  # the wire that just went comes back only if no other can
        times[list(wires)] = np.inf
        new = np.argsort(times)[: min(count, len(times) - len(wires))]
        return tuple(sorted([*wires, *new.tolist()]))


def _any_of(cluster: Cluster, rng: np.random.Generator) -> Neuron:
    return cluster[rng.integers(len(cluster))]
