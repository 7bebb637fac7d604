"""The RAM Transformer: attention and feed-forward parts in blocks and stacks, joined by XOR.

First come the attentions that only move whole tokens, by position or by order. A sequence is
`[length, bits]`. A "computed" part follows a fixed rule, and needs no training.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm.ramnet.assembly import CANCELS, Shares, fit_best, fit_stack, shares_right
from tallylm.ramnet.attention import Downstream, RAMCrossAttention, SoftRAMAttention, as_sequence
from tallylm.ramnet.layers import from_bits, to_bits
from tallylm.ramnet.networks import RecurrentRAM
from tallylm.ramnet.parts import Answer, Part, Symbols
from tallylm.ramnet.programs.symbols import SymbolProgram
from tallylm.ramnet.states import NO_OUTPUT

_PATTERNS = ("copy", "shift", "reverse", "first", "last", "broadcast")
_MOST_PAIRS = 1000  # a table of 15 cells needs no more

_MOST_BITS_TO_INVERT = 20
_SECONDS = 150.0


class PositionOnlyAttention(Part):
    """Moves tokens by their positions alone, so it holds for any tokens.

    Args:
        bits: The bits in a token.
        pattern: `copy`, `shift`, `reverse`, `first`, `last` or `broadcast`. With none, `fit` learns
            the routing.
        position: How far back `shift` reads, or which token `broadcast` reads. A position outside
            the sequence gives zeros.

    Examples:
        >>> from tallylm.ramnet import PositionOnlyAttention, from_bits, to_bits
        >>> from_bits(PositionOnlyAttention(3, "shift")(to_bits([5, 6, 7], 3))).tolist()
        [0, 5, 6]
    """

    def __init__(self, bits: int, pattern: str | None = None, position: int = 1) -> None:
        require(pattern in (None, *_PATTERNS), f"the pattern is one of {', '.join(_PATTERNS)}")
        self.bits, self.pattern, self.place = bits, pattern, position  # files store `place`
        self.router = None if pattern else SoftRAMAttention(bits, mask="full", content=False)

    @property
    def trainable(self) -> bool:
        """Whether it has no pattern, and so must be fitted."""
        return self.router is not None

    def __call__(self, x: ArrayLike) -> Array:
        if self.router:
            return self.router(x)
        sequence = as_sequence(x, self.bits)
        here, last = np.arange(len(sequence)), len(sequence) - 1
        sources = here, here - self.place, last - here, 0, last, self.place
        source = np.full(len(sequence), sources[_PATTERNS.index(self.pattern)])
        inside = (source >= 0) & (source <= last)
        output: Array = sequence[source * inside] * inside[:, None]
        return output

    def fit(
        self,
        inputs: Sequence[ArrayLike],
        targets: Sequence[ArrayLike],
        downstream: Downstream | None = None,
    ) -> None:
        """Learn the routing from sequences and their targets."""
        require(self.router, "a computed pattern has nothing to learn")
        assert self.router
        self.router.fit(inputs, targets, downstream)


class ComputedSortingAttention(Part):
    """Sorts the tokens as unsigned numbers. Equal tokens keep their order."""

    def __init__(self, descending: bool = False) -> None:
        self.descending = descending

    def order(self, x: ArrayLike) -> Array:
        """The indices that sort the sequence."""
        return np.lexsort((as_sequence(x) ^ np.uint8(self.descending)).T[::-1])

    def __call__(self, x: ArrayLike) -> Array:
        return as_sequence(x)[self.order(x)]


class ComputedMinMaxAttention(Part):
    """Puts the least token, or the `greatest`, at every position."""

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
        """The indices that sort the sequence, or None if a comparison meets an empty cell."""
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
        """Learn from sequences and their sorted forms. A target with other tokens is skipped."""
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
        """Pairs of bits from the lowest up, then a fifth symbol that asks for the result."""
        return np.column_stack([(2 * first + second)[:, ::-1], np.full(len(first), 4)])


_ROUTERS = SoftRAMAttention, PositionOnlyAttention


def _trainable(part: Any) -> bool:
    return bool(getattr(part, "trainable", hasattr(part, "fit")))


class RAMTransformerBlock(Part):
    """Computes `h = x XOR attention(x)`, and then `y = h XOR ffn(h)`.

    To move or replace a token, a part's input must leave the stream. So each part has a head that
    reads that input, which cancels it in the XOR. `fit` switches these heads on where that helps,
    and `cancels` says whether the attention's and the FFN's are on.

    Args:
        attention: A part that maps sequences, or None.
        ffn: A part that maps tokens, or None.
        residual: If false there is no XOR, and the block is `ffn(attention(x))`.
    """

    cancels = (False, False)  # also for the files that lack it

    def __init__(self, attention: Any = None, ffn: Any = None, residual: bool = True) -> None:
        self.attention, self.ffn, self.residual = attention, ffn, residual

    @property
    def trainable(self) -> bool:
        """Whether either part has something to learn."""
        return _trainable(self.attention) or _trainable(self.ffn)

    def __call__(self, x: ArrayLike) -> Array:
        return self._fed_forward(self._attended(as_sequence(x)))

    def fit(self, inputs: Sequence[ArrayLike], targets: Sequence[ArrayLike]) -> float:
        """Train both parts, and return the share of the sequences that then come out right."""
        return fit_stack([self], list(map(as_sequence, inputs)), list(map(as_sequence, targets)))

    def _fit(self, xs: list[Array], ys: list[Array]) -> None:
        # To copy, empty tables are best: they hold for any sequence.
        if self.residual and all(map(np.array_equal, xs, ys)):
            self.erase()
            for cancels in CANCELS:
                self.cancels = cancels
                if shares_right(map(self, xs), ys)[0] == 1:
                    return

        def choices(part: Any) -> list[bool]:
            if part is None or not self.residual:
                return [False]
            # A flipping FFN passes unseen tokens on, which a residual would turn to zeros.
            return [True, False] if getattr(part, "flip", False) else [False, True]

        # Either the attention maps values as well, or it only routes and leaves that to the FFN.
        routes = self.ffn is not None and isinstance(self.attention, _ROUTERS)
        routing = [False, True] if routes and _trainable(self.attention) else [False]
        plans = product(routing, choices(self.ffn), choices(self.attention))
        fit_best(plans, lambda plan: self._fit_by(xs, ys, *plan))

    def _fit_by(
        self, xs: list[Array], ys: list[Array], only_routes: bool, ffn: bool, attention: bool
    ) -> Shares:
        def result(queries: Array, keys: Array) -> Array:
            hidden = self._joined(queries, keys, attention)
            return hidden if _trainable(self.ffn) else self._fed_forward(hidden)

        self.cancels = attention, ffn
        if only_routes:
            self.attention.fit(xs, ys, Downstream(result, _trainable(self.ffn)))
        elif _trainable(self.attention):
            pairs = zip(xs, self._before_ffn(ys), strict=True)
            self.attention.fit(xs, [self._joined(x, y, attention) for x, y in pairs])
        if _trainable(self.ffn):
            hidden = np.concatenate(list(map(self._attended, xs)))
            self.ffn.fit(hidden, self._joined(hidden, np.concatenate(ys), ffn))
        return shares_right(map(self, xs), ys)

    def _before_ffn(self, targets: list[Array]) -> list[Array]:
        """Tokens that a computed FFN turns into the targets, where there are any."""
        if self.ffn is None or _trainable(self.ffn):
            return targets
        bits = targets[0].shape[1]
        require(bits <= _MOST_BITS_TO_INVERT, "training below a computed FFN takes up to 20 bits")
        every = to_bits(np.arange(2**bits), bits)
        sources = every.copy()
        sources[from_bits(self._fed_forward(every))] = every
        return [sources[from_bits(y)] for y in targets]

    def _attended(self, x: Array) -> Array:
        return x if self.attention is None else self._joined(x, self.attention(x), self.cancels[0])

    def _fed_forward(self, x: Array) -> Array:
        return x if self.ffn is None else self._joined(x, self.ffn(x), self.cancels[1])

    def _joined(self, x: Array, other: Array, cancelled: bool) -> Array:
        """XOR undoes itself, so this also turns a wanted output into a sublayer's target."""
        return x ^ other if self.residual and not cancelled else other


class RAMTransformer(Part):
    """A transformer of lookup tables. Given no blocks, `fit` grows its own from examples.

    It then reads plain sequences of symbols, such as strings or lists of words, and an answer may
    have any length. Given blocks, it maps `[length, bits]` to the same shape.

    Args:
        blocks: A stack that was assembled by hand.
        seed: The seed of the search for a program.
        seconds: When to cut that search short. It mostly ends by itself, and then repeats exactly.

    Examples:
        >>> from tallylm import ramnet
        >>> words = ["stone", "paper", "scissors", "lizard", "well", "fire", "water", "sponge"]
        >>> model = ramnet.RAMTransformer()
        >>> model.fit(words, [word[::-1] for word in words])
        1.0
        >>> model("a much longer text")
        'txet regnol hcum a'

        >>> reverse = ramnet.PositionOnlyAttention(4, "reverse")
        >>> block = ramnet.RAMTransformerBlock(reverse, ramnet.ComputedFFN(4, "add", 2), False)
        >>> model = ramnet.RAMTransformer([block])
        >>> ramnet.from_bits(model(ramnet.to_bits([1, 2, 3], 4))).tolist()
        [5, 4, 3]
    """

    grown: SymbolProgram | None = None
    seed, seconds = 0, _SECONDS  # for files that lack them

    def __init__(
        self,
        blocks: Sequence[RAMTransformerBlock] = (),
        *,
        seed: int = 0,
        seconds: float = _SECONDS,
    ) -> None:
        require(seed >= 0 and seconds > 0, "seed must be 0 or more, and seconds above 0")
        self.blocks, self.seed, self.seconds = list(blocks), seed, seconds

    def __call__(self, x: Any) -> Any:
        """The answer to one prompt, in the form that its answers had, or None if it has none."""
        if self.grown or (isinstance(x, str) and not self.blocks):
            return self._program().in_form(self.answers([x])[0])
        sequence = as_sequence(x)
        for block in self.blocks:
            sequence = block(sequence)
        return sequence

    def answers(self, prompts: Iterable[Symbols]) -> list[Answer]:
        """A tuple of symbols for each prompt, or None. It is far faster than a call for each."""
        return self._program().answers(prompts)

    def describe(self) -> list[str]:
        """The grown program in words: where each head goes, and what each table holds."""
        return self._program().describe()

    def trace(self, prompt: Symbols) -> dict[str, list[int]]:
        """By head, the index in the prompt for each symbol of the answer and its end, or -1."""
        return self._program().trace(prompt)

    def _program(self) -> SymbolProgram:
        require(self.grown, "fit a RAMTransformer with no blocks first")
        assert self.grown
        return self.grown

    def fit(self, inputs: Iterable[Any], targets: Iterable[Any]) -> float:
        """Grow a program, or train the blocks from the bottom up to come near the targets.

        The targets are first taken back through any computed FFNs at the top of the stack.
        Return the share of the sequences that then come out right.
        """
        inputs, targets = list(inputs), list(targets)
        require(len(inputs) == len(targets) > 0, "give some sequences, and a target for each")
        if not self.blocks:
            self.grown = SymbolProgram(inputs, targets, self.seed, self.seconds)
            return self.grown.program.share_right
        xs, ys = list(map(as_sequence, inputs)), list(map(as_sequence, targets))
        return fit_stack(self.blocks, xs, ys)


class RAMEncoderDecoder(Part):
    """Writes one token at a time. The token of all zeros starts the output and ends it.

    `fit` trains the cross-attention. The two stacks are computed, or trained beforehand, and the
    decoder's must be causal.
    """

    def __init__(
        self,
        cross: RAMCrossAttention,
        encoder: RAMTransformer | None = None,
        decoder: RAMTransformer | None = None,
    ) -> None:
        require(cross.value_bits == cross.query_bits, "its outputs are its next queries")
        self.cross, self.encoder = cross, encoder or RAMTransformer()
        self.decoder = decoder or RAMTransformer()

    def __call__(self, source: ArrayLike, most: int = 256) -> Array:
        """The output for one source sequence, of at most `most` tokens."""
        memory, output = self.encoder(source), np.zeros((1, self.cross.query_bits), np.uint8)
        for _ in range(most):
            if not (token := self.cross(self.decoder(output), memory)[-1:]).any():
                break
            output = np.concatenate([output, token])
        return output[1:]

    def fit(self, sources: Sequence[ArrayLike], targets: Sequence[ArrayLike]) -> None:
        """Learn from source sequences and their outputs, which may have other lengths."""
        ys = list(map(as_sequence, targets))
        require(all(y.any(1).all() for y in ys), "the token of all zeros is kept for the end")
        queries = [self.decoder(np.pad(y, ((1, 0), (0, 0)))) for y in ys]
        ended = [np.pad(y, ((0, 1), (0, 0))) for y in ys]
        self.cross.fit(queries, list(map(self.encoder, sources)), ended)
