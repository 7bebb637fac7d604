"""Attention over a story's sentences, by equal words and recency, and what can be read there."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import xxhash

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, kernel
from tallylm.ramnet.choices import Rows, Standing, grow_wiring, judge

LATEST, BEFORE, EVERY, NEXT = range(4)
NO_SLOT = -1
_MOST_FOR_EVERY = 8
# Saved addresses depend on these, so they must never change.
_ODD = np.array([xxhash.xxh3_64_intdigest(bytes([n])) | 1 for n in range(256)], np.uint64)

Key = tuple[int, int, int, int]
"""A step of the chain and a slot there, whose word must stand in one of two slots."""
Hop = tuple[int, int, tuple[Key, ...]]
"""Which of the matching sentences to take, a slot that they must have filled, and the keys."""
Wire = tuple[str, int, int]
"""What to read, with a step and a slot or class where they apply."""


class Stories(NamedTuple):
    """Each question after its own copy of its story. A chain is a row of sentence numbers."""

    sentences: Array  # as `WordClasses.read` gives them
    starts: Array  # for each sentence, the first of its story
    owners: Array  # for each sentence, its question's number
    questions: Array  # the sentence of each question
    newest: Array  # for each sentence and slot, whether no later statement has that word
    classes: Array  # of each slot

    @classmethod
    def of(cls, sentences: Array, lengths: Sequence[int], classes: Sequence[int]) -> "Stories":
        owners, questions = np.repeat(np.arange(len(lengths)), lengths), np.cumsum(lengths) - 1
        keys = owners[:, None] * (sentences.max() + 1) + sentences[:, :-1]
        latest = np.zeros(keys.max(initial=0) + 1, np.int64)
        positions = np.arange(len(owners))[:, None]
        np.maximum.at(latest, keys, positions * (positions != questions[owners, None]))
        newest = (latest[keys] == positions) & (sentences[:, :-1] > 0)
        starts = (questions + 1 - lengths)[owners]
        return cls(sentences, starts, owners, questions, newest, np.array(classes, np.int64))

    def follow(self, chains: Array, hop: Hop) -> Array:
        mode, needed, keys = hop
        capacity = len(chains) * (_MOST_FOR_EVERY if mode == EVERY else 1)
        longer = np.empty((capacity, chains.shape[1] + 1), np.int64)
        table = np.array(keys, np.int64).reshape(-1, 4)
        count = _follow(self.sentences, self.starts, chains, mode, needed, table, longer)
        return longer[:count].copy()

    def hops_from(self, chains: Array) -> Iterator[Hop]:
        """The simplest first. Of two keys, one must come from the question."""
        steps = chains.shape[1]
        keys: list[Key] = []
        for step, slot in zip(
            *np.nonzero((self.sentences[chains, :-1] > 0).mean(0) > 0.1), strict=True
        ):
            own = np.flatnonzero(self.classes == self.classes[slot]).tolist()
            targets = dict.fromkeys([(own[0], own[-1]), (own[0], own[0]), (own[-1], own[-1])])
            keys += [(int(step), int(slot), *target) for target in targets]
        if steps > 1:
            yield from ((NEXT, NO_SLOT, ()), (EVERY, NO_SLOT, ()))
        modes = (LATEST, BEFORE, EVERY) if steps > 1 else (LATEST, EVERY)
        needs = [NO_SLOT, *np.unique(self.classes, return_index=True)[1].tolist()]
        yield from ((mode, need, (key,)) for need in needs for key in keys for mode in modes)
        for pair in combinations(keys, 2):
            if pair[0][0] == 0 and pair[0][:2] != pair[1][:2]:
                yield from ((mode, NO_SLOT, pair) for mode in modes)

    def wires(self, steps: int) -> list[Wire]:
        whole = [
            (what, 0, c) for what in ("same", "words") for c in np.unique(self.classes).tolist()
        ]
        frames = [("frame", step, 0) for step in range(steps)]
        slots = [(step, slot) for step in range(steps) for slot in range(len(self.classes))]
        single = [(what, *at) for what in ("word", "newest") for at in slots]
        return [*whole, ("frames", 0, 0), ("order", 0, 0), *frames, *single]

    def read(self, chains: Array, wire: Wire) -> Array:
        """A hash for each chain. An address is the sum of its wires' hashes."""
        what, step, slot = wire
        if what in ("same", "words"):
            values = self.sentences[:, np.flatnonzero(self.classes == slot)][chains]
            values = values.reshape(len(chains), values.shape[1] * values.shape[2])
            if what == "same":
                _rename_by_first_place(values)
        elif what == "frames":
            values = self.sentences[chains, -1]
        elif what == "order":
            values = chains.argsort(1)
        else:
            table = self.newest if what == "newest" else self.sentences
            values = table[chains[:, step], -1 if what == "frame" else slot, None]
        kind = ("same", "words", "frames", "order", "frame", "word", "newest").index(what)
        salt = _ODD[[16 + kind, 32 + step, 64 + slot % 192]].prod()
        hashes: Array = values.astype(np.uint64) @ _ODD[: values.shape[1]] * salt
        return hashes


@inlined
def _matches(sentences: Array, chain: Array, candidate: int, needed: int, keys: Array) -> bool:
    for step in range(len(chain)):
        if chain[step] == candidate:
            return False
    for key in range(len(keys)):
        word = sentences[chain[keys[key, 0]], keys[key, 1]]
        first, second = sentences[candidate, keys[key, 2]], sentences[candidate, keys[key, 3]]
        if word == 0 or (word != first and word != second):
            return False
    return bool(needed == NO_SLOT or sentences[candidate, needed] > 0)


@kernel
def _follow(
    sentences: Array,
    starts: Array,
    chains: Array,
    mode: int,
    needed: int,
    keys: Array,
    longer: Array,
) -> int:
    """Add a step to each chain. Those of one chain come out in the story's order."""
    count = 0
    for chain in chains:
        first, stop = starts[chain[0]], chain[-1] if mode == BEFORE else chain[0]
        if mode == NEXT:
            first, stop = chain[-1] + 1, min(chain[-1] + 2, stop)
        begun, most = count, _MOST_FOR_EVERY if mode == EVERY else 1
        for candidate in range(stop - 1, first - 1, -1):
            if _matches(sentences, chain, candidate, needed, keys):
                for step in range(len(chain)):
                    longer[count, step] = chain[step]
                longer[count, -1] = candidate
                count += 1
                if count - begun == most:
                    break
        for i in range((count - begun) // 2):
            a, b = begun + i, count - 1 - i
            longer[a, -1], longer[b, -1] = longer[b, -1], longer[a, -1]
    return count


@kernel
def _rename_by_first_place(values: Array) -> None:
    """Leave only which words of a row are equal, and which are missing."""
    for row in values:
        for position in range(len(row) - 1, -1, -1):
            first = 0
            while row[first] != row[position]:
                first += 1
            row[position] = first + 1 if row[position] else 0


# --- The search for a story reader's neurons: which hops each follows, and what it reads.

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
