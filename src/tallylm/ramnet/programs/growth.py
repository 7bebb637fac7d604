"""Growing a program from examples, by minimum description length.

Each round draws a sample, with some of the examples that the best program so far gets wrong. It
tries the cheap sorts of part first, and after each it searches for the output's wiring:

1. plain heads, singly and in pairs, since two may help only together;
2. recurrent tables, found by expectation-maximisation;
3. steered heads, found by annealing.

Answers are tried both ways round, since some are easier to write from the end. Growth stops when a
program is right on all examples, and would be on the longest without having seen them.
"""

import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm.ramnet.choices import grow_wiring
from tallylm.ramnet.programs.annealing import anneal
from tallylm.ramnet.programs.candidates import LEFT, RIGHT, TO_THE_END, Candidates
from tallylm.ramnet.programs.columns import Clock, Compared, Paired, Previous, Read, Recurrent
from tallylm.ramnet.programs.heads import Fetched, Head, Steered, StoppingRule, Walk
from tallylm.ramnet.programs.links import STAY, Chain
from tallylm.ramnet.programs.output import MOST_WIRES, Copied, Scorer
from tallylm.ramnet.programs.program import Program
from tallylm.ramnet.programs.stream import TOKEN, Column, Ids, Stream
from tallylm.ramnet.states import NO_OUTPUT, Transductions, learn_moves, run_states
from tallylm.search.genomes import METHODS, Score, Space

DEBUG = os.environ.get("GROW_DEBUG")


class _Effort(NamedTuple):
    """What one round may spend."""

    steps: int  # in its sample
    states: tuple[int, ...]  # a run of EM for each
    runs: int  # of annealing


_ROUNDS = (
    _Effort(1200, (2, 3, 6), 9),
    _Effort(4000, (2, 3, 4, 8, 14), 27),
    _Effort(4000, (2, 4, 6, 12, 36), 54),
    _Effort(6000, (3, 5, 8, 20, 40), 81),
    _Effort(6000, (3, 5, 10, 24, 48), 81),
    _Effort(6000, (4, 6, 12, 30, 48), 81),
)
_SURE_ROUNDS = 3  # later ones run only while programs get better
_PROGRESS = 0.97
_POSITIONS_A_STEP = 12  # at most, in a sample
_JUDGED_STEPS = 150_000
_HARD_SHARE = 0.2
_SHORT_SHARE, _MOST_MISSED = 0.75, 0.005
_PAIRED, _LEADS = 70, 3
_ANNEALED_STEPS = 450
_MOST_INPUTS = 1500  # addresses of a recurrent table
_SEARCH_ROUNDS, _POPULATION = 12, 16

AT_THE_END = Walk(Chain((TO_THE_END,)))
_MAIN_HEADS = Walk(Chain((RIGHT,)), RIGHT), Walk(Chain((TO_THE_END, LEFT)), LEFT), AT_THE_END


class _Found(NamedTuple):
    cost: float
    program: Program
    wrong: Array  # bool[examples]
    is_solved: bool


def grow(
    prompts: Sequence[Ids], answers: Sequence[Ids], alphabetical: Ids, seed: int, seconds: float
) -> tuple[Program, float]:
    """The cheapest program found. `alphabetical` lists the symbols in the order of their names."""
    deadline, rng = time.monotonic() + seconds, np.random.default_rng(seed)
    ways = [False, True] if any(a[::-1] != a for a in answers) else [False]
    growers = [_Grower(prompts, answers, backwards, alphabetical, rng) for backwards in ways]
    best, began = None, time.monotonic()
    for number, effort in enumerate(_ROUNDS):
        before = best.cost if best else math.inf
        for stage in zip(*(grower.round(effort) for grower in growers), strict=True):
            found = min(stage, key=lambda found: (not found.is_solved, found.cost))
            if DEBUG:
                print(
                    f"  r{number} {time.monotonic() - began:.1f}s",
                    *(f"{f.cost:.0f}/{f.wrong.mean():.3f}" for f in stage),
                )
            if not best or found.is_solved or found.cost < best.cost:
                best = found
            if best.is_solved or time.monotonic() > deadline:
                return best.program, float(1 - best.wrong.mean())
        assert best
        if number + 1 >= _SURE_ROUNDS and best.cost > _PROGRESS * before:
            break
    assert best
    return best.program, float(1 - best.wrong.mean())


class _Grower:
    """The search for programs that write answers one way round."""

    def __init__(
        self,
        prompts: Sequence[Ids],
        answers: Sequence[Ids],
        backwards: bool,
        alphabetical: Ids,
        rng: np.random.Generator,
    ) -> None:
        self.backwards, self.alphabetical, self.rng = backwards, alphabetical, rng
        self.prompts, self.answers = prompts, [a[::-1] for a in answers] if backwards else answers
        self.steps = np.array([len(answer) + 1 for answer in answers])
        self.sizes = np.array([len(prompt) + 2 for prompt in prompts])
        self.everything = Stream.of(self.prompts, self.answers)
        self.judge = Scorer(self.everything)
        distinct = {(tuple(p), tuple(a)): n for n, (p, a) in enumerate(zip(prompts, answers))}
        self.distinct = np.array(list(distinct.values()))
        self.best: _Found | None = None
        self.steered: list[Steered] = []

    def round(self, effort: _Effort) -> Iterator[_Found]:
        """The best program so far, after each sort of part."""
        sample = self._stream(self._sample(self._shuffled(), effort.steps))
        candidates = Candidates(sample, self.alphabetical)
        search = _WiringSearch(Scorer(sample), self.rng)
        walks = candidates.walks()
        tokens: list[Column] = sample.distinct([Read(walk) for walk in walks])
        search.offer([*candidates.step_columns(), *tokens, *candidates.views(_MAIN_HEADS)])
        search.improve([self.best.program.wiring if self.best else ()])
        yield self._judged(search.wiring)

        leads = search.pairs(tokens[:_PAIRED])
        heads = [part for wire in search.wiring for part in wire.parts() if isinstance(part, Head)]
        search.offer(candidates.views(heads))
        search.improve(leads)
        search.wander("genetic" if self.rng.integers(2) else "tabu")
        yield self._judged(search.wiring)

        search.improve(list(self._recurrent(effort, candidates, [search.wiring, *leads])))
        yield self._judged(search.wiring)

        short = self._stream(self._sample(self._shuffled(prefer_short=True), _ANNEALED_STEPS))
        self.steered = anneal(
            short, candidates.links, candidates.keys, self.steered, effort.runs, self.rng
        )[:_LEADS]
        starts = []
        for head in self.steered:
            rule = StoppingRule(head)
            search.offer([rule, Fetched(rule), Read(head)])
            starts += [(rule, Fetched(rule))] + [(rule, Copied(Fetched(rule)))] * Fetched(
                rule
            ).holds_symbols
        search.improve(starts)
        yield self._judged(search.wiring)

    def _shuffled(self, prefer_short: bool = False) -> Array:
        """Distinct examples in a random order, with some that are still wrong near the front."""
        examples = self.distinct
        times = self.rng.exponential(size=len(examples))
        if self.best and 0 < (share := self.best.wrong[examples].mean()) < _HARD_SHARE:
            times[self.best.wrong[examples]] *= share / _HARD_SHARE
        if prefer_short:
            times *= (self.sizes + self.steps)[examples] ** 3.0
        return examples[np.argsort(times)]  # type: ignore[no-any-return]

    def _sample(self, order: Array, steps: int) -> Array:
        loads = np.maximum(self.steps, self.sizes / _POSITIONS_A_STEP)[order]
        return order[: max(np.searchsorted(loads.cumsum(), steps), min(len(order), 8))]

    def _stream(self, examples: Array) -> Stream:
        chosen = examples.tolist()
        return Stream.of([self.prompts[n] for n in chosen], [self.answers[n] for n in chosen])

    def _judged(self, wiring: Sequence[Column]) -> _Found:
        """A wiring is kept if it is the cheapest on all the examples, and not just the sample."""
        cost = self.judge.cost(self.judge.wires(wiring))
        if not self.best or cost < self.best.cost:
            program = Program(self.everything, wiring, self.backwards)
            wrong = program.wrong(self.everything)
            self.best = _Found(cost, program, wrong, not wrong.any() and self._extrapolates(wiring))
        return self.best

    def _extrapolates(self, wiring: Sequence[Column]) -> bool:
        order = np.argsort(self.sizes, kind="stable")
        short, long = np.split(order, [int(_SHORT_SHARE * len(order))])
        if not len(short):
            return True
        program = Program(self._stream(short), wiring, self.backwards)
        return bool(program.wrong(self._stream(long)).mean() <= _MOST_MISSED)

    def _recurrent(
        self, effort: _Effort, candidates: Candidates, leads: list[Sequence[Column]]
    ) -> Iterator[Sequence[Column]]:
        """Wirings around new recurrent tables: along the steps, and over the prompt."""
        order = self.distinct[np.argsort(self.sizes[self.distinct], kind="stable")]
        if self.steps.max() > 3:
            stream = self._stream(self._sample(self._shuffled(prefer_short=True), effort.steps))
            read = [[w.column if isinstance(w, Copied) else w for w in lead] for lead in leads]
            plain = [tuple(w for w in lead if not isinstance(w, Previous | Clock)) for lead in read]
            for inputs in dict.fromkeys([*plain, *((Read(head),) for head in _MAIN_HEADS[:2])]):
                if 0 < len(inputs) <= 3 and not any(isinstance(w, Recurrent) for w in inputs):
                    table = Recurrent(inputs, "steps")
                    states = [count for count in effort.states if count <= 8]
                    if found := self._trained(table, stream, stream.targets, states):
                        yield *inputs, found
        stream = self._stream(
            order[: np.searchsorted(self.sizes[order].cumsum(), 3 * effort.steps) + 1]
        )
        outputs = np.full(len(stream.tokens), NO_OUTPUT)
        outputs[stream.offsets[1:] - 1] = stream.targets[stream.step_offsets[:-1]]
        others = [key for key in candidates.keys if isinstance(key, Compared | Paired)]
        sweeps = [(Recurrent((TOKEN,), "rightwards"), effort.states)]
        sweeps += [(Recurrent((TOKEN,), "leftwards"), effort.states[:-1])]
        for table, states in sweeps:
            if found := self._trained(table, stream, outputs, states):
                head = AT_THE_END if table.along == "rightwards" else Walk(Chain(()))
                yield Read(head, found), Clock(2, False)

    def _trained(
        self, table: Recurrent, stream: Stream, outputs: Array, states: Sequence[int]
    ) -> Recurrent | None:
        """The cheapest of a run for each number of states."""
        addresses, offsets = table.sequences(stream)
        known, inputs = np.unique(addresses, return_inverse=True)
        if len(known) > _MOST_INPUTS:
            return None
        labels = np.unique(np.append(outputs, NO_OUTPUT), return_inverse=True)[1][:-1] - 1
        data, count = Transductions(inputs, labels, offsets), len(offsets) - 1
        stages = [np.arange(math.ceil(count * share)) for share in (0.1, 0.3, 1)]
        best: tuple[float, Recurrent | None] = math.inf, None
        for size in states:
            moves = learn_moves(data, (len(known), size), stages, 30, self.rng)
            visited = run_states(moves, inputs, offsets)
            used = np.unique(visited)
            moves = np.searchsorted(used, moves[:, used]).clip(max=len(used) - 1)
            found = replace(
                table, addresses=tuple(known.tolist()), moves=tuple(map(tuple, moves.tolist()))
            )
            cells = (inputs * size + visited)[labels >= 0]
            joint = np.unique(cells << 32 | labels[labels >= 0], return_counts=True)[1]
            totals = np.unique(cells, return_counts=True)[1]
            cost = totals @ np.log(totals) - joint @ np.log(joint) + 2 * len(joint) + found.price
            if DEBUG == "2":
                print(
                    "    em",
                    table.along,
                    len(known),
                    size,
                    len(used),
                    round(cost),
                    round(found.price),
                )
            if cost < best[0]:
                best = cost, found
        return best[1]


class _WiringSearch:
    """Looks for the output's wiring among the columns on offer, and holds the best."""

    def __init__(self, scorer: Scorer, rng: np.random.Generator) -> None:
        self.scorer, self.rng = scorer, rng
        self.pool: list[int] = []
        self.best: list[int] = []

    @property
    def wiring(self) -> list[Column]:
        return [self.scorer.columns[wire] for wire in self.best]

    def offer(self, columns: Sequence[Column]) -> None:
        columns = self.scorer.stream.distinct(columns)
        copies = [Copied(column) for column in columns if column.holds_symbols]
        self.pool = list(dict.fromkeys([*self.pool, *self.scorer.wires([*columns, *copies])]))

    def improve(self, starts: Sequence[Sequence[Column]]) -> None:
        """Add and drop wires greedily, from the cheapest few of these wirings."""
        for start in sorted(map(self.scorer.wires, starts), key=self.scorer.cost)[:_LEADS]:
            pool = list(dict.fromkeys([*self.pool, *start, *self.best]))
            self._consider(grow_wiring(lambda w: -self.scorer.cost(w), pool, start, 0.0)[1])

    def pairs(self, columns: Sequence[Column]) -> list[Sequence[Column]]:
        """The best few pairs, each judged beside a wire that tells the first step from the rest."""
        (first,) = self.scorer.wires([Clock(2, False)])
        more = [first] * bool(self.scorer.stream.steps.max() < 3)
        pairs = combinations(self.scorer.wires(columns), 2)
        best = sorted(pairs, key=lambda pair: self.scorer.cost([*pair, *more]))[:_LEADS]
        return [[self.scorer.columns[wire] for wire in (*pair, *more)] for pair in best]

    def wander(self, method: str) -> None:
        """Swap wires too, and cross ridges, by tabu search or a genetic algorithm."""

        def scored(genome: tuple) -> tuple:
            cost = self.scorer.cost(genome[0][0])
            return genome, Score(cost, 0.0, cost, 0.0)

        odds = np.full(len(self.scorer.columns), 1e-9)
        alone = np.argsort([self.scorer.cost([wire]) for wire in self.pool], kind="stable")
        odds[np.array(self.pool)[alone]] = 1 / (10 + np.arange(len(alone)))
        space = Space([(1, 1)], (0, MOST_WIRES), (1, 3), odds)
        kept = [scored(((tuple(sorted(self.best)),),))]
        search = METHODS[method](space, "loss", _POPULATION, False, kept)
        for _ in range(_SEARCH_ROUNDS):
            search.take(list(map(scored, search.propose(2, self.rng))))
            self._consider(list(search.kept[0][0][0][0]))

    def _consider(self, wiring: list[int]) -> None:
        if self.scorer.cost(wiring) < self.scorer.cost(self.best):
            self.best = wiring
