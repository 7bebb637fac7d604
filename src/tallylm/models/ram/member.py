"""One tree with its neurons and mixers. A `ram` model is the mean of one or more."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, under
from tallylm.models.ram.features import ContextFeatures, read_features
from tallylm.models.ram.fields import TRAITS
from tallylm.models.ram.mixer import Mixer
from tallylm.models.ram.network import Network
from tallylm.models.ram.neurons.vectors import Vectors
from tallylm.models.ram.text_index import TextIndex
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.packed import Tables
from tallylm.text.documents import Documents


class Member(NamedTuple):
    traits: Array
    network: Network
    plain_mixer: Mixer  # takes over where recency is off

    @classmethod
    def restore(
        cls, arrays: Mapping[str, Array], wiring: Wiring, tokens: int, index: TextIndex
    ) -> "Member":
        coarse = "coarse_logs" in arrays
        mixer = wiring.mixer(True, coarse)
        mixer.weights[:] = arrays["gate"].reshape(mixer.weights.shape)
        plain = mixer.rewired(range(wiring.lasting))  # an older file has one mixer for both uses
        if "plain_gate" in arrays:
            plain = wiring.mixer(False, coarse)
            plain.weights[:] = arrays["plain_gate"].reshape(plain.weights.shape)
        tables, tree = Tables.restore(arrays, len(wiring.counted)), Tree.restore(arrays, tokens)
        tables.check_symbols(tokens, tables.shape(0).address_bits)
        vectors = Vectors.restore(under("vectors.", arrays), wiring.vectors, tokens)
        traits = frozen(arrays["traits"], np.uint32).reshape(tokens, TRAITS)
        network = Network(wiring.taps, tables, vectors, index, wiring.recall, tree, mixer)
        return cls(traits, network, plain)

    def arrays(self) -> dict[str, Array]:
        """All but the text index, which the members share."""
        network, plain = self.network, self.plain_mixer
        tree, mixer = network.tree, network.mixer
        arrays = {"nodes": tree.nodes, "masses": tree.masses, "tokens": tree.tokens}
        arrays |= {f"vectors.{name}": array for name, array in network.vectors.arrays().items()}
        if not np.array_equal(plain.weights, mixer.rewired(range(plain.neurons)).weights):
            arrays["plain_gate"] = plain.weights
        if mixer.coarse:
            arrays["coarse_logs"] = np.ones(1, np.bool_)
        return {**network.tables._asdict(), **arrays, "gate": mixer.weights, "traits": self.traits}

    def changed(self, **parts: object) -> "Member":
        return self._replace(network=self.network._replace(**parts))  # type: ignore[arg-type]

    def without_recency(self) -> "Member":
        return self._replace(network=self.network.without_recency(self.plain_mixer))

    def read(
        self, docs: Documents, wiring: Wiring, opening: Array | None = None
    ) -> ContextFeatures:
        tree, recency, index = self.network.tree, self.network.recency, self.network.text_index
        return read_features(docs, wiring, self.traits, tree, recency, opening, index)
