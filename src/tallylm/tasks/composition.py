"""Tasks whose answer takes a chain of steps, and so needs more loops the longer the chain is."""

from random import Random
from typing import ClassVar

from tallylm.tasks.base import Example, Split
from tallylm.tasks.prompted import PromptTask

VALUES, FUNCTIONS = "01234567", "abcdefgh"
TABLES = {
    name: dict(zip(VALUES, Random(f"table {name}").sample(VALUES, len(VALUES)), strict=True))
    for name in FUNCTIONS
}
LETTERS, HOP = "abcd", ">"
_STEPWISE = {
    "vary_loops": False,
    "counting": False,
    "rate": 0.015,
    "matrix_rate": 0.015,
    "weight_decay": 0.05,
}


def looked_up(prompt: str) -> str:
    """`3acf` is f(c(a(3)))."""
    value = prompt[0]
    for name in prompt[1:]:
        value = TABLES[name][value]
    return value


class Lookup(PromptTask):
    """Passing a value through a chain of tables, far longer than in training."""

    symbols = VALUES + FUNCTIONS
    TRAINED, TESTED = 5, (1, 3, 5, 8, 16, 24, 32, 64, 100)
    loop_counts = (1, 2, 4, 8, 16, 32, 64, 128)
    loop_rule = "settled"
    # Where a token sees only its neighbours, the hundredth looks like the fourth.
    defaults: ClassVar = {**_STEPWISE, "steps": 2000, "positions": "coupled"}

    def example(self, rng: Random, depth: int) -> Example:
        prompt = rng.choice(VALUES) + "".join(rng.choices(FUNCTIONS, k=depth))
        return Example(prompt, looked_up(prompt))

    def draw(self, rng: Random, level: float) -> Example:
        deepest = 2 + int(level * (self.TRAINED - 2))
        return self.example(
            rng, max(rng.randint(1, deepest) for _ in range(2))
        )  # deep ones teach most

    def splits(self, rng: Random) -> dict[str, Split]:
        return {
            f"depth {depth}": Split(
                [self.example(rng, depth) for _ in range(self.examples)], depth <= 32
            )
            for depth in self.TESTED
        }


def hopped(text: str, hops: int) -> str | None:
    """From the last letter, each hop goes to what followed the same letter the time before."""
    at = len(text) - 1
    for _ in range(hops):
        if not (at := text.rfind(text[at], 0, at) + 1):
            return None
    return text[at]


class Hops(PromptTask):
    """Induction with several hops, and more of them than in training."""

    symbols = LETTERS + HOP
    reference = "Saunshi et al.: one layer, looped, matches as many layers at the hops of training"
    TRAINED, TESTED = 4, (1, 2, 4, 6, 8, 12, 16)
    loop_counts = TESTED
    loop_rule = "tied"
    defaults: ClassVar = {**_STEPWISE, "steps": 2000, "positions": "none", "heads": 2}
    # With one target a string, what the network learns does not carry past the trained hops.
    trains_on_prefixes = True

    def example(self, rng: Random, hops: int) -> Example:
        """No letter follows itself, since a hop would then stay where it is."""
        while True:
            text = rng.choice(LETTERS)
            for _ in range(4 * hops + rng.randint(2, 8)):
                text += rng.choice(LETTERS.replace(text[-1], ""))
            if answer := hopped(text, hops):
                return Example(HOP * hops + text, answer)

    def tied(self, example: Example) -> tuple[Example, int]:
        """The loops then say how many hops to take, in place of the prompt."""
        hops = example.prompt.count(HOP)
        return Example(example.prompt[hops:], example.answer), hops

    def prefix_answers(self, example: Example) -> list[str]:
        hops = example.prompt.count(HOP)
        text = str(example.prompt[hops:])
        return [""] * hops + [hopped(text[: end + 1], hops) or "" for end in range(len(text))]

    def draw(self, rng: Random, level: float) -> Example:
        return self.example(rng, rng.randint(1, 1 + int(level * (self.TRAINED - 1))))

    def splits(self, rng: Random) -> dict[str, Split]:
        return {
            f"{hops} hop{'s' * (hops > 1)}": Split(
                [self.example(rng, hops) for _ in range(self.examples)], hops <= 2 * self.TRAINED
            )
            for hops in self.TESTED
        }
