"""Choosing where PyTorch runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from tallylm.errors import OptionError
from tallylm.parallel import thread_count

_turn = threading.RLock()


@cache
def choose_device(name: str = "auto") -> torch.device:
    """For `auto`, a CUDA or Apple GPU if there is one, and else the CPU."""
    if name == "auto":
        gpus = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        name = next((gpu for gpu, present in gpus.items() if present), "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError):
        raise OptionError(
            f"there is no device {name!r} here; --device takes auto, cpu, cuda, cuda:N or mps"
        ) from None


@contextmanager
def torch_threads() -> Iterator[None]:
    """Give PyTorch our thread count. It uses them all for one caller, so callers take turns."""
    with _turn:
        before = torch.get_num_threads()
        torch.set_num_threads(thread_count())
        try:
            yield
        finally:
            torch.set_num_threads(before)
