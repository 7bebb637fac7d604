"""Wiring files: a model's wiring as TOML, for people to read and for `fit` to take."""

import json
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tallylm import store
from tallylm.errors import OptionError, require
from tallylm.text.sources import head_of

WiringSource = str | os.PathLike[str] | Mapping[str, Any]
"""A wiring file, a model file, or the settings themselves."""

Wiring = TypeVar("Wiring")
MAX_FILE_BYTES = 1 << 23
_HEADING = "# A tallylm wiring, for `fit --wiring`."


def wiring_text(kind: str, settings: Mapping[str, Any]) -> str:
    lines = [_HEADING, f"model = {json.dumps(kind)}"]
    lines += [f"{name} = {_value(value, '')}" for name, value in settings.items()]
    return "\n".join(lines) + "\n"


def read_wiring(
    source: WiringSource, kind: str, restore: Callable[[Mapping[str, Any]], Wiring]
) -> Wiring:
    name = "the wiring" if isinstance(source, Mapping) else f"the wiring in {source}"
    try:
        settings = dict(source) if isinstance(source, Mapping) else _settings_in(Path(source))
        owner = settings.pop("model", kind)
        require(owner == kind, f"it is for --model {owner!s:.40}, not {kind}")
        return restore(settings)
    except store.MALFORMED as error:
        raise OptionError(f"cannot use {name}: {error}") from None


def _settings_in(path: Path) -> dict[str, Any]:
    require(path.is_file(), "there is no such file")
    if store.is_model_file(head_of(path)):
        settings = store.read(path).settings
        require("wiring" in settings.get("model", ()), "that model has none")
        return {"model": settings["kind"], **settings["model"]["wiring"]}
    require(path.stat().st_size <= MAX_FILE_BYTES, f"it is over {MAX_FILE_BYTES >> 20} MB")
    return tomllib.loads(path.read_text("utf-8-sig"))


def _value(value: Any, indent: str) -> str:
    """JSON's strings, numbers and lists are TOML's too. Each neuron gets a line."""
    listed = isinstance(value, list | tuple)
    if not listed or not value or any(isinstance(each, int | float) for each in value):
        return json.dumps(value)
    inner = indent + "  "
    return "[\n" + "".join(f"{inner}{_value(each, inner)},\n" for each in value) + indent + "]"
