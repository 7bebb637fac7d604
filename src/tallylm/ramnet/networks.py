"""Networks of layers, trained without gradients: stacked, or swept along a sequence.

`RAMNetwork` and `RecurrentNetwork` train by error detection and reconstruction (EDRA). On an error,
a search finds a nearby input on which the top layer can be right, and that becomes the target of
the layer below. `RecurrentRAM` is a finite-state machine, trained by EM.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tallylm._base.arrays import Array, offsets_of
from tallylm._base.errors import require
from tallylm.ramnet.layers import RAMLayer, RAMTable, as_bits
from tallylm.ramnet.memory import EMPTY, FALSE
from tallylm.ramnet.parts import Part
from tallylm.ramnet.states import NO_OUTPUT, StateLearner, Transductions, run_states

# What an input costs for each cell that disagrees, each empty cell, and each flipped bit.
_CONTRADICTED, _UNWRITTEN, _FLIPPED = 20, 10, 1
_BEAM, _MOST_FLIPS = 4, 3
_EXPLORING = 0.5

_ROUNDS = 40  # of EM, in a stage
_VALIDATE_EVERY = 8


def stages(difficulties: ArrayLike, count: int) -> Iterator[Array]:
    """A curriculum: the indices of the examples to train on at each of `count` stages.

    Easier examples stay in, and the last stage has all.

    Examples:
        >>> from tallylm.ramnet import stages
        >>> [indices.tolist() for indices in stages([3, 1, 9, 5], 2)]
        [[0, 1], [0, 1, 2, 3]]
    """
    require(count >= 1, "a curriculum has at least 1 stage")
    difficulty = np.asarray(difficulties)
    levels = np.unique(difficulty)
    ends = np.unique(np.ceil(np.arange(1, count + 1) * len(levels) / count).astype(int))
    return (np.flatnonzero(difficulty <= levels[end - 1]) for end in ends)


class _Step(NamedTuple):
    """One use of a layer. The last `free` bits of its input came from the step before."""

    layer: RAMLayer
    input: Array
    free: int


def _reconstruct(
    layer: RAMLayer, x: Array, target: Array, free: int, rng: np.random.Generator
) -> Array:
    """An input on which `layer` can give `target`: `x` with few of its last `free` bits flipped."""

    # Always taking the cheapest input would freeze this layer as the first examples left it.
    noise = 2 * _CONTRADICTED if rng.random() < _EXPLORING else 1

    def costs(candidates: Array) -> Array:
        codes = layer.codes(candidates)
        each = np.where(codes == EMPTY, _UNWRITTEN, _CONTRADICTED * (codes != FALSE + target))
        flips = (candidates != x).sum(1)
        total: Array = each.sum(1) + _FLIPPED * flips + noise * rng.random(len(candidates))
        return total

    flips = np.eye(len(x), dtype=np.uint8)[len(x) - free :]
    beam, best, least = x[None], x, costs(x[None])[0]
    for count in range(1, min(free, _MOST_FLIPS) + 1):
        if least < count * _FLIPPED + 1:
            break
        candidates = (beam[:, None] ^ flips).reshape(-1, len(x))
        prices = costs(candidates)
        beam = candidates[prices.argsort()[:_BEAM]]
        if prices.min() < least:
            best, least = beam[0], prices.min()
    return best


class _Reconstructing(Part):
    @abstractmethod
    def _steps(self, x: Array) -> list[_Step]: ...

    def fit(
        self,
        inputs: Sequence[ArrayLike] | Array,
        targets: ArrayLike,
        *,
        epochs: int = 30,
        restarts: int = 1,
        curriculum: int = 1,
        seed: int = 0,
    ) -> float:
        """Train for up to `epochs` passes, and return the share of examples that come out right.

        A run that ends with errors is erased and begun again, `restarts` runs in all. `curriculum`
        is a number of stages, from the shortest inputs up.
        """
        rows, wanted = list(map(as_bits, inputs)), as_bits(targets)
        require(len(rows) == len(wanted) > 0, "give some inputs, and a target for each")
        width = len(self._steps(rows[0])[-1].layer)
        require(wanted.shape[1:] == (width,), f"a target is a row of {width} bits")
        rng, right = np.random.default_rng(seed), 0.0
        for attempt in range(restarts):
            if attempt:
                self.erase()
            for stage in stages(list(map(len, rows)), curriculum):
                for _ in range(epochs):
                    order = rng.permutation(stage)
                    if not sum(self._correct(rows[i], wanted[i], rng) for i in order):
                        break
            outputs = np.array([top.layer(top.input) for *_, top in map(self._steps, rows)])
            if (right := float((outputs == wanted).all(1).mean())) == 1:
                break
        return right

    def _correct(self, x: Array, target: Array, rng: np.random.Generator) -> bool:
        """Write one example from the top down, and say whether it was wrong."""
        steps = self._steps(x)
        wrong = bool((steps[-1].layer(steps[-1].input) != target).any())
        for layer, given, free in reversed(steps):
            changed = free and (layer(given) != target).any()
            wanted = _reconstruct(layer, given, target, free, rng) if changed else given
            layer.write(wanted, target, overwrite=True)
            target = wanted[len(wanted) - free :]
        return wrong


class RAMNetwork(_Reconstructing):
    """Ternary layers, each reading the outputs of the one before.

    Training through the layers is a random search, and suits small networks.

    Examples:
        >>> from tallylm.ramnet import RAMLayer, RAMNetwork, to_bits
        >>> x = to_bits(range(16), 4)
        >>> network = RAMNetwork([RAMLayer(4, [[0, 1], [2, 3]]), RAMLayer(2, [[0, 1]])])
        >>> network.fit(x, x.sum(1, keepdims=True) % 2, restarts=3)  # parity
        1.0
    """

    def __init__(self, layers: Sequence[RAMLayer]) -> None:
        self.layers = list(layers)
        fitting = all(len(a) == b.inputs for a, b in pairwise(layers))
        require(layers and fitting, "each layer must have an input for each neuron below it")
        _require_ternary(layers)

    def __call__(self, x: ArrayLike) -> Array:
        bits = as_bits(x)
        for layer in self.layers:
            bits = layer(bits)
        return bits

    def _steps(self, x: Array) -> list[_Step]:
        steps = [_Step(self.layers[0], x, 0)]
        for layer in self.layers[1:]:
            steps.append(_Step(layer, steps[-1].layer(steps[-1].input), layer.inputs))
        return steps


class RecurrentNetwork(_Reconstructing):
    """Two ternary layers that map a `[length, bits]` sequence to one row of bits.

    Args:
        state: Reads each token, followed by its last output, which starts as zeros.
        output: Reads the final output of `state`.
    """

    def __init__(self, state: RAMLayer, output: RAMLayer) -> None:
        require(state.inputs > len(state) == output.inputs, "the layers' sizes do not fit")
        _require_ternary([state, output])
        self.state, self.output = state, output

    def __call__(self, sequence: ArrayLike) -> Array:
        return self.output(self._steps(as_bits(sequence))[-1].input)

    def _steps(self, x: Array) -> list[_Step]:
        steps, state = [], np.zeros(len(self.state), np.uint8)
        for position, token in enumerate(x):
            steps.append(_Step(self.state, np.append(token, state), len(state) * (position > 0)))
            state = self.state(steps[-1].input)
        return [*steps, _Step(self.output, state, len(state) * bool(steps))]


def _require_ternary(layers: Sequence[RAMLayer]) -> None:
    require(all(layer.memory.cells == "ternary" for layer in layers), "the cells must be ternary")


class RecurrentRAM(Part):
    """A finite-state transducer that discovers its states from inputs and outputs alone.

    At each step, one table at (input, state) gives the output, and another the next state. The
    first state is 0.

    Args:
        inputs: The number of input symbols.
        outputs: The number of output symbols.
        most_states: The most states that `fit` tries.
    """

    states: int
    move: RAMTable
    emit: RAMTable

    def __init__(self, inputs: int, outputs: int, most_states: int = 4) -> None:
        require(min(inputs, outputs, most_states) >= 1, "sizes must be at least 1")
        self.inputs, self.outputs, self.most_states = inputs, outputs, most_states
        self._start(1)

    def __call__(self, rows: ArrayLike) -> Array:
        """`[rows, length]` symbols in and out. After an empty cell, or an input of -1, it is -1."""
        inputs = np.asarray(rows)
        require(inputs.ndim == 2, "give rows of symbols, all of one length")
        states = np.zeros(inputs.shape, np.int64)
        for step in range(1, inputs.shape[1]):
            states[:, step] = self.move.best([inputs[:, step - 1], states[:, step - 1]])
        return self.emit.best([inputs, states])

    def fit(
        self,
        inputs: Sequence[Sequence[int]] | Array,
        outputs: Sequence[Sequence[int]] | Array,
        *,
        seed: int = 0,
        restarts: int = 8,
        curriculum: int = 4,
    ) -> float:
        """Learn from sequences and an output for each step, which may be -1 for unknown.

        The states that would reproduce the outputs are counted, round after round, in
        `curriculum` stages by length. The fewest states that do best on an eighth of the examples
        are kept, and then count that eighth too. Return the share of it that they got right.
        """
        lengths = np.array(list(map(len, inputs)))
        alike = len(lengths) and lengths.tolist() == list(map(len, outputs))
        require(alike, "give some sequences, each with as many outputs as inputs")
        x, y = np.concatenate(list(inputs)), np.concatenate(list(outputs))
        known = (x >= 0) & (x < self.inputs) & (y >= NO_OUTPUT) & (y < self.outputs)
        require(known.all(), "a symbol is outside the numbers of inputs and outputs")
        rng, offsets = np.random.default_rng(seed), offsets_of(lengths)
        data = Transductions(x.astype(np.int64), y.astype(np.int64), offsets)
        aside = np.arange(len(lengths)) % _VALIDATE_EVERY == _VALIDATE_EVERY - 1
        training, example = np.flatnonzero(~aside), np.repeat(np.arange(len(lengths)), lengths)
        staged = [training[part] for part in stages(lengths[training], curriculum)]
        best = -1.0, np.zeros((self.inputs, 1), np.int64)
        for states in [1, *[n for n in range(2, self.most_states + 1) for _ in range(restarts)]]:
            moves = StateLearner(data, (self.inputs, states), rng).learn(staged, _ROUNDS)
            visited = self._count(data, moves, ~aside[example])
            wrong = (self.emit.best([data.inputs, visited]) != y) & (y != NO_OUTPUT)
            right = np.bincount(example, wrong, len(lengths)) == 0
            if (score := float(right[aside if aside.any() else training].mean())) > best[0]:
                best = score, moves
            if score == 1:
                break
        self._count(data, best[1], np.ones(len(x), np.bool_))
        return best[0]

    def _start(self, states: int) -> None:
        self.states = states
        self.move = RAMTable([self.inputs, states], states)
        self.emit = RAMTable([self.inputs, states], self.outputs)

    def _count(self, data: Transductions, moves: Array, counted: Array) -> Array:
        """Write the cells that the counted rows visit, and return the state at every row."""
        self._start(moves.shape[1])
        visited = run_states(moves, data.inputs, data.offsets)
        cells = [data.inputs[counted], visited[counted]]
        self.emit.add(cells, data.outputs[counted])
        self.move.add(cells, moves[tuple(cells)])
        return visited
