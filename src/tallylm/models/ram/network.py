"""One tree with its neurons and a mixer: a model as the kernels take it."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm.models.ram.mixer import Mixer
from tallylm.models.ram.neurons.cache import LEARNED
from tallylm.models.ram.neurons.vectors import Vectors
from tallylm.models.ram.text_index import TextIndex
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.workspace import Workspace
from tallylm.tables.counts import Taps
from tallylm.tables.packed import Tables


class Network(NamedTuple):
    """The mixer's neurons are the count tables, the vectors, the matches and then the caches."""

    taps: Taps  # of every neuron
    tables: Tables
    vectors: Vectors
    text_index: TextIndex
    recall: Array  # float32[caches, 3], as `Wiring.recall`
    tree: Tree
    mixer: Mixer
    recency: bool = True

    def without_recency(self, mixer: Mixer) -> "Network":
        return self._replace(recall=self.recall[:0], mixer=mixer, recency=False)

    def workspace(self) -> Workspace:
        """It has a list for each cache, and then one for what each table learns as it adapts."""
        tables = len(self.tables.layout)
        sizes = np.append(self.recall[:, 0], [LEARNED] * tables).astype(np.int64)
        leaves, width = len(self.tree.tokens), self.vectors.nodes.shape[1]
        return Workspace.allocate(self.mixer, leaves, tables, sizes, width)
