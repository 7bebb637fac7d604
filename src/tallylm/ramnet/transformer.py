"""Attention and feed-forward parts in blocks and stacks, joined by XOR."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tallylm.arrays import Array
from tallylm.errors import require
from tallylm.ramnet.attention import Above, RAMCrossAttention, SoftRAMAttention, as_sequence
from tallylm.ramnet.bits import from_bits, to_bits
from tallylm.ramnet.parts import Part
from tallylm.ramnet.routing import PositionOnlyAttention

_MOST_BITS_TO_INVERT = 20
_ROUTERS = SoftRAMAttention, PositionOnlyAttention


def _trainable(part: Any) -> bool:
    return bool(getattr(part, "trainable", hasattr(part, "fit")))


def _share_right(part: Any, inputs: Sequence[ArrayLike], targets: Sequence[ArrayLike]) -> float:
    return float(np.mean(list(map(np.array_equal, map(part, inputs), targets))))


class RAMTransformerBlock(Part):
    """h = x XOR attention(x), then y = h XOR ffn(h). Either part may be left out."""

    def __init__(self, attention: Any = None, ffn: Any = None, residual: bool = True) -> None:
        self.attention, self.ffn, self.residual = attention, ffn, residual

    @property
    def trainable(self) -> bool:
        return _trainable(self.attention) or _trainable(self.ffn)

    def __call__(self, x: ArrayLike) -> Array:
        return self._through(self.ffn, self._through(self.attention, as_sequence(x)))

    def fit(self, inputs: Sequence[ArrayLike], targets: Sequence[ArrayLike]) -> float:
        """Return the share of the sequences that then come out right."""
        xs, ys = list(map(as_sequence, inputs)), list(map(as_sequence, targets))
        alike = xs and [x.shape for x in xs] == [y.shape for y in ys]
        require(alike, "give some sequences, each with a target of its own shape")
        # Either the attention maps values as well, or it only routes and leaves that to the FFN.
        routes = self.ffn is not None and isinstance(self.attention, _ROUTERS)
        share = self._fit(xs, ys, False)
        if share < 1 and routes and _trainable(self.attention):
            if (other := self._fit(xs, ys, True)) >= share:
                return other
            self._fit(xs, ys, False)
        return share

    def _fit(self, xs: list[Array], ys: list[Array], only_routes: bool) -> float:
        def result(queries: Array, keys: Array) -> Array:
            hidden = self._joined(queries, keys)
            return hidden if _trainable(self.ffn) else self._through(self.ffn, hidden)

        if only_routes:
            self.attention.fit(xs, ys, Above(result, _trainable(self.ffn)))
        elif _trainable(self.attention):
            self.attention.fit(xs, list(map(self._joined, xs, self.before_ffn(ys))))
        if _trainable(self.ffn):
            hidden = np.concatenate([self._through(self.attention, x) for x in xs])
            self.ffn.fit(hidden, self._joined(hidden, np.concatenate(ys)))
        return _share_right(self, xs, ys)

    def before_ffn(self, targets: list[Array]) -> list[Array]:
        """Tokens that a computed FFN turns into the targets, where there are any."""
        if self.ffn is None or _trainable(self.ffn):
            return targets
        bits = targets[0].shape[1]
        require(bits <= _MOST_BITS_TO_INVERT, "training below a computed FFN takes up to 20 bits")
        every = to_bits(np.arange(2**bits), bits)
        sources = every.copy()
        sources[from_bits(self._through(self.ffn, every))] = every
        return [sources[from_bits(y)] for y in targets]

    def _through(self, part: Any, x: Array) -> Array:
        return x if part is None else self._joined(x, part(x))

    def _joined(self, x: Array, other: Array) -> Array:
        """XOR undoes itself, so this also turns a wanted output into a sublayer's target."""
        joined: Array = x ^ other if self.residual else other
        return joined


class RAMTransformer(Part):
    def __init__(self, blocks: Sequence[RAMTransformerBlock] = ()) -> None:
        self.blocks = list(blocks)

    def __call__(self, x: ArrayLike) -> Array:
        sequence = as_sequence(x)
        for block in self.blocks:
            sequence = block(sequence)
        return sequence

    def fit(self, inputs: Sequence[ArrayLike], targets: Sequence[ArrayLike]) -> float:
        """Train the blocks from the bottom up, each to come as near the targets as it can.

        The targets are first taken back through any computed FFNs at the top of the stack.
        Return the share of the sequences that then come out right.
        """
        xs, ys = list(map(as_sequence, inputs)), list(map(as_sequence, targets))
        require(len(xs) == len(ys) > 0, "give some sequences, and a target for each")
        blocks = list(self.blocks)
        while blocks and blocks[-1].attention is None and not blocks[-1].trainable:
            ys = blocks.pop().before_ffn(ys)
        for block in blocks:
            if block.trainable:
                block.fit(xs, ys)
            xs = list(map(block, xs))
        return _share_right(self, inputs, targets)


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
        memory, output = self.encoder(source), np.zeros((1, self.cross.query_bits), np.uint8)
        while (
            len(output) <= most and (token := self.cross(self.decoder(output), memory)[-1:]).any()
        ):
            output = np.concatenate([output, token])
        return output[1:]

    def fit(self, sources: Sequence[ArrayLike], targets: Sequence[ArrayLike]) -> None:
        ys = list(map(as_sequence, targets))
        require(all(y.any(1).all() for y in ys), "the token of all zeros is kept for the end")
        queries = [self.decoder(np.pad(y, ((1, 0), (0, 0)))) for y in ys]
        ended = [np.pad(y, ((0, 1), (0, 0))) for y in ys]
        self.cross.fit(queries, list(map(self.encoder, sources)), ended)
