"""Where a model, a wiring or a plot may be written."""

from collections.abc import Sequence
from pathlib import Path

from tallylm.errors import require
from tallylm.files import Output, check_destination, is_within, refuse_overwriting
from tallylm.models.wirings import is_wiring
from tallylm.text.sources import STANDARD_INPUT, head_of, is_model, without_compression


def names_arpa(path: Path) -> bool:
    return without_compression(path).suffix.lower() in (".arpa", ".lm")


def check_model_destination(
    path: Path, inputs: Sequence[Path] = (), rejects: Output | None = None
) -> None:
    """An earlier model may be replaced, but not an input or a file that is named like text."""
    require(path != STANDARD_INPUT, "a model is written to a file, not to standard output")
    check_destination(path)
    refuse_overwriting((), [path, Path(rejects) if rejects else None])
    compressed = path != without_compression(path)
    require(
        names_arpa(path) or not compressed, "a .tally file is mapped, so it cannot be compressed"
    )
    if path.is_file() and path.stat().st_size:
        is_input = is_within(path, inputs)
        if is_input or not (names_arpa(path) or path.suffix.lower() == ".tally"):
            what = "an input" if is_input else "no model"
            require(is_model(head_of(path)), f"{path} is {what}, and would be overwritten")


def check_side_file(path: Path, suffix: str) -> None:
    """An earlier wiring or plot may be replaced, but not another program's settings."""
    require(path.suffix.lower() == suffix, f"the name {path} must end in {suffix}")
    check_destination(path)
    if suffix == ".toml" and path.is_file() and path.stat().st_size:
        require(is_wiring(head_of(path)), f"{path} is no wiring, and would be overwritten")
