"""Where a model, a wiring or a plot may be written."""

from collections.abc import Sequence
from pathlib import Path

from tallylm.errors import require
from tallylm.files import Output, is_within, refuse_overwriting
from tallylm.text.destinations import Kind, check_output, kind_of_file
from tallylm.text.sources import STANDARD_INPUT, without_compression


def names_arpa(path: Path) -> bool:
    return without_compression(path).suffix.lower() in (".arpa", ".lm")


def check_model_destination(
    path: Path, inputs: Sequence[Path] = (), rejects: Output | None = None
) -> None:
    """An earlier model may be replaced, but not an input or another kind of file."""
    require(path != STANDARD_INPUT, "a model is written to a file, not to standard output")
    refuse_overwriting((), [path, Path(rejects) if rejects else None])
    compressed = path != without_compression(path)
    require(
        names_arpa(path) or not compressed, "a .tally file is mapped, so it cannot be compressed"
    )
    is_text = kind_of_file(path) not in (None, Kind.MODEL)
    require(
        not (is_text and is_within(path, inputs)), f"{path} is an input, and would be overwritten"
    )
    check_output(path, Kind.MODEL, inputs=inputs if is_text else ())


def check_side_file(path: Path, suffix: str) -> None:
    """An earlier wiring or plot may be replaced, but not another program's settings."""
    require(path.suffix.lower() == suffix, f"the name {path} must end in {suffix}")
    check_output(path, Kind.WIRING if suffix == ".toml" else Kind.PLOT)
