"""Receipts: a hidden file beside each finished output, which says what it was made from."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import orjson
import xxhash

from tallylm.files import beside, discard_partial, replacing
from tallylm.text.batches import BadRecord
from tallylm.text.sources import Source


class Receipt:
    """`run` is a mark of the model and the options. Files are known by their content."""

    def __init__(self, source: Source, output: Path, run: str) -> None:
        self._output, self._path = output, beside(output, "done")
        self._made_from = [run, source.name, source.format, _digest(source.file)]

    def holds(self) -> bool:
        """Whether this very job made the output that is there now."""
        with suppress(OSError):
            if self._path.read_bytes() == self._text():
                discard_partial(self._output)
                discard_partial(_rejects_of(self._output))
                return True
        return False

    def write(self) -> None:
        """One that is cut short matches nothing, so it needs no care."""
        self._path.write_bytes(self._text())

    def _text(self) -> bytes:
        made = [_digest(self._output), _digest(_rejects_of(self._output))]
        return orjson.dumps({"from": self._made_from, "made": made})


@contextmanager
def keeping_rejects(output: Path) -> Iterator[Callable[[BadRecord], None]]:
    """Save an input's bad records beside its output, for this run and any that skips it."""
    path = _rejects_of(output)
    files: list[BinaryIO] = []
    path.unlink(missing_ok=True)
    discard_partial(path)
    with ExitStack() as stack:

        def keep(bad: BadRecord) -> None:
            if not files:
                files.append(stack.enter_context(replacing(path)))
            files[0].write(orjson.dumps([bad.line, bad.reason, bad.raw.decode()]) + b"\n")

        yield keep


def kept_rejects(source: Source, output: Path) -> Iterator[BadRecord]:
    with suppress(FileNotFoundError), _rejects_of(output).open("rb") as lines:
        for line, reason, raw in map(orjson.loads, lines):
            yield BadRecord(source, line, reason, raw.encode())


def _rejects_of(output: Path) -> Path:
    return beside(output, "rejects")


def _digest(path: Path) -> str | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return None
