"""Where a training run stands."""

from dataclasses import dataclass, field
from typing import Any

from tallylm import progress
from tallylm.arrays import Array
from tallylm.checkpoints import Checkpoint


@dataclass
class RunState:
    step: int = 0
    seconds: float = 0.0
    curve: list[dict[str, Any]] = field(default_factory=list)  # one point for each validation
    arrays: dict[str, dict[str, Array]] = field(default_factory=dict)  # by what they belong to

    @property
    def best(self) -> dict[str, Any]:
        """The point of the curve whose weights are kept."""
        return min(self.curve[::-1], key=lambda point: point.get("error", point["loss"]))

    @classmethod
    def load(cls, checkpoint: Checkpoint | None) -> "RunState | None":
        if not (checkpoint and (saved := checkpoint.load())):
            return None
        state = cls(**saved[0])
        for name, array in saved[1].items():
            owner, _, own = name.partition("/")
            state.arrays.setdefault(owner, {})[own] = array
        progress.notice(f"Resuming at step {state.step:,} from {checkpoint.path}.")
        return state

    def save(self, checkpoint: Checkpoint) -> None:
        arrays = {
            f"{owner}/{name}": array
            for owner, own in self.arrays.items()
            for name, array in own.items()
        }
        checkpoint.save({name: own for name, own in vars(self).items() if name != "arrays"}, arrays)
