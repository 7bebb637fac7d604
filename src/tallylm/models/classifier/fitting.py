"""Fitting a classifier, with every choice made on held-out texts.

1. Shuffle and encode the texts, and count each feature with each label.
2. For each fold, train an SVM on content and one on style, until the held-out loss levels off.
3. Blend their held-out scores with naive Bayes, and drop the parts that do not pay for their time.
4. Train on all the texts, and fold the blend into one table.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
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
    ENDING_PAIR,
    KINDS,
    NGRAM,
    SHAPE_PAIR,
    WORD,
    WORD_PAIR,
)
from tallylm.models.classifier.folds import Fold
from tallylm.models.classifier.model import TableClassifier
from tallylm.models.classifier.training_set import SMALL_BYTES, TrainingSet

_FOLDS, _FOLDS_OF_A_LARGE_SET = 5, 3
_HELD_OUT_TEXTS = 2000  # further folds are trained until so many are held out
_MOST_HELD_OUT_SCORES = 1 << 20
_MOST_EPOCHS, _LAST_EPOCHS = 8, 2
_LEAST_GAIN = 0.03  # of the held-out loss, for another epoch or for features that cost time
_CHANCE = 3.0  # the nats that a useless input may gain by luck
_DEFAULT_WEIGHT = 3.0  # of the SVM on content, where few texts can be held out
_UNUSUAL = 0.02  # the share of held-out texts with too few known features for full trust
_FEW_LABELS = 8  # each then gets a bias and a slope of its own

# A blend's first inputs. After them come those of `_constant_inputs`, and then the slopes.
_TOKENS, _STYLE, _PAIRS, _COUNTED_PAIRS, _COUNTED_WORDS, _COUNTED_NGRAMS, _CONSTANT = range(7)
_COUNTED_KINDS = [WORD_PAIR, WORD, NGRAM]


def fit(
    examples: Iterable[Examples], labels: Sequence[str], multilabel: bool, seed: int
) -> TableClassifier:
    data = TrainingSet.of(examples, len(labels))
    held_out = _HeldOut(data, multilabel)
    epochs = held_out.train(seed)
    problem = held_out.problem()
    weights = _blended(problem)
    facts = {"training_records": len(data.lengths), "epochs": epochs, **_measures(problem, weights)}
    blend = _by_part(weights, data, multilabel, held_out.usual_known())
    duals = [folds[0].duals for folds in held_out.views]
    del held_out, problem

    def finish(view: int) -> Fold:
        fold = Fold(data.views[view])
        fold.resume(duals[view])
        fold.settle(_LAST_EPOCHS + 2 * (data.size < SMALL_BYTES), seed + _MOST_EPOCHS + 1)
        return fold

    folds = list(map_shards(finish, range(1 + bool(weights[_STYLE]))))
    return assembled(data, folds, labels, multilabel, blend, facts)


def _held_out_spans(data: TrainingSet) -> list[tuple[float, float]]:
    texts, labels, is_small = len(data.lengths), len(data.label_counts), data.size < SMALL_BYTES
    affordable = max(_MOST_HELD_OUT_SCORES // labels, _HELD_OUT_TEXTS // 2)
    most = min(affordable, 10 * _HELD_OUT_TEXTS)
    share, wanted = min(1 / _FOLDS, most / texts), min(most, _HELD_OUT_TEXTS * (1 + 2 * is_small))
    needed = math.ceil(wanted / (share * texts) - 0.01)
    folds = min(_FOLDS if is_small else _FOLDS_OF_A_LARGE_SET, needed)
    return [(fold * share, (fold + 1) * share) for fold in range(folds)]


class _HeldOut:
    """Folds of each view, and the texts that they hold out."""

    def __init__(self, data: TrainingSet, multilabel: bool) -> None:
        self._data, self._multilabel = data, multilabel
        spans, parts = _held_out_spans(data), data.views[0].parts
        self.views = list(
            map_shards(lambda view: list(map_shards(partial(Fold, view), spans)), data.views)
        )
        firsts = np.cumsum([0, *(len(part.ranks) for part in parts)])
        targets, rows, is_fair = [], [], []
        for fold in self.views[0]:
            for part, held, first in zip(parts, fold.held, firsts, strict=False):
                wanted = part.labels.take(held)
                targets.append(np.zeros((len(held), len(data.label_counts)), np.bool_))
                targets[-1][wanted.owners(), wanted.values] = True
                rows.append(first + held)
                # The final model will have seen every label.
                is_fair.append(multilabel | ~targets[-1][:, fold.totals <= 0].any(axis=1))
        self._kept = np.concatenate(is_fair)
        self._targets = np.concatenate(targets)[self._kept]
        self._lengths = data.lengths[np.concatenate(rows)[self._kept]]
        self._margins: list[Array] = []

    def train(self, seed: int) -> int:
        """Train every fold until another pass gains too little; return the number of passes."""
        loss = math.inf
        for epoch in progress.track(count(1), "Training", None):
            self._margins = list(map_shards(partial(self._pass, seed + epoch), self.views))
            problem = self._problem_of(self._margins)
            found = blending.solve(problem)
            if epoch == 1:
                plain = blending.solve(problem.only(np.arange(len(problem.inputs)) != _STYLE))
                if plain.loss < found.loss * (1 + _LEAST_GAIN) + _CHANCE:
                    found, self.views, self._margins = plain, self.views[:1], self._margins[:1]
            if epoch == _MOST_EPOCHS or found.loss >= loss * (1 - _LEAST_GAIN):
                break
            loss = found.loss
        return epoch

    def _pass(self, seed: int, folds: Sequence[Fold]) -> Array:
        def margins_after(fold: Fold) -> Array:
            fold.train(seed)
            return fold.held_out_margins()

        margins: Array = np.concatenate(list(map_shards(margins_after, folds)))[self._kept]
        return margins

    def problem(self) -> blending.Problem:
        """With every input."""

        def scores_of(fold: Fold) -> Array:
            counted = fold.held_out_likelihoods(_COUNTED_KINDS) * (not self._multilabel)
            return np.array([fold.held_out_pair_margins(), *counted])

        scores = np.concatenate(list(map_shards(scores_of, self.views[0])), axis=1)[:, self._kept]
        content, style, *_ = *self._margins, np.zeros_like(scores[0])
        problem = self._problem_of([content - scores[0], style, *scores])
        problem.defaults[_PAIRS] = _DEFAULT_WEIGHT / 2
        return problem

    def _problem_of(self, scores: list[Array]) -> blending.Problem:
        constant = _constant_inputs(self._data, self._multilabel)
        inputs = [*scores, *(np.broadcast_to(each, self._targets.shape) for each in constant)]
        centred = self._lengths - self._data.lengths.mean()
        inputs += [np.outer(centred, each) for each in constant[1 + self._multilabel :]]
        defaults = np.append(_DEFAULT_WEIGHT, np.zeros(len(inputs) - 1))
        stacked, spreads = np.array(inputs, np.float32), np.full(len(inputs), 2.0)
        return blending.Problem(stacked, self._targets, self._multilabel, defaults, spreads)

    def usual_known(self) -> float:
        if self._multilabel:  # where logits of 0 would not mean doubt, but every label
            return 0
        known = np.concatenate([fold.known for fold in self.views[0]])
        return max(float(np.quantile(known, _UNUSUAL)) if len(known) else 0, 0.01)


def _measures(problem: blending.Problem, weights: Array) -> dict[str, Any]:
    best = problem.logits(weights).argmax(axis=1)
    hits = problem.targets[np.arange(len(best)), best]
    accuracy = round(float(hits.mean()), 4) if len(hits) else None
    return {"held_out_records": len(hits), "held_out_accuracy": accuracy}


def _constant_inputs(data: TrainingSet, multilabel: bool) -> Array:
    """Rows over the labels: the log prior, a constant if it matters, and each of a few labels."""
    labels, prior = len(data.label_counts), np.log(data.label_counts + 1.0)
    each = np.eye(labels * (labels <= _FEW_LABELS))[int(not multilabel) :]
    return np.array([prior - prior.mean(), *([np.ones(labels)] * multilabel), *each])


def _blended(problem: blending.Problem) -> Array:
    """The weight of each input, which is 0 for those that are dropped."""
    inputs = np.arange(len(problem.inputs))
    is_optional = (inputs > _TOKENS) & (inputs < _CONSTANT)
    best = blending.select(problem, is_optional, problem.inputs.any(axis=(1, 2)) | ~is_optional)
    for costly, gain in (([_STYLE], _LEAST_GAIN), ([_PAIRS, _COUNTED_PAIRS], _LEAST_GAIN / 2)):
        if best.weights[costly].any():
            others = ((best.weights != 0) | ~is_optional) & ~np.isin(inputs, costly)
            cheaper = blending.select(problem, is_optional, others, best.weights)
            best = (
                cheaper
                if cheaper.loss < best.loss * (1 + gain) + _CHANCE * (costly == [_STYLE])
                else best
            )
    return best.weights.round(3)


def _by_part(weights: Array, data: TrainingSet, multilabel: bool, usual_known: float) -> Blend:
    svms, counted = np.zeros((2, KINDS), np.float32)
    svms[[WORD, NGRAM]], svms[[SHAPE_PAIR, ENDING_PAIR]], svms[WORD_PAIR] = weights[:_COUNTED_PAIRS]
    counted[_COUNTED_KINDS] = weights[_COUNTED_PAIRS:_CONSTANT]
    constant = _constant_inputs(data, multilabel)
    biases, slopes = np.split(weights[_CONSTANT:], [len(constant)])
    slopes = slopes @ constant[1 + multilabel :]
    return Blend(
        svms, counted, biases @ constant - slopes * data.lengths.mean(), slopes, usual_known
    )
