"""Causal attention, by softmax or by stick-breaking. Shapes use B rows, H heads, Q queries, K keys.

Stick-breaking (Tan et al., 2024) goes through the keys in order, and each takes a share of the
weight that is left. So a head finds the nearest or the first match at any length.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, scaled_dot_product_attention

from tallylm.models.neural.causal import Probe, active_probe
from tallylm.models.neural.design import Shape

_MASKED = -1e9  # the score of a key that a query may not see
_WIDEST_GAP = 2  # between coupled positions that attend to each other


class Cache:
    """The key-value cache: tensors that grow along their last axis but one.

    Lowering `length` rewinds them all.
    """

    def __init__(self, loops: int) -> None:
        self.loops = loops
        self.length = 0
        self._tensors: dict[Hashable, Tensor] = {}

    def extended(self, name: Hashable, new: Tensor) -> Tensor:
        if self.length:
            new = torch.cat([self._tensors[name][..., : self.length, :], new], -2)
        self._tensors[name] = new
        return new


class View(NamedTuple):
    """The positions and masks of one pass, which its blocks share."""

    wanted: Tensor | None  # [B, Q]: which of the new tokens are queries; None for all
    key_turns: Tensor | None  # rotary angles as complex numbers
    query_turns: Tensor | None
    mask: Tensor | None  # added to scores, in the order of each head's search; None is causal
    from_start: int  # so many heads search from the first key, and the rest from the nearest
    cache: Cache | None


class Layout(nn.Module):
    """Makes the views of a pass.

    For stick-breaking each head also counts: it learns a step for each token, and a score gains
    the sum of the steps between key and query. Steps of +1 and -1 let it match brackets.
    """

    def __init__(self, shape: Shape, vocabulary: int) -> None:
        super().__init__()
        self.shape = shape
        if shape.attention == "stick":
            self.steps = nn.Parameter(0.05 * torch.randn(vocabulary, shape.heads))
            self.leanings = nn.Parameter(torch.linspace(0, -3, shape.heads))  # score biases
        if shape.positions == "coupled":
            self.gaps = nn.Parameter(torch.randn(2 * _WIDEST_GAP + 1, shape.heads))

    def forward(
        self, tokens: Tensor, positions: Tensor, wanted: Tensor | None, cache: Cache | None
    ) -> tuple[View, View]:
        """The view of every block but the last, and of the last."""
        past = cache.length if cache else 0
        keys = torch.arange(past + tokens.shape[1], device=tokens.device)
        turns = self._turns(keys[past:])
        counts = None
        if self.shape.attention == "stick" and self.shape.counting:
            every = cache.extended("tokens", tokens[..., None])[..., 0] if cache else tokens
            counts = embedding(every, self.steps).float().cumsum(1).mT  # [B, H, K]
        elif self.shape.attention == "stick":
            counts = self.leanings.new_zeros(len(tokens), self.shape.heads, len(keys)).float()
        if cache and self.shape.positions == "coupled":
            positions = cache.extended("positions", positions[..., None])[..., 0]

        def view(wanted: Tensor | None, from_start: int) -> View:
            queries = keys[None, past:] if wanted is None else wanted + past
            mask = None
            biases = self._biases(positions, queries) if self.shape.positions == "coupled" else None
            if counts is not None:
                mask = self._counting_mask(counts, queries, keys, from_start)
                mask = mask if biases is None else mask + search_order(biases, from_start, 3)
            elif biases is not None:
                mask = biases + (keys > queries[:, None, :, None]) * _MASKED
            elif past or wanted is not None:
                mask = keys <= queries[:, None, :, None]
            query_turns = turns if turns is None or wanted is None else turns[wanted][:, None]
            return View(wanted, turns, query_turns, mask, from_start, cache)

        return view(None, 0), view(wanted, self.shape.heads // 2)

    def _biases(self, positions: Tensor, queries: Tensor) -> Tensor:
        rows = max(len(positions), len(queries))
        positions = positions.expand(rows, -1)
        gaps = positions.gather(1, queries.expand(rows, -1))[..., None] - positions[:, None]
        near = gaps.clamp(-_WIDEST_GAP, _WIDEST_GAP)
        biases = embedding(near + _WIDEST_GAP, self.gaps).permute(0, 3, 1, 2)
        return biases + (near != gaps)[:, None] * _MASKED

    def _turns(self, positions: Tensor) -> Tensor | None:
        if not self.shape.rotary_base:
            return None
        pairs = self.shape.width // self.shape.heads // 2
        rates = self.shape.rotary_base ** -(torch.arange(pairs, device=positions.device) / pairs)
        angles = positions[:, None] * rates
        return torch.complex(angles.cos(), angles.sin())

    def _counting_mask(
        self, counts: Tensor, queries: Tensor, keys: Tensor, from_start: int
    ) -> Tensor:
        rows, heads, _ = counts.shape
        at_query = counts.gather(2, queries[:, None].expand(rows, heads, -1))
        at_query = (at_query + self.leanings[:, None])[..., None]
        nearest = heads - from_start
        masked = (keys >= queries[:, None, :, None]) * _MASKED  # a token does not attend to itself
        mask = at_query[:, :nearest] - counts[:, :nearest, None].flip(3) + masked.flip(3)
        if from_start:  # these do not count, and a low score lets them reach far
            mask = torch.cat([mask, (masked - 2).expand(rows, from_start, -1, -1)], 1)
        return mask


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.size = shape, shape.width // shape.heads
        kv_width = (shape.kv_heads or shape.heads) * self.size
        self.query = nn.Linear(shape.width, shape.width, shape.biases)
        self.key_value = nn.Linear(shape.width, 2 * kv_width, shape.biases)
        self.out = nn.Linear(shape.width, shape.width, False)
        self.is_middle = False  # a probe reads the middle layer alone

    def forward(self, x: Tensor, view: View, loop: int) -> Tensor:
        query = self._heads(self.query(pick(x, view.wanted)))  # [B, H, Q, size]
        key, value = self._heads(self.key_value(x)).chunk(2, 1)
        query, key = _rotated(query, view.query_turns), _rotated(key, view.key_turns)
        if view.cache:
            key, value = view.cache.extended((self, loop), torch.stack([key, value]))
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        probe = active_probe() if self.is_middle else None
        query = probe.tempered(query) if probe else query
        if self.shape.attention == "stick":
            mixed = self._break_sticks(query, key, value, view, probe)
        else:
            if probe:
                probe.watch(query, key, None, view.mask)
            dropout = self.shape.dropout * self.training
            mixed = scaled_dot_product_attention(
                query, key, value, view.mask, dropout, is_causal=view.mask is None
            )
        mixed = probe.flattened(mixed, value) if probe else mixed
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], -1, self.size).transpose(1, 2)

    def _break_sticks(
        self, query: Tensor, key: Tensor, value: Tensor, view: View, probe: Probe | None
    ) -> Tensor:
        def in_search_order(x: Tensor) -> Tensor:
            return search_order(x, view.from_start, 2).flatten(0, 1)

        assert view.mask is not None
        with torch.autocast(query.device.type, enabled=False):  # counts outgrow 16 bits
            scores = view.mask.flatten(0, 1).baddbmm(
                query.flatten(0, 1).float(), in_search_order(key).mT.float(), alpha=self.size**-0.5
            )
        weights: Tensor = _StickBreaking.apply(scores)  # type: ignore[no-untyped-call]
        if probe:  # putting keys in search order twice puts them back
            by_key = weights.view(*query.shape[:3], -1).mT
            probe.weights = in_search_order(by_key).view(by_key.shape).mT
        return (weights.to(value.dtype) @ in_search_order(value)).view(query.shape)


class _StickBreaking(torch.autograd.Function):
    """Written out, since autograd's way through a running product is several times slower."""

    @staticmethod
    def forward(context: Any, scores: Tensor) -> Tensor:
        shares = scores.sigmoid()
        weights = shares.clone()
        weights[..., 1:] *= (1 - shares[..., :-1]).cumprod_(-1)
        context.save_for_backward(shares, weights)
        return weights

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        shares, weights = context.saved_tensors
        weighted: Tensor = gradients[0] * weights
        sums = weighted.cumsum(-1)
        return weighted.addcmul_(shares, (sums - sums[..., -1:]).sub_(weighted))


def search_order(x: Tensor, from_start: int, axis: int) -> Tensor:
    """The keys along an axis, nearest first for all but the last `from_start` heads."""
    if not from_start:
        return x.flip(axis)
    nearest, first = x.tensor_split([-from_start], 1)
    return torch.cat([nearest.flip(axis), first], 1)


def pick(x: Tensor, wanted: Tensor | None) -> Tensor:
    """The `wanted` positions of each row."""
    return x if wanted is None else x.gather(1, wanted[..., None].expand(-1, -1, x.shape[2]))


def _rotated(x: Tensor, turns: Tensor | None) -> Tensor:
    if turns is None:
        return x
    pairs = torch.view_as_complex(x.float().view(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
