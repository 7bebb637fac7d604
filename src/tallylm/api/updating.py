"""Adding text to a model."""

from dataclasses import replace
from typing import cast

from tallylm.api.saving import Origin
from tallylm.api.training_text import count_tokens, sketch_of
from tallylm.errors import OptionError
from tallylm.interface import LanguageModel, Updatable
from tallylm.text.batches import Reading
from tallylm.text.framing import frame
from tallylm.text.readers import Inputs, read_inputs


def updated(
    model: LanguageModel, origin: Origin, texts: Inputs, reading: Reading, seed: int
) -> tuple[LanguageModel, Origin]:
    if not isinstance(model, Updatable):
        raise OptionError(f"a {origin.kind} model cannot be updated; fit it again")
    model.check_updatable()
    tokenizer = model.tokenizer
    batches = list(read_inputs(texts, reading, "Reading"))
    framed = (frame(batch, tokenizer.unit).framed for batch in batches)
    if origin.fixed_vocabulary or ":" in tokenizer.spec:
        docs = tokenizer.encode_all(framed)
    else:
        tokenizer, docs = tokenizer.learn(framed)
    tokens = (origin.tokens or 0) + count_tokens(docs, tokenizer, batches)
    origin = replace(origin, tokens=tokens, sketch=sketch_of(batches, origin.sketch))
    return cast(LanguageModel, model.updated(docs, tokenizer, seed=seed)), origin
