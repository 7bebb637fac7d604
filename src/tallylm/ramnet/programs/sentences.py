"""Reading a prompt as sentences of a few forms: find their word classes, then hop over them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm._kernels.jit import Deadline
from tallylm.ramnet.choices import MAX_ACTIONS, best_actions, counted
from tallylm.ramnet.layers import RAMTable
from tallylm.ramnet.parts import Answer, Part, Symbols, Vocabulary
from tallylm.ramnet.programs.hops import Goals, Hop, Route, Stories, Wire, find_neurons

Sentence = tuple[Hashable, ...]
_Coded = tuple[int, ...]

_MOST_SLOTS = 16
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
        self.slots = sorted(self.slots[:_MOST_SLOTS])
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
        return rows[list(map(numbers.__getitem__, sentences))]

    def members(self, kind: int) -> list[Any]:
        return [self.words.symbols[word] for word, its in self.classes.items() if its == kind]

    def _filled(self, sentence: _Coded) -> dict[tuple[int, int], int]:
        filled: dict[tuple[int, int], int] = {}
        for word in filter(self.classes.__contains__, sentence):
            rank = sum(kind == self.classes[word] for kind, _ in filled)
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
            for position, word in enumerate(sentence):
                fillers[number, sentence[:position], sentence[position + 1 :]].add(word)
    members: dict[int, frozenset[int]] = {}
    for words in {frozenset(words) for words in fillers.values() if len(words) > 1}:
        merged = words.union(*(members.get(word, ()) for word in words))
        members |= dict.fromkeys(merged, merged)
    return {word: min(members[word]) for word in sorted(members)}


def _next_join(sentences: Sequence[_Coded], classes: dict[int, int]) -> tuple[int, int] | None:
    """The neighbour must be a word of a class, or one that never stands anywhere else."""
    counts = Counter(word for sentence in sentences for word in sentence)
    pairs = Counter(pair for sentence in sentences for pair in pairwise(sentence))
    for (left, right), count in pairs.items():
        for word, other, side in ((left, right, 1), (right, left, -1)):
            only_here = counts[other] == count and (word in classes or other not in classes)
            of_a_class = other in classes and counts[other] > count
            if counts[word] == count and (only_here or of_a_class):
                return word, side
    return None


def _joined(sentence: _Coded, word: int, side: int) -> _Coded:
    taken = {position + side for position, other in enumerate(sentence) if other == word}
    return tuple(other for position, other in enumerate(sentence) if position not in taken)


class HopReader(Part):
    """Answers a question, which is the last of some sentences, by the neurons of `hops`."""

    def learn(
        self,
        prompts: Sequence[Symbols],
        answers: Sequence[Symbols],
        deadline: Deadline,
        supports: Sequence[Sequence[int]] | None = None,
    ) -> None:
        require(all(map(len, prompts)), "a prompt ends in a question")
        statements = (tuple(sentence) for prompt in prompts for sentence in prompt[:-1])
        self.classes = WordClasses(statements, (tuple(prompt[-1]) for prompt in prompts))
        stories, wanted = self._stories(prompts), list(map(tuple, answers))
        # An answer that is always words of its story is copied, never recalled.
        present = np.zeros((len(prompts), len(self.classes.words) + 1), np.bool_)
        present[stories.owners[:, None], stories.sentences[:, :-1]] = True
        words = [np.array(self.classes.words.encode(answer), int) + 1 for answer in wanted]
        copied = [ids.all() and row[ids].all() for row, ids in zip(present, words, strict=True)]
        recalled = {answer for answer, whole in zip(wanted, copied, strict=True) if not whole}
        most = MAX_ACTIONS - _MOST_SLOTS
        require(len(recalled) <= most, f"at most {most} answers may be absent from their stories")
        self.answers = [answer for answer, _ in Counter(wanted).most_common() if answer in recalled]
        self.lists = any(len(answer) > 1 for answer in wanted if answer not in recalled)
        copies = np.zeros_like(present)
        for row, ids, whole in zip(copies, words, copied, strict=True):
            row[ids] = whole
        labels = [self.answers.index(a) if a in self.answers else -1 for a in wanted]
        supporting = None if supports is None else _supporting(stories, supports)
        goals = Goals(copies, np.array(labels), len(self.answers), _folds(prompts), supporting)
        self.neurons: list[tuple[tuple[Hop, ...], list[Wire], RAMTable]] = []
        for route, wiring in find_neurons(stories, goals, deadline):
            table = counted(goals.rows(stories, route.chains), route.addresses(wiring))
            self.neurons.append((route.hops, wiring, table))

    def read(self, prompts: Sequence[Symbols]) -> tuple[list[Answer], list[int]]:
        """Each answer, and the number of the sentence where its hops ended."""
        require(all(map(len, prompts)), "a prompt ends in a question")
        stories, slots = self._stories(prompts), len(self.classes.slots)
        best: list[tuple[float, Answer]] = [(0.0, None)] * len(prompts)
        ends = [len(prompt) - 1 for prompt in prompts]
        listed: list[dict[int, Answer]] = [{} for _ in prompts]  # by the sentence copied from
        for hops, wiring, table in self.neurons:
            route = Route.along(stories, hops)
            choices = best_actions(table, route.addresses(wiring))
            for end, action, confidence in zip(route.chains[:, -1], *choices, strict=True):
                question = stories.owners[end]
                if action >= slots:
                    answer = self.answers[action - slots]
                else:
                    answer = self.classes.words.decode([stories.sentences[end, action] - 1])
                    if confidence > 0.5:
                        listed[question][end] = answer
                if answer and confidence >= max(best[question][0], 1e-9):
                    best[question] = confidence, answer
                    ends[question] = int(end - stories.starts[end])
        answers = [answer for _, answer in best]
        for question, copies in enumerate(listed):
            if self.lists and answers[question] in copies.values():
                words = (word for end in sorted(copies) for word in copies[end] or ())
                answers[question] = tuple(dict.fromkeys(words))
        return answers, ends

    def _stories(self, prompts: Sequence[Symbols]) -> Stories:
        sentences = self.classes.read([tuple(row) for prompt in prompts for row in prompt])
        classes = [kind for kind, _ in self.classes.slots]
        return Stories.of(sentences, list(map(len, prompts)), classes)


def _supporting(stories: Stories, supports: Sequence[Sequence[int]]) -> Array:
    """A mask of the sentences that matter."""
    require(len(supports) == len(stories.questions), "give supports for each prompt")
    mask = np.zeros(len(stories.owners), np.bool_)
    for question, numbers in zip(stories.questions, supports, strict=True):
        start = stories.starts[question]
        inside = all(0 <= number < question - start for number in numbers)
        require(inside, "supports must be numbers of each prompt's own sentences")
        mask[start + np.array(numbers, int)] = True
    return mask


def _folds(prompts: Sequence[Symbols]) -> Array:
    """Questions on one story are alike, so they are left out together."""
    goes_on = (a[:-1] == b[: len(a) - 1] and len(a) > 1 for a, b in pairwise(prompts))
    return np.cumsum([0, *(not same for same in goes_on)])
