"""From text to a model: `fit`, `update`, and a demonstration that needs no download."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tallylm._base.errors import needing_extra, require
from tallylm._base.options import options_of, refuse_unknown, refusing_unknown, takes
from tallylm._io.files import Output, beside, refuse_overwriting
from tallylm._io.urls import as_path
from tallylm.api.loading import language_model, load
from tallylm.api.model import Model
from tallylm.api.options.fitting import (
    DemoOptions,
    FitOptions,
    LearnOptions,
    TrainOptions,
    UpdateFileOptions,
)
from tallylm.api.reading import (
    docs_for,
    encode_training_text,
    learning_with,
    memory_limit,
    paths_among,
)
from tallylm.api.storage import CLASSIFIER, NO_ARPA, check_model_destination, names_arpa
from tallylm.decoding.regulators.settings import Regulate, regulation_of
from tallylm.evaluation.metrics import Evaluation
from tallylm.interface import ASSEMBLED_KINDS, ModelKind, find_kind, with_defaults
from tallylm.text.documents import Documents
from tallylm.text.formats.readers import Inputs
from tallylm.text.tokenizers import Tokenizer

_DEMO_KINDS, _DEMO_PROMPT = ("ram", "beam"), "The value of the "


@takes(FitOptions)
def fit(texts: Inputs, model: str | type = FitOptions.model, **keywords: Any) -> Model | Any:
    """Fit a language `Model` on strings, files or a table, or with labels a `Classifier`.

    `model` is a kind's name or its class. An option of another kind is refused. A plug-in's
    options, and a network's such as `width`, may be keywords or entries of `settings`.

    Examples:
        >>> model = tallylm.fit(["the cat sat", "the dog sat", "the cat ran"], "kn", order=2)
        >>> model.vocabulary[model.next_log_probs("the").argmax()]
        'cat'
    """
    options = FitOptions(texts=texts, model=model, **keywords)
    if options.model == CLASSIFIER or options.label is not None or options.labels is not None:
        from tallylm.api.classifier_trainer import fit_classifier

        problem = "labels fit a classifier, and not --model " + str(model)
        require(options.model in (CLASSIFIER, FitOptions.model), problem)
        require(options.answer is None, "--answer is not an option of a classifier")
        return fit_classifier(options)
    return _fit_model(options)


def _fit_model(options: FitOptions) -> Model:
    if options.answer is None:
        return fit_plan(options, plan_of(options, options.regulate))
    from tallylm.api.program import fit_program

    return fit_program(options, options.answer)


class FitPlan(NamedTuple):
    """A kind, and the checked keywords of its `fit`."""

    name: str
    kind: type[ModelKind]
    keywords: dict[str, Any]


def plan_of(options: TrainOptions, regulate: Regulate = False) -> FitPlan:
    """Find the kind and check its options, so that a mistake need not wait for the text."""
    model, keywords = options.model, dict(options.settings or {})
    name = model if isinstance(model, str) else f"{model.__module__}:{model.__qualname__}"
    assembled = name.partition(":")[0] in ASSEMBLED_KINDS
    require(not assembled, f"--model {name} is not fitted; `mix` adapts a model to text")
    kind = find_kind(model) if isinstance(model, str) else with_defaults(model)
    if regulariser := _regulariser_of(regulate):
        problem = "--regulate is for fitting gpt or looped; generate takes it for any model"
        require(kind.takes_extra_loss, problem)
        keywords["extra_loss"] = regulariser
    if kind.Options and "settings" not in (known := options_of(kind.Options)):
        refuse_unknown(keywords.keys() - known.keys(), f"--model {name}")
    with refusing_unknown(keywords, f"--model {name}"):
        kind.check_options(**keywords)
    return FitPlan(name, kind, keywords)


def _regulariser_of(regulate: Regulate) -> Any:
    """The extra loss of a network's training, if any."""
    if not (settings := regulation_of(regulate)):
        return None
    with needing_extra("neural", "--regulate"):
        from tallylm.decoding.regulators.loss import Regulariser
    return Regulariser(settings)


def fit_plan(
    options: TrainOptions,
    plan: FitPlan,
    choose: Callable[[Documents, Tokenizer], dict[str, Any]] | None = None,
) -> Model:
    """Read, fit and save. `choose` sees the encoded text, and replaces the kind's keywords."""
    name, kind, keywords = plan
    output = None if options.output is None else as_path(options.output)
    inputs = paths_among(options.texts) + paths_among(options.vocab_from)
    to_arpa = output is not None and names_arpa(output)  # which cannot record a normal form
    if output:
        check_model_destination(output, inputs, options.rejects)
        require(kind.writes_arpa or not to_arpa, NO_ARPA)
        if kind.takes_checkpoint:
            keywords.setdefault("checkpoint", beside(output, "resume"))
    if checkpoint := keywords.get("checkpoint"):
        refuse_overwriting((), [as_path(p) for p in (output, options.rejects, checkpoint) if p])
        refuse_overwriting(inputs, [as_path(checkpoint)])
    form = options.normalize or ("none" if to_arpa else "nfc")
    default_docs = docs_for([form], kind.default_docs)
    with learning_with(options, default_docs, options.texts, output) as reading:
        docs, tokenizer, origin = encode_training_text(options, reading, name, kind, form)
        keywords = choose(docs, tokenizer) if choose else keywords
        with refusing_unknown(keywords, f"--model {name}"):
            fitted = Model(kind.fit(docs, tokenizer, seed=options.seed, **keywords), origin)
        if output:
            fitted.save(output)
    if checkpoint:  # only now that the model is safe
        as_path(checkpoint).unlink(missing_ok=True)
    return fitted


@takes(UpdateFileOptions)
def update(model: Output, texts: Inputs, output: Output, **keywords: Any) -> Model:
    """`Model.update` from one model file to another, which may be the same one.

    Examples:
        >>> _ = tallylm.fit(["the cat sat"], "kn", output="pets.tally")
        >>> "dog" in tallylm.update("pets.tally", ["the dog ran"], "pets.tally").vocabulary
        True
    """
    options = UpdateFileOptions(model=model, texts=texts, output=output, **keywords)
    check_model_destination(as_path(output), paths_among(texts), options.rejects)
    within_limit = options.values_of(LearnOptions, memory=None, scratch=None)
    with memory_limit(options, output):
        # The old model is let go before saving, since Windows cannot replace a mapped file.
        updated = language_model(load(model, tokens=options.tokens), "update").update(
            texts, **within_limit
        )
        updated.save(output)
    return updated


@dataclass(frozen=True)
class Demo:
    """What `demo` measured.

    Attributes:
        characters: The size of the training text.
        seconds: The time that each kind took to fit.
        held_out: Each kind's result on text that it was not fitted on.
        sample: Text that `ram` wrote.
    """

    characters: int
    seconds: dict[str, float]
    held_out: dict[str, Evaluation]
    sample: str


@takes(DemoOptions)
def demo(seed: int = DemoOptions.seed) -> Demo:
    """Fit `ram` and `beam` on Python's language reference, and test them on its last tenth.

    Examples:
        >>> held_out = tallylm.demo().held_out
        >>> held_out["ram"].bits_per_byte < held_out["beam"].bits_per_byte
        True
    """
    DemoOptions(seed)
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would leak the held-out text into the tables.
    paragraphs = dict.fromkeys(
        part for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    text = "\n\n".join(paragraphs)
    cut = len(text) * 9 // 10
    models, seconds = {}, {}
    for kind in _DEMO_KINDS:
        fit(text[:1000], kind)  # so that the time below leaves out compiling and loading kernels
        started = time.perf_counter()
        models[kind] = fit(text[:cut], kind, seed=seed)
        seconds[kind] = time.perf_counter() - started
    held_out = {kind: model.evaluate(text[cut:]) for kind, model in models.items()}
    sample = models[_DEMO_KINDS[0]].generate(_DEMO_PROMPT, length=400, seed=seed)
    return Demo(cut, seconds, held_out, _DEMO_PROMPT + sample)
