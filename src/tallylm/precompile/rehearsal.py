"""Uses a model in every usual way on a little text, which compiles the kernels that it needs."""

import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from tallylm import fasttext, kenlm
from tallylm._base.errors import OptionError, require
from tallylm._io.urls import AnyPath
from tallylm._kernels import cpu
from tallylm.api.classifier import Classifier
from tallylm.api.loading import load, load_among
from tallylm.api.model import Model
from tallylm.api.selection import select
from tallylm.api.shrinking import shrink
from tallylm.api.storage import CLASSIFIER, pretrained_kind
from tallylm.api.trainer import fit
from tallylm.interface import BUILT_IN_KINDS
from tallylm.models.kneser_ney.backoff import BackoffModel

# For each kind, options that between them reach its kernels.
_FITS: dict[str, list[dict[str, Any]]] = {
    "ram": [{}, {"effort": "fast", "tokens": "bpe:400"}, {"effort": "max", "tokens": "word"}],
    CLASSIFIER: [{"label": "two"}, {"label": "many"}],
    "kn": [{}, {"tokens": "char", "prune": [0, 1]}],
    "ram-transformer": [{}],
    "beam": [{}],
    "token-clusters": [{}],
    "bit-clusters": [{}],
}
DEFAULT_KINDS = list(_FITS)

# Padding, repeats, escapes and unknown characters each have kernels of their own.
_ODD_TEXTS = ['"Zoë"\t語 \U0001f600 <b>\\', "buy now " * 40, "wide" + " " * 200 + "gap", ""]
_PROMPT = "The value of th"


class Rehearsed(NamedTuple):
    target: str  # the name of the kernels' folder
    sources: set[str]  # the Python files that were imported


def check_name(name: str) -> None:
    """Refuse at once what is neither a kind with kernels nor a model."""
    is_network = name in BUILT_IN_KINDS.keys() - _FITS.keys()
    require(not is_network, f"{name} runs on PyTorch; name a model file to compile its tokenizer")
    known = name in _FITS or Path(name).is_file() or pretrained_kind(name)
    require(known, f"{name} is neither a model file nor one of {', '.join(_FITS)}")


def rehearse(name: str, **reads_as: Any) -> Rehearsed:
    """`name` is a kind or a model. Call this in a process of its own."""
    warnings.simplefilter("ignore")  # they would be about the sample text
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        files = _write_samples(folder)
        for model in _fitted(name, files[0]) if name in _FITS else [load_among(name, **reads_as)]:
            if isinstance(model, Classifier):
                _use_classifier(model, files, Path(tempfile.mkdtemp(dir=folder)))
            else:
                _use_language_model(model, files, Path(tempfile.mkdtemp(dir=folder)))
        if name == CLASSIFIER:  # `select` fits one of its own
            select(texts := _sample_texts(), like=texts[:20], keep=0.5)
    import_module("tallylm.cli")  # for its bytecode
    modules = [getattr(module, "__dict__", {}) for module in [*sys.modules.values()]]
    paths = {str(module.get("__file__")) for module in modules}
    return Rehearsed(cpu.own_target(), {path for path in paths if path.endswith(".py")})


def _sample_texts() -> list[str]:
    lines = (line.strip() for name in sorted(topics) for line in topics[name].splitlines())
    return [*list(dict.fromkeys(filter(None, lines)))[:300], *_ODD_TEXTS]


def _write_samples(folder: Path) -> list[Path]:
    """The same texts as labelled records and as lines."""
    texts, records, lines = _sample_texts(), folder / "sample.jsonl", folder / "sample.txt"
    rows = ({"text": text, "two": f"t{n % 2}", "many": n % 40} for n, text in enumerate(texts))
    records.write_text("\n".join(map(json.dumps, rows)), "utf-8")
    lines.write_text("\n".join(texts), "utf-8")
    return [records, lines]


def _fitted(kind: str, records: Path) -> Iterator[Any]:
    """Each model as fitted and as loaded, since a read-only array is another type to Numba."""
    for number, options in enumerate(_FITS[kind]):
        path = records.with_name(f"{number}.tally")
        yield (model := fit(records, kind, output=path, **options))
        yield load(path)
        if isinstance(model, Model):
            with suppress(OptionError):  # not every kind can
                load(path).update(_ODD_TEXTS)
            if model.core.writes_arpa:
                model.export(path.with_suffix(".arpa"))
                yield load(path.with_suffix(".arpa"), tokens=model.tokenizer.spec)
                shrink(model, output=path.with_suffix(".small.tally"))
                yield load(path.with_suffix(".small.tally"))


def _use_language_model(model: Model, files: list[Path], folder: Path) -> None:
    for texts in (_PROMPT, _ODD_TEXTS):
        model.score(texts)
        model.score(texts, context=_PROMPT, end=False)
    model.token_scores(_PROMPT, top=2)
    for file in files:
        model.score_files(file, folder / f"{file.name}.jsonl")
        model.filter(file, folder / file.name, keep=0.5)
    model.evaluate(_ODD_TEXTS)
    model.next_log_probs(_PROMPT)
    if model.tokenizer.spells_tokens:
        for prompt in (_PROMPT, _PROMPT + " "):
            model.complete(prompt)
        for sampling in ({}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.9}):
            model.generate(_PROMPT, length=20, **sampling)
    is_for_kenlm = model.tokenizer.unit == "line" and model.tokenizer.spec in (
        "word",
        "sentencepiece",
    )
    if isinstance(model.core, BackoffModel) and model.path and is_for_kenlm:
        _use_as_kenlm(model.path)


def _use_as_kenlm(path: AnyPath) -> None:
    model, state = kenlm.Model(path), kenlm.State()
    model.score(_PROMPT)
    list(model.full_scores(_PROMPT))
    model.BeginSentenceWrite(state)
    model.BaseScore(state, "the", kenlm.State())


def _use_classifier(model: Classifier, files: list[Path], folder: Path) -> None:
    for texts in (_PROMPT, _ODD_TEXTS):
        model.classify(texts)
        model.probabilities(texts)
    for file in files:
        model.classify_files(file, folder / f"{file.name}.jsonl")
        model.filter(file, folder / file.name, label=model.labels[0], keep=0.5)
    model.evaluate(_ODD_TEXTS, labels=model.labels[:1] * len(_ODD_TEXTS))
    if model.path:
        for text in (_PROMPT, [_PROMPT]):
            fasttext.load_model(model.path).predict(text)
