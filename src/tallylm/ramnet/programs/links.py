"""Links: hard attention inside a prompt. From each position, a link points at one other.

There are five families, by what they look for:

offset   `Offset`, `Cycle`, `Skip` and `Aligned` count places
seek     `Seek` and `Change` find the nearest key that they accept
match    `Match` finds a key equal to the query
order    `Ordered` and `Extreme` find the least or greatest key
stack    `Stacked` finds what is still open

A link that finds nothing points at an edge. Each `phrase` follows the word "goes".
"""

from dataclasses import dataclass

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import kernel
from tallylm.ramnet.programs.stream import EDGE, NO_SYMBOL, TOKEN, Column, Stream, Words

_SIDES = "left", "right"


class Link(Column):
    """A column of positions."""


def nearest(stream: Stream, accepted: Array, rightwards: bool) -> Array:
    """From each position, the nearest other that is accepted, or else the edge."""
    marks = np.flatnonzero(accepted | (stream.tokens == EDGE))
    passed = np.cumsum(accepted | (stream.tokens == EDGE))
    if rightwards:
        return np.asarray(np.minimum(marks[passed.clip(max=len(marks) - 1)], stream.right))
    return np.asarray(np.maximum(np.append(0, marks[passed[:-1] - 1]), stream.left))


@dataclass(frozen=True)
class Offset(Link):
    """So many places on. It does not land on the symbol `fence`, but falls off to the edge."""

    by: int
    fence: int = NO_SYMBOL

    @property
    def price(self) -> float:
        return (0.5 + 1.5 * max(abs(self.by) - 1, 0)) + 1.5 * (self.fence != NO_SYMBOL)

    def write(self, stream: Stream) -> Array:
        moved = (stream.positions + self.by).clip(stream.left, stream.right)
        edge = stream.right if self.by > 0 else stream.left
        return np.where(stream.tokens[moved] == self.fence, edge, moved)

    def phrase(self, words: Words) -> str:
        fence = f", as far as {words.symbol(self.fence)}" if self.fence != NO_SYMBOL else ""
        return f"{abs(self.by)} {_SIDES[self.by > 0]}{fence}" if self.by else "nowhere"


@dataclass(frozen=True)
class Cycle(Link):
    """One place to the right, and from the end of a field back to its start."""

    fence: int

    def write(self, stream: Stream) -> Array:
        fences, moved = stream.tokens == self.fence, stream[Offset(1, self.fence)]
        starts = np.minimum(nearest(stream, fences, False) + 1, stream.right)
        return np.where(moved == stream.right, starts, moved)

    def phrase(self, words: Words) -> str:
        field = "prompt" if self.fence == NO_SYMBOL else f"field between {words.symbol(self.fence)}"
        return f"1 right, in a circle within the {field}"


@dataclass(frozen=True)
class Skip(Link):
    """As many places to the right as a column says."""

    by: Column

    nats = 3.0

    def write(self, stream: Stream) -> Array:
        return np.asarray(np.minimum(stream.positions + stream[self.by], stream.right))

    def phrase(self, words: Words) -> str:
        return f"right by {self.by.phrase(words)}"


@dataclass(frozen=True)
class Seek(Link):
    """The nearest position where `key` has a given value."""

    value: int
    rightwards: bool
    key: Column = TOKEN

    @property
    def price(self) -> float:
        return 1.0 if (self.key, self.value) == (TOKEN, EDGE) else 2.5

    def write(self, stream: Stream) -> Array:
        return nearest(stream, stream[self.key] == self.value, self.rightwards)

    def phrase(self, words: Words) -> str:
        where = f"where {self.key.phrase(words)} is " * (self.key != TOKEN)
        return f"{_SIDES[self.rightwards]} to {where}{words.value(self.key, self.value)}"


@dataclass(frozen=True)
class Match(Link):
    """The `previous`, `next` or `first` position with the same `query`, as in an induction head.

    With a `key`, only positions count where that column has `value`.
    """

    which: str
    key: Column | None = None
    value: int = 0
    query: Column = TOKEN

    nats = 3.0

    def write(self, stream: Stream) -> Array:
        order = stream[_SortedBy(self.query)][:: -1 if self.which == "next" else 1]
        group, index = (stream.example << 32 | stream[self.query])[order], np.arange(len(order))
        accepted = stream.tokens[order] != EDGE
        accepted &= stream[self.key][order] == self.value if self.key else True
        if self.which == "first":
            following = np.minimum.accumulate(np.where(accepted, index, index[-1])[::-1])[::-1]
            found = following[np.maximum.accumulate(index * (group != np.roll(group, 1)))]
        else:
            found = np.append(0, np.maximum.accumulate(index * accepted)[:-1])
        exists = accepted[found] & (group[found] == group) & ((index > 0) | (self.which == "first"))
        links: Array = (stream.right if self.which == "next" else stream.left).copy()
        links[order[exists]] = order[found[exists]]
        return links

    def phrase(self, words: Words) -> str:
        equal = "equal token" if self.query == TOKEN else f"match of {self.query.phrase(words)}"
        phrase = f"to the {self.which} {equal}"
        if self.key:
            return f"{phrase} where {self.key.phrase(words)} is {words.value(self.key, self.value)}"
        return phrase


@dataclass(frozen=True)
class _SortedBy(Column):
    """Each prompt's positions, sorted by a column. Every `Match` on it shares this."""

    query: Column

    def write(self, stream: Stream) -> Array:
        return np.argsort(stream.example << 32 | stream[self.query], kind="stable")


@dataclass(frozen=True)
class Change(Link):
    """The nearest position with another token."""

    rightwards: bool

    nats = 3.5

    def write(self, stream: Stream) -> Array:
        beside = np.roll(stream.tokens, 1 if self.rightwards else -1)
        return nearest(stream, stream.tokens != beside, self.rightwards)

    def phrase(self, words: Words) -> str:
        return f"{_SIDES[self.rightwards]} to another token"


@dataclass(frozen=True)
class Ordered(Link):
    """The position whose key comes next. From the left edge it finds the least, or the greatest.

    Equal keys come in the prompt's order, or with `distinct` only the first of them does.
    """

    key: Column
    descending: bool = False
    distinct: bool = False

    @property
    def price(self) -> float:
        return 2.0 + self.distinct

    def write(self, stream: Stream) -> Array:
        keys = stream[self.key] * (-1 if self.descending else 1)
        side = (stream.positions == stream.right).astype(int) - (stream.positions == stream.left)
        order = np.lexsort((keys, side, stream.example))  # each edge keeps its place
        fresh = (keys[order] != np.roll(keys[order], 1)) | np.roll(side < 0, 1)
        links = np.empty_like(order)
        links[order] = order[nearest(stream, fresh | (not self.distinct), True)]
        return links

    def phrase(self, words: Words) -> str:
        which = ("least", "greatest")[self.descending] + " value" * self.distinct
        return f"to the next {which} of {self.key.phrase(words)}"


@dataclass(frozen=True)
class Extreme(Link):
    """The earlier position with the least or the greatest key."""

    key: Column
    greatest: bool

    nats = 3.0

    def write(self, stream: Stream) -> Array:
        order = np.lexsort((stream[self.key] * (1 if self.greatest else -1), stream.example))
        merits = np.where(stream.tokens == EDGE, stream.left - 1, order.argsort())
        best = np.append(-1, np.maximum.accumulate(merits)[:-1])
        return np.where(best < stream.left, stream.left, order[best])

    def phrase(self, words: Words) -> str:
        return f"left to the {'greatest' if self.greatest else 'least'} of {self.key.phrase(words)}"


@dataclass(frozen=True)
class Aligned(Link):
    """The same place in the next field, counted from its left or right end.

    Fields lie between the symbols `fence`, and the last leads to the first. With no fence they are
    the prompt's halves, or from the right the prompt and its mirror image.
    """

    fence: int
    from_right: bool

    nats = 3.0

    def write(self, stream: Stream) -> Array:
        here, left, right = stream.positions, stream.left, stream.right
        if self.fence == NO_SYMBOL:
            half = (right - left - 1) // 2
            other = np.where(here - left <= half, here + half, here - half)
            return np.asarray(left + right - here if self.from_right else other)
        fences = stream.tokens == self.fence
        opens, closes = nearest(stream, fences, False), nearest(stream, fences, True)
        before = np.where(closes == right, left, closes)  # the position before the other field
        after = closes[before]
        other = after - (closes - here) if self.from_right else before + (here - opens)
        inside = (before < other) & (other < after) & ~fences & (stream.tokens != EDGE)
        return np.where(inside, other, left if self.from_right else right)

    def phrase(self, words: Words) -> str:
        if self.fence == NO_SYMBOL:
            return f"to {'the mirror position' if self.from_right else 'the other half'}"
        side, fence = _SIDES[self.from_right], words.symbol(self.fence)
        return f"to the same place from the {side} in the next field between {fence}"


@dataclass(frozen=True)
class Stacked(Link):
    """The top of a stack, as it stands before the position.

    With no `pushes`, all other symbols push. With no `pops`, a symbol pops its own like.
    """

    pops: tuple[int, ...]
    pushes: tuple[int, ...] = ()

    nats = 4.0

    def write(self, stream: Stream) -> Array:
        pops = np.isin(stream.tokens, self.pops)
        pushes = np.isin(stream.tokens, self.pushes) if self.pushes else ~pops
        tops = np.empty(len(pops), np.int64)
        _stack_tops(stream.left, stream.tokens, pushes, pops, not self.pops, tops)
        return tops

    def phrase(self, words: Words) -> str:
        pops, pushes = (" ".join(map(words.symbol, each)) for each in (self.pops, self.pushes))
        roles = f"pop: {pops or 'an equal token'}; push: {pushes or 'the rest'}"
        return f"to the top of a stack ({roles})"


@kernel
def _stack_tops(
    left: Array, tokens: Array, pushes: Array, pops: Array, cancels: bool, tops: Array
) -> None:
    top = 0
    for position in range(len(tops)):
        if position == left[position]:
            top = position
        tops[position] = top
        if pops[position] or (cancels and tokens[top] == tokens[position]):
            top = tops[top]
        elif pushes[position]:
            top = position


@dataclass(frozen=True)
class Chain(Link):
    """Several links in turn: a head that starts where another ended."""

    links: tuple[Link, ...]

    @property
    def price(self) -> float:
        return 1.0 * len(self.links)

    def follow(self, stream: Stream, positions: Array) -> Array:
        for link in self.links:
            positions = stream[link][positions]
        return positions

    def write(self, stream: Stream) -> Array:
        return self.follow(stream, stream.positions)

    def phrase(self, words: Words) -> str:
        return ", then ".join(link.phrase(words) for link in self.links) or "nowhere"


STAY = Offset(0)
