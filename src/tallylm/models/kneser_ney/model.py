"""The `kn` model: interpolated modified Kneser-Ney, or any back-off model from an ARPA file.

Scores come from the kernels in `scoring`. Top-k lists and `explain`'s evidence come from
`_ContextNodes`, which walks the same trie with NumPy.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, ClassVar, Self

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, frozen, offsets_of, ranges, spans, sums_between
from tallylm._base.errors import require
from tallylm._io import store
from tallylm._runtime.budget import has_disk_for, require_disk
from tallylm._runtime.parallel import map_shards
from tallylm.interface import Evidence, ModelKind, Stored, TokenScores, TopK
from tallylm.models.common import TokenState, context_name, count_sentence
from tallylm.models.kneser_ney.arpa_reader import with_every_suffix
from tallylm.models.kneser_ney.arpa_writer import write_arpa
from tallylm.models.kneser_ney.estimation import (
    FALLBACK_DISCOUNTS,
    as_symbols,
    build,
    counted_levels,
    tallies_of,
)
from tallylm.models.kneser_ney.scoring import (
    BLOCK,
    LN_10,
    ScoringBlock,
    find_best_other,
    likeliest_children,
    score_tokens,
    spread_block,
)
from tallylm.models.kneser_ney.trie import (
    BACKOFF,
    CHILDREN,
    NO_NODE,
    PROB,
    START,
    SYMBOL,
    Trie,
    children_of,
)
from tallylm.models.options import KneserNeyOptions
from tallylm.tables.ngrams import SYMBOL_MASK, Level, count_ngrams, estimate_ngrams
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

_SHARD = 1 << 17
_BYTES_FOR_AN_NGRAM = 48  # on disk at the peak, the model file included


@dataclass(frozen=True, eq=False)
class KneserNeyModel(ModelKind):
    Options = KneserNeyOptions
    default_tokens: ClassVar[str] = "word"
    default_docs: ClassVar[str] = "line"
    reveals_text = True
    writes_arpa = True

    tokenizer: Tokenizer
    trie: Trie
    large_tallies: Array | None = None
    discounts: Sequence[Sequence[float]] | None = None  # none for a model from an ARPA file
    prune: Sequence[int] = ()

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
        require(self.discounts, "a model from an ARPA file has no counts to update; fit it again")
        require(not any(self.prune), "a pruned model lacks the counts to update; fit it again")

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0) -> Self:
        assert self.large_tallies is not None
        earlier = counted_levels(self.trie, self.large_tallies)
        return self._from_text(docs, tokenizer, list(self.prune), earlier)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        trie, settings = Trie.restore(stored.arrays, len(tokenizer) + 1), stored.settings
        if not settings["discounts"]:
            return cls(tokenizer, trie)
        discounts = np.array(settings["discounts"], float).reshape(len(trie.layout), -1).tolist()
        prune = list(map(store.count, settings["prune"]))
        if len(prune) != len(discounts):
            raise ValueError("the settings do not match the order")
        large = frozen(stored.arrays["large_tallies"], np.uint32).ravel()
        return cls(tokenizer, trie, large, discounts, prune)

    def stored(self) -> Stored:
        tallies = {} if self.large_tallies is None else {"large_tallies": self.large_tallies}
        return Stored(
            {"discounts": self.discounts, "prune": self.prune}, self.trie._asdict() | tallies
        )

    def write_arpa(self, file: BinaryIO) -> None:
        write_arpa(
            self.trie if self.discounts else with_every_suffix(self.trie), self.tokenizer, file
        )

    @property
    def order(self) -> int:
        return len(self.trie.layout)

    def describe(self) -> Mapping[str, Any]:
        facts: dict[str, Any] = {
            "order": self.order,
            "context": self.order - 1,
            "ngrams": self.trie.sizes,
        }
        if self.discounts:
            numbered = enumerate(self.discounts, 1)
            facts["prune"] = self.prune
            facts["discounts"] = {str(order): list(values) for order, values in numbered}
            facts["fallback_orders"] = [
                int(order)
                for order, d in facts["discounts"].items()
                if tuple(d) == FALLBACK_DISCOUNTS
            ]
        return facts | {"contexts": sum(self.trie.sizes[:-1]), "transitions": sum(self.trie.sizes)}

    @property
    def _lead(self) -> int:
        return NO_TOKEN if self.tokenizer.unit == "stream" else self.tokenizer.end

    def _score(self, docs: Documents, start: int, block: ScoringBlock, logs: Array) -> int:
        offsets = docs.offsets[np.searchsorted(docs.offsets, start - self.order) :]
        return score_tokens(self.trie, docs.tokens, offsets, self._lead, start, block, logs)

    def log_probs(self, docs: Documents) -> Array:
        logs = np.empty(len(docs.tokens))
        if len(logs) <= _SHARD:
            block = ScoringBlock.for_trie(self.trie)
            score_tokens(self.trie, docs.tokens, docs.offsets, self._lead, 0, block, logs)
            return logs

        def score(span: tuple[int, int]) -> None:
            self._score(docs, span[0], ScoringBlock.for_trie(self.trie), logs[slice(*span)])

        list(map_shards(score, spans(len(logs), _SHARD)))
        return logs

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
        contexts = _ContextNodes(self.trie, docs, self._lead)
        rows, symbols = contexts.candidates(top_k.k, top_k.min_prob)
        candidates = rows, symbols - 1, contexts.parts(rows, symbols).sum(axis=1)
        scores = TokenScores.from_candidates(self.log_probs(docs), *candidates, top_k.k)
        return scores.at(top_k.positions)

    def evidence(self, docs: Documents, top_k: TopK) -> Evidence:
        large = self.large_tallies
        counted = None if large is None else tallies_of(self.trie, large)
        return _ContextNodes(self.trie, docs, self._lead).evidence(
            top_k.positions_in(docs), counted
        )

    def _score_with_best(self, docs: Documents, min_prob: float) -> tuple[Array, Array]:
        """Two logs for each token: its score, and the likeliest token's or that of `min_prob`.

        At a `min_prob` of 1 the search stops at any token that is likelier than the true one.
        """
        logs, best = np.empty((2, len(docs.tokens)))
        block = ScoringBlock.for_trie(self.trie)
        for start, stop in spans(len(logs), BLOCK - self.order):
            first = self._score(docs, start, block, logs[start:stop]) - (stop - start)
            find_best_other(
                self.trie, self._likeliest, block, first, math.log10(min_prob), best[start:stop]
            )
        best[docs.offsets[:-1][docs.lengths > 0]] = float(self._unigrams.max()) * LN_10
        return logs, best

    @cached_property
    def _unigrams(self) -> Array:
        return frozen(self.trie.column(0, PROB)[1:], np.float32)

    def start(self) -> TokenState:
        block = ScoringBlock.for_trie(self.trie)

        def predict(context: list[int]) -> Array:
            # With one token more than the order reads, a cut context cannot seem to start at <s>.
            tokens, offsets = frozen(context, np.int32), frozen([0, len(context)], np.int64)
            score_tokens(self.trie, tokens, offsets, self._lead, 0, block, np.empty(len(context)))
            logs = np.empty(len(self.tokenizer))
            spread_block(self.trie, block, len(context) - 1, self._unigrams, logs)
            return logs

        return TokenState(predict, self.order, len(self.tokenizer))


class _ContextNodes:
    """The node of each length that ends before each position. The empty context is node 0."""

    def __init__(self, trie: Trie, docs: Documents, lead: int) -> None:
        self._trie, self.symbols, opens = trie, docs.tokens + 1, docs.history() == 0
        read = np.where(opens & (docs.tokens == lead), START, self.symbols)
        self._nodes = [np.zeros(len(read), np.int32)]
        for level in range(len(trie.layout) - 1):
            ending = self._children(level, np.arange(len(read)), read)
            self._nodes.append(np.where(opens, NO_NODE, np.roll(ending, 1)))

    def _children(self, level: int, positions: Array, symbols: Array) -> Array:
        parents = self._nodes[level][positions]
        return children_of(self._trie, level, parents, symbols) if level else symbols

    def _rows(self, level: int) -> tuple[Array, Array, Array]:
        """The distinct rows as starts and widths, and which one each position has."""
        if not level:
            return np.array([START + 1]), np.array([self._trie.sizes[0] - 1]), self._nodes[0]
        nodes, which = np.unique(self._nodes[level], return_inverse=True)
        firsts = self._trie.column(level - 1, CHILDREN)
        starts, stops = firsts[nodes].astype(np.int64), firsts[nodes + 1]
        return starts, np.where(nodes == NO_NODE, 0, stops - starts), which

    def _column(self, level: int, column: int, nodes: Array, missing: Array | float) -> Array:
        """As plain numbers."""
        values, known = np.broadcast_to(missing, len(nodes)).astype(np.float64), nodes != NO_NODE
        values[known] = 10.0 ** self._trie.column(level, column)[nodes[known]].astype(np.float64)
        return values

    def parts(self, positions: Array, symbols: Array) -> Array:
        """`[positions, orders]`: what each order adds to the symbol's probability."""
        parts = np.zeros((len(positions), len(self._nodes)))
        for level, contexts in enumerate(self._nodes):
            if level:
                parts *= self._column(level - 1, BACKOFF, contexts[positions], 1)[:, None]
            lower, nodes = parts.sum(axis=1), self._children(level, positions, symbols)
            probs = self._column(level, PROB, nodes, lower)
            parts[probs < lower] = 0  # an imported model need not be interpolated
            parts[:, level] = probs - parts.sum(axis=1)
        return parts

    def candidates(self, count: int, min_prob: float) -> tuple[Array, Array]:
        """Positions, each with its rows' likeliest symbols, among which the best must be."""
        found = []
        for level in range(len(self._nodes)):
            starts, widths, which = self._rows(level)
            nodes, probs = ranges(starts, widths), self._trie.column(level, PROB)
            likely = probs[nodes] >= np.log10(min_prob)
            nodes, rows = nodes[likely], np.repeat(np.arange(len(widths)), widths)[likely]
            nodes, widths = (
                nodes[np.lexsort((-probs[nodes], rows))],
                np.bincount(rows, None, len(widths)),
            )
            sizes = np.minimum(widths, count)
            best = nodes[ranges(offsets_of(widths)[which], sizes[which])]
            symbols = self._trie.column(level, SYMBOL)[best] & SYMBOL_MASK
            found.append(np.repeat(np.arange(len(which)), sizes[which]) << 32 | symbols)
        pairs = np.sort(np.concatenate(found))  # `unique` would hash them, which is slower
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        pairs = pairs[(pairs & SYMBOL_MASK > START) & (pairs & SYMBOL_MASK < self._trie.sizes[0])]
        return pairs >> 32, pairs & SYMBOL_MASK

    def evidence(self, positions: Array, counted: Iterable[Array] | None) -> Evidence:
        symbols, levels = self.symbols[positions], range(len(self._nodes))
        parts = self.parts(positions, symbols)
        shares = parts / np.maximum(parts.sum(axis=1, keepdims=True), 1e-300)
        evidence = Evidence(list(map(context_name, levels)), "share", shares, backs_off=True)
        if counted is None:
            entries = [f"Its entry for {{token}} after {{1-{level}}}" for level in levels[1:]]
            return evidence._replace(sentences=["Its entry for {token} alone", *entries])
        counts, totals = np.zeros((2, *parts.shape))
        for level, tallies in enumerate(counted):
            nodes = self._children(level, positions, symbols)
            starts, widths, which = self._rows(level)
            counts[nodes != NO_NODE, level] = tallies[nodes[nodes != NO_NODE]]
            sums = sums_between(tallies[ranges(starts, widths)], offsets_of(widths), np.int64)
            totals[:, level] = sums[which[positions]]
        sentences = list(map(count_sentence, levels))
        return evidence._replace(counts=counts, totals=totals, sentences=sentences)
