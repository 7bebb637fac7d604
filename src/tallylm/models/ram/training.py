"""Training a mixer by Adam, each fold against tables that never saw it."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.adam import AdamState
from tallylm.models.ram.batch import Reader
from tallylm.models.ram.features import ContextFeatures
from tallylm.models.ram.network import Network
from tallylm.models.ram.paths import Walk, floored_log
from tallylm.tables.packed import Tables

_RATE = 0.002
_TOKENS_PER_ROUND = 3_000  # the folds take turns
_FEWEST_ROUNDS = 8


class FoldData(NamedTuple):
    """One fold, ready to learn from."""

    tables: Tables
    features: ContextFeatures
    training: Array  # (start, stop) runs, in random order
    test: Array


def train_mixers(network: Network, plain: Network, folds: Sequence[FoldData], tokens: int) -> None:
    """Train the mixer with recency on so many tokens, and beside it the cheaper one on all."""
    available = sum(int(np.diff(fold.training).sum()) for fold in folds)
    jobs = [(network, min(1, tokens / max(available, 1))), (plain, 1)]
    trained = map_shards(lambda job: train_mixer(job[0], folds, job[1]), jobs)
    list(progress.track(trained, "Training the gate", len(jobs)))


def train_mixer(network: Network, folds: Sequence[FoldData], share: float) -> None:
    """Change the weights of the network's mixer in place, from a share of each fold's runs."""
    folds = [
        fold._replace(training=fold.training[: ceil(share * len(fold.training))]) for fold in folds
    ]
    readers = [Reader(network._replace(tables=fold.tables), fold.features) for fold in folds]
    tokens = sum(int(np.diff(fold.training).sum()) for fold in folds)
    rounds = max(_FEWEST_ROUNDS, tokens // _TOKENS_PER_ROUND)
    ignored = np.zeros(max(len(fold.features.tokens) for fold in folds))
    adam = AdamState.for_mixer(network.mixer)
    for done in range(rounds):
        walk = Walk.learning(adam, _RATE * min(1, 1.5 * (1 - done / rounds)))
        for reader, (_, _, runs, _) in zip(readers, folds, strict=True):
            part = runs[len(runs) * done // rounds : len(runs) * (done + 1) // rounds]
            reader.walk(part, ignored, walk)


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
