"""The batch path: what the members of a model make of the tokens on their tapes."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from tallylm._base.arrays import Array, spans
from tallylm.models.ram.bench import Bench, Network
from tallylm.models.ram.frontier import Frontier, find_rivals, list_leaders
from tallylm.models.ram.paths import Walk, walk_paths
from tallylm.models.ram.tape import HORIZON, Tape
from tallylm.text.documents import Documents

Bar = Literal["own"] | float | None
"""Which rivals to seek: any that passes the token's own probability, or the best past a number."""


class Reader:
    """One member on one tape, for one thread."""

    def __init__(self, network: Network, tape: Tape, recency: bool) -> None:
        self.network, self.tape, self.recency = network, tape, recency
        self.bench = Bench.for_network(network)

    def runs_in(self, docs: Documents, span: tuple[int, int]) -> Array:
        first = np.searchsorted(docs.offsets, span[0], "right") - 1
        offsets = docs.offsets[first : np.searchsorted(docs.offsets, span[1]) + 1]
        starts = offsets[:-1] + docs.given[first : first + len(offsets) - 1]
        return self._runs(*np.clip([starts, offsets[1:]], *span))

    def runs_at(self, positions: Array) -> Array:
        """The positions in order, with neighbours joined so that they are looked up together."""
        starts = positions[np.diff(positions, prepend=-2) != 1]
        return self._runs(starts, positions[np.diff(positions, append=-2) != 1] + 1)

    def ask(self, places: Array, tokens: Array) -> Array:
        """The probability of each token at its place."""
        probs, leaves = np.ones(len(tokens)), self.network.tree.leaves[tokens]
        runs = self.runs_at(places)
        walk_paths(self.network, self.tape, runs, self.bench, probs, Walk.plain(asked=leaves))
        return probs

    def leaders(self, places: Array, floors: Array) -> tuple[Array, Array]:
        """What passes each place's floor, as `place << 32 | token`, and its probability."""
        frontier = Frontier.for_network(self.network)
        room = np.minimum(1 / np.maximum(floors, 1e-9) + 1, len(frontier.ids)).sum()
        found, runs = np.empty(int(room) + 1, np.int64), self.runs_at(places)
        probs = np.empty(len(found))
        size = list_leaders(
            self.network, self.tape, runs, self.bench, frontier, floors, found, probs
        )
        return found[:size], probs[:size]

    def raise_to_rivals(self, runs: Array, bars: Array, any_other: bool) -> None:
        frontier = Frontier.for_network(self.network)
        find_rivals(self.network, self.tape, runs, self.bench, frontier, bars, any_other)

    def _runs(self, starts: Array, stops: Array) -> Array:
        return np.column_stack([starts, stops, np.full(len(starts), self.recency)])


def score_sections(
    docs: Documents, size: int, reach: int, score: Callable[[Documents], Array]
) -> Array:
    """Each token's probability and its rival's, from sections that have all the context needed."""
    found = np.empty((2, len(docs.tokens)))
    for start, stop in spans(len(docs.tokens), size):
        found[:, start:stop] = score(docs.section(start, stop, HORIZON + reach))[:, start - stop :]
    return found


def score_span(
    readers: Sequence[Reader], docs: Documents, span: tuple[int, int], bar: Bar, found: Array
) -> None:
    """Fill a span of `found`, which is all ones, with tokens' probabilities and their rivals'."""
    (probs, rivals), part, runs = found, slice(*span), readers[0].runs_in(docs, span)
    total = np.zeros(span[1] - span[0])
    for reader in readers:
        probs[part] = 1
        walk_paths(reader.network, reader.tape, runs, reader.bench, probs, Walk.plain())
        total += probs[part]
    probs[part] = total / len(readers)
    if not bar:
        return
    rivals[part] = probs[part] if bar == "own" else np.maximum(probs[part], bar)
    if len(readers) == 1:
        readers[0].raise_to_rivals(runs, rivals, bar == "own")
        return
    if bar == "own":  # a rival that is far enough ahead in one member is ahead in the mean
        bars = rivals[part] = len(readers) * probs[part]
        readers[0].raise_to_rivals(runs, rivals, True)
        rivals[part] = np.where(rivals[part] > bars, rivals[part] / len(readers), probs[part])
    undecided = (probs[part] <= 0.5) & ((rivals[part] <= probs[part]) | (bar != "own"))
    _find_rivals_of_mean(readers, span[0] + np.flatnonzero(undecided), bar, found)


def leaders_of_mean(
    readers: Sequence[Reader], proposers: Sequence[Reader], places: Array, floors: Array
) -> tuple[Array, Array, Array]:
    """The places and tokens that pass the floor for a proposer, with their mean probabilities."""
    proposed = [each.leaders(places, floors) for each in proposers]
    if len(readers) == 1:
        listed, probs = proposed[0]
        return listed >> 32, listed & 0xFFFFFFFF, probs
    listed = np.unique(np.concatenate([pairs for pairs, _ in proposed]))
    at, tokens = listed >> 32, listed & 0xFFFFFFFF
    return at, tokens, np.mean([each.ask(at, tokens) for each in readers], axis=0)


def _find_rivals_of_mean(readers: Sequence[Reader], places: Array, bar: Bar, found: Array) -> None:
    """A token can pass a bar in the mean only if it does so in some member.

    The first member's favourites mostly settle it, so they are tried first.
    """
    probs, rivals = found
    for proposers in (readers[:1], readers[1:]):
        at, tokens, means = leaders_of_mean(readers, proposers, places, rivals[places])
        other = tokens != readers[0].tape.tokens[at]
        np.maximum.at(rivals, at[other], means[other])
        if bar == "own":
            places = places[rivals[places] <= probs[places]]
