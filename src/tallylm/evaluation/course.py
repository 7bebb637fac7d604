"""Measuring models on the same bytes, whatever their tokens."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numba.core import event

from tallylm.arrays import Array
from tallylm.evaluation.metrics import log_probs_and_hits
from tallylm.evaluation.placing import compacted, cut_at, cuts_in, placed
from tallylm.evaluation.scores import score_batch
from tallylm.interface import LanguageModel
from tallylm.parallel import map_shards
from tallylm.text.batches import Batch
from tallylm.text.documents import Texts
from tallylm.text.sketch import Sketch, share_seen
from tallylm.text.tokenizers.shared import SharedVocabulary
from tallylm.text.unicode import normalize

_BLOCKS, _SMALLEST_BLOCK = 200, 128
_TIMED_SECONDS, _MOST_TIMINGS = 0.25, 5

Result = TypeVar("Result")


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    """Its result, and the seconds that it took apart from loading or compiling kernels."""
    started, loading = time.perf_counter(), event.TimingListener()
    with event.install_listener("numba:compiler_lock", loading):
        result = work()
    return result, time.perf_counter() - started - (loading.duration if loading.done else 0)


class Measured(NamedTuple):
    bits: Array  # in each block
    tokens: int
    oov: int
    nats: float
    hits: int
    erased: int  # the bytes that it did not pay for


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

    def measure(self, model: LanguageModel, vocabulary: SharedVocabulary | None) -> Measured:
        def score(pair: tuple[Batch, int]) -> Measured:
            batch, origin = pair
            own = placed(model.tokenizer, batch, vocabulary)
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
            return Measured(np.diff(by_edge), *totals, own.erased)

        parts = map_shards(score, zip(self._batches, self._origins.tolist(), strict=True))
        total = Measured(*map(sum, zip(*parts, strict=True)))  # type: ignore[arg-type]
        # Bytes that a model does not read are charged at its rate for the rest.
        return total._replace(bits=total.bits * (self.size / (self.size - total.erased)))

    def speed(self, model: LanguageModel) -> float:
        """Bytes a second from text to scores, on as much of the text as is quick to time."""

        def seconds_for(sample: Sequence[Batch]) -> float:
            return timed(lambda: list(map_shards(partial(score_batch, model), sample)))[1]

        size = 1024
        seconds_for(self._opening(16))  # a network warms up
        while (seconds := seconds_for(self._opening(size))) < _TIMED_SECONDS and size < self.size:
            size *= 4
        # A short run is timed again, since the first still pays for cold caches.
        sample, repeats = self._opening(size), min(int(_TIMED_SECONDS / seconds), _MOST_TIMINGS)
        seconds = min([seconds, *(seconds_for(sample) for _ in range(repeats))])
        return sum(len(batch.texts.data) for batch in sample) / seconds

    def _opening(self, size: int) -> Sequence[Batch]:
        sample = self._batches[: np.searchsorted(self._origins, size)]
        texts, room = sample[-1].texts, size - self._origins[len(sample) - 1]
        end = len(texts.data[:room].decode(errors="ignore").encode())
        inside = texts[texts.starts < max(end, 1)]
        cut = Texts(texts.data[:end], inside.starts, np.minimum(inside.stops, end))
        return [*sample[:-1], replace(sample[-1], texts=cut)]

    def seen(self, trained_on: Sketch | None, form: str) -> float | None:
        return share_seen(trained_on, (normalize(batch.texts, form) for batch in self._batches))
