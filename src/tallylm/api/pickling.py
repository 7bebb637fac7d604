"""How a model reaches another process: as its path if it was loaded, or else as its arrays."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tallylm._base.errors import ModelFileError
from tallylm._io.urls import AnyPath
from tallylm.api.loading import load
from tallylm.api.model import Model
from tallylm.api.storage import flatten, rebuild
from tallylm.interface import Stored

_Chosen = tuple[tuple[str, Any], ...]


def reduced(model: Model) -> tuple[Any, ...]:
    """The class of its core goes along, so that unpickling imports a plug-in's module."""
    settings = model.chosen, type(model.core)
    if model.path:
        return reloaded, (model.path, model.checksum, model.loaded_with, *settings)
    return _rebuilt, (flatten(model.core, model.origin), *settings)


def reloaded(
    path: AnyPath, checksum: str, options: Mapping[str, Any], chosen: _Chosen = (), *kind: type
) -> Any:
    """The model or classifier in this file, which must be as it was."""
    model = load(path, **options)
    if model.checksum != checksum:
        raise ModelFileError(f"{path} has changed since the model was pickled")
    return replace(model, chosen=chosen) if chosen else model


def _rebuilt(stored: Stored, chosen: _Chosen, kind: type) -> Model:
    return Model(*rebuild(stored), chosen=chosen)
