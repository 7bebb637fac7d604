"""RAM neurons: alone, in layers, and as tables over whole numbers."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tallylm.arrays import Array, spans
from tallylm.errors import require
from tallylm.parallel import map_shards
from tallylm.ramnet.bits import as_bits, packed
from tallylm.ramnet.kernels import gather_addresses
from tallylm.ramnet.memory import LEVEL_OF_CODE, TRUE, Backend, Cells, Memory
from tallylm.ramnet.parts import Part

NO_WIRE = -1
_ADDRESSES_AT_ONCE = 1 << 16
_LEVEL_SCORES = np.array([0, 0.25, 0.75, 1])


def random_wiring(inputs: int, neurons: int, bits: int, seed: int = 0) -> Array:
    """No neuron reads an input twice, and every input is read before any is read again."""
    require(neurons >= 1 and 0 <= bits <= min(inputs, 64), "a neuron reads up to 64 of the inputs")
    chance, wiring = np.random.default_rng(seed), np.empty((neurons, bits), np.int64)
    unread = np.zeros(0, np.int64)
    for wires in wiring:
        if len(unread) < bits:
            fresh = chance.permutation(inputs)
            unread = np.concatenate(
                [unread, fresh[np.argsort(np.isin(fresh, unread), kind="stable")]]
            )
        wires[:], unread = unread[:bits], unread[bits:]
    return wiring


def padded_wiring(wiring: Sequence[Sequence[int]] | Array) -> Array:
    padded = np.full((len(wiring), max(map(len, wiring), default=0)), NO_WIRE)
    for own, wires in zip(padded, wiring, strict=True):
        own[: len(wires)] = wires
    return padded


def check_wires(wiring: Array, inputs: int) -> None:
    inside = ((wiring >= NO_WIRE) & (wiring < inputs)).all()
    require(inputs >= 1 and inside, f"a wire must name one of the {inputs} inputs")
    require((wiring != NO_WIRE).sum(1).max(initial=0) <= 64, "a neuron reads 0 to 64 bits")


class RAMLayer(Part):
    """Neurons that each read some input bits, high bit first, as the address of a cell.

    Inputs are `[..., inputs]` and results `[..., neurons]`.
    """

    def __init__(
        self,
        inputs: int,
        wiring: Sequence[Sequence[int]] | Array,
        cells: Cells = "ternary",
        *,
        labels: int = 2,
        backend: Backend = "auto",
    ) -> None:
        """`wiring` lists the inputs of each neuron. They may differ in number."""
        self.inputs, self.wiring = inputs, padded_wiring(wiring)
        self.memory = Memory((self.wiring != NO_WIRE).sum(1).tolist(), cells, labels, backend)
        self._restored()

    @classmethod
    def random(
        cls,
        inputs: int,
        neurons: int,
        bits: int,
        cells: Cells = "ternary",
        *,
        labels: int = 2,
        backend: Backend = "auto",
        seed: int = 0,
    ) -> "RAMLayer":
        wiring = random_wiring(inputs, neurons, bits, seed)
        return RAMLayer(inputs, wiring, cells, labels=labels, backend=backend)

    def __len__(self) -> int:
        return len(self.wiring)

    def __call__(self, x: ArrayLike) -> Array:
        """A bit from each neuron: 0 if its cell is empty. A counting cell gives its top label."""
        if self.memory.cells == "counting":
            labels: Array = self.tallies(x).argmax(-1)
            return labels.astype(np.uint8) if self.memory.labels <= 2 else labels
        return (self.codes(x) >= TRUE).view(np.uint8)

    def codes(self, x: ArrayLike) -> Array:
        """Each cell as it is stored: for ternary ones `EMPTY`, `FALSE` or `TRUE`."""
        require(self.memory.cells != "counting", "counting cells hold tallies")
        return self._read(x, lambda addresses: self.memory.codes(addresses).T)

    def scores(self, x: ArrayLike, empty: float = 0.0) -> Array:
        """From 0 to 1. An empty ternary cell scores `empty`."""
        ternary = self.memory.cells == "ternary"
        by_code = np.array([empty, 0.0, 1.0, 1.0]) if ternary else _LEVEL_SCORES[LEVEL_OF_CODE]
        scores: Array = by_code[self.codes(x)]
        return scores

    def tallies(self, x: ArrayLike) -> Array:
        """`[..., neurons, labels]`."""
        require(self.memory.cells == "counting", "only counting cells hold tallies")
        return self._read(x, lambda addresses: self.memory.tallies(addresses).swapaxes(0, 1))

    def classify(self, x: ArrayLike) -> Array:
        """The label that most neurons have seen here, with ties broken by bleaching; or -1."""
        require(self.memory.cells == "counting", "only counting cells classify")
        return self._read(x, self.memory.winners)

    def write(self, x: ArrayLike, targets: ArrayLike, overwrite: bool = False) -> int:
        """Train on a target for each row, or for each row and neuron; -1 skips one.

        Ternary cells are only filled, unless `overwrite`. Return how many cells disagreed.
        """
        bits, wanted = as_bits(x, self.inputs), np.asarray(targets)
        fits = wanted.shape in (bits.shape[:-1], (*bits.shape[:-1], len(self)))
        require(fits, "give one target for each row, or one for each row and neuron")
        rows = bits.reshape(-1, self.inputs)
        wanted = wanted.reshape(len(rows), len(self) if wanted.ndim == bits.ndim else 1)
        self.memory.check_targets(wanted)
        return sum(
            self.memory.write(self._addresses(rows[part]), wanted[part].T, overwrite)
            for part in self._blocks(len(rows))
        )

    def _read(self, x: ArrayLike, look: Callable[[Array], Array]) -> Array:
        bits = as_bits(x, self.inputs)
        rows = bits.reshape(-1, self.inputs)
        parts = map_shards(lambda part: look(self._addresses(rows[part])), self._blocks(len(rows)))
        found = np.concatenate(list(parts))
        return found.reshape((*bits.shape[:-1], *found.shape[1:]))

    def _blocks(self, rows: int) -> list[slice]:
        size = max(64, _ADDRESSES_AT_ONCE // len(self))
        return [slice(*span) for span in spans(max(rows, 1), size)]

    def _addresses(self, rows: Array) -> Array:
        addresses = np.empty((len(self), len(rows)), np.uint64)
        gather_addresses(packed(rows), self.wiring, addresses)
        return addresses

    def _restored(self) -> None:
        self.wiring = self.wiring.astype(np.int64).reshape(
            len(self.memory.widths), self.wiring.shape[1]
        )
        check_wires(self.wiring, self.inputs)


class RAMNeuron(RAMLayer):
    """A layer of one."""

    def __init__(
        self,
        inputs: int,
        wires: Sequence[int],
        cells: Cells = "ternary",
        *,
        labels: int = 2,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(inputs, [wires], cells, labels=labels, backend=backend)


class RAMTable(Part):
    """One counting neuron, wired to every bit of some whole numbers, each below its size."""

    def __init__(self, sizes: Sequence[int], labels: int) -> None:
        self.sizes = list(map(int, sizes))
        width = sum((size - 1).bit_length() for size in self.sizes)
        # Tables are made by the thousand, so only the smallest are dense.
        backend: Backend = "dense" if labels << width <= 1 << 16 else "sparse"
        self.memory = Memory([width], "counting", labels, backend)

    def add(
        self, fields: Sequence[ArrayLike], labels: ArrayLike, amounts: Array | None = None
    ) -> None:
        *own, wanted = np.broadcast_arrays(*fields, labels)
        self.memory.write(self._addresses(own), wanted.reshape(1, -1), amounts=amounts)

    def tallies(self, fields: Sequence[ArrayLike]) -> Array:
        own = np.broadcast_arrays(*fields)
        return self.memory.tallies(self._addresses(own)).reshape(*own[0].shape, self.memory.labels)

    def best(self, fields: Sequence[ArrayLike]) -> Array:
        """The commonest label. It is -1 for an empty cell, and wherever a field is -1."""
        own = np.broadcast_arrays(*fields)
        unknown = np.any([field < 0 for field in own], 0)
        tallies = self.tallies([np.where(unknown, 0, field) for field in own])
        return np.where(unknown | ~tallies.any(-1), -1, tallies.argmax(-1))

    def _addresses(self, fields: Sequence[Array]) -> Array:
        addresses = np.zeros((1, fields[0].size), np.uint64)
        for size, field in zip(self.sizes, fields, strict=True):
            values = field.ravel().astype(np.uint64)
            inside = field.dtype.kind in "iub" and int(values.max(initial=0)) < size
            require(inside or not field.size, "a field is outside its size, or not a whole number")
            addresses = addresses << np.uint64((size - 1).bit_length()) | values
        return addresses
