"""Neurons that hop over sentences, and the search for them.

A hop goes from the sentences reached so far to another one, chosen by equal words and recency. A
route is a few hops from the question, and a chain the sentences that it reaches. A neuron is a
route, and wires that read facts about each of its chains as an address.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import xxhash

from tallylm._base.arrays import Array
from tallylm._kernels.jit import Deadline, inlined, kernel
from tallylm.ramnet.choices import BestAnswers, Candidates, grow_wiring, judge

# Which matching sentences a hop takes: the latest, the latest before the chain's end, every one, or
# the one after the chain's end.
_LATEST, _BEFORE, _EVERY, _NEXT = range(4)
_NO_SLOT = -1
_MOST_FOR_EVERY = 8
# Saved addresses depend on these, so they must never change.
_ODD = np.array([xxhash.xxh3_64_intdigest(bytes([n])) | 1 for n in range(256)], np.uint64)

Key = tuple[int, int, int, int]
"""A step of the chain and a slot there, whose word must stand in one of two slots."""
Hop = tuple[int, int, tuple[Key, ...]]
"""Which of the matching sentences to take, a slot that they must have filled, and the keys."""
Wire = tuple[str, int, int]
"""What to read, with a step and a slot or class where they apply."""

_MOST_HOPS = 3
_ROUTES_A_DEPTH = 600
_CHAINS_A_QUESTION = 8
_LEAST_REACH = 0.05  # of the questions
_SHORTLIST = 6
_MOST_NEURONS = 8
_LEAST_GAIN = 0.003  # in merit a question, for each neuron, hop and wire
_SOLVED = 0.995


class Stories(NamedTuple):
    """Each question after a separate copy of its story. A chain is a row of sentence numbers."""

    sentences: Array  # int64[sentences, slots + 1], as `WordClasses.read` gives them
    starts: Array  # int64[sentences]: the first sentence of its story
    owners: Array  # int64[sentences]: its question's number
    questions: Array  # int64[questions]: the sentence of each
    newest: Array  # bool[sentences, slots]: whether no later statement has that word
    classes: Array  # int64[slots]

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
        capacity = len(chains) * (_MOST_FOR_EVERY if mode == _EVERY else 1)
        longer = np.empty((capacity, chains.shape[1] + 1), np.int64)
        table = np.array(keys, np.int64).reshape(-1, 4)
        slots = self.sentences.shape[1]
        inside = (table >= 0) & (table < [chains.shape[1], slots, slots, slots])
        if not (inside.all() and _NO_SLOT <= needed < slots):
            raise ValueError("a hop reads a slot that sentences lack")
        count = _follow(self.sentences, self.starts, chains, mode, needed, table, longer)
        return longer[:count].copy()

    def hops_from(self, chains: Array) -> Iterator[Hop]:
        """The simplest first. Of two keys, one must come from the question."""
        steps = chains.shape[1]
        keys: list[Key] = []
        for step, slot in np.argwhere((self.sentences[chains, :-1] > 0).mean(0) > 0.1).tolist():
            first, last = np.flatnonzero(self.classes == self.classes[slot])[[0, -1]].tolist()
            targets = dict.fromkeys([(first, last), (first, first), (last, last)])
            keys += [(step, slot, *target) for target in targets]
        if steps > 1:
            yield from ((_NEXT, _NO_SLOT, ()), (_EVERY, _NO_SLOT, ()))
        modes = (_LATEST, _BEFORE, _EVERY) if steps > 1 else (_LATEST, _EVERY)
        needs = [_NO_SLOT, *np.unique(self.classes, return_index=True)[1].tolist()]
        yield from ((mode, need, (key,)) for need in needs for key in keys for mode in modes)
        for pair in combinations(keys, 2):
            if pair[0][0] == 0 and pair[0][:2] != pair[1][:2]:
                yield from ((mode, _NO_SLOT, pair) for mode in modes)

    def wires(self, steps: int) -> list[Wire]:
        classes = np.unique(self.classes).tolist()
        whole = [(what, 0, kind) for what in ("same", "words") for kind in classes]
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
                _number_by_first_use(values)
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
    return bool(needed == _NO_SLOT or sentences[candidate, needed] > 0)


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
        first, stop = starts[chain[0]], chain[-1] if mode == _BEFORE else chain[0]
        if mode == _NEXT:
            first, stop = chain[-1] + 1, min(chain[-1] + 2, stop)
        begun, most = count, _MOST_FOR_EVERY if mode == _EVERY else 1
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
def _number_by_first_use(values: Array) -> None:
    """Leave only which words of a row are equal, and which are missing."""
    for row in values:
        for position in range(len(row) - 1, -1, -1):
            first = 0
            while row[first] != row[position]:
                first += 1
            row[position] = first + 1 if row[position] else 0


class Goals(NamedTuple):
    """The right answers."""

    copies: Array  # bool[questions, words + 1]: the words to copy from the story
    labels: Array  # int64[questions]: the stored answer, or -1
    label_count: int
    folds: Array  # int64[questions]: its story's number
    supporting: Array | None  # bool[sentences]: those that matter, if they are known

    def rows(self, stories: Stories, chains: Array) -> Candidates:
        """The actions are to copy each slot of a chain's last sentence, then each stored answer."""
        questions, words = stories.owners[chains[:, 0]], stories.sentences[chains[:, -1], :-1]
        slots, labels = words.shape[1], self.labels[questions]
        right = self.copies[questions[:, None], words] @ (1 << np.arange(slots))
        right |= (labels >= 0).astype(np.int64) << (slots + labels.clip(0))
        return Candidates(questions, right, self.folds, slots + self.label_count)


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
        """Three to try: the question's frame; also which words are equal; also all but the keys."""
        stories = self.stories
        keyed = {int(stories.classes[key[1]]) for *_, keys in self.hops for key in keys}
        every = np.unique(stories.classes).tolist()
        asked = stories.classes[stories.sentences[stories.questions, :-1].any(0)].tolist()
        equal = [("same", 0, kind) for kind in sorted({*keyed, *asked})]
        whole = [("same" if kind in keyed else "words", 0, kind) for kind in every]
        return [[("frame", 0, 0)], [("frame", 0, 0), *equal], [("frames", 0, 0), *whole]]


class _RouteTrial:
    """A route, with its addresses under the wirings by which it is first tried."""

    def __init__(self, route: Route, goals: Goals) -> None:
        self.route, self.rows = route, goals.rows(route.stories, route.chains)
        self.least_gain = _LEAST_GAIN * len(goals.labels)
        self.wirings = [(wiring, route.addresses(wiring)) for wiring in route.first_wirings()]

    def promise(self, answers: BestAnswers) -> float:
        merits = (judge(self.rows, addresses, answers).merit for _, addresses in self.wirings)
        return max(merits) - self.least_gain * len(self.route.hops)

    def wired(self, answers: BestAnswers) -> tuple[float, list[Wire]]:
        stories, _, chains = self.route
        hashes = {wire: stories.read(chains, wire) for wire in stories.wires(chains.shape[1])}
        useful = [wire for wire, values in hashes.items() if (values != values[0]).any()]

        def merit_of(wiring: list[Wire]) -> float:
            addresses = sum(map(hashes.__getitem__, wiring), np.zeros(len(chains), np.uint64))
            return judge(self.rows, addresses, answers).merit

        start = max((wiring for wiring, _ in self.wirings), key=merit_of)
        merit, wiring = grow_wiring(merit_of, useful, start, self.least_gain)
        return merit - self.least_gain * len(self.route.hops), wiring


def find_neurons(
    stories: Stories, goals: Goals, deadline: Deadline
) -> list[tuple[Route, list[Wire]]]:
    """Try ever longer routes until the questions are answered."""
    newest = [_RouteTrial(Route.along(stories, ()), goals)]
    pool, best = list(newest), (-np.inf, list[tuple[Route, list[Wire]]]())
    for _ in deadline.cut(range(_MOST_HOPS)):
        promising = sorted(newest, key=partial(_worth, goals), reverse=True)
        newest = list(deadline.cut(_longer(promising, goals)))
        pool += newest
        merit, answers, neurons = _cover(pool, len(goals.labels), deadline)
        if merit > best[0]:
            best = merit, neurons
        if answers.is_right.mean() >= _SOLVED:
            break
    return best[1]


def _worth(goals: Goals, trial: _RouteTrial) -> float:
    """How promising a route is to go on from."""
    if goals.supporting is None:
        return trial.promise(BestAnswers.blank(len(goals.labels)))
    inside = goals.supporting[trial.route.chains[:, 1:]].all(1)
    return float(len(np.unique(trial.rows.questions[inside])) * (1 + inside.mean()))


def _longer(trials: Sequence[_RouteTrial], goals: Goals) -> Iterator[_RouteTrial]:
    seen: set[bytes] = set()
    least, most = _LEAST_REACH * len(goals.labels), _CHAINS_A_QUESTION * len(goals.labels)
    for trial in trials:
        if len(seen) >= _ROUTES_A_DEPTH:
            break
        for route in map(trial.route.then, trial.route.stories.hops_from(trial.route.chains)):
            fingerprint = xxhash.xxh3_128_digest(route.chains.data) if len(route.chains) else b""
            if least <= len(route.chains) <= most and fingerprint not in seen:
                seen.add(fingerprint)
                yield _RouteTrial(route, goals)


def _cover(
    pool: Sequence[_RouteTrial], questions: int, deadline: Deadline
) -> tuple[float, BestAnswers, list[tuple[Route, list[Wire]]]]:
    """Add the neuron that gains most, for as long as one does."""
    answers, neurons, spent = BestAnswers.blank(questions), list[tuple[Route, list[Wire]]](), 0.0
    for _ in deadline.cut(range(_MOST_NEURONS)):
        if answers.is_right.all():
            break
        shortlist = sorted(pool, key=lambda trial: -trial.promise(answers))[:_SHORTLIST]
        tried = [(*trial.wired(answers), trial) for trial in deadline.cut(shortlist)]
        merit, wiring, chosen = max(tried, key=lambda result: result[0])
        if neurons and merit <= answers.merit + chosen.least_gain:
            break
        neurons.append((chosen.route, wiring))
        answers = judge(chosen.rows, chosen.route.addresses(wiring), answers)
        spent += answers.merit - merit
    return answers.merit - spent, answers, neurons


def hop_in_words(hop: Hop, slots: Sequence[str]) -> str:
    """`slots` has a name for each slot."""
    mode, needed, keys = hop
    which = ("the latest", "the latest earlier", "every", "the next")[mode]
    tests = [f"any {slots[needed]}"] * (needed != _NO_SLOT)
    tests += [f"the {slots[slot]} of {step_in_words(step)}" for step, slot, _, _ in keys]
    return f"to {which} sentence{' with ' * bool(tests)}{' and '.join(tests)}"


def wire_in_words(wire: Wire, slots: Sequence[str], classes: dict[int, str]) -> str:
    what, step, slot = wire
    if what in ("same", "words"):
        return f"which {classes[slot]} are equal" if what == "same" else f"each {classes[slot]}"
    if what in ("frames", "order"):
        return "the sentences' " + what
    read = {"frame": "the frame", "word": "the {}", "newest": "whether none is newer than the {}"}
    return f"{read[what].format(slots[slot] if slots else '')} of {step_in_words(step)}"


def step_in_words(step: int) -> str:
    return f"hop {step}" if step else "the question"
