"""Where PyTorch runs: the device, and the processes of a `torchrun` job."""

import atexit
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from tallylm._base.errors import OptionError, require
from tallylm._runtime.parallel import thread_count

_torch_lock = threading.RLock()

Value = TypeVar("Value")


@cache
def choose_device(name: str = "auto") -> torch.device:
    """For `auto`, a CUDA or Apple GPU if there is one, and else the CPU."""
    if name == "auto":  # without touching it, since the caller may yet choose another
        gpus = {"cuda:0": torch.cuda.is_available(), "mps:0": torch.backends.mps.is_available()}
        return torch.device(next((gpu for gpu, present in gpus.items() if present), "cpu"))
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError, TypeError):
        raise OptionError(
            f"there is no device {name!r} here; --device takes auto, cpu, cuda, cuda:N or mps"
        ) from None


def seed_device(device: torch.device, seed: int) -> None:
    """Seed this device's generator alone. `torch.manual_seed` would reseed every GPU too."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


@contextmanager
def torch_threads() -> Iterator[None]:
    """Give PyTorch our thread count. It uses them all for one caller, so callers take turns."""
    with _torch_lock:
        before = torch.get_num_threads()
        torch.set_num_threads(thread_count())
        try:
            yield
        except RuntimeError as error:  # each device has a different way to say so
            if not re.search("out of memory|can't allocate memory|not enough memory", str(error)):
                raise
            raise OptionError(
                "the network ran out of memory; try --device cpu, or a smaller --window, "
                "network or --set batch=N"
            ) from None
        finally:
            torch.set_num_threads(before)


class Team(NamedTuple):
    """The processes of a `torchrun` job. Each takes a share of a batch; gradients are summed."""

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
