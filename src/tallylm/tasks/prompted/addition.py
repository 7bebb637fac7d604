"""Adding two numbers, digit by digit."""

from random import Random
from typing import ClassVar

from tallylm.tasks.interface import Example, Split
from tallylm.tasks.prompted.base import PromptTask

SIZES = (2, 3, 4, 5)


def addition_example(chance: Random, digits: int) -> Example:
    """The sum has one digit more than its terms, and is written lowest digit first."""
    a, b = (chance.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
    return Example(f"{a}+{b}", str(a + b).zfill(digits + 1)[::-1])


class Addition(PromptTask):
    """A transformer adds numbers of 2 to 5 digits."""

    symbols = "0123456789+"
    context = 32
    reference = "OpenMythos: 1.00 at 4 loops, and less with more"
    # With short sums first, heads can set hard before the longest come in.
    defaults: ClassVar = {
        "steps": 4200,
        "positions": "learned",
        "curriculum": 0,
        "weight_decay": 0.04,
    }

    def draw(self, chance: Random, level: float) -> Example:
        return addition_example(chance, chance.choice(SIZES[: 2 + int(level * (len(SIZES) - 2))]))

    def splits(self, chance: Random) -> dict[str, Split]:
        return {
            f"{digits} digits": Split(
                [addition_example(chance, digits) for _ in range(self.examples)], digits in SIZES
            )
            for digits in (*SIZES, SIZES[-1] + 1)
        }
