"""Spreading probability down the tree: next-token distributions, and the likeliest tokens."""

from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.lanes import WIDTH
from tallylm._kernels.memory import choose, read, write
from tallylm._kernels.pinned import Pinned, contents
from tallylm.models.ram.features import ContextFeatures, extend_features
from tallylm.models.ram.mixer import COLUMNS, forward, logit_row
from tallylm.models.ram.network import Network
from tallylm.models.ram.neurons.tally import look_up, tally_neurons
from tallylm.models.ram.text_index import follow_matches
from tallylm.models.ram.workspace import (
    DONE,
    PATTERN_SIZE,
    RUN,
    Workspace,
    add_node,
    set_group,
    start_pattern,
)
from tallylm.text.tokenizers import NO_TOKEN

_NO_COLUMN = -1
# The columns of `Frontier.candidates`.
_NODE, _BRANCH, _LOW_LANE, _HIGH_LANE = range(4)


class Frontier(NamedTuple):
    """Outcomes grow from the start of `ids` and `probs`, and nodes yet to open from their end.

    A token's id is itself, and that of all the tokens under node `n` is `~n`.
    """

    ids: Array  # int64[vocabulary]
    probs: Array  # float64[vocabulary]
    nodes: Array  # int64[COLUMNS]: each column's
    masses: Array  # float64[COLUMNS]: the probability of reaching it
    children: Array  # int64[2 * COLUMNS + 1]: the column under each branch; the last is a spare
    candidates: Array  # int64[WIDTH + 1, 4]: the nodes that may join a group

    @classmethod
    def for_network(cls, network: Network) -> "Frontier":
        size = len(network.tree.tokens)
        return cls(
            np.empty(size, np.int64),
            np.empty(size),
            np.zeros(COLUMNS, np.int64),
            np.zeros(COLUMNS),
            np.zeros(2 * COLUMNS + 1, np.int64),
            np.zeros((WIDTH + 1, 4), np.int64),
        )


@inlined
def _child(nodes: Array, node: int, side: int) -> tuple[int, bool]:
    """The node under a branch, unless the second value says that a leaf is there."""
    low, middle = int64(read(nodes, 4 * node)), int64(read(nodes, 4 * node + 1))
    is_leaf = read(nodes, 4 * node + side + 1) - read(nodes, 4 * node + side) == 1
    return node + (middle - low if side else 1), is_leaf


@inlined
def _propose(candidates: Array, number: int, *values: int) -> None:
    for i in range(4):
        write(candidates, 4 * number + i, values[i])


@inlined
def _add_subtree(
    network: Network, work: Workspace, frontier: Frontier, group: int, slot: int, root: int, at: int
) -> int:
    """Make a group of `root` and its commonest descendants, from column `at`. Return its end."""
    nodes, masses, candidates = network.tree.nodes, network.tree.masses, frontier.candidates
    pattern, first = group * PATTERN_SIZE, at
    set_group(work, group, slot, at, pattern)
    low_lane, high_lane, capacity = start_pattern(work, pattern, nodes, root)
    _propose(candidates, 0, root, int64(2 * COLUMNS), low_lane, high_lane)
    size, full = 1, min(at + capacity, COLUMNS)
    while size and at < full:
        best, most = int64(0), np.float32(-1)
        for i in range(size):
            mass = read(masses, read(candidates, 4 * i + _NODE))
            best, most = choose(mass > most, 4 * i, best), max(mass, most)
        node, branch = read(candidates, best + _NODE), read(candidates, best + _BRANCH)
        low_lane = read(candidates, best + _LOW_LANE)
        high_lane = read(candidates, best + _HIGH_LANE)
        size -= 1
        for i in range(4):
            write(candidates, best + i, read(candidates, 4 * size + i))
        lane = at - first
        add_node(work, pattern, lane, nodes, node, low_lane, high_lane)
        write(frontier.nodes, at, node)
        write(frontier.children, branch, at)
        for side in range(2):
            child, is_leaf = _child(nodes, node, side)
            write(frontier.children, 2 * at + side, _NO_COLUMN)
            low, high = (lane, high_lane) if side else (low_lane, lane)
            _propose(candidates, size, child, 2 * at + side, low, high)
            size += not is_leaf
        at += 1
    return at


@subroutine
def _spread(
    network: Network,
    features: ContextFeatures,
    work: Workspace,
    frontier: Frontier,
    slot: int,
    root: int,
    min_prob: float,
    token: int,
) -> int:
    """Open `root`, and below it each node that reaches `min_prob`. Return the number of outcomes.

    Given a `token`, go depth first, and stop as soon as another token passes `min_prob`.
    """
    nodes, ids, probs = network.tree.nodes, frontier.ids, frontier.probs
    size, waiting = 0, len(ids) - 1
    ids[waiting], probs[waiting] = root, 1.0
    while waiting < len(ids):
        used = groups = int64(0)
        while waiting < len(ids) and used <= (COLUMNS - WIDTH if token == NO_TOKEN else 0):
            frontier.masses[used] = probs[waiting]
            used = _add_subtree(network, work, frontier, groups, slot, ids[waiting], used)
            waiting, groups = waiting + 1, groups + 1
        tally_neurons(network, features, work, groups, used)
        forward(network.mixer, work.tile, used)
        older = waiting
        for column in range(used):
            node = read(frontier.nodes, column)
            odds = np.float64(np.exp(read(work.tile, logit_row(work.tile) + column)))
            left_mass = read(frontier.masses, column) / (1.0 + odds)
            for side in range(2):
                mass = left_mass * odds if side else left_mass
                child, is_leaf = _child(nodes, node, side)
                below = read(frontier.children, 2 * column + side)
                if is_leaf:
                    ids[size], probs[size] = network.tree.tokens[nodes[node, side]], mass
                    size += 1
                    if token != NO_TOKEN and mass > min_prob and ids[size - 1] != token:
                        return size
                elif below != _NO_COLUMN:
                    write(frontier.masses, below, mass)
                elif mass >= min_prob:
                    waiting -= 1
                    at = waiting  # the heaviest of this round stays on top
                    if waiting + 1 < older and probs[waiting + 1] > mass:
                        ids[waiting], probs[waiting] = ids[waiting + 1], probs[waiting + 1]
                        at += 1
                    ids[at], probs[at] = child, mass
                else:
                    ids[size], probs[size] = ~child, mass
                    size += 1
    return size


@kernel
def list_likely(
    network: Network,
    features: ContextFeatures,
    runs: Array,
    work: Workspace,
    frontier: Frontier,
    min_probs: Array,
    any_other: bool,
    found: Array,
    probs: Array,
) -> int:
    """List the tokens that pass each position's `min_probs` as `position << 32 | token`.

    With `any_other`, list at most one a position, and never the text's. Return their number.
    """
    work.cursor[RUN] = work.cursor[DONE] = count = done = 0
    while work.cursor[RUN] < len(runs):
        for number in range(look_up(network, features, runs, work)):
            slot = work.slots[number]
            position, min_prob = work.positions[slot], min_probs[done]
            token = int64(features.tokens[position] if any_other else NO_TOKEN)
            size = _spread(network, features, work, frontier, slot, int64(0), min_prob, token)
            for i in range(size):
                other = frontier.ids[i] >= 0 and frontier.ids[i] != token
                if other and frontier.probs[i] > min_prob and count < len(found):
                    found[count], probs[count] = position << 32 | frontier.ids[i], frontier.probs[i]
                    count += 1
            done += 1
    return count


@kernel
def next_outcomes(
    pinned: Pinned[Any], prepared: int, position: int, root: int, min_prob: float
) -> int:
    """`_spread` at `position`. The features of so many positions are `prepared` already."""
    network, traits, features, last_seen, run, work, frontier = contents(pinned)
    if prepared <= position:
        tokens, _, history, _, coded, matches, _, _, _ = features
        address = work.addresses[:1]
        extend_features(features, traits, network.taps, last_seen, address, prepared, position)
        follow_matches(network.text_index, tokens, history, prepared, position + 1, coded, matches)
        run[0, 0], run[0, 1] = position, position + 1
        work.cursor[RUN] = work.cursor[DONE] = 0
        look_up(network, features, run, work)
    return _spread(network, features, work, frontier, int64(0), root, min_prob, int64(NO_TOKEN))
