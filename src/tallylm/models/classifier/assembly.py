"""Folding the trained parts of a classifier into the one table that scores texts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.bfloat16 import to_bfloat16
from tallylm._runtime import scratch
from tallylm.models.classifier import scoring
from tallylm.models.classifier.examples import Tokens
from tallylm.models.classifier.features import (
    FACTS,
    KINDS,
    SHAPE_PAIR,
    WORD,
    WORD_PAIR,
    Reader,
    kinds_of,
)
from tallylm.models.classifier.folds import Fold
from tallylm.models.classifier.model import Parameters, TableClassifier, is_binary
from tallylm.models.classifier.rows import SPARE
from tallylm.models.classifier.training_set import TrainingSet
from tallylm.tables import perfect


class Blend(NamedTuple):
    """How the trained parts add up to logits."""

    svms: Array  # float32[KINDS]: the weight of the SVMs' part from each kind of feature
    naive_bayes: Array  # float32[KINDS]: that of the counts of each kind of feature
    biases: Array  # [labels]
    slopes: Array  # [labels]
    usual_known: float  # or 0, for full trust in every text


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
    blend = blend or Blend(
        np.ones(KINDS, np.float32), np.zeros(KINDS, np.float32), zeros, zeros, 0.0
    )
    model = TableClassifier(
        labels, multilabel, _parameters(data, folds, blend, multilabel), facts or {}
    )
    return _with_common_tokens(model, data.tokens)


def _parameters(
    data: TrainingSet, folds: Sequence[Fold], blend: Blend, multilabel: bool
) -> Parameters:
    """As yet with no common tokens."""
    labels, biases = len(blend.biases), blend.biases.copy()
    by_feature, by_entry = [], []
    reads_pairs = bool(blend.svms[WORD_PAIR] or blend.naive_bayes[WORD_PAIR])
    for fold in folds:
        rows, sizes = fold.view.rows, np.diff(fold.view.rows.offsets)
        kinds = kinds_of(rows.addresses)
        weights = np.repeat(fold.scales * blend.svms[kinds], sizes)
        weights *= fold.svm.matrix.weights[:-SPARE]
        if (shares := blend.naive_bayes[kinds]).any():
            weights += np.repeat(shares, sizes) * fold.naive_bayes()[:-SPARE]
        known = (fold.scales > 0) & (reads_pairs | (kinds != WORD_PAIR))
        by_feature.append((rows.addresses[known], sizes[known], fold.scales[known]))
        entries = np.repeat(known, sizes)
        by_entry.append((weights[entries], rows.labels[:-SPARE][entries]))
        main_kind = WORD if fold is folds[0] else SHAPE_PAIR
        biases += blend.svms[main_kind] * fold.svm.biases[:labels]
    addresses, sizes, scales = map(np.concatenate, zip(*by_feature, strict=True))
    weights, columns = map(np.concatenate, zip(*by_entry, strict=True))
    is_dense = sizes == labels
    sparse = np.repeat(~is_dense, sizes)
    starts = np.cumsum(sizes * ~is_dense) - sizes
    starts[is_dense] = labels * np.arange(np.count_nonzero(is_dense))
    if is_binary(labels, multilabel):
        starts = to_bfloat16(weights[1::2] - weights[::2]).astype(np.int64)
        weights, columns, sparse = weights[:0], columns[:0], sparse[:0]
    weights = to_bfloat16(weights)
    steps = (scales * scoring.SCALE_STEPS).round().clip(1, 2**scoring.SIZE_SHIFT - 1).astype(int)
    sizes = np.where(is_dense, scoring.DENSE, sizes)
    contents = starts << scoring.START_SHIFT | sizes << scoring.SIZE_SHIFT | steps
    pilots, slots, size = perfect.place(addresses)
    cells, checks = np.zeros(size, np.uint64), scoring.cell_checks(addresses)
    cells[slots] = checks << np.uint64(scoring.CHECK_SHIFT) | contents.view(np.uint64)
    dense = np.append(weights[~sparse], np.zeros(SPARE, np.uint16))
    table = pilots, cells, dense, weights[sparse].astype(np.uint32) << 16 | columns[sparse]
    no_records = np.zeros((1 + SPARE, scoring.record_words(labels)), np.uint32)
    others = np.zeros(1, np.uint16), no_records, np.array([reads_pairs])
    settings = (
        [fold.unknown_mass for fold in folds],
        [fold.pivot for fold in folds],
        biases,
        blend.slopes,
        np.quantile(scratch.every(data.lengths, 1 + len(data.lengths) // 10**5), [0.005, 0.995]),
        [blend.usual_known],
    )
    return Parameters._make([*table, *others, *(np.array(each, "f4") for each in settings)])


def _with_common_tokens(model: TableClassifier, tokens: Tokens) -> TableClassifier:
    """The same classifier with a record for each of these tokens, which makes it faster."""
    texts, labels = tokens.spellings, len(model.labels)
    facts, rows = np.empty((len(texts), FACTS), "u4"), np.zeros((len(texts), 2 + labels), "f4")
    room = Reader.of(texts), scoring.Queue.empty(labels), scoring.Sums.empty(labels)
    scoring.fill_records(model.table, *room, *texts.arrays[1:], facts, rows)
    pilots, slots, size = perfect.place(tokens.addresses)
    records = np.zeros((size + SPARE, scoring.record_words(labels)), np.uint32)
    records[slots, 0], records[slots, 1 : 1 + FACTS] = (
        scoring.record_checks(tokens.addresses),
        facts,
    )
    halves = records.view(np.uint16)[:, 2 * scoring.RECORD_HEAD - 2 :]
    halves[slots, : 2 + labels] = to_bfloat16(rows)
    parameters = model.parameters._replace(token_pilots=pilots, records=records)
    return TableClassifier(model.labels, model.multilabel, parameters, model.facts)
