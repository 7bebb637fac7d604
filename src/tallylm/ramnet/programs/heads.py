"""Heads: at each step of an answer, a head points at one position of the prompt.

A `Walk` follows one link on from where it last stood. A `Steered` head has a few states, and a
table that says by what it reads whether to stop and which link to take. So it can skip, stay,
turn back and start again. It also has a stack of positions, to put off or to come back to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm.ramnet.programs.links import STAY, Chain, Link
from tallylm.ramnet.programs.stream import TOKEN, AnyColumn, Column, Stream, Words

MOST_STATES, RULES_A_STATE, LONGEST_START = 8, 4, 3
LAST_BIT = 62  # a rule tests for a set of values, and takes all greater ones for this one
ALWAYS = -1
PASSES = -1  # in place of the key that a rule reads
TESTED, VALUES, READS, LINK, NEXT, STACK = range(FIELDS := 6)  # of a rule in `Machine.rules`
# Push the position; pop one and read there instead; after the move, trade places with the top.
LEAVE, PUSH, POP, SWAP = range(4)
LOST = MOST_STATES * RULES_A_STATE  # the rule of a head that passes for ever


class Head(Column):
    """A column with a position for each step."""

    def phrase(self, words: Words) -> str:
        return words.name("head", self)

    def _opening(self, start: Chain, words: Words) -> str:
        goes = f" and goes {start.phrase(words)}" if start.links else ""
        return f"{self.phrase(words)} starts at the left edge{goes}."


@dataclass(frozen=True)
class Walk(Head):
    start: Chain
    link: Link = STAY

    nats = 1.0

    def write(self, stream: Stream) -> Array:
        positions = np.empty(len(stream.targets), np.int32)
        start, link = _checked(stream, [self.start, self.link])
        _walk(link, start[stream.offsets[:-1]], stream.step_offsets, positions)
        return positions

    def definition(self, words: Words) -> list[str]:
        goes = f" After each step it goes {self.link.phrase(words)}." * (self.link != STAY)
        return [self._opening(self.start, words) + goes]


def _checked(stream: Stream, links: Sequence[Link]) -> Array:
    """Kernels trust a link to stay among the positions, which one from a file may not."""
    table = stream.table(links)
    inside = table.shape[1] == len(stream.tokens) > table.max() and table.min() >= 0
    if not (inside and all(isinstance(link, Link) for link in links)):
        raise ValueError("a head follows something that is no link")
    return table


@kernel
def _walk(link: Array, starts: Array, step_offsets: Array, positions: Array) -> None:
    for example in range(len(starts)):
        position = int64(starts[example])
        for step in range(step_offsets[example], step_offsets[example + 1]):
            positions[step] = position
            position = link[position]


class Rule(NamedTuple):
    """Applies if `tested` has one of `values`, a bit mask. With no `reads`, the head passes on."""

    tested: Column | None
    values: int
    reads: Column | None
    link: Link
    next_state: int
    stack: int = LEAVE


class Machine(NamedTuple):
    """A steered head as its kernel takes it. Links and keys are named by their rows."""

    start: Array  # int64[LONGEST_START]
    rules: Array  # int64[MOST_STATES * RULES_A_STATE, FIELDS]; a state's last rule always applies
    links: Array  # int32[links, positions]
    keys: Array  # int32[keys, positions]
    stack: Array  # int64[a power of 2]: a ring, whose oldest entries are lost


def new_stack(stream: Stream) -> Array:
    return np.zeros(2 << int(stream.lengths.max() + 2).bit_length(), np.int64)


@inlined
def steer(
    machine: Machine, left: int, right: int, positions: Array, rules: Array, first: int, stop: int
) -> tuple[int, int]:
    """Fill in where the head stops and by which rule. Return the moves made, and the rules used."""
    table, keys, links = machine.rules, machine.keys, machine.links
    position, state, moves, used = left, int64(0), int64(0), int64(0)
    stack, ring, depth = machine.stack, len(machine.stack) - 1, int64(0)
    for link in machine.start:
        position = links[link, position]
    for step in range(first, stop):
        patience = moves + 3 * (right - left) + 8
        while True:
            rule = state * RULES_A_STATE
            while not table[rule, VALUES] >> min(keys[table[rule, TESTED], position], LAST_BIT) & 1:
                rule += 1
            positions[step], rules[step] = position, rule
            moved, state = int64(links[table[rule, LINK], position]), table[rule, NEXT]
            if table[rule, STACK] != LEAVE:
                top = stack[depth - 1 & ring] if depth else right
                if table[rule, STACK] == PUSH:
                    stack[depth & ring], depth = position, depth + 1
                elif table[rule, STACK] == POP:
                    positions[step], depth = top, max(depth - 1, 0)
                else:
                    depth = max(depth, 1)
                    stack[depth - 1 & ring], moved = moved, top
            position = moved
            moves, used = moves + 1, used | 1 << rule
            if table[rule, READS] != PASSES:
                break
            if moves > patience:
                for rest in range(step, stop):
                    positions[rest], rules[rest] = right, LOST
                return moves, used
    return moves, used


@kernel
def _steer_all(
    machine: Machine, offsets: Array, step_offsets: Array, positions: Array, rules: Array
) -> None:
    for n in range(len(offsets) - 1):
        first, stop = step_offsets[n], step_offsets[n + 1]
        steer(machine, offsets[n], offsets[n + 1] - 1, positions, rules, first, stop)


@dataclass(frozen=True)
class Steered(Head):
    """In each state, the first rule that applies is taken. The last tests nothing."""

    start: Chain
    states: tuple[tuple[Rule, ...], ...]
    table_nats: float

    @property
    def price(self) -> float:
        return self.table_nats

    def rules(self) -> dict[int, Rule]:
        """By their rows in `Machine.rules`."""
        return {
            (state + 1) * RULES_A_STATE - len(rules) + number: rule
            for state, rules in enumerate(self.states)
            for number, rule in enumerate(rules)
        }

    def encoded(self, links: list[Link], keys: list[Column]) -> tuple[Array, Array]:
        """`Machine.start` and `Machine.rules`. What it needs is added to the two lists."""

        def row(column: AnyColumn, among: list[AnyColumn]) -> int:
            among += [column] * (column not in among)
            return among.index(column)

        start = [row(link, links) for link in (*self.start.links, *[STAY] * LONGEST_START)]
        table = np.zeros((LOST, FIELDS), np.int64)
        table[RULES_A_STATE - 1 :: RULES_A_STATE, VALUES] = ALWAYS
        for number, (tested, values, reads, link, state, stack) in self.rules().items():
            read = row(reads, keys) if reads else PASSES
            table[number] = row(tested or TOKEN, keys), values, read, row(link, links), state, stack
        return np.array(start[:LONGEST_START]), table

    def run(self, stream: Stream) -> tuple[Array, Array]:
        """For each step, the position where it stops and the rule that stops it."""
        links: list[Link] = [STAY]
        keys: list[Column] = [TOKEN]
        start, table = self.encoded(links, keys)
        machine = Machine(
            start, table, _checked(stream, links), stream.table(keys), new_stack(stream)
        )
        positions, rules = np.empty((2, len(stream.targets)), np.int32)
        _steer_all(machine, stream.offsets, stream.step_offsets, positions, rules)
        return positions, rules

    def write(self, stream: Stream) -> Array:
        return self.run(stream)[0]

    def definition(self, words: Words) -> list[str]:
        lines = [self._opening(self.start, words)]
        for number, (tested, values, reads, link, state, stack) in self.rules().items():
            condition = "always" if len(self.states[number // RULES_A_STATE]) == 1 else "else"
            if tested:
                condition = f"if {tested.phrase(words)} is {_value_set(tested, values, words)}"
            acts = ["push this position"] * (stack == PUSH) + ["pop a position"] * (stack == POP)
            acts += [f"read {reads.phrase(words)}{' there' * (stack == POP)}"] if reads else []
            acts += [f"go {link.phrase(words)}"] * (link != STAY)
            acts += ["trade places with the top of the stack"] * (stack == SWAP)
            acts += [f"turn to {_letter(state)}"] * (state != number // RULES_A_STATE)
            lines.append(f"  {self.rule_name(number)}: {condition}: {'; '.join(acts) or 'wait'}")
        return lines

    def rule_name(self, number: int) -> str:
        if number == LOST:
            return "none"
        state, slot = divmod(number, RULES_A_STATE)
        return f"{_letter(state)}{slot + 1 - RULES_A_STATE + len(self.states[state])}"

    def _restored(self) -> None:
        vars(self)["states"] = tuple(tuple(Rule(*rule) for rule in rules) for rules in self.states)
        sound = 0 < len(self.states) <= MOST_STATES and all(
            0 < len(rules) <= RULES_A_STATE
            and rules[-1].values == ALWAYS
            and all(0 <= rule.next_state < len(self.states) for rule in rules)
            for rules in self.states
        )
        if not sound:
            raise ValueError("a head's table leads to a state that it lacks")


def _letter(state: int) -> str:
    return chr(ord("A") + state)


def _value_set(key: Column, values: int, words: Words) -> str:
    listed = [words.value(key, n) for n in range(LAST_BIT) if values >> n & 1]
    return " or ".join(listed + ["a rare value"] * (values >> LAST_BIT & 1))


@dataclass(frozen=True)
class StoppingRule(Column):
    """Which rule stopped a steered head."""

    head: Steered

    nats = 0.5

    def write(self, stream: Stream) -> Array:
        return self.head.run(stream)[1]

    def phrase(self, words: Words) -> str:
        return f"the rule of {self.head.phrase(words)}"

    def spelled(self, number: int, words: Words) -> str:
        return self.head.rule_name(number)


@dataclass(frozen=True)
class Fetched(Column):
    """What that rule reads."""

    stopped_by: StoppingRule

    nats = 0.5

    @property
    def holds_symbols(self) -> bool:
        rules = self.stopped_by.head.rules().values()
        return all(rule.reads.holds_symbols for rule in rules if rule.reads)

    def write(self, stream: Stream) -> Array:
        head, stopped_by = self.stopped_by.head, stream[self.stopped_by]
        values = np.zeros_like(stopped_by)
        for number, rule in head.rules().items():
            if rule.reads:
                values[stopped_by == number] = stream[rule.reads][
                    stream[head][stopped_by == number]
                ]
        return values

    def phrase(self, words: Words) -> str:
        return f"what {self.stopped_by.head.phrase(words)} reads"
