"""Which words stand in each other's places, found from sentences alone."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

import numpy as np

from tallylm.arrays import Array
from tallylm.ramnet.parts import Part
from tallylm.ramnet.solvers.base import Vocabulary

Sentence = tuple[Hashable, ...]
_Coded = tuple[int, ...]

MOST_SLOTS = 16
_GAP = -2
_IN_A_CLASS = 2  # slots, for a class that can stand more than once in a sentence


class WordClasses(Part):
    """Reads a sentence as a frame and some slots, each holding a word of one class.

    Two words share a class if two sentences differ in them alone. A word that always has the same
    neighbour takes it in, so that a name of several words is one word.
    """

    def __init__(self, statements: Iterable[Sentence], questions: Iterable[Sentence]) -> None:
        groups = list(dict.fromkeys(statements)), list(dict.fromkeys(questions))
        self.words = Vocabulary([*groups[0], *groups[1]])
        coded = [[tuple(self.words.encode(sentence)) for sentence in group] for group in groups]
        self.joins: list[tuple[int, int]] = []  # a word, and the side whose neighbour it takes in
        classes = _classes(coded)
        while join := _next_join([*coded[0], *coded[1]], classes):
            self.joins.append(join)
            coded = [[_joined(sentence, *join) for sentence in group] for group in coded]
        self.classes = _classes(coded)
        self.slots: list[tuple[int, int]] = []  # a class, and which of its words in the sentence
        for sentence in (*coded[0], *coded[1]):
            self.slots += [slot for slot in self._filled(sentence) if slot not in self.slots]
        self.slots = sorted(self.slots[:MOST_SLOTS])
        self.frames = Vocabulary([map(self._frame, (*coded[0], *coded[1]))])

    def read(self, sentences: Sequence[Sentence]) -> Array:
        """A row for each: its word in each slot, from 1 and 0 for none, then its frame."""
        numbers = {sentence: number for number, sentence in enumerate(dict.fromkeys(sentences))}
        rows = np.zeros((len(numbers), len(self.slots) + 1), np.int64)
        for row, sentence in zip(rows, numbers, strict=True):
            coded = tuple(self.words.encode(sentence))
            for join in self.joins:
                coded = _joined(coded, *join)
            filled = self._filled(coded)
            row[:-1] = [filled.get(slot, -1) + 1 for slot in self.slots]
            row[-1] = self.frames.encode([self._frame(coded)])[0] + 1
        table: Array = rows[list(map(numbers.__getitem__, sentences))]
        return table

    def _filled(self, sentence: _Coded) -> dict[tuple[int, int], int]:
        filled: dict[tuple[int, int], int] = {}
        for word in filter(self.classes.__contains__, sentence):
            rank = sum(own == self.classes[word] for own, _ in filled)
            if rank < _IN_A_CLASS:
                filled[self.classes[word], rank] = word
        return filled

    def _frame(self, sentence: _Coded) -> _Coded:
        return tuple(_GAP - self.classes[w] if w in self.classes else w for w in sentence)


def _classes(groups: Sequence[Sequence[_Coded]]) -> dict[int, int]:
    """Each word that has a class, with the least word of that class."""
    fillers = defaultdict(set)
    for number, group in enumerate(groups):
        for sentence in group:
            for place, word in enumerate(sentence):
                fillers[number, sentence[:place], sentence[place + 1 :]].add(word)
    members: dict[int, frozenset[int]] = {}
    for words in {frozenset(words) for words in fillers.values() if len(words) > 1}:
        merged = words.union(*(members.get(word, ()) for word in words))
        members |= dict.fromkeys(merged, merged)
    return {word: min(members[word]) for word in sorted(members)}


def _next_join(sentences: Sequence[_Coded], classes: dict[int, int]) -> tuple[int, int] | None:
    """The neighbour must be a word of a class, or one that never stands anywhere else."""
    counts = Counter(word for sentence in sentences for word in sentence)
    pairs = Counter(pair for own in sentences for pair in pairwise(own))
    for (left, right), count in pairs.items():
        for word, other, side in ((left, right, 1), (right, left, -1)):
            only_here = counts[other] == count and (word in classes or other not in classes)
            if counts[word] == count and (
                only_here or (other in classes and counts[other] > count)
            ):
                return word, side
    return None


def _joined(sentence: _Coded, word: int, side: int) -> _Coded:
    taken = {place + side for place, own in enumerate(sentence) if own == word}
    return tuple(own for place, own in enumerate(sentence) if place not in taken)
