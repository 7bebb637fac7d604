"""A language model around a program that `ramnet.RAMTransformer` grows from pairs of texts."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Literal

from tallylm._base import progress
from tallylm._base.errors import require
from tallylm._base.options import given, refuse_unknown
from tallylm._io.urls import as_path
from tallylm.api.model import Model
from tallylm.api.options.fitting import FitOptions
from tallylm.api.reading import learning_with, paths_among
from tallylm.api.storage import NO_ARPA, check_model_destination, names_arpa
from tallylm.api.trainer import fit
from tallylm.models.ram_transformer import RamTransformerModel
from tallylm.ramnet.transformer import RAMTransformer
from tallylm.text.documents import Texts
from tallylm.text.pairs import read_pairs
from tallylm.text.tokenizers import Framed

_KIND, _PRIVATE_USE = "ram-transformer", 0xE000
_NOT_FOR_PAIRS = ("vocab_from", "vocab_size", "normalize", "docs")


def fit_program(options: FitOptions, field: str) -> Model:
    """`fit --answer`."""
    texts, output = options.texts, None if options.output is None else as_path(options.output)
    problem = f"--answer fits a {_KIND}, and not --model {options.model}"
    require(options.model in (_KIND, FitOptions.model), problem)
    require(options.tokens in (None, "char", "word"), "with --answer, --tokens takes char or word")
    settings = dict(options.settings or {})
    seconds = settings.pop("seconds", RAMTransformer.seconds)
    require(isinstance(seconds, int | float) and seconds > 0, "--seconds must be above 0")
    learner = RAMTransformer(seed=options.seed, seconds=seconds)
    others = {name: getattr(options, name) for name in _NOT_FOR_PAIRS}
    refuse_unknown(given(others | settings | {"regulate": options.regulate or None}), "--answer")
    if output:
        check_model_destination(output, paths_among(texts), options.rejects)
        require(not names_arpa(output), NO_ARPA)

    def symbols(text: str) -> Sequence[str]:
        text = unicodedata.normalize("NFC", text)
        return text.split() if options.tokens == "word" else text

    with learning_with(options, "line", texts, output) as reading:
        pairs = [(symbols(a), symbols(b)) for a, b in read_pairs(texts, reading, field)]
        if (share := learner.fit(*zip(*pairs, strict=True))) < 1:
            progress.warn(f"The program gives the answer on {share:.1%} of the training records.")
        tokens: Literal["char", "word"] = "word" if options.tokens == "word" else "char"
        fitted = model_of_program(learner, pairs, tokens, "nfc")
        if output:
            fitted.save(output)
    return fitted


def model_of_program(
    learner: RAMTransformer,
    examples: Iterable[tuple[Sequence[str], Sequence[str]]],
    tokens: Literal["char", "word"],
    normalize: Literal["none", "nfc"] = "none",
) -> Model:
    """A `ram-transformer` model that answers prompts as `learner` does, and can be saved.

    `examples` are the prompts and answers that it was fitted on, as characters or words. They are
    joined by a separator that none of them has: if possible a tab, or `=>` between words.
    """
    pairs = list(examples)
    used = set(chain.from_iterable(chain.from_iterable(pairs)))
    candidates = chain(["=>" if tokens == "word" else "\t"], map(chr, count(_PRIVATE_USE)))
    separator = next(each for each in candidates if each not in used)
    glue = " " * (tokens == "word")
    lines = [glue.join([*prompt, separator, *answer]) for prompt, answer in pairs]
    docs: Literal["line", "paragraph"] = "paragraph" if "\n" in used else "line"
    text = fit(lines, _KIND, tokens=tokens, docs=docs, normalize=normalize)
    assert isinstance(text.core, RamTransformerModel)
    encoded = text.tokenizer.encode(Framed(Texts.of(lines), True, True)).documents
    return replace(text, core=text.core.with_program(learner, separator, encoded))
