"""Where results go: standard output, one file for all inputs, or a folder that mirrors them."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tallylm.errors import require
from tallylm.files import (
    STANDARD_STREAM,
    Output,
    check_folder,
    check_writable,
    is_within,
    refuse_overwriting,
    replacing,
)
from tallylm.text.destinations import Kind, check_replaceable
from tallylm.text.sources import (
    COMPRESSIONS,
    STANDARD_INPUT,
    Source,
    format_of,
    standard_input,
    write_bytes,
)


class Job(NamedTuple):
    sources: Sequence[Source]
    path: Path | None  # none for standard output
    mirrors: bool = False  # it is one input's place in a folder


def is_folder(output: Output | None, inputs: Sequence[Path]) -> bool:
    """It is one already, ends in a slash, or has no suffix and is to hold several files."""
    if output is None or Path(output) == STANDARD_INPUT:
        return False
    path = Path(output)
    several = len(inputs) > 1 or any(file.is_dir() for file in inputs)
    unnamed = not path.suffix and not path.exists() and several
    return path.is_dir() or os.fspath(output).endswith(("/", os.sep)) or unnamed


def plan_jobs(
    sources: Sequence[Source],
    output: Output | None,
    inputs: Sequence[Path],
    mirror: Callable[[Source], Path],
    kinds: Callable[[Job], tuple[Kind, Kind | None]],
) -> list[Job]:
    """Pair inputs with outputs, and refuse a plan in which anything would be overwritten.

    Only a file of one of a job's `kinds` may be replaced.
    """
    if output is None or Path(output) == STANDARD_INPUT:
        refuse_overwriting([source.path for source in sources], [STANDARD_STREAM])
        return [Job(sources, None)]
    if is_folder(output, inputs):
        piped = any(source.path == STANDARD_INPUT for source in sources)
        require(not piped, "standard input has no name to mirror; give -o a file")
        inside = is_within(Path(output), inputs)
        require(not inside, f"{output} is inside an input folder; write elsewhere")
        check_folder(Path(output), Path(output))
        paths = [Path(output) / mirror(source) for source in sources]
        if len({str(path).lower() for path in paths}) < len(paths):
            paths = _by_parent_folder(sources, Path(output), mirror)
        jobs = [Job([source], path, True) for source, path in zip(sources, paths, strict=True)]
    else:
        check_writable(Path(output))
        packed = Path(output).suffix.lower() in COMPRESSIONS
        require(
            not packed or format_of(Path(output)) != "parquet",
            "Parquet packs itself; end the name in .parquet",
        )
        jobs = [Job(sources, Path(output))]
    refuse_overwriting([source.path for source in sources], [job.path for job in jobs])
    for job in jobs:
        assert job.path
        check_replaceable(job.path, *kinds(job))
    return jobs


def _by_parent_folder(
    sources: Sequence[Source], folder: Path, mirror: Callable[[Source], Path]
) -> list[Path]:
    """Tell apart inputs of one name by their folders, as with `en/a.txt` and `de/a.txt`."""
    parents = [Path(os.path.abspath(source.path)).parent for source in sources]  # noqa: PTH100
    root = os.path.commonpath(parents)
    return [
        folder / parent.relative_to(root) / mirror(source).name
        for source, parent in zip(sources, parents, strict=True)
    ]


@contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Standard output if there is no path."""
    if path is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_bytes(path) as file:
        yield file


@contextmanager
def rereadable(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """The sources, with standard input and pipes saved so that they can be read twice."""
    if all(source.path != STANDARD_INPUT and source.file.is_file() for source in sources):
        yield list(sources)
        return
    with tempfile.TemporaryDirectory(prefix="tallylm-") as folder:
        saved = list(sources)
        for index, source in enumerate(sources):
            if source.path == STANDARD_INPUT or not source.path.is_file():
                saved[index] = replace(source, copy=Path(folder) / str(index))
                stream = (
                    standard_input() if source.path == STANDARD_INPUT else source.path.open("rb")
                )
                with stream, replacing(Path(folder) / str(index)) as copy:
                    shutil.copyfileobj(stream, copy)
        yield saved
