"""Layers on layers, trained by error detection and reconstruction (EDRA)."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tallylm.arrays import Array
from tallylm.errors import require
from tallylm.ramnet.bits import as_bits
from tallylm.ramnet.curriculum import stages
from tallylm.ramnet.layers import RAMLayer
from tallylm.ramnet.memory import EMPTY, FALSE
from tallylm.ramnet.parts import Part

_CONTRADICTED, _UNWRITTEN, _FLIPPED = 20, 10, 1
_BEAM, _MOST_FLIPS = 4, 3
_EXPLORING = 0.5


class _Step(NamedTuple):
    """One use of a layer. The last `free` bits of its input came from the step before."""

    layer: RAMLayer
    input: Array
    free: int


def reconstruct(
    layer: RAMLayer, x: Array, target: Array, free: int, chance: np.random.Generator
) -> Array:
    """An input on which `layer` can give `target`: `x` with few of its last `free` bits flipped."""

    # Always taking the cheapest input would freeze this layer as the first examples left it.
    noise = 2 * _CONTRADICTED if chance.random() < _EXPLORING else 1

    def costs(candidates: Array) -> Array:
        codes = layer.codes(candidates)
        each = np.where(codes == EMPTY, _UNWRITTEN, _CONTRADICTED * (codes != FALSE + target))
        flips = (candidates != x).sum(1)
        total: Array = each.sum(1) + _FLIPPED * flips + noise * chance.random(len(candidates))
        return total

    flips = np.eye(len(x), dtype=np.uint8)[len(x) - free :]
    beam, best, least = x[None], x, costs(x[None])[0]
    for count in range(1, min(free, _MOST_FLIPS) + 1):
        if least < count * _FLIPPED + 1:
            break
        candidates = (beam[:, None] ^ flips).reshape(-1, len(x))
        own = costs(candidates)
        beam = candidates[own.argsort()[:_BEAM]]
        if own.min() < least:
            best, least = beam[0], own.min()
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
        """Return the share of examples that come out right. `curriculum` is stages by length.

        A run that ends with errors is erased and begun again, `restarts` runs in all.
        """
        rows, wanted = list(map(as_bits, inputs)), as_bits(targets)
        require(len(rows) == len(wanted) > 0, "give some inputs, and a target for each")
        width = len(self._steps(rows[0])[-1].layer)
        require(wanted.shape[1:] == (width,), f"a target is a row of {width} bits")
        chance, right = np.random.default_rng(seed), 0.0
        for attempt in range(restarts):
            if attempt:
                self.erase()
            for lesson in stages(list(map(len, rows)), curriculum):
                for _ in range(epochs):
                    order = chance.permutation(lesson)
                    if not sum(self._correct(rows[i], wanted[i], chance) for i in order):
                        break
            outputs = np.array([top.layer(top.input) for *_, top in map(self._steps, rows)])
            if (right := float((outputs == wanted).all(1).mean())) == 1:
                break
        return right

    def _correct(self, x: Array, target: Array, chance: np.random.Generator) -> bool:
        """Write one example from the top down, and say whether it was wrong."""
        steps = self._steps(x)
        wrong = bool((steps[-1].layer(steps[-1].input) != target).any())
        for layer, given, free in reversed(steps):
            changed = free and (layer(given) != target).any()
            wanted = reconstruct(layer, given, target, free, chance) if changed else given
            layer.write(wanted, target, overwrite=True)
            target = wanted[len(wanted) - free :]
        return wrong


class RAMNetwork(_Reconstructing):
    """Ternary layers, each reading the one before."""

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
    """`state` reads each token and then its own last output. `output` reads its final one."""

    def __init__(self, state: RAMLayer, output: RAMLayer) -> None:
        require(state.inputs > len(state) == output.inputs, "the layers' sizes do not fit")
        _require_ternary([state, output])
        self.state, self.output = state, output

    def __call__(self, sequence: ArrayLike) -> Array:
        return self.output(self._steps(as_bits(sequence))[-1].input)

    def _steps(self, x: Array) -> list[_Step]:
        steps, state = [], np.zeros(len(self.state), np.uint8)
        for place, token in enumerate(x):
            steps.append(_Step(self.state, np.append(token, state), len(state) * (place > 0)))
            state = self.state(steps[-1].input)
        return [*steps, _Step(self.output, state, len(state) * bool(steps))]


def _require_ternary(layers: Sequence[RAMLayer]) -> None:
    require(all(layer.memory.cells == "ternary" for layer in layers), "the cells must be ternary")
