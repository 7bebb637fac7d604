"""From text to a model."""

import inspect
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

from tallylm._base.errors import require
from tallylm._io.files import Output, beside, refuse_overwriting
from tallylm._runtime.budget import limit_memory
from tallylm.api.generation import regulariser_of
from tallylm.api.model import Model, load
from tallylm.api.options import (
    FitOptions,
    check_keywords,
    fitting_with,
    paths_among,
    scratch_folder,
)
from tallylm.api.storage import NO_ARPA, Origin, check_model_destination, names_arpa
from tallylm.api.training_text import (
    count_tokens,
    learning_words,
    limit_vocabulary,
    read_spool,
    refuse_unspaced,
    sketch_of,
)
from tallylm.evaluation.metrics import Evaluation
from tallylm.interface import ASSEMBLED_KINDS, ModelKind, find_kind, with_defaults
from tallylm.text.documents import Documents
from tallylm.text.formats.readers import Inputs
from tallylm.text.formats.records import Reading
from tallylm.text.framing import Normalization
from tallylm.text.tokenizers import Tokenizer, new_tokenizer


def fit(
    texts: Inputs,
    model: str | type[ModelKind] = "ram",
    *,
    tokens: str | None = None,
    vocab_from: Inputs | None = None,
    vocab_size: int | None = None,
    normalize: Normalization | None = None,
    seed: int = 0,
    output: Output | None = None,
    **options: Any,
) -> Model:
    """Fit a model on strings, each one document, or on the files and folders that `Path`s name.

    `model` is a kind's name or its class. `vocab_from` is other text that alone decides the
    vocabulary, and `vocab_size` keeps only the commonest tokens.
    `normalize` is `nfc`, so that canonically equal texts score alike, or `none`, which is the
    default only for an ARPA `output`: that format cannot hold the setting.
    With `output` the model is also saved, to a place that is checked first.
    `options` are those of `FitOptions` and the kind's own, such as `orders`.
    """
    return fit_after(
        None,
        texts,
        model,
        tokens,
        vocab_from,
        vocab_size,
        normalize,
        seed=seed,
        output=output,
        **options,
    )


def fit_after(
    choose: Callable[[Documents, Tokenizer, Mapping[str, Any]], dict[str, Any]] | None,
    texts: Inputs,
    model: str | type[ModelKind],
    tokens: str | None = None,
    vocab_from: Inputs | None = None,
    vocab_size: int | None = None,
    normalize: Normalization | None = None,
    *,
    seed: int,
    output: Output | None,
    **options: Any,
) -> Model:
    """`fit`, where `choose` sees the encoded text first and may change the kind's options."""
    shared = {key: options.pop(key) for key in FitOptions.__annotations__ if key in options}
    name, kind, options = checked_kind(model, options)
    require(seed >= 0, "--seed must be 0 or more")
    form = normalize or ("none" if output is not None and names_arpa(Path(output)) else "nfc")
    require(form in get_args(Normalization), f"--normalize takes nfc or none, not {form!r}")
    if output is not None:
        check_model_destination(
            Path(output), paths_among(texts) + paths_among(vocab_from), shared.get("rejects")
        )
        require(not names_arpa(Path(output)) or kind.writes_arpa, NO_ARPA)
        if kind.takes_checkpoint:
            options.setdefault("checkpoint", beside(Path(output), "resume"))
    if checkpoint := options.get("checkpoint"):
        written = [Path(path) for path in (output, shared.get("rejects"), checkpoint) if path]
        refuse_overwriting((), written)
        refuse_overwriting(paths_among(texts) + paths_among(vocab_from), [Path(checkpoint)])
    with fitting_with(cast(FitOptions, shared), kind.default_docs, texts, output) as reading:
        docs, tokenizer, origin = _encoded(
            texts, reading, name, kind, tokens, vocab_from, vocab_size, form
        )
        options = choose(docs, tokenizer, options) if choose else options
        fitted = Model(kind.fit(docs, tokenizer, seed=seed, **options), origin)
        if output is not None:
            fitted.save(output)
    if checkpoint:  # only now that the model is safe
        Path(checkpoint).unlink(missing_ok=True)
    return fitted


def checked_kind(
    model: str | type[ModelKind], given: Mapping[str, Any]
) -> tuple[str, type[ModelKind], dict[str, Any]]:
    """Its name, its class, and those of `fit`'s options that are its own."""
    name = model if isinstance(model, str) else f"{model.__module__}:{model.__qualname__}"
    assembled = name.partition(":")[0] in ASSEMBLED_KINDS
    require(not assembled, f"--model {name} is not fitted; `mix` adapts a model to text")
    kind = find_kind(model) if isinstance(model, str) else with_defaults(model)
    taken = {*FitOptions.__annotations__, *inspect.signature(fit).parameters}
    options = {key: value for key, value in given.items() if key not in taken}
    if regulariser := regulariser_of(options.pop("regulate", False)):
        trained = kind.takes_extra_loss
        require(trained, "--regulate is for fitting gpt or looped; generate takes it for any model")
        options["extra_loss"] = regulariser
    check_keywords(kind.Options or kind.fit, options, f"--model {name}")
    kind.check_options(**options)  # a mistake need not wait for gigabytes of text
    return name, kind, options


def _encoded(
    texts: Inputs,
    reading: Reading,
    name: str,
    kind: type[ModelKind],
    tokens: str | None,
    vocab_from: Inputs | None,
    vocab_size: int | None,
    form: str,
) -> tuple[Documents, Tokenizer, Origin]:
    spec = tokens or kind.default_tokens
    # Made first, so that a bad name does not wait for the text. Only records can change it.
    tokenizer = new_tokenizer(spec, "line" if reading.docs == "line" else "stream")
    spool = read_spool(texts, reading, tokenizer, form)
    if spec == "word" and not tokens:
        refuse_unspaced(spool)
    if tokenizer.unit == "stream" and spool.has_records:
        tokenizer = new_tokenizer(spec, "record")
    unit, keeper = tokenizer.unit, None if vocab_size else kind
    if vocab_from is None:
        with learning_words(tokenizer, spool, keeper):
            tokenizer, docs = tokenizer.learn(spool.framed(unit))
    else:
        others = read_spool(vocab_from, reading, tokenizer, form)
        require(others.has_text, "--vocab-from has no text")
        with learning_words(tokenizer, others, keeper):
            tokenizer = tokenizer.grown(others.framed(unit))
        docs = tokenizer.encode_all(spool.framed(unit))
    docs = spool.rejoined(docs, unit)
    if vocab_size is not None:
        tokenizer, docs = limit_vocabulary(tokenizer, docs, vocab_size)
    fixed = vocab_from is not None or vocab_size is not None
    counted = count_tokens(docs, tokenizer, spool)
    return (
        docs,
        tokenizer.normalizing(form),
        Origin(name, reading.docs, counted, sketch_of(spool), fixed),
    )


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
    folder = scratch_folder(options.pop("scratch", None), output)
    with limit_memory(options.pop("memory", None), folder):
        # The old model is let go before saving, since Windows cannot replace a mapped file.
        updated = load(model, tokens=tokens).update(texts, **options)
        updated.save(output)
    return updated


# --- A first run that needs no download.

PROMPT = "The value of the "


@dataclass(frozen=True)
class Demo:
    characters: int
    seconds: dict[str, float]
    held_out: dict[str, Evaluation]
    sample: str


def demo(seed: int = 0) -> Demo:
    """Fit `ram` and `beam` on Python's language reference, and test them on its last tenth."""
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would leak the held-out text into the tables.
    paragraphs = dict.fromkeys(
        part for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    text = "\n\n".join(paragraphs)
    cut = len(text) * 9 // 10
    models, seconds = {}, {}
    for kind in ("ram", "beam"):
        fit(text[:1000], kind)  # so that the time below leaves out compiling and loading kernels
        started = time.perf_counter()
        models[kind] = fit(text[:cut], kind, seed=seed)
        seconds[kind] = time.perf_counter() - started
    held_out = {kind: model.evaluate(text[cut:]) for kind, model in models.items()}
    return Demo(
        cut, seconds, held_out, PROMPT + models["ram"].generate(PROMPT, length=400, seed=seed)
    )
