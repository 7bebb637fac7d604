"""Searching the wiring of a `ramnet` layer that classifies."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tallylm.arrays import Array
from tallylm.checkpoints import CHECKPOINT_SECONDS, Checkpoint, mark_of
from tallylm.errors import require
from tallylm.models.weightless.base import Verdict
from tallylm.ramnet.bits import as_bits
from tallylm.ramnet.layers import RAMLayer
from tallylm.ramnet.odds import SEEN
from tallylm.search.engine import Outcome, Settings, run_search
from tallylm.search.genomes import Genome, Space
from tallylm.search.methods import Score
from tallylm.search.population import Population
from tallylm.search.tallying import MAX_HELD_OUT, Rows

_HELD_SHARE = 0.4
_FEWEST_ROWS, _MOST_LABELS = 20, 1024
_CLUSTERS = 16


class LayerProblem:
    """A label's score is the share of neurons that have seen it. A tie counts as a miss."""

    def __init__(
        self, x: Array, labels: Array, neurons: int, bits: int, seed: int, device: str | None
    ) -> None:
        rng, inputs, count = np.random.default_rng(seed), x.shape[1], int(labels.max()) + 1
        size = min(int(_HELD_SHARE * len(x)), MAX_HELD_OUT, max(2000, 400_000 // count))
        held, written = np.split(rng.permutation(len(x)), [size])
        clusters = min(neurons, _CLUSTERS)
        each = neurons / clusters
        self.space = Space(
            [(max(1, round(each / 2)), round(1.5 * each))] * clusters,
            (1, min(inputs, 64)),
            (bits, bits),
            np.ones(inputs),
        )
        self.start, self._truth = self.space.random(rng), labels[held]
        rows = Rows(x[written], labels[None, written], x[held], count, SEEN)
        self._population = Population(rows, self._verdict, device)

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        return self._population.score(genomes)

    def _verdict(self, genome: Genome, sums: list[Array]) -> Verdict:
        shares = np.sum(sums, axis=0).T / sum(map(len, genome))
        shares = np.ascontiguousarray(shares - shares[self._truth, np.arange(len(self._truth))])
        hits = (shares >= 0).sum(axis=0) == 1
        return Verdict(lambda gain: -np.log(np.exp(gain * shares).sum(axis=0)), lambda gain: hits)


def search_layer(
    x: ArrayLike,
    labels: ArrayLike,
    *,
    neurons: int = 32,
    bits: int = 8,
    device: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> tuple[RAMLayer, Outcome]:
    """A counting layer that has learned all the rows, with the best wiring that was found.

    The search starts from about `neurons` random neurons of `bits` wires. `settings` are those of
    `Settings`; with no budget it runs for a minute.
    """
    rows, wanted = as_bits(x), np.asarray(labels)
    require(rows.ndim == 2 and wanted.shape == (len(rows),), "give rows of bits, each with a label")
    require(len(rows) >= _FEWEST_ROWS, f"a search needs at least {_FEWEST_ROWS} rows")
    whole = wanted.dtype.kind in "iub" and 0 <= wanted.min() <= wanted.max() < _MOST_LABELS
    require(whole, f"a label is a whole number from 0 to {_MOST_LABELS - 1}")
    sized = neurons >= 1 and 1 <= bits <= min(rows.shape[1], 64)
    require(sized, "a search needs a neuron, which reads from 1 to 64 of the inputs")
    defaults: dict[str, Any] = {
        "from_random": True,
        "seconds": None if "evaluations" in settings else 60,
    }
    own, wanted = Settings(**defaults | settings), wanted.astype(np.int64)
    keeper = None
    if checkpoint:
        run = mark_of((own.course, neurons, bits), np.ascontiguousarray(rows), wanted)
        keeper = Checkpoint(Path(checkpoint), run, CHECKPOINT_SECONDS)
    outcome = run_search(LayerProblem(rows, wanted, neurons, bits, own.seed, device), own, keeper)
    wiring = [wires for cluster in outcome.best for wires in cluster]
    layer = RAMLayer(rows.shape[1], wiring, "counting", labels=int(wanted.max()) + 1)
    layer.write(rows, wanted)
    if keeper:
        keeper.discard()
    return layer, outcome
