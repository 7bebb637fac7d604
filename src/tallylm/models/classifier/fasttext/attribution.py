"""How much each word of a text speaks for a label."""

import re
from collections.abc import Callable

import numpy as np

from tallylm._base.arrays import Array, spans
from tallylm.models.classifier.base import NO_LABEL
from tallylm.models.classifier.fasttext.features import SEPARATORS
from tallylm.models.classifier.fasttext.header import HIERARCHICAL, SOFTMAX
from tallylm.models.classifier.fasttext.output import OutputLayer
from tallylm.text.documents import Texts

_WORD = re.compile(b"[^%s]+" % SEPARATORS)
_WORDS_AT_ONCE = 4096


def words_of(text: bytes) -> Texts:
    bounds = np.array([word.span() for word in _WORD.finditer(text)], np.int64).reshape(-1, 2)
    return Texts(text, bounds[:, 0], bounds[:, 1])


def log_odds_gradient(
    layer: OutputLayer, vector: Array, probabilities: Array, label: int, other: int
) -> Array:
    """With respect to the text's vector. Between two labels, only a tree's depends on the text."""
    shares = np.zeros(layer.labels)
    if other != NO_LABEL:
        shares[other] = -1
    elif layer.loss in (SOFTMAX, HIERARCHICAL) and layer.labels > 1:
        shares -= probabilities.astype(np.float64) + 1e-300
        shares[label] = 0
        shares /= -shares.sum()
    shares[label] += 1
    rows = layer.rows().astype(np.float64)
    if layer.loss == HIERARCHICAL:
        below = shares.tolist()
        for left, right in layer.children.tolist():
            below.append(below[left] + below[right])
        rows = rows[:-1]
        to_left, to_right = np.array(below)[layer.children.T]
        right_probability = (1 + np.tanh(rows @ vector / 2)) / 2
        shares = to_right * (1 - right_probability) - to_left * right_probability
    gradient: Array = shares @ rows
    return gradient


def word_shares(words: Texts, order: int, score: Callable[[Texts], Array]) -> Array:
    """Split a sum over a text's features among its words. `score` gives the sum for any span.

    A word adds its own features and the word n-grams that end with it to the words before it,
    and likewise to those after it. The mean gives half of an n-gram to each of its ends.
    """
    shares, last = np.zeros(len(words)), len(words) - 1
    for span in spans(len(words), _WORDS_AT_ONCE):
        chosen, reach = np.arange(*span), max(order - 1, 0)
        start, stop = words.starts[chosen], words.stops[chosen]
        before = words.starts[np.maximum(chosen - reach, 0)]
        after = words.stops[np.minimum(chosen + reach, last)]
        for sign, *bounds in (
            (1, before, stop),
            (-1, before, start),
            (1, start, after),
            (-1, stop, after),
        ):
            shares[chosen] += sign / 2 * score(Texts(words.data, *bounds))
    return shares
