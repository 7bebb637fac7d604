"""What a model file holds: the kind's own data, its tokenizer, and facts about its training."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from tallylm import __version__, store
from tallylm.arrays import Array
from tallylm.errors import ModelFileError, OptionError
from tallylm.interface import LanguageModel, ModelKind, Stored, find_kind
from tallylm.text.batches import DOCS
from tallylm.text.sketch import Sketch
from tallylm.text.tokenizers import Unit, restore_tokenizer


@dataclass(frozen=True)
class Origin:
    """How a model came to be."""

    kind: str
    docs: str
    tokens: int | None = None  # in the training text
    sketch: Sketch | None = None


def flatten(model: LanguageModel, origin: Origin) -> Stored:
    own, tokenizer = cast(ModelKind, model).stored(), model.tokenizer
    settings = {
        "written_by": __version__,
        "kind": origin.kind,
        "docs": origin.docs,
        "training": {"tokens": origin.tokens, "bytes": origin.sketch and origin.sketch.size},
        "tokenizer": {"spec": tokenizer.spec, "unit": tokenizer.unit},
        "model": dict(own.settings),
    }
    arrays = {f"model.{name}": array for name, array in own.arrays.items()}
    arrays |= {f"tokenizer.{name}": array for name, array in tokenizer.arrays().items()}
    return Stored(settings, arrays | ({"sketch": origin.sketch.hashes} if origin.sketch else {}))


def rebuild(stored: Stored) -> tuple[LanguageModel, Origin]:
    settings, arrays = stored.settings, stored.arrays
    spec, unit = settings["tokenizer"]["spec"], settings["tokenizer"]["unit"]
    if unit not in get_args(Unit) or settings["docs"] not in DOCS:
        raise ValueError("it names an unknown kind of document")
    tokenizer = restore_tokenizer(spec, unit, _under("tokenizer.", arrays))
    kind = find_kind(settings["kind"], may_import=False)
    model = kind.restore(Stored(settings["model"], _under("model.", arrays)), tokenizer)
    training, sketch = settings["training"], None
    if "sketch" in arrays:
        sketch = Sketch(arrays["sketch"].astype(np.uint64), int(training["bytes"]))
    return model, Origin(settings["kind"], settings["docs"], training["tokens"], sketch)


def read_model(path: Path) -> tuple[LanguageModel, Origin, str]:
    """The model, its origin and the file's checksum."""
    settings, arrays, checksum = store.read(path)
    try:
        return *rebuild(Stored(settings, arrays)), checksum
    except OptionError as error:
        raise ModelFileError(f"cannot load {path}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise store.damaged(path, error) from None


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Any]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
