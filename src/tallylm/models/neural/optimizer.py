"""The optimizer of `gpt` and `looped`."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tallylm._base.arrays import Array
from tallylm.models.neural.design import Recipe
from tallylm.models.neural.network import Transformer

_BETA1 = 0.9
_COUNTING_BOOST = 5.0  # `Layout.steps` must grow to several times the size of other weights
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


class _Group(NamedTuple):
    matrix: tuple[int, ...]  # the shape of each, if Muon moves them
    rate: float
    decay: float


class Optimizer:
    """AdamW and Muon over one flat vector of weights.

    For a small network a step costs mostly its number of calls, so weights, gradients and moments
    are each one tensor. Clipping, summing across processes and checkpoints are then one call too.
    """

    def __init__(self, network: Transformer, recipe: Recipe) -> None:
        self._recipe = recipe
        listed = [(_group(*named, recipe), named[1]) for named in network.named_parameters()]
        listed.sort(key=lambda pair: pair[0])
        self.weights = torch.cat([weights.detach().flatten() for _, weights in listed])
        self.gradient, self.first, self.second = self.weights.new_zeros(3, len(self.weights))
        self._groups: list[tuple[_Group, slice]] = []
        stop = 0
        for group, members in groupby(listed, lambda pair: pair[0]):
            begin = stop
            for _, weights in members:
                start, stop = stop, stop + weights.numel()
                weights.data = self.weights[start:stop].view(weights.shape)
                weights.grad = self.gradient[start:stop].view(weights.shape)
            self._groups.append((group, slice(begin, stop)))

    def arrays(self) -> dict[str, Array]:
        return {"moments": torch.stack([self.first, self.second]).cpu().numpy()}

    def load_arrays(self, arrays: Mapping[str, Array]) -> None:
        self.first[:], self.second[:] = torch.tensor(arrays["moments"])

    def step(self, count: int, rate_share: float) -> None:
        """Take step number `count`, from 1, and clear the gradient."""
        recipe, gradient = self._recipe, self.gradient
        if recipe.clip:
            gradient *= (recipe.clip / (gradient.norm() + 1e-6)).clamp(max=1)
        self.first.lerp_(gradient, 1 - _BETA1)
        for group, part in self._groups:
            weights, rate = self.weights[part], group.rate * rate_share
            weights *= 1 - rate * group.decay
            if group.matrix:
                ahead = gradient[part].lerp(self.first[part], _BETA1).view(-1, *group.matrix)
                scale = max(1, group.matrix[0] / group.matrix[1]) ** 0.5
                weights.view(ahead.shape).sub_(_orthogonalised(ahead), alpha=rate * scale)
            else:
                second = self.second[part].lerp_(gradient[part].square(), 1 - recipe.beta2)
                spread = (second / (1 - recipe.beta2**count)).sqrt_().add_(1e-8)
                weights.addcdiv_(self.first[part], spread, value=-rate / (1 - _BETA1**count))
        gradient.zero_()


def _group(name: str, weights: Tensor, recipe: Recipe) -> _Group:
    if name.startswith("layout."):
        return _Group((), recipe.rate * _COUNTING_BOOST, 0.0)
    if weights.dim() < 2 or name.endswith("lora_gains"):
        return _Group((), recipe.rate, 0.0)
    in_block = (".attention." in name or ".feed." in name) and ".router." not in name
    if recipe.matrix_rate and in_block:
        return _Group(tuple(weights.shape), recipe.matrix_rate, recipe.weight_decay)
    return _Group((), recipe.rate, recipe.weight_decay)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
