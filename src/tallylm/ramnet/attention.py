"""Trained attention: each head is a neuron that votes on pairs of a query and a key.

A sequence is `[length, bits]`. A pair is described by fields of bits (offsets, equalities, and the
tokens themselves), and training chooses which fields each head reads.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tallylm._base.arrays import Array, offsets_of
from tallylm._base.errors import require
from tallylm.ramnet.choices import BestAnswers, Candidates, grow_wiring, judge, last_in_cell
from tallylm.ramnet.ffn import TableFFN
from tallylm.ramnet.layers import RAMLayer, as_bits, from_bits, to_bits
from tallylm.ramnet.parts import Part

_REACH = 8  # positions further apart than this all look alike
_POSITION_FIELDS = (4, 4, 3, 3, 1)  # the bits of each number in `_pairs_of`

Mask = Literal["causal", "full", "window"]
Combine = Literal["top", "majority", "xor"]
Tie = Literal["latest", "earliest"]

_HEAD_SHARE = 0.7  # of the sequences, from which each head chooses its wiring
_LEAST_GAIN = 0.005
_ALIGNING_ROUNDS = 12
_SETTLED = 0.9  # merit a query, at which unchanged keys are taken as the values


class _Pairs(NamedTuple):
    """One row for each query and each key that it may see."""

    queries: Array  # int64[pairs]
    keys: Array  # int64[pairs]
    bits: Array  # uint8[pairs, bits]


class Downstream(NamedTuple):
    """What becomes of an attention's output before it is compared with the target."""

    result: Callable[[Array, Array], Array]  # from queries, and the keys that they read
    mapped: bool  # whether a table that is yet to be trained comes after that


def as_sequence(x: ArrayLike, bits: int | None = None) -> Array:
    sequence = as_bits(x, bits)
    require(sequence.ndim == 2, "a sequence is an array of [length, bits]")
    return sequence


class VotingAttention(Part):
    """What both kinds of trained attention share. See `SoftRAMAttention` for the options."""

    def __init__(
        self,
        query_bits: int,
        key_bits: int,
        value_bits: int,
        *,
        heads: int = 8,
        mask: Mask = "full",
        window: int = 4,
        combine: Combine = "top",
        top_k: int = 2,
        tie: Tie = "latest",
        content: bool = True,
        seed: int = 0,
    ) -> None:
        sized = 1 <= min(query_bits, key_bits, value_bits) <= max(key_bits, value_bits) <= 63
        require(sized, "a token has 1 to 63 bits")
        require(min(heads, window, top_k) >= 1, "heads, window and top_k must be at least 1")
        require(mask in ("causal", "full", "window"), "the mask is causal, full or window")
        require(combine in ("top", "majority", "xor"), "combine takes top, majority or xor")
        require(tie in ("latest", "earliest"), "tie takes latest or earliest")
        self.query_bits, self.key_bits, self.value_bits = query_bits, key_bits, value_bits
        self.mask, self.window, self.combine, self.top_k = mask, window, combine, top_k
        self.tie, self.content, self.seed = tie, content, seed
        self.heads = RAMLayer(self._fields[-1].stop, [[]] * heads, "counting")
        self.changes = RAMLayer(key_bits, [range(key_bits)] * value_bits, "counting")

    def values(self, keys: Array) -> Array:
        """Each key's value. Cells hold which bits to flip, so an unseen key passes unchanged."""
        flips = self.changes(keys)
        return flips ^ keys if self.key_bits == self.value_bits else flips

    def _weights(self, queries: Array, keys: Array) -> Array:
        weights: Array = np.zeros((len(queries), len(keys)))
        pairs = self._pairs(queries, keys)
        weights[pairs.queries, pairs.keys] = self.heads(pairs.bits).mean(1)
        return weights

    def _attend(self, queries: Array, keys: Array) -> Array:
        weights, values = self._weights(queries, keys), self.values(keys).astype(np.int64)
        if self.combine == "majority":
            return as_bits(2 * weights @ values > weights.sum(1, keepdims=True) + 1e-9)
        if self.tie == "latest":
            weights, values = weights[:, ::-1], values[::-1]
        count = self.top_k if self.combine == "xor" else 1
        best = np.argsort(-weights, 1, kind="stable")[:, :count]
        voted = np.take_along_axis(weights, best, 1) > 0
        output: Array = ((values[best] * voted[..., None]).sum(1) % 2).astype(np.uint8)
        return output

    def _fit(
        self,
        queries: Sequence[ArrayLike],
        keys: Sequence[ArrayLike],
        targets: Sequence[ArrayLike],
        downstream: Downstream | None = None,
    ) -> None:
        """Which key each query should read is a hidden choice: any whose value is its target."""
        asked = [as_sequence(x, self.query_bits) for x in queries]
        offered = [as_sequence(x, self.key_bits) for x in keys]
        wanted = [as_sequence(y, self.value_bits) for y in targets]
        lengths = list(map(len, asked))
        alike = lengths == list(map(len, wanted)) and len(offered) == len(asked)
        require(alike and any(lengths), "give some sequences, and a target for each query")
        pairs = list(map(self._pairs, asked, offered))
        starts = offsets_of(lengths)[:-1]
        questions = np.concatenate([p.queries + at for p, at in zip(pairs, starts, strict=True)])
        tokens = np.concatenate([x[p.keys] for x, p in zip(offered, pairs, strict=True)])
        bits = np.concatenate([p.bits for p in pairs])
        order = np.argsort(questions, kind="stable")
        if self.tie == "earliest":
            order = np.argsort(-questions, kind="stable")[::-1]
        questions, tokens, bits = questions[order], tokens[order], bits[order]
        goals = np.concatenate(wanted)[questions]
        folds = np.repeat(np.arange(len(lengths)), lengths)
        columns = np.array([from_bits(bits[:, field]) for field in self._fields], np.uint64)

        def rows(results: Array) -> Candidates:
            return Candidates(questions, (results == goals).all(1).astype(np.int64), folds, 1)

        self.changes.erase()
        if downstream:
            results = downstream.result(np.concatenate(asked)[questions], tokens)
            if downstream.mapped:
                chosen = _aligned(questions, columns, results, goals)
                table = TableFFN(self.value_bits)
                table.fit(results[chosen], goals[chosen])
                results = table(results)
            self._fit_heads(rows(results), columns, bits)
            return
        merit = self._wire(rows(self.values(tokens)), columns)[0]
        reads = np.flatnonzero(goals.any(1))  # zeros need no key: they are what no votes give
        if self.content and merit < _SETTLED * len(np.unique(questions[reads])) and len(reads):
            aligned = _aligned(questions[reads], columns[:, reads], tokens[reads], goals[reads])
            chosen = reads[aligned]
            kept = tokens[chosen] if self.key_bits == self.value_bits else np.uint8(0)
            self.changes.write(tokens[chosen], goals[chosen] ^ kept)
            if self._wire(rows(self.values(tokens)), columns)[0] <= merit:
                self.changes.erase()
        self._fit_heads(rows(self.values(tokens)), columns, bits)

    def _fit_heads(self, rows: Candidates, columns: Array, bits: Array) -> None:
        rng, wirings = np.random.default_rng(self.seed), []
        for _ in range(len(self.heads)):
            drawn = (rng.random(rows.folds[-1] + 1) < _HEAD_SHARE)[rows.folds[rows.questions]]
            sample = rows._replace(questions=rows.questions[drawn], right=rows.right[drawn])
            wirings.append(self._wire(sample, columns[:, drawn])[1])
        wires = [[bit for field in wiring for bit in self._fields[field]] for wiring in wirings]
        self.heads = RAMLayer(self.heads.inputs, wires, "counting")
        # Only the key that would win a tie within its cell is evidence about that cell.
        counts = [last_in_cell(rows, self._addresses(columns, wiring)) for wiring in wirings]
        self.heads.write(bits, np.where(np.transpose(counts), rows.right[:, None], -1))

    def _wire(self, rows: Candidates, columns: Array) -> tuple[float, list[int]]:
        blank = BestAnswers.blank(len(rows.folds))
        return grow_wiring(
            lambda wiring: judge(rows, self._addresses(columns, wiring), blank).merit,
            range(len(columns)),
            least_gain=_LEAST_GAIN * len(rows.folds),
        )

    def _addresses(self, columns: Array, wiring: list[int]) -> Array:
        addresses = np.zeros(columns.shape[1], np.uint64)
        for field in wiring:
            addresses = addresses << np.uint64(len(self._fields[field])) | columns[field]
        return addresses

    @property
    def _fields(self) -> list[range]:
        """The groups of a pair's bits that are wired as one, those that carry over best first."""
        widths = self.query_bits, self.key_bits
        singles = 2 + min(widths) + sum(widths) if self.content else 0
        bounds = offsets_of([*_POSITION_FIELDS, *[1] * singles]).tolist()
        return list(map(range, bounds, bounds[1:]))

    def _pairs(self, queries: Array, keys: Array) -> _Pairs:
        back = np.arange(len(queries))[:, None] - np.arange(len(keys))
        reach = self.window if self.mask == "window" else len(queries)
        allowed = (self.mask == "full") | ((back >= 0) & (back < reach))
        return _pairs_of(queries, keys, allowed, self.content)


class SoftRAMAttention(VotingAttention):
    """Self-attention that learns which token each position should read, and how to change it.

    Each head is a neuron that votes for or against a key, and a key's weight is its share of the
    votes. A query with no votes gives zeros. `fit` assumes that each output comes from one key.

    The options are:

    - `heads` (8): how many neurons vote.
    - `mask`: `causal`, `full`, or `window` for the last `window` (4) tokens, the query included.
    - `combine`: the value of the `top` key (the default), the weighted `majority` of each bit, or
      the `xor` of the `top_k` (2) values.
    - `tie`: whether the `latest` (the default) or the `earliest` of equal keys wins.
    - `content` (true): whether heads may read the tokens, and not only their positions.
    - `seed` (0): picks the examples from which each head chooses its wiring.

    Examples:
        >>> from tallylm.ramnet import SoftRAMAttention, from_bits, to_bits
        >>> inputs = [to_bits(range(n, 2 * n), 4) for n in range(2, 8)]
        >>> attention = SoftRAMAttention(4, mask="full")
        >>> attention.fit(inputs, [x[::-1] for x in inputs])
        >>> from_bits(attention(to_bits([9, 1, 15], 4))).tolist()
        [15, 1, 9]
    """

    def __init__(self, bits: int, *, mask: Mask = "causal", **options: Any) -> None:
        super().__init__(bits, bits, bits, mask=mask, **options)

    def __call__(self, x: ArrayLike) -> Array:
        sequence = as_sequence(x, self.key_bits)
        return self._attend(sequence, sequence)

    def weights(self, x: ArrayLike) -> Array:
        """`[queries, keys]`: the share of the heads that vote for each pair."""
        sequence = as_sequence(x, self.key_bits)
        return self._weights(sequence, sequence)

    def fit(
        self,
        inputs: Sequence[ArrayLike],
        targets: Sequence[ArrayLike],
        downstream: Downstream | None = None,
    ) -> None:
        """Learn from sequences and their targets.

        A block passes `downstream` to have only the routing learned, while keys pass unchanged.
        """
        self._fit(inputs, inputs, targets, downstream)


class RAMCrossAttention(VotingAttention):
    """Attention from one sequence to another, such as from a decoder to an encoder.

    The tokens of the two may differ in width, and outputs have `value_bits`, by default the
    queries'. The options are `SoftRAMAttention`'s, but the default mask is `full`.
    """

    def __init__(
        self, query_bits: int, key_bits: int, value_bits: int | None = None, **options: Any
    ) -> None:
        super().__init__(query_bits, key_bits, value_bits or query_bits, **options)

    def __call__(self, queries: ArrayLike, keys: ArrayLike) -> Array:
        return self._attend(as_sequence(queries, self.query_bits), as_sequence(keys, self.key_bits))

    def fit(
        self, queries: Sequence[ArrayLike], keys: Sequence[ArrayLike], targets: Sequence[ArrayLike]
    ) -> None:
        """Learn from pairs of sequences, with a target token for each query."""
        self._fit(queries, keys, targets)


def _pairs_of(queries: Array, keys: Array, allowed: Array, content: bool) -> _Pairs:
    """Describe each allowed pair. No position is absolute, so what is learned holds at any length.

    With `content`, it also says whether the key equals the query, whether the token before the key
    does (as in an induction head), which bits are equal, and the bits of both.
    """
    q, k = np.nonzero(allowed)
    from_end = len(keys) - 1 - k
    numbers = [
        np.clip(k - q, -_REACH, _REACH - 1) + _REACH,
        np.clip(from_end - q, -_REACH, _REACH - 1) + _REACH,
        np.minimum(k, _REACH - 1),
        np.minimum(from_end, _REACH - 1),
        (k < q).astype(int),
    ]
    columns = list(map(to_bits, numbers, _POSITION_FIELDS))
    if content:
        shared = min(queries.shape[1], keys.shape[1])
        equal = queries[q, :shared] == keys[k, :shared]
        follows_equal = (queries[q, :shared] == keys[k - 1, :shared]).all(1) & (k > 0)
        columns += [equal.all(1), follows_equal, equal, queries[q], keys[k]]
    return _Pairs(q, k, np.column_stack(columns).astype(np.uint8))


def _aligned(questions: Array, columns: Array, tokens: Array, goals: Array) -> Array:
    """The row that each question most likely reads, when the map of values is unknown too.

    Where a query looks and what a key turns into are each re-estimated from the other.
    """

    def rates(cells: Array, among: Array) -> Array:
        return np.bincount(cells, shares)[cells] / among

    tokens, goals = np.unique(from_bits(tokens), return_inverse=True)[1], from_bits(goals)
    both = np.unique(np.column_stack([tokens, goals]), axis=0, return_inverse=True)[1].ravel()
    cells = columns.astype(np.int64)
    shares = 1 / np.bincount(questions)[questions]
    for _ in range(_ALIGNING_ROUNDS):
        looks = np.max([rates(field, np.bincount(field)[field]) for field in cells], 0)
        shares = looks * rates(both, np.bincount(tokens, shares)[tokens]) + 1e-12
        shares /= np.bincount(questions, shares)[questions]
    order = np.lexsort((shares, questions))
    chosen: Array = order[np.append(np.diff(questions[order]) > 0, True)]
    return chosen
