"""Answering a question about a story by hops over its sentences."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tallylm.arrays import Array
from tallylm.errors import require
from tallylm.ramnet.layers import RAMTable
from tallylm.ramnet.solvers.base import Answer, Solver, Symbols
from tallylm.ramnet.solvers.hops import Hop, Stories, Wire
from tallylm.ramnet.solvers.routes import Goals, Route, find_neurons
from tallylm.ramnet.solvers.word_classes import MOST_SLOTS, WordClasses
from tallylm.ramnet.voting import MAX_ACTIONS, counted, verdicts


class StoryReader(Solver):
    """A prompt is some sentences and last a question, each a row of words.

    Each neuron follows up to three hops from the question, reads a few things about the sentences
    that it reached, and either copies a word of the last or gives a stored answer. The surest
    neuron is heard. Hops and wiring are found by search.

    `fit(..., supports=...)` takes, for each prompt, the numbers of the sentences that matter.
    They decide which routes the search goes on from, and nothing else.
    """

    def _learn(
        self,
        prompts: Sequence[Symbols],
        answers: Sequence[Symbols],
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
        copied = [own.all() and row[own].all() for row, own in zip(present, words, strict=True)]
        recalled = {answer for answer, own in zip(wanted, copied, strict=True) if not own}
        commonest = [answer for answer, _ in Counter(wanted).most_common() if answer in recalled]
        room = MAX_ACTIONS - MOST_SLOTS
        require(len(commonest) <= room, f"at most {room} answers may be absent from their stories")
        self.answers = commonest
        self.lists = any(len(answer) > 1 for answer in wanted if answer not in recalled)
        copies = np.zeros_like(present)
        for row, own, whole in zip(copies, words, copied, strict=True):
            row[own] = whole
        labels = [self.answers.index(a) if a in self.answers else -1 for a in wanted]
        supporting = None
        if supports is not None:
            inside = (
                0 <= n < len(p) - 1 for p, own in zip(prompts, supports, strict=False) for n in own
            )
            require(
                len(supports) == len(prompts) and all(inside), "give each prompt's own sentences"
            )
            supporting = np.zeros(len(stories.owners), np.bool_)
            for start, own in zip(stories.starts[stories.questions], supports, strict=True):
                supporting[start + np.array(own, int)] = True
        goals = Goals(copies, np.array(labels), len(self.answers), _folds(prompts), supporting)
        self.neurons: list[tuple[tuple[Hop, ...], list[Wire], RAMTable]] = [
            (
                route.hops,
                wiring,
                counted(goals.rows(stories, route.chains), route.addresses(wiring)),
            )
            for route, wiring in find_neurons(stories, goals)
        ]

    def _answer(self, prompts: Sequence[Symbols]) -> list[Answer]:
        require(all(map(len, prompts)), "a prompt ends in a question")
        stories, slots = self._stories(prompts), len(self.classes.slots)
        best: list[tuple[float, Answer]] = [(0.0, None)] * len(prompts)
        listed: list[dict[int, Answer]] = [{} for _ in prompts]  # by the sentence copied from
        for hops, wiring, table in self.neurons:
            route = Route.along(stories, hops)
            ends: Array = route.chains[:, -1]
            for end, action, sureness in zip(
                ends, *verdicts(table, route.addresses(wiring)), strict=True
            ):
                question = stories.owners[end]
                if action >= slots:
                    answer = self.answers[action - slots]
                else:
                    answer = self.classes.words.decode([stories.sentences[end, action] - 1])
                    if sureness > 0.5:
                        listed[question][end] = answer
                if answer and sureness >= max(best[question][0], 1e-9):
                    best[question] = sureness, answer
        answers = [answer for _, answer in best]
        for question, own in enumerate(listed):
            if self.lists and answers[question] in own.values():
                words = (word for end in sorted(own) for word in own[end] or ())
                answers[question] = tuple(dict.fromkeys(words))
        return answers

    def _stories(self, prompts: Sequence[Symbols]) -> Stories:
        sentences = self.classes.read([tuple(own) for prompt in prompts for own in prompt])
        classes = [own for own, _ in self.classes.slots]
        return Stories.of(sentences, list(map(len, prompts)), classes)


def _folds(prompts: Sequence[Symbols]) -> Array:
    """Questions on one story are alike, so they are left out together."""
    goes_on = (a[:-1] == b[: len(a) - 1] and len(a) > 1 for a, b in pairwise(prompts))
    return np.cumsum([0, *(not same for same in goes_on)])
