"""Genomes, the moves that change them, and the methods that search among them.

A genome is a tuple of clusters, a cluster a tuple of neurons, and a neuron a tuple of wires. A wire
is a number, whose meaning is up to the problem. Each method proposes a round of genomes, and then
takes their scores.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array

Neuron = tuple[int, ...]  # its wires, in rising order
Cluster = tuple[Neuron, ...]
Genome = tuple[Cluster, ...]

_CROSSOVER = 0.7  # the probability that a child has two parents
_MOVED_SHARE = 0.01  # of the neurons, in one mutation
_TRIES = 100

FITNESSES = ("loss", "accuracy", "harmonic")
_TOURNAMENT, _ELITE = 3, 0.2  # entrants for each parent, and the share that survives a round
_TENURE = 8  # rounds for which a move may not be undone
_RETRIED = 3


class Move(NamedTuple):
    """One neuron of a cluster is dropped, added, or replaced by another."""

    cluster: int
    old: Neuron | None
    new: Neuron | None


def genome_of(lists: Iterable[Any]) -> Genome:
    """A genome from nested lists, sorted so that equal wirings compare equal."""
    return tuple(tuple(sorted(tuple(sorted(wires)) for wires in cluster)) for cluster in lists)


def crossover(one: Genome, other: Genome, rng: np.random.Generator) -> Genome:
    """Mostly each cluster from either parent, and otherwise the first as it is."""
    if rng.random() >= _CROSSOVER:
        return one
    return tuple(pair[rng.integers(2)] for pair in zip(one, other, strict=True))


@dataclass(frozen=True, eq=False)
class Space:
    """The genomes that a search may try. Each range includes both ends.

    Attributes:
        sizes: For each cluster, the range of its number of neurons.
        widths: The range of a neuron's number of wires.
        new_widths: The same, for a neuron that is drawn afresh.
        odds: For each wire, its relative probability of being drawn.
    """

    sizes: Sequence[tuple[int, int]]
    widths: tuple[int, int]
    new_widths: tuple[int, int]
    odds: Array

    def random(self, rng: np.random.Generator) -> Genome:
        """A genome drawn afresh."""
        counts = (rng.integers(low, high + 1) for low, high in self.sizes)
        return genome_of([self._neuron(rng) for _ in range(count)] for count in counts)

    def mutated(self, genome: Genome, heat: int, rng: np.random.Generator) -> Genome:
        """The genome after random moves: `heat` for each hundred neurons, and at least `heat`."""
        for _ in range(heat * max(1, round(_MOVED_SHARE * sum(map(len, genome))))):
            genome = self.moved(genome, [self.move(genome, rng)])
        return genome

    def move(self, genome: Genome, rng: np.random.Generator) -> Move:
        """Rewire a neuron, widen or narrow it, or add or drop one."""
        for _ in range(_TRIES):
            index = int(rng.integers(len(genome)))
            cluster, (fewest, most), draw = genome[index], self.sizes[index], rng.random()
            if len(cluster) < most and (not cluster or draw < 0.2):
                kin = genome[rng.integers(len(genome))]
                related = kin and rng.random() < 0.7
                new = self._varied(_any_of(kin, rng), rng) if related else self._neuron(rng)
                move = Move(index, None, new)
            elif cluster:
                old, dropped = _any_of(cluster, rng), len(cluster) > fewest and draw > 0.85
                move = Move(index, old, None if dropped else self._varied(old, rng))
            else:
                continue
            if move.new not in cluster:
                return move
        return Move(0, None, None)

    def moved(self, genome: Genome, moves: Iterable[Move]) -> Genome:
        """The genome after those of the moves that can still be made."""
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
        """Add `count` wires, drawn by their odds without replacement (an exponential race)."""
        times = rng.exponential(size=len(self.odds)) / self.odds
        times[list(barred)] *= 1e12  # the wire that just went comes back only if no other can
        times[list(wires)] = np.inf
        new = np.argsort(times)[: min(count, len(times) - len(wires))]
        return tuple(sorted([*wires, *new.tolist()]))


def _any_of(cluster: Cluster, rng: np.random.Generator) -> Neuron:
    return cluster[rng.integers(len(cluster))]


class Score(NamedTuple):
    """How a genome does on two parts of the held-out data. Losses are in nats.

    The search selects by `loss` and `accuracy`. The validation figures never steer it: they pick
    the final result, and reveal overfitting.
    """

    loss: float
    accuracy: float
    validation_loss: float
    validation_accuracy: float


def ranks(scores: Sequence[Score], fitness: str, validation: bool = False) -> Array:
    """A number for each score, lowest for the best. The earlier wins a tie."""
    loss, accuracy = np.array(scores)[:, 2:].T if validation else np.array(scores)[:, :2].T
    by_loss = 1 + np.argsort(loss, kind="stable").argsort()
    by_accuracy = 1 + np.lexsort((loss, -accuracy)).argsort()
    harmonic = 2 / (1 / by_loss + 1 / by_accuracy)
    return {"loss": by_loss, "accuracy": by_accuracy, "harmonic": harmonic}[fitness]


@dataclass
class RandomSearch:
    """Draws every genome afresh. Other methods extend it, and build on the `kept` genomes."""

    space: Space
    fitness: str
    size: int
    from_random: bool
    kept: list[tuple[Genome, Score]]

    def propose(self, heat: int, rng: np.random.Generator) -> list[Genome]:
        """`heat` is the most moves in a mutation: 1, or more while the search overfits."""
        return [self.space.random(rng) for _ in range(self.size)]

    def take(self, scored: list[tuple[Genome, Score]]) -> None:
        """`scored` may lack the last genomes that were proposed."""
        self.kept = self._sorted(self.kept + scored)[:1]

    def state(self) -> dict[str, Any]:
        return {"kept": self.kept}

    def resume(self, state: dict[str, Any]) -> None:
        self.kept = [(genome_of(genome), Score(*score)) for genome, score in state["kept"]]

    def _sorted(self, scored: list[tuple[Genome, Score]]) -> list[tuple[Genome, Score]]:
        order = np.argsort(ranks([score for _, score in scored], self.fitness), kind="stable")
        return [scored[position] for position in order]


class GeneticSearch(RandomSearch):
    """Keeps the best fifth, and breeds the rest from parents picked by tournament."""

    def propose(self, heat: int, rng: np.random.Generator) -> list[Genome]:
        if len(self.kept) == 1 and self.from_random:
            return super().propose(heat, rng)[1:]

        def parent() -> Genome:
            entrants = max(1, _TOURNAMENT - (heat > 2))
            return self.kept[int(rng.integers(len(self.kept), size=entrants).min())][0]

        children = (crossover(parent(), parent(), rng) for _ in range(self.size - self._elite))
        return [self.space.mutated(child, _moves(heat, rng), rng) for child in children]

    def take(self, scored: list[tuple[Genome, Score]]) -> None:
        self.kept = self._sorted(list(dict(self.kept[: self._elite] + scored).items()))

    @property
    def _elite(self) -> int:
        return min(len(self.kept), max(1, round(_ELITE * self.size)))


@dataclass
class TabuSearch(RandomSearch):
    """Goes to the best neighbour, even a worse one, and may not undo its recent moves.

    A move that beats the record is always allowed. Moves that helped but were not taken get another
    try: all together, and the best few alone.
    """

    barred: list[list[Move]] = field(default_factory=list)  # by round
    promising: list[Move] = field(default_factory=list)
    record: Score | None = None
    _tried: list[list[Move]] = field(default_factory=list)

    def propose(self, heat: int, rng: np.random.Generator) -> list[Genome]:
        here = self.kept[0][0]
        tried = [self.promising] * (len(self.promising) > 1)
        tried += [[move] for move in self.promising[: min(_RETRIED, self.size // 4)]]
        while len(tried) < self.size:
            tried.append([self.space.move(here, rng) for _ in range(_moves(heat, rng))])
        self._tried = tried
        return [self.space.moved(here, moves) for moves in tried]

    def take(self, scored: list[tuple[Genome, Score]]) -> None:
        here, score = self.kept[0]
        self.record = self.record or score
        rank = ranks([self.record, score, *(other for _, other in scored)], self.fitness)
        order = [i for i in np.argsort(rank[2:], kind="stable") if scored[i][0] != here]
        allowed = (i for i in order if rank[2 + i] < rank[0] or not self._undoes(self._tried[i]))
        if (best := next(allowed, None)) is None:
            self.promising = []
            return
        taken = self._tried[best]
        helped = (self._tried[i] for i in order if rank[2 + i] < rank[1])
        self.promising = [tried[0] for tried in helped if len(tried) == 1 and tried[0] not in taken]
        self.barred = [*self.barred, taken][-_TENURE:]
        self.kept = [scored[best]]
        self.record = scored[best][1] if rank[2 + best] < rank[0] else self.record

    def state(self) -> dict[str, Any]:
        memory = {"barred": self.barred, "promising": self.promising, "record": self.record}
        return super().state() | memory

    def resume(self, state: dict[str, Any]) -> None:
        def move(cluster: int, *neurons: Any) -> Move:
            return Move(cluster, *(None if wires is None else tuple(wires) for wires in neurons))

        super().resume(state)
        self.barred = [[move(*saved) for saved in moves] for moves in state["barred"]]
        self.promising = [move(*saved) for saved in state["promising"]]
        self.record = state["record"] and Score(*state["record"])

    def _undoes(self, moves: list[Move]) -> bool:
        recent = [move for taken in self.barred for move in taken]
        added = {(cluster, new) for cluster, _, new in recent if new is not None}
        dropped = {(cluster, old) for cluster, old, _ in recent if old is not None}
        return any((index, old) in added or (index, new) in dropped for index, old, new in moves)


def _moves(heat: int, rng: np.random.Generator) -> int:
    """Half stay single, since most gains come from those."""
    return heat if rng.random() < 0.5 else 1


METHODS = {"tabu": TabuSearch, "genetic": GeneticSearch, "random": RandomSearch}
