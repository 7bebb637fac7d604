"""The step path of `ram`."""

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.hashing import slots_for
from tallylm._kernels.jit import specialised
from tallylm.interface import ALL_TOKENS
from tallylm.models.common import check_rewind, check_token
from tallylm.models.ram.bench import Bench, Network
from tallylm.models.ram.frontier import Frontier, next_outcomes
from tallylm.models.ram.paths import Walk, floored_log, walk_paths
from tallylm.models.ram.tape import Tape, unlink_addresses
from tallylm.models.ram.tree import Tree
from tallylm.tables.counts import Taps, fill_addresses

_FIRST_CAPACITY = 1024
_MANY_CALLS = 50


class TapeState:
    """A tape that grows. Pushing only notes the token, and a kernel catches up when it predicts."""

    def __init__(self, taps: Taps, lasting: int, recent: int, tree: Tree) -> None:
        """`taps` are those of `lasting` neurons, and then of `recent` ones that need links."""
        self._taps, self._lasting, self._recent, self._leaves = taps, lasting, recent, tree.leaves
        self._length = 0
        self._allocate(_FIRST_CAPACITY)

    def _allocate(self, capacity: int) -> None:
        self._tape = Tape.allocate(capacity, self._recent)
        self._last_seen = np.zeros((self._recent, slots_for(capacity)), np.uint64)
        self._prepared = 0  # places whose fields and links are known

    def push(self, token: int) -> None:
        leaves, old = self._leaves, self._tape
        check_token(token, len(leaves))
        if self._length + 1 == len(old.tokens):
            self._allocate(4 * len(old.tokens))
            self._tape.tokens[: len(old.tokens)] = old.tokens
            self._tape.leaves[: len(old.tokens)] = old.leaves
        self._tape.tokens[self._length] = token
        self._tape.leaves[self._length] = leaves[token]
        self._length += 1

    def rewind(self, count: int) -> None:
        check_rewind(count, self._length)
        self._length -= count
        if self._prepared > self._length:
            tape, lasting = self._tape, self._lasting
            addresses = np.empty(self._prepared - self._length, np.uint64)
            for neuron, links in enumerate(tape.links):
                taps, start = self._taps, self._length
                fill_addresses(taps, lasting + neuron, tape.fields, tape.history, start, addresses)
                unlink_addresses(addresses, start, self._last_seen[neuron], links)
            self._prepared = self._length


class RamState(TapeState):
    def __init__(self, network: Network, traits: Array, recency: bool) -> None:
        recent = len(network.recall) * recency
        super().__init__(network.taps, network.gate.neurons - recent, recent, network.tree)
        self._network, self._traits = network, traits
        self._bench, self._frontier = Bench.for_network(network), Frontier.for_network(network)
        self._run = np.array([[0, 1, recency]], np.int64)
        self._calls, self._kernel = 0, next_outcomes

    def outcomes(self, group: int, floor: float) -> tuple[Array, Array]:
        run, frontier = self._run, self._frontier
        run[0, 0], run[0, 1] = self._length, self._length + 1
        arguments = (self._network, self._traits, self._tape, self._last_seen, run, self._bench)
        self._calls += 1
        if self._calls == _MANY_CALLS:
            self._kernel = specialised(next_outcomes, *arguments, frontier, 0, 0, 0.0)
        size = self._kernel(*arguments, frontier, self._prepared, ~group, floor)
        self._prepared = self._length + 1
        return frontier.ids[:size], frontier.probs[:size]

    def probabilities(self, tokens: Array) -> Array:
        """Of these tokens, at the place that `outcomes` was last asked about."""
        probs, runs = np.ones(len(tokens)), np.repeat(self._run, len(tokens), axis=0)
        walk = Walk.plain(asked=self._network.tree.leaves[tokens])
        walk_paths(self._network, self._tape, runs, self._bench, probs, walk)
        return probs

    def next_log_probs(self) -> Array:
        tokens, probs = self.outcomes(ALL_TOKENS, 0.0)
        log_probs = np.empty(len(tokens))
        log_probs[tokens] = floored_log(probs)
        return log_probs
