"""The ways to search. Each proposes a round of genomes and takes their scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.search.genomes import Genome, Move, Space, crossover, genome_of

FITNESSES = ("loss", "accuracy", "harmonic")
_TOURNAMENT, _ELITE = 3, 0.2
_TENURE = 8  # rounds for which a move may not be undone
_RETRIED = 3


class Score(NamedTuple):
    """On held-out data. The search selects by the first two, and never by the others."""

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
class Method:
    """Random search: every genome is drawn afresh. `kept` is what later rounds build on."""

    space: Space
    fitness: str
    size: int
    from_random: bool
    kept: list[tuple[Genome, Score]]

    def propose(self, heat: int, rng: np.random.Generator) -> list[Genome]:
        """`heat` is 1, or more where the monitor asks for diversity."""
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
        return [scored[place] for place in order]


class Genetic(Method):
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
class Tabu(Method):
    """Moves that helped but were not taken get another try: all together, and the best alone."""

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
        places = ranks([self.record, score, *(own for _, own in scored)], self.fitness)
        order = [i for i in np.argsort(places[2:], kind="stable") if scored[i][0] != here]
        allowed = (
            i for i in order if places[2 + i] < places[0] or not self._undoes(self._tried[i])
        )
        if (best := next(allowed, None)) is None:
            self.promising = []
            return
        taken = self._tried[best]
        helped = (self._tried[i] for i in order if places[2 + i] < places[1])
        self.promising = [own[0] for own in helped if len(own) == 1 and own[0] not in taken]
        self.barred = [*self.barred, taken][-_TENURE:]
        self.kept = [scored[best]]
        self.record = scored[best][1] if places[2 + best] < places[0] else self.record

    def state(self) -> dict[str, Any]:
        own = {"barred": self.barred, "promising": self.promising, "record": self.record}
        return super().state() | own

    def resume(self, state: dict[str, Any]) -> None:
        def move(cluster: int, *neurons: Any) -> Move:
            return Move(cluster, *(own if own is None else tuple(own) for own in neurons))

        super().resume(state)
        self.barred = [[move(*own) for own in moves] for moves in state["barred"]]
        self.promising = [move(*own) for own in state["promising"]]
        self.record = state["record"] and Score(*state["record"])

    def _undoes(self, moves: list[Move]) -> bool:
        return any(
            move.cluster == earlier.cluster
            and (
                (move.old is not None and move.old == earlier.new)
                or (move.new is not None and move.new == earlier.old)
            )
            for move in moves
            for taken in self.barred
            for earlier in taken
        )


def _moves(heat: int, rng: np.random.Generator) -> int:
    """Half stay single, since most gains come from those."""
    return heat if rng.random() < 0.5 else 1


METHODS: dict[str, type[Method]] = {"tabu": Tabu, "genetic": Genetic, "random": Method}
