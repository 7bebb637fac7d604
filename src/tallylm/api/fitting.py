"""From text to a model."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from tallylm.api.generating import regulariser_of
from tallylm.api.model import Model, load
from tallylm.api.options import ReadOptions, check_keywords, paths_among, reading_with
from tallylm.api.saving import NO_ARPA, Origin, check_model_destination, names_arpa
from tallylm.api.training_text import count_tokens, limit_vocabulary, refuse_unspaced, sketch_of
from tallylm.corpus.outputs import Output, refuse_overwriting
from tallylm.errors import require
from tallylm.interface import ASSEMBLED_KINDS, ModelKind, WritesArpa, find_kind
from tallylm.text.batches import Batch
from tallylm.text.documents import Documents
from tallylm.text.framing import frame
from tallylm.text.readers import Inputs, read_inputs
from tallylm.text.tokenizers import Tokenizer, Unit, new_tokenizer


def fit(
    texts: Inputs,
    model: str | type[ModelKind] = "ram",
    *,
    tokens: str | None = None,
    vocab_from: Inputs | None = None,
    vocab_size: int | None = None,
    seed: int = 0,
    output: Output | None = None,
    **options: Any,
) -> Model:
    """Fit a model on strings, each one document, or on the files and folders that `Path`s name.

    `model` is a kind's name or its class. `vocab_from` is other text that alone decides the
    vocabulary, and `vocab_size` keeps only the commonest tokens.
    With `output` the model is also saved, to a place that is checked first.
    `options` are those of `ReadOptions` and the kind's own, such as `orders`.
    """
    return fit_after(
        None, texts, model, tokens, vocab_from, vocab_size, seed=seed, output=output, **options
    )


def fit_after(
    choose: Callable[[Documents, Tokenizer, Mapping[str, Any]], dict[str, Any]] | None,
    texts: Inputs,
    model: str | type[ModelKind],
    tokens: str | None = None,
    vocab_from: Inputs | None = None,
    vocab_size: int | None = None,
    *,
    seed: int,
    output: Output | None,
    **options: Any,
) -> Model:
    """`fit`, where `choose` sees the encoded text first and may change the kind's options."""
    name = model if isinstance(model, str) else f"{model.__module__}:{model.__qualname__}"
    assembled = name.partition(":")[0] in ASSEMBLED_KINDS
    require(not assembled, f"--model {name} is not fitted; `mix` adapts a model to text")
    kind = find_kind(model) if isinstance(model, str) else model
    shared = {key: options.pop(key) for key in ReadOptions.__annotations__ if key in options}
    if regulariser := regulariser_of(options.pop("regulate", False)):
        trained = "extra_loss" in inspect.signature(kind.fit).parameters
        require(trained, "--regulate is for fitting gpt or looped; generate takes it for any model")
        options["extra_loss"] = regulariser
    check_keywords(kind.fit, options, f"--model {name}")
    require(seed >= 0, "--seed must be 0 or more")
    if output is not None:
        check_model_destination(
            Path(output), paths_among(texts) + paths_among(vocab_from), shared.get("rejects")
        )
        require(not names_arpa(Path(output)) or issubclass(kind, WritesArpa), NO_ARPA)
        if "checkpoint" in inspect.signature(kind.fit).parameters:
            options.setdefault("checkpoint", Path(output).with_name(f".{Path(output).name}.resume"))
    if checkpoint := options.get("checkpoint"):
        written = [Path(path) for path in (output, shared.get("rejects"), checkpoint) if path]
        refuse_overwriting((), written)
        refuse_overwriting(paths_among(texts) + paths_among(vocab_from), [Path(checkpoint)])
    with reading_with(cast(ReadOptions, shared), kind.default_docs, texts) as reading:
        spec = tokens or kind.default_tokens
        # Made first, so that a bad name does not wait for the text. Only records can change it.
        tokenizer = new_tokenizer(spec, _unit_of(reading.docs, ()))
        batches = list(read_inputs(texts, reading, "Reading"))
        if spec == "word" and not tokens:
            refuse_unspaced(batches)
        unit = _unit_of(reading.docs, batches)
        if unit != tokenizer.unit:
            tokenizer = new_tokenizer(spec, unit)
        framed = (frame(batch, unit).framed for batch in batches)
        if vocab_from is None:
            tokenizer, docs = tokenizer.learn(framed)
        else:
            others = list(read_inputs(vocab_from, reading))
            require(any(batch.texts.sizes.any() for batch in others), "--vocab-from has no text")
            tokenizer = tokenizer.grown([frame(batch, unit).framed for batch in others])
            docs = tokenizer.encode_all(framed)
        if vocab_size is not None:
            tokenizer, docs = limit_vocabulary(tokenizer, docs, vocab_size)
        fixed = vocab_from is not None or vocab_size is not None
        origin = Origin(
            name, reading.docs, count_tokens(docs, tokenizer, batches), sketch_of(batches), fixed
        )
        del batches
        options = choose(docs, tokenizer, options) if choose else options
        fitted = Model(kind.fit(docs, tokenizer, seed=seed, **options), origin)
        if output is not None:
            fitted.save(output)
    if checkpoint:  # only now that the model is safe
        Path(checkpoint).unlink(missing_ok=True)
    return fitted


def update(
    model: str | os.PathLike[str],
    texts: Inputs,
    output: Output,
    *,
    tokens: str | None = None,
    **options: Any,
) -> Model:
    """`Model.update` from one model file to another, which may be the same one."""
    check_model_destination(Path(output), paths_among(texts), options.get("rejects"))
    # The old model is let go before saving, since Windows cannot replace a mapped file.
    updated = load(model, tokens=tokens).update(texts, **options)
    updated.save(output)
    return updated


def _unit_of(docs: str, batches: Sequence[Batch]) -> Unit:
    if docs == "line":
        return "line"
    return "record" if any(batch.closed for batch in batches) else "stream"
