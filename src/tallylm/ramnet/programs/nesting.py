"""A feed-forward table that is applied from the innermost brackets out.

It rests on one guess: a bracketed span is worth the answer that it would get as a prompt. So flat
examples fill some cells, which flatten deeper examples, which fill more. A span that is
never outermost gets its value from the examples in which it is the only unknown.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import Deadline
from tallylm.ramnet.programs.links import Stacked
from tallylm.ramnet.programs.stream import EDGE, NO_SYMBOL, Column, Ids, Stream, Words

_Span = tuple[int, ...]

# What each neuron reads of a span. The last that has a cell decides.
_VIEWS: dict[str, Callable[[Ids], _Span]] = {
    "nothing": lambda span: (),
    "its set of symbols": lambda span: tuple(sorted(set(span))),
    "its symbols in any order": lambda span: tuple(sorted(span)),
    "its symbols": tuple,
}
_ROUNDS = 4
_MOST_GUESSES = 16
_MOST_SYMBOLS = 5_000_000
_LONGEST_SPAN = 12
_NATS_A_CELL = 2.5
_SHOWN_CELLS = 6


@dataclass(frozen=True, eq=False)
class Reduced(Column):
    """At the first step, the value of the whole prompt."""

    brackets: Stacked
    neurons: tuple[dict[_Span, int], ...] = ()  # one for each of the first few views

    holds_symbols = True

    @property
    def price(self) -> float:
        return _NATS_A_CELL * sum(map(len, self.neurons))

    @classmethod
    def fitted(
        cls, brackets: Stacked, prompts: Sequence[Ids], answers: Sequence[Ids], deadline: Deadline
    ) -> Iterator["Reduced"]:
        """One that heeds the order within a span, and one that does not."""
        count = int(np.searchsorted(np.cumsum(list(map(len, prompts))), _MOST_SYMBOLS))
        pairs = [(p, a[0]) for p, a in zip(prompts[:count], answers, strict=False) if len(a) == 1]
        for views in deadline.cut([len(_VIEWS), len(_VIEWS) - 1] * (2 * len(pairs) > count)):
            table, spans = cls(brackets), list[tuple[_Span, int]]()
            for _ in deadline.cut(range(_ROUNDS)):
                seen = set(map(list(_VIEWS.values())[views - 1], (span for span, _ in spans)))
                lessons = (table._lesson(*pair, seen, views) for pair in pairs)
                spans = [lesson for lesson in lessons if lesson]
                table = table._refilled(spans, views)
            if any(table.neurons):
                yield table

    def write(self, stream: Stream) -> Array:
        values = np.full(len(stream.targets), EDGE)
        values[stream.step_offsets[:-1]] = [self._evaluated(p, {}) for p in stream.prompts]
        self._values.clear()  # or it would grow with every new prompt
        return values.clip(EDGE)

    def erase(self) -> None:
        for cells in (*self.neurons, self._values):
            cells.clear()

    def phrase(self, words: Words) -> str:
        return words.name("reduction", self)

    def definition(self, words: Words) -> list[str]:
        opens, closes = (" ".join(map(words.symbol, s)) for s in (self._opens, self._closes))
        lines = [f"{self.phrase(words)} replaces each span from {opens} to {closes} by its value"]
        for view, cells in zip(_VIEWS, self.neurons, strict=False):
            first = list(cells.items())[:_SHOWN_CELLS]
            shown = (" ".join([*map(words.symbol, at), "=", words.symbol(v)]) for at, v in first)
            lines += [f"  {len(cells):,} cells by {view}: {', '.join(shown)}"] * bool(cells)
        return lines

    @cached_property
    def _opens(self) -> set[int]:
        return set(self.brackets.pushes)

    @cached_property
    def _closes(self) -> set[int]:
        return set(self.brackets.pops)

    def _evaluated(self, prompt: Ids, guesses: dict[_Span, int]) -> int:
        def value_of(span: _Span) -> int:
            return guesses[span] if span in guesses else self._value(span)

        return value_of(self._outermost(prompt, value_of))

    def _lesson(
        self, prompt: Ids, answer: int, seen: set[_Span], views: int
    ) -> tuple[_Span, int] | None:
        """A span and its value: the outermost, or an unseen one that only one value would suit."""
        view, unseen = list(_VIEWS.values())[views - 1], list[_Span]()

        def noted(span: _Span) -> int:
            unseen.extend([span] * (view(span) not in seen))
            return self._value(span)

        outermost = self._outermost(prompt, noted)
        if not unseen:
            return outermost, answer
        if len(unseen) > 1 or len(self._answers) > _MOST_GUESSES:
            return None
        suited = [v for v in self._answers if self._evaluated(prompt, {unseen[0]: v}) == answer]
        return (unseen[0], suited[0]) if len(suited) == 1 else None

    @cached_property
    def _answers(self) -> list[int]:
        return sorted({value for cells in self.neurons for value in cells.values()})

    def _outermost(self, prompt: Ids, value_of: Callable[[_Span], int]) -> _Span:
        """The prompt with its inner spans reduced. An opener stays only if there are several."""
        stack: list[list[int]] = [[]]
        for position, symbol in enumerate(prompt, 1):
            if symbol in self._opens:
                stack.append([symbol] if len(self._opens) > 1 else [])
            elif symbol not in self._closes or len(stack) == 1:
                stack[-1].append(symbol)
            elif position == len(prompt) and not stack[0]:
                return tuple(stack[-1])
            else:
                value = value_of(tuple(stack.pop()))
                stack[-1].append(value)
        return tuple(stack[0])

    @cached_property
    def _values(self) -> dict[_Span, int]:
        return {}

    def _value(self, span: _Span) -> int:
        if (value := self._values.get(span)) is None:
            value = NO_SYMBOL
            for view, cells in zip(_VIEWS.values(), self.neurons, strict=False):
                value = cells.get(view(span), value)
            self._values[span] = value
        return value

    def _refilled(self, spans: list[tuple[_Span, int]], views: int) -> "Reduced":
        """Each neuron keeps only the cells that put the ones before it right."""
        table, counted = replace(self, neurons=()), Counter(spans)
        for view in list(_VIEWS.values())[:views]:
            votes: dict[_Span, Counter[int]] = defaultdict(Counter)
            right: Counter[_Span] = Counter()
            for (span, value), times in counted.items():
                if len(span) <= _LONGEST_SPAN:
                    votes[view(span)][value] += times
                    right[view(span)] += times * (table._value(span) == value)
            best = {address: tally.most_common(1)[0] for address, tally in votes.items()}
            cells = {at: value for at, (value, times) in best.items() if times > right[at]}
            table = replace(table, neurons=(*table.neurons, cells))
        return table
