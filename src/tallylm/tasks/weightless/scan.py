"""SCAN (Lake and Baroni, 2018): commands into actions."""

import re
from collections.abc import Iterator
from pathlib import Path
from random import Random

from tallylm.errors import InputError
from tallylm.ramnet.solvers import Rewriter
from tallylm.tasks.interface import Example, Split
from tallylm.tasks.weightless.base import Location, Problem, SolverTask
from tallylm.tasks.weightless.files import lines_of, locate_pairs

_SPLITS = {"simple": "simple", "length": "length", "add jump": "addprim_jump"}


def read_scan(path: Path) -> list[Example]:
    examples = []
    for line, place in lines_of(path):
        if not (found := re.fullmatch(r"in:\s(.+)\sout:\s(.+)", line.lower())):
            raise InputError(f"{place}: a line reads IN: command OUT: actions")
        examples.append(Example(tuple(found[1].split()), tuple(found[2].split())))
    return examples


class Scan(SolverTask):
    """A stack machine finds SCAN's grammar from commands and their actions."""

    solver = Rewriter
    reference = "neural-symbolic stack machine: 1.00; plain seq2seq fails length and add jump"
    structure = (
        "SCAN's word order: operators follow a value or stand between two, and one joins "
        "neighbours; a stack; templates; a preference for short templates and for binding from "
        "the left; new words one at a time"
    )

    def __init__(self, *, data: Location | None = None, control: str | None = None) -> None:
        super().__init__(control=control)
        patterns = {name: f"scan/tasks_{{}}_{own}.txt" for name, own in _SPLITS.items()}
        self.files = locate_pairs(data, patterns)

    def problems(self, chance: Random) -> Iterator[Problem]:
        for name, (train, test) in self.files.items():
            yield Problem(list(dict.fromkeys(read_scan(train))), {name: Split(read_scan(test))})
