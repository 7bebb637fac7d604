"""The bracket task of the OpenMythos study, alone and trained jointly with addition."""

from collections.abc import Sequence
from random import Random
from typing import Any, ClassVar

from tallylm._base.errors import require
from tallylm.tasks.addition import LONGER_SIZES, Addition
from tallylm.tasks.base import Example, Split
from tallylm.tasks.prompted import Placed, PromptTask

OPENERS, CLOSERS = "([{", ")]}"
DEPTHS = (2, 4, 6, 8, 10, 12, 16, 20)
GENERATORS = ("cap", "peak")
VARIANTS = ("first-error", "balanced", "three-errors")
BALANCED = "--"
_MOST_PAIRS = 49  # so that every index has two digits


def first_error(text: str) -> str:
    """Where a closer finds no opener or the wrong one; else the length, if openers remain."""
    stack = []
    for index, bracket in enumerate(text):
        if bracket in OPENERS:
            stack.append(CLOSERS[OPENERS.index(bracket)])
        elif not stack or stack.pop() != bracket:
            return f"{index:02}"
    return f"{len(text):02}" if stack else BALANCED


def balanced_string(rng: Random, pairs: int, depth: int, generator: str) -> str:
    """Open or close by a fair coin, never above `depth`. `peak` must reach it once."""
    goal = min(depth, pairs) if generator == "peak" else 0
    text: list[str] = []
    stack: list[str] = []
    while pairs or stack:
        if len(stack) >= goal:
            goal = 0
        must_open = not stack or len(stack) - 1 + pairs < goal
        if pairs and len(stack) < depth and (must_open or rng.random() < 0.5):
            kind = int(3 * rng.random())
            text.append(OPENERS[kind])
            stack.append(CLOSERS[kind])
            pairs -= 1
        else:
            text.append(stack.pop())
    return "".join(text)


def _edited(rng: Random, text: str) -> str:
    """Drop a closer (30%), drop an opener (30%) or replace a bracket."""
    lot = rng.random()
    if lot >= 0.6:
        return _replaced(rng, text, 1)
    among = CLOSERS if lot < 0.3 else OPENERS
    position = rng.choice([index for index, bracket in enumerate(text) if bracket in among])
    return text[:position] + text[position + 1 :]


def _replaced(rng: Random, text: str, count: int) -> str:
    for position in rng.sample(range(len(text)), min(count, len(text))):
        other = rng.choice((OPENERS + CLOSERS).replace(text[position], ""))
        text = text[:position] + other + text[position + 1 :]
    return text


class Brackets(PromptTask):
    """Finding the first error in a string of brackets."""

    symbols = OPENERS + CLOSERS + "0123456789-"
    reference = "OpenMythos at depths 2 and 20: 1.00 and 0.71 in a short run, 0.66 and 0.36 in full"
    defaults: ClassVar = {"steps": 3500}

    def __init__(self, *, variant: str = VARIANTS[0], **options: Any) -> None:
        require(variant in VARIANTS, f"--variant takes {', '.join(VARIANTS)}, not {variant!r}")
        self.variant = variant
        super().__init__(**options)

    def example(self, rng: Random, depth: int, generator: str, pairs: int = 0) -> Example:
        pairs = pairs or rng.randint(max(1, depth - 1), min(2 * depth, _MOST_PAIRS))
        text = balanced_string(rng, pairs, depth, generator)
        if rng.random() < 0.5:
            thrice = self.variant == "three-errors"
            text = _replaced(rng, text, 3) if thrice else _edited(rng, text)
        answer = first_error(text)
        return Example(text, str(int(answer == BALANCED)) if self.variant == "balanced" else answer)

    def draw(self, rng: Random, level: float) -> Example:
        depth = rng.choice(DEPTHS[: 2 + int(level * (len(DEPTHS) - 2))])
        return self.example(rng, depth, rng.choice(GENERATORS))

    def splits(self, rng: Random) -> dict[str, Split]:
        def split(depth: int, generator: str, least: int = 0, most: int = 0) -> Split:
            sizes = (rng.randint(least, most) for _ in range(self.examples))
            examples = [self.example(rng, depth, generator, pairs) for pairs in sizes]
            return Split(examples, headline=not most)

        trained = {f"{kind} {depth}": split(depth, kind) for kind in GENERATORS for depth in DEPTHS}
        return trained | {
            "nest of 35": split(35, "peak", 35, 35),
            "41-49 pairs": split(20, "peak", 41, _MOST_PAIRS),
        }

    def placed(self, example: Example, kind: str, rng: Random | None) -> Placed:
        """Half the training strings are numbered from above 0, so that every index is learned."""
        if rng is None or kind == "none" or rng.random() < 0.5:
            return example, None
        text, answer = example
        start = rng.randint(0, 2 * _MOST_PAIRS - len(text))
        if self.variant != "balanced" and answer != BALANCED:
            answer = f"{int(str(answer)) + start:02}"
        return Example(text, answer), range(start, start + len(text) + 1 + len(answer))

    def trivial_answer(self) -> str:
        return "1" if self.variant == "balanced" else BALANCED

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"variant": self.variant}
        if self.variant == "balanced":
            examples = self.validation(Random(0))
            right = [_counts_match(text) == (answer == "1") for text, answer in examples]
            facts["counting_shortcut"] = sum(right) / len(right)
        return facts


def _counts_match(text: Sequence[str]) -> bool:
    return all(text.count(a) == text.count(b) for a, b in zip(OPENERS, CLOSERS, strict=True))


class Joint(PromptTask):
    """Brackets and addition together, in one model."""

    symbols = sorted({*Brackets.symbols, *Addition.symbols})
    defaults: ClassVar = {"steps": 6000}

    def __init__(self, **options: Any) -> None:
        self.parts = Brackets(**options), Addition(**options)
        super().__init__(**options)

    def draw(self, rng: Random, level: float) -> Example:
        return rng.choice(self.parts).draw(rng, level)

    def splits(self, rng: Random) -> dict[str, Split]:
        splits = {name: split for part in self.parts for name, split in part.splits(rng).items()}
        del splits[f"{LONGER_SIZES[-1]} digits"]  # it passes the context
        return splits
