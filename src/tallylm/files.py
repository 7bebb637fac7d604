"""Writing a file so that a failure at any point leaves the earlier one whole."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tallylm.errors import OptionError


def is_within(path: Path, places: Iterable[Path]) -> bool:
    """Whether the path is one of these files, or lies in one of these folders."""
    return any(path.resolve().is_relative_to(place.resolve()) for place in places)


def check_destination(path: Path) -> None:
    """Refuse a place that cannot be written before any work is spent on it."""
    if path.is_dir():
        raise OptionError(f"cannot write {path}: it is a folder")
    if not path.absolute().parent.is_dir():
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only once everything is on disk."""
    check_destination(path)
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as device:
            yield device
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        partial.unlink(missing_ok=True)
