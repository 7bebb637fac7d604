"""The search for the output's wiring, among the columns on offer."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from tallylm.ramnet.choices import grow_wiring
from tallylm.ramnet.programs.columns import Clock, Digits
from tallylm.ramnet.programs.output import MOST_WIRES, Copied, Scorer
from tallylm.ramnet.programs.stream import Column, Stream
from tallylm.search.genomes import METHODS, Genome, Score, Space

Wiring = Sequence[Column]

FIRST_STEP = Clock(2, False)
_LEADS = 2
_SHORTLIST = 8
_SCANS = 4
_ROUNDS, _POPULATION = 6, 16


class WiringSearch:
    """Holds the cheapest wiring found on one stream."""

    def __init__(self, stream: Stream, rng: np.random.Generator) -> None:
        self.scorer, self.rng = Scorer(stream), rng
        self.pool: list[int] = []
        self.best: list[int] = []

    @property
    def wiring(self) -> Wiring:
        return [self.scorer.columns[wire] for wire in self.best]

    def offer(self, columns: Sequence[Column]) -> None:
        columns = self.scorer.stream.distinct(columns)
        copies = [Copied(column) for column in columns if column.holds_symbols]
        self.pool = list(dict.fromkeys([*self.pool, *self.scorer.wires([*columns, *copies])]))

    def improve(self, starts: Iterable[Wiring]) -> None:
        """Add and drop wires greedily, from the cheapest few of these wirings."""
        for start in self.leads(starts):
            self._descend(self.scorer.wires(start))

    def leads(self, wirings: Iterable[Wiring]) -> list[Wiring]:
        return sorted(wirings, key=lambda each: self.scorer.cost(self.scorer.wires(each)))[:_LEADS]

    def pairs(self, columns: Sequence[Column]) -> list[Wiring]:
        """The best few pairs of wires. Where answers are short, `FIRST_STEP` goes with them."""
        scorer, wires = self.scorer, self.scorer.wires(columns)
        base = scorer.wires([FIRST_STEP] * bool(scorer.stream.steps.max() < 3))
        pairs = [
            [*base, wire, *scorer.best_additions([*base, wire], wires[:n], 1)]
            for n, wire in enumerate(wires)
        ]
        return self.leads([scorer.columns[wire] for wire in pair] for pair in pairs)

    def numerals(self, numbers: Sequence[Column]) -> list[Wiring]:
        """Wirings that spell those of these numbers that tell most about the answer."""
        scorer, longest = self.scorer, int(self.scorer.stream.steps.max())
        wires = scorer.wires(scorer.stream.distinct(numbers))
        best = scorer.best_additions(scorer.wires([Clock(longest + 1, False)]), wires, _SHORTLIST)
        forms = list(product(best, (-1, 0, 1), (0, longest)))
        digits = [Digits(scorer.columns[wire], added, width) for wire, added, width in forms]
        self.offer(digits)
        return [[column] for column in digits]

    def wander(self) -> None:
        """Swap wires too, and cross ridges: by tabu search, then by a genetic algorithm."""

        def scored(genome: Genome) -> tuple[Genome, Score]:
            cost = self.scorer.cost(genome[0][0])
            return genome, Score(cost, 0.0, cost, 0.0)

        odds = np.full(len(self.scorer.columns), 1e-6)
        for dropped in self.best:
            others = [wire for wire in self.best if wire != dropped]
            odds[self.scorer.best_additions(others, self.pool, _SHORTLIST // 2)] = 1
        before, space = self.best, Space([(1, 1)], (0, MOST_WIRES), (1, 3), odds)
        for method in ("tabu", "genetic"):
            kept = [scored(((tuple(sorted(self.best)),),))]
            search = METHODS[method](space, "loss", _POPULATION, False, kept)
            for _ in range(_ROUNDS):
                search.take(list(map(scored, search.propose(2, self.rng))))
                self._consider(list(search.kept[0][0][0][0]))
        if self.best != before:
            self._descend(self.best)

    def _descend(self, wiring: list[int]) -> None:
        for _ in range(_SCANS):
            wires = [*self.scorer.best_additions(wiring, self.pool, _SHORTLIST), *self.best]
            grown = grow_wiring(lambda each: -self.scorer.cost(each), wires, wiring, 0.0)[1]
            if grown == wiring:
                break
            wiring = grown
        self._consider(wiring)

    def _consider(self, wiring: list[int]) -> None:
        if self.scorer.cost(wiring) < self.scorer.cost(self.best):
            self.best = wiring
