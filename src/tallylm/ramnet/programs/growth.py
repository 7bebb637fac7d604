"""Growing a program from examples, by minimum description length.

Each round draws a sample, with some of the examples that the best program so far gets wrong. It
tries each sort of part, the cheapest first, and after each it searches for the output's wiring:

1. plain heads, and every key as they see it;
2. a head that hops over records, or a table that reduces brackets, if the prompts have any;
3. steered heads, found by annealing;
4. pairs of plain heads, since two may help only together;
5. recurrent tables along the answer and over the prompt, found by expectation-maximisation.

Answers are tried in a few forms, since some are easier to write from the end. Growth stops when a
program is right on all examples, and would be on the longest without having seen them.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import Deadline
from tallylm.ramnet.programs.annealing import anneal
from tallylm.ramnet.programs.candidates import LEFT, RIGHT, TO_THE_END, Candidates, list_separators
from tallylm.ramnet.programs.columns import STEP, Clock, Paired, Previous, Read, Recurrent
from tallylm.ramnet.programs.heads import Fetched, Head, Steered, StoppingRule, Walk
from tallylm.ramnet.programs.hopping import Hopping, Recalled
from tallylm.ramnet.programs.links import STAY, Chain, Seek
from tallylm.ramnet.programs.nesting import Reduced
from tallylm.ramnet.programs.output import Copied, Scorer
from tallylm.ramnet.programs.program import Form, Program
from tallylm.ramnet.programs.recurrence import TableFitter
from tallylm.ramnet.programs.stream import TOKEN, Column, Ids, Stream
from tallylm.ramnet.programs.wiring import FIRST_STEP, Wiring, WiringSearch
from tallylm.ramnet.states import NO_OUTPUT


class _Effort(NamedTuple):
    """What one round may spend."""

    steps: int  # in its sample
    states: tuple[int, ...]  # of the short runs of EM
    runs: int  # of annealing
    large_table: int = 0  # the states of one long run of EM


_ROUNDS = (
    _Effort(1500, (2, 3, 4, 6, 12), 9),
    _Effort(4000, (2, 3, 4, 6, 8, 14, 20), 27),
    *[_Effort(5000, (3, 4, 6, 10, 20), 54, 64), _Effort(5000, (2, 4, 6, 10, 20), 54)] * 3,
)
_SURE_ROUNDS = 3  # later ones run only while programs get cheaper
_PROGRESS = 0.97
_SMALL_PROGRAM = 30  # nats; past it, the round goes on in the hope of a simpler one
_JUDGED_STEPS = 250_000
_POSITIONS_A_STEP = 12  # at most, in a sample
_FEWEST_SAMPLED = 8
_HARD_SHARE = 0.2
_SHORT_SHARE, _MOST_MISSED = 0.75, 0.005
_PAIRED = 70  # of the cheapest plain heads
_ANNEALED_STEPS, _KEPT_HEADS = 450, 3
_MOST_INPUTS, _MOST_CARRIED, _CARRY_RUNS = 3, 10, 4
_SHORT_ANSWER = 8  # steps; one state at the end of a sweep cannot tell a longer one
_NARROW = 4  # values of a key
_REFINING_STEPS = 10_000
_LARGE_POSITIONS = 35_000

_AT_THE_START, _AT_THE_END = Walk(Chain(())), Walk(Chain((TO_THE_END,)))
_FORWARDS, _BACKWARDS = Walk(Chain((RIGHT,)), RIGHT), Walk(Chain((TO_THE_END, LEFT)), LEFT)


class _Found(NamedTuple):
    is_open: bool  # whether a program has yet to be found that is right throughout
    cost: float
    program: Program
    wrong: Array  # bool[examples]


class _Examples:
    """Prompts and answers, and the samples that the search draws from them."""

    def __init__(self, prompts: Sequence[Ids], answers: Sequence[Ids], form: Form) -> None:
        self.prompts, self.answers, self.form = prompts, list(map(form.written, answers)), form
        self.steps = np.array([len(answer) + 1 for answer in self.answers])
        self.sizes = np.array([len(prompt) + 2 for prompt in prompts])
        pairs = zip(map(tuple, prompts), map(tuple, answers), strict=True)
        self.distinct = np.array(list({pair: n for n, pair in enumerate(pairs)}.values()))

    def stream(self, examples: Array) -> Stream:
        chosen = examples.tolist()
        return Stream.of([self.prompts[n] for n in chosen], [self.answers[n] for n in chosen])

    def first(self, order: Array, steps: int) -> Array:
        loads = np.maximum(self.steps, self.sizes / _POSITIONS_A_STEP)[order]
        return order[: max(np.searchsorted(loads.cumsum(), steps), _FEWEST_SAMPLED)]

    def shortest(self, positions: int) -> Stream:
        order = self.distinct[np.argsort(self.sizes[self.distinct], kind="stable")]
        return self.stream(order[: np.searchsorted(self.sizes[order].cumsum(), positions) + 1])


def grow(
    prompts: Sequence[Ids], answers: Sequence[Ids], alphabetical: Ids, seed: int, deadline: Deadline
) -> Program:
    """The best program found. `alphabetical` lists the symbols in the order of their names."""
    rng = np.random.default_rng(seed)
    growers = {
        form: _Grower(_Examples(prompts, answers, form), alphabetical, rng, deadline)
        for form in _forms(answers)
    }
    found = _search(list(growers.values()), deadline).program
    everything = growers[found.form].examples.stream(np.arange(len(prompts)))
    program = Program(everything, found.wiring, found.form)
    program.share_right = float(1 - program.wrong(everything).mean())
    return program


def _forms(answers: Sequence[Ids]) -> Iterator[Form]:
    yield Form()
    # Of a few set phrases, such as yes and no, the first symbol tells the rest.
    if len(set(map(tuple, answers))) > len({tuple(answer[:1]) for answer in answers}):
        yield Form(backwards=True)
        yield from (Form(ending=symbol) for symbol in list_separators(answers))


def _search(growers: Sequence["_Grower"], deadline: Deadline) -> _Found:
    best = growers[0].best
    for number, effort in enumerate(_ROUNDS, 1):
        before = best.cost
        for found in _in_turns(grower.round(effort) for grower in growers):
            best = min(best, found, key=lambda each: each[:2])
            if (not best.is_open and best.cost < _SMALL_PROGRAM) or deadline.has_passed:
                return best
        if not best.is_open or (number >= _SURE_ROUNDS and best.cost > _PROGRESS * before):
            break
    return best


def _in_turns(rounds: Iterable[Iterator[_Found]]) -> Iterator[_Found]:
    waiting = deque(rounds)
    while waiting:
        if found := next(first := waiting.popleft(), None):
            waiting.append(first)
            yield found


class _Grower:
    """The search for programs that write answers in one form."""

    def __init__(
        self,
        examples: _Examples,
        alphabetical: Ids,
        rng: np.random.Generator,
        deadline: Deadline,
    ) -> None:
        self.examples, self.form, self.alphabetical = examples, examples.form, alphabetical
        self.rng, self.deadline = rng, deadline
        self.judged = examples.first(rng.permutation(len(examples.prompts)), _JUDGED_STEPS)
        self.judge = Scorer(examples.stream(self.judged))
        self.steered: list[Steered] = []
        self.is_first_round = True
        # The first guess is the commonest symbol at each step.
        self.best = self._found([STEP], self.judge.cost(self.judge.wires([STEP])))

    def round(self, effort: _Effort) -> Iterator[_Found]:
        """The best program so far, after each sort of part."""
        sample = self._sample(effort.steps)
        candidates, search = Candidates(sample, self.alphabetical), WiringSearch(sample, self.rng)
        walks = candidates.walks()
        tokens = sample.distinct([Read(walk) for walk in walks])
        yield self._try_plain_heads(candidates, search, tokens)

        if self.is_first_round and self.best.is_open and self.form == Form():
            for offer in map(Copied, self._whole_answers(candidates)):
                yield self._try_alone_first(search, [offer])
        self.is_first_round = False

        yield self._try(search, self._steered(effort, candidates, search))

        search.improve(pairs := search.pairs(tokens[:_PAIRED]))
        search.wander()
        yield self._judge(search.wiring)

        if self.examples.steps.max() > 3:
            yield self._try_carries(effort, search, pairs)
        if self.form == Form() and np.median(self.examples.steps) <= _SHORT_ANSWER:
            yield from self._try_sweeps(effort, candidates, search, walks)

    def _try(self, search: WiringSearch, starts: Iterable[Wiring]) -> _Found:
        search.improve(starts)
        return self._judge(search.wiring)

    def _try_alone_first(self, search: WiringSearch, wiring: Wiring) -> _Found:
        """A large part may pay for itself on all the examples, and not on the sample."""
        self._judge(wiring)
        return self._try(search, [wiring])

    def _try_plain_heads(
        self, candidates: Candidates, search: WiringSearch, tokens: Sequence[Column]
    ) -> _Found:
        views = candidates.views([_FORWARDS, _BACKWARDS, _AT_THE_END])
        search.offer([*candidates.step_columns(), *tokens, *views])
        search.improve([() if self.is_first_round else self.best.program.wiring])
        heads = [part for wire in search.wiring for part in wire.parts() if isinstance(part, Head)]
        search.offer(candidates.views(heads))
        return self._try(search, [search.wiring])

    def _try_carries(self, effort: _Effort, search: WiringSearch, pairs: list[Wiring]) -> _Found:
        leads = [search.wiring, *pairs, [Read(_FORWARDS)], [Read(_BACKWARDS)]]
        search.improve(self._carries(effort, leads))
        if any(isinstance(wire, Recurrent) for wire in search.wiring):  # it may read more now
            search.wander()
            search.improve(self._carries(effort, [search.wiring]))
        return self._judge(search.wiring)

    def _try_sweeps(
        self, effort: _Effort, candidates: Candidates, search: WiringSearch, walks: Sequence[Walk]
    ) -> Iterator[_Found]:
        """Small tables; then numerals, also of where those change state; then a large table."""
        sweeps = {_read_after(table): table for table in self._sweeps(effort, candidates)}
        yield self._try(search, sweeps)
        tables = self._refined([sweeps[tuple(wiring)] for wiring in search.leads(sweeps)])
        search.improve(map(_read_after, tables))
        search.offer(candidates.views(flags := _first_in_each_state(tables)))
        still = [*flags, *(walk for walk in walks if walk.link == STAY)]
        numbers = [Read(head, number) for head in still for number in candidates.numbers]
        yield self._try(search, search.numerals(numbers))
        if effort.large_table and self.best.is_open:
            for table in self._large_sweeps(effort.large_table):
                yield self._try_alone_first(search, _read_after(table))

    def _sample(self, steps: int, prefers_short: bool = False) -> Stream:
        """Distinct examples at random, with a fair share of those that are still wrong."""
        examples, wrong = self.examples, np.zeros(len(self.examples.prompts), np.bool_)
        wrong[self.judged] = self.best.wrong
        wrong, times = wrong[examples.distinct], self.rng.exponential(size=len(examples.distinct))
        times[wrong] *= min(1, wrong.mean() / _HARD_SHARE)
        if prefers_short:
            times *= (examples.sizes + examples.steps)[examples.distinct] ** 3.0
        return examples.stream(examples.first(examples.distinct[np.argsort(times)], steps))

    def _judge(self, wiring: Wiring) -> _Found:
        """A wiring is kept if it is the cheapest on far more examples than it was found on."""
        if (cost := self.judge.cost(self.judge.wires(wiring))) < self.best.cost:
            self.best = min(self.best, self._found(wiring, cost), key=lambda each: each[:2])
        return self.best

    def _found(self, wiring: Wiring, cost: float) -> _Found:
        program = Program(self.judge.stream, wiring, self.form)
        wrong = program.wrong(self.judge.stream)
        return _Found(bool(wrong.any()) or not self._extrapolates(wiring), cost, program, wrong)

    def _extrapolates(self, wiring: Wiring) -> bool:
        order = self.judged[np.argsort(self.examples.sizes[self.judged], kind="stable")]
        short, long = np.split(order, [math.floor(_SHORT_SHARE * len(order))])
        program = Program(self.examples.stream(short if len(short) else long), wiring, self.form)
        return bool(program.wrong(self.examples.stream(long)).mean() <= _MOST_MISSED)

    def _whole_answers(self, candidates: Candidates) -> Iterator[Column]:
        """Parts that are filled from all the examples, and offer an answer of their own."""
        prompts, answers = self.examples.prompts, self.examples.answers
        if head := Hopping.fitted(prompts, answers, self.deadline):
            yield Recalled(head)
        if candidates.brackets.pops:
            yield from Reduced.fitted(candidates.brackets, prompts, answers, self.deadline)

    def _steered(
        self, effort: _Effort, candidates: Candidates, search: WiringSearch
    ) -> Iterator[Wiring]:
        stream, links, keys = self._sample(_ANNEALED_STEPS, True), candidates.links, candidates.keys
        self.steered = anneal(
            stream, links, keys, self.steered, effort.runs, self.rng, self.deadline
        )[:_KEPT_HEADS]
        for head in self.steered:
            fetched = Fetched(rule := StoppingRule(head))
            search.offer([rule, fetched, Read(head)])
            yield rule, fetched
            if fetched.holds_symbols:
                yield rule, Copied(fetched)

    def _carries(self, effort: _Effort, leads: Sequence[Wiring]) -> Iterator[Wiring]:
        """Wirings with a table that is swept along the steps, and reads what a lead reads."""
        stream = self._sample(3 * effort.steps, True)
        sizes = [size for size in effort.states if size <= _MOST_CARRIED][:_CARRY_RUNS]
        for inputs in self.deadline.cut(dict.fromkeys(map(_plain_inputs, leads))):
            if 0 < len(inputs) <= _MOST_INPUTS:
                fitter = TableFitter(Recurrent(inputs, "steps"), stream, stream.targets, self.rng)
                yield from ((*inputs, table) for table in fitter.best_of(sizes))

    def _sweeps(self, effort: _Effort, candidates: Candidates) -> Iterator[Recurrent]:
        """Tables that are swept over the prompt, to tell an answer's first symbol."""
        shortest = self.examples.shortest(3 * effort.steps)
        mixed, sample = self._sample(effort.steps // 2, True), candidates.stream
        narrow = [k for k in candidates.keys if isinstance(k, Paired) or sample[k].max() < _NARROW]
        plans = [(Recurrent((TOKEN,), "rightwards"), effort.states, shortest)]
        plans += [(Recurrent((TOKEN,), "leftwards"), effort.states[:-1], shortest)]
        keys = dict.fromkeys([TOKEN, *narrow])
        plans += [(Recurrent((key,), "rightwards"), (2, 3), mixed) for key in keys]
        for table, sizes, stream in self.deadline.cut(plans):
            yield from self._sweeper(table, stream).best_of(sizes)

    def _refined(self, sweeps: Sequence[Recurrent]) -> list[Recurrent]:
        """The small ones, filled again from more examples."""
        small = [table for table in sweeps if len(table.moves[0]) <= _MOST_CARRIED]
        stream = self._sample(_REFINING_STEPS, True) if small and self.best.is_open else None
        return [new for old in small if stream for new in self._sweeper(old, stream).refined()]

    def _large_sweeps(self, size: int) -> Iterator[Recurrent]:
        blank, shortest = Recurrent((TOKEN,), "rightwards"), self.examples.shortest
        for table in self._sweeper(blank, shortest(_LARGE_POSITIONS)).large(size, self.deadline):
            yield table
            if 0 < self.best.wrong.mean() < _HARD_SHARE:
                yield from self._sweeper(table, shortest(6 * _LARGE_POSITIONS)).refined()

    def _sweeper(self, table: Recurrent, stream: Stream) -> TableFitter:
        outputs = np.full(len(stream.tokens), NO_OUTPUT)
        outputs[stream.offsets[1:] - 1] = stream.targets[stream.step_offsets[:-1]]
        return TableFitter(table, stream, outputs, self.rng)


def _read_after(sweep: Recurrent) -> tuple[Column, ...]:
    return Read(_AT_THE_END if sweep.along == "rightwards" else _AT_THE_START, sweep), FIRST_STEP


def _first_in_each_state(sweeps: Iterable[Recurrent]) -> list[Column]:
    """Heads that point at the position that first leads a small table to a state."""
    return [
        Walk(Chain((Seek(state, True, Read(RIGHT, table)),)))
        for table in sweeps
        if table.along == "rightwards" and len(table.moves[0]) <= _NARROW
        for state in range(len(table.moves[0]))
    ]


def _plain_inputs(wiring: Wiring) -> tuple[Column, ...]:
    """What the wires read from the prompt."""
    columns = (wire.column if isinstance(wire, Copied) else wire for wire in wiring)
    plain = (column for column in columns if not isinstance(column, Previous | Clock | Recurrent))
    return tuple(dict.fromkeys(plain))
