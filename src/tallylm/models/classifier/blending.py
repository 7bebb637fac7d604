"""Logistic regression over a few scores for each label. It blends them, and calibrates the sum."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array

_MOST_STEPS, _SMALLEST_GAIN = 30, 0.02
_SURE = 2.0  # standard errors


class Solution(NamedTuple):
    weights: Array  # float64[inputs]
    loss: float  # summed over the rows
    errors: Array  # the standard error of each weight


class Problem(NamedTuple):
    """Held-out rows. With few of them, each weight stays near its default."""

    inputs: Array  # float32[inputs, rows, labels]
    targets: Array  # bool[rows, labels]
    multilabel: bool
    defaults: Array  # float64[inputs]
    spreads: Array  # float64[inputs]: how far from its default a weight is expected to lie

    def only(self, chosen: Array) -> "Problem":
        inputs, defaults, spreads = self.inputs[chosen], self.defaults[chosen], self.spreads[chosen]
        return self._replace(inputs=inputs, defaults=defaults, spreads=spreads)

    def logits(self, weights: Array) -> Array:
        logits: Array = np.einsum("i,ijk->jk", weights.astype(np.float32), self.inputs)
        return logits


def probabilities_of(logits: Array, multilabel: bool) -> Array:
    if logits.shape[1] == 2 and not multilabel:  # NumPy is slow along so short an axis
        return probabilities_of(logits - logits[:, ::-1], multilabel=True)
    shifted = logits if multilabel else logits - logits.max(axis=1, keepdims=True)
    odds: Array = np.exp(shifted.clip(-60, 60))
    odds /= 1 + odds if multilabel else odds.sum(axis=1, keepdims=True)
    return odds


def solve(problem: Problem, start: Array | None = None) -> Solution:
    """Newton's method, with the step halved while it does not help."""
    weights = problem.defaults if start is None else start
    loss, probabilities = _loss(problem, weights)
    for _ in range(_MOST_STEPS):
        gradient, hessian = _derivatives(problem, weights, probabilities)
        step = np.linalg.solve(hessian, gradient)
        while (gain := step @ gradient / 2) > _SMALLEST_GAIN:
            if (tried := _loss(problem, weights - step))[0] < loss:
                weights, (loss, probabilities) = weights - step, tried
                break
            step /= 2
        if not gain > _SMALLEST_GAIN:
            break
    return Solution(weights, loss, np.sqrt(np.abs(np.diag(np.linalg.inv(hessian)))))


def select(problem: Problem, optional: Array, kept: Array, start: Array | None = None) -> Solution:
    """`solve` on the `kept` inputs, less each optional one that does not clearly help."""
    weights, kept = np.array(problem.defaults if start is None else start), kept.copy()
    while True:
        found = solve(problem.only(kept), weights[kept])
        weights[kept], weights[~kept] = found.weights, 0
        sureness = np.where(optional[kept], found.weights / found.errors, np.inf)
        if sureness.min() >= _SURE:
            return found._replace(weights=weights)
        kept[np.flatnonzero(kept)[sureness.argmin()]] = False


def _loss(problem: Problem, weights: Array) -> tuple[float, Array]:
    logits, targets = problem.logits(weights), problem.targets
    probabilities = probabilities_of(logits, problem.multilabel)
    if problem.multilabel:
        losses = np.logaddexp(0, np.where(targets, -logits, logits))
    else:
        losses = -np.log(probabilities[targets])
    penalty = (((weights - problem.defaults) / problem.spreads) ** 2).sum() / 2
    return float(losses.sum(dtype=np.float64) + penalty), probabilities


def _derivatives(problem: Problem, weights: Array, probabilities: Array) -> tuple[Array, Array]:
    inputs, precisions = problem.inputs, problem.spreads**-2
    if problem.multilabel:
        variances = probabilities * (1 - probabilities)
    else:
        variances = probabilities
        inputs = inputs - np.einsum("ijk,jk->ij", inputs, probabilities)[..., None]
    flat = inputs.reshape(len(inputs), probabilities.size)
    gradient = np.einsum("ij,j->i", flat, (probabilities - problem.targets).ravel())
    hessian = np.einsum("ij,kj->ik", flat * variances.ravel(), flat)
    return gradient + (weights - problem.defaults) * precisions, hessian + np.diag(precisions)
