"""Searching the wiring of counting neurons, a whole population at a time.

A tallier trains neurons and reads them on held-out rows. It stores no tables, as `Memory` would:
only the cells that those rows address can matter, so only those are counted. `Population` works
out once whatever a child inherits. `search_layer` puts both behind the search engine.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from tallylm._base.arrays import Array
from tallylm._base.errors import needing_extra, require
from tallylm._io.store import CHECKPOINT_SECONDS, Checkpoint, fingerprint
from tallylm._io.urls import as_path
from tallylm._kernels.hashing import scramble
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.memory import keep_rolled, read, write
from tallylm._runtime.parallel import map_shards
from tallylm.ramnet.clusters import SEEN, Predictions, fit_gain
from tallylm.ramnet.layers import NO_WIRE, RAMLayer, as_bits, padded_wiring
from tallylm.search.engine import Outcome, Settings, run_search
from tallylm.search.genomes import Cluster, Genome, Neuron, Score, Space

_MAX_HELD_OUT = 60_000  # so that a cell number fits 16 bits
_INDEX_BITS = 20
_BLOCK = 2048
_UNUSED = 8  # cells that take turns with the rows that no held-out row shares an address with

_KEPT_BYTES = 1 << 29
_RELATIVES = 128  # clusters that are kept for each position in the genome
_STRETCH = 64  # neighbouring rows that all select, or all validate

_HELD_SHARE = 0.4
_FEWEST_ROWS, _MOST_LABELS = 20, 1024
_CLUSTERS = 16


class PopulationData(NamedTuple):
    """The rows that neurons learn, and those that they are scored on."""

    written: Array  # uint8[rows, inputs]: bits
    targets: Array  # int[tasks, rows]: the labels that a neuron may be asked to learn
    held_out: Array  # uint8[held-out rows, inputs]: bits
    labels: int
    responses: Array  # int32[n]: a cell's response by its tally; the last stands for more


class Tallier(Protocol):
    def sums(self, jobs: Sequence[tuple[int, Sequence[Neuron]]]) -> list[Array]:
        """For each task and some neurons, their summed `[held-out rows, labels]` responses."""


class _TallyScratch(NamedTuple):
    """One thread's working memory. The directory is no `hashing` map, so that it fits a cache."""

    data: Array  # uint8[3 * _BLOCK]: three bytes of a block's addresses
    words: Array  # uint64[3 * _BLOCK / 8]: the same bytes, eight rows to a word
    addresses: Array  # uint64[_BLOCK]
    directory: Array  # uint16[2**_INDEX_BITS]: the cell of each address, or of its hash
    keys: Array  # uint64[cells]: the address of each cell
    homes: Array  # int64[cells]: its slot in the directory
    cells: Array  # int64[cells]: the cell of each held-out row
    tallies: Array  # uint32[cells, labels]


class CompiledTallier:
    def __init__(self, rows: PopulationData) -> None:
        self._rows, self._local = rows, threading.local()
        self._targets = np.ascontiguousarray(rows.targets, np.int32)
        self._planes = _planes(rows.written), _planes(rows.held_out)

    def sums(self, jobs: Sequence[tuple[int, Sequence[Neuron]]]) -> list[Array]:
        return list(map_shards(self._sum, jobs))

    def _sum(self, job: tuple[int, Sequence[Neuron]]) -> Array:
        rows, (task, neurons) = self._rows, job
        total = np.zeros((len(rows.held_out), rows.labels), np.int32)
        if not hasattr(self._local, "scratch"):
            data, cells = np.zeros(3 * _BLOCK, np.uint8), _UNUSED + len(total)
            self._local.scratch = _TallyScratch(
                data,
                data.view(np.uint64),
                np.zeros(_BLOCK, np.uint64),
                np.zeros(1 << _INDEX_BITS, np.uint16),
                np.zeros(cells, np.uint64),
                np.zeros(cells, np.int64),
                np.zeros(cells, np.int64),
                np.zeros((cells, rows.labels), np.uint32),
            )
        if neurons:
            wiring, targets = padded_wiring(neurons), self._targets[task]
            _add_neurons(*self._planes, wiring, targets, rows.responses, self._local.scratch, total)
        return total


def _planes(bits: Array) -> Array:
    """A byte for each input and row, and a last input of zeros for `NO_WIRE`."""
    planes = np.zeros((bits.shape[1] + 1, -(-len(bits) // _BLOCK) * _BLOCK), np.uint8)
    planes[:-1, : len(bits)] = bits.T
    return planes.view(np.uint64)


@subroutine
def _address_block(
    planes: Array, wires: Array, width: int, start: int, scratch: _TallyScratch
) -> None:
    """Eight wires fill a byte, so one shift of a word serves eight rows."""
    words, data, addresses = scratch.words, scratch.data, scratch.addresses
    for first in range(0, max(width, 1), 24):
        for byte in range(3):
            lane = words[byte * _BLOCK // 8 :]
            for i in range(_BLOCK // 8):
                write(lane, i, 0)
            for wire in range(first + 8 * byte, min(first + 8 * byte + 8, width)):
                plane = planes[wires[wire]][start >> 3 :]
                for i in range(_BLOCK // 8):
                    write(lane, i, read(lane, i) << np.uint64(1) | read(plane, i))
        shift, kept = np.uint64(first), ~np.uint64(0) if first else np.uint64(0)
        for i in range(_BLOCK):
            three = read(data, i) | read(data, _BLOCK + i) << 8 | read(data, 2 * _BLOCK + i) << 16
            write(addresses, i, read(addresses, i) & kept | np.uint64(three) << shift)


@inlined
def _slot_of(scratch: _TallyScratch, address: np.uint64, width: int) -> int:
    if width <= _INDEX_BITS:
        return int64(address)
    home = int64(scramble(address) >> np.uint64(64 - _INDEX_BITS))
    directory, keys = scratch.directory, scratch.keys
    while read(directory, home) and read(keys, read(directory, home)) != address:
        home = (home + 1) & ((1 << _INDEX_BITS) - 1)
    return home


@kernel
def _add_neurons(
    written: Array,
    held_out: Array,
    wiring: Array,
    targets: Array,
    responses: Array,
    scratch: _TallyScratch,
    total: Array,
) -> None:
    index, tallies, addresses = scratch.directory, scratch.tallies, scratch.addresses
    rows, labels = total.shape
    for wires in wiring:
        width, used = int64(0), _UNUSED
        while width < len(wires) and wires[width] != NO_WIRE:
            width += 1
        for start in range(0, rows, _BLOCK):
            _address_block(held_out, wires, width, start, scratch)
            for i in range(min(_BLOCK, rows - start)):
                home = _slot_of(scratch, read(addresses, i), width)
                cell = int64(read(index, home))
                write(scratch.keys, used, read(addresses, i))
                write(scratch.homes, used, home)
                fresh = cell == 0
                cell += fresh * used
                used += fresh
                write(index, home, cell)
                write(scratch.cells, start + i, cell)
        for start in range(0, len(targets), _BLOCK):
            _address_block(written, wires, width, start, scratch)
            count = min(_BLOCK, len(targets) - start)
            for i in range(count):  # apart from the counting, so that the cache misses overlap
                write(addresses, i, read(index, _slot_of(scratch, read(addresses, i), width)))
            for i in range(count):
                cell = int64(read(addresses, i))
                position = max(cell, i & (_UNUSED - 1)) * labels + read(targets, start + i)
                write(tallies, position, read(tallies, position) + 1)
        for row in range(rows):
            at = read(scratch.cells, row) * labels
            for label in range(labels):
                keep_rolled()
                tally = min(int64(read(tallies, at + label)), len(responses) - 1)
                response = read(responses, tally)
                write(total, row * labels + label, read(total, row * labels + label) + response)
        for cell in range(_UNUSED, used):
            write(index, read(scratch.homes, cell), 0)
        for i in range(used * labels):
            write(tallies, i, 0)


def _selection_mask(size: int) -> Array:
    """Which held-out rows the search selects on. The rest validate, and lie among them."""
    mask: Array = np.arange(size) // max(1, min(_STRETCH, size // 16)) % 5 % 2 == 0
    return mask


def score_of(predictions: Predictions) -> Score:
    """At the gain that suits the selection rows."""
    selects = _selection_mask(len(predictions.hits(1.0)))
    gain = fit_gain(lambda gain: predictions.log_probs(gain)[selects])
    logs, hits = predictions.log_probs(gain), predictions.hits(gain)
    means = (values[part].mean() for part in (selects, ~selects) for values in (-logs, hits))
    return Score(*map(float, means))


class Population:
    """Cluster `i` learns task `i`, or all learn the one task that there is.

    Responses are whole numbers. So a cluster's sum is exactly its nearest relative's, less the
    neurons that it lost and with those that it gained.
    """

    def __init__(
        self,
        rows: PopulationData,
        predictions: Callable[[Genome, list[Array]], Predictions],
        device: str | None,
    ) -> None:
        self._predictions, self._tasks = predictions, len(rows.targets)
        self._lock = threading.Lock()  # the threads of a cluster's worker share one population
        self._bytes = 4 * len(rows.held_out) * rows.labels
        self._sums: dict[int, dict[Cluster, tuple[Counter[Neuron], Array]]] = {}
        self._tallier: Tallier = CompiledTallier(rows) if device is None else _on(device, rows)

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        """A score for each genome, as the search engine asks."""
        at_once = max(1, min(_RELATIVES // 2, _KEPT_BYTES // (2 * self._bytes * len(genomes[0]))))
        parts = (genomes[start : start + at_once] for start in range(0, len(genomes), at_once))
        with self._lock:
            return [score for part in parts for score in self._score(part, 2 * at_once)]

    def _score(self, genomes: Sequence[Genome], kept: int) -> list[Score]:
        wanted = dict.fromkeys(pair for genome in genomes for pair in enumerate(genome))
        plans = [(*pair, *self._plan(*pair)) for pair in wanted]
        jobs = [(at % self._tasks, neurons) for at, _, _, *changes in plans for neurons in changes]
        sums = iter(self._tallier.sums([job for job in jobs if job[1]]))
        for position, cluster, total, gained, lost in plans:
            total = total + next(sums) if gained else total
            total = total - next(sums) if lost else total
            self._sums[position].pop(cluster, None)
            self._sums[position][cluster] = Counter(cluster), total

        def score(genome: Genome) -> Score:
            totals = [self._sums[position][cluster][1] for position, cluster in enumerate(genome)]
            return score_of(self._predictions(genome, totals))

        scores = list(map_shards(score, genomes))
        self._sums = {at: dict(list(known.items())[-kept:]) for at, known in self._sums.items()}
        return scores

    def _plan(self, position: int, cluster: Cluster) -> tuple[Array, list[Neuron], list[Neuron]]:
        """A sum to start from, and the neurons to add to it and to take from it."""
        known = self._sums.setdefault(position, {})
        if cluster in known:
            return known[cluster][1], [], []
        neurons = Counter(cluster)
        distinct, fewest = set(neurons), len(cluster)
        best = Counter[Neuron](), np.zeros((), np.int32)
        for theirs, total in known.values():
            if (changes := len(distinct.symmetric_difference(theirs))) < fewest:
                best, fewest = (theirs, total), changes
        return best[1], list((neurons - best[0]).elements()), list((best[0] - neurons).elements())


def _on(device: str, rows: PopulationData) -> Tallier:
    with needing_extra("neural", "--device"):
        from tallylm._runtime.devices import choose_device
        from tallylm.ramnet.population_torch import TorchTallier
    on_cpu = choose_device(device).type == "cpu"  # where the kernels are many times faster
    return CompiledTallier(rows) if on_cpu else TorchTallier(rows, device)


class _LayerProblem:
    """A label's score is the share of neurons that have seen it. A tie counts as a miss."""

    def __init__(
        self, x: Array, labels: Array, neurons: int, bits: int, seed: int, device: str | None
    ) -> None:
        rng, inputs, count = np.random.default_rng(seed), x.shape[1], int(labels.max()) + 1
        size = min(int(_HELD_SHARE * len(x)), _MAX_HELD_OUT, max(2000, 400_000 // count))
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
        rows = PopulationData(x[written], labels[None, written], x[held], count, SEEN)
        self._population = Population(rows, self._predictions, device)

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        return self._population.score(genomes)

    def _predictions(self, genome: Genome, sums: list[Array]) -> Predictions:
        shares = np.sum(sums, axis=0).T / sum(map(len, genome))
        shares = np.ascontiguousarray(shares - shares[self._truth, np.arange(len(self._truth))])
        hits = (shares >= 0).sum(axis=0) == 1
        return Predictions(
            lambda gain: -np.log(np.exp(gain * shares).sum(axis=0)), lambda gain: hits
        )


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
    """Find a wiring for a counting layer that classifies rows of bits.

    Up to two fifths of the rows are held out during the search. The layer then learns them all.

    Args:
        x: Rows of bits, at least 20.
        labels: A whole number below 1,024 for each row.
        neurons: About how many random neurons to start from.
        bits: How many inputs each of those reads.
        device: A GPU to score on, such as `cuda`, or `auto` for one if there is one.
        checkpoint: A file in which the run is saved now and then, and from which it resumes.
        **settings: The fields of `Settings`. With no budget, it runs for a minute.

    Returns:
        The trained layer, and the outcome of the search.

    Examples:
        >>> import numpy as np
        >>> from tallylm.search import search_layer
        >>> x = np.random.default_rng(0).integers(2, size=(600, 24))
        >>> layer, outcome = search_layer(x, x[:, 3] ^ x[:, 17], neurons=8, bits=4, evaluations=200)
        >>> outcome.score.validation_accuracy > 0.9
        True
    """
    rows, wanted = as_bits(x), np.asarray(labels)
    require(rows.ndim == 2 and wanted.shape == (len(rows),), "give rows of bits, each with a label")
    require(len(rows) >= _FEWEST_ROWS, f"a search needs at least {_FEWEST_ROWS} rows")
    whole = wanted.dtype.kind in "iub" and 0 <= wanted.min() <= wanted.max() < _MOST_LABELS
    require(whole, f"a label is a whole number from 0 to {_MOST_LABELS - 1}")
    sized = neurons >= 1 and 1 <= bits <= min(rows.shape[1], 64)
    require(sized, "a search needs a neuron, which reads from 1 to 64 of the inputs")
    settings.setdefault("seconds", None if "evaluations" in settings else 60)
    chosen, wanted = Settings(**{"from_random": True, **settings}), wanted.astype(np.int64)
    resumable = None
    if checkpoint:
        run = fingerprint((chosen.resume_key, neurons, bits), np.ascontiguousarray(rows), wanted)
        resumable = Checkpoint(as_path(checkpoint), run, CHECKPOINT_SECONDS)
    problem = _LayerProblem(rows, wanted, neurons, bits, chosen.seed, device)
    outcome = run_search(problem, chosen, resumable)
    wiring = [wires for cluster in outcome.best for wires in cluster]
    layer = RAMLayer(rows.shape[1], wiring, "counting", labels=int(wanted.max()) + 1)
    layer.write(rows, wanted)
    if resumable:
        resumable.discard()
    return layer, outcome
