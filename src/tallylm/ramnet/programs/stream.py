"""The residual stream of a grown RAM Transformer, and the base of the parts that write to it.

The stream is a set of columns of small whole numbers. A part reads some columns and writes a fresh
one, which is an XOR residual into bits that are still zero, so nothing ever has to be cancelled.
A column has a row for each *position* of the prompts, or for each *step* of the answers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, TypeVar

import numpy as np

from tallylm._base.arrays import Array, offsets_of
from tallylm.ramnet.parts import Part

EDGE = 0
"""The symbol on both sides of a prompt. It also ends an answer, so copying it stops."""
NO_SYMBOL = -1

Ids = Sequence[int]
AnyColumn = TypeVar("AnyColumn", bound="Column")


class Column(Part):
    """A part and the column that it writes. Subclasses are frozen dataclasses."""

    nats: ClassVar[float] = 2.0
    """What it takes to describe the part, given the columns that it reads."""

    def write(self, stream: "Stream") -> Array:
        raise NotImplementedError

    def phrase(self, words: "Words") -> str:
        """What it holds, for a reader."""
        raise NotImplementedError

    def definition(self, words: "Words") -> list[str]:
        """More lines, for a part that `phrase` only names."""
        return []

    def spelled(self, number: int, words: "Words") -> str:
        """One of its values, unless they are symbols."""
        return str(number)

    @property
    def holds_symbols(self) -> bool:
        """Whether its numbers are symbols, which an answer can copy."""
        return False

    @property
    def price(self) -> float:
        return self.nats

    def parts(self) -> list["Column"]:
        """All that it depends on, each after its own inputs, and last itself."""
        return self._parts

    @cached_property
    def _parts(self) -> list["Column"]:
        inputs = (column.parts() for column in _columns_in(list(self._state().values())))
        return list(dict.fromkeys([*chain.from_iterable(inputs), self]))

    @property
    def full_price(self) -> float:
        return sum(part.price for part in self._parts)


def _columns_in(value: Any) -> Iterator[Column]:
    if isinstance(value, Column):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _columns_in(member)


class Words:
    """Spells symbols, and numbers the parts of one program."""

    def __init__(self, symbols: Sequence[Any]) -> None:
        self.symbols = symbols
        self.numbered: dict[str, list[Column]] = {}

    def symbol(self, number: int) -> str:
        return "the edge" if number == EDGE else repr(self.symbols[number])

    def name(self, noun: str, part: Column) -> str:
        parts = self.numbered.setdefault(noun, [])
        parts += [part] * (part not in parts)
        return f"{noun} {parts.index(part) + 1}"

    def value(self, column: Column, number: int) -> str:
        return self.symbol(number) if column.holds_symbols else column.spelled(number, self)


class Stream:
    """Some examples, and every column that has been asked of them: `stream[column]`.

    Args:
        prompts: Rows of symbol numbers, from 1.
        steps: How many steps each answer has.
        ranks: Each symbol's alphabetical rank, if some were not seen in training.
    """

    def __init__(
        self, prompts: Sequence[Ids], steps: Ids | Array, ranks: Array | None = None
    ) -> None:
        self.prompts, self.ranks = prompts, ranks
        self.lengths = np.array(list(map(len, prompts)), np.int64)
        self.offsets, self.step_offsets = offsets_of(self.lengths + 2), offsets_of(steps)
        rows = chain.from_iterable((EDGE, *prompt, EDGE) for prompt in prompts)
        self.tokens = np.fromiter(rows, np.int32, self.offsets[-1])
        self.positions = np.arange(len(self.tokens))
        self.example = np.repeat(np.arange(len(prompts)), self.lengths + 2)
        self.left, self.right = self.offsets[self.example], self.offsets[self.example + 1] - 1
        self.targets = np.zeros(self.step_offsets[-1], np.int32)
        self._columns: dict[Column, Array] = {}

    @classmethod
    def of(cls, prompts: Sequence[Ids], answers: Sequence[Ids]) -> "Stream":
        """For training: `targets` has each answer, and then `EDGE`."""
        stream = cls(prompts, [len(answer) + 1 for answer in answers])
        stream.targets[:] = list(chain.from_iterable((*answer, EDGE) for answer in answers))
        return stream

    def __getitem__(self, column: Column) -> Array:
        if (values := self._columns.get(column)) is None:
            values = self._columns[column] = np.ascontiguousarray(column.write(self), np.int32)
        return values

    def table(self, columns: Sequence[Column]) -> Array:
        """`[columns, rows]`."""
        if not columns:
            return np.zeros((0, len(self.targets)), np.int32)
        return np.array([self[column] for column in columns])

    @cached_property
    def step_example(self) -> Array:
        return np.repeat(np.arange(len(self.prompts)), np.diff(self.step_offsets))

    @cached_property
    def steps(self) -> Array:
        """Each step's number within its answer."""
        steps: Array = np.arange(len(self.targets)) - self.step_offsets[self.step_example]
        return steps

    def distinct(self, columns: Sequence[AnyColumn]) -> list[AnyColumn]:
        """The cheapest of each set of columns that are equal here, less any that is constant."""
        cheapest: dict[bytes, AnyColumn] = {}
        for column in sorted(columns, key=lambda column: column.full_price):
            if (values := self[column]).min() < values.max():
                cheapest.setdefault(values.tobytes(), column)
        return list(cheapest.values())


@dataclass(frozen=True)
class Token(Column):
    """The prompt itself."""

    nats = 0.0
    holds_symbols = True

    def write(self, stream: Stream) -> Array:
        return stream.tokens

    def phrase(self, words: Words) -> str:
        return "the token"


TOKEN = Token()
