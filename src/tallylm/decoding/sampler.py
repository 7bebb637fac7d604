"""Choosing the next token: temperature, then top-k, top-p and min-p.

A state may keep unlikely tokens in groups (`interface.Groups`). They are opened only as far as
the choice needs, and the result has exactly the distribution that the whole vocabulary gives.
"""

import random
from collections.abc import Callable

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm._kernels.jit import int64, kernel, subroutine
from tallylm._kernels.memory import read
from tallylm.decoding import Sampling
from tallylm.interface import ALL_TOKENS

Outcomes = Callable[[int, float], tuple[Array, Array]]
"""As `Groups.outcomes`: the ids and probabilities of tokens, and of groups of unlikely ones."""

Draw = tuple[int, float]
"""A token, and its probability before the temperature and the limits."""

_UNDECIDED = -(2**62)  # no token yet: more groups must be opened first
_ONE_STEP = 2.0  # a probability that no group reaches, so that only one is opened
_GROUP_SIZE = 256
_NO_LIMIT = 2**31
_POINT, _SCALE = range(2)  # a dart: a random point, and the probability that has weight 1


class Sampler:
    def __init__(self, sampling: Sampling, seed: int | None) -> None:
        greedy = sampling.is_greedy
        self._power = 1.0 if greedy else 1 / sampling.temperature
        top_k = 1 if greedy else min(sampling.top_k or _NO_LIMIT, _NO_LIMIT)
        self._limits = top_k, float(sampling.top_p), float(sampling.min_p)
        self._truncates = sampling.truncates
        self._uniform = random.Random(None if seed is None else int(seed)).random
        self._dart = np.zeros(2)
        # Above temperature 1 a group may weigh more than its probability says, so none is kept.
        self._min_prob = 0.25 if self._power >= 1 else 0.0

    def under(self, sampling: Sampling) -> "Sampler":
        """A sampler with other settings that draws from the same random numbers."""
        other = Sampler(sampling, 0)
        other._uniform = self._uniform
        return other

    def choose(self, outcomes: Outcomes, barred: int) -> Draw:
        """Draw any token but `barred`."""
        power, uniform, min_prob = self._power, self._uniform, self._min_prob
        fresh = True
        while True:
            ids, probs = outcomes(ALL_TOKENS, min_prob)
            if self._truncates:
                top_k, top_p, min_p = self._limits
                chosen, prob = _draw_from_best(
                    ids, probs, barred, power, top_k, top_p, min_p, self._dart, fresh, uniform()
                )
            else:
                chosen, prob = _draw(ids, probs, barred, power, uniform(), False)
                while _UNDECIDED < chosen < 0:
                    ids, probs = outcomes(chosen, _ONE_STEP)
                    chosen, share = _draw(ids, probs, barred, power, uniform(), True)
                    prob *= share
            if chosen >= 0:
                return chosen, prob
            require(min_prob > 0, "the model gives no token that can be generated here")
            min_prob, fresh = min_prob / 8 if min_prob > 1e-6 else 0.0, False


class WholeVocabulary:
    """The outcomes of one step, from the logs of every token's weight.

    Unlikely tokens go into groups by id, so that the temperature need not touch each of them.
    """

    def __init__(self, logs: Array) -> None:
        self._weights = np.exp(logs - logs[logs.argmax()]).astype(np.float64, copy=False)
        self._total, self._likely_from = _sum(self._weights), 0.0

    def __call__(self, group: int, min_prob: float) -> tuple[Array, Array]:
        weights, size = self._weights, len(self._weights)
        if group != ALL_TOKENS:
            start = (-2 - group) * _GROUP_SIZE
            members = weights[start : start + _GROUP_SIZE]
            members = members * (members < self._likely_from)
            return np.arange(start, start + len(members)), members / _sum(members)
        if size <= 4 * _GROUP_SIZE:
            return np.arange(size), weights / self._total
        self._likely_from = self._total * min_prob / _GROUP_SIZE
        capacity = size + size // _GROUP_SIZE + 1
        ids, probs = np.empty(capacity, np.int64), np.empty(capacity)
        count = _group(weights, self._likely_from, ids, probs)
        return ids[:count], probs[:count] / self._total


@kernel
def _sum(values: Array) -> float:
    """In four parts, which the processor adds at once. NumPy's takes longer to start."""
    a = b = c = d = 0.0
    for i in range(len(values) // 4):
        a, b = a + read(values, 4 * i), b + read(values, 4 * i + 1)
        c, d = c + read(values, 4 * i + 2), d + read(values, 4 * i + 3)
    for i in range(len(values) // 4 * 4, len(values)):
        a += values[i]
    return a + b + c + d


@kernel
def _group(weights: Array, likely_from: float, ids: Array, grouped: Array) -> int:
    """List the likely tokens and then the groups of the rest, and return how many there are."""
    count, groups = 0, (len(weights) + _GROUP_SIZE - 1) // _GROUP_SIZE
    masses = grouped[len(grouped) - groups :]
    for group in range(groups):
        mass = 0.0
        for token in range(group * _GROUP_SIZE, min((group + 1) * _GROUP_SIZE, len(weights))):
            if read(weights, token) >= likely_from:
                ids[count], grouped[count] = token, read(weights, token)
                count += 1
            else:
                mass += read(weights, token)
        masses[group] = mass
    for group in range(groups):
        ids[count + group], grouped[count + group] = -2 - group, masses[group]
    return count + groups


@subroutine
def _bar(ids: Array, probs: Array, barred: int) -> float:
    """Zero the barred token, and return the highest probability left."""
    highest = 1e-300
    for i in range(len(ids)):
        if ids[i] == barred and ids[i] >= 0:
            probs[i] = 0.0
        highest = max(highest, probs[i])
    return highest


@subroutine
def _weigh(probs: Array, power: float, scale: float) -> float:
    """Turn probabilities into weights at the temperature, and return their sum."""
    total = 0.0
    for i in range(len(probs)):
        probs[i] = probs[i] / scale if power == 1 else (probs[i] / scale) ** power
        total += probs[i]
    return total


@kernel
def _draw(
    ids: Array, probs: Array, barred: int, power: float, uniform: float, inside: bool
) -> Draw:
    """Draw a token or a group.

    A group is drawn by the most that its tokens could weigh. `inside` it, a draw that lands on
    the weight that they do not have is rejected.
    """
    highest = _bar(ids, probs, barred)
    scale = 1.0 if inside else highest
    total = _weigh(probs, power, scale)
    point = uniform if inside else uniform * total
    for i in range(len(ids)):
        point -= probs[i]
        if point < 0:
            return int(ids[i]), scale * probs[i] ** (1 / power)
    return _UNDECIDED, 0.0


@subroutine
def _sink(ids: Array, weights: Array, parent: int, size: int) -> None:
    """Restore a max-heap below `parent`."""
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and weights[child + 1] > weights[child]:
            child += 1
        if weights[parent] >= weights[child]:
            break
        ids[parent], ids[child] = ids[child], ids[parent]
        weights[parent], weights[child] = weights[child], weights[parent]
        parent = child


@kernel
def _draw_from_best(
    ids: Array,
    weights: Array,
    barred: int,
    power: float,
    top_k: int,
    top_p: float,
    min_p: float,
    dart: Array,
    fresh: bool,
    uniform: float,
) -> Draw:
    """Draw among the tokens that the limits keep, laid out from the likeliest down.

    A `fresh` call picks a random point, the `dart`, in all the weight that there could be. It stays
    while later calls open more groups, until it is known to be in a kept token or past them all.
    """
    highest = _bar(ids, weights, barred)
    thrown = not fresh and (highest / dart[_SCALE]) ** power > 1e-100
    if not thrown:
        dart[_SCALE] = highest
    total = _weigh(weights, power, dart[_SCALE])
    if not thrown:
        dart[_POINT] = uniform * total
    grouped = 0.0
    for i in range(len(ids)):
        grouped += weights[i] if ids[i] < 0 else 0.0
    for parent in range(len(ids) // 2, -1, -1):
        _sink(ids, weights, parent, len(ids))

    # Heapsort the best to the end of the arrays, as far as the limits could reach.
    size, tokens, taken, cut = len(ids), 0, 0.0, min_p * weights[0]
    while size and weights[0] > 0 and tokens < top_k:
        if top_k == _NO_LIMIT and (taken >= top_p * total or weights[0] < cut):
            break
        tokens += ids[0] >= 0
        taken += weights[0] if ids[0] >= 0 else 0.0
        size -= 1
        ids[0], ids[size] = ids[size], ids[0]
        weights[0], weights[size] = weights[size], weights[0]
        _sink(ids, weights, int64(0), size)
    least = total - grouped if top_k == _NO_LIMIT else taken  # of the weight that top-p shares

    kept, last = 0.0, len(ids)
    while last > size and weights[last - 1] >= cut:
        if top_p < 1 and kept >= top_p * (least + grouped):
            break
        if ids[last - 1] < 0 or (top_p < 1 and kept >= top_p * least):
            return _UNDECIDED, 0.0
        last -= 1
        kept += weights[last]
        if dart[_POINT] < kept:
            return int(ids[last]), dart[_SCALE] * weights[last] ** (1 / power)
    # The dart missed, and every kept token is now known. What it missed by is a new uniform.
    point = kept * (uniform if thrown else (dart[_POINT] - kept) / (total - kept))
    for i in range(len(ids) - 1, last - 1, -1):
        point -= weights[i]
        if point < 0 or i == last:
            return int(ids[i]), dart[_SCALE] * weights[i] ** (1 / power)
    return _UNDECIDED, 0.0
