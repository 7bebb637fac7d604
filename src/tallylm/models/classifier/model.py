"""Our classifier: a table from words and character n-grams to a weight for each label.

    logits = trust * (content / |content| + style / |style| + bias + slope * log(1 + tokens))

`content` and `style` sum the rows of a text's features, and `|…|` is the length of the vector of
those features. `trust` is 1 unless the text has far fewer known features than held-out texts had.
`fitting` makes the rows, with naive Bayes and calibration already folded into them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm.interface import Stored
from tallylm.models.classifier import scoring
from tallylm.models.classifier.base import NO_LABEL, Labeller, WordWeights
from tallylm.models.classifier.blending import probabilities_of
from tallylm.models.classifier.features import FACTS, Reader
from tallylm.models.classifier.rows import MAX_LABELS, SPARE, Matrix, longest_sparse_row
from tallylm.models.classifier.scoring import KNOWN, TOKENS, UNKNOWN, Queue, Sums, Table
from tallylm.text.documents import Texts
from tallylm.text.framing import normalize

_LEAST_TRUST = 1e-3  # above 0, so that the labels keep their order


class Parameters(NamedTuple):
    """All that a file holds, under these names."""

    pilots: Array  # uint16
    cells: Array  # uint64[slots]
    weights: Array  # float16[entries]: the sparse rows first
    columns: Array  # uint16: the label of each entry of those
    token_pilots: Array  # uint16
    token_bits: Array  # uint32[slots, 1 + FACTS]: a common token's check and facts
    token_masses: Array  # float32[slots, 2]
    token_rows: Array  # float16[slots, labels]
    unknown_masses: Array  # float32[views]: what an unknown feature adds to a squared length
    pivots: Array  # float32[views]: what every text adds to it
    biases: Array  # float32[labels]
    slopes: Array  # float32[labels]
    lengths: Array  # float32[2]: the range of log(1 + tokens) that the slopes hold for
    usual_known: Array  # float32[1]: few held-out texts had a lower share of known mass


_TYPES = "u2 u8 f2 u2 u2 u4 f4 f2 f4 f4 f4 f4 f4 f4".split()  # noqa: SIM905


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
        self.table = _table_of(parameters, len(labels))

    def probabilities(self, texts: Texts) -> Array:
        return probabilities_of(self.logits(normalize(texts, "nfc")), self.multilabel)

    def logits(self, texts: Texts) -> Array:
        """Of texts in NFC."""
        sums, parameters = self._sums(texts), self.parameters
        factors, trust = self._factors(sums)
        logits: Array = np.einsum("tvl,tv->tl", sums.scores[:, :, : len(self.labels)], factors)
        if parameters.slopes.any():
            lengths = np.log1p(sums.masses[:, 0, TOKENS]).clip(*parameters.lengths)
            logits += lengths[:, None] * parameters.slopes
        logits += parameters.biases
        logits *= trust[:, None]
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
        factors, trust = self._factors(self._sums(typed))
        reader, room = Reader.of(typed), Sums.zeros(1, 1, count)
        shares = np.zeros((len(reader.spans) + 2, len(factors[0])))
        tokens = scoring.share_out(
            self.table, reader, Queue.empty(len(self.labels)), len(text), room, sides, shares
        )
        shares[1] += shares[0]
        shares[tokens] += shares[tokens + 1]
        starts, stops = reader.spans[:tokens].T
        return WordWeights(starts, stops, shares[1 : tokens + 1] @ (factors[0] * trust[0]))

    def _sums(self, texts: Texts) -> Sums:
        sums = Sums.zeros(len(texts), len(self.parameters.pivots), len(self.labels))
        scoring.add_texts(
            self.table, Reader.of(texts), Queue.empty(len(self.labels)), *texts.arrays[1:], sums
        )
        return sums

    def _factors(self, sums: Sums) -> tuple[Array, Array]:
        """One over each view's length, and the trust in each text."""
        parameters, known = self.parameters, sums.masses[..., KNOWN]
        masses = known + sums.masses[..., UNKNOWN] * parameters.unknown_masses
        trust = np.ones(len(known), np.float32)
        if not self.multilabel:  # where logits of 0 would not mean doubt, but every label
            share = known[:, 0] / (masses[:, 0] + np.float32(1e-9))
            trust = ((share / parameters.usual_known) ** 4).clip(_LEAST_TRUST, 1)
        return 1 / np.sqrt(masses + parameters.pivots), trust

    def describe(self) -> Mapping[str, Any]:
        return {"features": int(np.count_nonzero(self.parameters.cells)), **self.facts}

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
        _check(parameters, len(labels))
        return cls(labels, bool(settings["multilabel"]), parameters, {**settings["facts"]})


def _check(p: Parameters, labels: int) -> None:
    tokens, views = max(1, len(p.token_bits)), len(p.pivots)
    shapes: list[Any] = [
        max(1, len(p.pilots)),
        max(1, len(p.cells)),
        len(p.weights),
        len(p.columns),
    ]
    shapes += [max(1, len(p.token_pilots)), (tokens, 1 + FACTS), (tokens, 2), (tokens, labels)]
    shapes += [views, views, labels, labels, 2, 1]
    for name, array, dtype, shape in zip(p._fields, p, _TYPES, shapes, strict=True):
        if array.dtype != dtype or list(array.shape) != np.ravel(shape).tolist():
            raise ValueError(f"its {name} have the wrong type or shape")
        highest = np.float16(6e4) if array.itemsize == 2 else np.float32(1e9)
        if array.dtype.kind == "f" and not (_magnitudes(array) <= _magnitudes(highest)).all():
            raise ValueError(f"its {name} are out of range")
    positive = (p.pivots > 1e-6).all() and (p.usual_known > 1e-6).all()
    if not (positive and min(p.token_masses.min(initial=0), *p.unknown_masses) >= 0):
        raise ValueError("its lengths are out of range")
    cells = p.cells.view(np.int64) & (1 << scoring.CHECK_SHIFT) - 1
    starts, sizes = cells >> scoring.START_SHIFT, cells >> scoring.SIZE_SHIFT & scoring.DENSE
    is_dense = sizes == scoring.DENSE
    fits = np.where(is_dense, starts + labels <= len(p.weights), starts + sizes <= len(p.columns))
    fits &= is_dense | (sizes <= longest_sparse_row(labels))
    is_sized = len(p.columns) <= len(p.weights) and p.token_rows.size < 2**28 and views in (1, 2)
    if not (is_sized and fits.all() and p.columns.max(initial=0) < labels):
        raise ValueError("its rows do not suit its labels")


def _magnitudes(floats: Any) -> Any:
    """Integers in the order of the absolute values, with NaN last. Half floats compare slowly."""
    return floats.view(f"u{floats.itemsize}") & (1 << 8 * floats.itemsize - 1) - 1


def _table_of(p: Parameters, labels: int) -> Table:
    weights = np.zeros(len(p.weights) + SPARE, np.float32)
    weights[:-SPARE] = p.weights
    floats = np.zeros(len(p.token_rows) * (scoring.RECORD_HEAD + labels) + SPARE, np.float32)
    records = floats[:-SPARE].reshape(len(p.token_rows), -1)
    bits, masses, rows = np.split(records, [1 + FACTS, scoring.RECORD_HEAD], axis=1)
    bits[:], masses[:], rows[:] = p.token_bits.view(np.float32), p.token_masses, p.token_rows
    columns = np.array(p.columns)  # writable like the others, so that `add_rows` compiles once
    return Table(
        Matrix(labels, columns, weights),
        len(p.pivots) > 1,
        frozen(p.pilots, np.uint16),
        frozen(p.cells, np.uint64),
        frozen(p.token_pilots, np.uint16),
        Matrix(labels, columns, floats),
        records.view(np.uint32),
    )
