"""Receipts: a hidden file beside each finished output, which says what it was made from."""

import base64
import filecmp
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import xxhash

from tallylm import progress
from tallylm.files import beside, discard_partial, is_within, replacing
from tallylm.text.batches import BadRecord
from tallylm.text.folders import listed
from tallylm.text.sources import Source


class Receipt:
    """`run` is a mark of the model and the options. Files are known by their content."""

    def __init__(self, source: Source, output: Path, run: str) -> None:
        self._output, self._path = output, beside(output, "done")
        read_as = source.format + ", less secrets" * source.may_hold_secrets
        self._made_from = [run, source.name, read_as, _digest(source.file)]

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
            files[0].write(
                orjson.dumps([bad.line, bad.reason, base64.b64encode(bad.raw).decode()]) + b"\n"
            )

        yield keep


def kept_rejects(source: Source, output: Path) -> Iterator[BadRecord]:
    with suppress(FileNotFoundError), _rejects_of(output).open("rb") as lines:
        for line, reason, raw in map(orjson.loads, lines):
            yield BadRecord(source, line, reason, base64.b64decode(raw))


def clear_stale(folder: Path, outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Remove the earlier outputs of inputs that have since been renamed.

    A reader of the folder would count their records twice. If the outputs mirror a whole
    folder, any other file is named too.
    """
    whole = any(path.is_dir() for path in inputs)
    current = {path.absolute() for path in outputs}
    others = [
        path
        for path in sorted(folder.rglob("[!.]*") if whole else folder.glob("[!.]*"))
        if path.absolute() not in current and path.is_file() and not is_within(path, inputs)
    ]
    if not others:
        return
    contents = {receipt["from"][-1] for receipt in map(_read_receipt, outputs) if receipt}
    by_size = defaultdict(list)
    for path in outputs if whole else ():
        by_size[path.stat().st_size].append(path)

    def is_superseded(path: Path) -> bool:
        if receipt := _read_receipt(path):
            _, name, _, content = receipt["from"]
            renamed = content in contents and not Path(name).exists()
            return renamed and receipt["made"][0] == _digest(path)
        twins = by_size[size] if (size := path.stat().st_size) else []
        return any(filecmp.cmp(path, twin, shallow=False) for twin in twins)

    stale = list(filter(is_superseded, others))
    for path in stale:
        for file in (path, beside(path, "done"), _rejects_of(path)):
            file.unlink(missing_ok=True)
    if stale:
        progress.notice(f"Removed {listed(stale)}, whose records now stand under another name.")
    if whole and (left := sorted(set(others) - set(stale))):
        progress.warn(f"{folder} also holds files that this job did not write: {listed(left)}.")


def _read_receipt(output: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return dict(orjson.loads(beside(output, "done").read_bytes()))
    return None


def _rejects_of(output: Path) -> Path:
    return beside(output, "rejects")


def _digest(path: Path) -> str | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return None
