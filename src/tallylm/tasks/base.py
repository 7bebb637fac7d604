"""What every task offers and reports, and how one is found, run and kept."""

import inspect
import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import xxhash

from tallylm._base.errors import OptionError, require
from tallylm._base.plugins import Registry
from tallylm._io.files import check_folder, is_follower, replacing
from tallylm._runtime.parallel import Cluster, limit_threads, on_cluster
from tallylm.api.options import check_keywords

# --- What every task offers, and what it reports.

Label = Literal["computed", "taught", "learned"]


class Example(NamedTuple):
    """Two sequences of symbols, such as strings."""

    prompt: Sequence[Any]
    answer: Sequence[Any]


class Split(NamedTuple):
    examples: list[Example]
    headline: bool = True  # whether it counts toward the score


@dataclass(frozen=True)
class TaskResult:
    task: str
    score: float
    """The hardest headline figure, from 0 to 1: the worst split, as a mean over seeds."""
    baseline: float
    """What a trivial answer scores."""
    reference: str
    """What others have published."""
    label: Label
    """Whether code gives the answer, intermediate labels fill the tables, or pairs alone do."""
    structure: str
    """What the solver is given rather than learns."""
    table: dict[str, dict[str, float]]
    """Figures by split."""
    detail: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    folder: str | None = None
    files: Sequence[str] = ()


class Task(Protocol):
    """Its class takes the task's own options as keywords, and the first line of its docstring
    is its entry in `task --list`."""

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        """`folder` outlasts a kill. At the end its files are published, but for hidden ones."""

    @property
    def default_seeds(self) -> int: ...


# --- Finding a task, running it and keeping its result.

BUILT_IN_TASKS = {
    "brackets": "tallylm.tasks.prompted:Brackets",
    "addition": "tallylm.tasks.prompted:Addition",
    "joint": "tallylm.tasks.prompted:Joint",
    "custom": "tallylm.tasks.prompted:Custom",
    "parity": "tallylm.tasks.solver_tasks:Parity",
    "sorting": "tallylm.tasks.solver_tasks:Sorting",
    "arithmetic": "tallylm.tasks.solver_tasks:Arithmetic",
    "deduction": "tallylm.tasks.public_tasks:Deduction",
    "babi": "tallylm.tasks.public_tasks:Babi",
    "scan": "tallylm.tasks.public_tasks:Scan",
    "listops": "tallylm.tasks.public_tasks:ListOps",
    "code": "tallylm.tasks.code_completion:Code",
    "drift": "tallylm.tasks.drift:Drift",
}
_TASKS = Registry("task", "tallylm.tasks", BUILT_IN_TASKS)
_RESULT = "result.json"


def task(
    name: str | type[Task],
    *,
    seeds: int | None = None,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    cluster: Cluster | None = None,
    **options: Any,
) -> TaskResult:
    """Run a task on `seeds` seeds from `seed` up. `options` are the task's own, such as `data`.

    `output` is a folder for `result.json` and any plots. A killed run resumes from it.
    """
    scratch_name = _scratch_name(name, options | {"seeds": seeds, "seed": seed})
    kind = _find(name) if isinstance(name, str) else name
    check_keywords(kind, options, f"task {name}")
    if cluster is not None and options.get("data"):  # its workers start elsewhere
        options["data"] = Path(options["data"]).absolute()
    chosen = kind(**options)
    seeds = chosen.default_seeds if seeds is None else seeds
    require(1 <= seeds <= 1000, "--seeds must be from 1 to 1,000")
    require(seed >= 0, "--seed must be 0 or more")
    folder = None if output is None or is_follower() else Path(output)
    require(not (folder and folder.is_file()), f"{folder} is a file; a task writes a folder")
    earlier = _earlier_files(folder) if folder else []
    scratch, started = folder / scratch_name if folder else None, time.perf_counter()
    with limit_threads(threads), on_cluster(cluster):
        if scratch:
            scratch.mkdir(parents=True, exist_ok=True)
        try:
            result = chosen.run(range(seed, seed + seeds), scratch and scratch.absolute())
        except BaseException:
            with suppress(OSError):  # only what is still empty goes
                for own in (scratch, folder) if scratch and folder else ():
                    own.rmdir()
            raise
    result = replace(result, seconds=round(time.perf_counter() - started, 1))
    return _published(result, scratch, earlier) if scratch else result


def free_folder(name: str, options: dict[str, Any]) -> Path:
    """The first of `NAME-results`, `NAME-results-2` and so on that no other run has used."""
    stem, own = re.sub(r"\W+", "-", name) + "-results", _scratch_name(name, options)
    folders = (Path(stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(
        path
        for path in folders
        if not path.exists() or (path.is_dir() and all(p.name == own for p in path.iterdir()))
    )


def _scratch_name(name: object, options: dict[str, Any]) -> str:
    given = {key: str(value) for key, value in ({"seed": 0} | options).items() if value is not None}
    settings = sorted(
        pair for pair in given.items() if pair[0] not in ("threads", "output", "cluster")
    )
    return ".run-" + xxhash.xxh3_64_hexdigest(ascii([name, settings]).encode())


def _earlier_files(folder: Path) -> list[Path]:
    """What the last run wrote there, which this one may replace."""
    check_folder(folder, folder)
    if not (path := folder / _RESULT).exists():
        return []
    try:
        result = json.loads(path.read_bytes())
        return [folder / Path(name).name for name in TaskResult(**result).files]
    except (ValueError, TypeError):
        raise OptionError(f"{path} is no task's result, and would be overwritten") from None


def _published(result: TaskResult, scratch: Path, earlier: list[Path]) -> TaskResult:
    """Put this run's files in the place of any earlier run's."""
    folder, made = scratch.parent, sorted(scratch.glob("[!.]*"))
    result = replace(result, folder=str(folder), files=[path.name for path in made])
    for path in made:
        if (existing := folder / path.name) not in earlier and existing.exists():
            raise OptionError(f"{existing} is no task's, so this run's files stay in {scratch}")
    with replacing(folder / _RESULT) as file:
        file.write(json.dumps(asdict(result), indent=1).encode())
    for path in earlier:
        path.unlink(missing_ok=True)
    for path in made:
        path.replace(folder / path.name)
    shutil.rmtree(scratch)
    return result


def list_tasks() -> dict[str, str]:
    """Each task's name, and a line about it."""
    return {
        name: (inspect.getdoc(_find(name)) or "").partition("\n")[0] for name in _TASKS.targets()
    }


def _find(name: str) -> type[Task]:
    kind: type[Task] = _TASKS.find(name, ["run"])
    return kind
