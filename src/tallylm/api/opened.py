"""What a language model and a classifier share: the file that they were loaded from."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tallylm._io.store import FileWatch
from tallylm._io.urls import AnyPath


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Opened:
    path: AnyPath | None = None
    checksum: str | None = None
    watches: Sequence[FileWatch] = ()  # of mapped files

    def check_files(self) -> None:
        """Raise `ModelFileError` if a file that the model maps has been overwritten in place.

        Examples:
            >>> model.check_files()  # every scoring call does this
        """
        for watch in self.watches:
            watch.check()

    def _unchanged(self) -> AbstractContextManager[None]:
        """Let no result out that was read from a file while it was being overwritten."""
        return _Unchanged(self)


class _Unchanged:
    """A class, since a generator would add some microseconds to each short call."""

    def __init__(self, opened: Opened) -> None:
        self._opened = opened

    def __enter__(self) -> None:
        self._opened.check_files()

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if not error_type:
            self._opened.check_files()
