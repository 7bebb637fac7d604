"""A model's learned program, run on many prompts."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tallylm._base.errors import OptionError
from tallylm.api.corpus import annotate_files
from tallylm.api.options.corpus import AnswerFilesOptions, AnswerOptions
from tallylm.api.reading import reading_with
from tallylm.corpus.score import Annotator
from tallylm.interface import LanguageModel
from tallylm.models.ram_transformer import RamTransformerModel
from tallylm.models.ram_transformer.program import Answerer
from tallylm.text.formats.readers import read_inputs
from tallylm.text.formats.records import Batch
from tallylm.text.formats.writers import Columns


def answers(model: LanguageModel, options: AnswerOptions) -> list[str | None]:
    answerer = _answerer_of(model)
    with reading_with(options, "line", options.texts) as reading:
        batches = read_inputs(options.texts, reading, "Answering")
        return [answer for batch in batches for answer in answerer.answers(batch.texts)]


def write_answers(
    model: LanguageModel, options: AnswerFilesOptions, identity: Callable[[], object]
) -> None:
    name = f"{options.prefix}answer"
    columns = partial(_columns, _answerer_of(model), name)
    annotate_files(
        options, Annotator(columns, {name: np.array([""], object)}, "Answering"), identity
    )


def _columns(answerer: Answerer, name: str, batch: Batch) -> Columns:
    return {name: np.array(answerer.answers(batch.texts), object)}


def _answerer_of(model: LanguageModel) -> Answerer:
    if isinstance(model, RamTransformerModel) and model.answerer:
        return model.answerer
    raise OptionError("this model has no program that answers; `fit --answer` learns one")
