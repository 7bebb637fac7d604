"""What a language model and a classifier share: the file that they were loaded from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tallylm._io.store import FileWatch


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Opened:
    path: Path | None = None
    checksum: str | None = None
    watches: Sequence[FileWatch] = ()  # of mapped files

    def check_files(self) -> None:
        """Raise `ModelFileError` if a file that the model maps has been overwritten in place.

        Examples:
            >>> model.check_files()  # every scoring call does this
        """
        for watch in self.watches:
            watch.check()

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Let no result out that was read from a file while it was being overwritten."""
        self.check_files()
        yield
        self.check_files()
