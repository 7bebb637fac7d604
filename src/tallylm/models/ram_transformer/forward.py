"""The forward pass: what each neuron counted under the nodes of the token tree.

At a position, each neuron has a list of tokens with weights. A counting neuron's is a row of its
table. A head's is what followed the earlier positions that it points at. Going down the tree
splits every list in two, and `blend` turns the weights on both sides into a probability.

`Reader` follows given tokens down, a neuron at a time. `explore` looks for likely ones.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.memory import read, write
from tallylm.interface import ALL_TOKENS
from tallylm.models.ram.features import HORIZON, ContextFeatures, extend_features
from tallylm.models.ram.state import FeatureState
from tallylm.models.ram.tree import Tree
from tallylm.models.ram_transformer.blend import (
    SILENT,
    UNIT,
    Paths,
    correct,
    corrected,
    first_belief,
    first_beliefs,
    reading_of,
    surprise_of,
)
from tallylm.tables.counts import Taps, fill_addresses
from tallylm.tables.packed import Tables, cursor_of, find_rows, symbol_at, total_at

# A list is the entries `start:stop`, the weight before them in their row, and their own weight.
_START, _STOP, _BEFORE, _WEIGHT = range(4)
_LOOKED_UP_AT_ONCE = 256
ANY = -1  # as a number of tokens: one that reaches the floor, which need not be the best


class Layers(NamedTuple):
    """A model as kernels take it. The neurons are the counting ones, and then the heads."""

    taps: Taps
    tables: Tables
    heads: Array  # int64[heads, 2]: the most positions, and the distance at which one counts half
    tree: Tree
    depths: Array  # int64[vocabulary]: the turns on each token's path
    stages: Array  # int64[stages]: the neuron that each stage of the blend reads
    blend: Array  # int8[stages, CELLS]

    @property
    def neurons(self) -> int:
        return len(self.tables.layout) + len(self.heads)


class Workspace(NamedTuple):
    """One thread's scratch. `explore` keeps a stack of nodes, with a row for each."""

    addresses: Array  # uint64[lookups]
    rows: Array  # int64[2, lookups, 2], for `find_rows`
    pointed: Array  # int32[positions of all heads, 2]: a leaf and its weight
    totals: Array  # int64[neurons]: the weight of each whole list
    readings: Array  # int64[neurons]
    nodes: Array  # int64[stack]
    probs: Array  # float64[stack]
    lists: Array  # int64[stack, neurons, 4]
    surprises: Array  # int64[stack, stages]

    @classmethod
    def for_layers(cls, layers: Layers) -> "Workspace":
        stack, neurons = int(layers.depths.max()) + 2, layers.neurons
        return cls(
            np.empty(_LOOKED_UP_AT_ONCE, np.uint64),
            np.empty((2, _LOOKED_UP_AT_ONCE, 2), np.int64),
            np.empty((layers.heads[:, 0].sum(), 2), np.int32),
            np.empty(neurons, np.int64),
            np.empty(neurons, np.int64),
            np.empty(stack, np.int64),
            np.empty(stack),
            np.empty((stack, neurons, 4), np.int64),
            np.empty((stack, len(layers.stages)), np.int64),
        )


@subroutine
def _look_up(
    layers: Layers, features: ContextFeatures, table: int, positions: Array, work: Workspace
) -> None:
    """Leave the row of each position in `work.rows[0]`."""
    for i in range(len(positions)):
        address = work.addresses[i : i + 1]
        fill_addresses(layers.taps, table, features.fields, features.history, positions[i], address)
    find_rows(layers.tables, table, work.addresses[: len(positions)], work.rows[0], work.rows[1])


@inlined
def _row_weight(tables: Tables, table: int, start: int, stop: int) -> int:
    return UNIT * total_at(tables.entries, cursor_of(tables, table), stop - 1) * (stop > start)


@inlined
def _point(
    layers: Layers, features: ContextFeatures, head: int, position: int, pointed: Array, start: int
) -> tuple[int, int]:
    """List what followed a head's positions, nearest first. Return the list's end and weight."""
    stop, total, half = start, 0, layers.heads[head, 1]
    oldest = position - min(int64(read(features.history, position)), HORIZON)
    links, last = features.links[head], start + layers.heads[head, 0]
    earlier = int64(read(links, position))
    while earlier >= oldest and stop < last:
        weight = 1 + int64(np.float32((UNIT - 1) * half) / np.float32(half + position - earlier))
        write(pointed, 2 * stop, read(features.leaves, earlier))
        write(pointed, 2 * stop + 1, weight)
        stop, total, earlier = stop + 1, total + weight, int64(read(links, earlier))
    return stop, total


@inlined
def _split_row(
    tables: Tables, table: int, start: int, stop: int, before: int, middle: int
) -> tuple[int, int]:
    """Where the leaves from `middle` on start in a part of a row, and the weight up to there."""
    cursor, cut = cursor_of(tables, table), start
    while cut < stop:
        probe = (cut + stop) >> 1
        if symbol_at(tables.entries, cursor, probe) < middle:
            cut = probe + 1
        else:
            stop = probe
    return cut, (UNIT * total_at(tables.entries, cursor, cut - 1) - before) * (cut > start)


@inlined
def _split_pointed(pointed: Array, start: int, stop: int, middle: int) -> tuple[int, int]:
    """The same for a head's list, which is put in order as far as that needs."""
    cut, left = start, 0
    for i in range(start, stop):
        leaf, weight = read(pointed, 2 * i), read(pointed, 2 * i + 1)
        write(pointed, 2 * i, read(pointed, 2 * cut))
        write(pointed, 2 * i + 1, read(pointed, 2 * cut + 1))
        write(pointed, 2 * cut, leaf)
        write(pointed, 2 * cut + 1, weight)
        cut, left = cut + (leaf < middle), left + weight * (leaf < middle)
    return cut, left


@kernel
def _fill_turns(nodes: Array, leaves: Array, paths: Paths, middles: Array) -> None:
    for token in range(len(leaves)):
        node = 0
        for turn in range(paths.offsets[token], paths.offsets[token + 1]):
            middles[turn] = nodes[node, 1]
            paths.right[turn] = leaves[token] >= nodes[node, 1]
            node += nodes[node, 1] - nodes[node, 0] if paths.right[turn] else 1


@kernel
def _follow(
    layers: Layers,
    features: ContextFeatures,
    neuron: int,
    positions: Array,
    paths: Paths,
    middles: Array,
    work: Workspace,
    readings: Array,
    weights: Array,
) -> None:
    """One neuron's reading at each turn. `weights` gets each token's own, and its whole list's."""
    tables, head = layers.tables, neuron - len(layers.tables.layout)
    for token in range(len(positions)):
        start = before = int64(0)
        if head >= 0:
            stop, total = _point(layers, features, head, positions[token], work.pointed, int64(0))
        else:
            lookup = token % _LOOKED_UP_AT_ONCE
            if lookup == 0:
                _look_up(
                    layers, features, neuron, positions[token : token + _LOOKED_UP_AT_ONCE], work
                )
            start, stop = work.rows[0, lookup, 0], work.rows[0, lookup, 1]
            total = _row_weight(tables, neuron, start, stop)
        weight = total
        for turn in range(paths.offsets[token], paths.offsets[token + 1]):
            if start == stop:
                break
            if head >= 0:
                cut, left = _split_pointed(work.pointed, start, stop, read(middles, turn))
            else:
                cut, left = _split_row(tables, neuron, start, stop, before, read(middles, turn))
            write(readings, turn, reading_of(left, weight - left, total))
            if read(paths.right, turn):
                start, before, weight = cut, before + left, weight - left
            else:
                stop, weight = cut, left
        weights[0, token], weights[1, token] = weight / UNIT, total / UNIT


class Reader:
    """Follows a token down the tree at each of some positions of a text."""

    def __init__(
        self, layers: Layers, features: ContextFeatures, positions: Array, tokens: Array
    ) -> None:
        self._layers, self._features, self._positions = (
            layers,
            features,
            frozen(positions, np.int64),
        )
        self._work, offsets = Workspace.for_layers(layers), offsets_of(layers.depths[tokens])
        self.paths = Paths(offsets, np.empty(offsets[-1], np.bool_))
        self._middles = np.empty(offsets[-1], np.int32)
        _fill_turns(layers.tree.nodes, layers.tree.leaves[tokens], self.paths, self._middles)

    def read(self, neuron: int) -> tuple[Array, Array]:
        """A neuron's reading at each turn, and `[2, tokens]` counts: each token's, and all."""
        readings = np.full(len(self._middles), SILENT, np.uint16)
        counts = np.empty((2, len(self._positions)), np.float32)
        where = self._positions, self.paths, self._middles
        _follow(self._layers, self._features, neuron, *where, self._work, readings, counts)
        return readings, counts

    def beliefs(self, readings: Sequence[Array]) -> Iterator[tuple[int, Array]]:
        """Each stage's neuron, and the beliefs after it. They are always the same array."""
        beliefs = first_beliefs(readings[0])
        yield 0, beliefs
        for neuron, table in zip(self._layers.stages.tolist(), self._layers.blend, strict=True):
            correct(table, readings[neuron], self.paths, beliefs)
            yield neuron, beliefs

    def log_probs(self) -> Array:
        readings = [self.read(neuron)[0] for neuron in range(self._layers.neurons)]
        *_, (_, beliefs) = self.beliefs(readings)
        return self.paths.log_probs(beliefs)

    def evidence(self) -> Array:
        """`[tokens, 4, neurons]`: nats gained, the two counts of `read`, and how far back the
        nearest position of a head is. The first neuron's gain is on a uniform guess."""
        layers, features, positions = self._layers, self._features, self._positions
        readings, counts = zip(*map(self.read, range(layers.neurons)), strict=True)
        columns = np.zeros((len(positions), 4, layers.neurons), np.float32)
        columns[:, 1:3], before = np.transpose(counts), np.array(-math.log(len(layers.depths)))
        for neuron, beliefs in self.beliefs(readings):
            after = self.paths.log_probs(beliefs)
            columns[:, 0, neuron] += after - before
            before = after
        heads = slice(len(layers.tables.layout), None)
        columns[:, 3, heads] = (positions - features.links[:, positions]).T * (
            columns[:, 2, heads] > 0
        )
        return columns


@subroutine
def _open_root(layers: Layers, features: ContextFeatures, position: Array, work: Workspace) -> None:
    """Put the root on the stack, for the one position given."""
    tables, used = len(layers.tables.layout), int64(0)
    for neuron in range(len(work.totals)):
        if neuron < tables:
            _look_up(layers, features, neuron, position, work)
            start, stop = work.rows[0, 0, 0], work.rows[0, 0, 1]
            total = _row_weight(layers.tables, neuron, start, stop)
        else:
            start = used
            used, total = _point(
                layers, features, neuron - tables, position[0], work.pointed, start
            )
            stop = used
        root = work.lists[0, neuron]
        root[_START], root[_STOP], root[_BEFORE], root[_WEIGHT] = start, stop, 0, total
        work.totals[neuron] = total
    work.nodes[0], work.probs[0] = 0, 1.0
    for stage in range(len(layers.stages)):
        work.surprises[0, stage] = 0


@subroutine
def _split_top(layers: Layers, work: Workspace, top: int, middle: int) -> float:
    """Turn the top of the stack into its left side, and put its right side above it.

    Return the belief in the right side.
    """
    lists, neurons, stages = work.lists, len(work.totals), len(layers.stages)
    for neuron in range(neurons):
        at, above = 4 * (top * neurons + neuron), 4 * ((top + 1) * neurons + neuron)
        cut, stop = read(lists, at + _START), read(lists, at + _STOP)
        reading = int64(SILENT)
        if cut < stop:
            before, weight = read(lists, at + _BEFORE), read(lists, at + _WEIGHT)
            if neuron < len(layers.tables.layout):
                cut, left = _split_row(layers.tables, neuron, cut, stop, before, middle)
            else:
                cut, left = _split_pointed(work.pointed, cut, stop, middle)
            reading = reading_of(left, weight - left, read(work.totals, neuron))
            write(lists, at + _STOP, cut)
            write(lists, at + _WEIGHT, left)
            write(lists, above + _BEFORE, before + left)
            write(lists, above + _WEIGHT, weight - left)
        write(lists, above + _START, cut)
        write(lists, above + _STOP, stop)
        write(work.readings, neuron, reading)
    belief = first_belief(work.readings[0])
    for stage in range(stages):
        reading = read(work.readings, read(layers.stages, stage))
        if reading != SILENT:
            surprise = read(work.surprises, top * stages + stage)
            write(work.surprises, top * stages + stage, surprise + surprise_of(-belief))
            write(work.surprises, (top + 1) * stages + stage, surprise + surprise_of(belief))
            belief = corrected(layers.blend, stage, reading, belief, surprise)
    return np.float64(belief)


@inlined
def _swap_rows(rows: Array, top: int) -> None:
    width = rows.size // len(rows)
    for i in range(top * width, (top + 1) * width):
        lower = read(rows, i)
        write(rows, i, read(rows, i + width))
        write(rows, i + width, lower)


@subroutine
def _explore(
    layers: Layers, work: Workspace, group: int, floor: float, k: int, ids: Array, probs: Array
) -> int:
    """List the tokens under the node `group`, the likelier side first, and return their number.

    A node whose probability is below `floor` stays closed. With a `k` of 0 it is listed as a
    group, `~node`. Otherwise the best `k` tokens are kept, in order, or with `ANY` the first.
    """
    nodes, top, size = layers.tree.nodes, 0, 0
    while top >= 0:
        node, prob = work.nodes[top], work.probs[top]  # a leaf stands as `~leaf`
        is_above = 0 <= node < group  # nodes are in preorder, so this is on the way to the group
        if node >= 0 and (is_above or node == group or prob >= floor):
            low, middle, high = int64(nodes[node, 0]), int64(nodes[node, 1]), nodes[node, 2]
            odds = math.exp(_split_top(layers, work, top, middle))
            work.nodes[top] = node + 1 if middle - low > 1 else ~low
            work.nodes[top + 1] = node + middle - low if high - middle > 1 else ~middle
            work.probs[top], work.probs[top + 1] = prob / (1 + odds), prob * odds / (1 + odds)
            if nodes[group, 0] >= middle if is_above else (k != 0 and odds < 1):
                _swap_rows(work.nodes, top)
                _swap_rows(work.probs, top)
                _swap_rows(work.lists, top)
                _swap_rows(work.surprises, top)
            if is_above:
                work.probs[top] = 1.0
            else:
                top += 1
            continue
        top -= 1
        if k == 0:
            ids[size], probs[size] = layers.tree.tokens[~node] if node < 0 else ~node, prob
            size += 1
        elif node < 0 and prob >= floor:
            if k == ANY:
                ids[0], probs[0] = layers.tree.tokens[~node], prob
                return 1
            rank, size = min(size, k - 1), min(size + 1, k)
            while rank and probs[rank - 1] < prob:
                ids[rank], probs[rank] = ids[rank - 1], probs[rank - 1]
                rank -= 1
            ids[rank], probs[rank] = layers.tree.tokens[~node], prob
            floor = probs[k - 1] if size == k else floor
    return size


@kernel
def _find_likeliest(
    layers: Layers,
    features: ContextFeatures,
    positions: Array,
    floors: Array,
    k: int,
    work: Workspace,
    tokens: Array,
    probs: Array,
) -> None:
    for i in range(len(positions)):
        _open_root(layers, features, positions[i : i + 1], work)
        _explore(layers, work, int64(0), floors[i], k, tokens[i], probs[i])


def likeliest(
    layers: Layers, features: ContextFeatures, positions: Array, floors: Array, k: int
) -> tuple[Array, Array]:
    """The `[positions, k]` best tokens and their probabilities; -1 and 0 for any below a floor."""
    tokens, probs = np.full((len(positions), abs(k)), -1), np.zeros((len(positions), abs(k)))
    if k:
        positions, work = frozen(positions, np.int64), Workspace.for_layers(layers)
        _find_likeliest(layers, features, positions, floors, k, work, tokens, probs)
    return tokens, probs


@kernel
def _next_outcomes(
    layers: Layers,
    traits: Array,
    features: ContextFeatures,
    last_seen: Array,
    prepared: int,
    position: Array,
    group: int,
    floor: float,
    work: Workspace,
    ids: Array,
    probs: Array,
) -> int:
    """The fields and links are `prepared` for so many positions, and catch up first."""
    address = work.addresses[:1]
    extend_features(features, traits, layers.taps, last_seen, address, prepared, position[0])
    _open_root(layers, features, position, work)
    return _explore(layers, work, group, floor, int64(0), ids, probs)


class TextState(FeatureState):
    """The step path."""

    def __init__(self, layers: Layers, traits: Array) -> None:
        super().__init__(layers.taps, len(layers.heads), 0, layers.tree)
        self._layers, self._traits, self._work = layers, traits, Workspace.for_layers(layers)
        self._ids, self._probs = np.empty(len(traits), np.int64), np.empty(len(traits))

    def outcomes(self, group: int, min_prob: float) -> tuple[Array, Array]:
        text = self._traits, self._features, self._last_seen, self._prepared
        asked = frozen([self._length], np.int64), int(~group), float(min_prob)
        size = _next_outcomes(self._layers, *text, *asked, self._work, self._ids, self._probs)
        self._prepared = self._length + 1
        return self._ids[:size], self._probs[:size]

    def next_log_probs(self) -> Array:
        tokens, probs = self.outcomes(ALL_TOKENS, 0.0)
        log_probs = np.empty(len(tokens))
        log_probs[tokens] = np.log(np.maximum(probs, 1e-300))
        return log_probs
