"""Scoring populations of counting neurons, with what a child inherits worked out only once."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tallylm.arrays import Array
from tallylm.errors import needing_extra
from tallylm.models.weightless.base import Verdict
from tallylm.parallel import map_shards
from tallylm.ramnet.odds import fit_gain
from tallylm.search.genomes import Cluster, Genome, Neuron
from tallylm.search.methods import Score
from tallylm.search.tallying import CompiledTallier, Rows, Tallier

_KEPT_BYTES = 1 << 29
_RELATIVES = 128  # clusters that are kept for each place in the genome
_STRETCH = 64


def selection_mask(size: int) -> Array:
    """Which held-out rows the search selects on. The rest validate, and lie among them."""
    mask: Array = np.arange(size) // max(1, min(_STRETCH, size // 16)) % 5 % 2 == 0
    return mask


def score_of(verdict: Verdict) -> Score:
    """At the gain that suits the selection rows."""
    selects = selection_mask(len(verdict.hits(1.0)))
    gain = fit_gain(lambda gain: verdict.log_probs(gain)[selects])
    logs, hits = verdict.log_probs(gain), verdict.hits(gain)
    return Score(
        *(float(own[part].mean()) for part in (selects, ~selects) for own in (-logs, hits))
    )


class Population:
    """Cluster `i` learns task `i`, or all learn the one task that there is.

    Responses are whole numbers. So a cluster's sum is exactly its nearest relative's, less the
    neurons that it lost and with those that it gained.
    """

    def __init__(
        self, rows: Rows, verdict: Callable[[Genome, list[Array]], Verdict], device: str | None
    ) -> None:
        self._verdict, self._tasks = verdict, len(rows.targets)
        self._lock = threading.Lock()  # the threads of a cluster's worker share one population
        self._bytes = 4 * len(rows.held_out) * rows.labels
        self._sums: dict[int, dict[Cluster, tuple[Counter[Neuron], Array]]] = {}
        self._tallier: Tallier = CompiledTallier(rows) if device is None else _on(device, rows)

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        at_once = max(1, min(_RELATIVES // 2, _KEPT_BYTES // (2 * self._bytes * len(genomes[0]))))
        parts = (genomes[start : start + at_once] for start in range(0, len(genomes), at_once))
        with self._lock:
            return [score for part in parts for score in self._score(part, 2 * at_once)]

    def _score(self, genomes: Sequence[Genome], kept: int) -> list[Score]:
        wanted = dict.fromkeys(pair for genome in genomes for pair in enumerate(genome))
        plans = [(place, cluster, *self._plan(place, cluster)) for place, cluster in wanted]
        jobs = [(place % self._tasks, own) for place, _, _, *both in plans for own in both if own]
        sums = iter(self._tallier.sums(jobs))
        for place, cluster, total, gained, lost in plans:
            total = total + next(sums) if gained else total
            total = total - next(sums) if lost else total
            self._sums[place].pop(cluster, None)
            self._sums[place][cluster] = Counter(cluster), total

        def score(genome: Genome) -> Score:
            own = [self._sums[place][cluster][1] for place, cluster in enumerate(genome)]
            return score_of(self._verdict(genome, own))

        scores = list(map_shards(score, genomes))
        self._sums = {place: dict(list(own.items())[-kept:]) for place, own in self._sums.items()}
        return scores

    def _plan(self, place: int, cluster: Cluster) -> tuple[Array, list[Neuron], list[Neuron]]:
        """A sum to start from, and the neurons to add to it and to take from it."""
        known = self._sums.setdefault(place, {})
        if cluster in known:
            return known[cluster][1], [], []
        own = Counter(cluster)
        distinct, best, fewest = set(own), (Counter[Neuron](), np.zeros((), np.int32)), len(cluster)
        for theirs, total in known.values():
            if (changes := len(distinct.symmetric_difference(theirs))) < fewest:
                best, fewest = (theirs, total), changes
        return best[1], list((own - best[0]).elements()), list((best[0] - own).elements())


def _on(device: str, rows: Rows) -> Tallier:
    with needing_extra("neural", "--device"):
        from tallylm.search.torch_tallying import TorchTallier
    return TorchTallier(rows, device)
