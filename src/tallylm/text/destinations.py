"""Where a result may be written: never over an input, nor over a file of another kind."""

import re
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

from tallylm.errors import InputError, OptionError, require
from tallylm.files import check_writable, refuse_overwriting
from tallylm.text.signatures import WIDE_MARKS, foreign_format, is_binary
from tallylm.text.sources import format_of, head_of, is_model, without_compression


class Kind(Enum):
    """What a file holds, as a message names it."""

    MODEL = "a model"
    WIRING = "a wiring"
    TRACE = "a trace"
    REJECTS = "a list of rejects"
    PAGE = "a web page"
    PLOT = "a PNG image"
    JSON = "a JSON file"
    PARQUET = "a Parquet file"
    ARROW = "an Arrow file"
    TEXT = "plain text"
    OTHER = "another kind of file"


_START = rb"(?:\xef\xbb\xbf)?\s*"
_OPENINGS = {
    Kind.WIRING: rb".*# A tallylm wiring",
    Kind.TRACE: _START + rb'\{([^\n]*,)?\s*"tallylm_trace"\s*:',
    Kind.REJECTS: rb'\{"file":"[^\n]*?","line":\d+,"error":',
    Kind.PAGE: _START + rb"(?i:<!doctype html|<html)",
    Kind.PLOT: rb"\x89PNG",
    Kind.JSON: _START + rb'(?:\[\s*)?\{\s*["}]|\[\s*\]\s*\Z',
    Kind.PARQUET: rb"PAR1",
    Kind.ARROW: rb"ARROW1|\xff{4}",
}
_SUFFIXES = {
    **dict.fromkeys([".tally", ".arpa", ".lm"], Kind.MODEL),
    **dict.fromkeys([".html", ".htm"], Kind.PAGE),
    ".png": Kind.PLOT,
}
_FORMATS = {"jsonl": Kind.JSON, "parquet": Kind.PARQUET, "arrow": Kind.ARROW}


def kind_of_format(form: str) -> Kind:
    return _FORMATS.get(form, Kind.TEXT)


def kind_of_file(path: Path) -> Kind | None:
    """By its content. None if it is absent or empty, or a pipe or device."""
    try:
        head = head_of(path) if path.is_file() and path.stat().st_size else b""
    except InputError:  # it is not packed as its name says
        return Kind.OTHER
    if not head:
        return None
    if is_model(head):
        return Kind.MODEL
    for kind, opening in _OPENINGS.items():
        if re.match(opening, head, re.DOTALL):
            return kind
    is_text = head.startswith(WIDE_MARKS) or not (foreign_format(head, path) or is_binary(head))
    return Kind.TEXT if is_text else Kind.OTHER


def check_output(path: Path, kind: Kind, inputs: Iterable[Path] = ()) -> None:
    """Refuse a place that cannot be written, is an input, or holds another kind of file."""
    check_writable(path)
    refuse_overwriting(inputs, [path])
    check_replaceable(path, kind)


def check_replaceable(path: Path, kind: Kind, *others: Kind | None) -> None:
    """Mere text may go if the file is named for one of the kinds, as a placeholder would be."""
    kinds = (kind, *others)
    named = _SUFFIXES.get(without_compression(path).suffix.lower())
    if form := format_of(path):
        named = kind_of_format(form)
    found = kind_of_file(path)
    if found and found not in kinds and not (found is Kind.TEXT and named and named in kinds):
        wanted = re.sub("^an? ", "", kind.value)
        raise OptionError(f"{path} is no {wanted}: it is {found.value}, and would be overwritten")
    misnamed = path.suffix.lower() == ".tally" and Kind.MODEL not in kinds
    require(not misnamed, f"{path} is named as a model, and would not be one")
