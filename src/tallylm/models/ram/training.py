"""Training a mixer by Adam, each fold against tables that never saw it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.batch import Reader
from tallylm.models.ram.features import ContextFeatures
from tallylm.models.ram.mixer import AdamState
from tallylm.models.ram.network import Network
from tallylm.models.ram.paths import Walk, floored_log
from tallylm.tables.packed import Tables

_RATE = 0.001
# Copies of the mixer learn side by side and are averaged after each round. Their number is fixed,
# so that the model does not depend on the number of threads.
_REPLICAS = 2
_TOKENS_PER_ROUND = 6_000
_FEWEST_ROUNDS = 8


class FoldData(NamedTuple):
    """One fold, ready to learn from."""

    tables: Tables
    features: ContextFeatures
    training: Array  # (start, stop) runs, in random order
    test: Array


class _Replica(NamedTuple):
    weights: Array
    adam: AdamState
    folds: Sequence[tuple[Reader, Array]]

    @classmethod
    def of(cls, network: Network, folds: Sequence[FoldData]) -> "_Replica":
        mixer = network.mixer.copy()
        readers = [
            (Reader(network._replace(tables=tables, mixer=mixer), features), runs)
            for tables, features, runs, _ in folds
        ]
        return cls(mixer.weights, AdamState.for_mixer(mixer), readers)


def train_mixer(network: Network, folds: Sequence[FoldData]) -> None:
    """Change the weights of `network.mixer` in place."""
    weights, count = network.mixer.weights, min(_REPLICAS, len(folds))
    replicas = [_Replica.of(network, folds[first::_REPLICAS]) for first in range(count)]
    tokens = sum(int(np.diff(fold.training).sum()) for fold in folds)
    rounds = max(_FEWEST_ROUNDS, tokens // _TOKENS_PER_ROUND)
    ignored = [np.zeros(max(len(fold.features.tokens) for fold in folds)) for _ in replicas]

    def learn(done: int, number: int) -> Array:
        replica = replicas[number]
        replica.weights[:] = weights
        walk = Walk.learning(replica.adam, _RATE * min(1, 1.5 * (1 - done / rounds)))
        for reader, runs in replica.folds:
            part = runs[len(runs) * done // rounds : len(runs) * (done + 1) // rounds]
            reader.walk(part, ignored[number], walk)
        return replica.weights

    for done in progress.track(range(rounds), "Training the gate", rounds):
        weights[:] = np.mean(list(map_shards(partial(learn, done), range(count))), axis=0)


def held_out_nats(network: Network, folds: Sequence[FoldData]) -> tuple[float, int]:
    """The loss on tokens that neither the tables nor the mixer learned from, and their number."""

    def log_probs(fold: FoldData) -> Array:
        probs = np.ones(len(fold.features.tokens))
        reader = Reader(network._replace(tables=fold.tables), fold.features)
        reader.walk(fold.test, probs, Walk.plain())
        return floored_log(probs)

    tokens = sum(int(np.diff(fold.test).sum()) for fold in folds)
    nats = -sum(float(logs.sum()) for logs in map_shards(log_probs, folds))
    return nats, tokens
