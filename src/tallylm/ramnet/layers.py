"""RAM neurons: alone, in layers, and as tables over whole numbers. Also their bits and wiring."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tallylm._base.arrays import Array, spans
from tallylm._base.errors import require
from tallylm._runtime.parallel import map_shards
from tallylm.ramnet.memory import LEVEL_OF_CODE, TRUE, Backend, Cells, Memory, gather_addresses
from tallylm.ramnet.parts import Part

NO_WIRE = -1  # pads the wiring of a narrower neuron
_ADDRESSES_AT_ONCE = 1 << 16
_LEVEL_SCORES = np.array([0, 0.25, 0.75, 1])

_MOST_NEGATIVES = 256


def to_bits(values: ArrayLike, width: int) -> Array:
    """Whole numbers as `width` bits each, high bit first, along a new last axis.

    Examples:
        >>> from tallylm.ramnet import to_bits
        >>> to_bits([6, 1], 4).tolist()
        [[0, 1, 1, 0], [0, 0, 0, 1]]
    """
    require(1 <= width <= 64, "a value has 1 to 64 bits")
    numbers = np.asarray(values)
    if numbers.dtype.kind == "f" and not isinstance(values, np.ndarray):  # as for [1, 2**63]
        numbers = np.array(values, object)
    fits = not numbers.size or 0 <= int(numbers.min()) <= int(numbers.max()) < 2**width
    require(fits and (numbers % 1 == 0).all(), f"values must be whole, from 0 to {2**width - 1}")
    shifts = np.arange(width, dtype=np.uint64)[::-1]
    return (numbers.astype(np.uint64)[..., None] >> shifts & np.uint64(1)).astype(np.uint8)


def from_bits(bits: ArrayLike) -> Array:
    """The inverse of `to_bits`: the last axis, read as an unsigned number."""
    array = as_bits(bits)
    require(array.shape[-1] <= 64, "a value has at most 64 bits")
    values: Array = array @ (np.uint64(1) << np.arange(array.shape[-1], dtype=np.uint64)[::-1])
    return values if array.shape[-1] == 64 else values.astype(np.int64)


def as_bits(values: ArrayLike, width: int | None = None) -> Array:
    """Check that these are bits, `width` of them along the last axis."""
    array = np.asarray(values)
    fits = array.ndim and width in (None, array.shape[-1])
    require(fits, f"expected rows of {width or 'some'} bits")
    if array.dtype == np.uint8:
        require(array.max(initial=0) <= 1, "bits must be 0 or 1")
        return array
    bits: Array = array == 1
    require(np.array_equal(bits, array), "bits must be 0 or 1")
    return bits.view(np.uint8)


def packed(rows: Array) -> Array:
    """Bit `i` of row `r` becomes bit `i % 64` of `words[i // 64, r]`."""
    data = np.zeros((len(rows), -(-rows.shape[1] // 64) * 8), np.uint8)
    data[:, : -(-rows.shape[1] // 8)] = np.packbits(rows, 1, bitorder="little")
    return np.ascontiguousarray(data.view("<u8").T)


def addresses_in(words: Array, wiring: Array) -> Array:
    """The `[neurons, rows]` addresses that a wiring reads from `packed` rows."""
    addresses = np.empty((len(wiring), words.shape[1]), np.uint64)
    gather_addresses(words, wiring, addresses)
    return addresses


def random_wiring(inputs: int, neurons: int, bits: int, seed: int = 0) -> Array:
    """A `[neurons, bits]` array of input numbers.

    No neuron reads an input twice, and every input is read before any is read again.
    """
    require(neurons >= 1 and 0 <= bits <= min(inputs, 64), "a neuron reads up to 64 of the inputs")
    rng, wiring = np.random.default_rng(seed), np.empty((neurons, bits), np.int64)
    unread = np.zeros(0, np.int64)
    for wires in wiring:
        if len(unread) < bits:
            fresh = rng.permutation(inputs)
            unread = np.append(unread, fresh[np.argsort(np.isin(fresh, unread), kind="stable")])
        wires[:], unread = unread[:bits], unread[bits:]
    return wiring


def padded_wiring(wiring: Sequence[Sequence[int]] | Array) -> Array:
    padded = np.full((len(wiring), max(map(len, wiring), default=0)), NO_WIRE)
    for row, wires in zip(padded, wiring, strict=True):
        row[: len(wires)] = wires
    return padded


def check_wires(wiring: Array, inputs: int) -> None:
    inside = ((wiring >= NO_WIRE) & (wiring < inputs)).all()
    require(inputs >= 1 and inside, f"a wire must name one of the {inputs} inputs")
    require((wiring != NO_WIRE).sum(1).max(initial=0) <= 64, "a neuron reads 0 to 64 bits")


class RAMLayer(Part):
    """Neurons that each read some input bits, high bit first, as the address of a cell.

    Inputs are `[..., inputs]` and results `[..., neurons]`. One call on many rows is far faster
    than a call for each.

    Args:
        inputs: The number of bits in a row.
        wiring: For each neuron, the inputs that it reads: up to 64, and not all need as many.
        cells: What a cell holds. A `ternary` cell is `EMPTY`, `FALSE` or `TRUE`. A `four-level`
            cell moves one level towards each target. A `counting` cell has a tally for each label.
        labels: The number of labels, for counting cells.
        backend: `dense` keeps every cell, and `sparse` only the written ones. They give the same
            answers. `auto` is dense up to 8 MB.

    Examples:
        >>> from tallylm.ramnet import RAMLayer, to_bits
        >>> layer = RAMLayer(4, [[0, 1], [2, 3]], "counting")
        >>> conflicts = layer.write(to_bits([1, 2, 12, 15], 4), [0, 0, 1, 1])
        >>> layer.classify(to_bits([2, 12], 4)).tolist()
        [0, 1]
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
        """A layer of `neurons` that each read `bits` inputs, chosen by `random_wiring`."""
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
        """Each cell as a number from 0 to 1. An empty ternary cell scores `empty`."""
        ternary = self.memory.cells == "ternary"
        by_code = np.array([empty, 0.0, 1.0, 1.0]) if ternary else _LEVEL_SCORES[LEVEL_OF_CODE]
        return by_code[self.codes(x)]

    def tallies(self, x: ArrayLike) -> Array:
        """The counts in each addressed cell, as `[..., neurons, labels]`."""
        require(self.memory.cells == "counting", "only counting cells hold tallies")
        return self._read(x, lambda addresses: self.memory.tallies(addresses).swapaxes(0, 1))

    def classify(self, x: ArrayLike) -> Array:
        """For each row, the label that most neurons have seen at its address, or -1 for none.

        A tie is broken by bleaching: ignoring ever larger tallies until one label leads.
        """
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
        return addresses_in(packed(rows), self.wiring)

    def _restored(self) -> None:
        shape = len(self.memory.widths), self.wiring.shape[1]
        self.wiring = self.wiring.astype(np.int64).reshape(shape)
        check_wires(self.wiring, self.inputs)


class RAMNeuron(RAMLayer):
    """A `RAMLayer` of one neuron, which reads the inputs listed in `wires`."""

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
    """One counting neuron whose address is some whole numbers, called fields.

    Args:
        sizes: For each field, how many values it can take.
        labels: How many labels a cell counts.

    Examples:
        >>> from tallylm.ramnet import RAMTable
        >>> table = RAMTable([10, 10], labels=19)
        >>> table.add([[2, 4], [3, 4]], [5, 8])  # 2 + 3 and 4 + 4
        >>> table.best([[2, 4, 9], [3, 4, 9]]).tolist()
        [5, 8, -1]
    """

    def __init__(self, sizes: Sequence[int], labels: int) -> None:
        self.sizes = list(map(int, sizes))
        width = sum((size - 1).bit_length() for size in self.sizes)
        # Tables are made by the thousand, so only the smallest are dense.
        backend: Backend = "dense" if labels << width <= 1 << 16 else "sparse"
        self.memory = Memory([width], "counting", labels, backend)

    def add(
        self, fields: Sequence[ArrayLike], labels: ArrayLike, amounts: Array | None = None
    ) -> None:
        """Count each label at its address, once or `amounts` times. A label of -1 is skipped."""
        *columns, wanted = np.broadcast_arrays(*fields, labels)
        self.memory.write(self._addresses(columns), wanted.reshape(1, -1), amounts=amounts)

    def tallies(self, fields: Sequence[ArrayLike]) -> Array:
        """The counts at each address, as `[..., labels]`."""
        columns = np.broadcast_arrays(*fields)
        return self.memory.tallies(self._addresses(columns)).reshape(
            *columns[0].shape, self.memory.labels
        )

    def best(self, fields: Sequence[ArrayLike]) -> Array:
        """The commonest label. It is -1 for an empty cell, and wherever a field is -1."""
        columns = np.broadcast_arrays(*fields)
        unknown = np.any([field < 0 for field in columns], 0)
        tallies = self.tallies([np.where(unknown, 0, field) for field in columns])
        return np.where(unknown | ~tallies.any(-1), -1, tallies.argmax(-1))

    def _addresses(self, fields: Sequence[Array]) -> Array:
        addresses = np.zeros((1, fields[0].size), np.uint64)
        for size, field in zip(self.sizes, fields, strict=True):
            values = field.ravel().astype(np.uint64)
            inside = field.dtype.kind in "iub" and int(values.max(initial=0)) < size
            require(inside or not field.size, "a field is outside its size, or not a whole number")
            addresses = addresses << np.uint64((size - 1).bit_length()) | values
        return addresses


def train_contrastive(
    layer: RAMLayer,
    inputs: ArrayLike,
    targets: ArrayLike,
    *,
    margin: float = 0.25,
    epochs: int = 3,
    seed: int = 0,
) -> int:
    """Train a layer again on the examples that it is closest to confusing, as with a triplet loss.

    Each example is compared with a positive, which has the same target, and with the hardest
    negative. If its output is not nearer the positive by `margin`, a share of the bits, all three
    are written again. Return how often that happened in the last epoch.
    """
    x, y = as_bits(inputs, layer.inputs), as_bits(targets, len(layer))
    paired = x.ndim == y.ndim == 2 and len(x) == len(y)
    require(paired, "give rows of inputs, and a target for each")
    kinds = np.unique(y, axis=0, return_inverse=True)[1].ravel()
    rng, missed = np.random.default_rng(seed), 0
    for _ in range(epochs if kinds.any() else 0):
        missed = 0
        for anchor in rng.permutation(len(x)):
            positive = rng.choice(np.flatnonzero(kinds == kinds[anchor]))
            negatives = rng.permutation(np.flatnonzero(kinds != kinds[anchor]))[:_MOST_NEGATIVES]
            outputs = layer(x[[anchor, positive, *negatives]])
            nearness = (outputs[1:] == outputs[0]).mean(1)
            if nearness[0] - nearness[1:].max() < margin:
                three = [positive, negatives[nearness[1:].argmax()], anchor]
                layer.write(x[three], y[three], overwrite=True)
                missed += 1
    return missed
