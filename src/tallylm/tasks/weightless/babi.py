"""The 20 bAbI tasks (Weston et al., 2015), with 1,000 training questions each."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np

from tallylm import datasets
from tallylm.errors import InputError
from tallylm.ramnet.solvers import StoryReader
from tallylm.tasks.interface import Example, Split, TaskResult
from tallylm.tasks.weightless.base import Figures, Location, Problem, SolverTask
from tallylm.tasks.weightless.files import lines_of, locate_pairs

_PASS = 0.95
_TAUGHT = ", taught"
_LINE = re.compile(r"(\d+)\s+([^\t]+)(?:\t+([^\t]+)\t+([\d\s]+))?")

Story = list[tuple[Example, list[int]]]
"""Its questions, each with the numbers of its supporting sentences."""


def read_babi(path: Path) -> list[Story]:
    """A word is a run of letters or digits, in lower case. That is all the parsing there is."""
    stories: list[Story] = []
    sentences: dict[int, tuple[str, ...]] = {}
    for line, place in lines_of(path):
        found = _LINE.fullmatch(line.lower())
        if not found or not (stories or found[1] == "1") or (not found[3] and "?" in line):
            raise InputError(f"{place}: expected a number and a sentence, or a question with tabs")
        if found[1] == "1":
            stories.append([])
            sentences = {}
        words = tuple(re.findall(r"\w+", found[2]))
        if not found[3]:
            sentences[int(found[1])] = words
        elif sentences.keys() >= (supports := set(map(int, found[4].split()))):
            example = Example((*sentences.values(), words), tuple(re.findall(r"\w+", found[3])))
            stories[-1].append((example, [n for n, own in enumerate(sentences) if own in supports]))
        else:
            raise InputError(f"{place}: a supporting fact is not in the story")
    if not any(stories):
        raise InputError(f"{path} holds no questions")
    return stories


class Babi(SolverTask):
    """Hops over sentences answer bAbI's questions, with and without the supporting facts."""

    solver = StoryReader
    reference = "MemNN, with supporting facts: 0.93; MemN2N: 0.876; LSTM: 0.49"
    structure = (
        "sentences of words; rules that find word classes and join names; up to 3 hops to the "
        "latest, earlier, next or all sentences with an equal word; wires for equality, order and "
        "recency; copy a word or recall an answer; lists joined in story order"
    )

    def __init__(self, *, data: Location | None = None, control: str | None = None) -> None:
        super().__init__(control=control)
        found = (re.fullmatch(r"(babi/en/qa(\d+)_(.+)_)train.txt", name) for name in datasets.FILES)
        numbered = sorted((int(own[2]), own[3], own[1]) for own in found if own)
        patterns = {
            f"{n} {name.replace('-', ' ')}": start + "{}.txt" for n, name, start in numbered
        }
        self.files = locate_pairs(data, patterns)

    def problems(self, chance: Random) -> Iterator[Problem]:
        for name, (train, test) in self.files.items():
            stories = read_babi(train)
            questions = [own for story in chance.sample(stories, len(stories)) for own in story]
            examples, supports = map(list, zip(*questions, strict=True))
            split = Split([example for story in read_babi(test) for example, _ in story], False)
            yield Problem(examples, {name: split})
            yield Problem(examples, {name + _TAUGHT: split}, {"supports": supports})

    def trial(self, seed: int) -> Figures:
        figures = super().trial(seed)
        for suffix in ("", _TAUGHT):
            own = [figures[name + suffix] for name in self.files]
            means = {
                key: float(np.mean([each[key] for each in own])) for key in ("accuracy", "baseline")
            }
            figures["mean" + suffix] = means | {"headline": not suffix}
        return figures

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        result = super().run(seeds, folder)
        table = {
            name: result.table[name] | {"taught": result.table[name + _TAUGHT]["mean"]}
            for name in (*self.files, "mean")
        }
        detail = {
            "tasks": len(self.files),
            "passed": sum(table[name]["mean"] >= _PASS for name in self.files),
            "mean_with_supporting_facts": table["mean"]["taught"],
        }
        return replace(result, table=table, detail=detail | result.detail)
