"""What a classifier is to the rest of tallylm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array, spans
from tallylm.text.documents import Texts

NO_LABEL = -1
_LEAST_PROBABILITY = 1e-36  # so that a sum is never 0
_PROBABILITIES_AT_ONCE = 1 << 20


class TopLabels(NamedTuple):
    """The likeliest labels of each text, best first. Both arrays are `[texts, k]`."""

    ids: Array  # int32, with `NO_LABEL` where there is none
    probabilities: Array  # with 0 there

    @classmethod
    def of(cls, probabilities: Array, k: int) -> "TopLabels":
        if k == 1:
            ids = probabilities.argmax(axis=1)[:, None]
        else:
            ids = np.argsort(-probabilities, axis=1, kind="stable")[:, :k]
        return cls(ids.astype(np.int32), probabilities[np.arange(len(ids))[:, None], ids])


class WordWeights(NamedTuple):
    """The words of one text, as byte offsets, and how much each speaks for a label."""

    starts: Array  # int64[words]
    stops: Array  # int64[words]
    weights: Array  # float64[words], in log odds; below zero against the label


class Labeller(ABC):
    """Gives each text a probability for each label. It never changes, and threads may share it.

    A text's result depends on that text alone, and a newline in it is one more space.
    """

    labels: Sequence[str]
    multilabel: bool
    """Whether each label is a question of its own, so that probabilities need not sum to 1."""

    @abstractmethod
    def probabilities(self, texts: Texts) -> Array:
        """`[texts, labels]`, each from 0 to 1."""

    @abstractmethod
    def word_weights(self, text: bytes, label: int, other: int) -> WordWeights:
        """What each word adds to the log odds of `label` against `other`, or against all others
        for `NO_LABEL`."""

    @abstractmethod
    def describe(self) -> Mapping[str, Any]:
        """Facts for `info`, as JSON values."""

    def top_labels(self, texts: Texts, k: int) -> TopLabels:
        """`k` is from 1 to the number of labels."""
        parts = [TopLabels.of(self.probabilities(part), k) for part in self.portions(texts)]
        if len(parts) == 1:
            return parts[0]
        return TopLabels(*map(np.concatenate, zip(*parts, strict=True)))

    def top_among(self, texts: Texts, k: int, among: Sequence[int]) -> TopLabels:
        """`top_labels`, as if there were no labels but these."""
        ids, parts = np.array(among, np.int32), []
        for part in self.portions(texts):
            chosen = self.probabilities(part)[:, ids] + np.float32(_LEAST_PROBABILITY)
            total = 1 if self.multilabel else chosen.sum(axis=1, keepdims=True)
            parts.append(TopLabels.of(chosen / total, k))
        positions, probabilities = map(np.concatenate, zip(*parts, strict=True))
        return TopLabels(ids[positions], probabilities)

    def share_of(self, probabilities: Array, wanted: Sequence[int]) -> Array:
        """Each text's probability of having any of these labels, as float64."""
        chosen = probabilities[:, wanted].astype(np.float64)
        share: Array = chosen.max(axis=1) if self.multilabel else chosen.sum(axis=1).clip(max=1)
        return share

    def portions(self, texts: Texts) -> list[Texts]:
        """The texts in one or more runs, each with few enough probabilities to hold at once."""
        size = 1 + _PROBABILITIES_AT_ONCE // len(self.labels)
        if len(texts) <= size:
            return [texts]
        return [texts[start:stop] for start, stop in spans(len(texts), size)]
