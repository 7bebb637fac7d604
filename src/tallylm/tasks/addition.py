"""The task `addition`."""

from random import Random
from typing import ClassVar

from tallylm.tasks.base import Example, Split
from tallylm.tasks.prompted import Placed, PromptTask

SIZES = (2, 3, 4, 5)  # the digits of the terms that addition trains on
LONGER_SIZES = (6, 15, 50)


def addition_example(rng: Random, digits: int) -> Example:
    """The sum has one digit more than its terms, and is written lowest digit first."""
    a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
    return Example(f"{a}+{b}", str(a + b).zfill(digits + 1)[::-1])


class Addition(PromptTask):
    """Adding numbers of 2 to 5 digits, written as text."""

    symbols = "0123456789+"
    context = 160
    reference = "OpenMythos: 1.00 at 4 loops, and less with more"
    # No curriculum: heads that settle on short sums may never learn the longest.
    defaults: ClassVar = {
        "steps": 1500,
        "positions": "coupled",
        "counting": False,
        "curriculum": 0,
        "weight_decay": 0.04,
    }

    def draw(self, rng: Random, level: float) -> Example:
        return addition_example(rng, rng.choice(SIZES[: 2 + int(level * (len(SIZES) - 2))]))

    def placed(self, example: Example, kind: str, rng: Random | None) -> Placed:
        """Digits of one place value share a position, as in Cho et al.'s position coupling."""
        digits = len(example.answer) - 1
        term = range(digits, 0, -1)
        return example, [*term, 0, *term, 0, *range(1, digits + 2)] if kind == "coupled" else None

    def splits(self, rng: Random) -> dict[str, Split]:
        return {
            f"{digits} digits": Split(
                [addition_example(rng, digits) for _ in range(self.examples)], digits in SIZES
            )
            for digits in (*SIZES, *LONGER_SIZES)
        }
