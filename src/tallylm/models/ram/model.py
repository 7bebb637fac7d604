"""The `ram` model behind the common interface."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, spans, under
from tallylm._base.errors import require
from tallylm._io import store
from tallylm._runtime.parallel import map_shards, thread_count
from tallylm.interface import Evidence, ModelKind, Stored, TokenScores, TopK
from tallylm.models.options import RamOptions
from tallylm.models.ram.adaptation import RamAdaptation
from tallylm.models.ram.attribution import attribution, evidence_of
from tallylm.models.ram.batch import Reader, Sought, likely_in_mean, score_sections, score_span
from tallylm.models.ram.counting import Text
from tallylm.models.ram.efforts import Plan, choose_plan
from tallylm.models.ram.features import HORIZON, ContextFeatures
from tallylm.models.ram.fitting import fit_members, update_members
from tallylm.models.ram.forest import ForestState
from tallylm.models.ram.member import Member
from tallylm.models.ram.memory import BYTES_FOR_A_WORD, least_counts, require_resources
from tallylm.models.ram.paths import floored_log
from tallylm.models.ram.search import RamProblem
from tallylm.models.ram.short import MOST_TOKENS, ShortReaders
from tallylm.models.ram.state import RamState
from tallylm.models.ram.text_index import TextIndex
from tallylm.models.ram.wiring import Wiring
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_SECTION = 1 << 20  # tokens whose features are held at once
_LEAN_SECTION = 100_000
_SHARD, _LARGEST_SHARD, _EXPLAINED = 1 << 13, 1 << 15, 160

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class RamModel(ModelKind):
    Options = RamOptions
    default_tokens: ClassVar[str] = "char+byte"
    bytes_for_a_word: ClassVar[int] = BYTES_FOR_A_WORD
    reveals_text = True
    scores_sparsely = True
    searchable = True

    tokenizer: Tokenizer
    wiring: Wiring
    members: Sequence[Member]
    held_out: Mapping[str, float] | None
    pruned: Mapping[str, int]  # by neuron, the least count of an address that it kept
    recency: bool = True

    @classmethod
    def fit(cls, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0, **options: Any) -> Self:
        return cls(tokenizer, *fit_members(*_planned(docs, tokenizer, RamOptions(**options)), seed))

    @classmethod
    def wiring_problem(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        *,
        seed: int,
        from_random: bool,
        device: str | None,
        **options: Any,
    ) -> RamProblem:
        require(device is None, "--device is for bit-clusters alone")
        chosen, rng = RamOptions(**options), np.random.default_rng(seed)
        return RamProblem(*_planned(docs, tokenizer, chosen), rng, from_random, chosen.effort)

    def check_updatable(self) -> None:
        if self.pruned:
            progress.warn("This model was pruned, and the counts that it dropped stay dropped.")

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0) -> Self:
        require_resources(docs, tokenizer, len(self.members) > 1)
        fitted = update_members(self.wiring, self.members, docs, tokenizer, seed)
        return type(self)(
            tokenizer, *fitted._replace(pruned=least_counts([self.pruned, fitted.pruned]))
        )

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        wiring, parts = Wiring.restore(stored.settings["wiring"]), [stored.arrays]
        while more := under(f"{len(parts)}.", stored.arrays):
            parts.append(more)
        index = TextIndex.restore(under("index.", stored.arrays), wiring.matches, len(tokenizer))
        members = [Member.restore(arrays, wiring, len(tokenizer), index) for arrays in parts]
        return cls(
            tokenizer,
            wiring,
            members,
            stored.settings["held_out"],
            {name: store.count(n) for name, n in stored.settings.get("pruned", {}).items()},
        )

    def stored(self) -> Stored:
        arrays = {
            f"{number}.{name}" if number else name: array
            for number, member in enumerate(self.members)
            for name, array in member.arrays().items()
        }
        index = self.members[0].network.text_index
        arrays |= {f"index.{name}": array for name, array in index.arrays().items()}
        settings = {"wiring": self.wiring_settings(), "held_out": self.held_out}
        return Stored(settings | self._pruning, arrays)

    @property
    def _pruning(self) -> dict[str, Any]:
        return {"pruned": self.pruned} if self.pruned else {}

    def wiring_settings(self) -> Mapping[str, Any]:
        return asdict(self.wiring)

    def runtime_options(self) -> Mapping[str, Any]:
        return {"recency": self.recency}

    def with_options(self, **options: Any) -> Self:
        return replace(self, recency=bool(options.get("recency", self.recency)))

    def describe(self) -> Mapping[str, Any]:
        networks = [member.network for member in self.members]
        mixers = [each.mixer for each in networks] + [each.plain_mixer for each in self.members]
        sizes = [each.tables.describe() for each in networks]
        vectors = sum(each.vectors.contexts.size + each.vectors.nodes.size for each in networks)
        return {
            "held_out": self.held_out,
            "trees": len(networks),
            "context": self.wiring.reach,
            "neurons": len(self.wiring.counted),
            **({"match_models": len(self.wiring.matches)} if self.wiring.matches else {}),
            "recency_neurons": len(self.wiring.recent),
            "gate_weights": sum(matrix.size for each in mixers for matrix in each.matrices()),
            **({"vector_weights": vectors} if vectors else {}),
            **self._pruning,
            **{name: sum(each[name] for each in sizes) for name in sizes[0]},
        }

    @cached_property
    def running(self) -> Sequence[Member]:
        """The members under the run-time settings."""
        return self.members if self.recency else [each.without_recency() for each in self.members]

    @cached_property
    def _short_readers(self) -> ShortReaders:
        return ShortReaders(self.running)

    def start(self) -> RamState | ForestState:
        states = [RamState(each.network, each.traits) for each in self.running]
        return ForestState(states, len(self.tokenizer)) if len(states) > 1 else states[0]

    def training_tokens(self) -> Array:
        """For `complete`, which offers only the words of this text."""
        return self.members[0].network.text_index.tokens()

    def adapting(self) -> RamAdaptation:
        return RamAdaptation(self.wiring, self.running)

    def log_probs(self, docs: Documents) -> Array:
        if not self.recency and len(docs.tokens) <= MOST_TOKENS:
            return floored_log(self._short_readers.mean_probs(docs))
        return floored_log(self._score(docs, None)[0])

    def score_tokens(self, docs: Documents, top_k: TopK | None = None) -> TokenScores:
        if top_k is None:
            probs, best_other = self._score(docs, "any likelier")
            return TokenScores(floored_log(probs), best_other <= probs)
        if top_k.k == 1 and not top_k.needs_tokens and top_k.positions is None:
            probs, max_probs = self._score(docs, top_k.min_prob)
            return TokenScores(floored_log(probs), top_probs=max_probs[:, None])

        def score(readers: list[Reader], at: Array, rows: slice) -> None:
            tokens = readers[0].features.tokens[at]
            probs = np.mean([reader.ask(at, tokens) for reader in readers], axis=0)
            scores.log_probs[rows] = floored_log(probs)
            _fill_top_k(readers, at, top_k.min_prob, scores.at(rows))

        positions = top_k.positions_in(docs)
        scores = _empty_scores(len(positions), top_k.k)
        self._visit(docs, positions, _SHARD, score)
        return scores

    def evidence(self, docs: Documents, top_k: TopK) -> Evidence:
        def attribute(readers: list[Reader], at: Array, rows: slice) -> None:
            columns[:, rows] = attribution(readers, at)
            _fill_top_k(readers, at, top_k.min_prob, scores.at(rows))

        positions = top_k.positions_in(docs)
        scores = _empty_scores(len(positions), top_k.k)._replace(log_probs=np.zeros(0))
        columns = np.empty((3, len(positions), self.running[0].network.mixer.neurons), np.float32)
        self._visit(docs, positions, _EXPLAINED, attribute)
        return evidence_of(self.wiring, self.recency, columns)._replace(top_k=scores)

    def _visit(
        self,
        docs: Documents,
        positions: Array,
        size: int,
        work: Callable[[list[Reader], Array, slice], None],
    ) -> None:
        """Work on shards of rising positions: as they stand in a short section, and as rows."""
        openings: list[Array | None] = [None] * len(self.running)
        context = HORIZON + self.wiring.reach
        for start, stop in spans(int(positions.max(initial=-1)) + 1, _LEAN_SECTION):
            section = docs.section(start, stop, context)
            origin, features = stop - len(section.tokens), self._features_of(section, openings)
            first, last = np.searchsorted(positions, [start, stop]).tolist()

            def visit(readers: list[Reader], span: tuple[int, int]) -> None:
                rows = slice(first + span[0], first + span[1])  # noqa: B023
                work(readers, positions[rows].astype(np.int64) - origin, rows)  # noqa: B023

            self._read(features, spans(last - first, size), visit)
            # Fields such as the open brackets reach further back than any context.
            carried = section.lengths[-1] > context and stop not in docs.offsets
            openings = [each.fields[:, -context].copy() if carried else None for each in features]
            del features

    def _score(self, docs: Documents, sought: Sought) -> Array:
        """Each token's probability, and if asked that of what is `sought`."""

        def score(section: Documents) -> Array:
            found = np.ones((2, len(section.tokens)))
            features = self._features_of(section, [None] * len(self.running))
            size = len(section.tokens)
            shards = spans(size, int(np.clip(size // (4 * thread_count()), _SHARD, _LARGEST_SHARD)))
            self._read(
                features, shards, lambda each, span: score_span(each, section, span, sought, found)
            )
            return found

        return score_sections(docs, _SECTION, self.wiring.reach, score)

    def _features_of(
        self, docs: Documents, openings: Sequence[Array | None]
    ) -> list[ContextFeatures]:
        pairs = zip(self.running, openings, strict=True)
        return [member.read(docs, self.wiring, opening) for member, opening in pairs]

    def _read(
        self,
        features: Sequence[ContextFeatures],
        shards: Iterator[tuple[int, int]],
        work: Callable[[list[Reader], tuple[int, int]], Result],
    ) -> list[Result]:
        """Each thread gets readers of its own, on the same features."""

        @cache
        def readers_of(thread: int) -> list[Reader]:
            pairs = zip(self.running, features, strict=True)
            return [Reader(member.network, each) for member, each in pairs]

        return list(map_shards(lambda span: work(readers_of(threading.get_ident()), span), shards))


def _planned(docs: Documents, tokenizer: Tokenizer, options: RamOptions) -> tuple[Text, Plan]:
    require_resources(docs, tokenizer, options.effort == "max")
    text = Text.of(docs, tokenizer)
    return text, choose_plan(options.effort, options.wiring, text)


def _empty_scores(size: int, k: int) -> TokenScores:
    probs, tokens = np.empty((size, k), np.float32), np.empty((size, k), np.int32)
    return TokenScores(np.empty(size), top_probs=probs, top_tokens=tokens)


def _fill_top_k(readers: list[Reader], at: Array, min_prob: float, scores: TokenScores) -> None:
    if k := scores.top_probs.shape[1]:
        where, tokens, probs = likely_in_mean(readers, readers, at, np.full(len(at), min_prob))
        best = TokenScores.from_candidates(at, np.searchsorted(at, where), tokens, probs, k)
        scores.top_probs[:], scores.top_tokens[:] = best.top_probs, best.top_tokens
