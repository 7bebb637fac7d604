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
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm.ramnet.programs.annealing import anneal
from tallylm.ramnet.programs.candidates import LEFT, RIGHT, TO_THE_END, Candidates
from tallylm.ramnet.programs.columns import Clock, Compared, Paired, Previous, Read, Recurrent
from tallylm.ramnet.programs.heads import Fetched, Head, Steered, StoppingRule, Walk
from tallylm.ramnet.programs.hopping import Hopping, Recalled
from tallylm.ramnet.programs.links import Chain
from tallylm.ramnet.programs.output import Copied, Scorer
from tallylm.ramnet.programs.program import Program
from tallylm.ramnet.programs.recurrence import trained
from tallylm.ramnet.programs.stream import TOKEN, Column, Ids, Stream
from tallylm.ramnet.programs.wiring import FIRST_STEP, Wiring, WiringSearch
from tallylm.ramnet.states import NO_OUTPUT

DEBUG = os.environ.get("GROW_DEBUG")


class _Effort(NamedTuple):
    """What one round may spend."""

    steps: int  # in its sample
    states: tuple[int, ...]  # a run of EM for each
    runs: int  # of annealing


_ROUNDS = (
    _Effort(1500, (2, 3, 4, 6, 12), 9),
    _Effort(4000, (2, 3, 4, 6, 8, 14, 20), 27),
    _Effort(4000, (2, 4, 6, 10, 16, 32, 40), 54),
    *[_Effort(6000, (3, 4, 6, 10, 20, 36, 48), 54)] * 5,
)
_SURE_ROUNDS = 3  # later ones run only while programs get better
_PROGRESS = 0.97
_SMALL_PROGRAM = 30  # nats; past it, the round goes on in the hope of a simpler one
_POSITIONS_A_STEP = 12  # at most, in a sample
_JUDGED_STEPS = 150_000
_HARD_SHARE = 0.2
_SHORT_SHARE, _MOST_MISSED = 0.75, 0.005
_PAIRED = 70  # of the cheapest plain heads
_ANNEALED_STEPS, _KEPT_HEADS = 450, 3
_MOST_INPUTS, _MOST_CARRIED, _CARRY_RUNS = 3, 10, 4
_SWEPT_A_STEP, _SHORT_ANSWER = 3, 8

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
    # Of a few set phrases, such as yes and no, either end tells the rest.
    varied = len(set(map(tuple, answers))) > len({tuple(answer[:1]) for answer in answers})
    ways = [False, True] if varied else [False]
    growers = [_Grower(prompts, answers, backwards, alphabetical, rng) for backwards in ways]
    best, began = None, time.monotonic()
    for number, effort in enumerate(_ROUNDS):
        before = best.cost if best else math.inf
        for found in _in_turns(grower.round(effort) for grower in growers):
            if DEBUG:
                print(
                    f" {time.monotonic() - began:.1f}:{found.cost:.0f}",
                    end="",
                )
            if not best or (not found.is_solved, found.cost) < (not best.is_solved, best.cost):
                best = found
            if (best.is_solved and best.cost < _SMALL_PROGRAM) or time.monotonic() > deadline:
                return best.program, float(1 - best.wrong.mean())
        assert best
        if best.is_solved or (number + 1 >= _SURE_ROUNDS and best.cost > _PROGRESS * before):
            break
    assert best
    return best.program, float(1 - best.wrong.mean())


def _in_turns(rounds: Iterable[Iterator[_Found]]) -> Iterator[_Found]:
    waiting = deque(rounds)
    while waiting:
        if found := next(first := waiting.popleft(), None):
            waiting.append(first)
            yield found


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
        self.has_hopped = False

    def round(self, effort: _Effort) -> Iterator[_Found]:
        """The best program so far, after each sort of part."""
        sample = self._stream(self._sample(self._shuffled(), effort.steps))
        candidates, search = Candidates(sample, self.alphabetical), WiringSearch(sample, self.rng)
        tokens = sample.distinct([Read(walk) for walk in candidates.walks()])
        search.offer([*candidates.step_columns(), *tokens, *candidates.views(_MAIN_HEADS)])
        search.improve([self.best.program.wiring if self.best else ()])
        heads = [part for wire in search.wiring for part in wire.parts() if isinstance(part, Head)]
        search.offer(candidates.views(heads))
        search.improve([search.wiring])
        yield self._judged(search.wiring)

        if self.best and self.best.wrong.any() and not (self.backwards or self.has_hopped):
            self.has_hopped = True
            if head := Hopping.fitted(self.prompts, self.answers):
                search.improve([[Copied(Recalled(head))]])
                self._judged([Copied(Recalled(head))])
                yield self._judged(search.wiring)

        short = self._stream(self._sample(self._shuffled(prefer_short=True), _ANNEALED_STEPS))
        found = anneal(
            short, candidates.links, candidates.keys, self.steered, effort.runs, self.rng
        )
        self.steered, starts = found[:_KEPT_HEADS], list[Wiring]()
        for head in self.steered:
            fetched = Fetched(rule := StoppingRule(head))
            search.offer([rule, fetched, Read(head)])
            starts += [(rule, fetched), *[(rule, Copied(fetched))] * fetched.holds_symbols]
        search.improve(starts)
        yield self._judged(search.wiring)

        search.improve(leads := search.pairs(tokens[:_PAIRED]))
        search.wander()
        yield self._judged(search.wiring)

        if self.steps.max() > 3:
            plain = [[Read(head)] for head in _MAIN_HEADS[:2]]
            search.improve(self._carries(effort, [search.wiring, *leads, *plain]))
            if any(isinstance(wire, Recurrent) for wire in search.wiring):  # it may read more now
                search.wander()
                search.improve(self._carries(effort, [search.wiring]))
        yield self._judged(search.wiring)

        if not self.backwards and np.median(self.steps) <= _SHORT_ANSWER:
            search.improve(self._sweeps(effort, candidates))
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

    def _carries(self, effort: _Effort, leads: Sequence[Wiring]) -> Iterator[Wiring]:
        """Wirings with a table that is swept along the steps, and reads what a lead reads."""
        stream = self._stream(self._sample(self._shuffled(prefer_short=True), 3 * effort.steps))
        sizes = [size for size in effort.states if size <= _MOST_CARRIED][:_CARRY_RUNS]
        for inputs in dict.fromkeys(map(_plain_inputs, leads)):
            if 0 < len(inputs) <= _MOST_INPUTS:
                table = Recurrent(inputs, "steps")
                if found := trained(table, stream, stream.targets, sizes, self.rng):
                    yield *inputs, found

    def _sweeps(self, effort: _Effort, candidates: Candidates) -> Iterator[Wiring]:
        """Wirings with a table that is swept over the prompt, to tell an answer's first symbol."""
        order = self.distinct[np.argsort(self.sizes[self.distinct], kind="stable")]
        count = np.searchsorted(self.sizes[order].cumsum(), _SWEPT_A_STEP * effort.steps)
        shortest = self._stream(order[: count + 1])
        mixed = self._stream(self._sample(self._shuffled(prefer_short=True), effort.steps // 2))
        sample = candidates.stream
        others = [
            k for k in candidates.keys if isinstance(k, Compared | Paired) or sample[k].max() < 4
        ]
        plans = [(TOKEN, "rightwards", effort.states, shortest)]
        plans += [(TOKEN, "leftwards", effort.states[:-2], shortest)]
        plans += [(key, "rightwards", (3,), mixed) for key in (TOKEN, *others)]
        for key, along, sizes, stream in plans:
            outputs = np.full(len(stream.tokens), NO_OUTPUT)
            outputs[stream.offsets[1:] - 1] = stream.targets[stream.step_offsets[:-1]]
            if found := trained(Recurrent((key,), along), stream, outputs, sizes, self.rng):
                yield (
                    Read(AT_THE_END if along == "rightwards" else Walk(Chain(())), found),
                    FIRST_STEP,
                )


def _plain_inputs(wiring: Wiring) -> tuple[Column, ...]:
    """What the wires read from the prompt."""
    columns = (wire.column if isinstance(wire, Copied) else wire for wire in wiring)
    return tuple(
        dict.fromkeys(c for c in columns if not isinstance(c, Previous | Clock | Recurrent))
    )
