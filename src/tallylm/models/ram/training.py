"""Training a mixer by Adam, each fold against tables that never saw it."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.adam import AdamState
from tallylm.models.ram.batch import Reader
from tallylm.models.ram.features import ContextFeatures
from tallylm.models.ram.folds import FoldSample
from tallylm.models.ram.network import Network
from tallylm.models.ram.paths import Walk, floored_log
from tallylm.tables.packed import Tables

_RATE = 0.0015  # for a mixer of 2,000 weights; a larger one does better with less
# Recency mostly reads long documents, and scoring without it lines and short records.
_IN_PIECES = {True: 0.3, False: 0.7}
_TOKENS_PER_ROUND = 3_000  # the folds take turns
_TOKENS_PER_STAGE = 50_000
_FEWEST_ROUNDS = 8
_LEAST_DAMPING, _SHORT_HISTORY = 0.03, {True: 2000, False: 300}
_TOKENS_FOR_A_TILE_A_STEP, _MOST_TILES_A_STEP = 20_000, 8  # a short training needs small steps


class FoldData(NamedTuple):
    """One fold, ready to learn from."""

    tables: Tables
    features: ContextFeatures
    sample: FoldSample


def train_mixers(
    network: Network,
    plain: Network,
    folds: Sequence[FoldData],
    more: Sequence[FoldData],
    tokens: int,
) -> None:
    """Train the mixer with recency on so many tokens, and beside it the cheaper one on all.

    `more` is for the first alone.
    """
    available = sum(int(np.diff(fold.sample.training).sum()) for fold in folds)
    share, stages = min(1, tokens / max(available, 1)), 1 + available // _TOKENS_PER_STAGE
    jobs = [_train(network, [*more, *folds], share, stages), _train(plain, folds, 1, stages)]
    # Short stages show progress, and let Ctrl-C be heard.
    for _ in progress.track(range(stages), "Training the gate", stages):
        list(map_shards(next, jobs))


def _train(
    network: Network, folds: Sequence[FoldData], share: float, stages: int
) -> Iterator[None]:
    """Change the mixer's weights in place, from a share of each fold's runs, a stage at a time."""
    readers = [Reader(network._replace(tables=fold.tables), fold.features) for fold in folds]
    samples = [fold.sample.mixed(_IN_PIECES[network.recency]) for fold in folds]
    samples = [runs[: ceil(share * len(runs))] for runs in samples]
    tokens = sum(int(np.diff(runs).sum()) for runs in samples)
    rounds = stages * ceil(max(_FEWEST_ROUNDS, tokens // _TOKENS_PER_ROUND) / stages)
    ignored = np.zeros(max(len(fold.features.tokens) for fold in folds))
    inputs = np.concatenate(list(map(Reader.sample_inputs, readers, samples)))
    adam = AdamState.for_mixer(network.mixer, inputs, _damping(folds, network.recency))
    tiles = int(np.clip(tokens // _TOKENS_FOR_A_TILE_A_STEP, 1, _MOST_TILES_A_STEP))
    weights = sum(matrix.size for matrix in network.mixer.matrices())
    rate = _RATE * tiles**0.5 * (2000 / weights) ** 0.3
    for done in range(rounds):
        walk = Walk.learning(adam, rate * min(1, 1.5 * (1 - done / rounds)), tiles)
        for reader, runs in zip(readers, samples, strict=True):
            part = runs[len(runs) * done // rounds : len(runs) * (done + 1) // rounds]
            reader.walk(part, ignored, walk)
        if (done + 1) % (rounds // stages) == 0:
            yield


def _damping(folds: Sequence[FoldData], recency: bool) -> float:
    """Whitening magnifies what hardly varies in the folds, and that may vary much in new text.

    That happens in documents longer than those of the folds, and above all to the caches.
    """
    history = np.mean([fold.features.history[fold.sample.training[:, 0]].mean() for fold in folds])
    return _LEAST_DAMPING + _SHORT_HISTORY[recency] / float(history + 1)


def held_out_nats(network: Network, folds: Sequence[FoldData]) -> tuple[float, int]:
    """The loss on tokens that neither the tables nor the mixer learned from, and their number."""

    def log_probs(fold: FoldData) -> Array:
        probs = np.ones(len(fold.features.tokens))
        reader = Reader(network._replace(tables=fold.tables), fold.features)
        reader.walk(fold.sample.test, probs, Walk.plain())
        return floored_log(probs)

    tokens = sum(int(np.diff(fold.sample.test).sum()) for fold in folds)
    nats = -sum(float(logs.sum()) for logs in map_shards(log_probs, folds))
    return nats, tokens
