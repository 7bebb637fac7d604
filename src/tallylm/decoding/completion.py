"""The likeliest words after a context, by a best-first search over the step path."""

import math
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import exclusive_kernel
from tallylm._kernels.memory import read
from tallylm.decoding.lexicon import KnownWords, plain_spelling
from tallylm.decoding.words import APOSTROPHES, NO_WORD, Place, Speller, Stage, Table
from tallylm.evaluation.stepping import Path, Stepper, spell_tail
from tallylm.interface import ALL_TOKENS, Groups

_MIN_PROBS = (5e-4, 1e-5, 1e-7, 0.0)  # how far groups are opened, each time that more is needed
_TOLERANCE = 1e-3  # the share of a word's probability that may be left in groups
_STEPS, _STEPS_FOR_A_WORD = 96, 32  # at most, since a poor model would lead the search everywhere
_MOST_WEIGHTS = 1 << 26  # of all nodes together
_TAKEN = -1.0  # the weight of a branch that has been followed
_IN_ORDER = np.zeros(0, np.int64)  # stands for the ids 0, 1, 2, ...
_SURE = 0.5
_LONGEST_UNSPACED, _LONGEST_IDEOGRAPHS = 12, 4  # characters


class Completion(NamedTuple):
    """A word that `complete` offers.

    Examples:
        >>> (word,) = model.complete("the ca", k=1)
        >>> word.text, word.start, word.rest
        ('cat', 4, 't')
    """

    text: str
    """The whole word."""
    log_prob: float
    """The natural log of the probability that `rest` follows the prompt, and the word ends."""
    start: int
    """Where the word would start in the prompt."""
    rest: str
    """What to add to the prompt, with any white space that comes before the word."""


class _Node:
    """Some tokens after the context, and the probability of each branch that is yet to be taken."""

    __slots__ = ("left", "level", "path", "prob", "table", "text", "unseen", "weights")
    unseen: float  # the probability of the tokens that are still in groups

    def __init__(self, path: Path, text: str, prob: float, table: Table) -> None:
        self.path, self.text, self.prob, self.table = path, text, prob, table
        self.weights = np.zeros(len(table.branches))
        self.level = 0  # in `_MIN_PROBS`
        self.left = len(table.branches)  # no fewer than those that are yet to be taken


class WordSearch:
    """Each node waits in a heap under the probability of its best branch, so words come in order.

    A word that can be spelled in several ways gets the probability of the likeliest.
    """

    def __init__(self, stepper: Stepper, speller: Speller, known: KnownWords | None) -> None:
        self._stepper, self._speller, self._known = stepper, speller, known
        self._begun = ""
        state = stepper.state
        self._outcomes = state.outcomes if isinstance(state, Groups) else None
        self._heap: list[tuple[float, int, int, float, _Node | str]] = []
        self._order = count()

    def best(self, prompt: str, tail: bytes, k: int, gap: str = "") -> list[Completion]:
        """The stepper's context is the prompt less its `tail`. A last `gap` is not typed yet."""
        begun, stage = self._speller.word_begun(prompt)
        self._heap, self._begun = [], begun
        if self._known:
            self._known.set_typed(prompt.removesuffix(begun))
        self._open(stage, tail, gap)
        found: dict[str, Completion] = {}
        steps = min(_STEPS + _STEPS_FOR_A_WORD * k, _MOST_WEIGHTS // len(self._speller))
        while self._heap and len(found) < k:
            priority, _, number, weight, node = heappop(self._heap)
            if not isinstance(node, str):
                steps -= self._take(node, number, weight, steps > 0)
                continue
            rest = node.rstrip(APOSTROPHES)
            added = rest.lstrip()
            if added or (begun and stage is Stage.INSIDE):
                start = len(prompt) - len(begun) + len(rest) - len(added) - len(gap)
                word = Completion(begun + added, math.log(min(-priority, 1)), start, rest)
                found.setdefault(plain_spelling(word.text), word)
        return list(found.values())

    def _open(self, stage: Stage, tail: bytes, gap: str) -> None:
        if not tail:
            self._visit((), gap, 1.0, Place(stage))
            return
        openings, total = spell_tail(self._stepper, self._speller.index, tail)
        for path, log_prob, missing, probs in openings:
            self._visit(path, "", math.exp(log_prob - total), Place(stage, missing=missing), probs)

    def _visit(
        self, path: Path, text: str, prob: float, place: Place, probs: Array | None = None
    ) -> bool:
        """Expand a new node, with only the branches that may spell a known word, if it has any."""
        node = _Node(path, text, prob, self._speller.table(place))
        if self._known and place.stage is not Stage.BEFORE:
            if not (numbers := node.table.leading_to(self._known.following(self._word(text)))):
                return False
            node.weights[:] = _TAKEN
            node.weights[numbers], node.left = 0.0, len(numbers)
        self._expand(node, probs)
        return True

    def _word(self, text: str) -> str:
        return self._begun + text.lstrip()

    def _expand(self, node: _Node, probs: Array | None = None) -> None:
        """Weigh a node's branches, by the `probs` of its table's tokens if those are known."""
        tokens, numbers, ids = node.table.tokens, node.table.numbers, _IN_ORDER
        if probs is None:
            self._stepper.go(node.path)
            if tokens is not None:
                probs = np.exp(self._stepper.log_probs_of(tokens), dtype=np.float64)
            elif self._outcomes:
                ids, probs = self._outcomes(ALL_TOKENS, _MIN_PROBS[node.level])
            else:
                probs = np.exp(self._stepper.state.next_log_probs(), dtype=np.float64)
        node.unseen = _weigh(ids, probs, numbers, node.weights)
        self._queue(node, NO_WORD)

    def _queue(self, node: _Node, taken: int) -> None:
        number, weight = _best_but(node.weights, taken)
        if bound := node.prob * (weight + node.unseen):
            heappush(self._heap, (-bound, next(self._order), number, weight, node))

    def _take(self, node: _Node, number: int, weight: float, may_step: bool) -> bool:
        """Follow a node's best branch, and say whether that took a step of the model."""
        text, place, token = node.table.branches[number]
        if place and not may_step:
            node.weights[node.table.go_on] = _TAKEN
            self._queue(node, number)
            return False
        if node.unseen > (weight if place else _TOLERANCE * weight):
            node.level += 1
            self._expand(node)
            return True
        node.left -= 1
        if node.left:
            self._queue(node, number)
        text, prob = node.text + text, node.prob * weight
        if place is None:
            if self._may_offer(self._word(text).rstrip(APOSTROPHES)):
                self._finish(text, prob)
            return False
        if place.stage is not Stage.UNSPACED:
            return self._visit((*node.path, token), text, prob, place)
        self._finish(*self._extended((*node.path, token), text, prob, place))
        return True

    def _may_offer(self, word: str) -> bool:
        """In a script without spaces, no word is known or unknown."""
        known = self._known
        return not known or "" in known.following(word) or not self._speller.words_in(word)

    def _finish(self, text: str, prob: float) -> None:
        if prob:
            heappush(self._heap, (-prob, next(self._order), 0, 0.0, text))

    def _extended(self, path: Path, text: str, prob: float, place: Place) -> tuple[str, float]:
        """A word of a script without spaces, with each further character that the model expects."""
        longest = _LONGEST_IDEOGRAPHS if text[-1] >= "\u3400" else _LONGEST_UNSPACED
        share = 1.0  # the probability of the tokens since the last whole character
        while len(text) < longest:
            self._stepper.go(path)
            logs = self._stepper.state.next_log_probs()
            token = int(logs.argmax())
            share *= math.exp(logs[token])
            if share < _SURE or not (branch := self._speller.branch(place, token)):
                break
            if branch.text:
                text, prob, share = text + branch.text, prob * share, 1.0
            if not branch.place:
                break
            path, place = (*path, token), branch.place
        return text, prob


@exclusive_kernel
def _weigh(ids: Array, probs: Array, numbers: Array, weights: Array) -> float:
    """Sum the probabilities of each branch that is not taken, and return that of the groups."""
    for number in range(len(weights)):
        weights[number] = min(weights[number], 0.0)
    unseen = 0.0
    for i in range(min(len(probs), len(ids) or len(numbers))):
        token = read(ids, i) if len(ids) else i
        if token < 0:
            unseen += probs[i]
        elif token < len(numbers) and weights[numbers[token]] != _TAKEN:
            weights[numbers[token]] += probs[i]
    return unseen


@exclusive_kernel
def _best_but(weights: Array, taken: int) -> tuple[int, float]:
    """Mark a branch as taken, and find the best of those that are left."""
    weights[taken] = _TAKEN
    best, most = NO_WORD, 0.0
    for number in range(len(weights)):
        if read(weights, number) > most:
            best, most = number, read(weights, number)
    return best, most
