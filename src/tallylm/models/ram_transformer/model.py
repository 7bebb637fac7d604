"""The `ram-transformer` model behind the common interface."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from tallylm._base.arrays import Array, frozen, spans
from tallylm._base.errors import require
from tallylm._runtime.parallel import map_shards
from tallylm.interface import Evidence, ModelKind, State, Stored, TokenScores, TopK
from tallylm.models.options import RamTransformerOptions
from tallylm.models.ram.attribution import evidence_of
from tallylm.models.ram.counting import Text
from tallylm.models.ram.features import HORIZON, ContextFeatures, read_features
from tallylm.models.ram.fields import TRAITS
from tallylm.models.ram.memory import BYTES_FOR_A_WORD, require_resources
from tallylm.models.ram.tree import Tree
from tallylm.models.ram_transformer.blend import CELLS
from tallylm.models.ram_transformer.fitting import Fitted, fit_text
from tallylm.models.ram_transformer.forward import ANY, Layers, Reader, TextState, likeliest
from tallylm.models.ram_transformer.program import Answerer, AnswerState, Proposals, check_separator
from tallylm.models.ram_transformer.search import WiringSearch
from tallylm.models.ram_transformer.wiring import Wiring, choose_wiring
from tallylm.ramnet.transformer import RAMTransformer
from tallylm.tables.packed import Tables
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

_SECTION, _SHARD = 1 << 19, 1 << 12  # tokens in a section, and for one thread
_TIE = 1 + 1e-9

_Work = Callable[[ContextFeatures, Array, Array], tuple[Array, ...]]
"""Takes the features of a section, positions in it, and the same positions in the whole."""


@dataclass(frozen=True, eq=False)
class RamTransformerModel(ModelKind):
    Options = RamTransformerOptions
    default_tokens: ClassVar[str] = "char+byte"
    bytes_for_a_word: ClassVar[int] = BYTES_FOR_A_WORD
    reveals_text = True
    scores_sparsely = True
    searchable = True
    has_pointers = True

    tokenizer: Tokenizer
    wiring: Wiring
    fitted: Fitted
    answerer: Answerer | None = None
    recency: bool = True

    @classmethod
    def fit(cls, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0, **options: Any) -> Self:
        chosen, answerer = RamTransformerOptions(**options), None
        text, wiring = _planned(docs, tokenizer, chosen)
        if chosen.separator:
            check_separator(chosen.separator, tokenizer)
            learner = RAMTransformer(seed=seed, seconds=chosen.seconds or RAMTransformer.seconds)
            answerer = Answerer.grown(text.docs, tokenizer, chosen.separator, learner)
        return cls(tokenizer, wiring, fit_text(text, wiring, seed), answerer)

    def with_program(self, learner: RAMTransformer, separator: str, docs: Documents) -> Self:
        """This model with a program that was grown elsewhere, from the lines of `docs`."""
        check_separator(separator, self.tokenizer)
        return replace(self, answerer=Answerer(self.tokenizer, separator, learner).counted_on(docs))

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
    ) -> WiringSearch:
        require(device is None, "--device is for bit-clusters alone")
        chosen = RamTransformerOptions(**options)
        require(not chosen.separator, "fit searches for a program by itself; use fit --separator")
        return WiringSearch(*_planned(docs, tokenizer, chosen), seed, from_random)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        arrays, size = stored.arrays, len(tokenizer)
        wiring = Wiring.restore(stored.settings["wiring"])
        fitted = Fitted(
            frozen(arrays["traits"], np.uint32).reshape(size, TRAITS),
            Tree.restore(arrays, size),
            Tables.restore(arrays, 1 + len(wiring.tables)),
            frozen(arrays["blend"], np.int8).reshape(len(wiring.stages), CELLS),
        )
        answerer = Answerer.restore(stored, tokenizer) if "program" in stored.settings else None
        return cls(tokenizer, wiring, fitted, answerer)

    def stored(self) -> Stored:
        traits, tree, tables, blend = self.fitted
        arrays = {"nodes": tree.nodes, "masses": tree.masses, "tokens": tree.tokens}
        arrays |= {"traits": traits, "blend": blend, **tables._asdict()}
        program = self.answerer.stored() if self.answerer else Stored()
        settings = {"wiring": self.wiring_settings(), **program.settings}
        return Stored(settings, {**arrays, **program.arrays})

    def wiring_settings(self) -> Mapping[str, Any]:
        return self.wiring.settings()

    def runtime_options(self) -> Mapping[str, Any]:
        return {"recency": self.recency}

    def with_options(self, **options: Any) -> Self:
        recency = bool(options.get("recency", self.recency))
        return self if recency == self.recency else replace(self, recency=recency)

    def describe(self) -> Mapping[str, Any]:
        wiring = self.wiring
        return {
            "context": wiring.as_ram.reach,
            "tables": 1 + len(wiring.tables),
            "heads": len(wiring.heads),
            "layers": wiring.layers,
            **self.fitted.tables.describe(),
            **(self.answerer.describe() if self.answerer else {"program": wiring.in_words()}),
        }

    def answer(self, prompt: str) -> str | None:
        return self.answerer.answer(prompt) if self.answerer else None

    @cached_property
    def _layers(self) -> Layers:
        return self.fitted.layers(self.wiring, self.recency)

    def start(self) -> State:
        state = TextState(self._layers, self.fitted.traits)
        return AnswerState(self.answerer, state) if self.answerer else state

    def log_probs(self, docs: Documents) -> Array:
        return self.score_tokens(docs, TopK(0, 1.0)).log_probs

    def score_tokens(self, docs: Documents, top_k: TopK | None = None) -> TokenScores:
        layers, proposals = self._layers, self._proposals(docs)

        def score(features: ContextFeatures, at: Array, positions: Array) -> tuple[Array, ...]:
            tokens, proposed = docs.tokens[positions], proposals.at(positions)
            logs = proposed.blended(Reader(layers, features, at, tokens).log_probs(), tokens)
            if top_k:
                floors = np.full(len(at), top_k.min_prob)
                best = _likeliest(layers, features, at, proposed, floors, top_k.k)
                return best._replace(log_probs=logs)
            hits = logs > math.log(0.5)
            doubtful = np.flatnonzero(~hits)
            floors = np.exp(logs[doubtful]) * _TIE
            better = _likeliest(layers, features, at[doubtful], proposed.at(doubtful), floors, ANY)
            hits[doubtful] = better.top_tokens[:, 0] == NO_TOKEN
            return logs, hits

        positions = top_k.positions_in(docs) if top_k else np.arange(len(docs.tokens))
        return TokenScores(*self._map(docs, positions, score))

    def evidence(self, docs: Documents, top_k: TopK) -> Evidence:
        def read(features: ContextFeatures, at: Array, _: Array) -> tuple[Array]:
            return (Reader(self._layers, features, at, features.tokens[at]).evidence(),)

        positions = top_k.positions_in(docs)
        nats, counts, totals, pointers = self._map(docs, positions, read)[0].swapaxes(0, 1)
        columns = np.array([nats / math.log(2), counts, totals])
        evidence = evidence_of(self.wiring.as_ram, self.recency, columns)
        names, sentences = list(evidence.names), list(evidence.sentences)
        for number, neuron in enumerate(range(1 + len(self.wiring.tables), len(names)), 1):
            names[neuron] = names[neuron].replace("recent", f"head {number}", 1)
            sentences[neuron] += "; the nearest such place had {pointed}"
        evidence = evidence._replace(
            names=names, sentences=sentences, pointers=pointers.astype(int)
        )
        return self.answerer.added_to(evidence, docs, positions) if self.answerer else evidence

    def _proposals(self, docs: Documents) -> Proposals:
        return self.answerer.proposals(docs) if self.answerer else Proposals.none(len(docs.tokens))

    def _map(self, docs: Documents, positions: Array, work: _Work) -> list[Array]:
        """Join what `work` gives for shards of rising positions."""
        wiring, (traits, tree, _, _) = self.wiring.as_ram, self.fitted
        context, opening = HORIZON + wiring.reach, None
        if not len(positions):
            return list(work(ContextFeatures.allocate(0, 0), *[np.zeros(0, np.int64)] * 2))
        parts: list[tuple[Array, ...]] = []
        for start, stop in spans(int(positions[-1]) + 1, _SECTION):
            section = docs.section(start, stop, context)
            features = read_features(section, wiring, traits, tree, self.recency, opening)
            here = positions[slice(*np.searchsorted(positions, [start, stop]))].astype(np.int64)
            shards = (here[slice(*span)] for span in spans(len(here), _SHARD))
            origin = stop - len(section.tokens)
            parts += map_shards(lambda job: work(*job), ((features, s - origin, s) for s in shards))
            # Columns such as the open brackets reach further back than any context.
            carried = section.lengths[-1] > context and stop not in docs.offsets
            opening = features.fields[:, -context].copy() if carried else None
        return list(map(np.concatenate, zip(*parts, strict=True)))


def _planned(
    docs: Documents, tokenizer: Tokenizer, options: RamTransformerOptions
) -> tuple[Text, Wiring]:
    require_resources(docs, tokenizer, False)
    text = Text.of(docs, tokenizer)
    return text, choose_wiring(options.wiring, text)


def _likeliest(
    layers: Layers,
    features: ContextFeatures,
    at: Array,
    proposals: Proposals,
    floors: Array,
    k: int,
) -> TokenScores:
    """The best `k` tokens that reach their floors: the text model's, and any proposal."""
    rest = 1 - proposals.confidence
    tokens, probs = likeliest(layers, features, at, floors / rest, k)
    rows, ranks = np.nonzero((tokens != NO_TOKEN) & (tokens != proposals.tokens[:, None]))
    candidates = rows, tokens[rows, ranks], probs[rows, ranks] * rest[rows]
    if k and len(rows := np.flatnonzero(proposals.tokens != NO_TOKEN)):
        tokens = proposals.tokens[rows]
        logs = Reader(layers, features, at[rows], tokens).log_probs()
        probs = np.exp(proposals.at(rows).blended(logs, tokens))
        more = (column[probs >= floors[rows]] for column in (rows, tokens, probs))
        candidates = tuple(map(np.append, candidates, more))  # type: ignore[assignment]
    return TokenScores.from_candidates(at, *candidates, abs(k))
