"""The search for a story reader's neurons: which hops each follows, and what it reads."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from tallylm.arrays import Array
from tallylm.ramnet.solvers.hops import Hop, Stories, Wire
from tallylm.ramnet.voting import Rows, Standing, grow_wiring, judge

_MOST_HOPS = 3
_ROUTES_A_DEPTH = 600
_CHAINS_A_QUESTION = 8
_LEAST_REACH = 0.05  # of the questions
_SHORTLIST = 6
_MOST_NEURONS = 8
_LEAST_GAIN = 0.003  # in merit a question, for each neuron, hop and wire
_SOLVED = 0.995


class Goals(NamedTuple):
    """By question: the words to copy, the stored answer or -1, and its story's number."""

    copies: Array
    labels: Array
    label_count: int
    folds: Array
    supporting: Array | None  # by sentence

    def rows(self, stories: Stories, chains: Array) -> Rows:
        """The actions are to copy each slot of a chain's last sentence, then each stored answer."""
        questions, words = stories.owners[chains[:, 0]], stories.sentences[chains[:, -1], :-1]
        slots, labels = words.shape[1], self.labels[questions]
        right = self.copies[questions[:, None], words] @ (1 << np.arange(slots))
        right |= (labels >= 0).astype(np.int64) << (slots + labels.clip(0))
        return Rows(questions, right, self.folds, slots + self.label_count)


class Route(NamedTuple):
    stories: Stories
    hops: tuple[Hop, ...]
    chains: Array

    @classmethod
    def along(cls, stories: Stories, hops: Sequence[Hop]) -> "Route":
        route = cls(stories, (), stories.questions[:, None].copy())
        for hop in hops:
            route = route.then(hop)
        return route

    def then(self, hop: Hop) -> "Route":
        return Route(self.stories, (*self.hops, hop), self.stories.follow(self.chains, hop))

    def addresses(self, wiring: Sequence[Wire]) -> Array:
        hashes = (self.stories.read(self.chains, wire) for wire in wiring)
        return sum(hashes, np.zeros(len(self.chains), np.uint64))

    def first_wirings(self) -> list[list[Wire]]:
        """Little; which words are equal; and that with every word that is not a key."""
        stories = self.stories
        keyed = {int(stories.classes[key[1]]) for *_, keys in self.hops for key in keys}
        every = np.unique(stories.classes).tolist()
        asked = stories.classes[stories.sentences[stories.questions, :-1].any(0)].tolist()
        equal = [("same", 0, own) for own in sorted({*keyed, *asked})]
        whole = [("same" if own in keyed else "words", 0, own) for own in every]
        return [[("frame", 0, 0)], [("frame", 0, 0), *equal], [("frames", 0, 0), *whole]]


class _Candidate:
    """A route, with its addresses under the wirings by which it is first tried."""

    def __init__(self, route: Route, goals: Goals) -> None:
        self.route, self.rows = route, goals.rows(route.stories, route.chains)
        self.least_gain = _LEAST_GAIN * len(goals.labels)
        self.trials = [(wiring, route.addresses(wiring)) for wiring in route.first_wirings()]

    def promise(self, standing: Standing) -> float:
        merits = (judge(self.rows, addresses, standing).merit for _, addresses in self.trials)
        return max(merits) - self.least_gain * len(self.route.hops)

    def wired(self, standing: Standing) -> tuple[float, list[Wire]]:
        stories, _, chains = self.route
        hashes = {wire: stories.read(chains, wire) for wire in stories.wires(chains.shape[1])}
        useful = [wire for wire, own in hashes.items() if (own != own[0]).any()]

        def merit_of(wiring: list[Wire]) -> float:
            addresses = sum(map(hashes.__getitem__, wiring), np.zeros(len(chains), np.uint64))
            return judge(self.rows, addresses, standing).merit

        start = max((wiring for wiring, _ in self.trials), key=merit_of)
        merit, wiring = grow_wiring(merit_of, useful, start, self.least_gain)
        return merit - self.least_gain * len(self.route.hops), wiring


def find_neurons(stories: Stories, goals: Goals) -> list[tuple[Route, list[Wire]]]:
    """Try ever longer routes until the questions are answered."""
    newest = [_Candidate(Route.along(stories, ()), goals)]
    pool, best = list(newest), (-np.inf, list[tuple[Route, list[Wire]]]())
    for _ in range(_MOST_HOPS):
        newest = list(_longer(sorted(newest, key=partial(_worth, goals), reverse=True), goals))
        pool += newest
        merit, standing, neurons = _cover(pool, len(goals.labels))
        if merit > best[0]:
            best = merit, neurons
        if standing.is_right.mean() >= _SOLVED:
            break
    return best[1]


def _worth(goals: Goals, candidate: _Candidate) -> float:
    """How promising a route is to go on from."""
    if goals.supporting is None:
        return candidate.promise(Standing.blank(len(goals.labels)))
    inside = goals.supporting[candidate.route.chains[:, 1:]].all(1)
    return float(len(np.unique(candidate.rows.questions[inside])) * (1 + inside.mean()))


def _longer(candidates: Sequence[_Candidate], goals: Goals) -> Iterator[_Candidate]:
    seen: set[bytes] = set()
    least, most = _LEAST_REACH * len(goals.labels), _CHAINS_A_QUESTION * len(goals.labels)
    for candidate in candidates:
        if len(seen) >= _ROUTES_A_DEPTH:
            break
        for route in map(
            candidate.route.then, candidate.route.stories.hops_from(candidate.route.chains)
        ):
            mark = xxhash.xxh3_128_digest(route.chains.data) if len(route.chains) else b""
            if least <= len(route.chains) <= most and mark not in seen:
                seen.add(mark)
                yield _Candidate(route, goals)


def _cover(
    pool: Sequence[_Candidate], questions: int
) -> tuple[float, Standing, list[tuple[Route, list[Wire]]]]:
    """Add the neuron that gains most, for as long as one does."""
    standing, neurons, spent = Standing.blank(questions), list[tuple[Route, list[Wire]]](), 0.0
    while len(neurons) < _MOST_NEURONS and standing.is_right.mean() < 1:
        shortlist = sorted(pool, key=lambda own: -own.promise(standing))[:_SHORTLIST]
        tried = [(*candidate.wired(standing), candidate) for candidate in shortlist]
        merit, wiring, chosen = max(tried, key=lambda own: own[0])
        if neurons and merit <= standing.merit + chosen.least_gain:
            break
        neurons.append((chosen.route, wiring))
        standing = judge(chosen.rows, chosen.route.addresses(wiring), standing)
        spent += standing.merit - merit
    return standing.merit - spent, standing, neurons
