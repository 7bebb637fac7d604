"""The links, keys and plain heads that the search may choose from, given some examples.

No symbol has a meaning here. A symbol is tried as a separator if it stands in most prompts, and
seldom twice in a row or at an edge.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import product

import numpy as np

from tallylm._base.arrays import Array
from tallylm.ramnet.programs.columns import (
    STEP,
    Capped,
    Clock,
    Compared,
    Distance,
    Field,
    Index,
    InField,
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
    Cycle,
    Extreme,
    Link,
    Match,
    Offset,
    Ordered,
    Seek,
    Skip,
    Stacked,
)
from tallylm.ramnet.programs.stream import EDGE, NO_SYMBOL, TOKEN, Column, Ids, Stream

_MOST_SEPARATORS, _MOST_POPS, _MOST_LOOKUPS = 3, 5, 3
_MOST_RANKED = 512  # symbols
_CAPS = 3, 1023
_UPSETS = 0.02  # the share of wins that may go against an order
_PROBES = 64  # examples on which long starts are tried
_LONG_STARTS = 6
_MOST_REPEATS = 4
_BOTH = False, True
RIGHT, LEFT, TO_THE_END = Offset(1), Offset(-1), Seek(EDGE, True)


class Candidates:
    """What is worth trying on one stream, with no two alike.

    Attributes:
        links: Attention inside the prompt.
        keys: Columns with a value at each position.
        brackets: The stack on which prompts seem to nest. It pops nothing if they do not.
        numbers: Counts and distances, of which `keys` has capped forms.
    """

    def __init__(self, stream: Stream, alphabetical: Sequence[int]) -> None:
        self.stream, self.separators = stream, separators(stream)
        self.rank, fences = Rank(tuple(zip(alphabetical)), True), [NO_SYMBOL, *self.separators]
        self.strides: list[Link] = [Offset(by, fence) for by in (1, -1) for fence in fences]
        self.strides += map(Cycle, fences[:2])
        seeks = [Seek(symbol, side) for symbol in self.separators for side in _BOTH]
        lengths = [Distance(link) for link in (*seeks, *map(Change, _BOTH))]
        self.brackets = _brackets(stream)
        self.cuts = [tuple(self.separators[: n + 1]) for n in range(len(self.separators))]
        self.orders, self.stacks = self._orders(lengths[1::2]), self._stacks()
        self.landmarks = [*self._landmarks(), *(Chain((order,)) for order in self.orders)]
        self.lookups = self._lookups()
        neighbours: list[Link] = [
            *map(Offset, (1, -1, 2, -2)),
            *map(Match, ("previous", "next")),
            *map(Change, _BOTH),
            *(Aligned(fence, side) for fence in fences for side in _BOTH),
            *(Extreme(self.rank, greatest) for greatest in _BOTH),
            *(Match("previous", query=Field(cut, self.rank, True)) for cut in self.cuts[:1]),
            *self.stacks,
        ]
        jumps: list[Link] = [*seeks, *(Seek(EDGE, side) for side in _BOTH), Offset(3), Offset(-3)]
        ends = [Chain((Seek(EDGE, False), RIGHT)), Chain((TO_THE_END, LEFT))]
        amount = Rank(self.rank.order, False)  # which a new symbol must not shift
        jumps += map(Skip, [amount, *(Read(end, amount) for end in ends)])
        self.links = stream.distinct(
            [*neighbours, *self.lookups, *jumps, *self.strides, *self.orders]
        )
        near = [link for link in neighbours if link in self.links]
        radix = int(stream.tokens.max()) + 1
        paired = [link for link in near if isinstance(link, Stacked | Aligned)]
        self.numbers = [*map(Tally, fences), *map(Index, _BOTH), *lengths]
        sought = [InField(Read(end), cut) for end in ends for cut in self.cuts[:2]]
        self.keys = stream.distinct(
            [
                TOKEN,
                *(Capped(number, most) for number in self.numbers for most in _CAPS),
                *(Capped(tally, _CAPS[0]) for tally in sought),
                *(Index(side, modulus) for side in _BOTH for modulus in (2, 3)),
                *(Read(link) for link in (*near, *self.lookups, *seeks)),
                *(Compared(link, self.rank) for link in (*near, *ends)),
                *(Paired(TOKEN, Read(link), radix) for link in paired if radix**2 <= LAST_BIT),
            ]
        )

    def walks(self) -> list[Walk]:
        """From each landmark by each stride, in each order, down each stack, and from afar."""
        moves = [STAY, *self.strides, Offset(2), Offset(-2)]
        walks = [Walk(start, link) for start in self._landmarks() for link in moves]
        walks += [Walk(Chain((order,)), link) for order in self.orders for link in (order, STAY)]
        walks += [Walk(Chain((TO_THE_END, stack)), stack) for stack in self.stacks]
        for start in self._long_starts():
            walks += [Walk(start, link) for link in (STAY, *self.strides, start.links[-1])]
        return self.stream.distinct(walks)

    def views(self, heads: Sequence[Column]) -> list[Column]:
        """Every key, as each of these heads sees it."""
        return [Read(head, key) for head in heads for key in self.keys]

    def step_columns(self) -> list[Column]:
        periods = [*range(2, 11), max(2, len(np.unique(self.stream.targets)) - 1)]
        clocks = [*(Clock(n, False) for n in (2, 3, 4)), STEP, *(Clock(n, True) for n in periods)]
        return [*clocks, Previous(1), Previous(2)]

    def _landmarks(self) -> list[Chain]:
        paths: list[tuple[Link, ...]] = [(), (RIGHT,), (Offset(2),), (TO_THE_END,)]
        paths += [(TO_THE_END, LEFT), (TO_THE_END, Offset(-2))]
        for symbol, side in product(self.separators, (RIGHT, LEFT)):
            paths += [(Seek(symbol, True), side), (TO_THE_END, Seek(symbol, False), side)]
        paths += [(Seek(symbol, True),) for symbol in self.separators]
        return list(map(Chain, paths))

    def _probes(self) -> tuple[Array, Array]:
        """For some examples, where each landmark is, and the answer's first symbol."""
        stream, edges = self.stream, self.stream.offsets[:-1][-_PROBES:]
        found = np.array([landmark.follow(stream, edges) for landmark in self.landmarks])
        return found, stream.targets[stream.step_offsets[:-1][-_PROBES:]]

    def _long_starts(self) -> list[Chain]:
        """Look ahead: two more links, or one several times, that find an answer's first symbol."""
        (starts, firsts), table = self._probes(), self.stream.table(self.links)
        tokens, every = self.stream.tokens, np.arange(len(table))
        prices = np.array([link.full_price + 1 for link in self.links])
        pairs, found = np.array(list(product(every, every))), []
        for landmark, start in zip(self.landmarks, starts, strict=True):
            reached = table[:, start]
            tried = [(reached, every[:, None]), (table[:, reached].swapaxes(0, 1), pairs)]
            for times in range(2, _MOST_REPEATS + 1):
                reached = table[every[:, None], reached]
                tried += [(reached, every[:, None].repeat(times, 1))] * (times > 2)
            for positions, paths in tried:
                hits = (tokens[positions] == firsts).sum(-1).ravel()
                merits = hits - 0.3 * (prices[paths].sum(1) + landmark.full_price)
                best = merits.argmax()
                links = [self.links[row] for row in paths[best]]
                where = positions.reshape(-1, len(firsts))[best]
                found.append((merits[best], where, Chain((*landmark.links, *links))))
        chains: dict[bytes, Chain | None] = {row.astype(np.int32).tobytes(): None for row in starts}
        for _, where, chain in sorted(found, key=lambda each: -each[0]):
            chains.setdefault(where.tobytes(), chain)
        return [chain for chain in chains.values() if chain][:_LONG_STARTS]

    def _orders(self, lengths: Sequence[Column]) -> list[Link]:
        ranks = [self.rank, Rank(_learned_order(self.stream), False)]
        orders = [Ordered(key, *options) for key in ranks for options in product(_BOTH, _BOTH)]
        orders += [Ordered(Tally(), descending) for descending in _BOTH]
        fields = [Field(cut, self.rank, False) for cut in self.cuts[:1]]
        orders += [Ordered(field, descending) for field in fields for descending in _BOTH]
        return self.stream.distinct([*orders, *(Ordered(key, True) for key in lengths)])

    def _stacks(self) -> list[Link]:
        """One symbol pops, or each pops its like, or closing brackets do."""
        commonest = range(1, min(self.stream.tokens.max(), _MOST_POPS) + 1)
        singles = [Stacked((symbol,)) for symbol in dict.fromkeys([*self.separators, *commonest])]
        return [*singles, Stacked(()), *[self.brackets] * bool(self.brackets.pops)]

    def _lookups(self) -> list[Link]:
        """To an equal token that stands as a key, and on to its value. Few are worth keeping."""
        keys: list[tuple[Column | None, int]] = [
            (None, 0),
            (Index(False, 2), 0),
            (Index(False, 2), 1),
        ]
        keys += [(Read(side), symbol) for symbol in self.separators for side in (RIGHT, LEFT)]
        matches = [Match(which, *key) for key in keys for which in ("previous", "first")]
        matches += [Match("first", query=Field(cut, self.rank, True)) for cut in self.cuts]
        lookups = [Chain((match, Offset(by))) for match in matches for by in (1, 2, -1, -2)]
        starts, firsts = self._probes()

        def merit(lookup: Chain) -> float:
            reached, hits = starts, []
            for _ in range(_MOST_REPEATS):
                reached = lookup.follow(self.stream, reached)
                hits.append((self.stream.tokens[reached] == firsts).sum(1).max())
            return float(max(hits) - 0.3 * lookup.full_price)

        return [*sorted(lookups, key=merit, reverse=True)[:_MOST_LOOKUPS]]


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


def list_separators(answers: Sequence[Ids]) -> list[int]:
    """The symbol, if any, that stands between items in the answers, and never at an end."""
    ends = {symbol for answer in answers for symbol in (*answer[:1], *answer[-1:])}
    counts = Counter(symbol for answer in answers for symbol in answer if symbol not in ends)
    return [symbol for symbol, count in counts.most_common(1) if count > len(answers) / 4]


def _brackets(stream: Stream) -> Stacked:
    """Closers end prompts far more than they begin them, and openers balance them in number."""
    size = min(stream.tokens.max() + 1, _MOST_RANKED)
    counts = np.zeros((len(stream.prompts), size + 1))
    np.add.at(counts, (stream.example, stream.tokens.clip(max=size)), 1)
    firsts, lasts = (
        np.bincount(stream.tokens[rows], minlength=size)[:size]
        for rows in (stream.offsets[:-1] + 1, stream.offsets[1:] - 2)
    )
    closers, others = (np.flatnonzero(a > 3 * b + 3) for a, b in ((lasts, firsts), (firsts, lasts)))
    weights = np.linalg.lstsq(counts[:, others], counts[:, closers].sum(1))[0]
    openers = tuple(others[abs(weights - 1) < 0.3].tolist())
    return Stacked(tuple(closers.tolist()) if openers else (), openers)


def _learned_order(stream: Stream) -> tuple[tuple[int, ...], ...]:
    """A symbol beats those of its prompt that come later in the answer, or never. Some tie."""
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
    order = np.argsort(beats.sum(0) - beats.sum(1), kind="stable")
    wins = wins[order][:, order]
    cuts = [n for n in range(1, size - 1) if wins[n:, :n].sum() <= _UPSETS * wins[:n, n:].sum()]
    return tuple(tuple(tied.tolist()) for tied in np.split(order + 1, cuts))
