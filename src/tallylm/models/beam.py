"""EntropyBeam: a product of n-gram distributions, each weighted by how decided it is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tallylm import progress
from tallylm.arrays import Array, frozen, spans
from tallylm.errors import require
from tallylm.interface import Stored
from tallylm.kernels.jit import int64, kernel
from tallylm.kernels.memory import read, write
from tallylm.models.states import TokenState
from tallylm.parallel import map_shards
from tallylm.tables.addresses import Taps, addresses_of, fill_addresses, ngram, token_field
from tallylm.tables.counts import SHARD_TOKENS, KeyShape, count_successors, merge, rekeyed
from tallylm.tables.packed import Tables, cursor_of, find_rows, pack, symbol_at, total_at
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

MAX_ORDER = 256
RESERVED_PROBABILITY = 1e-9  # for each token outside the model's symbols
_LOOKUPS = 256
_SCORING_SHARD = 1 << 14


@dataclass(frozen=True)
class Settings:
    orders: tuple[int, ...]
    alpha: float
    tau: float
    min_count: float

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


class _Beam(NamedTuple):
    """The model as the kernel takes it."""

    taps: Taps
    tables: Tables
    symbols: int
    alpha: float
    tau: float
    min_count: float


class _Work(NamedTuple):
    addresses: Array
    rows: Array
    open_rows: Array
    weights: Array
    boosts: Array  # each token's log score above that of a token that no order has seen
    boosted: Array


class BeamModel:
    default_tokens = "char"
    default_docs = "file"

    def __init__(
        self, tokenizer: Tokenizer, settings: Settings, tables: Tables, reserved: Sequence[int]
    ) -> None:
        self.tokenizer, self.settings, self.tables = tokenizer, settings, tables
        self._reserved = list(reserved)
        self._beam = _Beam(
            Taps.of([ngram(order) for order in settings.orders]),
            tables,
            len(tokenizer) - len(reserved),
            float(settings.alpha),
            float(settings.tau),
            float(settings.min_count),
        )

    @classmethod
    def fit(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        *,
        seed: int = 0,
        orders: Sequence[int] = (0, 1, 2, 3, 4, 6, 8, 12, 16),
        alpha: float = 0.05,
        tau: float = 0.10,
        min_count: float = 1.0,
    ) -> Self:
        settings = Settings(tuple(map(int, orders)), alpha, tau, min_count)
        return cls._counted(docs, tokenizer, settings, None)

    def check_updatable(self) -> None:
        pass

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0) -> Self:
        return self._counted(docs, tokenizer, self.settings, self)

    @classmethod
    def _counted(
        cls, docs: Documents, tokenizer: Tokenizer, settings: Settings, earlier: "BeamModel | None"
    ) -> Self:
        taps = Taps.of([ngram(order) for order in settings.orders])
        shape = KeyShape.for_symbols(len(tokenizer))
        sections = [
            docs.section(start, stop, max(settings.orders))
            for start, stop in spans(len(docs.tokens), SHARD_TOKENS)
        ]
        shards = [(part, part.history(), np.flatnonzero(part.predicted())) for part in sections]

        def count(table: int) -> Tables:
            parts = (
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
                return pack(merge([old, *parts]), shape)
            return pack(merge(parts), shape)

        tables = range(len(settings.orders))
        packed = list(progress.track(map_shards(count, tables), "Counting", len(tables)))
        # The formula's V leaves out the tokenizer's own markers unless the text has them.
        markers = earlier._reserved if earlier else {tokenizer.unknown, tokenizer.end} - {NO_TOKEN}
        seen = docs.tokens[docs.predicted()]
        reserved = sorted(marker for marker in markers if marker not in seen)
        return cls(tokenizer, settings, Tables.join(packed), reserved)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        values = dict(stored.settings)
        reserved = sorted(set(range(len(tokenizer))).intersection(values.pop("reserved")))
        settings = Settings(tuple(map(int, values.pop("orders"))), **values)
        return cls(
            tokenizer, settings, Tables.restore(stored.arrays, len(settings.orders)), reserved
        )

    def stored(self) -> Stored:
        return Stored({**asdict(self.settings), "reserved": self._reserved}, self.tables._asdict())

    def describe(self) -> Mapping[str, Any]:
        return {**asdict(self.settings), "symbols": self._beam.symbols, **self.tables.describe()}

    def log_probs(self, docs: Documents) -> Array:
        return self.log_probs_and_hits(docs)[0]

    def log_probs_and_hits(self, docs: Documents) -> tuple[Array, Array]:
        size = len(docs.tokens)
        logs, hits = np.empty(size), np.empty(size, np.bool_)
        field, history = token_field(docs.tokens), docs.history()

        def score(span: tuple[int, int]) -> None:
            part = slice(*span)
            _blend(self._beam, field, history, span[0], self._work(), logs[part], hits[part])

        list(map_shards(score, spans(size, _SCORING_SHARD)))
        hits[np.isin(docs.tokens, self._reserved)] = False
        return self._with_reserve(logs, docs.tokens), hits

    def start(self) -> TokenState:
        work, vocabulary = self._work(), np.arange(len(self.tokenizer))
        log, hit = np.empty(1), np.empty(1, np.bool_)
        reach = max(self.settings.orders)
        history = frozen(np.arange(reach + 1), np.int32)

        def predict(context: list[int]) -> Array:
            field = token_field(np.array([*context, 0], np.int32))
            _blend(self._beam, field, history, len(context), work, log, hit)
            return self._with_reserve(log[0] - work.boosts[0] + work.boosts, vocabulary)

        return TokenState(predict, reach, len(self.tokenizer))

    def _with_reserve(self, logs: Array, tokens: Array) -> Array:
        logs += math.log1p(-RESERVED_PROBABILITY * len(self._reserved))
        for token in self._reserved:
            logs[tokens == token] = math.log(RESERVED_PROBABILITY)
        return logs

    def _work(self) -> _Work:
        orders, size = len(self.settings.orders), len(self.tokenizer)
        return _Work(
            np.empty(_LOOKUPS, np.uint64),
            np.empty((orders, _LOOKUPS, 2), np.int64),
            np.empty((_LOOKUPS, 2), np.int64),
            np.empty(orders),
            np.zeros(size),
            np.zeros(size + 1, np.int64),
        )


@kernel
def _blend(
    beam: _Beam, field: Array, history: Array, start: int, work: _Work, logs: Array, hits: Array
) -> None:
    """Score the tokens from `start` on, and leave the last place's boosts in `work`.

    Only symbols that some order has seen differ from the rest, so the cost follows the rows'
    widths and not the vocabulary's size.
    """
    tables, alpha, boosts, boosted = beam.tables, beam.alpha, work.boosts, work.boosted
    orders, log_symbols = len(work.weights), np.log(max(beam.symbols, 2))
    for block in range(0, len(logs), _LOOKUPS):
        addresses = work.addresses[: min(_LOOKUPS, len(logs) - block)]
        for order in range(orders):
            fill_addresses(beam.taps, order, field, history, start + block, addresses)
            find_rows(tables, order, addresses, work.rows[order], work.open_rows)
        for i in range(len(addresses)):
            highest = 0.0
            for order in range(orders):
                cursor = cursor_of(tables, order)
                first, last = work.rows[order, i, 0], work.rows[order, i, 1]
                total = int64(0)
                weighted = (beam.symbols - (last - first)) * alpha * np.log(alpha)
                for entry in range(first, last):
                    before, total = total, total_at(tables.entries, cursor, entry)
                    weighted += (total - before + alpha) * np.log(total - before + alpha)
                mass = total + alpha * beam.symbols
                concentration = 1 - (np.log(mass) - weighted / mass) / log_symbols
                work.weights[order] = concentration * (1 - np.exp(-total / beam.min_count))
                highest = max(highest, work.weights[order])
            softmax = 0.0
            for order in range(orders):
                work.weights[order] = np.exp((work.weights[order] - highest) / beam.tau)
                softmax += work.weights[order]

            for k in range(boosted[0]):
                boosts[boosted[k + 1]] = 0.0
            count = 0
            for order in range(orders):
                cursor, weight = cursor_of(tables, order), work.weights[order] / softmax
                total = int64(0)
                for entry in range(work.rows[order, i, 0], work.rows[order, i, 1]):
                    before, total = total, total_at(tables.entries, cursor, entry)
                    symbol = min(symbol_at(tables.entries, cursor, entry), len(boosts) - 1)
                    boost = weight * np.log(1 + (total - before) / alpha)
                    if boost > 0:
                        if read(boosts, symbol) == 0:
                            count += 1
                            write(boosted, count, symbol)
                        write(boosts, symbol, read(boosts, symbol) + boost)
            boosted[0] = count
            normaliser, best = float(beam.symbols - count), 0.0
            for k in range(count):
                normaliser += np.exp(boosts[boosted[k + 1]])
                best = max(best, boosts[boosted[k + 1]])
            own = boosts[field[0, start + block + i]]
            logs[block + i] = own - np.log(normaliser)
            hits[block + i] = own == best
