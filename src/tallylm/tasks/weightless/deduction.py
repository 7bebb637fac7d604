"""Proofs from random Horn rules, deeper than any that were shown; and ProofWriter."""

from collections.abc import Iterator, Sequence
from random import Random

from tallylm import progress
from tallylm.errors import InputError
from tallylm.ramnet.solvers import Chainer
from tallylm.tasks.interface import Example, Split
from tallylm.tasks.weightless.base import GeneratedTask, Location, Problem
from tallylm.tasks.weightless.files import locate_pairs
from tallylm.tasks.weightless.proofwriter import read_proofwriter

Rule = tuple[str, ...]
"""Its conditions, then its conclusion. A fact has no conditions."""

_TRAINED_DEPTH, _TESTED_DEPTHS = 2, (2, 4, 6, 8, 10)


def proof_depths(rules: Sequence[Rule]) -> dict[str, int]:
    """The oracle: each symbol that follows, and the least depth of its proof."""
    depths: dict[str, int] = {}
    for depth in range(len(rules)):
        found = [rule[-1] for rule in rules if depths.keys() >= set(rule[:-1])]
        if depths.keys() >= set(found):
            break
        depths = dict.fromkeys(found, depth) | depths
    return depths


def deduction_example(chance: Random, depth: int) -> Example:
    """Two chains of that depth among other rules, and a question about the end of either.

    One is a proof. The other is a near miss: at one level it needs a symbol that nothing gives.
    """

    def fresh(count: int) -> list[str]:
        return [f"{chance.getrandbits(48):x}" for _ in range(count)]

    while True:
        facts, idle, chains = fresh(3), fresh(3), (fresh(depth + 1), fresh(depth + 1))
        rules: list[Rule] = [(fact,) for fact in facts]
        for steps, broken in zip(chains, (-1, chance.randint(0, depth)), strict=True):
            rules += [(steps[0],)] * (broken != 0)
            for level in range(1, depth + 1):
                others = chance.sample([*facts, *steps[: level - 1]], 2)
                others = [idle[0], others[0]] if level == broken else others
                conditions = [steps[level - 1], *others[: chance.randint(level == broken, 2)]]
                rules.append((*chance.sample(conditions, len(conditions)), steps[level]))
        names = [*facts, *idle, *chains[0], *chains[1]]
        sizes = chance.choices((2, 3, 4), k=chance.randint(0, depth + 3))
        rules += [tuple(chance.sample(names, size)) for size in sizes]
        depths, (proved, missed) = proof_depths(rules), (steps[-1] for steps in chains)
        if depths.get(proved) == depth and missed not in depths:
            goal, answer = chance.choice([(proved, "yes"), (missed, "no")])
            return Example((*chance.sample(rules, len(rules)), (goal,)), (answer,))


class Deduction(GeneratedTask):
    """One table learns when a rule fires from proofs of depth 2, and goes on to depth 10."""

    solver = Chainer
    structure = (
        "a set of proved symbols; bits that say which of a sentence's are in it; a loop until "
        "nothing changes. ProofWriter's English is turned into rules by fixed patterns, and plain "
        "forward chaining answers them all with no training"
    )

    def __init__(
        self, *, data: Location | None = None, examples: int = 200, control: str | None = None
    ) -> None:
        """`data` holds ProofWriter's `train.json` and `test.json`."""
        super().__init__(examples=examples, control=control)
        try:
            self.files = list(locate_pairs(data, {"": "proofwriter/{}.json"}).values())
        except InputError as error:
            if data is not None:
                raise
            progress.warn(f"ProofWriter is left out: {error}")
            self.files = []

    def problems(self, chance: Random) -> Iterator[Problem]:
        tests = {
            f"depth {depth}": Split(
                [deduction_example(chance, depth) for _ in range(self.examples)]
            )
            for depth in _TESTED_DEPTHS
        }
        depths = (chance.randint(0, _TRAINED_DEPTH) for _ in range(2000))
        yield Problem([deduction_example(chance, depth) for depth in depths], tests)
        for train, test in (map(read_proofwriter, pair) for pair in self.files):
            tests = {"ProofWriter (computed)": Split(test, False)}
            yield Problem(chance.sample(train, len(train)), tests)
