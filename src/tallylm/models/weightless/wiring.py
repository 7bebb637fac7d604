"""What weightless models read: the last few token ids, in binary."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tallylm.arrays import Array
from tallylm.text.documents import Documents

Clusters = tuple[tuple[tuple[int, ...], ...], ...]

MAX_CONTEXT = 64
MAX_NEURONS = 1 << 14
_FADING = 6.0  # a wire to the token before is so many times less likely


@dataclass(frozen=True)
class BitWiring:
    """Input `d * token_bits + b` is bit `b`, from the highest, of the token `d + 1` back."""

    context: int
    token_bits: int
    clusters: Clusters

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> "BitWiring":
        match stored:
            case {
                "context": int(context),
                "token_bits": int(bits),
                "clusters": [*clusters],
                **rest,
            } if not rest and 1 <= context <= MAX_CONTEXT and 1 <= bits <= 24:
                inputs = range(context * bits)
            case _:
                raise ValueError(
                    f"it takes the whole numbers context (1 to {MAX_CONTEXT}) and token_bits "
                    "(1 to 24), and the list clusters"
                )
        if not (clusters and all(isinstance(own, list | tuple) and own for own in clusters)):
            raise ValueError("each cluster is a list of neurons")
        if sum(map(len, clusters)) > MAX_NEURONS:
            raise ValueError(f"it has more than {MAX_NEURONS:,} neurons")
        for wires in (wires for own in clusters for wires in own):
            listed = isinstance(wires, list | tuple) and len(wires) <= 64
            if not (listed and all(isinstance(wire, int) and wire in inputs for wire in wires)):
                raise ValueError(f"a neuron is a list of up to 64 inputs, each below {len(inputs)}")
        return cls(context, bits, tuple(tuple(map(tuple, own)) for own in clusters))

    @property
    def inputs(self) -> int:
        return self.context * self.token_bits

    @property
    def neurons(self) -> list[tuple[int, ...]]:
        return [wires for own in self.clusters for wires in own]

    @property
    def odds(self) -> Array:
        """How likely each input is to be worth a wire."""
        odds: Array = _FADING ** -np.minimum(np.arange(self.inputs) // self.token_bits, 3.0)
        return odds / odds.sum()  # type: ignore[no-any-return]

    def drawn(self, widths: Array, rng: np.random.Generator) -> "BitWiring":
        """With random neurons of these `[clusters, neurons]` widths."""

        def wires(width: int) -> tuple[int, ...]:
            chosen = rng.choice(self.inputs, min(width, self.inputs), replace=False, p=self.odds)
            return tuple(sorted(chosen.tolist()))

        clusters = tuple(tuple(map(wires, own)) for own in widths.tolist())
        return BitWiring(self.context, self.token_bits, clusters)

    def rows(self, docs: Documents, places: Array, history: Array) -> Array:
        """The input bits for the tokens at `places`. Before a document, every bit is 1."""
        back = np.arange(1, self.context + 1)
        ids = docs.tokens.take(places[:, None] - back, mode="clip")
        ids[history[places, None] < back] = -1
        octets = (ids << 32 - self.token_bits).astype(">i4").view(np.uint8).reshape(-1, 4)
        return np.unpackbits(octets, 1, self.token_bits).reshape(len(places), self.inputs)
