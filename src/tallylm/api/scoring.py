"""Scoring what a call is given: with or without contexts, or against its labels."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

from tallylm._base.errors import InputError, require
from tallylm._runtime.parallel import map_anywhere, on_cluster
from tallylm.api.options.scoring import EvaluateOptions, ScoreOptions
from tallylm.api.reading import reading_with, short_call
from tallylm.evaluation.conditional import Conditions
from tallylm.evaluation.scores import Scorer, Scores
from tallylm.text.formats.readers import items_of, read_inputs
from tallylm.text.formats.records import Batch

_CONTEXT_AT_ONCE = 1 << 18  # characters, since each text is scored after a copy of its own
_CONTEXTS = "context takes one string, or a list with a string for each text"


def score(scorer: Scorer, options: ScoreOptions, keywords: Collection[str]) -> Scores:
    """`keywords` names the options that were given."""
    texts, context, end = options.texts, options.context, options.end
    is_whole = context is None and end
    require(is_whole or not scorer.against, "against compares whole texts, with no context or end")
    if batch := short_call(texts, keywords, "line", keeps_line_ends=not end):
        parts = (
            [scorer(batch)]
            if is_whole
            else [*map(scorer.after, _with_contexts([batch], context, end))]
        )
    else:
        with reading_with(options, "line", texts) as reading, on_cluster(options.cluster):
            batches = read_inputs(texts, replace(reading, keeps_line_ends=not end), "Scoring")
            if is_whole:
                parts = list(map_anywhere(scorer, batches))
            else:
                parts = list(map_anywhere(scorer.after, _with_contexts(batches, context, end)))
    return parts[0] if len(parts) == 1 else Scores.join(parts or [scorer.of_nothing()])


def separation(scorer: Scorer, options: EvaluateOptions) -> Any:
    """How well the scores tell the labels apart."""
    from tallylm.evaluation.labels import separation_by_rate
    from tallylm.text.labels import read_labelled

    with reading_with(options, "line", options.texts) as reading:
        field = options.label or "label"
        batches = read_labelled(options.texts, reading, field, options.labels, options.docs)
        return separation_by_rate(scorer.rates, batches, options.positive)


def _with_contexts(
    batches: Iterable[Batch], context: str | Iterable[str] | None, end: bool
) -> Iterator[tuple[Batch, Conditions]]:
    is_shared = isinstance(context, str | None)
    require(is_shared or isinstance(context, Iterable), _CONTEXTS)
    remaining: Iterator[Any] = repeat(context or "") if is_shared else iter(items_of(context))
    for batch in batches:
        contexts = list(islice(remaining, len(batch.texts)))
        require(all(isinstance(each, str) for each in contexts), _CONTEXTS)
        if len(contexts) < len(batch.texts):
            raise InputError(f"there are fewer contexts than texts; {_CONTEXTS}")
        start = size = 0
        for stop, each in enumerate(contexts, 1):
            if (size := size + len(each)) >= _CONTEXT_AT_ONCE or stop == len(contexts):
                conditions = Conditions(contexts[start:stop], end and batch.closed)
                yield Batch(batch.texts[start:stop], True), conditions
                start, size = stop, 0
    if not is_shared and list(islice(remaining, 1)):
        raise InputError(f"there are more contexts than texts; {_CONTEXTS}")
