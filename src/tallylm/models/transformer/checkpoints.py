"""The state of a training run on disk, in the layout of a model file."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from tallylm import progress, store
from tallylm.arrays import Array
from tallylm.errors import ModelFileError, OptionError, require
from tallylm.files import check_destination

CHECKPOINT_SECONDS = 30.0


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


def mark_of(settings: object, *data: Array) -> str:
    digest = xxhash.xxh3_64(repr(settings).encode())
    for array in data:
        digest.update(array.data)
    return digest.hexdigest()


class Checkpoint:
    """`run` is a mark of the data and every setting, so that only the same run resumes."""

    def __init__(self, path: Path, run: str, every: float) -> None:
        check_destination(path)
        require(isinstance(every, int | float), "checkpoint_seconds must be a number")
        self._path, self._run, self._every = path, run, every
        self._saved = time.monotonic()

    def load(self) -> RunState | None:
        if not self._path.exists():
            return None
        try:
            settings, arrays, _ = store.read(self._path)
            run = settings.pop("checkpoint_of")
        except (ModelFileError, KeyError):
            raise OptionError(
                f"{self._path} is not a whole checkpoint; name another place"
            ) from None
        if run != self._run:
            raise OptionError(
                f"{self._path} is the checkpoint of a run with other data or settings; "
                "delete it to start afresh"
            )
        state = RunState(**settings)
        for name, array in arrays.items():
            owner, _, own = name.partition("/")
            state.arrays.setdefault(owner, {})[own] = array.copy()  # the file will be replaced
        progress.notice(f"Resuming at step {state.step:,} from {self._path}.")
        return state

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved >= self._every

    def save(self, state: RunState) -> None:
        settings = {name: value for name, value in vars(state).items() if name != "arrays"}
        arrays = {
            f"{owner}/{name}": array
            for owner, own in state.arrays.items()
            for name, array in own.items()
        }
        store.write(self._path, settings | {"checkpoint_of": self._run}, arrays)
        self._saved = time.monotonic()
