"""Trained attention: heads vote on each pair of tokens. A sequence is `[length, bits]`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tallylm._base.arrays import Array, offsets_of
from tallylm._base.errors import require
from tallylm.ramnet.choices import Rows, Standing, grow_wiring, judge, last_in_cell
from tallylm.ramnet.ffn import TableFFN
from tallylm.ramnet.layers import RAMLayer, as_bits, from_bits, to_bits
from tallylm.ramnet.parts import Part

# --- What an attention head can be wired to read of a query and a key.

_REACH = 8  # places further apart than this all look alike
_POSITION_FIELDS = (4, 4, 3, 3, 1)


class Pairs(NamedTuple):
    """One row for each query and each key that it may see."""

    queries: Array
    keys: Array
    bits: Array


def fields_of(query_bits: int, key_bits: int, content: bool) -> list[range]:
    """The groups of bits of a pair that are wired as one. Those that carry over best come first."""
    singles = 2 + min(query_bits, key_bits) + query_bits + key_bits if content else 0
    bounds = offsets_of([*_POSITION_FIELDS, *[1] * singles]).tolist()
    return list(map(range, bounds, bounds[1:]))


def pairs_of(queries: Array, keys: Array, allowed: Array, content: bool) -> Pairs:
    """No place is absolute: each is an offset, or a distance from either end."""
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
    return Pairs(q, k, np.column_stack(columns).astype(np.uint8))


# --- Trained attention: heads vote on each pair of tokens. A sequence is `[length, bits]`.

Mask = Literal["causal", "full", "window"]
Combine = Literal["top", "majority", "xor"]
Tie = Literal["latest", "earliest"]

_HEAD_SHARE = 0.7  # of the sequences, from which each head chooses its wiring
_LEAST_GAIN = 0.005
_ALIGNING_ROUNDS = 12
_SETTLED = 0.9  # merit a query, at which unchanged keys are taken as the values


class Above(NamedTuple):
    """What becomes of an attention's output before it is held to the target."""

    result: Callable[[Array, Array], Array]  # from queries, and the keys that they read
    mapped: bool  # whether a table that is yet to be trained comes after that


def as_sequence(x: ArrayLike, bits: int | None = None) -> Array:
    sequence = as_bits(x, bits)
    require(sequence.ndim == 2, "a sequence is an array of [length, bits]")
    return sequence


class VotingAttention(Part):
    """A key's weight is the share of heads that vote for it. With no votes the output is zeros."""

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
        """A `window` is causal, and counts the query's own place."""
        require(
            1 <= min(query_bits, key_bits, value_bits) <= max(key_bits, value_bits) <= 63,
            "a token has 1 to 63 bits",
        )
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
        """The tables hold which bits to flip, so a key that they never saw passes unchanged."""
        flips = self.changes(keys)
        values: Array = flips ^ keys if self.key_bits == self.value_bits else flips
        return values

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
        best = np.argsort(-weights, 1, kind="stable")[
            :, : self.top_k if self.combine == "xor" else 1
        ]
        voted = np.take_along_axis(weights, best, 1) > 0
        output: Array = ((values[best] * voted[..., None]).sum(1) % 2).astype(np.uint8)
        return output

    def _fit(
        self,
        queries: Sequence[ArrayLike],
        keys: Sequence[ArrayLike],
        targets: Sequence[ArrayLike],
        above: Above | None = None,
    ) -> None:
        """Which key each query should read is a hidden choice: any whose value is its target."""
        asked = [as_sequence(x, self.query_bits) for x in queries]
        offered = [as_sequence(x, self.key_bits) for x in keys]
        wanted = [as_sequence(y, self.value_bits) for y in targets]
        lengths = list(map(len, asked))
        alike = lengths == list(map(len, wanted)) and len(offered) == len(asked)
        require(alike and any(lengths), "give some sequences, and a target for each query")
        pairs = list(map(self._pairs, asked, offered))
        questions = np.concatenate(
            [p.queries + at for p, at in zip(pairs, offsets_of(lengths), strict=False)]
        )
        tokens = np.concatenate([x[p.keys] for x, p in zip(offered, pairs, strict=True)])
        bits = np.concatenate([p.bits for p in pairs])
        order = np.argsort(questions, kind="stable")
        if self.tie == "earliest":
            order = np.argsort(-questions, kind="stable")[::-1]
        questions, tokens, bits = questions[order], tokens[order], bits[order]
        goals = np.concatenate(wanted)[questions]
        folds = np.repeat(np.arange(len(lengths)), lengths)
        columns = np.array([from_bits(bits[:, field]) for field in self._fields], np.uint64)

        def rows() -> Rows:
            return Rows(questions, (self.values(tokens) == goals).all(1).astype(np.int64), folds, 1)

        self.changes.erase()
        if above:
            results = above.result(np.concatenate(asked)[questions], tokens)
            if above.mapped:
                chosen = _aligned(questions, columns, from_bits(results), from_bits(goals))
                table = TableFFN(self.value_bits)
                table.fit(results[chosen], goals[chosen])
                results = table(results)
            right = (results == goals).all(1).astype(np.int64)
            self._fit_heads(Rows(questions, right, folds, 1), columns, bits)
            return
        merit = self._wire(rows(), columns)[0]
        reads = np.flatnonzero(goals.any(1))  # zeros need no key: they are what no votes give
        if self.content and merit < _SETTLED * len(np.unique(questions[reads])) and len(reads):
            own = (
                questions[reads],
                columns[:, reads],
                from_bits(tokens[reads]),
                from_bits(goals[reads]),
            )
            chosen = reads[_aligned(*own)]
            kept = tokens[chosen] if self.key_bits == self.value_bits else np.uint8(0)
            self.changes.write(tokens[chosen], goals[chosen] ^ kept)
            if self._wire(rows(), columns)[0] <= merit:
                self.changes.erase()
        self._fit_heads(rows(), columns, bits)

    def _fit_heads(self, rows: Rows, columns: Array, bits: Array) -> None:
        rng, wirings = np.random.default_rng(self.seed), []
        for _ in range(len(self.heads)):
            own = (rng.random(rows.folds[-1] + 1) < _HEAD_SHARE)[rows.folds[rows.questions]]
            sample = rows._replace(questions=rows.questions[own], right=rows.right[own])
            wirings.append(self._wire(sample, columns[:, own])[1])
        wires = [[bit for field in wiring for bit in self._fields[field]] for wiring in wirings]
        self.heads = RAMLayer(self.heads.inputs, wires, "counting")
        # Only the key that would win a tie within its cell is evidence about that cell.
        counts = [last_in_cell(rows, self._addresses(columns, wiring)) for wiring in wirings]
        self.heads.write(bits, np.where(np.transpose(counts), rows.right[:, None], -1))

    def _wire(self, rows: Rows, columns: Array) -> tuple[float, list[int]]:
        blank = Standing.blank(len(rows.folds))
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
        return fields_of(self.query_bits, self.key_bits, self.content)

    def _pairs(self, queries: Array, keys: Array) -> Pairs:
        back = np.arange(len(queries))[:, None] - np.arange(len(keys))
        reach = self.window if self.mask == "window" else len(queries)
        allowed = (self.mask == "full") | ((back >= 0) & (back < reach))
        return pairs_of(queries, keys, allowed, self.content)


class SoftRAMAttention(VotingAttention):
    """A sequence attends to itself. The options are `VotingAttention`'s; the mask is causal."""

    def __init__(self, bits: int, *, mask: Mask = "causal", **options: Any) -> None:
        super().__init__(bits, bits, bits, mask=mask, **options)

    def __call__(self, x: ArrayLike) -> Array:
        sequence = as_sequence(x, self.key_bits)
        return self._attend(sequence, sequence)

    def weights(self, x: ArrayLike) -> Array:
        sequence = as_sequence(x, self.key_bits)
        return self._weights(sequence, sequence)

    def fit(
        self, inputs: Sequence[ArrayLike], targets: Sequence[ArrayLike], above: Above | None = None
    ) -> None:
        """With `above`, only the routing is learned, and keys pass unchanged."""
        self._fit(inputs, inputs, targets, above)


class RAMCrossAttention(VotingAttention):
    """A decoder's tokens attend to an encoder's, which may have another width."""

    def __init__(
        self, query_bits: int, key_bits: int, value_bits: int | None = None, **options: Any
    ) -> None:
        super().__init__(query_bits, key_bits, value_bits or query_bits, **options)

    def __call__(self, queries: ArrayLike, keys: ArrayLike) -> Array:
        return self._attend(as_sequence(queries, self.query_bits), as_sequence(keys, self.key_bits))

    def fit(
        self, queries: Sequence[ArrayLike], keys: Sequence[ArrayLike], targets: Sequence[ArrayLike]
    ) -> None:
        self._fit(queries, keys, targets)


def _aligned(questions: Array, columns: Array, tokens: Array, goals: Array) -> Array:
    """The row that each question most likely reads, when the map of values is unknown too.

    Where a query looks and what a key turns into are each re-estimated from the other.
    """

    def rates(cells: Array, among: Array) -> Array:
        rate: Array = np.bincount(cells, shares)[cells] / among
        return rate

    tokens = np.unique(tokens, return_inverse=True)[1]
    both = np.unique(np.column_stack([tokens, goals]), axis=0, return_inverse=True)[1].ravel()
    cells = columns.astype(np.int64)
    shares = 1 / np.bincount(questions)[questions]
    for _ in range(_ALIGNING_ROUNDS):
        looks = np.max([rates(own, np.bincount(own)[own]) for own in cells], 0)
        shares = looks * rates(both, np.bincount(tokens, shares)[tokens]) + 1e-12
        shares /= np.bincount(questions, shares)[questions]
    order = np.lexsort((shares, questions))
    chosen: Array = order[np.append(np.diff(questions[order]) > 0, True)]
    return chosen
