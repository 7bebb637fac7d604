"""Tokens with their places in the text, so that different tokenizers can be laid side by side."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, ranges, sums_between
from tallylm.text.batches import Batch
from tallylm.text.documents import Documents, Texts, open_characters
from tallylm.text.framing import frame
from tallylm.text.tokenizers import Tokenizer
from tallylm.text.tokenizers.base import UNKNOWN_PIECE


class Placed(NamedTuple):
    docs: Documents
    stops: Array  # the byte of the batch before which each token ends
    spelling: Array  # the nats that it takes to spell each one out, if it is unknown
    oov: int
    invented: Array  # masks the end markers that a model of lines gives a text with no last newline


def compacted(batch: Batch) -> Batch:
    """The batch with nothing between its texts but a newline for each end marker."""
    ended = Texts.of_bytes([text + b"\n" * batch.closed for text in batch.texts])
    texts = replace(ended, stops=ended.stops - batch.closed)
    return Batch(texts, batch.closed, one_line_each=batch.one_line_each)


def placed(tokenizer: Tokenizer, batch: Batch) -> Placed:
    framed, lines = frame(batch, tokenizer.unit)
    docs, oov, spelling = tokenizer.encode(framed)
    stops = np.repeat(framed.texts.starts, docs.lengths)
    for text, start, given in zip(framed.texts, docs.offsets, docs.given, strict=False):
        own = tokenizer.token_stops(text)
        stops[start + given : start + given + len(own)] += own
    if framed.closed:
        stops[docs.offsets[1:] - 1] = framed.texts.stops + 1
    invented = np.zeros(len(stops), np.bool_)
    if lines is not None and not batch.closed:
        limits = np.repeat(batch.texts.stops, np.diff(docs.offsets[lines]))
        invented, stops = stops > limits, np.minimum(stops, limits)
    costs, starts = np.zeros(len(stops)), np.append(0, stops)
    for i in np.flatnonzero(docs.tokens == tokenizer.unknown).tolist():
        piece = batch.texts.data[starts[i] : stops[i]]
        costs[i] = (
            0 if piece.strip() == UNKNOWN_PIECE else tokenizer.spelling_cost(piece.strip() or piece)
        )
    scales = spelling / np.maximum(sums_between(costs, docs.offsets, np.float64), 1e-9)
    return Placed(docs, stops, costs * np.repeat(scales, docs.lengths), int(oov.sum()), invented)


def cuts_in(texts: Texts, size: int, at_spaces: bool) -> Array:
    """Places about `size` bytes apart in each text: between characters, or after a word."""
    counts = np.maximum(texts.sizes - 1, 0) // size
    cuts: Array = np.repeat(texts.starts, counts) + size * ranges(np.ones_like(counts), counts)
    octets = texts.octets
    for _ in range(3):
        cuts -= ~open_characters(octets[cuts])
    if at_spaces:
        spaces = (octets == 32) | ((octets >= 9) & (octets <= 13))
        ends = np.append(-size, 1 + np.flatnonzero(spaces[1:] & ~spaces[:-1]))
        nearest = ends[np.searchsorted(ends, cuts, "right") - 1]
        cuts = np.where(cuts - nearest < size, nearest, cuts)
    return cuts


def cut_at(own: Placed, cuts: Array) -> Documents:
    """The same tokens, with no context across the cuts."""
    docs = own.docs
    firsts = np.searchsorted(
        own.stops + ~docs.predicted(), cuts, "right"
    )  # a marker stays with its line
    offsets = np.union1d(docs.offsets, firsts)
    given = np.zeros(len(offsets), np.int64)
    np.maximum.at(given, np.searchsorted(offsets, docs.offsets[:-1]), docs.given)
    return Documents(docs.tokens, offsets, given[:-1])
