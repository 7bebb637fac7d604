"""Measuring models on the same bytes, whatever their tokens."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.evaluation.metrics import log_probs_and_hits
from tallylm.evaluation.placing import compacted, cut_at, cuts_in, placed
from tallylm.evaluation.scores import score_batch
from tallylm.interface import LanguageModel
from tallylm.parallel import map_shards
from tallylm.text.batches import Batch
from tallylm.text.documents import Texts
from tallylm.text.sketch import Sketch, share_seen

_BLOCKS, _SMALLEST_BLOCK = 200, 128
_TIMED_SECONDS = 0.25


class Measured(NamedTuple):
    bits: Array  # in each block
    tokens: int
    oov: int
    nats: float
    hits: int


class Course:
    """A text with its windows, and with the blocks that intervals are drawn over."""

    def __init__(self, batches: Iterable[Batch], window: int | None, at_spaces: bool) -> None:
        self._batches = [own for own in map(compacted, batches) if own.texts.data]
        self._window, self._at_spaces = window, at_spaces
        lengths = [len(batch.texts.data) for batch in self._batches]
        self._origins, self.size = np.cumsum([0, *lengths])[:-1], sum(lengths)
        count = max(1, min(_BLOCKS, self.size // _SMALLEST_BLOCK))
        self._edges = np.arange(count + 1) * self.size // count
        self.block_sizes = np.diff(self._edges)

    def measure(self, model: LanguageModel) -> Measured:
        def score(pair: tuple[Batch, int]) -> Measured:
            batch, origin = pair
            own = placed(model.tokenizer, batch)
            docs = own.docs
            if self._window:
                docs = cut_at(own, cuts_in(batch.texts, self._window, self._at_spaces))
            logs, hits = log_probs_and_hits(model, docs)
            counted = docs.predicted() & ~own.invented
            bits = np.cumsum(np.where(counted, own.spelling - logs, 0)) / math.log(2)
            # A token that spans an edge is shared between its blocks.
            stops = np.append(0, own.stops)
            by_edge = np.interp(self._edges - origin, stops, np.append(0, bits))
            by_edge[self._edges <= origin] = 0
            totals = int(counted.sum()), own.oov, -logs[counted].sum(), int(hits[counted].sum())
            return Measured(np.diff(by_edge), *totals)

        parts = map_shards(score, zip(self._batches, self._origins.tolist(), strict=True))
        return Measured(*map(sum, zip(*parts, strict=True)))  # type: ignore[arg-type]

    def speed(self, model: LanguageModel) -> float:
        """Bytes a second from text to scores, on as much of the text as is quick to time."""
        size = 1024
        score_batch(model, self._opening(16)[0])  # kernels load, or compile
        while True:
            sample, started = self._opening(size), time.perf_counter()
            list(map_shards(lambda batch: score_batch(model, batch), sample))
            seconds = time.perf_counter() - started
            if seconds > _TIMED_SECONDS or size >= self.size:
                return sum(len(batch.texts.data) for batch in sample) / seconds
            size *= 4

    def _opening(self, size: int) -> Sequence[Batch]:
        sample = self._batches[: np.searchsorted(self._origins, size)]
        texts, room = sample[-1].texts, size - self._origins[len(sample) - 1]
        end = len(texts.data[:room].decode(errors="ignore").encode())
        inside = texts[texts.starts < max(end, 1)]
        cut = Texts(texts.data[:end], inside.starts, np.minimum(inside.stops, end))
        return [*sample[:-1], replace(sample[-1], texts=cut)]

    def seen(self, trained_on: Sketch | None) -> float | None:
        return share_seen(trained_on, (batch.texts for batch in self._batches))
