"""Fitting a classifier, with every choice made on held-out texts.

1. Shuffle and encode the texts, and count each feature with each label.
2. For each fold, train an SVM on content and one on style, until the held-out loss levels off.
3. Blend their held-out scores with naive Bayes, and drop the parts that do not help.
4. Train on all the texts, and fold the blend into one table.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._runtime.parallel import map_shards
from tallylm.models.classifier import blending
from tallylm.models.classifier.assembly import Blend, assembled
from tallylm.models.classifier.examples import Examples
from tallylm.models.classifier.features import (
    KINDS,
    NGRAM,
    WORD,
    WORD_PAIR,
)
from tallylm.models.classifier.folds import Fold
from tallylm.models.classifier.model import TableClassifier
from tallylm.models.classifier.training_set import SMALL_BYTES, TrainingSet

_FOLDS = 5
_HELD_OUT_TEXTS = 2000  # further folds are trained until so many are held out
_MOST_HELD_OUT_SCORES = 1 << 20
_MOST_EPOCHS, _LEAST_GAIN = 8, 0.015
_STYLE_GAIN = 0.03  # of the held-out loss, since style makes classifying slower
_DEFAULT_WEIGHT = 3.0  # of the SVM on content, where few texts can be held out
_UNUSUAL = 0.02  # the share of held-out texts with too few known features for full trust
_FEW_LABELS = 8  # each then gets a bias and a slope of its own
_COUNTED_KINDS = {"words": WORD, "characters": NGRAM, "word pairs": WORD_PAIR}
_STYLE, _COUNTS, _PRIOR = 1, 2, 5  # where each is among a blend's inputs, after content


def fit(
    examples: Iterable[Examples], labels: Sequence[str], multilabel: bool, seed: int
) -> TableClassifier:
    data = TrainingSet.of(examples, len(labels))
    held_out = _HeldOut(data, multilabel)
    epochs = held_out.train(seed)
    problem = held_out.problem()
    weights = _blend(problem)
    uses = {"style": weights[_STYLE]} | dict(zip(_COUNTED_KINDS, weights[_COUNTS:], strict=False))
    facts: dict[str, Any] = {
        "training_records": len(data.lengths),
        "epochs": epochs,
        "reads_style": bool(uses.pop("style")),
        "naive_bayes_on": [name.replace(" ", "_") for name, weight in uses.items() if weight],
        **held_out.measures(problem, weights),
    }
    usual_known, duals = held_out.usual_known(), [fold.duals for fold in held_out.folds[0]]
    del held_out, problem

    def finish(view: int) -> Fold:
        fold = Fold(data.views[view])
        fold.resume(duals[view])
        for epoch in range(1 + (data.size < SMALL_BYTES)):
            fold.train(seed + _MOST_EPOCHS + epoch)
        return fold

    folds = list(map_shards(finish, range(1 + facts["reads_style"])))
    blend = _by_part(weights, data, multilabel, usual_known)
    return assembled(data, folds, labels, multilabel, blend, facts)


class _HeldOut:
    """Folds of the training set, and the texts that they hold out."""

    def __init__(self, data: TrainingSet, multilabel: bool) -> None:
        self._data, self._multilabel = data, multilabel
        texts, labels, parts = len(data.lengths), len(data.label_counts), data.views[0].parts
        wanted = _HELD_OUT_TEXTS * (1 + 2 * (data.size < SMALL_BYTES))
        most = min(max(_MOST_HELD_OUT_SCORES // labels, _HELD_OUT_TEXTS // 2), 10 * _HELD_OUT_TEXTS)
        share = min(1 / _FOLDS, most / texts)
        folds = min(_FOLDS, math.ceil(min(wanted, most) / (share * texts) - 0.01))
        spans = [(fold * share, (fold + 1) * share) for fold in range(folds)]
        made = map_shards(lambda job: Fold(*job), [(v, span) for span in spans for v in data.views])
        self.folds = list(zip(made, made, strict=True))
        firsts = np.cumsum([0, *(len(part.ranks) for part in parts)])
        targets, rows, is_fair = [], [], []
        for content, _ in self.folds:
            for part, held, first in zip(parts, content.held, firsts, strict=False):
                wanted_labels = part.labels.take(held)
                targets.append(np.zeros((len(held), labels), np.bool_))
                targets[-1][wanted_labels.owners(), wanted_labels.values] = True
                rows.append(first + held)
                # The final model will have seen every label.
                is_fair.append(multilabel | ~targets[-1][:, content.totals <= 0].any(axis=1))
        self._kept = np.concatenate(is_fair)
        self._targets = np.concatenate(targets)[self._kept]
        self._lengths = data.lengths[np.concatenate(rows)[self._kept]]
        self._margins = np.zeros((2, 0))

    def train(self, seed: int) -> int:
        """Train every fold until another pass gains too little; return the number of passes."""
        loss, start, folds = math.inf, None, [fold for pair in self.folds for fold in pair]
        for epoch in progress.track(count(1), "Training", None):

            def margins_after_pass(fold: Fold, epoch: int = epoch) -> Array:
                fold.train(seed + epoch)
                return fold.held_out_margins()

            margins = list(map_shards(margins_after_pass, folds))
            self._margins = np.array([np.concatenate(margins[v::2])[self._kept] for v in (0, 1)])
            blend = blending.solve(self._problem_of([]), start)
            if epoch == _MOST_EPOCHS or blend.loss >= loss * (1 - _LEAST_GAIN):
                break
            loss, start = blend.loss, blend.weights
        return epoch

    def problem(self) -> blending.Problem:
        kinds = list(_COUNTED_KINDS.values())
        scores = map_shards(lambda pair: pair[0].held_out_likelihoods(kinds), self.folds)
        counted = np.concatenate(list(scores), axis=1)[:, self._kept]
        return self._problem_of(list(counted * (not self._multilabel)))

    def _problem_of(self, counted: list[Array]) -> blending.Problem:
        constant = _constant_inputs(self._data, self._multilabel)
        inputs = [
            *self._margins,
            *counted,
            *(np.broadcast_to(c, self._targets.shape) for c in constant),
        ]
        centred = self._lengths - self._data.lengths.mean()
        inputs += [np.outer(centred, each) for each in constant[1 + self._multilabel :]]
        defaults = np.append(_DEFAULT_WEIGHT, np.zeros(len(inputs) - 1))
        spreads = np.full(len(inputs), 2.0)
        stacked = np.array(inputs, np.float32)
        return blending.Problem(stacked, self._targets, self._multilabel, defaults, spreads)

    def usual_known(self) -> float:
        known = np.concatenate([content.known for content, _ in self.folds])
        return max(float(np.quantile(known, _UNUSUAL)) if len(known) else 0, 0.01)

    def measures(self, problem: blending.Problem, weights: Array) -> dict[str, Any]:
        best = problem.logits(weights).argmax(axis=1)
        hits = self._targets[np.arange(len(best)), best]
        accuracy = round(float(hits.mean()), 4) if len(hits) else None
        return {"held_out_records": len(hits), "held_out_accuracy": accuracy}


def _constant_inputs(data: TrainingSet, multilabel: bool) -> Array:
    """Rows over the labels: the log prior, a constant if it matters, and each of a few labels."""
    labels, prior = len(data.label_counts), np.log(data.label_counts + 1.0)
    own = np.eye(labels * (labels <= _FEW_LABELS))[int(not multilabel) :]
    return np.array([prior - prior.mean(), *([np.ones(labels)] * multilabel), *own])


def _blend(problem: blending.Problem) -> Array:
    inputs = np.arange(len(problem.inputs))
    optional = (inputs >= _STYLE) & (inputs < _PRIOR)
    blend = blending.select(problem, optional)
    if blend.weights[_STYLE]:
        others = inputs != _STYLE
        plain = blending.select(problem.only(others), optional[others], blend.weights[others])
        if plain.loss < blend.loss * (1 + _STYLE_GAIN):
            return np.insert(plain.weights, _STYLE, 0).round(3)
    return blend.weights.round(3)


def _by_part(weights: Array, data: TrainingSet, multilabel: bool, usual_known: float) -> Blend:
    constant, counted = _constant_inputs(data, multilabel), np.zeros(KINDS, np.float32)
    counted[list(_COUNTED_KINDS.values())] = weights[_COUNTS:_PRIOR]
    slopes = weights[_PRIOR + len(constant) :] @ constant[1 + multilabel :]
    biases = weights[_PRIOR : _PRIOR + len(constant)] @ constant - slopes * data.lengths.mean()
    return Blend(weights[:_COUNTS].tolist(), counted, biases, slopes, usual_known)
