"""What every task offers and reports, and how one is found, run and kept."""

import inspect
import json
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
from tallylm._base.options import given, refusing_unknown, takes
from tallylm._base.plugins import Registry
from tallylm._io.files import check_folder, is_follower, replacing
from tallylm._io.urls import is_url, local_only
from tallylm._runtime.parallel import limit_threads, on_cluster
from tallylm.api.options.tasks import TaskOptions, TaskSettings

BUILT_IN_TASKS = {
    "brackets": "tallylm.tasks.brackets:Brackets",
    "addition": "tallylm.tasks.addition:Addition",
    "joint": "tallylm.tasks.brackets:Joint",
    "lookup": "tallylm.tasks.composition:Lookup",
    "hops": "tallylm.tasks.composition:Hops",
    "custom": "tallylm.tasks.custom:Custom",
    "parity": "tallylm.tasks.solver_tasks:Parity",
    "sorting": "tallylm.tasks.solver_tasks:Sorting",
    "arithmetic": "tallylm.tasks.solver_tasks:Arithmetic",
    "deduction": "tallylm.tasks.public_tasks:Deduction",
    "babi": "tallylm.tasks.public_tasks:Babi",
    "scan": "tallylm.tasks.public_tasks:Scan",
    "listops": "tallylm.tasks.public_tasks:ListOps",
    "chomsky": "tallylm.tasks.chomsky:Chomsky",
    "code": "tallylm.tasks.code_completion:Code",
    "drift": "tallylm.tasks.drift:Drift",
}
_TASKS = Registry("task", "tallylm.tasks", BUILT_IN_TASKS)
_RESULT = "result.json"

Label = Literal["computed", "taught", "learned"]


class Example(NamedTuple):
    """Two sequences of symbols, such as strings."""

    prompt: Sequence[Any]
    answer: Sequence[Any]


class Split(NamedTuple):
    """A set of test examples."""

    examples: list[Example]
    headline: bool = True  # whether it counts toward the score


@dataclass(frozen=True)
class TaskResult:
    """What `task` measured, as `result.json` holds it.

    Attributes:
        task: The task's name.
        score: The hardest headline figure, from 0 to 1: the worst split, as a mean over seeds.
        baseline: What a trivial answer scores.
        reference: What others have published.
        label: Whether code gives the answer (`computed`), intermediate labels fill the tables
            (`taught`), or prompts and answers alone do (`learned`).
        structure: What the model is given rather than learns.
        table: Figures by split.
        detail: Any further figures.
        seconds: How long the run took.
        folder: Where the result was written, if anywhere.
        files: The plots and other files in that folder.

    Examples:
        >>> result = tallylm.task("parity", seeds=1, examples=20)
        >>> result.task, result.score > result.baseline
        ('parity', True)
    """

    task: str
    score: float
    baseline: float
    reference: str
    label: Label
    structure: str
    table: dict[str, dict[str, float]]
    detail: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    folder: str | None = None
    files: Sequence[str] = ()


class Task(Protocol):
    """A benchmark task.

    Its class takes the task's options as keywords, and the first line of its docstring is its
    entry in `task --list`.
    """

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        """`folder` outlasts a kill. At the end its files are published, but for hidden ones."""

    @property
    def default_seeds(self) -> int: ...


@takes(TaskOptions)
def task(name: str | type[Task], **keywords: Any) -> TaskResult:
    """Train and test on a benchmark task, once for each seed.

    A task refuses the options that it does not have.

    Examples:
        >>> tallylm.task("parity", seeds=1, examples=20).score
        1.0
    """
    options = TaskOptions(name=name, **keywords)
    settings, seed, output = dict(options.settings or {}), options.seed, options.output
    scratch_name = _scratch_name(options)
    if name in BUILT_IN_TASKS:  # a plug-in may give the same names other types
        TaskSettings(**settings)
    require(not is_url(settings.get("data")), "--data takes a place on this machine, not a URL")
    if options.cluster is not None and settings.get("data"):  # its workers start elsewhere
        settings["data"] = Path(settings["data"]).absolute()
    with refusing_unknown(settings, f"task {name}"):
        chosen = (_find(name) if isinstance(name, str) else name)(**settings)
    seeds = options.seeds or chosen.default_seeds
    folder = None if output is None or is_follower() else local_only(output, "-o")
    require(not (folder and folder.is_file()), f"{folder} is a file; a task writes a folder")
    earlier = _earlier_files(folder) if folder else []
    scratch, started = folder / scratch_name if folder else None, time.perf_counter()
    with limit_threads(options.threads), on_cluster(options.cluster):
        if scratch:
            scratch.mkdir(parents=True, exist_ok=True)
        try:
            result = chosen.run(range(seed, seed + seeds), scratch and scratch.absolute())
        except BaseException:
            with suppress(OSError):  # only what is still empty goes
                for path in (scratch, folder) if scratch and folder else ():
                    path.rmdir()
            raise
    result = replace(result, seconds=round(time.perf_counter() - started, 1))
    return _published(result, scratch, earlier) if scratch else result


def free_folder(options: TaskOptions) -> Path:
    """The first of `NAME-results`, `NAME-results-2` and so on that no other run has used."""
    stem, run = re.sub(r"\W+", "-", str(options.name)) + "-results", _scratch_name(options)
    folders = (Path(stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(
        path
        for path in folders
        if not path.exists() or (path.is_dir() and all(p.name == run for p in path.iterdir()))
    )


def _scratch_name(options: TaskOptions) -> str:
    """The hidden folder of an unfinished run, which only the same run resumes from."""
    run = given({**(options.settings or {}), "seed": options.seed, "seeds": options.seeds})
    settings = sorted((name, str(value)) for name, value in run.items())
    return ".run-" + xxhash.xxh3_64_hexdigest(ascii([options.name, settings]).encode())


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
    """Replace any earlier run's files with this run's."""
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
    """Each task's name, and a line about it.

    Examples:
        >>> {"parity", "brackets"} <= tallylm.list_tasks().keys()
        True
    """
    return {name: _summary(_find(name)) for name in _TASKS.targets()}


def _summary(kind: type[Task]) -> str:
    line = (inspect.getdoc(kind) or "").partition("\n")[0]
    model = getattr(kind, "default_model", None)
    return f"{line} Default model: {model}." if model else line


def _find(name: str) -> type[Task]:
    kind: type[Task] = _TASKS.find(name, ["run"])
    return kind
