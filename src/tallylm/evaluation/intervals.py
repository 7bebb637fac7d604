"""Paired intervals, by the bootstrap."""

from collections.abc import Callable, Sequence

import numpy as np

from tallylm.arrays import Array

_RESAMPLES = 4000


def paired(
    one: Array,
    other: Array,
    groups: Sequence[str] | None = None,
    compare: Callable[[Array, Array], Array] = np.subtract,
) -> dict[str, float]:
    """The means compared, with a 95% bootstrap interval over items or over their `groups`."""
    members = np.arange(len(one)) if groups is None else np.unique(groups, return_inverse=True)[1]
    sums = np.array([np.bincount(members, weights) for weights in (one, other, None)])
    picks = np.random.default_rng(0).integers(sums.shape[1], size=(_RESAMPLES, sums.shape[1]))
    ones, others, counts = sums[:, picks].sum(axis=2)
    low, high = np.quantile(compare(ones / counts, others / counts), [0.025, 0.975])
    return {
        "value": float(compare(one.mean(), other.mean())),
        "low": float(low),
        "high": float(high),
    }


def ratio(one: Array, other: Array) -> Array:
    shares: Array = one / np.maximum(other, 1e-9)
    return shares
