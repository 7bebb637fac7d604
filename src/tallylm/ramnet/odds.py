"""From the responses of neurons to probabilities, by one fitted number: the gain."""

from collections.abc import Callable

import numpy as np

from tallylm.arrays import Array

# What a counting cell says for a label, by its tally. Whole numbers add up in any order.
_UNIT = 1024
LOG_TALLIES = np.round(_UNIT * np.log(np.arange(1 << 16) + 0.5)).astype(np.int32)
SEEN = np.array([0, 1], np.int32)

_GAINS = np.log([0.01, 200.0])
_GOLDEN = (5**0.5 - 1) / 2
_MOST_LOGIT = 20.0
_TOWARDS_ZERO = 1e-4  # breaks the tie of a cluster that has seen nothing


def fit_gain(log_probs: Callable[[float], Array]) -> float:
    """The gain, or inverse temperature, that makes the outcomes likeliest, by golden section."""

    def loss(point: float) -> float:
        return -float(log_probs(float(np.exp(point))).sum())

    low, high = _GAINS
    left, right = high - _GOLDEN * (high - low), low + _GOLDEN * (high - low)
    at_left, at_right = loss(left), loss(right)
    for _ in range(13):
        if at_left <= at_right:
            high, right, at_right = right, left, at_left
            at_left = loss(left := high - _GOLDEN * (high - low))
        else:
            low, left, at_left = left, right, at_right
            at_right = loss(right := low + _GOLDEN * (high - low))
    return float(np.exp((left + right) / 2))


def log_shares(own: Array, spread: Array, gain: float) -> Array:
    """A softmax over shares of votes. `spread[row, v]` labels have `v` votes."""
    most = spread.shape[1] - 1
    weights = np.exp(gain * np.arange(most + 1) / most)
    logs: Array = gain * own / most - np.log(spread @ weights)
    return logs


def bit_logits(sums: Array, neurons: Array) -> Array:
    """Each cluster's mean log odds, from `[clusters, rows, 2]` sums of `LOG_TALLIES`."""
    logits: Array = (sums[..., 1] - sums[..., 0]) / (_UNIT * neurons[:, None])
    return logits


def bit_shares(logits: Array, gain: float) -> Array:
    """The probability that each bit is 1."""
    scaled = np.clip(gain * logits, -_MOST_LOGIT, _MOST_LOGIT) - _TOWARDS_ZERO
    shares: Array = 1 / (1 + np.exp(-scaled))
    return shares


def id_log_probs(shares: Array, bits: Array, ids: int) -> Array:
    """The product of the `[bits, rows]` probabilities, renormalised over the first `ids`."""
    logs: Array = np.log(_product(shares, bits) / _over_ids(shares, ids, np.add))
    return logs


def is_likeliest_id(shares: Array, bits: Array, ids: int) -> Array:
    hits: Array = _product(shares, bits) >= _over_ids(shares, ids, np.maximum) * (1 - 1e-9)
    return hits


def likely_ids(shares: Array, ids: int, floor: float) -> tuple[Array, Array, Array]:
    """The rows and ids whose probabilities reach the floor, and those. A bit can only lower one."""
    rows, probs = np.arange(shares.shape[1]), 1 / _over_ids(shares, ids, np.add)
    found = np.zeros_like(rows)
    for place, one in zip(reversed(range(len(shares))), shares, strict=True):
        probs = np.append(probs * (1 - one[rows]), probs * one[rows])
        rows, found = np.tile(rows, 2), np.append(found, found | 1 << place)
        kept = (probs >= floor) & (found < ids)
        rows, found, probs = rows[kept], found[kept], probs[kept]
    return rows, found, probs


def _product(shares: Array, bits: Array) -> Array:
    product: Array = np.where(bits, shares, 1 - shares).prod(axis=0)
    return product


def _over_ids(shares: Array, ids: int, combine: np.ufunc) -> Array:
    """The sum or the greatest of the products, a bit at a time from the lowest."""
    bounded = free = np.ones(shares.shape[1])
    for place, one in enumerate(shares[::-1]):
        zero = 1 - one
        bounded = combine(zero * free, one * bounded) if (ids - 1) >> place & 1 else zero * bounded
        free = free * combine(zero, one)
    return bounded
