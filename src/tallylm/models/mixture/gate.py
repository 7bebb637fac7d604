"""The weights of a blend: a small network on how sure each model is, and on the last token."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm.interface import ALL_TOKENS, PEAK_FLOOR, Groups, LanguageModel, Peaks, State
from tallylm.text.documents import Documents

NO_LAST_TOKEN = -1
_HIDDEN = 24
_COMMON = 10  # times that a token must be seen to get weights of its own
_TOO_FEW = 500  # tokens to tune anything but a fixed blend on
_STEPS, _BATCH, _RATE, _DECAY, _CHECK_EVERY = 600, 512, 0.02, 0.1, 20
_LEAST_WEIGHT = 1e-6


class Gate(NamedTuple):
    """With no hidden units it is a fixed blend."""

    bias: Array  # [models]
    inputs: Array  # [features, hidden]
    by_token: Array  # [1 + common tokens, hidden]; row 0 is for any other
    outputs: Array  # [hidden, models]
    common: Array  # sorted token ids

    @classmethod
    def fixed(cls, weights: Array) -> "Gate":
        models, logs = len(weights), np.log(np.maximum(weights / weights.sum(), 1e-300))
        nothing = np.zeros((3 * models + 1, 0)), np.zeros((1, 0)), np.zeros((0, models))
        return cls(logs, *nothing, np.zeros(0, np.int64))

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], models: int) -> "Gate":
        hidden, common = len(arrays["outputs"]), len(arrays["common"])
        shapes = (models,), (3 * models + 1, hidden), (1 + common, hidden), (hidden, models), common
        *weights, ids = (arrays[n].reshape(s) for n, s in zip(cls._fields, shapes, strict=True))
        return cls._make([*(frozen(each, np.float64) for each in weights), frozen(ids, np.int64)])

    @property
    def is_fixed(self) -> bool:
        return not len(self.outputs)

    def log_weights(self, highest: Array, last: Array) -> Array:
        """For each place, from each model's highest probability there and the token before."""
        return self._forward(_features(highest), self._rows(last))[1]

    def _rows(self, last: Array) -> Array:
        return np.searchsorted(self.common, last, "right") * np.isin(last, self.common)

    def _forward(self, features: Array, rows: Array) -> tuple[Array, Array]:
        hidden = np.tanh(features @ self.inputs + self.by_token[rows])
        logits = hidden @ self.outputs + self.bias
        return hidden, logits - log_sum(logits)[:, None]


def log_sum(logs: Array) -> Array:
    """The log of each row's sum of probabilities."""
    top = logs.max(1)
    sums: Array = top + np.log(np.exp(logs - top[:, None]).sum(1))
    return sums


def tune_fixed(logs: Array) -> Gate:
    """The best fixed blend of scores `[tokens, models]`, by expectation-maximisation."""
    probs = np.exp(logs - logs.max(1, keepdims=True))
    weights = np.full(logs.shape[1], 1 / logs.shape[1])
    for _ in range(1000):
        before, weights = weights, weights * ((1 / (probs @ weights)) @ probs) / len(probs)
        weights = np.maximum(weights, _LEAST_WEIGHT)
        if np.abs(weights - before).max() < 1e-6:
            break
    return Gate.fixed(weights)


def tune(logs: Array, highest: Array, last: Array, seed: int) -> Gate:
    """Start from the fixed blend, and keep what does best on a sixth that is set aside."""
    best = tune_fixed(logs)
    if len(logs) < _TOO_FEW:
        return best
    rng, features = np.random.default_rng(seed), _features(highest)
    is_aside = np.arange(len(logs)) * 48 // len(logs) % 6 == 5
    taught, aside = np.flatnonzero(~is_aside), np.flatnonzero(is_aside)
    tokens, counts = np.unique(last[taught], return_counts=True)
    common = tokens[counts >= _COMMON].astype(np.int64)
    gate = Gate(
        np.maximum(
            best.bias, np.log(0.02)
        ),  # a model that is rarely the best may still have its day
        rng.normal(0, 0.3, (features.shape[1], _HIDDEN)),
        np.zeros((1 + len(common), _HIDDEN)),
        np.zeros((_HIDDEN, logs.shape[1])),
        common,
    )
    rows = gate._rows(last)
    least = -log_sum(best.bias + logs[aside]).mean()
    moments = [np.zeros((2, *weights.shape)) for weights in gate[:4]]
    for step in range(1, _STEPS + 1):
        batch = rng.choice(taught, _BATCH)
        gradients = _gradients(gate, features[batch], rows[batch], logs[batch])
        rate = _RATE * (1 - step / _STEPS) * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        for weights, gradient, (first, second) in zip(gate, gradients, moments, strict=False):
            first += 0.1 * (gradient - first)
            second += 0.001 * (gradient**2 - second)
            weights -= rate * (first / (np.sqrt(second) + 1e-8) + _DECAY * weights)
        if step % _CHECK_EVERY == 0:
            loss = -log_sum(gate._forward(features[aside], rows[aside])[1] + logs[aside]).mean()
            if loss < least:
                least, best = loss, Gate(*(array.copy() for array in gate))
    return best


def _gradients(gate: Gate, features: Array, rows: Array, logs: Array) -> list[Array]:
    hidden, log_weights = gate._forward(features, rows)
    joint = log_weights + logs
    at_logits = (np.exp(log_weights) - np.exp(joint - log_sum(joint)[:, None])) / len(logs)
    at_hidden = at_logits @ gate.outputs.T * (1 - hidden**2)
    by_token = np.zeros_like(gate.by_token)
    np.add.at(by_token, rows, at_hidden)
    return [at_logits.sum(0), features.T @ at_hidden, by_token, hidden.T @ at_logits]


def _features(highest: Array) -> Array:
    """Three views of each probability, for its middle and both ends, and a constant."""
    highest = np.minimum(highest, 1)
    views = [3 * highest - 1, np.log(highest) + 1.5, np.log(1.003 - highest) / 1.5 + 0.7]
    return np.column_stack([*views, np.ones(len(highest))])


# --- Whether a token is a blend's likeliest, with as few whole distributions as can be.

_NONE = np.zeros(0, np.int64)
_LEAST_FLOOR = 1e-5
_TIE = 1 + 1e-6


class _Known(NamedTuple):
    """Part of a distribution. No token that is not listed passes `ceiling`."""

    tokens: Array
    probs: Array
    ceiling: float


def find_hits(
    models: Sequence[LanguageModel], docs: Documents, peaks: Sequence[Peaks], weights: Array
) -> Array:
    probs = np.exp(np.column_stack([each.log_probs for each in peaks]))
    highest = np.column_stack([each.highest for each in peaks])
    own = (weights * probs).sum(1) * _TIE
    hits: Array = (weights * np.minimum(highest, 1 - probs)).sum(1) <= own
    misses = (weights * highest * (highest > PEAK_FLOOR)).max(1) > own
    positions = np.flatnonzero(~hits & ~misses & docs.predicted())
    starts = docs.offsets[np.searchsorted(docs.offsets, positions, "right") - 1]
    states, begun, read = [model.start() for model in models], 0, 0
    openers = [partial(_opened, s, s if isinstance(s, Groups) else None) for s in states]
    for position, start in zip(positions.tolist(), starts.tolist(), strict=True):
        for state in states:
            if start != begun:
                state.rewind(read - begun)
            for token in docs.tokens[max(start, read) : position].tolist():
                state.push(token)
        begun, read = start, position
        known = [_from_batch(each, position) for each in peaks]
        hits[position] = _decide(
            openers, known, weights[position], int(docs.tokens[position]), own[position]
        )
    return hits


def _from_batch(peaks: Peaks, position: int) -> _Known:
    if peaks.leaders is None or peaks.leader_probs is None:
        return _Known(_NONE, _NONE, peaks.highest[position])
    probs = peaks.leader_probs[position]
    return _Known(peaks.leaders[position], probs, probs[-1])


def _decide(
    openers: Sequence[Callable[[float], _Known]],
    known: list[_Known],
    weights: Array,
    token: int,
    own: float,
) -> bool:
    """Bound every rival from both sides, and open the vaguest model until that is enough."""
    while True:
        slack = weights * [each.ceiling for each in known]
        size = 1 + max(token, *(each.tokens.max(initial=0) for each in known))
        least, above_slack = np.zeros(size), np.zeros(size)
        for (tokens, probs, ceiling), weight in zip(known, weights, strict=True):
            least[tokens] += weight * probs
            above_slack[tokens] += weight * (probs - ceiling)
        least[token] = above_slack[token] = 0
        if not least.max() <= own:  # a NaN must end the loop too
            return False
        if slack.sum() + above_slack.max() <= own:
            return True
        # A model that listed nothing is a table model, and cheap to ask.
        unasked = [each.tokens is _NONE for each in known]
        vaguest = int((slack + unasked).argmax())
        known[vaguest] = openers[vaguest](min(known[vaguest].ceiling, own) / 8)


def _opened(state: State, groups: Groups | None, floor: float) -> _Known:
    if groups is not None and floor > _LEAST_FLOOR:
        ids, probs = groups.outcomes(ALL_TOKENS, floor)
        if (ceiling := probs[ids < 0].max(initial=0)) < 4 * floor:  # or it has hardly opened
            return _Known(ids[ids >= 0], probs[ids >= 0], ceiling)
    probs = np.exp(state.next_log_probs())
    return _Known(np.arange(len(probs)), probs, 0.0)
