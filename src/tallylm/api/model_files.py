"""Reading a model from a file of any format: ours, ARPA, KenLM's or fastText's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tallylm._base.errors import ModelFileError, OptionError, require
from tallylm._io import store
from tallylm._io.store import fingerprint
from tallylm._io.urls import AnyPath, as_local_file
from tallylm.api.options.loading import LoadOptions
from tallylm.api.storage import (
    CLASSIFIER,
    FASTTEXT,
    Labelling,
    Origin,
    names_arpa,
    rebuild,
    rebuild_classifier,
    registered_name,
)
from tallylm.interface import Stored
from tallylm.models.classifier.base import Labeller
from tallylm.text.formats.sources import FASTTEXT_MAGIC, head_of, without_compression


class Loaded(NamedTuple):
    """What reading a model file gives."""

    model: Any  # a `LanguageModel` with its `Origin`, or a `Labeller` with its `Labelling`
    origin: Any
    checksum: str  # or for an ARPA file, anything else that changes when the file does
    watches: Sequence[store.FileWatch] = ()


def open_model(path: AnyPath, options: LoadOptions) -> Loaded:
    """Read a model of any format, from the cache if the path is a URL."""
    if not path.is_file():
        raise ModelFileError(f"there is no model file {path}")
    with as_local_file(path) as file:
        loaded = _read_model(file, options)
    if path != file and not store.is_model_file(head_of(file)):
        from tallylm._io.downloads import content_stamp

        # A copy's time differs between a cluster's machines, which must agree on the model.
        loaded = loaded._replace(checksum=content_stamp(file))
    return _as_asked(loaded, path, options)


def lacks_tokenizer(path: AnyPath) -> bool:
    """Whether it can only be an ARPA file or a KenLM binary, whatever its name."""
    return names_arpa(path) or (path.is_file() and not _has_tokenizer(head_of(path)))


def _read_model(path: Path, options: LoadOptions) -> Loaded:
    """The file's first bytes say what it is."""
    head, status = head_of(path), path.stat()
    stamp = f"{status.st_size} {status.st_mtime_ns}"
    is_binary = head.startswith(store.KENLM_MAGIC)
    if path != without_compression(path) and (is_binary or _has_tokenizer(head)):
        raise ModelFileError(f"{path} is compressed; unpack it, since a model is mapped")
    if _has_tokenizer(head):
        loaded = _read_tally(path) if store.is_model_file(head) else _read_fasttext(path, stamp)
        _check_tokenizer(path, loaded.model, options)
        return loaded
    from tallylm.models.kneser_ney import KneserNeyModel

    if is_binary:
        from tallylm.models.kneser_ney.binary_model import KenlmModel

        model: Any = KenlmModel.open(path, options.tokens)
        watches = store.FileWatch.over(path, model.stored().arrays)
    else:
        from tallylm.models.kneser_ney.arpa_reader import read_arpa

        imported = read_arpa(path, options.tokens, options.order)
        model, watches = KneserNeyModel.imported(*imported), []
    model = replace(model, tokenizer=model.tokenizer.normalizing(options.normalize or "none"))
    return Loaded(model, Origin(registered_name(type(model)), "line"), stamp, watches)


def _has_tokenizer(head: bytes) -> bool:
    return store.is_model_file(head) or head.startswith(FASTTEXT_MAGIC)


def _check_tokenizer(path: Path, model: Any, options: LoadOptions) -> None:
    for name, attribute in (("tokens", "spec"), ("normalize", "normalization")):
        if (asked := getattr(options, name)) is not None:
            require(
                not isinstance(model, Labeller), f"{path} is a classifier, which takes no --{name}"
            )
            held = getattr(model.tokenizer, attribute)
            require(asked == held, f"{path} holds its own tokenizer, {held}; drop --{name}")


def _as_asked(loaded: Loaded, path: AnyPath, options: LoadOptions) -> Loaded:
    """Cut to its order, and with a checksum that covers what the options have changed."""
    model = loaded.model
    changes: list[object] = [options.normalize, options.order]
    if options.order:
        from tallylm.models.kneser_ney.backoff import BackoffModel

        require(
            isinstance(model, BackoffModel), f"{path} is no back-off model, so it takes no --order"
        )
        model = model.up_to(options.order)
    if options.tokens and model.tokenizer.spec == "sentencepiece":
        changes.append(fingerprint(None, model.tokenizer.arrays()["definition"]))
    if not any(changes):
        return loaded
    return loaded._replace(model=model, checksum=f"{loaded.checksum} {changes}")


def _read_fasttext(path: Path, stamp: str) -> Loaded:
    from tallylm.models.classifier.fasttext.model import FastTextModel

    model = FastTextModel.open(path)
    return Loaded(model, Labelling(FASTTEXT), stamp, model.watches)


def _read_tally(path: Path) -> Loaded:
    settings, arrays, checksum = store.read(path)
    if "ramnet" in settings or "checkpoint_of" in settings:
        what = "opens with tallylm.ramnet.load" if "ramnet" in settings else "is a checkpoint"
        raise ModelFileError(f"{path} is no language model: it {what}")
    try:
        restore = rebuild_classifier if settings["kind"] == CLASSIFIER else rebuild
        model, origin = restore(Stored(settings, arrays))
        return Loaded(model, origin, checksum, store.FileWatch.over(path, arrays))
    except (OptionError, MemoryError) as error:
        raise ModelFileError(f"cannot load {path}: {error}") from None
    except store.MALFORMED as error:
        raise store.damaged(path, error) from None
