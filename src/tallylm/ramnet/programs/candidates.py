"""The links, keys and plain heads that the search may choose from, given some examples.

No symbol has a meaning here. A symbol is tried as a separator if it stands in most prompts, and
seldom twice in a row or at an edge.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from tallylm._base.arrays import Array
from tallylm.ramnet.programs.columns import (
    Clock,
    Compared,
    Distance,
    Index,
    Paired,
    Previous,
    Rank,
    Read,
    Tally,
)
from tallylm.ramnet.programs.heads import LAST_BIT, Walk
from tallylm.ramnet.programs.links import (
    STAY,
    Aligned,
    Chain,
    Change,
    Link,
    Match,
    Offset,
    Ordered,
    Seek,
    Stacked,
)
from tallylm.ramnet.programs.stream import EDGE, NO_SYMBOL, TOKEN, Column, Stream

_MOST_SEPARATORS, _MOST_POPS = 3, 6
_MOST_RANKED = 512  # symbols
_PROBES = 96  # examples on which long starts are tried
_LONG_STARTS = 6
_MOST_REPEATS = 4
_BOTH = False, True
RIGHT, LEFT, TO_THE_END = Offset(1), Offset(-1), Seek(EDGE, True)


class Candidates:
    """Attributes:
    links: Attention inside the prompt.
    keys: Columns with a value at each position.
    """

    def __init__(self, stream: Stream, alphabetical: Sequence[int]) -> None:
        self.stream, self.separators = stream, separators(stream)
        self.rank = Rank(tuple(alphabetical), False)
        self.orders = self._orders()
        self.stacks = self._stacks()
        fences = [NO_SYMBOL, *self.separators]
        self.strides = [Offset(by, fence) for by in (1, -1) for fence in fences]
        self.lookups = self._lookups()
        neighbours: list[Link] = [
            *map(Offset, (1, -1, 2, -2)),
            *(kind(side) for kind in (Match, Change) for side in _BOTH),
            *(Aligned(fence, side) for fence in fences for side in _BOTH),
            *self.stacks,
            *self.lookups,
        ]
        seeks = [Seek(symbol, side) for symbol in (EDGE, *self.separators) for side in _BOTH]
        links = [*neighbours, *seeks, *self.strides, *self.orders, Offset(3), Offset(-3)]
        self.links: list[Link] = stream.distinct(links)  # type: ignore[assignment]
        near = [link for link in neighbours if link in self.links]
        radix = int(stream.tokens.max()) + 1
        self.keys = stream.distinct(
            [
                TOKEN,
                Tally(),
                *(Index(side, modulus) for side in _BOTH for modulus in (0, 2, 3)),
                *(Read(link) for link in near),
                *(Compared(link, self.rank) for link in near if link not in self.lookups),
                *(Distance(link) for link in (*seeks[2:], *map(Change, _BOTH))),
                *(
                    Paired(TOKEN, Read(link), radix)
                    for link in near
                    if radix**2 <= LAST_BIT and isinstance(link, Stacked | Aligned)
                ),
            ]
        )

    def walks(self) -> list[Walk]:
        """From each landmark by each stride, in each order, down each stack, and from afar."""
        moves = [STAY, *self.strides, Offset(2), Offset(-2)]
        landmarks = self._landmarks()
        walks = [Walk(start, link) for start in landmarks for link in moves]
        walks += [Walk(Chain((order,)), link) for order in self.orders for link in (order, STAY)]
        walks += [Walk(Chain((TO_THE_END, stack)), stack) for stack in self.stacks]
        for start in self._long_starts([*landmarks, *(Chain((order,)) for order in self.orders)]):
            walks += [Walk(start, link) for link in (STAY, *self.strides, start.links[-1])]
        return self.stream.distinct(walks)  # type: ignore[return-value]

    def views(self, heads: Sequence[Column]) -> list[Column]:
        """Every key, as each of these heads sees it."""
        return [Read(head, key) for head in heads for key in self.keys]

    def step_columns(self) -> list[Column]:
        clocks = [Clock(size, wraps) for size in (2, 3, 4) for wraps in _BOTH]
        return [*clocks, Clock(16, False), Previous(1), Previous(2)]

    def _landmarks(self) -> list[Chain]:
        paths: list[tuple[Link, ...]] = [(), (RIGHT,), (Offset(2),), (TO_THE_END,)]
        paths += [(TO_THE_END, LEFT), (TO_THE_END, Offset(-2))]
        for symbol, side in product(self.separators, (RIGHT, LEFT)):
            paths += [(Seek(symbol, True), side), (TO_THE_END, Seek(symbol, False), side)]
        paths += [(Seek(symbol, True),) for symbol in self.separators]
        return list(map(Chain, paths))

    def _long_starts(self, landmarks: list[Chain]) -> list[Chain]:
        """Look ahead: two more links, or one several times, that find an answer's first symbol."""
        stream, edges = self.stream, self.stream.offsets[:-1][-_PROBES:]
        firsts = stream.targets[stream.step_offsets[:-1][-_PROBES:]]
        table = stream.table(self.links)
        prices = np.array([link.full_price + 1 for link in self.links])
        every, found = np.arange(len(table)), []
        for landmark in landmarks:
            reached = table[:, landmark.follow(stream, edges)]
            tried = [(reached, every[:, None])]
            tried += [(table[:, reached].swapaxes(0, 1), np.array(list(product(every, every))))]
            for times in range(2, _MOST_REPEATS + 1):
                reached = table[every[:, None], reached]
                tried += [(reached, every[:, None].repeat(times, 1))] * (times > 2)
            for positions, paths in tried:
                hits = (stream.tokens[positions] == firsts).sum(-1).ravel()
                merits = hits - 0.3 * (prices[paths].sum(1) + landmark.full_price)
                links = [self.links[row] for row in paths[merits.argmax()]]
                found.append((merits.max(), Chain((*landmark.links, *links))))
        found.sort(key=lambda pair: -pair[0])
        starts = {start.follow(stream, edges).tobytes(): None for start in landmarks}
        for _, start in found:
            starts.setdefault(start.follow(stream, edges).tobytes(), start)  # type: ignore[arg-type]
        return [start for start in starts.values() if start][:_LONG_STARTS]

    def _orders(self) -> list[Link]:
        keys = [self.rank, Rank(_learned_order(self.stream), True), Tally()]
        return [
            Ordered(key, down, distinct) for key in keys for down in _BOTH for distinct in _BOTH
        ]

    def _stacks(self) -> list[Link]:
        """One symbol pops; or those that end prompts pop, and those that begin them push."""
        stream, size = self.stream, self.stream.tokens.max() + 1
        firsts = np.bincount(stream.tokens[stream.offsets[:-1] + 1], minlength=size)
        lasts = np.bincount(stream.tokens[stream.offsets[1:] - 2], minlength=size)
        pops, pushes = (
            np.flatnonzero(a > 3 * b + 3) for a, b in ((lasts, firsts), (firsts, lasts))
        )
        singles = dict.fromkeys([*self.separators, *range(1, min(size, _MOST_POPS + 1))])
        paired = [Stacked(tuple(pops.tolist()), tuple(pushes.tolist()))] * bool(len(pops))
        return [*(Stacked((symbol,)) for symbol in singles), *paired]

    def _lookups(self) -> list[Link]:
        """To the same token, where it stands as a key, and on to its value."""
        matches = [Match(), Match(False, Index(False, 2), 0), Match(False, Index(False, 2), 1)]
        matches += [Match(False, Read(s), f) for f in self.separators for s in (RIGHT, LEFT)]
        return [Chain((match, Offset(by))) for match in matches for by in (1, 2, -1, -2)]


def separators(stream: Stream, most: int = _MOST_SEPARATORS) -> list[int]:
    tokens, size = stream.tokens, stream.tokens.max() + 1
    pairs, counts = np.unique(stream.example * size + tokens, return_counts=True)
    present, once = (
        np.bincount(pairs % size, weights, size) / len(stream.prompts)
        for weights in (None, counts == 1)
    )
    after = np.roll(tokens, -1)
    crowded = (after == tokens) | (np.roll(tokens, 1) == EDGE) | (after == EDGE)
    share = np.bincount(tokens, crowded, size) / np.bincount(tokens).clip(1)
    merits = present + 0.5 * once**4 - 3 * share.clip(max=0.2)
    best = np.argsort(-merits, kind="stable")
    return [int(s) for s in best if s != EDGE and present[s] > 0.3][:most]


def _learned_order(stream: Stream) -> tuple[int, ...]:
    """A symbol beats those of its prompt that come later in the answer, or never."""
    size = min(int(stream.tokens.max()) + 1, _MOST_RANKED)
    present = np.zeros((len(stream.prompts), size), np.bool_)
    ranked = stream.tokens < size
    present[stream.example[ranked], stream.tokens[ranked]] = True
    first = np.full(present.shape, len(stream.targets))
    ranked = stream.targets < size
    np.minimum.at(
        first, (stream.step_example[ranked], stream.targets[ranked]), stream.steps[ranked]
    )
    wins: Array = np.array(
        [((first[:, [s]] < first) & present)[present[:, s]].sum(0) for s in range(1, size)]
    ).reshape(size - 1, size)[:, 1:]
    beats = (wins > wins.T).astype(int)
    for _ in range(2):  # pairs that never met are settled through others
        beats |= (beats @ beats > 0) & (wins + wins.T == 0)
    return tuple((1 + np.argsort(beats.sum(0) - beats.sum(1), kind="stable")).tolist())
