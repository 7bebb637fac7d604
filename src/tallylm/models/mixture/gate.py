"""The weights of a mixture, their tuning, and whether a token is the mixture's likeliest.

The gate is a small network. It reads each member's highest probability, and the token before.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm.interface import ALL_TOKENS, Groups, LanguageModel, State, TokenScores, TopK
from tallylm.models.common import held_out_mask
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN

NO_LAST_TOKEN = -1
MIN_CONFIDENCE = 1 / 32  # the gate reads any lower highest probability as this
CONFIDENCE = TopK(1, MIN_CONFIDENCE, needs_tokens=False)
"""What the gate asks of each member."""

_HIDDEN = 24
_COMMON = 10  # times that a token must be seen to get a row of weights
_TOO_FEW = 500  # tokens to tune anything but a fixed blend on
_STEPS, _BATCH, _RATE, _DECAY, _CHECK_EVERY = 600, 512, 0.02, 0.1, 20
_LEAST_WEIGHT = 1e-6
_HELD_BLOCKS, _HELD_SHARE = 8, 1 / 6 + 1e-12  # so that rounding cannot move a block's edge
_NONE = np.zeros(0, np.int64)
_LEAST_MIN_PROB = 1e-5
_TIE = 1 + 1e-6


class MixtureGate(NamedTuple):
    """With no hidden units it is a fixed blend."""

    bias: Array  # [models]
    inputs: Array  # [features, hidden]
    by_token: Array  # [1 + common tokens, hidden]; row 0 is for any other
    outputs: Array  # [hidden, models]
    common: Array  # sorted token ids

    @classmethod
    def fixed(cls, weights: Array) -> "MixtureGate":
        models, logs = len(weights), np.log(np.maximum(weights / weights.sum(), 1e-300))
        nothing = np.zeros((3 * models + 1, 0)), np.zeros((1, 0)), np.zeros((0, models))
        return cls(logs, *nothing, np.zeros(0, np.int64))

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], models: int) -> "MixtureGate":
        hidden, common = len(arrays["outputs"]), len(arrays["common"])
        shapes = (models,), (3 * models + 1, hidden), (1 + common, hidden), (hidden, models), common
        *weights, ids = (arrays[n].reshape(s) for n, s in zip(cls._fields, shapes, strict=True))
        return cls._make([*(frozen(each, np.float64) for each in weights), frozen(ids, np.int64)])

    @property
    def is_fixed(self) -> bool:
        return not len(self.outputs)

    def log_weights(self, max_probs: Array, last: Array) -> Array:
        """For each position, from each model's highest probability there and the token before."""
        return self._forward(_features(max_probs), self._rows(last))[1]

    def _as(self, dtype: type[np.floating]) -> "MixtureGate":
        return MixtureGate._make([*(weights.astype(dtype) for weights in self[:4]), self.common])

    def _rows(self, last: Array) -> Array:
        return np.searchsorted(self.common, last, "right") * np.isin(last, self.common)

    def _forward(self, features: Array, rows: Array) -> tuple[Array, Array]:
        hidden = np.tanh(features @ self.inputs + self.by_token[rows])
        logits = hidden @ self.outputs + self.bias
        return hidden, logits - log_sum(logits)[:, None]


def log_sum(logs: Array) -> Array:
    """The log of each row's sum of probabilities."""
    logs = np.asfortranarray(logs)  # NumPy is slow along short rows that lie together
    top = logs.max(1)
    sums: Array = top + np.log(np.exp(logs - top[:, None]).sum(1))
    return sums


def max_probs_of(scores: Sequence[TokenScores]) -> Array:
    """`[tokens, members]`: each member's highest probability, as the gate reads it."""
    columns = np.column_stack([member.top_probs[:, 0] for member in scores])
    max_probs: Array = np.maximum(columns, MIN_CONFIDENCE, dtype=np.float64)
    return max_probs


def tune_fixed(logs: Array) -> MixtureGate:
    """The best fixed blend of scores `[tokens, models]`, by expectation-maximisation."""
    probs = np.exp(logs - logs.max(1, keepdims=True))
    weights = np.full(logs.shape[1], 1 / logs.shape[1])
    for _ in range(1000):
        before, weights = weights, weights * ((1 / (probs @ weights)) @ probs) / len(probs)
        weights = np.maximum(weights, _LEAST_WEIGHT)
        if np.abs(weights - before).max() < 1e-6:
            break
    return MixtureGate.fixed(weights)


def tune(logs: Array, max_probs: Array, last: Array, seed: int) -> MixtureGate:
    """Start from the fixed blend, and keep what does best on a held-out sixth."""
    best = tune_fixed(logs)
    if len(logs) < _TOO_FEW:
        return best
    rng, features = np.random.default_rng(seed), _features(max_probs).astype(np.float32)
    is_held = held_out_mask(len(logs), _HELD_BLOCKS, _HELD_SHARE)
    training, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    tokens, counts = np.unique(last[training], return_counts=True)
    common = tokens[counts >= _COMMON].astype(np.int64)
    gate = MixtureGate(
        np.maximum(best.bias, np.log(0.02)),  # so that a member that is rarely best can recover
        rng.normal(0, 0.3, (features.shape[1], _HIDDEN)),
        np.zeros((1 + len(common), _HIDDEN)),
        np.zeros((_HIDDEN, logs.shape[1])),
        common,
    )
    gate, rows = gate._as(np.float32), gate._rows(last)  # whose tanh is many times as fast
    least = -log_sum(best.bias + logs[held]).mean()
    moments = [np.zeros((2, *weights.shape), np.float32) for weights in gate[:4]]
    for step in range(1, _STEPS + 1):
        batch = rng.choice(training, _BATCH)
        gradients = _gradients(gate, features[batch], rows[batch], logs[batch].astype(np.float32))
        rate = _RATE * (1 - step / _STEPS) * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        for weights, gradient, (first, second) in zip(gate, gradients, moments, strict=False):
            first += 0.1 * (gradient - first)
            second += 0.001 * (gradient**2 - second)
            weights -= rate * (first / (np.sqrt(second) + 1e-8) + _DECAY * weights)
        if step % _CHECK_EVERY == 0:
            loss = -log_sum(gate._forward(features[held], rows[held])[1] + logs[held]).mean()
            if loss < least:
                least, best = loss, gate._as(np.float64)
    return best


def _gradients(gate: MixtureGate, features: Array, rows: Array, logs: Array) -> list[Array]:
    hidden, log_weights = gate._forward(features, rows)
    joint = log_weights + logs
    at_logits = (np.exp(log_weights) - np.exp(joint - log_sum(joint)[:, None])) / len(logs)
    at_hidden = at_logits @ gate.outputs.T * (1 - hidden**2)
    cells = (_HIDDEN * rows[:, None] + np.arange(_HIDDEN)).ravel()
    by_token = np.bincount(cells, at_hidden.ravel(), gate.by_token.size).reshape(-1, _HIDDEN)
    return [at_logits.sum(0), features.T @ at_hidden, by_token, hidden.T @ at_logits]


def _features(max_probs: Array) -> Array:
    """Three views of each probability, for its middle and both ends, and a constant."""
    max_probs = np.minimum(max_probs, 1)
    views = [3 * max_probs - 1, np.log(max_probs) + 1.5, np.log(1.003 - max_probs) / 1.5 + 0.7]
    return np.column_stack([*views, np.ones(len(max_probs))])


class _PartialDistribution(NamedTuple):
    """Part of a distribution. No token that is not listed passes `ceiling`."""

    tokens: Array
    probs: Array
    ceiling: float


def find_hits(
    models: Sequence[LanguageModel], docs: Documents, scores: Sequence[TokenScores], weights: Array
) -> Array:
    """Whether each token is the mixture's likeliest. Bounds settle most, and steps the rest."""
    probs = np.exp(np.column_stack([each.log_probs for each in scores]))
    max_probs = max_probs_of(scores)
    target_prob = (weights * probs).sum(1) * _TIE
    hits: Array = (weights * np.minimum(max_probs, 1 - probs)).sum(1) <= target_prob
    misses = (weights * max_probs * (max_probs > MIN_CONFIDENCE)).max(1) > target_prob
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
        known = list(map(partial(_from_batch, position), scores, max_probs[position]))
        hits[position] = _decide(
            openers, known, weights[position], int(docs.tokens[position]), target_prob[position]
        )
    return hits


def _from_batch(position: int, scores: TokenScores, max_prob: float) -> _PartialDistribution:
    if scores.top_tokens.shape[1] <= CONFIDENCE.k:
        return _PartialDistribution(_NONE, _NONE, max_prob)
    probs = scores.top_probs[position]
    listed = scores.top_tokens[position] != NO_TOKEN
    return _PartialDistribution(scores.top_tokens[position, listed], probs[listed], probs[-1])


def _decide(
    openers: Sequence[Callable[[float], _PartialDistribution]],
    known: list[_PartialDistribution],
    weights: Array,
    token: int,
    target_prob: float,
) -> bool:
    """Bound every other token from both sides, and open the vaguest model until that is enough."""
    while True:
        slack = weights * [each.ceiling for each in known]
        size = 1 + max(token, *(each.tokens.max(initial=0) for each in known))
        least, above_slack = np.zeros(size), np.zeros(size)
        for (tokens, probs, ceiling), weight in zip(known, weights, strict=True):
            least[tokens] += weight * probs
            above_slack[tokens] += weight * (probs - ceiling)
        least[token] = above_slack[token] = 0
        if not least.max() <= target_prob:  # a NaN must end the loop too
            return False
        if slack.sum() + above_slack.max() <= target_prob:
            return True
        # A model that listed nothing is a table model, and cheap to ask.
        unasked = [each.tokens is _NONE for each in known]
        vaguest = int((slack + unasked).argmax())
        known[vaguest] = openers[vaguest](min(known[vaguest].ceiling, target_prob) / 8)


def _opened(state: State, groups: Groups | None, min_prob: float) -> _PartialDistribution:
    if groups is not None and min_prob > _LEAST_MIN_PROB:
        ids, probs = groups.outcomes(ALL_TOKENS, min_prob)
        if (ceiling := probs[ids < 0].max(initial=0)) < 4 * min_prob:  # or it has hardly opened
            return _PartialDistribution(ids[ids >= 0], probs[ids >= 0], ceiling)
    probs = np.exp(state.next_log_probs())
    return _PartialDistribution(np.arange(len(probs)), probs, 0.0)
