"""Writing a file so that a failure at any point leaves the earlier one whole."""

import errno
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import xxhash

from tallylm.errors import OptionError, require

Output = str | os.PathLike[str]


def is_within(path: Path, places: Iterable[Path]) -> bool:
    """Whether the path is one of these files, or lies in one of these folders."""
    return any(path.resolve().is_relative_to(place.resolve()) for place in places)


def check_destination(path: Path) -> None:
    """Refuse a place that cannot be written before any work is spent on it."""
    if path.is_dir():
        raise OptionError(f"cannot write {path}: it is a folder")
    if not path.absolute().parent.is_dir():
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}")


def refuse_overwriting(inputs: Sequence[Path], outputs: Sequence[Path | None]) -> None:
    files = [path for path in outputs if path and (path.is_file() or not path.exists())]
    written = Counter(path.resolve() for path in files)
    for path, times in written.items():
        require(times == 1, f"{path} would be written twice")
    for path in inputs:
        if path.resolve() in written:
            raise OptionError(f"{path} is an input, and would be overwritten")


def beside(path: Path, suffix: str) -> Path:
    """A hidden file that belongs to this one, within the limits on a name's length."""
    name = os.fsencode(path.name)
    stem = path.name if len(name) < 200 else xxhash.xxh3_128_hexdigest(name)
    return path.with_name(f".{stem}.{suffix}")


def discard_partial(path: Path) -> None:
    """Remove what a killed writer of this file left."""
    _partial_of(path.resolve()).unlink(missing_ok=True)


def is_follower() -> bool:
    """Whether `torchrun` started this process beside a first one, which has the same result."""
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"


def _partial_of(path: Path) -> Path:
    """The processes of a `torchrun` job all write the same, and none may cancel another."""
    return beside(path, f"partial{os.environ['RANK']}" if is_follower() else "partial")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only once everything is on disk.

    The latest writer takes over from any earlier one, which may have been killed.
    """
    check_destination(path)
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as device:
            yield device
        return
    target = path.resolve()
    partial, own = _partial_of(target), None

    def is_own() -> bool:
        return own is not None and partial.exists() and os.path.samestat(own, partial.stat())

    try:
        discard_partial(target)
        with partial.open("xb") as file:
            own = os.fstat(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            taken_over = not is_own()
        if taken_over:
            raise OSError(errno.EBUSY, "another job has begun to write it")
        partial.replace(target)
    except BaseException as error:
        if is_own():
            partial.unlink()
        if isinstance(error, OSError) and error.filename in (None, str(partial)):
            error.filename, error.filename2 = str(path), None
        raise
