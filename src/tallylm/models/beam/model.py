"""EntropyBeam: a product of n-gram distributions, each weighted by how decided it is."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import chain
from typing import Any, Self

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, frozen, spans
from tallylm._runtime import scratch
from tallylm._runtime.parallel import map_anywhere, map_shards
from tallylm.interface import Evidence, ModelKind, Stored, TokenScores, TopK
from tallylm.models.beam.formula import Beam, BeamWorkspace, Survey, blend, survey
from tallylm.models.common import TokenState, context_name, count_sentence
from tallylm.models.options import BeamOptions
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
from tallylm.tables.packed import Tables
from tallylm.tables.packing import pack
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

RESERVED_PROBABILITY = 1e-9  # for each token outside the model's symbols
_SCORING_SHARD, _SURVEYED = 1 << 14, 1 << 12


class BeamModel(ModelKind):
    Options = BeamOptions
    reveals_text = True
    scores_sparsely = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: BeamOptions,
        as_lines: bool,  # the text was separate strings with no newline, and each was given one
        tables: Tables,
        reserved: list[int],  # the markers that the text lacked
    ) -> None:
        self.tokenizer, self.options, self.tables = tokenizer, options, tables
        self._as_lines, self._reserved, self._orders = as_lines, reserved, options.order_tuple
        self._beam = Beam.of(options, tables, len(tokenizer), len(reserved))

    @classmethod
    def fit(cls, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0, **options: Any) -> Self:
        # `score` ends each string with a newline, which must not be left all but impossible.
        as_lines = len(docs) > 1 and tokenizer.unit == "stream"
        as_lines &= not any(tokenizer.end in chunk for chunk in scratch.chunks(docs.tokens))
        return cls._counted(docs, tokenizer, BeamOptions(**options), as_lines, None)

    def check_updatable(self) -> None:
        pass

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0) -> Self:
        return self._counted(docs, tokenizer, self.options, self._as_lines, self)

    @classmethod
    def _counted(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        options: BeamOptions,
        as_lines: bool,
        earlier: "BeamModel | None",
    ) -> Self:
        docs = docs.as_lines(tokenizer.end) if as_lines else docs
        orders = options.order_tuple
        taps = Taps.of([ngram(order) for order in orders])
        shape = KeyShape.for_symbols(len(tokenizer))
        sections = (docs.section(*span, max(orders)) for span in shard_spans(len(docs.tokens)))
        shards = [
            (part, scratch.keep(part.history()), scratch.keep(np.flatnonzero(part.predicted())))
            for part in sections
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

        tables = range(len(orders))
        packed = list(progress.track(map_anywhere(count, tables), "Counting", len(tables)))
        # The formula's V leaves out the tokenizer's markers unless the text has them.
        markers = earlier._reserved if earlier else {tokenizer.unknown, tokenizer.end} - {NO_TOKEN}
        seen = scratch.histogram(scratch.select(docs.tokens, docs.predicted()), len(tokenizer))
        reserved = sorted(marker for marker in markers if not seen[marker])
        return cls(tokenizer, options, as_lines, Tables.join(packed), reserved)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        values = dict(stored.settings)
        reserved = sorted(set(range(len(tokenizer))).intersection(values.pop("reserved")))
        as_lines = bool(values.pop("as_lines"))
        options = BeamOptions(**values)
        tables = Tables.restore(stored.arrays, len(options.order_tuple))
        tables.check_symbols(len(tokenizer), 64)
        return cls(tokenizer, options, as_lines, tables, reserved)

    @property
    def _settings(self) -> dict[str, Any]:
        numbers = {name: float(n) for name, n in asdict(self.options).items() if name != "orders"}
        return {"orders": self._orders, **numbers}

    def stored(self) -> Stored:
        settings = self._settings | {"as_lines": self._as_lines, "reserved": self._reserved}
        return Stored(settings, self.tables._asdict())

    def describe(self) -> Mapping[str, Any]:
        sizes = {"context": max(self._orders), "symbols": self._beam.symbols}
        return {**self._settings, **sizes, **self.tables.describe()}

    def log_probs(self, docs: Documents) -> Array:
        return self._score(docs)[0]

    def score_tokens(self, docs: Documents, top_k: TopK | None = None) -> TokenScores:
        if top_k is None:
            logs, max_logs = self._score(docs)
            return TokenScores(logs, logs >= max_logs)
        if top_k.k and (top_k.k > 1 or top_k.needs_tokens):
            return self._survey(docs, top_k.positions_in(docs), top_k.k, top_k.min_prob)[0]
        logs, max_logs = self._score(docs)
        return TokenScores(logs, top_probs=np.exp(max_logs[:, None][:, : top_k.k])).at(
            top_k.positions
        )

    def evidence(self, docs: Documents, top_k: TopK) -> Evidence:
        positions = top_k.positions_in(docs)
        scores, weights = self._survey(docs, positions, top_k.k, top_k.min_prob)
        field, history, orders = token_field(docs.tokens), docs.history(), self._orders
        counts, totals = np.empty((2, *weights.shape))
        for table in range(len(orders)):
            addresses = addresses_of(self._beam.taps, table, field, history)[positions]
            tallies = self.tables.tallies(table, addresses, docs.tokens[positions])
            counts[:, table], totals[:, table] = tallies
        names, sentences = list(map(context_name, orders)), list(map(count_sentence, orders))
        return Evidence(names, "share", weights, counts, totals, sentences, top_k=scores)

    def _survey(
        self, docs: Documents, positions: Array, k: int, min_prob: float
    ) -> tuple[TokenScores, Array]:
        """The likeliest tokens at each position, and the orders' weights there."""
        field, history = token_field(docs.tokens), docs.history()
        weights = np.empty((len(positions), len(self._orders)))
        most_listed = min(int(1 / min_prob) + len(self._reserved), len(self.tokenizer))

        def read(span: tuple[int, int]) -> TokenScores:
            shard, work = (
                frozen(positions[slice(*span)], np.int64),
                BeamWorkspace.for_beam(self._beam),
            )
            capacity = len(shard) * most_listed + 1
            scores, logs = np.empty((len(shard), 2)), np.empty(capacity)
            found = Survey(weights[slice(*span)], scores, np.empty(capacity, np.int64), logs)
            size = survey(self._beam, field, history, shard, work, math.log(min_prob), found)
            rows, tokens = np.divmod(found.pairs[:size], 1 << 32)
            probs = np.exp(self._with_reserve(logs[:size], tokens))
            log_probs = self._with_reserve(scores[:, 0], docs.tokens[shard])
            return TokenScores.from_candidates(log_probs, rows, tokens, probs, k)

        shards = list(spans(len(positions), _SURVEYED)) or [(0, 0)]
        return TokenScores.join(map_shards(read, shards)), weights

    def _score(self, docs: Documents) -> tuple[Array, Array]:
        logs, max_logs = np.empty((2, len(docs.tokens)))
        field, history = token_field(docs.tokens), docs.history()

        def score(span: tuple[int, int]) -> None:
            part, work = slice(*span), BeamWorkspace.for_beam(self._beam)
            blend(self._beam, field, history, span[0], work, logs[part], max_logs[part])

        list(map_shards(score, spans(len(logs), _SCORING_SHARD)))
        return self._with_reserve(logs, docs.tokens), max_logs + self._log_unreserved

    def start(self) -> TokenState:
        work, vocabulary = BeamWorkspace.for_beam(self._beam), np.arange(len(self.tokenizer))
        log, max_log = np.empty((2, 1))
        reach = max(self._orders)
        history = frozen(np.arange(reach + 1), np.int32)

        def predict(context: list[int]) -> Array:
            field = token_field(np.array([*context, 0], np.int32))
            blend(self._beam, field, history, len(context), work, log, max_log)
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
