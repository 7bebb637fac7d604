"""Adding text to a model."""

from dataclasses import replace
from typing import cast

from tallylm.api.saving import Origin
from tallylm.api.training_text import count_tokens, learning_words, read_spool, sketch_of
from tallylm.errors import OptionError
from tallylm.interface import LanguageModel, Updatable
from tallylm.text.batches import Reading
from tallylm.text.readers import Inputs


def updated(
    model: LanguageModel, origin: Origin, texts: Inputs, reading: Reading, seed: int
) -> tuple[LanguageModel, Origin]:
    if not isinstance(model, Updatable):
        raise OptionError(f"a {origin.kind} model cannot be updated; fit it again")
    model.check_updatable()
    tokenizer, form = model.tokenizer, model.tokenizer.normalization
    spool = read_spool(texts, reading, tokenizer, form)
    if origin.fixed_vocabulary or tokenizer.by_subwords:
        docs = tokenizer.encode_all(spool.framed(tokenizer.unit))
    else:
        with learning_words(tokenizer, spool, model):
            tokenizer, docs = tokenizer.learn(spool.framed(tokenizer.unit))
    docs = spool.rejoined(docs, tokenizer.unit)
    tokens = (origin.tokens or 0) + count_tokens(docs, tokenizer, spool)
    origin = replace(origin, tokens=tokens, sketch=sketch_of(spool, origin.sketch))
    del spool
    return cast(LanguageModel, model.updated(docs, tokenizer.normalizing(form), seed=seed)), origin
