"""A language model around a program that `ramnet.RAMTransformer` has already grown."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Literal

from tallylm.api.model import Model
from tallylm.api.trainer import fit
from tallylm.models.ram_transformer import RamTransformerModel
from tallylm.ramnet.transformer import RAMTransformer
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed

_PRIVATE_USE = 0xE000


def model_of_program(
    learner: RAMTransformer,
    examples: Iterable[tuple[Sequence[str], Sequence[str]]],
    tokens: Literal["char", "word"],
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
    text = fit(lines, "ram-transformer", tokens=tokens, docs=docs, normalize="none")
    assert isinstance(text.core, RamTransformerModel)
    encoded = text.tokenizer.encode(Framed(Texts.of(lines), True, True)).documents
    return replace(text, core=text.core.with_program(learner, separator, encoded))
