"""EntropyBeam: a product of n-gram distributions, each weighted by how decided it is."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, frozen, spans
from tallylm._base.errors import OptionError, require
from tallylm._runtime import scratch
from tallylm._runtime.parallel import map_anywhere, map_shards
from tallylm.interface import PEAK_FLOOR, Evidence, Inspection, Leaders, ModelKind, Peaks, Stored
from tallylm.models.beam.formula import Beam, Survey, Work, blend, survey
from tallylm.models.common import TokenState, best_of, context_name, count_sentence
from tallylm.tables.counts import (
    Counts,
    KeyShape,
    Taps,
    addresses_of,
    count_successors,
    merge,
    ngram,
    rekeyed,
    shard_spans,
    token_field,
)
from tallylm.tables.packed import Tables, pack
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

MAX_ORDER = 256
RESERVED_PROBABILITY = 1e-9  # for each token outside the model's symbols
_ORDERS, _ALPHA, _TAU, _MIN_COUNT = (0, 1, 2, 3, 4, 6, 8, 12, 16), 0.05, 0.10, 1.0
_SCORING_SHARD, _SURVEYED = 1 << 14, 1 << 12


@dataclass(frozen=True)
class Settings:
    orders: tuple[int, ...]
    alpha: float
    tau: float
    min_count: float
    as_lines: bool  # the text was separate strings with no newline, and each was given one

    def __post_init__(self) -> None:
        orders = self.orders
        require(
            orders and len(set(orders)) == len(orders) and all(0 <= n <= MAX_ORDER for n in orders),
            f"--orders takes different numbers from 0 to {MAX_ORDER}",
        )
        for name in ("alpha", "tau", "min_count"):
            require(
                1e-9 <= getattr(self, name) <= 1e9,
                f"--{name.replace('_', '-')} must be a positive number, from 1e-9 to 1e9",
            )


def _shard(docs: Documents) -> tuple[Documents, Array, Array]:
    return docs, scratch.keep(docs.history()), scratch.keep(np.flatnonzero(docs.predicted()))


class BeamModel(ModelKind):
    reveals_text = True

    def __init__(
        self, tokenizer: Tokenizer, settings: Settings, tables: Tables, reserved: Sequence[int]
    ) -> None:
        self.tokenizer, self.settings, self.tables = tokenizer, settings, tables
        self._reserved = list(reserved)
        numbers = settings.alpha, settings.tau, settings.min_count
        self._beam = Beam.of(settings.orders, tables, len(tokenizer), len(reserved), numbers)

    @classmethod
    def check_options(cls, **options: Any) -> None:
        cls._settings(**options)

    @staticmethod
    def _settings(
        orders: int | Sequence[int] = _ORDERS,
        alpha: float = _ALPHA,
        tau: float = _TAU,
        min_count: float = _MIN_COUNT,
    ) -> Settings:
        orders = [orders] if isinstance(orders, int) else orders
        try:
            numbers = tuple(map(int, orders)), float(alpha), float(tau), float(min_count)
        except (TypeError, ValueError):
            raise OptionError("--orders, --alpha, --tau and --min-count take numbers") from None
        return Settings(*numbers, as_lines=False)

    @classmethod
    def fit(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        *,
        seed: int = 0,
        orders: int | Sequence[int] = _ORDERS,
        alpha: float = _ALPHA,
        tau: float = _TAU,
        min_count: float = _MIN_COUNT,
    ) -> Self:
        # `score` ends each string with a newline, which must not be left all but impossible.
        as_lines = len(docs) > 1 and tokenizer.unit == "stream"
        as_lines &= not any(tokenizer.end in chunk for chunk in scratch.chunks(docs.tokens))
        settings = replace(cls._settings(orders, alpha, tau, min_count), as_lines=as_lines)
        return cls._counted(docs, tokenizer, settings, None)

    def check_updatable(self) -> None:
        pass

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0) -> Self:
        return self._counted(docs, tokenizer, self.settings, self)

    @classmethod
    def _counted(
        cls, docs: Documents, tokenizer: Tokenizer, settings: Settings, earlier: "BeamModel | None"
    ) -> Self:
        docs = docs.as_lines(tokenizer.end) if settings.as_lines else docs
        taps = Taps.of([ngram(order) for order in settings.orders])
        shape = KeyShape.for_symbols(len(tokenizer))
        shards = [
            _shard(docs.section(*span, max(settings.orders)))
            for span in shard_spans(len(docs.tokens))
        ]

        def count(table: int) -> Tables:
            parts: Iterable[Counts] = (
                count_successors(
                    addresses_of(taps, table, token_field(part.tokens), history),
                    positions,
                    part.tokens[positions],
                    shape,
                )
                for part, history, positions in shards
            )
            if earlier:
                old = rekeyed(earlier.tables.unpack(table), earlier.tables.shape(table), shape)
                parts = chain([old], parts)
            return pack(merge(parts), shape).kept()

        tables = range(len(settings.orders))
        packed = list(progress.track(map_anywhere(count, tables), "Counting", len(tables)))
        # The formula's V leaves out the tokenizer's own markers unless the text has them.
        markers = earlier._reserved if earlier else {tokenizer.unknown, tokenizer.end} - {NO_TOKEN}
        seen = scratch.histogram(scratch.select(docs.tokens, docs.predicted()), len(tokenizer))
        reserved = sorted(marker for marker in markers if not seen[marker])
        return cls(tokenizer, settings, Tables.join(packed), reserved)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        values = dict(stored.settings)
        reserved = sorted(set(range(len(tokenizer))).intersection(values.pop("reserved")))
        settings = Settings(tuple(map(int, values.pop("orders"))), **values)
        tables = Tables.restore(stored.arrays, len(settings.orders))
        tables.check_symbols(len(tokenizer), 64)
        return cls(tokenizer, settings, tables, reserved)

    def stored(self) -> Stored:
        return Stored({**asdict(self.settings), "reserved": self._reserved}, self.tables._asdict())

    def describe(self) -> Mapping[str, Any]:
        settings = {
            name: value for name, value in asdict(self.settings).items() if name != "as_lines"
        }
        return {
            **settings,
            "context": max(self.settings.orders),
            "symbols": self._beam.symbols,
            **self.tables.describe(),
        }

    def log_probs(self, docs: Documents) -> Array:
        return self._score(docs)[0]

    def log_probs_and_hits(self, docs: Documents) -> tuple[Array, Array]:
        logs, peaks = self._score(docs)
        return logs, logs >= peaks

    def peaks(self, docs: Documents) -> Peaks:
        logs, peaks = self._score(docs)
        return Peaks(logs, np.maximum(np.exp(peaks), PEAK_FLOOR))

    def leaders(self, docs: Documents, count: int, floor: float) -> Leaders:
        return self._survey(docs, np.arange(len(docs.tokens)), count, floor)[0]

    def evidence(self, docs: Documents) -> Evidence:
        positions = np.arange(len(docs.tokens))
        return self._evidence(docs, positions, self._survey(docs, positions, 0, 1)[1])

    def lean_log_probs(self, docs: Documents) -> Array:
        return self.log_probs(docs)

    def inspect(self, docs: Documents, positions: Array, count: int, floor: float) -> Inspection:
        leaders, weights = self._survey(docs, positions, count, floor)
        return Inspection(leaders.tokens, leaders.probs, self._evidence(docs, positions, weights))

    def _evidence(self, docs: Documents, positions: Array, weights: Array) -> Evidence:
        field, history, orders = token_field(docs.tokens), docs.history(), self.settings.orders
        counts, totals = np.empty((2, *weights.shape))
        for table in range(len(orders)):
            addresses = addresses_of(self._beam.taps, table, field, history)[positions]
            tallies = self.tables.tallies(table, addresses, docs.tokens[positions])
            counts[:, table], totals[:, table] = tallies
        names, sentences = list(map(context_name, orders)), list(map(count_sentence, orders))
        return Evidence(names, "share", weights, counts, totals, sentences)

    def _survey(
        self, docs: Documents, positions: Array, count: int, floor: float
    ) -> tuple[Leaders, Array]:
        """The likeliest tokens at each position, and the orders' weights."""
        field, history = token_field(docs.tokens), docs.history()

        def read(span: tuple[int, int]) -> tuple[Array, ...]:
            shard, work = frozen(positions[slice(*span)], np.int64), Work.for_beam(self._beam)
            capacity = (
                len(shard) * min(int(1 / floor) + len(self._reserved), len(self.tokenizer)) + 1
            )
            weights = np.empty((len(shard), len(self.settings.orders)))
            scores, pairs, logs = (
                np.empty((len(shard), 2)),
                np.empty(capacity, np.int64),
                np.empty(capacity),
            )
            found = Survey(weights, scores, pairs, logs)
            size = survey(self._beam, field, history, shard, work, math.log(floor), found)
            tokens = pairs[:size] & 0xFFFFFFFF
            probs = np.exp(self._with_reserve(logs[:size], tokens))
            scores = self._with_reserve(scores[:, 0], docs.tokens[shard])
            return *best_of(scores, pairs[:size] >> 32, tokens, probs, count), weights

        parts = map_shards(read, spans(len(positions), _SURVEYED))
        *leaders, weights = map(np.concatenate, zip(*parts, strict=True))
        return Leaders(*leaders), weights

    def _score(self, docs: Documents) -> tuple[Array, Array]:
        logs, peaks = np.empty((2, len(docs.tokens)))
        field, history = token_field(docs.tokens), docs.history()

        def score(span: tuple[int, int]) -> None:
            part, work = slice(*span), Work.for_beam(self._beam)
            blend(self._beam, field, history, span[0], work, logs[part], peaks[part])

        list(map_shards(score, spans(len(logs), _SCORING_SHARD)))
        return self._with_reserve(logs, docs.tokens), peaks + self._log_unreserved

    def start(self) -> TokenState:
        work, vocabulary = Work.for_beam(self._beam), np.arange(len(self.tokenizer))
        log, peak = np.empty((2, 1))
        reach = max(self.settings.orders)
        history = frozen(np.arange(reach + 1), np.int32)

        def predict(context: list[int]) -> Array:
            field = token_field(np.array([*context, 0], np.int32))
            blend(self._beam, field, history, len(context), work, log, peak)
            boosts = work.boosts + work.weights[self._beam.order_zero] * self._beam.base
            return self._with_reserve(log[0] - boosts[0] + boosts, vocabulary)

        return TokenState(predict, reach, len(self.tokenizer))

    @property
    def _log_unreserved(self) -> float:
        return math.log1p(-RESERVED_PROBABILITY * len(self._reserved))

    def _with_reserve(self, logs: Array, tokens: Array) -> Array:
        logs += self._log_unreserved
        for token in self._reserved:
            logs[tokens == token] = math.log(RESERVED_PROBABILITY)
        return logs
