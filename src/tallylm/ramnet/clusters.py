"""Clusters of neurons as a classifier of very many labels, and their votes as probabilities.

`LabelClusters` has a cluster for each label, and a softmax over their votes. The other way is a
cluster for each bit of a label's id, whose probabilities multiply. Either has one fitted number:
the gain, which is an inverse temperature.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tallylm._base.arrays import Array, spans
from tallylm._base.errors import require
from tallylm._kernels.hashing import GOLDEN
from tallylm._kernels.jit import kernel
from tallylm._kernels.memory import keep_rolled, read, write
from tallylm._runtime.parallel import map_shards
from tallylm.ramnet.layers import addresses_in, as_bits, check_wires, packed, padded_wiring
from tallylm.ramnet.parts import Part
from tallylm.tables.counts import Counts, KeyShape, count_successors, merge
from tallylm.tables.packed import Tables, cursor_of, find_rows, symbol_at
from tallylm.tables.packing import pack

# What a counting cell says for a label, by its tally. Whole numbers add up in any order.
_UNIT = 1024
LOG_TALLIES = np.round(_UNIT * np.log(np.arange(1 << 16) + 0.5)).astype(np.int32)
SEEN = np.array([0, 1], np.int32)

_GAINS = np.log([0.01, 200.0])
_GOLDEN_SECTION = (5**0.5 - 1) / 2
_MOST_LOGIT = 20.0
_TOWARDS_ZERO = 1e-4  # breaks the tie of a cluster that has seen nothing

_ROWS_AT_ONCE, _VOTES_AT_ONCE = 512, 1 << 19


class VoteCounts(NamedTuple):
    """What a softmax over the labels needs to know of each row's votes."""

    target: Array  # int64[rows]: the votes for the row's target label
    histogram: Array  # int32[rows, neurons + 1]: how many labels have so many votes
    winner: Array  # int64[rows]: the first label with the most


class LabelClusters(Part):
    """A classifier for very many labels, each with a cluster of ternary neurons (as in WiSARD).

    Writing a row sets its label's cells to TRUE, and a label's votes are its neurons that hold
    TRUE. All clusters share one wiring. So an address lists the labels that hold TRUE there, and a
    row costs no more than those, however many labels there are.

    Args:
        inputs: The number of bits in a row.
        wiring: For each neuron of a cluster, the inputs that it reads.
        labels: The number of labels.

    Examples:
        >>> from tallylm.ramnet import LabelClusters
        >>> clusters = LabelClusters(4, [[0, 1], [2, 3]], labels=3)
        >>> clusters.write([[0, 0, 1, 1], [1, 1, 1, 1]], [0, 2])
        >>> clusters.votes([[1, 1, 1, 1]]).tolist()
        [[1, 0, 2]]
    """

    def __init__(self, inputs: int, wiring: Sequence[Sequence[int]] | Array, labels: int) -> None:
        self.inputs, self.wiring, self.labels = inputs, padded_wiring(wiring), labels
        self.erase()

    @classmethod
    def join(cls, parts: Sequence["LabelClusters"]) -> "LabelClusters":
        """The neurons of all the parts, with what they have learned."""
        joined = cls(parts[0].inputs, [w for part in parts for w in part.wiring], parts[0].labels)
        joined._keep(Tables.join([part._tables for part in parts]))
        return joined

    def __len__(self) -> int:
        return len(self.wiring)

    def erase(self) -> None:
        require(len(self) and self.labels >= 1, "there must be a neuron and a label")
        self._keep(Tables.join([pack(Counts.allocate(0), self._shape)] * len(self)))

    def write(self, x: ArrayLike, labels: ArrayLike) -> None:
        """Learn rows of bits, each with its label."""
        words, wanted = packed(as_bits(x, self.inputs)), self._checked(labels)
        require(words.shape[1] == len(wanted), "give one label for each row")
        rows = np.arange(len(wanted))

        def written(neuron: int) -> Tables:
            (addresses,) = _addresses(words, self.wiring[neuron : neuron + 1])
            new = count_successors(addresses, rows, wanted, self._shape)
            keys, tallies = merge([self._tables.unpack(neuron), new])
            return pack(Counts(keys, np.ones_like(tallies)), self._shape)

        self._keep(Tables.join(list(map_shards(written, range(len(self))))))

    def votes(self, x: ArrayLike) -> Array:
        """`[rows, labels]`: how many of each label's neurons hold TRUE."""
        return self._votes(self._rows(as_bits(x, self.inputs)))

    def with_votes(self, x: ArrayLike, least: Array) -> tuple[Array, Array, Array]:
        """The rows and labels that have at least their row's `least` votes, and those votes."""
        rows, found = self._rows(as_bits(x, self.inputs)), [np.zeros((3, 0), np.int64)]
        for start, stop in spans(len(least), max(1, _VOTES_AT_ONCE // self._capacity)):
            votes = self._votes(np.ascontiguousarray(rows[:, start:stop]))
            cells = np.flatnonzero(votes >= least[start:stop, None].astype(votes.dtype))
            row, labels = np.divmod(cells, self.labels)
            found.append(np.stack([start + row, labels, votes[row, labels]]))
        row, labels, votes = np.hstack(found)
        return row, labels, votes

    def vote_counts(self, x: ArrayLike, labels: ArrayLike) -> VoteCounts:
        """A summary of each row's votes, which is all that a softmax at its label needs."""
        bits, wanted = as_bits(x, self.inputs), self._checked(labels)
        require(len(bits) == len(wanted), "give one label for each row")
        target, winner = np.zeros((2, len(bits)), np.int64)
        counts = VoteCounts(target, np.zeros((len(bits), len(self) + 1), np.int32), winner)

        def count(span: tuple[int, int]) -> None:
            part, scratch = slice(*span), np.zeros((2, self._capacity + 1), np.int32)
            share = VoteCounts(*(column[part] for column in counts))
            _count_votes(self._tables, self._rows(bits[part]), wanted[part], scratch, share)

        list(map_shards(count, spans(len(bits), _ROWS_AT_ONCE)))
        counts.histogram[:, 0] = self.labels - counts.histogram.sum(axis=1)
        return counts

    def tallies(self, x: ArrayLike, labels: ArrayLike) -> Array:
        """`[2, rows, neurons]`: whether the label holds TRUE there, and how many labels do."""
        words, wanted = packed(as_bits(x, self.inputs)), self._checked(labels)
        neurons = enumerate(_addresses(words, self.wiring))
        return np.stack([self._tables.tallies(n, addresses, wanted) for n, addresses in neurons], 2)

    def sizes(self) -> dict[str, int]:
        """How many addresses were written (`contexts`), and how many cells (`transitions`)."""
        return self._tables.describe()

    @property
    def _shape(self) -> KeyShape:
        return KeyShape.for_symbols(self.labels, 40)

    @property
    def _capacity(self) -> int:
        """No stored symbol can pass it, even in an altered file."""
        return 1 << self._shape.symbol_bits

    def _checked(self, labels: ArrayLike) -> Array:
        wanted = np.asarray(labels)
        whole = wanted.ndim == 1 and (wanted.dtype.kind in "iu" or not len(wanted))
        inside = whole and 0 <= wanted.min(initial=0) <= wanted.max(initial=0) < self.labels
        require(inside, f"a label is a whole number from 0 to {self.labels - 1}")
        return wanted.astype(np.int32)

    def _rows(self, bits: Array) -> Array:
        words, rows = packed(bits), np.empty((len(self) + 1, len(bits), 2), np.int64)
        for neuron, addresses in enumerate(_addresses(words, self.wiring)):
            find_rows(self._tables, neuron, addresses, rows[neuron], rows[-1])
        return rows[:-1]

    def _votes(self, rows: Array) -> Array:
        votes = np.zeros((rows.shape[1], self._capacity), np.int32)
        _add_votes(self._tables, rows, votes)
        return votes[:, : self.labels]

    def _keep(self, tables: Tables) -> None:
        self.cells = tables._asdict()
        self._restored()

    def _restored(self) -> None:
        self.wiring = self.wiring.astype(np.int64).reshape(len(self.wiring), self.wiring.shape[1])
        check_wires(self.wiring, self.inputs)
        self._tables = Tables.restore(self.cells, len(self))
        if any(self._tables.shape(neuron) != self._shape for neuron in range(len(self))):
            raise ValueError("the cells do not match the labels")


def _addresses(words: Array, wiring: Array) -> Array:
    found = addresses_in(words, wiring)
    hashed: Array = (found ^ found >> np.uint64(32)) * GOLDEN | np.uint64(1)
    return hashed


@kernel
def _add_votes(tables: Tables, rows: Array, votes: Array) -> None:
    for neuron in range(len(rows)):
        cursor = cursor_of(tables, neuron)
        for row in range(len(votes)):
            for entry in range(rows[neuron, row, 0], rows[neuron, row, 1]):
                votes[row, symbol_at(tables.entries, cursor, entry)] += 1


@kernel
def _count_votes(
    tables: Tables, rows: Array, labels: Array, scratch: Array, counts: VoteCounts
) -> None:
    votes, named = scratch[0], scratch[1]
    for row in range(len(labels)):
        count = 0
        for neuron in range(len(rows)):
            cursor = cursor_of(tables, neuron)
            for entry in range(rows[neuron, row, 0], rows[neuron, row, 1]):
                keep_rolled()
                label = symbol_at(tables.entries, cursor, entry)
                before = read(votes, label)
                write(votes, label, before + 1)
                write(named, count, label)
                count += before == 0
        counts.target[row] = votes[labels[row]]
        best, histogram = 0xFFFFFFFF, counts.histogram[row]
        for i in range(count):
            label = read(named, i)
            received = min(read(votes, label), len(rows))
            write(histogram, received, read(histogram, received) + 1)
            write(votes, label, 0)
            best = max(best, received << 32 | 0xFFFFFFFF - label)
        counts.winner[row] = 0xFFFFFFFF - (best & 0xFFFFFFFF)


class Predictions(NamedTuple):
    """For some rows, the target's log probability and whether it is the likeliest, by gain."""

    log_probs: Callable[[float], Array]
    hits: Callable[[float], Array]


def fit_gain(log_probs: Callable[[float], Array]) -> float:
    """The gain that makes the targets likeliest, by golden-section search."""

    def loss(point: float) -> float:
        return -float(log_probs(float(np.exp(point))).sum())

    low, high = _GAINS
    left, right = high - _GOLDEN_SECTION * (high - low), low + _GOLDEN_SECTION * (high - low)
    at_left, at_right = loss(left), loss(right)
    for _ in range(13):
        if at_left <= at_right:
            high, right, at_right = right, left, at_left
            at_left = loss(left := high - _GOLDEN_SECTION * (high - low))
        else:
            low, left, at_left = left, right, at_right
            at_right = loss(right := low + _GOLDEN_SECTION * (high - low))
    return float(np.exp((left + right) / 2))


def log_shares(votes: Array, histogram: Array, gain: float) -> Array:
    """A softmax over shares of votes. `histogram[row, v]` labels have `v` votes."""
    most = histogram.shape[1] - 1
    weights = np.exp(gain * np.arange(most + 1) / most)
    logs: Array = gain * votes / most - np.log(histogram @ weights)
    return logs


def bit_logits(sums: Array, neurons: Array) -> Array:
    """Each cluster's mean log odds, from `[clusters, rows, 2]` sums of `LOG_TALLIES`."""
    logits: Array = (sums[..., 1] - sums[..., 0]) / (_UNIT * neurons[:, None])
    return logits


def bit_shares(logits: Array, gain: float) -> Array:
    """The probability that each bit is 1."""
    scaled = np.clip(gain * logits, -_MOST_LOGIT, _MOST_LOGIT) - _TOWARDS_ZERO
    shares: Array = 1 / (1 + np.exp(-scaled))
    return shares


def id_log_probs(shares: Array, bits: Array, ids: int) -> Array:
    """The product of the `[bits, rows]` probabilities, renormalised over the first `ids`."""
    return np.log(_product(shares, bits) / _over_ids(shares, ids).total)


def is_likeliest_id(shares: Array, bits: Array, ids: int) -> Array:
    return _product(shares, bits) >= _over_ids(shares, ids).greatest * (1 - 1e-9)


def likely_ids(shares: Array, ids: int, min_prob: float) -> tuple[Array, Array, Array]:
    """The rows and ids whose probabilities reach `min_prob`, and those. A bit only lowers one."""
    rows, probs = np.arange(shares.shape[1]), 1 / _over_ids(shares, ids).total
    found = np.zeros_like(rows)
    for position, one in zip(reversed(range(len(shares))), shares, strict=True):
        probs = np.append(probs * (1 - one[rows]), probs * one[rows])
        rows, found = np.tile(rows, 2), np.append(found, found | 1 << position)
        kept = (probs >= min_prob) & (found < ids)
        rows, found, probs = rows[kept], found[kept], probs[kept]
    return rows, found, probs


def _product(shares: Array, bits: Array) -> Array:
    product: Array = np.where(bits, shares, 1 - shares).prod(axis=0)
    return product


class _OverIds(NamedTuple):
    """For each row, of the products of the first so many ids."""

    total: Array
    greatest: Array


def _over_ids(shares: Array, ids: int) -> _OverIds:
    found = np.ones((3, shares.shape[1]))
    _combine_bits(np.ascontiguousarray(shares, np.float64), int(ids) - 1, found)
    return _OverIds(found[0], found[1])


@kernel
def _combine_bits(shares: Array, last_id: int, found: Array) -> None:
    """A bit at a time from the lowest. Where no id bounds the lower bits, they sum to 1."""
    total, greatest, unbounded_greatest = found[0], found[1], found[2]
    for position in range(len(shares)):
        ones = shares[len(shares) - 1 - position]
        may_be_one = last_id >> position & 1
        for row in range(len(ones)):
            one, unbounded = read(ones, row), read(unbounded_greatest, row)
            zero = 1 - one
            if may_be_one:
                write(total, row, zero + one * read(total, row))
                write(greatest, row, max(zero * unbounded, one * read(greatest, row)))
            else:
                write(total, row, zero * read(total, row))
                write(greatest, row, zero * read(greatest, row))
            write(unbounded_greatest, row, unbounded * max(zero, one))
