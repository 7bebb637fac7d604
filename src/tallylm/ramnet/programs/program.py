"""A grown program: its output tables, and through their wires every part below them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, spans
from tallylm.ramnet.parts import Part
from tallylm.ramnet.programs.columns import Previous
from tallylm.ramnet.programs.heads import Head
from tallylm.ramnet.programs.output import Copied, OutputTables, Scorer
from tallylm.ramnet.programs.stream import EDGE, NO_SYMBOL, Column, Ids, Stream, Words

_STEPS_AT_ONCE = 1 << 22
_MOST_STEPS = 1 << 18  # in one answer
# Times the longest answer that training suggests. Only a sound program gets the second.
_STRETCHES = 1.5, 16
_SOUND = 0.9  # the share of its examples that it gets right


class Form(NamedTuple):
    """A way to write answers that may be easier than the way they were given."""

    backwards: bool = False
    ending: int = NO_SYMBOL  # a separator that follows the last item of a list, like the others

    def written(self, answer: Ids) -> Ids:
        ended = [*answer, self.ending] if answer and self.ending != NO_SYMBOL else answer
        return ended[::-1] if self.backwards else ended

    def as_given(self, steps: list[int]) -> list[int]:
        ordered = steps[::-1] if self.backwards else steps
        return ordered if self.ending == NO_SYMBOL else ordered[:-1]

    def describe(self, words: Words) -> list[str]:
        if self.ending != NO_SYMBOL:
            return [f"The answer is written with one more {words.symbol(self.ending)} at its end."]
        return ["The answer is written from its last symbol to its first."] * self.backwards


class Program(Part):
    """Maps rows of symbol numbers to others.

    Args:
        stream: The examples to write the tables from.
        wiring: What the output neurons read.
        form: How the stream's answers are written.
    """

    share_right = 0.0  # of its examples; `grow` measures it for the program that it returns

    def __init__(self, stream: Stream, wiring: Sequence[Column], form: Form) -> None:
        self.form = form
        self.most_steps = int(np.diff(stream.step_offsets).max())
        self.most_positions = int(np.diff(stream.offsets).max())
        offers = [wire for wire in wiring if isinstance(wire, Copied)]
        address = [wire for wire in wiring if wire not in offers]
        self.output = OutputTables(stream, _by_importance(stream, address, offers), offers)

    @property
    def wiring(self) -> tuple[Column, ...]:
        return *self.output.address, *self.output.offers

    def parts(self) -> list[Column]:
        return list(dict.fromkeys(part for wire in self.wiring for part in wire.parts()))

    def wrong(self, stream: Stream) -> Array:
        """A mask of the examples of a training stream that it gets wrong."""
        missed = self._symbols(stream.table(self.wiring)) != stream.targets
        return np.bincount(stream.step_example, missed, len(stream.prompts)) > 0

    def answers(self, prompts: Sequence[Ids], ranks: Array | None) -> list[Ids | None]:
        """None where a cell is empty, or the answer does not end. `ranks` is `Stream`'s."""
        answers: list[Ids | None] = [None] * len(prompts)
        waiting = list(range(len(prompts)))
        for stretch in _STRETCHES[: 1 + (self.share_right > _SOUND)]:
            sizes = np.array([max(1, (len(prompts[n]) + 2) / self.most_positions) for n in waiting])
            steps = (stretch * self.most_steps * sizes + 8).clip(max=_MOST_STEPS).astype(int)
            endless = []
            for start, stop in spans(len(waiting), max(1, _STEPS_AT_ONCE // steps.max(initial=1))):
                stream = Stream([prompts[n] for n in waiting[start:stop]], steps[start:stop], ranks)
                rows = np.split(self._written(stream), stream.step_offsets[1:-1])
                for n, row in zip(waiting[start:stop], rows, strict=True):
                    if not len(ends := np.flatnonzero(row <= EDGE)):
                        endless.append(n)
                    elif row[ends[0]] == EDGE:
                        answers[n] = self.form.as_given(row[: ends[0]].tolist())
            waiting = endless
        return answers

    def trace(self, prompt: Ids, ranks: Array | None, words: Words) -> dict[str, list[int]]:
        """Where each head points for each symbol of the answer, and for its end."""
        (answer,) = self.answers([prompt], ranks)
        stream, trace = Stream([prompt], [len(self.form.written(answer or ())) + 1], ranks), {}
        for head in self.parts():
            if isinstance(head, Head):
                found = np.where(stream[head] > len(prompt), NO_SYMBOL, stream[head] - 1).tolist()
                trace[head.phrase(words)] = self.form.as_given(found[:-1]) + found[-1:]
        return trace

    def describe(self, words: Words) -> list[str]:
        lines = [line for part in self.parts() for line in part.definition(words)]
        return [*self.form.describe(words), *lines, *self.output.describe(words)]

    def _restored(self) -> None:
        self.form = Form(*self.form)

    def _symbols(self, values: Array) -> Array:
        return self.output.symbols(*np.split(values, [len(self.output.address)]))

    def _written(self, stream: Stream) -> Array:
        """The symbol at every step. They are found in turn only if the wiring reads them back."""
        values = stream.table(self.wiring)
        fed_back = {
            row: part.back
            for row, wire in enumerate(self.wiring)
            for part in wire.parts()
            if isinstance(part, Previous)
        }
        if not fed_back:
            return self._symbols(values)
        written = np.zeros_like(stream.targets)
        rows, stops = stream.step_offsets[:-1], stream.step_offsets[1:]
        for step in range(_MOST_STEPS):
            if not len(rows):
                break
            for row, back in fed_back.items():
                values[row, rows] = written[rows - back] if step >= back else EDGE
            written[rows] = self._symbols(values[:, rows])
            going = (written[rows] > EDGE) & (rows + 1 < stops)
            rows, stops = rows[going] + 1, stops[going]
        return written


def _by_importance(stream: Stream, address: list[Column], offers: Sequence[Column]) -> list[Column]:
    """An empty cell falls back on a shorter address, so the wire that matters least goes last."""
    if len(address) < 2:
        return address
    scorer = Scorer(stream)
    kept, offered, dropped = scorer.wires(address), scorer.wires(offers), []
    while kept:
        least = min(kept, key=lambda wire: scorer.cost([w for w in kept if w != wire] + offered))
        kept.remove(least)
        dropped.append(scorer.columns[least])
    return dropped[::-1]
