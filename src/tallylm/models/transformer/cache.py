"""What a network remembers of the tokens that it has read."""

from collections.abc import Hashable

import torch
from torch import Tensor


class Cache:
    """Tensors that grow along their last axis but one. Lowering `length` rewinds them all."""

    def __init__(self, loops: int) -> None:
        self.loops = loops
        self.length = 0
        self._tensors: dict[Hashable, Tensor] = {}

    def extended(self, name: Hashable, new: Tensor) -> Tensor:
        if self.length:
            new = torch.cat([self._tensors[name][..., : self.length, :], new], -2)
        self._tensors[name] = new
        return new
