"""A classifier's labels for a batch of texts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm.models.classifier.base import Labeller, TopLabels
from tallylm.text.formats.records import Batch
from tallylm.text.labels import without_marks


class Prediction(NamedTuple):
    """One text's likeliest label."""

    label: Any
    probability: float


@dataclass(frozen=True, eq=False)
class Predictions:
    """What `Classifier.classify` gives: arrays with one entry for each document.

    Examples:
        >>> found = classifier.classify(["my cat purrs", "the bank fell"], top=2)
        >>> found.label.tolist(), found.labels[0], found[1].label
        (['pets', 'money'], ['pets', 'money'], 'money')
    """

    label: Array
    """The likeliest label."""
    probability: Array
    labels: Array | None = None
    """A list for each text, likeliest first: the `top` labels, or else for a classifier of several
    labels a text, those of probability 0.5 or more."""
    probabilities: Array | None = None

    @classmethod
    def join(cls, parts: Iterable["Predictions"]) -> "Predictions":
        columns = zip(*(part.columns().values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def columns(self, prefix: str = "") -> dict[str, Array]:
        return {prefix + name: value for name, value in vars(self).items() if value is not None}

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, text: int | slice) -> Any:
        if isinstance(text, slice):
            return Predictions(*(column[text] for column in self.columns().values()))
        return Prediction(self.label.item(text), self.probability.item(text))

    def __iter__(self) -> Iterator[Prediction]:
        return map(Prediction, self.label.tolist(), self.probability.tolist())


def predict(
    model: Labeller, values: Array, top: int | None, among: Sequence[int], batch: Batch
) -> Predictions:
    """`values` are the labels as users see them. `among` has the ids to choose from, if not all."""
    texts, choices = without_marks(batch).texts, len(among or model.labels)
    count = min(top or 1, choices)
    if top or not model.multilabel:
        found = model.top_among(texts, count, among) if among else model.top_labels(texts, count)
        listed = _lists(values, found, 0) if top else ()
        return Predictions(values[found.ids[:, 0]], found.probabilities[:, 0], *listed)
    ids, parts = np.array(among or range(choices)), []
    for portion in model.portions(texts):
        probabilities = model.probabilities(portion)[:, ids]
        found = TopLabels.of(probabilities, int((probabilities >= 0.5).sum(axis=1).max(initial=1)))
        label, probability = values[ids][found.ids[:, 0]], found.probabilities[:, 0]
        parts.append(Predictions(label, probability, *_lists(values[ids], found, 0.5)))
    return Predictions.join(parts)


def _lists(values: Array, found: TopLabels, least: float) -> Iterator[Array]:
    sizes = ((found.probabilities >= least) & (found.ids >= 0)).sum(axis=1).tolist()
    rounded = found.probabilities.astype(str).astype(float)  # in the fewest digits that read back
    for rows in (values[found.ids].tolist(), rounded.tolist()):
        lists = (row[:size] for row, size in zip(rows, sizes, strict=True))
        yield np.fromiter(lists, object, len(sizes))
