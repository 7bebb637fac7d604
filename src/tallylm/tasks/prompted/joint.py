"""Two tasks in one network."""

from random import Random
from typing import Any, ClassVar

from tallylm.tasks.interface import Example, Split
from tallylm.tasks.prompted.addition import Addition
from tallylm.tasks.prompted.base import PromptTask
from tallylm.tasks.prompted.brackets import Brackets


class Joint(PromptTask):
    """One transformer learns brackets and addition together."""

    symbols = sorted({*Brackets.symbols, *Addition.symbols})
    defaults: ClassVar = {"steps": 6000}

    def __init__(self, **options: Any) -> None:
        self.parts = Brackets(**options), Addition(**options)
        super().__init__(**options)

    def draw(self, chance: Random, level: float) -> Example:
        return chance.choice(self.parts).draw(chance, level)

    def splits(self, chance: Random) -> dict[str, Split]:
        return {name: split for part in self.parts for name, split in part.splits(chance).items()}
