"""Fitting documents to a model: where its end markers go, whatever it was fitted on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.text.batches import Batch
from tallylm.text.documents import Texts
from tallylm.text.lines import normalised, split_lines, without_line_ends
from tallylm.text.tokenizers import Framed, Tokenizer, Unit
from tallylm.text.unicode import normalize


class Framing(NamedTuple):
    framed: Framed
    offsets: Array | None  # if documents were cut into lines, which lines each became

    @property
    def sizes(self) -> Array:
        """Bytes, and one more for an end marker."""
        sizes: Array = self.framed.texts.sizes + self.framed.closed
        return sizes


def in_form(batch: Batch, form: str) -> Batch:
    """The batch with its texts in a Unicode form, such as a tokenizer's `normalization`."""
    texts = normalize(batch.texts, form)
    return batch if texts is batch.texts else replace(batch, texts=texts)


def as_scored(batch: Batch, tokenizer: Tokenizer) -> Batch:
    """The batch with the bytes that count: in the tokenizer's form, and less what it skips."""
    batch = in_form(batch, tokenizer.normalization)
    texts = tokenizer.without_skipped(batch.texts)
    return batch if texts is batch.texts else replace(batch, texts=texts)


def frame(batch: Batch, unit: Unit) -> Framing:
    texts = batch.texts
    if unit != "line":
        opened = batch.closed or (unit == "record" and not batch.continues)
        return Framing(Framed(texts, opened, batch.closed), None)
    if batch.one_line_each and batch.closed:
        return Framing(Framed(texts, True, True), None)
    lines, offsets = split_lines(texts if batch.closed else without_line_ends(texts))
    if not batch.closed:  # an empty file has no lines
        empty = texts.sizes == 0
        lines = lines[np.repeat(~empty, np.diff(offsets))]
        offsets[1:] -= np.cumsum(empty)
    return Framing(Framed(lines, True, True), offsets)


def prompt_tokens(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The context in which a model continues `prompt`."""
    texts = normalize(normalised(Texts.of([prompt])), tokenizer.normalization)
    if tokenizer.unit == "line":
        texts = split_lines(texts)[0][-1:]
    tokens: list[int] = tokenizer.encode(
        Framed(texts, tokenizer.unit != "stream")
    ).documents.tokens.tolist()
    return tokens
