"""The processes of a `torchrun` job. Each takes a share of a batch, and gradients are summed."""

import atexit
import os
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from tallylm.errors import require

Value = TypeVar("Value")


class Team(NamedTuple):
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, device: torch.device) -> "Team":
        """Outside `torchrun`, a team of one. Inside, GPUs are dealt out from `device` up."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
            return cls(0, 1, device)
        if device.type == "cuda":
            device = torch.device("cuda", device.index + int(os.environ["LOCAL_RANK"]))
            enough = device.index < torch.cuda.device_count()
            require(enough, "each process needs a GPU of its own; start fewer, or use --device cpu")
            torch.cuda.set_device(device)
        else:  # an Apple GPU cannot be shared
            device = torch.device("cpu")
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(distributed.destroy_process_group)
        return cls(distributed.get_rank(), distributed.get_world_size(), device)

    def add_up(self, tensor: Tensor) -> None:
        if self.size > 1:
            distributed.all_reduce(tensor)

    def agree(self, value: Value) -> Value:
        """The first process's value."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]
