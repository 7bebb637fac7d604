"""Finding the table of a steered head, by simulated annealing.

A table is scored by the nats needed to code the answers in order, from the rule that stops the
head and what it reads there, plus a price for each rule in use. Most changes ruin a table, and are
dropped after a few examples, so a core tries some hundred thousand a second.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.hashing import GOLDEN, scramble
from tallylm._kernels.jit import Deadline, inlined, int64, kernel, subroutine
from tallylm._runtime.parallel import map_shards
from tallylm.ramnet.programs.columns import BLANK
from tallylm.ramnet.programs.heads import (
    ALWAYS,
    FIELDS,
    LAST_BIT,
    LEAVE,
    LINK,
    LONGEST_START,
    LOST,
    MOST_STATES,
    NEXT,
    PASSES,
    READS,
    RULES_A_STATE,
    STACK,
    TESTED,
    VALUES,
    Machine,
    Rule,
    Steered,
    new_stack,
    steer,
)
from tallylm.ramnet.programs.links import STAY, Chain, Link, Offset
from tallylm.ramnet.programs.stream import TOKEN, Column, Stream

_RULE_NATS, _TEST_NATS, _VALUE_NATS = 3.0, 1.0, 2.0
_STACK_NATS = 2.0
_MARGIN = 12.0  # nats by which a table may fall behind before it is dropped
_CELLS = 128  # values that a rule tells apart
_DRAWS = 4096
_FIRST_WORK = 1_500_000  # moves of a head, in one run of the first heat
_HEATS = 3  # each with a third of the runs, and three times their work
_TEMPERATURES = 2.0, 4.0, 8.0
_BLANK_ROW = 1


class _Problem(NamedTuple):
    offsets: Array  # int64[examples + 1]
    step_offsets: Array  # int64[examples + 1]
    targets: Array  # int32[steps]
    priors: Array  # float64[steps]: the target's share of all targets
    link_prices: Array  # float64[links]
    key_prices: Array  # float64[keys]
    holds_symbols: Array  # bool[keys]
    link_draws: Array  # int64[_DRAWS]: rows, the cheap ones often
    key_draws: Array  # int64[_DRAWS]


class _Workspace(NamedTuple):
    positions: Array  # int32[steps]
    rules: Array  # int32[steps]
    weights: Array  # float64[LOST + 1, 3]: how often a rule's copy, cell or neither was right
    cells: Array  # int64[LOST + 1, _CELLS, 3]: the trial that wrote it, its symbol, its lead
    costs: Array  # float64[2, examples]: running totals of the trial, and of the table in hand
    saved: Array  # int64[2, LOST + 1, FIELDS]: the table in hand and the best, each with its start
    counters: Array  # uint64[3]: random state, trials, moves


class _Run(NamedTuple):
    cost: float
    start: Array
    rules: Array


def anneal(
    stream: Stream,
    links: Sequence[Link],
    keys: Sequence[Column],
    known: Sequence[Steered],
    runs: int,
    rng: np.random.Generator,
    deadline: Deadline,
) -> list[Steered]:
    """The best few heads of so many runs. Further runs go on from those that are `known`."""
    link_rows: list[Link] = list(dict.fromkeys([STAY, Offset(1), *links]))
    key_rows: list[Column] = list(dict.fromkeys([TOKEN, BLANK, *keys]))
    blank = Steered(Chain((Offset(1),)), ((Rule(None, ALWAYS, TOKEN, Offset(1), 0),),), 0.0)
    fresh, *resumed = (_Run(0.0, *head.encoded(link_rows, key_rows)) for head in (blank, *known))
    columns = [stream.table(link_rows), stream.table(key_rows)]
    prices = [np.array([column.full_price for column in rows]) for rows in (link_rows, key_rows)]
    prices[1][_BLANK_ROW] = 1.0
    problem = _Problem(
        stream.offsets,
        stream.step_offsets,
        stream.targets,
        np.bincount(stream.targets)[stream.targets] / len(stream.targets),
        prices[0],
        prices[1],
        np.array([key.holds_symbols for key in key_rows]),
        _draws(prices[0], rng),
        _draws(prices[1], rng),
    )

    def machine_of(run: _Run) -> Machine:
        return Machine(
            run.start.copy(), run.rules.copy(), columns[0], columns[1], new_stack(stream)
        )

    def went_on(job: tuple[_Run, int, int]) -> _Run:
        run, work, seed = job
        machine, space = machine_of(run), _workspace(stream)
        space.counters[0] = seed
        cost = _anneal(machine, problem, space, work, _TEMPERATURES[seed % len(_TEMPERATURES)])
        return _Run(cost, machine.start, machine.rules)

    field = [fresh] * runs
    for heat in deadline.cut(range(_HEATS)):
        field += resumed if heat == 1 else []
        jobs = [(run, _FIRST_WORK * 3**heat, int(rng.integers(2**62))) for run in field]
        by_cost = {round(run.cost, 3): run for run in map_shards(went_on, deadline.cut(jobs))}
        field = [by_cost[cost] for cost in sorted(by_cost)][: max(2, len(field) // 3)]
    field = [run._replace(start=_cheapest_start(run.start, columns[0], problem)) for run in field]
    return [_decoded(machine_of(run), problem, link_rows, key_rows, stream) for run in field]


def _cheapest_start(start: Array, links: Array, problem: _Problem) -> Array:
    """Two links that lead to the same places in every example, if they cost less.

    Annealing changes one link at a time, so it may keep a detour that holds only by chance.
    """
    edges = places = problem.offsets[:-1]
    for link in start:
        places = links[link, places]
    prices = np.append(0.0, problem.link_prices[1:] + 0.5)
    arrives = (links[:, links[:, edges]] == places).all(axis=2).T
    costs = np.where(arrives, prices[:, None] + prices, np.inf)
    pair = np.unravel_index(costs.argmin(), costs.shape)
    is_cheaper = costs[pair] < prices[start].sum() - 1e-9
    return np.pad(pair, (0, LONGEST_START - 2)) if is_cheaper else start


def _draws(prices: Array, rng: np.random.Generator) -> Array:
    odds = np.exp(-0.6 * prices.clip(max=9))
    return rng.choice(len(odds), _DRAWS, p=odds / odds.sum())


def _workspace(stream: Stream) -> _Workspace:
    return _Workspace(
        np.empty_like(stream.targets),
        np.empty_like(stream.targets),
        np.empty((LOST + 1, 3)),
        np.zeros((LOST + 1, _CELLS, 3), np.int64),
        np.zeros((2, len(stream.prompts))),
        np.zeros((2, LOST + 1, FIELDS), np.int64),
        np.zeros(3, np.uint64),
    )


def _decoded(
    machine: Machine,
    problem: _Problem,
    links: list[Link],
    keys: list[Column],
    stream: Stream,
) -> Steered:
    """Without the rules and states that are never used."""
    used = _used_rules(machine, problem, _workspace(stream))
    rows = [row for row in range(LOST) if used >> row & 1]
    numbers = {old: n for n, old in enumerate(dict.fromkeys(r // RULES_A_STATE for r in rows))}
    states: list[list[Rule]] = [[] for _ in numbers]
    for row in rows:
        tested, values, reads, link, state, stack = machine.rules[row].tolist()
        read = None if reads == PASSES else keys[reads]
        rule = Rule(keys[tested], values, read, links[link], numbers.get(state, 0), stack)
        states[numbers[row // RULES_A_STATE]].append(rule)
    closed = [(*rules[:-1], rules[-1]._replace(tested=None, values=ALWAYS)) for rules in states]
    tests = [rule.values for rules in closed for rule in rules[:-1]]
    nats = _RULE_NATS * len(rows) + sum(_TEST_NATS + _VALUE_NATS * v.bit_count() for v in tests)
    nats += _STACK_NATS * np.count_nonzero(machine.rules[rows, STACK])
    return Steered(Chain(tuple(links[row] for row in machine.start if row)), tuple(closed), nats)


@inlined
def _below(space: _Workspace, count: int) -> int:
    """A random whole number."""
    space.counters[0] += GOLDEN
    word = scramble(scramble(space.counters[0])) >> np.uint64(32)
    return int64(word * np.uint64(count) >> np.uint64(32))


@inlined
def _code(machine: Machine, problem: _Problem, space: _Workspace, step: int) -> float:
    """The probability of one target, from a mixture that then learns from it."""
    rule, target, prior = space.rules[step], problem.targets[step], problem.priors[step]
    if rule == LOST:
        return float(0.9 * prior)
    key, trial, weights = machine.rules[rule, READS], int64(space.counters[1]), space.weights[rule]
    value = machine.keys[key, space.positions[step]]
    cell = space.cells[rule, min(value, _CELLS - 1)]
    copied = weights[0] * (problem.holds_symbols[key] & (value == target))
    recalled = weights[1] * (prior if cell[0] != trial else cell[1] == target)
    guessed = weights[2] * prior
    if cell[0] != trial or cell[2] == 0:  # a running majority vote
        cell[0], cell[1], cell[2] = trial, target, 1
    else:
        cell[2] += 1 if cell[1] == target else -1
    total = copied + recalled + guessed
    probability = total / (weights[0] + weights[1] + weights[2])
    weights[0] += copied / total
    weights[1] += recalled / total
    weights[2] += guessed / total
    return float(probability)


@subroutine
def _trial(
    machine: Machine, problem: _Problem, space: _Workspace, slack: float
) -> tuple[float, int]:
    """The cost, or infinity once it is `slack` behind the table in hand; and the rules used."""
    space.counters[1] += np.uint64(1)
    for weights in space.weights:
        weights[0], weights[1], weights[2] = 0.3, 0.3, 0.15
    cost, used = 0.0, int64(0)
    for n in range(len(problem.offsets) - 1):
        first, stop = problem.step_offsets[n], problem.step_offsets[n + 1]
        left, right = problem.offsets[n], problem.offsets[n + 1] - 1
        moves, more = steer(machine, left, right, space.positions, space.rules, first, stop)
        space.counters[2] += np.uint64(moves + 2 * (stop - first) + 4)
        probability, used = 1.0, used | more
        for step in range(first, stop):
            probability *= _code(machine, problem, space, step)
            if probability < 1e-200:
                probability, cost = 1.0, cost - math.log(probability)
        cost -= math.log(probability)
        space.costs[0, n] = cost
        if cost > space.costs[1, n] + slack:
            return math.inf, used
    for link in machine.start:
        cost += problem.link_prices[link] + 0.5 if link else 0.0
    for row in range(LOST):
        if used >> row & 1:
            rule = machine.rules[row]
            cost += _RULE_NATS + problem.link_prices[rule[LINK]]
            cost += _STACK_NATS * (rule[STACK] != LEAVE)
            cost += problem.key_prices[rule[READS]] if rule[READS] != PASSES else 0.0
            values = rule[VALUES] if rule[VALUES] != ALWAYS else 0
            cost += _TEST_NATS + problem.key_prices[rule[TESTED]] if values else 0.0
            while values:
                cost, values = cost + _VALUE_NATS, values & values - 1
    return cost, used


@kernel
def _used_rules(machine: Machine, problem: _Problem, space: _Workspace) -> int:
    return _trial(machine, problem, space, math.inf)[1]


@subroutine
def _any_used(space: _Workspace, used: int) -> int:
    while True:
        row = _below(space, LOST)
        if used >> row & 1:
            return row


@subroutine
def _vary(rule: Array, field: int, problem: _Problem, space: _Workspace, used: int) -> None:
    if field == LINK:
        rule[LINK] = problem.link_draws[_below(space, _DRAWS)]
    elif field == NEXT:
        rule[NEXT] = _any_used(space, used) // RULES_A_STATE
    elif _below(space, 5):
        rule[READS] = PASSES if rule[READS] != PASSES else 0
    else:
        rule[READS] = _BLANK_ROW if _below(space, 2) else problem.key_draws[_below(space, _DRAWS)]


@subroutine
def _vary_some(rule: Array, problem: _Problem, space: _Workspace, used: int) -> None:
    fields = 1 + _below(space, 7)
    if not _below(space, 5):
        rule[STACK], fields = _below(space, 4), fields * _below(space, 2)
    for bit in range(3):
        if fields >> bit & 1:
            _vary(rule, READS + bit, problem, space, used)


@inlined
def _copy(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@subroutine
def _branch(rules: Array, row: int, problem: _Problem, space: _Workspace, used: int) -> int:
    """Lead a rule to a new state, which is much like its old one. Return the rules now in use."""
    for state in range(MOST_STATES):
        first, last = state * RULES_A_STATE, (state + 1) * RULES_A_STATE - 1
        if not used >> first & (1 << RULES_A_STATE) - 1:
            old, loops, tests = rules[row, NEXT], _below(space, 2), _below(space, 2)
            for slot in range(RULES_A_STATE):
                rule = rules[first + slot]
                _copy(rules[old * RULES_A_STATE + slot], rule)
                rule[NEXT] = state if loops and rule[NEXT] == old else rule[NEXT]
                rule[VALUES] = rule[VALUES] if tests or first + slot == last else 0
                used |= (rule[VALUES] != 0) << first + slot
            rules[row, NEXT] = state
            for varied in range(first, last + 1):
                if rules[varied, VALUES] and _below(space, 3):
                    _vary_some(rules[varied], problem, space, used)
            break
    return used


@subroutine
def _mutate(machine: Machine, problem: _Problem, space: _Workspace, used: int) -> int:
    rules, draw, row = machine.rules, _below(space, 100), _any_used(space, used)
    rule, first = rules[row], row - row % RULES_A_STATE
    position, is_test = _below(space, machine.keys.shape[1]), rule[VALUES] != ALWAYS
    if draw < 8:
        link = problem.link_draws[_below(space, _DRAWS)] if _below(space, 4) else 0
        machine.start[_below(space, LONGEST_START)] = link
    elif draw < 30:
        _vary_some(rule, problem, space, used)
    elif draw < 42:
        used = _branch(rules, row, problem, space, used)
        if _below(space, 2):
            _vary_some(rule, problem, space, used)
    elif draw < 65 and is_test:
        rule[VALUES] ^= 1 << min(machine.keys[rule[TESTED], position], LAST_BIT)
    elif draw < 67 and is_test:
        rule[VALUES] = 0
    elif draw < 69 and is_test:
        for field in range(READS, FIELDS):
            last = rules[first + RULES_A_STATE - 1]
            rule[field], last[field] = last[field], rule[field]
    elif draw < 71 and is_test:
        _copy(rule[READS:], rules[first + RULES_A_STATE - 1, READS:])
        rule[VALUES] = 0
    else:  # a test that is new, or takes an old one's place
        if draw >= 76 or not is_test:
            row = first + _below(space, RULES_A_STATE - 1)
            _copy(rule, rules[row])
            used |= 1 << row
            _vary_some(rules[row], problem, space, used)
            if not _below(space, 3):
                used = _branch(rules, row, problem, space, used)
        key = problem.key_draws[_below(space, _DRAWS)] if _below(space, 3) else 0
        rules[row, TESTED], rules[row, VALUES] = (
            key,
            1 << min(machine.keys[key, position], LAST_BIT),
        )
    return used


@subroutine
def _swap(machine: Machine, saved: Array, restores: bool) -> None:
    for row in range(LOST + 1):
        held = machine.rules[row] if row < LOST else machine.start
        for i in range(len(held)):
            if restores:
                held[i] = saved[row, i]
            else:
                saved[row, i] = held[i]


@kernel
def _anneal(
    machine: Machine, problem: _Problem, space: _Workspace, work: int, temperature: float
) -> float:
    """Leave the best table in `machine`, and return its cost."""
    cost, best, used = math.inf, math.inf, int64(1)
    while int64(space.counters[2]) < work:
        cooled = temperature * (1.05 - int64(space.counters[2]) / work)
        allowed = -cooled * math.log((1 + _below(space, 1 << 20)) / (1 << 20))
        changed, more = used, cost < math.inf
        while more:
            changed, more = _mutate(machine, problem, space, changed), _below(space, 3) == 0
        slack = allowed + _MARGIN if cost < math.inf else math.inf
        tried, changed = _trial(machine, problem, space, slack)
        space.counters[2] += np.uint64(20)
        if tried < cost + allowed:
            cost, used = tried, changed
            for row in range(LOST):
                if not used >> row & 1 and machine.rules[row, VALUES] != ALWAYS:
                    machine.rules[row, VALUES] = 0
            _copy(space.costs[0], space.costs[1])
            _swap(machine, space.saved[0], False)
            if cost < best:
                best = cost
                _swap(machine, space.saved[1], False)
        else:
            _swap(machine, space.saved[0], True)
    _swap(machine, space.saved[1], True)
    return best
