"""The `ram` model behind the common interface."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np

from tallylm.arrays import Array, frozen, spans
from tallylm.interface import PEAK_FLOOR, Peaks, Stored
from tallylm.models.ram.fields import TRAITS
from tallylm.models.ram.fitting import fit_network, update_network
from tallylm.models.ram.frontier import Frontier, find_rivals
from tallylm.models.ram.gate import Gate, Learner
from tallylm.models.ram.neurons import Bench, Network
from tallylm.models.ram.paths import floored_log, walk_paths
from tallylm.models.ram.state import RamState
from tallylm.models.ram.tape import HORIZON, Tape, read_tape
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.wiring import Wiring
from tallylm.parallel import map_shards
from tallylm.tables.packed import Tables
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_SECTION = 1 << 20  # tokens on one tape
_SHARD = 1 << 13
_Bar = Literal["own", "floor"] | None


@dataclass(frozen=True, eq=False)
class RamModel:
    default_tokens: ClassVar[str] = "char+byte"
    default_docs: ClassVar[str] = "file"

    tokenizer: Tokenizer
    wiring: Wiring
    traits: Array
    network: Network
    held_out: Mapping[str, float] | None
    recency: bool = True

    @classmethod
    def fit(cls, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0) -> Self:
        return cls(tokenizer, *fit_network(docs, tokenizer, seed))

    def check_updatable(self) -> None:
        pass

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0) -> Self:
        fitted = update_network(self.wiring, self.traits, self.network, docs, tokenizer, seed)
        return type(self)(tokenizer, *fitted)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        arrays, wiring = stored.arrays, Wiring.restore(stored.settings["wiring"])
        gate = Gate.shaped(wiring.neurons, wiring.hidden)
        gate.weights[:] = arrays["gate"].reshape(gate.weights.shape)
        tables = Tables.restore(arrays, len(wiring.counted))
        tree = Tree.restore(arrays, len(tokenizer))
        traits = frozen(arrays["traits"], np.uint32).reshape(len(tokenizer), TRAITS)
        network = Network(wiring.taps, wiring.recall, tables, tree, gate)
        return cls(tokenizer, wiring, traits, network, stored.settings["held_out"])

    def stored(self) -> Stored:
        _, _, tables, tree, gate = self.network
        arrays = {"nodes": tree.nodes, "masses": tree.masses, "tokens": tree.tokens}
        return Stored(
            {"wiring": asdict(self.wiring), "held_out": self.held_out},
            {**tables._asdict(), **arrays, "gate": gate.weights, "traits": self.traits},
        )

    @property
    def options(self) -> Mapping[str, Any]:
        return {"recency": self.recency}

    def with_options(self, **options: Any) -> Self:
        return replace(self, recency=bool(options.get("recency", self.recency)))

    def describe(self) -> Mapping[str, Any]:
        return {
            "held_out": self.held_out,
            "neurons": len(self.wiring.counted),
            "recency_neurons": len(self.wiring.recent),
            "gate_weights": sum(matrix.size for matrix in self.network.gate.matrices()),
            **self.network.tables.describe(),
        }

    @cached_property
    def _running(self) -> Network:
        return self.network if self.recency else self.network.without_recency()

    def start(self) -> RamState:
        return RamState(self._running, self.traits, self.recency)

    def log_probs(self, docs: Documents) -> Array:
        return floored_log(self._score(docs, None)[0])

    def log_probs_and_hits(self, docs: Documents) -> tuple[Array, Array]:
        probs, rivals = self._score(docs, "own")
        return floored_log(probs), rivals <= probs

    def peaks(self, docs: Documents) -> Peaks:
        probs, rivals = self._score(docs, "floor")
        return Peaks(floored_log(probs), rivals)

    def _score(self, docs: Documents, rivals_past: _Bar) -> Array:
        """Each token's probability, and if asked that of a rival: see `find_rivals`."""
        found = np.empty((2, len(docs.tokens)))
        for start, stop in spans(len(docs.tokens), _SECTION):
            section = docs.section(start, stop, HORIZON + self.wiring.reach)
            tape = read_tape(section, self.wiring, self.traits, self.network.tree, self.recency)
            found[:, start:stop] = self._score_tape(section, tape, rivals_past)[:, start - stop :]
        return found

    def _score_tape(self, docs: Documents, tape: Tape, rivals_past: _Bar) -> Array:
        network, found = self._running, np.ones((2, len(docs.tokens)))
        probs, rivals = found
        starts, stops = docs.offsets[:-1] + docs.given, docs.offsets[1:]
        idle = Learner.idle()

        def score(span: tuple[int, int]) -> None:
            part = slice(np.searchsorted(stops, span[0], "right"), np.searchsorted(starts, span[1]))
            bounds = np.clip([starts[part], stops[part]], *span)
            runs = np.column_stack([*bounds, np.full(bounds.shape[1], self.recency)])
            bench = Bench.for_network(network)
            walk_paths(network, tape, runs, bench, probs, idle, 0.0, 1)
            if rivals_past:
                own, least = rivals_past == "own", probs[slice(*span)]
                rivals[slice(*span)] = least if own else np.maximum(least, PEAK_FLOOR)
                find_rivals(network, tape, runs, bench, Frontier.for_network(network), rivals, own)

        list(map_shards(score, spans(len(probs), _SHARD)))
        return found
