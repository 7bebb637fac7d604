"""The state of a long run on disk, in the layout of a model file, so that it can resume."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tallylm import store
from tallylm.arrays import Array
from tallylm.errors import ModelFileError, OptionError, require
from tallylm.files import check_writable

CHECKPOINT_SECONDS = 30.0


def mark_of(settings: object, *data: Array) -> str:
    digest = xxhash.xxh3_64(repr(settings).encode())
    for array in data:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Checkpoint:
    """`run` is a mark of the data and every setting, so that only the same run resumes."""

    def __init__(self, path: Path, run: str, every: float) -> None:
        check_writable(path)
        require(isinstance(every, int | float), "checkpoint_seconds must be a number")
        self.path, self._run, self._every = path, run, every
        self._saved = time.monotonic()

    def load(self) -> tuple[dict[str, Any], dict[str, Array]] | None:
        if not self.path.exists():
            return None
        try:
            settings, arrays, _ = store.read(self.path)
            run = settings.pop("checkpoint_of")
        except (ModelFileError, KeyError):
            raise OptionError(
                f"{self.path} is not a whole checkpoint; name another place"
            ) from None
        if run != self._run:
            raise OptionError(
                f"{self.path} is the checkpoint of a run with other data or settings; "
                "delete it to start afresh"
            )
        # Copied, since the file will be replaced.
        return settings, {name: array.copy() for name, array in arrays.items()}

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved >= self._every

    def save(self, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        store.write(self.path, {**settings, "checkpoint_of": self._run}, arrays)
        self._saved = time.monotonic()
