"""One tree with its neurons and gate. A `ram` model is the mean of one or more."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, under
from tallylm.models.ram.bench import Network
from tallylm.models.ram.fields import TRAITS
from tallylm.models.ram.gate import Gate
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.vectors import Vectors
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.packed import Tables


class Member(NamedTuple):
    traits: Array
    network: Network

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], wiring: Wiring, tokens: int) -> "Member":
        gate = Gate.shaped(wiring.neurons, wiring.hidden)
        gate.weights[:] = arrays["gate"].reshape(gate.weights.shape)
        tables, tree = Tables.restore(arrays, len(wiring.counted)), Tree.restore(arrays, tokens)
        tables.check_symbols(tokens, tables.shape(0).address_bits)
        vectors = Vectors.restore(under("vectors.", arrays), wiring.vectors, tokens)
        traits = frozen(arrays["traits"], np.uint32).reshape(tokens, TRAITS)
        return cls(traits, Network(wiring.taps, wiring.recall, tables, tree, gate, vectors))

    def arrays(self) -> dict[str, Array]:
        _, _, tables, tree, gate, vectors = self.network
        arrays = {"nodes": tree.nodes, "masses": tree.masses, "tokens": tree.tokens}
        if len(vectors.nodes):
            arrays |= {f"vectors.{name}": array for name, array in vectors._asdict().items()}
        return {**tables._asdict(), **arrays, "gate": gate.weights, "traits": self.traits}

    def changed(self, **parts: object) -> "Member":
        return self._replace(network=self.network._replace(**parts))  # type: ignore[arg-type]
