"""Finding a task, running it and keeping its result."""

import inspect
import json
import os
import re
import time
from dataclasses import asdict, replace
from importlib import metadata
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tallylm.api.options import check_keywords
from tallylm.errors import OptionError, require
from tallylm.files import replacing
from tallylm.parallel import limit_threads
from tallylm.tasks.interface import Task, TaskResult

ENTRY_POINT_GROUP = "tallylm.tasks"
BUILT_IN_TASKS = {
    "brackets": "tallylm.tasks.prompted.brackets:Brackets",
    "addition": "tallylm.tasks.prompted.addition:Addition",
    "joint": "tallylm.tasks.prompted.joint:Joint",
    "custom": "tallylm.tasks.prompted.custom:Custom",
    "parity": "tallylm.tasks.weightless.sweeps:Parity",
    "sorting": "tallylm.tasks.weightless.sorting:Sorting",
    "arithmetic": "tallylm.tasks.weightless.sweeps:Arithmetic",
    "deduction": "tallylm.tasks.weightless.deduction:Deduction",
    "babi": "tallylm.tasks.weightless.babi:Babi",
    "scan": "tallylm.tasks.weightless.scan:Scan",
    "listops": "tallylm.tasks.weightless.listops:ListOps",
    "code": "tallylm.tasks.weightless.code:Code",
}
_RESULT = "result.json"


def task(
    name: str | type[Task],
    *,
    seeds: int | None = None,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    **options: Any,
) -> TaskResult:
    """Run a task on `seeds` seeds from `seed` up. `options` are the task's own, such as `data`.

    `output` is a folder for `result.json` and any plots. A killed run resumes from it.
    """
    kind = _find(name) if isinstance(name, str) else name
    check_keywords(kind, options, f"task {name}")
    chosen = kind(**options)
    seeds = chosen.default_seeds if seeds is None else seeds
    require(1 <= seeds <= 1000, "--seeds must be from 1 to 1,000")
    require(seed >= 0, "--seed must be 0 or more")
    folder = None if output is None else Path(output)
    started = time.perf_counter()
    with limit_threads(threads):
        if folder:
            require(not folder.is_file(), f"{folder} is a file; a task writes a folder")
            folder.mkdir(parents=True, exist_ok=True)
        result = chosen.run(range(seed, seed + seeds), folder)
    seconds = round(time.perf_counter() - started, 1)
    result = replace(result, seconds=seconds, folder=str(folder) if folder else None)
    if folder:
        with replacing(folder / _RESULT) as file:
            file.write(json.dumps(asdict(result), indent=1).encode())
    return result


def free_folder(name: str) -> Path:
    """The first of `NAME-results`, `NAME-results-2` and so on that holds no finished run."""
    stem = re.sub(r"\W+", "-", name) + "-results"
    folders = (Path(stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(path for path in folders if not (path.is_file() or (path / _RESULT).exists()))


def list_tasks() -> dict[str, str]:
    """Each task's name, and a line about it."""
    return {name: (inspect.getdoc(_find(name)) or "").partition("\n")[0] for name in _targets()}


def _targets() -> dict[str, str]:
    installed = metadata.entry_points(group=ENTRY_POINT_GROUP)
    return BUILT_IN_TASKS | {point.name: point.value for point in installed} | BUILT_IN_TASKS


def _find(name: str) -> type[Task]:
    target = _targets().get(name, name)
    known = ", ".join(_targets())
    require(":" in target, f"there is no task {name!r}; choose {known} or module:Class")
    try:
        kind: type[Task] = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise OptionError(f"cannot import the task {name!r}: {error}") from None
    require(
        isinstance(kind, type) and hasattr(kind, "run"), f"{name!r} is not a task: it needs `run`"
    )
    return kind
