"""Our classifier: a table from words and character n-grams to a weight for each label.

    logits = trust * (content / |content| + style / |style| + bias + slope * length)

`length` is log(1 + distinct tokens).
`content` and `style` sum the rows of a text's features, and `|…|` is the length of the vector of
those features. `trust` is 1 unless the text has far fewer known features than held-out texts had.
`fitting` makes the rows, with naive Bayes and calibration already folded into them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.bfloat16 import to_bfloat16
from tallylm.interface import Stored
from tallylm.models.classifier import scoring
from tallylm.models.classifier.base import NO_LABEL, Labeller, WordWeights
from tallylm.models.classifier.blending import probabilities_of
from tallylm.models.classifier.features import Reader
from tallylm.models.classifier.rows import MAX_LABELS, SPARE, longest_sparse_row
from tallylm.models.classifier.scoring import Output, Queue, Sums, Table
from tallylm.text.documents import Texts
from tallylm.text.framing import normalize


class Parameters(NamedTuple):
    """All that a file holds, under these names."""

    pilots: Array  # uint16
    cells: Array  # uint64[slots]
    weights: Array  # uint16
    entries: Array  # uint32
    token_pilots: Array  # uint16
    records: Array  # uint32; these six are described in `scoring.Table`
    reads_pairs: Array  # bool[1]
    unknown_masses: Array  # the rest are those of `scoring.Output`
    pivots: Array
    biases: Array
    slopes: Array
    lengths: Array
    usual_known: Array


_TYPES = "u2 u8 u2 u4 u2 u4 ? f4 f4 f4 f4 f4 f4".split()  # noqa: SIM905
_LARGEST = np.array(1e6, np.float32)  # of any weight, so that no sum overflows


class TableClassifier(Labeller):
    def __init__(
        self,
        labels: Sequence[str],
        multilabel: bool,
        parameters: Parameters,
        facts: Mapping[str, Any],
    ) -> None:
        self.labels, self.multilabel = labels, multilabel
        self.parameters, self.facts = parameters, facts
        self.table = _table_of(parameters, len(labels), multilabel)
        self._output = Output(*(frozen(array, np.float32) for array in parameters[-6:]))

    def probabilities(self, texts: Texts) -> Array:
        return probabilities_of(self.logits(normalize(texts, "nfc")), self.multilabel)

    def logits(self, texts: Texts) -> Array:
        """Of texts in NFC."""
        return self._logits(texts, Sums.empty(len(self.labels)))

    def _logits(self, texts: Texts, sums: Sums) -> Array:
        logits = np.empty((len(texts), len(self.labels)), np.float32)
        room = Reader.of(texts), Queue.empty(len(self.labels)), sums
        scoring.fill_logits(self.table, self._output, *room, *texts.arrays[1:], logits)
        return logits

    def share_of(self, probabilities: Array, wanted: Sequence[int]) -> Array:
        """From the odds, which still rank the texts whose probability rounds to 1."""
        share = super().share_of(probabilities, wanted)
        if not self.multilabel:
            share /= share + np.delete(probabilities, wanted, axis=1).sum(axis=1)
        return share

    def word_weights(self, text: bytes, label: int, other: int) -> WordWeights:
        typed, count = Texts.of_bytes([text]), len(self.labels)
        sides = np.full(
            count, 0 if self.multilabel or other != NO_LABEL else -1 / (count - 1), "f8"
        )
        sides[label] = 1
        if other != NO_LABEL:
            sides[other] = -1
        reader, sums = Reader.of(typed), Sums.empty(count)
        self._logits(typed, sums)
        shares = np.zeros((len(reader.spans) + 2, 2))
        queue = Queue.empty(count)
        tokens = scoring.share_out(self.table, reader, queue, len(text), sums, sides, shares)
        shares[1] += shares[0]
        shares[tokens] += shares[tokens + 1]
        starts, stops = reader.spans[:tokens].T
        return WordWeights(starts, stops, shares[1 : tokens + 1] @ sums.factors)

    def describe(self) -> Mapping[str, Any]:
        return {
            "features": int(np.count_nonzero(self.table.cells)),
            "reads_word_pairs": self.table.reads_pairs,
            "reads_style": self.table.reads_style,
            **self.facts,
        }

    def stored(self) -> Stored:
        settings = {"labels": self.labels, "multilabel": self.multilabel, "facts": self.facts}
        return Stored(settings, self.parameters._asdict())

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        """Raise `ValueError` or `KeyError` for anything that `stored` did not produce."""
        settings, labels = stored.settings, list(stored.settings["labels"])
        if not (2 <= len(labels) <= MAX_LABELS and set(map(type, labels)) == {str}):
            raise ValueError("its labels are not a list of names")
        parameters = Parameters(*(stored.arrays[name] for name in Parameters._fields))
        _check(parameters, len(labels), bool(settings["multilabel"]))
        return cls(labels, bool(settings["multilabel"]), parameters, {**settings["facts"]})


def is_binary(labels: int, multilabel: bool) -> bool:
    return labels == 2 and not multilabel


def _check(p: Parameters, labels: int, multilabel: bool) -> None:
    views, words = len(p.pivots), scoring.record_words(labels)
    shapes: list[Any] = [max(1, len(p.pilots)), max(1, len(p.cells)), max(SPARE, len(p.weights))]
    shapes += [len(p.entries), max(1, len(p.token_pilots)), (max(1 + SPARE, len(p.records)), words)]
    shapes += [1, views, views, labels, labels, 2, 1]
    for name, array, dtype, shape in zip(p._fields, p, _TYPES, shapes, strict=True):
        if array.dtype != dtype or list(array.shape) != np.ravel(shape).tolist():
            raise ValueError(f"its {name} have the wrong type or shape")
        if array.dtype.kind == "f" and not (np.abs(array) <= _LARGEST).all():
            raise ValueError(f"its {name} are out of range")
    masses_and_rows = p.records.view(np.uint16)[:, 2 * scoring.RECORD_HEAD - 2 :]
    halves = p.weights, p.entries.view(np.uint16)[1::2], masses_and_rows
    is_finite = max((each & 0x7FFF).max(initial=0) for each in halves) <= to_bfloat16(_LARGEST)
    is_positive = p.pivots.min(initial=1) > 1e-6 and (p.unknown_masses >= 0).all()
    if not (is_finite and is_positive and masses_and_rows[:, :2].max() < 0x8000):
        raise ValueError("its weights are out of range")
    cells = p.cells.view(np.int64) & (1 << scoring.CHECK_SHIFT) - 1
    starts, sizes = cells >> scoring.START_SHIFT, cells >> scoring.SIZE_SHIFT & scoring.DENSE
    sparse_fits = (starts + sizes <= len(p.entries)) & (sizes <= longest_sparse_row(labels))
    fits = np.where(sizes == scoring.DENSE, starts + labels + SPARE <= len(p.weights), sparse_fits)
    if is_binary(labels, multilabel):
        fits = starts & 0x7FFF <= to_bfloat16(_LARGEST)
    is_sized = p.records.size < 2**29 and views in (1, 2)
    if not (is_sized and fits.all() and (p.entries & 0xFFFF).max(initial=0) < labels):
        raise ValueError("its rows do not suit its labels")


def _table_of(p: Parameters, labels: int, multilabel: bool) -> Table:
    arrays = (frozen(array, array.dtype) for array in (*p[:6], p.records.view(np.uint16)))
    return Table(
        labels, is_binary(labels, multilabel), bool(p.reads_pairs[0]), len(p.pivots) > 1, *arrays
    )
