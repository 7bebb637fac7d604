"""Feed-forward parts. Each maps tokens `[..., bits]` one by one, by a rule or by tables."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm.ramnet.layers import RAMLayer, as_bits, from_bits, random_wiring, to_bits
from tallylm.ramnet.networks import RAMNetwork, RecurrentRAM
from tallylm.ramnet.parts import Part

_OPERATIONS = ("increment", "decrement", "add", "subtract", "complement", "caesar", "rot13")
_LETTERS = 26


class ComputedFFN(Part):
    """Arithmetic on a token as an unsigned number, with no training.

    Args:
        bits: The bits in a token.
        operation: `increment`, `decrement`, `add` or `subtract`, which stop at 0 and at the largest
            token; `complement`; or `caesar` or `rot13`, which rotate only the values below 26.
        constant: The amount, for `add`, `subtract` and `caesar`.

    Examples:
        >>> from tallylm.ramnet import ComputedFFN, from_bits, to_bits
        >>> from_bits(ComputedFFN(4, "add", 3)(to_bits([1, 14], 4))).tolist()
        [4, 15]
    """

    def __init__(self, bits: int, operation: str, constant: int = 1) -> None:
        require(operation in _OPERATIONS, f"the operation is one of {', '.join(_OPERATIONS)}")
        least = 5 if operation in ("caesar", "rot13") else 1
        require(least <= bits <= 62, f"{operation} takes tokens of {least} to 62 bits")
        self.bits, self.operation, self.constant = bits, operation, constant

    def __call__(self, x: ArrayLike) -> Array:
        values, top = from_bits(as_bits(x, self.bits)), 2**self.bits - 1
        steps = {"increment": 1, "decrement": -1, "subtract": -self.constant, "rot13": 13}
        step = steps.get(self.operation, self.constant)
        if self.operation == "complement":
            values = top - values
        elif self.operation in ("caesar", "rot13"):
            values = np.where(values < _LETTERS, (values + step % _LETTERS) % _LETTERS, values)
        else:
            values = np.clip(values + max(-top, min(step, top)), 0, top)
        return to_bits(values, self.bits)


def _paired(inputs: ArrayLike, targets: ArrayLike, bits: int) -> tuple[Array, Array]:
    x, y = as_bits(inputs, bits), as_bits(targets, bits)
    require(x.shape == y.shape, "give a target for each token")
    return x, y


class _LayerFFN(Part):
    """A counting neuron for each output bit. With `flip` it says whether to flip the input's."""

    def __init__(self, bits: int, wiring: list[range], flip: bool) -> None:
        self.layer, self.flip = RAMLayer(bits, wiring, "counting"), flip

    def __call__(self, x: ArrayLike) -> Array:
        return self.layer(x) ^ as_bits(x) * np.uint8(self.flip)

    def fit(self, inputs: ArrayLike, targets: ArrayLike) -> None:
        """Forget what was learned, and learn a target token for each input token."""
        x, y = _paired(inputs, targets, self.layer.inputs)
        self.erase()
        self.layer.write(x, y ^ x * np.uint8(self.flip))


class TableFFN(_LayerFFN):
    """A look-up table of whole tokens. It learns any map, but only for the tokens that it saw.

    With `flip`, cells hold which bits to flip, so an unseen token passes unchanged and is not
    zeros.
    """

    def __init__(self, bits: int, flip: bool = False) -> None:
        super().__init__(bits, [range(bits)] * bits, flip)


class GroupFFN(_LayerFFN):
    """Maps each group of `size` bits separately. `flip` is as for `TableFFN`."""

    def __init__(self, bits: int, size: int = 4, flip: bool = False) -> None:
        require(size >= 1, "a group has at least 1 bit")
        starts = (bit - bit % size for bit in range(bits))
        super().__init__(bits, [range(start, min(start + size, bits)) for start in starts], flip)


class BitFFN(_LayerFFN):
    """Each output bit reads only some input bits, so what it learns carries over to new tokens.

    Args:
        bits: The bits in a token.
        context: The `lower` bits, a `window` of `reach` bits either side, or the one bit that is
            `shifted` by `reach`.
        reach: See `context`.
        flip: Whether cells hold which bits to flip, and not the output itself.
    """

    def __init__(
        self,
        bits: int,
        context: Literal["lower", "window", "shifted"] = "lower",
        reach: int = 1,
        flip: bool = True,
    ) -> None:
        contexts = {
            "lower": lambda bit: range(bit + flip, bits),
            "window": lambda bit: range(max(0, bit - reach), min(bits, bit + reach + 1)),
            "shifted": lambda bit: range((bit + reach) % bits, (bit + reach) % bits + 1),
        }
        require(context in contexts, f"the context is one of {', '.join(contexts)}")
        # One other bit cannot say whether this one must flip.
        flip = flip and context != "shifted"
        super().__init__(bits, list(map(contexts[context], range(bits))), flip)


class RecurrentFFN(Part):
    """A `RecurrentRAM` swept from the lowest bit up, so it carries over to tokens of any width."""

    def __init__(self, most_states: int = 4, seed: int = 0) -> None:
        self.machine, self.seed = RecurrentRAM(2, 2, most_states), seed

    def __call__(self, x: ArrayLike) -> Array:
        bits = as_bits(x)
        output = self.machine(self._swept(bits))[:, ::-1]
        return as_bits(output == 1).reshape(bits.shape)

    def fit(self, inputs: ArrayLike, targets: ArrayLike) -> None:
        """Learn a target token for each input token."""
        self.machine.fit(self._swept(inputs), self._swept(targets), seed=self.seed)

    def _swept(self, x: ArrayLike) -> Array:
        bits = as_bits(x)
        return bits.reshape(-1, bits.shape[-1])[:, ::-1].astype(np.int64)


class GatedLayer(RAMLayer):
    """Gives 1 only where a second layer, wired differently, does too."""

    def __init__(self, inputs: int, wiring: Array, gate: RAMLayer) -> None:
        super().__init__(inputs, wiring)
        self.gate = gate

    def __call__(self, x: ArrayLike) -> Array:
        return super().__call__(x) & self.gate(x)

    def write(self, x: ArrayLike, targets: ArrayLike, overwrite: bool = False) -> int:
        wanted = np.asarray(targets).astype(np.int64)
        # One closed side is enough for a 0, so the gate closes only where the other is open.
        for_gate = np.where((wanted == 1) | (super().__call__(x) == 1), wanted, -1)
        conflicts = self.gate.write(x, for_gate, overwrite)
        return conflicts + super().write(x, np.where(wanted == 1, 1, -1), overwrite)


class TwoLayerFFN(Part):
    """A `RAMNetwork` with a hidden layer four times as wide as the token.

    Each neuron reads up to `wires` random inputs. If `gated`, a hidden bit is the AND of two
    neurons.
    """

    def __init__(self, bits: int, wires: int = 8, gated: bool = False, seed: int = 0) -> None:
        hidden, width = 4 * bits, min(bits, wires)
        wiring = random_wiring(bits, hidden, width, seed)
        gate = RAMLayer.random(bits, hidden, width, seed=seed + 1)
        first = GatedLayer(bits, wiring, gate) if gated else RAMLayer(bits, wiring)
        second = RAMLayer.random(hidden, bits, min(hidden, wires), seed=seed + 2)
        self.network, self.seed = RAMNetwork([first, second]), seed

    def __call__(self, x: ArrayLike) -> Array:
        return self.network(x)

    def fit(self, inputs: ArrayLike, targets: ArrayLike) -> None:
        """Forget what was learned, and learn a target token for each input token."""
        width = self.network.layers[0].inputs
        pairs = np.concatenate(_paired(inputs, targets, width), -1)
        x, y = np.split(np.unique(pairs.reshape(-1, 2 * width), axis=0), 2, 1)
        self.erase()
        self.network.fit(x, y, seed=self.seed)
