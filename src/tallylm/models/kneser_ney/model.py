"""The `kn` model: interpolated modified Kneser-Ney, or any back-off model from an ARPA file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, frozen, spans
from tallylm._base.errors import require
from tallylm._io import store
from tallylm._runtime.budget import has_disk_for, require_disk
from tallylm.interface import Evidence, ModelKind, Stored, TokenScores, TopK
from tallylm.models.common import TokenState
from tallylm.models.kneser_ney import quantising
from tallylm.models.kneser_ney.arpa_syntax import NEVER
from tallylm.models.kneser_ney.backoff import BackoffModel
from tallylm.models.kneser_ney.block import BLOCK
from tallylm.models.kneser_ney.contexts import ContextNodes
from tallylm.models.kneser_ney.estimation import (
    FALLBACK_DISCOUNTS,
    as_symbols,
    build,
    counted_levels,
    tallies_of,
)
from tallylm.models.kneser_ney.packed import PROB as PACKED_PROB
from tallylm.models.kneser_ney.scoring import LN_10, Store
from tallylm.models.kneser_ney.successors import find_best_other, likeliest_children, spread_block
from tallylm.models.kneser_ney.trie import PROB, Trie
from tallylm.models.options import KneserNeyOptions
from tallylm.tables.ngrams import Level, count_ngrams, estimate_ngrams
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_BYTES_FOR_AN_NGRAM = 48  # on disk at the peak, the model file included


@dataclass(frozen=True, eq=False)
class KneserNeyModel(BackoffModel, ModelKind):
    Options = KneserNeyOptions
    default_tokens: ClassVar[str] = "word"
    default_docs: ClassVar[str] = "line"

    tokenizer: Tokenizer
    ngrams: Store
    large_tallies: Array | None = None
    discounts: Sequence[Sequence[float]] | None = None  # none unless it holds counts
    prune: Sequence[int] = ()
    weights: Sequence[float] = ()  # of the models that were merged into it

    @classmethod
    def imported(cls, tokenizer: Tokenizer, ngrams: Store, weights: Sequence[float] = ()) -> Self:
        """A model with no counts. If it cannot end a sentence, its lines have no end marker."""
        end = np.array([tokenizer.end + 1])
        if isinstance(ngrams, Trie):
            log10 = ngrams.column(0, PROB)[end]
        else:
            log10 = ngrams.values(0, PACKED_PROB, ngrams.ids[end])
        can_end = log10.item() > NEVER or cls(tokenizer, ngrams)._ends_after_a_token()
        return cls(tokenizer.ending_lines(can_end), ngrams, weights=weights)

    def _ends_after_a_token(self) -> bool:
        """A grammar may have </s> only in its longer n-grams."""
        size = len(self.tokenizer)
        pairs = np.column_stack([np.arange(size), np.full(size, self.tokenizer.end)])
        tokens, offsets = pairs.astype(np.int32).ravel(), 2 * np.arange(size + 1)
        logs = self.log_probs(Documents(tokens, offsets, np.ones(size, np.int64)))
        return bool(logs[1::2].max() > NEVER * LN_10 / 2)  # back-offs move it a little

    @classmethod
    def fit(cls, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0, **options: Any) -> Self:
        return cls._from_text(docs, tokenizer, KneserNeyOptions(**options).thresholds, None)

    @classmethod
    def _from_text(
        cls, docs: Documents, tokenizer: Tokenizer, prune: list[int], earlier: list[Level] | None
    ) -> Self:
        order, known = len(prune), sum(len(level.keys) for level in earlier or ())
        if not has_disk_for(_BYTES_FOR_AN_NGRAM * (known + order * len(docs.tokens))):
            ngrams = known + estimate_ngrams(docs, order)
            size = _BYTES_FOR_AN_NGRAM * ngrams + 4 * len(docs.tokens)
            require_disk(size, f"counting about {ngrams:,} n-grams")
        levels = count_ngrams(as_symbols(docs, tokenizer), len(tokenizer) + 1, order, earlier)
        steps = iter(progress.track(range(1), "Estimating"))
        next(steps)
        kept = np.ones(len(tokenizer) + 1, np.bool_)
        if prune[0]:
            tokenizer, kept[1:] = tokenizer.keeping(levels[0].tallies[1:] > prune[0])
        built = build(levels, prune, kept)
        next(steps, None)
        return cls(tokenizer, built.trie, built.large_tallies, built.discounts, prune)

    def check_updatable(self) -> None:
        source = "a model from an ARPA file, or a merged, shrunk or order-limited one,"
        require(self.discounts, f"{source} has no counts to update; fit it again")
        require(not any(self.prune), "a pruned model lacks the counts to update; fit it again")

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0) -> Self:
        assert self.large_tallies is not None
        earlier = counted_levels(self.trie, self.large_tallies)
        return self._from_text(docs, tokenizer, list(self.prune), earlier)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        settings, symbols = stored.settings, len(tokenizer) + 1
        weights = list(map(float, settings.get("weights", ())))
        if "records" in stored.arrays:
            return cls.imported(tokenizer, quantising.restore(stored.arrays, symbols), weights)
        trie = Trie.restore(stored.arrays, symbols)
        if not settings["discounts"]:
            return cls.imported(tokenizer, trie, weights)
        discounts = np.array(settings["discounts"], float).reshape(len(trie.layout), -1).tolist()
        prune = list(map(store.count, settings["prune"]))
        if len(prune) != len(discounts):
            raise ValueError("the settings do not match the order")
        large = frozen(stored.arrays["large_tallies"], np.uint32).ravel()
        return cls(tokenizer, trie, large, discounts, prune)

    def stored(self) -> Stored:
        settings = {"discounts": self.discounts, "prune": self.prune, "weights": self.weights}
        if not isinstance(self.ngrams, Trie):
            return Stored(settings, quantising.arrays_of(self.ngrams))
        tallies = {} if self.large_tallies is None else {"large_tallies": self.large_tallies}
        return Stored(settings, self.ngrams._asdict() | tallies)

    def closed_trie(self) -> Trie:
        return self.trie if self.discounts else super().closed_trie()

    def tallies(self) -> Iterable[Array] | None:
        return None if self.large_tallies is None else tallies_of(self.trie, self.large_tallies)

    def up_to(self, order: int) -> Self:
        if order >= self.order:
            return self
        return self.imported(self.tokenizer, self.trie.up_to(order), self.weights)

    def describe(self) -> Mapping[str, Any]:
        sizes = self.ngrams.sizes
        facts: dict[str, Any] = {"order": self.order, "context": self.order - 1, "ngrams": sizes}
        if self.weights:
            facts["weights"] = list(self.weights)
        if not isinstance(self.ngrams, Trie):
            facts["bits"] = self.ngrams.levels[-1].prob.bits
        if self.discounts:
            numbered = enumerate(self.discounts, 1)
            facts["prune"] = self.prune
            facts["discounts"] = {str(order): list(values) for order, values in numbered}
            facts["fallback_orders"] = [
                int(order)
                for order, d in facts["discounts"].items()
                if tuple(d) == FALLBACK_DISCOUNTS
            ]
        return facts | {"contexts": sum(sizes[:-1]), "transitions": sum(sizes)}

    @cached_property
    def _likeliest(self) -> Array:
        return likeliest_children(self.trie)

    def score_tokens(self, docs: Documents, top_k: TopK | None = None) -> TokenScores:
        if top_k is None:
            logs, best_other = self._score_with_best(docs, 1.0)
            return TokenScores(logs, best_other <= logs)
        if top_k.k == 1 and not top_k.needs_tokens:
            logs, best = self._score_with_best(docs, top_k.min_prob)
            return TokenScores(logs, top_probs=np.exp(best)[:, None]).at(top_k.positions)
        contexts = ContextNodes(self.trie, docs, self._lead)
        rows, symbols = contexts.candidates(top_k.k, top_k.min_prob)
        candidates = rows, symbols - 1, contexts.parts(rows, symbols).sum(axis=1)
        scores = TokenScores.from_candidates(self.log_probs(docs), *candidates, top_k.k)
        return scores.at(top_k.positions)

    def evidence(self, docs: Documents, top_k: TopK) -> Evidence:
        contexts = ContextNodes(self.trie, docs, self._lead)
        return contexts.evidence(top_k.positions_in(docs), self.tallies())

    def _score_with_best(self, docs: Documents, min_prob: float) -> tuple[Array, Array]:
        """Two logs for each token: its score, and the likeliest token's or that of `min_prob`.

        At a `min_prob` of 1 the search stops at any token that is likelier than the true one.
        """
        logs, best = np.empty((2, len(docs.tokens)))
        block = self.trie.new_block()
        for start, stop in spans(len(logs), BLOCK - self.order):
            first = self._score(self.trie, docs, start, block, logs[start:stop]) - (stop - start)
            find_best_other(
                self.trie, self._likeliest, block, first, math.log10(min_prob), best[start:stop]
            )
        best[docs.offsets[:-1][docs.lengths > 0]] = float(self._unigrams.max()) * LN_10
        return logs, best

    @cached_property
    def _unigrams(self) -> Array:
        return frozen(self.trie.column(0, PROB)[1:], np.float32)

    def start(self) -> TokenState:
        block = self.trie.new_block()

        def predict(context: list[int]) -> Array:
            self._read_context(self.trie, context, block)
            logs = np.empty(len(self.tokenizer))
            spread_block(self.trie, block, len(context) - 1, self._unigrams, logs)
            return logs

        return TokenState(predict, self.order, len(self.tokenizer))
