"""Setting bad records aside in place of stopping at the first."""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import orjson

from tallylm import progress
from tallylm.corpus.outputs import open_output
from tallylm.errors import require
from tallylm.files import is_within
from tallylm.text.batches import BadRecord, Reading, refuse
from tallylm.text.sources import head_of, is_utf8

_ENTRY = re.compile(rb'\{"file":".*?","line":\d+,"error":')


def check_rejects(path: Path, inputs: Sequence[Path]) -> None:
    """Only an earlier file of rejects may be replaced: the name is easily taken for an input's."""
    inside = is_within(path, inputs)
    require(not inside, f"{path} is an input or in an input folder; put --rejects elsewhere")
    if path.is_file() and (head := head_of(path)):
        require(
            _ENTRY.match(head),
            f"{path} holds something other than rejects, and would be overwritten",
        )


@contextmanager
def setting_aside(reading: Reading, path: Path | None) -> Iterator[Reading]:
    """Write each bad record to `path` as a line of JSON, with where it was and what is wrong."""
    if path is None:
        yield reading
        return
    rejected = 0
    with open_output(path) as file:

        def set_aside(bad: BadRecord) -> None:
            nonlocal rejected
            rejected += 1
            record = bad.raw.decode(errors="backslashreplace").rstrip("\r\n")
            entry = {
                "file": bad.source.name,
                "line": bad.line,
                "error": bad.reason,
                "record": record,
            }
            if not is_utf8(bad.raw):
                entry["record_base64"] = base64.b64encode(bad.raw).decode()
            file.write(orjson.dumps(entry) + b"\n")

        yield replace(reading, on_bad_record=set_aside)
    if rejected:
        progress.warn(f"Set {rejected:,} bad records aside in {path}.")


def first_pass(reading: Reading) -> Reading:
    """The same reading for a pass that another follows, so that nothing is set aside twice."""
    on_bad_record = (lambda record: None) if reading.sets_aside else refuse
    return replace(reading, on_bad_record=on_bad_record, quiet=True)
