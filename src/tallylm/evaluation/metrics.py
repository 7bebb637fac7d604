"""One token-weighted result for a whole text."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from tallylm import progress
from tallylm.arrays import Array
from tallylm.errors import InputError
from tallylm.interface import Adaptation, Adjustable, LanguageModel, RanksTokens
from tallylm.models.states import distributions
from tallylm.parallel import map_shards
from tallylm.text.batches import Batch
from tallylm.text.documents import Documents, Texts
from tallylm.text.filler import padding_of
from tallylm.text.framing import as_scored, frame
from tallylm.text.sketch import Sketch, leak_warning
from tallylm.text.tokenizers import Tokenizer
from tallylm.text.windows import check_window, windows

_MERGED_BYTES = 1 << 18


@dataclass(frozen=True)
class Evaluation:
    tokens: int
    bytes: int
    oov: int
    cross_entropy: float
    """Nats a token."""
    perplexity: float
    bits_per_byte: float
    """Includes the cost of spelling out unknown words, so it compares across tokenizers."""
    accuracy: float
    """The share of tokens that no other token outranked."""
    seen: float | None
    """The estimated share of the text that was in the training text, if that can be told."""
    protocol: dict[str, Any]


def evaluate(
    model: LanguageModel,
    batches: Iterable[Batch],
    docs: str,
    window: int | None = None,
    stride: int | None = None,
    trained_on: Sketch | None = None,
    adaptation: Adaptation | None = None,
) -> Evaluation:
    check_window(window, stride)

    def measure(batch: Batch) -> list[float]:
        batch = as_scored(batch, model.tokenizer)
        framing = frame(batch, model.tokenizer.unit)
        documents, oov, spelling = model.tokenizer.encode(framing.framed)
        tokens, nats, hits = 0, 0.0, 0
        for blocks in windows(documents, window, stride):
            predicted = blocks.predicted()
            log_probs, ranked_first = log_probs_and_hits(adaptation or model, blocks)
            tokens += int(predicted.sum())
            nats -= log_probs[predicted].sum(dtype=np.float64)
            hits += int(ranked_first[predicted].sum())
        overlap = trained_on.overlap(batch.texts) if trained_on else (0, 0)
        sizes = framing.sizes.sum(), erased_bytes(model.tokenizer, batch.texts)
        return [tokens, *sizes, oov.sum(), nats, spelling.sum(), hits, *overlap]

    measured = map(measure, _merged(batches)) if adaptation else map_shards(measure, batches)
    totals = sum(map(np.array, measured), np.zeros(9))
    tokens, size, erased, oov, nats, spelling, hits, repeated, sampled = totals.tolist()
    if not tokens:
        raise InputError("there is no text to evaluate")
    protocol = {"tokenizer": model.tokenizer.spec, "docs": docs, "window": window}
    protocol["stride"] = stride or window
    protocol["adapt"] = bool(adaptation)
    if adaptation:
        protocol["adapt_every"] = adaptation.every
    seen = repeated / sampled if sampled else None
    if warning := leak_warning("The model", seen):
        progress.warn(warning)
    return Evaluation(
        tokens=int(tokens),
        bytes=int(size),
        oov=int(oov),
        cross_entropy=nats / tokens,
        perplexity=math.exp(min(nats / tokens, 700)),
        bits_per_byte=(nats + spelling) / (size - erased) / math.log(2),
        accuracy=hits / tokens,
        seen=seen,
        protocol=protocol | dict(model.options if isinstance(model, Adjustable) else {}),
    )


def erased_bytes(tokenizer: Tokenizer, texts: Texts) -> int:
    """The padding that word tokens do not pay for, and so may not count in their favour."""
    return int(padding_of(texts).sum()) if tokenizer.spec == "word" else 0


def _merged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Small files together, since each call of an adaptation has a cost of its own."""
    for closed, run in groupby(batches, lambda batch: batch.closed):
        held: list[bytes] = []
        size = 0
        for batch in run:
            held += batch.texts
            if (size := size + len(batch.texts.data)) >= _MERGED_BYTES:
                yield Batch(Texts.of_bytes(held), closed)
                held, size = [], 0
        if held:
            yield Batch(Texts.of_bytes(held), closed)


def log_probs_and_hits(model: LanguageModel | RanksTokens, docs: Documents) -> tuple[Array, Array]:
    if isinstance(model, RanksTokens):
        return model.log_probs_and_hits(docs)
    steps = zip(distributions(model, docs), docs.tokens, strict=True)
    # Of tied tokens only the first is a hit, or a uniform model would always be right.
    hits = [logs.argmax() == token for logs, token in steps]
    return model.log_probs(docs), np.array(hits, np.bool_)
