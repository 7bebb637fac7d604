"""A transformer block, and its norms and feed-forward layers."""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, gelu, silu

from tallylm.models.transformer.attention import Attention, View, pick
from tallylm.models.transformer.design import Shape

_EXPERTS_A_TOKEN = 2
_BALANCING_STEP = 1e-3


def new_norm(shape: Shape) -> nn.Module:
    if shape.norm == "rms":
        return nn.RMSNorm(shape.width, 1e-6)
    return nn.LayerNorm(shape.width, elementwise_affine=shape.norm == "layer", bias=False)


class FeedForward(nn.Module):
    def __init__(self, shape: Shape, hidden: int) -> None:
        super().__init__()
        self.activation = shape.activation
        self.up = nn.Linear(shape.width, hidden * (1 + (self.activation == "swiglu")), shape.biases)
        self.out = nn.Linear(hidden, shape.width, False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.activation == "swiglu":
            gate, value = x.chunk(2, -1)
            x = silu(gate) * value
        else:
            x = gelu(x) if self.activation == "gelu" else x.relu()
        output: Tensor = self.out(x)
        return output


class Experts(nn.Module):
    """Each token goes to one expert that is always on, and to two that a router picks."""

    balance: Tensor
    load: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.router = nn.Linear(shape.width, shape.experts, False)
        self.routed = nn.ModuleList(
            FeedForward(shape, shape.expert_hidden) for _ in range(shape.experts)
        )
        self.always = FeedForward(shape, _EXPERTS_A_TOKEN * shape.expert_hidden)
        self.register_buffer("balance", torch.zeros(shape.experts))
        self.register_buffer("load", torch.zeros(shape.experts), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        scores = self.router(tokens).float()
        chosen = (scores + self.balance).topk(_EXPERTS_A_TOKEN).indices
        weights = scores.gather(1, chosen).softmax(1).flatten()
        order, sizes = chosen.flatten().argsort(stable=True), chosen.flatten().bincount()
        if self.training:
            self.load[: len(sizes)] += sizes
        output: Tensor = self.always(tokens).to(x.dtype)
        for expert, slots in zip(self.routed, order.split(sizes.tolist()), strict=False):
            rows = slots // _EXPERTS_A_TOKEN
            added = expert(tokens.index_select(0, rows)) * weights[slots, None]
            output = output.index_add(0, rows, added.to(x.dtype))
        return output.view(x.shape)

    def rebalance(self) -> list[float]:
        """Nudge the choice toward idle experts. Return each one's share since the last call."""
        self.balance += _BALANCING_STEP * (self.load.mean() - self.load).sign()
        shares: list[float] = (self.load / self.load.sum().clamp(min=1)).tolist()
        self.load.zero_()
        return shares


class Block(nn.Module):
    def __init__(self, shape: Shape, experts: bool = False) -> None:
        super().__init__()
        self.dropout = shape.dropout
        self.attention_norm, self.attention = new_norm(shape), Attention(shape)
        self.feed_norm = new_norm(shape)
        self.feed = Experts(shape) if experts else FeedForward(shape, shape.hidden)

    def forward(self, x: Tensor, view: View, loop: int = 0, needed: Tensor | None = None) -> Tensor:
        """`needed` masks the places whose output will be read. The rest skip the feed-forward."""
        x = pick(x, view.wanted) + self._dropped(self.attention(self.attention_norm(x), view, loop))
        if needed is None:
            return x + self._dropped(self.feed(self.feed_norm(x)))
        rows, tokens = needed.flatten().nonzero()[:, 0], x.flatten(0, 1)
        if not len(rows):
            return x
        added = self._dropped(self.feed(self.feed_norm(tokens.index_select(0, rows))))
        return tokens.index_add(0, rows, added.to(x.dtype)).view(x.shape)

    def _dropped(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout) if self.dropout and self.training else x
