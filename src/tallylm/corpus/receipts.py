"""Receipts: a hidden file beside each finished output, which says what it was made from."""

import hashlib
from contextlib import suppress
from pathlib import Path

import orjson
import xxhash

from tallylm.files import beside
from tallylm.text.batches import BadRecord
from tallylm.text.sources import Source


class Receipt:
    """`run` is a mark of the model and the options. Files are known by their content."""

    def __init__(self, source: Source, output: Path, run: str) -> None:
        self._source, self._output = source, output
        self._path = beside(output, "done")
        self._made_from = [run, source.name, source.format, _digest(source.file)]

    def earlier_rejects(self) -> list[BadRecord] | None:
        """What the run that finished this very output set aside, if there was such a run."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            stored = orjson.loads(self._path.read_bytes())
            if stored["from"] == self._made_from and stored["output"] == _digest(self._output):
                return [
                    BadRecord(self._source, line, reason, raw.encode())
                    for line, reason, raw in stored["rejects"]
                ]
        return None

    def write(self, rejects: list[BadRecord]) -> None:
        """One that is cut short does not parse, so it needs no care."""
        listed = [(bad.line, bad.reason, bad.raw.decode()) for bad in rejects]
        stored = {"from": self._made_from, "output": _digest(self._output), "rejects": listed}
        self._path.write_bytes(orjson.dumps(stored))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
