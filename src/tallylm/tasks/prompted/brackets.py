"""Finding the first error in a string of brackets."""

from collections import Counter
from random import Random
from typing import Any, ClassVar

from tallylm.errors import require
from tallylm.tasks.interface import Example, Split
from tallylm.tasks.prompted.base import PromptTask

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


def balanced_string(chance: Random, pairs: int, depth: int, generator: str) -> str:
    """Open or close by a fair coin, never above `depth`. `peak` must reach it once."""
    goal = min(depth, pairs) if generator == "peak" else 0
    text: list[str] = []
    stack: list[str] = []
    while pairs or stack:
        if len(stack) >= goal:
            goal = 0
        must_open = not stack or len(stack) - 1 + pairs < goal
        if pairs and len(stack) < depth and (must_open or chance.random() < 0.5):
            kind = int(3 * chance.random())
            text.append(OPENERS[kind])
            stack.append(CLOSERS[kind])
            pairs -= 1
        else:
            text.append(stack.pop())
    return "".join(text)


def _edited(chance: Random, text: str) -> str:
    """Drop a closer (30%), drop an opener (30%) or replace a bracket."""
    lot = chance.random()
    if lot >= 0.6:
        return _replaced(chance, text, 1)
    among = CLOSERS if lot < 0.3 else OPENERS
    place = chance.choice([index for index, bracket in enumerate(text) if bracket in among])
    return text[:place] + text[place + 1 :]


def _replaced(chance: Random, text: str, count: int) -> str:
    for place in chance.sample(range(len(text)), min(count, len(text))):
        other = chance.choice((OPENERS + CLOSERS).replace(text[place], ""))
        text = text[:place] + other + text[place + 1 :]
    return text


class Brackets(PromptTask):
    """A transformer finds the first error in a string of brackets."""

    symbols = OPENERS + CLOSERS + "0123456789-"
    reference = "OpenMythos at depths 2 and 20: 1.00 and 0.71 in a short run, 0.66 and 0.36 in full"
    defaults: ClassVar = {"steps": 3500}

    def __init__(self, *, variant: str = VARIANTS[0], **options: Any) -> None:
        require(variant in VARIANTS, f"--variant takes {', '.join(VARIANTS)}, not {variant!r}")
        self.variant = variant
        super().__init__(**options)

    def example(self, chance: Random, depth: int, generator: str, pairs: int = 0) -> Example:
        pairs = pairs or chance.randint(max(1, depth - 1), min(2 * depth, _MOST_PAIRS))
        text = balanced_string(chance, pairs, depth, generator)
        if chance.random() < 0.5:
            thrice = self.variant == "three-errors"
            text = _replaced(chance, text, 3) if thrice else _edited(chance, text)
        answer = first_error(text)
        return Example(text, str(int(answer == BALANCED)) if self.variant == "balanced" else answer)

    def draw(self, chance: Random, level: float) -> Example:
        depth = chance.choice(DEPTHS[: 2 + int(level * (len(DEPTHS) - 2))])
        return self.example(chance, depth, chance.choice(GENERATORS))

    def splits(self, chance: Random) -> dict[str, Split]:
        def split(depth: int, generator: str, least: int = 0, most: int = 0) -> Split:
            sizes = (chance.randint(least, most) for _ in range(self.examples))
            examples = [self.example(chance, depth, generator, pairs) for pairs in sizes]
            return Split(examples, headline=not most)

        trained = {f"{kind} {depth}": split(depth, kind) for kind in GENERATORS for depth in DEPTHS}
        return trained | {
            "nest of 35": split(35, "peak", 35, 35),
            "41-49 pairs": split(20, "peak", 41, _MOST_PAIRS),
        }

    def trivial_answer(self) -> str:
        return "1" if self.variant == "balanced" else BALANCED

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"variant": self.variant}
        if self.variant == "balanced":
            examples = self.validation(Random(0))
            right = [_counts_match(text) == (answer == "1") for text, answer in examples]
            facts["counting_shortcut"] = sum(right) / len(right)
        return facts


def _counts_match(text: Any) -> bool:
    counts = Counter(text)
    return all(counts[a] == counts[b] for a, b in zip(OPENERS, CLOSERS, strict=True))
