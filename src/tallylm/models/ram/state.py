"""The step path of `ram`."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.hashing import slots_for
from tallylm._kernels.jit import specialised
from tallylm._kernels.pinned import Pinned
from tallylm.interface import ALL_TOKENS
from tallylm.models.common import check_rewind, check_token
from tallylm.models.ram.features import ContextFeatures, unlink_addresses
from tallylm.models.ram.frontier import Frontier, next_outcomes
from tallylm.models.ram.network import Network
from tallylm.models.ram.paths import Walk, floored_log, walk_paths
from tallylm.models.ram.tree import Tree
from tallylm.tables.counts import Taps, fill_addresses

_FIRST_CAPACITY = 1024
_PATH_COST = 16  # to walk to one token takes as long as spreading over so many
_ROOT_ALONE = 2.0  # a probability that no node reaches


class FeatureState:
    """Features that grow. Pushing only notes the token, and a kernel catches up to predict."""

    def __init__(self, taps: Taps, caches: int, matches: int, tree: Tree) -> None:
        """The last of `taps` are those of the caches."""
        self._taps, self._caches, self._matches, self._leaves = taps, caches, matches, tree.leaves
        self._length = 0
        self._allocate(_FIRST_CAPACITY)

    def _allocate(self, capacity: int) -> None:
        self._features = ContextFeatures.allocate(capacity, self._caches, self._matches)
        self._last_seen = np.zeros((self._caches, slots_for(capacity)), np.uint64)
        self._prepared = 0  # positions whose features are known

    def push(self, token: int) -> None:
        leaves, old = self._leaves, self._features
        check_token(token, len(leaves))
        if self._length + 1 == len(old.tokens):
            self._allocate(4 * len(old.tokens))
            self._features.tokens[: len(old.tokens)] = old.tokens
            self._features.leaves[: len(old.tokens)] = old.leaves
        self._features.tokens[self._length] = token
        self._features.leaves[self._length] = leaves[token]
        self._length += 1

    def rewind(self, count: int) -> None:
        check_rewind(count, self._length)
        self._length -= count
        if self._prepared > self._length:
            features, lasting = self._features, len(self._taps.bounds) - 1 - self._caches
            addresses = np.empty(self._prepared - self._length, np.uint64)
            for neuron, links in enumerate(features.links):
                taps, start = self._taps, self._length
                fill_addresses(
                    taps, lasting + neuron, features.fields, features.history, start, addresses
                )
                unlink_addresses(addresses, start, self._last_seen[neuron], links)
            self._prepared = self._length


class RamState(FeatureState):
    def __init__(self, network: Network, traits: Array) -> None:
        self._network, self._traits = network, traits
        self._work, self._frontier = network.workspace(), Frontier.for_network(network)
        self._run = np.zeros((1, 2), np.int64)
        matches = len(network.text_index.layout)
        super().__init__(network.taps, len(network.recall), matches, network.tree)

    def _allocate(self, capacity: int) -> None:
        super()._allocate(capacity)
        self._bind()

    def __deepcopy__(self, memo: dict[int, Any]) -> "RamState":
        """The copy shares the model."""
        shared = self._network, self._traits, self._taps, self._leaves
        twin = RamState.__new__(RamState)
        twin.__setstate__(deepcopy(self.__getstate__(), memo | {id(each): each for each in shared}))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """The kernel is bound to this state's arrays, so a copy needs its own."""
        return {**vars(self), "_kernel": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind()

    def _bind(self) -> None:
        text = self._traits, self._features, self._last_seen, self._run
        pinned = Pinned((self._network, *text, self._work, self._frontier))
        self._kernel = partial(specialised(next_outcomes, pinned, 0, 0, 0, 0.0), pinned)

    def outcomes(self, group: int, min_prob: float) -> tuple[Array, Array]:
        size = self._kernel(self._prepared, self._length, ~group, min_prob)
        self._prepared = self._length + 1
        return self._frontier.ids[:size], self._frontier.probs[:size]

    def probabilities(self, tokens: Array) -> Array:
        """Of these tokens, at the position that `outcomes` was last asked about."""
        probs, runs = np.ones(len(tokens)), np.repeat(self._run, len(tokens), axis=0)
        walk = Walk.plain(asked=self._network.tree.leaves[tokens])
        walk_paths(self._network, self._features, runs, self._work, probs, walk)
        return probs

    def log_probs_of(self, tokens: Array) -> Array:
        if _PATH_COST * len(tokens) > len(self._leaves):
            return self.next_log_probs()[tokens]
        self.outcomes(ALL_TOKENS, _ROOT_ALONE)
        return floored_log(self.probabilities(tokens))

    def next_log_probs(self) -> Array:
        tokens, probs = self.outcomes(ALL_TOKENS, 0.0)
        log_probs = np.empty(len(tokens))
        log_probs[tokens] = floored_log(probs)
        return log_probs
