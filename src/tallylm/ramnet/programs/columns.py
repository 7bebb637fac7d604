"""Columns of values: what a link reads, where a row stands, and feed-forward and recurrent tables.

`Clock`, `Previous` and `Digits` have a row for each step. `Read`, `Capped`, `Paired` and
`Recurrent` have whichever their inputs have, and the rest one for each position.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tallylm._base.arrays import Array, offsets_of, ranges
from tallylm.ramnet.programs.stream import EDGE, NO_SYMBOL, TOKEN, Column, Stream, Words
from tallylm.ramnet.states import run_states

_COMPARISONS = "missing", "equal", "lower", "higher"
_UNCAPPED_NATS = 40.0
_RADIX = 1 << 10  # of the values that a recurrent table reads from each input


@dataclass(frozen=True)
class Read(Column):
    """The value of attention: `key` at the positions that a link or a head points at."""

    pointer: Column
    key: Column = TOKEN

    @property
    def holds_symbols(self) -> bool:
        return self.key.holds_symbols

    @property
    def price(self) -> float:
        return 1.0 if self.key == TOKEN else 2.0

    def write(self, stream: Stream) -> Array:
        values: Array = stream[self.key][stream[self.pointer]]
        return values

    def phrase(self, words: Words) -> str:
        pointer = self.pointer.phrase(words)
        where = f"at {pointer}" if pointer.startswith("head ") else f"({pointer})"
        return f"{self.key.phrase(words)} {where}"

    def spelled(self, number: int, words: Words) -> str:
        return words.value(self.key, number)


@dataclass(frozen=True)
class Rank(Column):
    """A token's place in an order. Outside the alphabet's, new tokens come last."""

    order: tuple[tuple[int, ...], ...]  # each a set of tokens that tie
    is_alphabet: bool

    @property
    def price(self) -> float:
        return 2.0 - self.is_alphabet

    def write(self, stream: Stream) -> Array:
        if self.is_alphabet and stream.ranks is not None:
            return np.take(stream.ranks, stream.tokens)
        known = {token: rank for rank, tied in enumerate(self.order) for token in tied}
        tokens = range(stream.tokens.max() + 1)
        return np.take(
            [known.get(token, token + len(self.order)) for token in tokens], stream.tokens
        )

    def phrase(self, words: Words) -> str:
        return f"the token's rank in {words.name('order', self)}"

    def definition(self, words: Words) -> list[str]:
        ranks = (" = ".join(map(words.symbol, tied)) for tied in self.order)
        return [f"{words.name('order', self)}: {' < '.join(ranks)}"]


@dataclass(frozen=True)
class Compared(Column):
    """Whether the token that a link finds is missing, the same, or lower or higher in rank."""

    link: Column
    rank: Rank

    nats = 1.0

    def write(self, stream: Stream) -> Array:
        ranks, found = stream[self.rank], stream[self.link]
        outcome = 1 + (ranks[found] < ranks) + 2 * (ranks[found] > ranks)
        return np.where(stream.tokens[found] == EDGE, 0, outcome)

    def phrase(self, words: Words) -> str:
        return f"how the token ({self.link.phrase(words)}) compares"

    def spelled(self, number: int, words: Words) -> str:
        return _COMPARISONS[number]


@dataclass(frozen=True)
class Distance(Column):
    link: Column

    nats = 3.0

    def write(self, stream: Stream) -> Array:
        return np.asarray(np.abs(stream[self.link] - stream.positions))

    def phrase(self, words: Words) -> str:
        return f"the distance ({self.link.phrase(words)})"


@dataclass(frozen=True)
class Index(Column):
    """The distance from an edge, perhaps as a remainder."""

    from_right: bool
    modulus: int = 0

    @property
    def price(self) -> float:
        return 2.0

    def write(self, stream: Stream) -> Array:
        index = np.abs(stream.positions - (stream.right if self.from_right else stream.left))
        return np.asarray(index % self.modulus if self.modulus else index)

    def phrase(self, words: Words) -> str:
        remainder = f" modulo {self.modulus}" if self.modulus else ""
        index = f"the index from the {'right' if self.from_right else 'left'}{remainder}"
        return "nothing" if self == BLANK else index


BLANK = Index(False, 1)


@dataclass(frozen=True)
class Tally(Column):
    """How often the token occurs in its prompt, or with a `fence` in the other fields."""

    fence: int = NO_SYMBOL

    nats = 3.0

    def write(self, stream: Stream) -> Array:
        def counts_within(groups: Array) -> Array:
            _, inverse, counts = np.unique(groups << 32 | stream.tokens, False, True, True)
            return np.where(stream.tokens == EDGE, 0, counts[inverse])

        if self.fence == NO_SYMBOL:
            return counts_within(stream.example)
        fields = np.cumsum((stream.tokens == self.fence) | (stream.tokens == EDGE))
        return np.asarray(counts_within(stream.example) - counts_within(fields))

    def phrase(self, words: Words) -> str:
        beyond = f" beyond {words.symbol(self.fence)}" if self.fence != NO_SYMBOL else ""
        return f"the token's count{beyond}"


@dataclass(frozen=True)
class InField(Column):
    """How many tokens of the position's own field equal a column."""

    sought: Column
    fences: tuple[int, ...]

    def write(self, stream: Stream) -> Array:
        fields = np.cumsum(np.isin(stream.tokens, (EDGE, *self.fences)))
        return np.take(np.bincount(fields, stream.tokens == stream[self.sought]), fields)

    def phrase(self, words: Words) -> str:
        fences = " or ".join(map(words.symbol, self.fences))
        return f"the count of {self.sought.phrase(words)} in the field between {fences}"


@dataclass(frozen=True)
class Field(Column):
    """The run of tokens between `fences` that a position is in, or ends, as its rank among all.

    Equal fields get equal numbers. With `by_place`, only their equal places do.
    """

    fences: tuple[int, ...]
    rank: Rank
    by_place: bool

    def write(self, stream: Stream) -> Array:
        cuts = np.isin(stream.tokens, (EDGE, *self.fences))
        sizes = np.diff(np.flatnonzero(cuts), prepend=-1)
        ranks, ends = stream[self.rank].tolist(), sizes.cumsum()
        fields = [tuple(ranks[end - size : end - 1]) for end, size in zip(ends, sizes, strict=True)]
        distinct = sorted(set(fields))
        starts = dict(zip(distinct, offsets_of([len(f) + 1 for f in distinct]), strict=False))
        numbers = np.array([starts[field] for field in fields])
        return ranges(numbers, sizes) if self.by_place else numbers.repeat(sizes)

    def phrase(self, words: Words) -> str:
        return f"the field between {' or '.join(map(words.symbol, self.fences))}"


@dataclass(frozen=True)
class Digits(Column):
    """A number plus `added`, in decimal: 1 more than each digit in turn, and then 0.

    It is padded with zeros to `width`. A table can then spell numbers that it has never seen.
    """

    number: Column
    added: int
    width: int

    nats = 4.0

    def write(self, stream: Stream) -> Array:
        numbers = (stream[self.number] + self.added).clip(0)
        widths = np.maximum(1 + np.log10(numbers + 0.5).astype(int), self.width)
        places = widths - 1 - stream.steps
        return np.where(places < 0, 0, 1 + numbers // 10 ** places.clip(0, 9) % 10)

    def phrase(self, words: Words) -> str:
        return f"the digits of {self.number.phrase(words)}{f' {self.added:+}' * bool(self.added)}"

    def spelled(self, number: int, words: Words) -> str:
        return str(number - 1) if number else "the end"


@dataclass(frozen=True)
class Capped(Column):
    """A number, counted up to `most`. A table of all its values fails on longer prompts."""

    number: Column
    most: int

    @property
    def price(self) -> float:
        return min(self.most - 2.0, _UNCAPPED_NATS)

    def write(self, stream: Stream) -> Array:
        return stream[self.number].clip(max=self.most)

    def phrase(self, words: Words) -> str:
        return self.number.phrase(words)

    def spelled(self, number: int, words: Words) -> str:
        return f"{number}{'+' * (number == self.most)}"


@dataclass(frozen=True)
class Paired(Column):
    """A feed-forward table's address: two columns as one, the second with `radix` values."""

    first: Column
    second: Column
    radix: int

    def write(self, stream: Stream) -> Array:
        return np.asarray(
            stream[self.first] * self.radix + stream[self.second].clip(max=self.radix - 1)
        )

    def phrase(self, words: Words) -> str:
        return f"({self.first.phrase(words)}, {self.second.phrase(words)})"

    def spelled(self, number: int, words: Words) -> str:
        first, second = divmod(number, self.radix)
        return f"({words.value(self.first, first)}, {words.value(self.second, second)})"


@dataclass(frozen=True)
class Clock(Column):
    """The step's number, as a remainder, or else counted only up to `size` - 1."""

    size: int
    wraps: bool

    def write(self, stream: Stream) -> Array:
        return stream.steps % self.size if self.wraps else stream.steps.clip(max=self.size - 1)

    def phrase(self, words: Words) -> str:
        return f"the step {f'modulo {self.size}' if self.wraps else f'up to {self.size - 1}'}"


STEP = Clock(16, False)


@dataclass(frozen=True)
class Previous(Column):
    """The answer's own symbol, so many steps back."""

    back: int

    holds_symbols = True

    @property
    def price(self) -> float:
        return 2.0 * self.back

    def write(self, stream: Stream) -> Array:
        return np.where(stream.steps < self.back, EDGE, np.roll(stream.targets, self.back))

    def phrase(self, words: Words) -> str:
        return f"the output {self.back} back"


@dataclass(frozen=True)
class Recurrent(Column):
    """A table that reads some columns and its own last value: the state before each row.

    It sweeps `along` the steps of an answer, or rightwards or leftwards over a prompt. The first
    state is 0, and an input that it has never seen leaves the state as it is.
    """

    inputs: tuple[Column, ...]
    along: str
    addresses: tuple[int, ...] = ()  # rising
    moves: tuple[tuple[int, ...], ...] = ()  # the next state, by address and state

    @property
    def price(self) -> float:
        return self._price

    @cached_property
    def _price(self) -> float:
        return price_of_moves(np.array(self.moves))

    def sequences(self, stream: Stream) -> tuple[Array, Array]:
        """The address at each row in the order of the sweep, and where each example starts."""
        addresses = np.zeros(1, np.int64)
        for column in self.inputs:
            addresses = addresses * _RADIX + stream[column].clip(max=_RADIX - 1)
        offsets = stream.step_offsets if self.along == "steps" else stream.offsets
        return self._swept(stream, addresses), offsets

    def write(self, stream: Stream) -> Array:
        addresses, offsets = self.sequences(stream)
        known = np.array(self.addresses)
        inputs = np.searchsorted(known, addresses).clip(max=len(known) - 1)
        inputs[known[inputs] != addresses] = len(known)
        moves = np.array([*self.moves, range(len(self.moves[0]))])
        return self._swept(stream, run_states(moves, inputs, offsets))

    def _swept(self, stream: Stream, values: Array) -> Array:
        if self.along != "leftwards":
            return values
        return np.asarray(values[stream.left + stream.right - stream.positions])

    def phrase(self, words: Words) -> str:
        return words.name("state", self)

    def definition(self, words: Words) -> list[str]:
        inputs = " and ".join(column.phrase(words) for column in self.inputs)
        sweep = "at each step" if self.along == "steps" else f"{self.along} over the prompt"
        lines = [f"{self.phrase(words)} reads {inputs}, {sweep}. From 0, 1, ... it goes to"]
        by_moves: dict[tuple[int, ...], list[str]] = {}
        for address, moves in zip(self.addresses, self.moves, strict=True):
            numbers = np.unravel_index(address, [_RADIX] * len(self.inputs))
            values = map(words.value, self.inputs, map(int, numbers))
            by_moves.setdefault(moves, []).append(" ".join(values))
        return lines + [
            f"  {' '.join(map(str, moves))} after {', '.join(values)}"
            for moves, values in by_moves.items()
        ]

    def _restored(self) -> None:
        moves = np.array(self.moves, np.int64)
        if len(moves) != len(self.addresses) or not 0 <= moves.min() <= moves.max() < len(moves.T):
            raise ValueError("a recurrent table leads to a state that it lacks")


def price_of_moves(moves: Array) -> float:
    """A move is cheap to describe if it stays, or is like most of its input's or its state's."""
    states = np.arange(moves.shape[1])
    same = moves[:, :, None] == states
    usual = max(
        (moves == states).sum(), *(same.sum(n).max(1).sum() - same.shape[1 - n] for n in (0, 1))
    )
    return float(3 + (moves.size - usual) * math.log(2 * len(states)) + 2 * len(states))
