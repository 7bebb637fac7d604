"""Attention that moves whole tokens, by their places or by their order."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from tallylm.arrays import Array
from tallylm.errors import require
from tallylm.ramnet.attention import Above, SoftRAMAttention, as_sequence
from tallylm.ramnet.parts import Part
from tallylm.ramnet.recurrent import NO_OUTPUT, RecurrentRAM

PATTERNS = ("copy", "shift", "reverse", "first", "last", "broadcast")
_MOST_PAIRS = 1000  # a table of 15 cells needs no more


class PositionOnlyAttention(Part):
    """Routing sees places only, so it holds for any tokens.

    With a `pattern` it is computed: `shift` reads `place` tokens back, `broadcast` reads the
    token at `place`, and a place outside the sequence gives zeros. With none, `fit` learns it.
    """

    def __init__(self, bits: int, pattern: str | None = None, place: int = 1) -> None:
        require(pattern in (None, *PATTERNS), f"the pattern is one of {', '.join(PATTERNS)}")
        self.bits, self.pattern, self.place = bits, pattern, place
        self.router = None if pattern else SoftRAMAttention(bits, mask="full", content=False)

    @property
    def trainable(self) -> bool:
        return self.router is not None

    def __call__(self, x: ArrayLike) -> Array:
        if self.router:
            return self.router(x)
        sequence = as_sequence(x, self.bits)
        own, last = np.arange(len(sequence)), len(sequence) - 1
        sources = own, own - self.place, last - own, 0 * own, last + 0 * own, self.place + 0 * own
        source = dict(zip(PATTERNS, sources, strict=True))[str(self.pattern)]
        inside = (source >= 0) & (source <= last)
        output: Array = sequence[source * inside] * inside[:, None]
        return output

    def fit(
        self, inputs: Sequence[ArrayLike], targets: Sequence[ArrayLike], above: Above | None = None
    ) -> None:
        require(self.router, "a computed pattern has nothing to learn")
        assert self.router
        self.router.fit(inputs, targets, above)


class ComputedSortingAttention(Part):
    """Output `i` is the token of rank `i` as an unsigned number. Equal tokens keep their order."""

    def __init__(self, descending: bool = False) -> None:
        self.descending = descending

    def order(self, x: ArrayLike) -> Array:
        return np.lexsort((as_sequence(x) ^ np.uint8(self.descending)).T[::-1])

    def __call__(self, x: ArrayLike) -> Array:
        output: Array = as_sequence(x)[self.order(x)]
        return output


class ComputedMinMaxAttention(Part):
    """The least token, or the `greatest`, at every place."""

    def __init__(self, greatest: bool = False) -> None:
        self.sorter = ComputedSortingAttention(greatest)

    def __call__(self, x: ArrayLike) -> Array:
        ordered = self.sorter(x)
        return ordered[:1].repeat(len(ordered), 0)


class RAMSortingAttention(Part):
    """Learns an order from sorted sequences.

    A recurrent table reads two tokens bit by bit and says whether the first goes after the
    second. A token's rank is the number that it goes after.
    """

    def __init__(self, seed: int = 0) -> None:
        self.comparator, self.seed = RecurrentRAM(5, 2, 3), seed

    def order(self, x: ArrayLike) -> Array | None:
        """None if a comparison meets an empty cell."""
        sequence = as_sequence(x)
        first, second = np.indices((len(sequence),) * 2).reshape(2, -1)
        after = self.comparator(self._side_by_side(sequence[first], sequence[second]))[:, -1]
        after[first == second] = 0
        ranks = np.bincount(first, after, len(sequence))
        return None if (after < 0).any() else ranks.argsort(kind="stable")

    def __call__(self, x: ArrayLike) -> Array:
        """Where it cannot tell the order, it leaves the sequence as it is."""
        order = self.order(x)
        return as_sequence(x) if order is None else as_sequence(x)[order]

    def fit(self, inputs: Sequence[ArrayLike], targets: Sequence[ArrayLike]) -> None:
        """A target that is not its input in another order says nothing, and is passed over."""
        require(len(inputs) == len(targets), "give a target for each sequence")
        both = zip(map(as_sequence, inputs), map(as_sequence, targets), strict=True)
        ordered = [y for x, y in both if sorted(x.tolist()) == sorted(y.tolist())]
        self.erase()
        if not (pairs := [pair for y in ordered for pair in combinations(y, 2)]):
            return
        pairs = pairs[:: 1 + len(pairs) // _MOST_PAIRS]
        early, late = np.array(pairs).swapaxes(0, 1)
        x = self._side_by_side(np.concatenate([early, late]), np.concatenate([late, early]))
        y = np.full(x.shape, NO_OUTPUT)
        y[:, -1] = np.append(np.zeros(len(pairs)), (early != late).any(1))
        self.comparator.fit(x, y, seed=self.seed)

    def _side_by_side(self, first: Array, second: Array) -> Array:
        """Pairs of bits from the lowest up, then a mark that asks for the verdict."""
        return np.column_stack([(2 * first + second)[:, ::-1], np.full(len(first), 4)])
