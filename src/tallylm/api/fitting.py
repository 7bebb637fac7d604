"""From text to a model."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from tallylm.api.model import Model
from tallylm.api.options import ReadOptions, paths_among, reading_with
from tallylm.api.saving import Origin
from tallylm.corpus.outputs import Output
from tallylm.errors import InputError, require
from tallylm.files import check_destination
from tallylm.interface import ModelKind, find_kind
from tallylm.parallel import map_shards
from tallylm.store import is_model_file
from tallylm.text.batches import Batch
from tallylm.text.documents import Documents
from tallylm.text.framing import frame
from tallylm.text.readers import Inputs, read_inputs
from tallylm.text.sketch import Sketch
from tallylm.text.tokenizers import MAX_VOCABULARY, Tokenizer, Unit, new_tokenizer


def fit(
    texts: Inputs,
    model: str | type[ModelKind] = "ram",
    *,
    tokens: str | None = None,
    vocab_from: Inputs | None = None,
    seed: int = 0,
    output: Output | None = None,
    **options: Any,
) -> Model:
    """Fit a model on strings, each one document, or on the files and folders that `Path`s name.

    `model` is a kind's name or its class. `vocab_from` is other text that alone decides the
    vocabulary. With `output` the model is also saved, to a place that is checked first.
    `options` are those of `ReadOptions` and the kind's own, such as `orders`.
    """
    name = model if isinstance(model, str) else f"{model.__module__}:{model.__qualname__}"
    kind = find_kind(model) if isinstance(model, str) else model
    shared = {key: options.pop(key) for key in ReadOptions.__annotations__ if key in options}
    _check_options(name, kind, options)
    require(seed >= 0, "--seed must be 0 or more")
    if output is not None:
        check_model_destination(Path(output), paths_among(texts) + paths_among(vocab_from or ()))
    with reading_with(cast(ReadOptions, shared), kind.default_docs, texts) as reading:
        spec = tokens or kind.default_tokens
        new_tokenizer(spec, "stream")  # a bad name should not wait for the text to be read
        batches = list(read_inputs(texts, reading, "Reading"))
        unit = _unit_of(reading.docs, batches)
        tokenizer = new_tokenizer(spec, unit)
        framed = (frame(batch, unit).framed for batch in batches)
        if vocab_from is None:
            tokenizer, docs = tokenizer.learn(framed)
        else:
            others = read_inputs(vocab_from, reading)
            tokenizer = tokenizer.grown([frame(batch, unit).framed for batch in others])
            docs = tokenizer.encode_all(framed)
        predicted = _check_text(docs, tokenizer, batches)
        origin = Origin(name, reading.docs, predicted, sketch_of(batches))
        del batches
        fitted = Model(kind.fit(docs, tokenizer, seed=seed, **options), origin)
        if output is not None:
            fitted.save(output)
        return fitted


def check_model_destination(path: Path, inputs: Sequence[Path]) -> None:
    """Text in an input folder is an input too, but an earlier model there may be replaced."""
    check_destination(path)
    inside = any(path.resolve().is_relative_to(place.resolve()) for place in inputs)
    if inside and path.is_file():
        with path.open("rb") as file:
            require(is_model_file(file.read(1024)), f"{path} is an input, and would be overwritten")


def sketch_of(batches: Sequence[Batch]) -> Sketch:
    size = sum(int(batch.texts.sizes.sum()) + batch.closed * len(batch.texts) for batch in batches)
    return Sketch.merge(map_shards(lambda batch: Sketch.of(batch.texts, size), batches), size)


def _unit_of(docs: str, batches: Sequence[Batch]) -> Unit:
    if docs == "line":
        return "line"
    return "record" if any(batch.closed for batch in batches) else "stream"


def _check_options(name: str, kind: type[ModelKind], options: dict[str, Any]) -> None:
    parameters = inspect.signature(kind.fit).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in options:
            takes = (
                option in parameters and parameters[option].kind is inspect.Parameter.KEYWORD_ONLY
            )
            require(takes, f"--{option.replace('_', '-')} is not an option of --model {name}")


def _check_text(docs: Documents, tokenizer: Tokenizer, batches: Sequence[Batch]) -> int:
    """Return the number of tokens to learn from."""
    predicted = len(docs.tokens) - int(docs.given.sum())
    if not predicted or not any(batch.texts.sizes.any() for batch in batches):
        raise InputError("there is no text to fit")
    if len(tokenizer) > MAX_VOCABULARY:
        raise InputError(
            f"the vocabulary passes the limit of {MAX_VOCABULARY:,}; try --tokens bpe:SIZE"
        )
    if len(docs.tokens) >= 2**31:
        raise InputError("the text passes the limit of 2,147,483,647 tokens")
    return predicted
