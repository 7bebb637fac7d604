"""Folding the trained parts of a classifier into the one table that scores texts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._runtime import scratch
from tallylm.models.classifier import scoring
from tallylm.models.classifier.examples import Tokens
from tallylm.models.classifier.features import (
    FACTS,
    KINDS,
    Reader,
    kinds_of,
)
from tallylm.models.classifier.folds import Fold
from tallylm.models.classifier.model import Parameters, TableClassifier
from tallylm.models.classifier.rows import SPARE
from tallylm.models.classifier.training_set import TrainingSet
from tallylm.tables import perfect


class Blend(NamedTuple):
    """How the trained parts add up to logits."""

    views: Sequence[float]  # the weight of each view's SVM
    naive_bayes: Array  # float32[KINDS]: that of the counts of each kind of feature
    biases: Array  # [labels]
    slopes: Array  # [labels]
    usual_known: float


def assembled(
    data: TrainingSet,
    folds: Sequence[Fold],
    labels: Sequence[str],
    multilabel: bool = True,
    blend: Blend | None = None,
    facts: Mapping[str, Any] | None = None,
) -> TableClassifier:
    """`folds` has one for each view. By default, the logits are the first one's margins."""
    zeros = np.zeros(len(labels))
    blend = blend or Blend([1.0], np.zeros(KINDS, np.float32), zeros, zeros, 1.0)
    model = TableClassifier(labels, multilabel, _parameters(data, folds, blend), facts or {})
    return _with_common_tokens(model, data.tokens)


def _parameters(data: TrainingSet, folds: Sequence[Fold], blend: Blend) -> Parameters:
    """As yet with no common tokens."""
    labels, biases = len(blend.biases), blend.biases.copy()
    by_feature, by_entry = [], []
    for fold, weight in zip(folds, blend.views, strict=False):
        rows, sizes = fold.view.rows, np.diff(fold.view.rows.offsets)
        weights = np.repeat(fold.scales * np.float32(weight), sizes)
        weights *= fold.svm.matrix.weights[:-SPARE]
        if (shares := blend.naive_bayes[kinds_of(rows.addresses)]).any():
            weights += np.repeat(shares, sizes) * fold.naive_bayes()[:-SPARE]
        known = fold.scales > 0
        by_feature.append((rows.addresses[known], sizes[known], fold.scales[known]))
        entries = slice(None) if known[1:].all() else np.repeat(known, sizes)
        by_entry.append((weights[entries], rows.labels[:-SPARE][entries]))
        biases += weight * fold.svm.biases[:labels]
    addresses, sizes, scales = map(np.concatenate, zip(*by_feature, strict=True))
    weights, columns = map(np.concatenate, zip(*by_entry, strict=True))
    is_dense = sizes == labels
    sparse = np.repeat(~is_dense, sizes)
    starts = np.cumsum(sizes * ~is_dense) - sizes
    starts[is_dense] = np.count_nonzero(sparse) + labels * np.arange(np.count_nonzero(is_dense))
    steps = (scales * scoring.SCALE_STEPS).round().clip(1, 2**scoring.SIZE_SHIFT - 1).astype(int)
    sizes = np.where(is_dense, scoring.DENSE, sizes)
    contents = starts << scoring.START_SHIFT | sizes << scoring.SIZE_SHIFT | steps
    pilots, slots, size = perfect.place(addresses)
    cells, checks = np.zeros(size, np.uint64), scoring.cell_checks(addresses)
    cells[slots] = checks << np.uint64(scoring.CHECK_SHIFT) | contents.view(np.uint64)
    table = pilots, cells, _halves(np.append(weights[sparse], weights[~sparse])), columns[sparse]
    no_tokens = (
        np.zeros(1, np.uint16),
        np.zeros((1, 1 + FACTS), np.uint32),
        np.zeros((1, 2), np.float32),
        np.zeros((1, labels), np.float16),
    )
    settings = (
        [fold.unknown_mass for fold in folds],
        [fold.pivot for fold in folds],
        biases,
        blend.slopes,
        np.quantile(scratch.every(data.lengths, 1 + len(data.lengths) // 10**5), [0.005, 0.995]),
        [blend.usual_known],
    )
    return Parameters._make([*table, *no_tokens, *(np.array(each, "f4") for each in settings)])


def _halves(weights: Array) -> Array:
    halves: Array = weights.clip(-6e4, 6e4).astype(np.float16)
    return halves


def _with_common_tokens(model: TableClassifier, tokens: Tokens) -> TableClassifier:
    """The same classifier with a record for each of these tokens, which makes it faster."""
    texts, labels = tokens.spellings, len(model.labels)
    sums, facts = scoring.Sums.zeros(len(texts), 1, labels), np.empty((len(texts), FACTS), "u4")
    queue = scoring.Queue.empty(labels)
    scoring.fill_records(model.table, Reader.of(texts), queue, *texts.arrays[1:], sums, facts)
    pilots, slots, size = perfect.place(tokens.addresses)

    def placed(rows: Array) -> Array:
        spread = np.zeros((size, rows.shape[1]), rows.dtype)
        spread[slots] = rows
        return spread

    checks = scoring.record_checks(tokens.addresses).astype(np.uint32)
    parameters = model.parameters._replace(
        token_pilots=pilots,
        token_bits=placed(np.column_stack([checks, facts])),
        token_masses=placed(sums.masses[:, 0, :2]),
        token_rows=placed(_halves(sums.scores[:, 0, :labels])),
    )
    return TableClassifier(model.labels, model.multilabel, parameters, model.facts)
