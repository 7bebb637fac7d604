"""A hand on one attention layer: it sets the heads' temperatures, and keeps what they attend to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tallylm.arrays import Array

_active: ContextVar["Probe | None"] = ContextVar("probe", default=None)


def active_probe() -> "Probe | None":
    return _active.get()


@dataclass
class Probe:
    """Tensors are `[rows, heads, queries, keys or size]`."""

    temperatures: Array | None = None  # one for each head
    flatness: float = 0.0  # the share of attention that is spread evenly
    every_query: bool = False  # else only the last one's attention is kept
    weights: Tensor | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.weights, token = None, _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def tempered(self, query: Tensor) -> Tensor:
        if self.temperatures is None:
            return query
        return query / query.new_tensor(self.temperatures)[:, None, None]

    def watch(self, query: Tensor, key: Tensor, scale: float | None, mask: Tensor | None) -> None:
        """Keep the weights of softmax attention. Without a `mask` it is causal."""
        query = query if self.every_query else query[:, :, -1:]
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = (query @ key.mT).float() * (scale or query.shape[3] ** -0.5)
        queries, keys = scores.shape[2:]
        if mask is None:
            mask = scores.new_ones(queries, keys).tril(keys - queries).bool()
        mask = mask[..., -queries:, :keys]
        hidden = scores + mask if mask.is_floating_point() else scores.where(mask, -np.inf)
        self.weights = hidden.softmax(3)

    def flattened(self, output: Tensor, value: Tensor) -> Tensor:
        if not self.flatness:
            return output
        counts = value.new_ones(value.shape[2], 1).cumsum(0)
        means = (value.cumsum(2) / counts)[:, :, -output.shape[2] :]
        return output.lerp(
            means.repeat_interleave(output.shape[1] // value.shape[1], 1), self.flatness
        )


class AttentionLog:
    """The `Attends` side of a state. Keys are numbered from the start of its text."""

    def __init__(self) -> None:
        self.probe: Probe | None = None
        self._rows: list[tuple[int, Array]] = []

    def steer_heads(self, temperatures: Array | None = None, flatness: float = 0.0) -> None:
        self.probe, self._rows = Probe(temperatures, flatness), []

    def note_attention(self, length: int) -> None:
        """After a pass with the probe attached, whose last token is number `length`."""
        if self.probe and self.probe.weights is not None:
            self._rows.append((length, self.probe.weights[0, :, -1].float().cpu().numpy()))

    def attention(self, first_key: bool = False) -> Array | None:
        rows, self._rows = self._rows, []
        if not rows:
            return None
        total = np.zeros((len(rows[0][1]), max(max(end, own.shape[1]) for end, own in rows)))
        for end, own in rows:
            seen = own[:, 1 - first_key :]
            end = max(end, own.shape[1])
            total[:, end - seen.shape[1] : end] += seen
        return total / len(rows)
