"""Choosing where PyTorch runs."""

import re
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


@contextmanager
def torch_threads() -> Iterator[None]:
    """Give PyTorch our thread count. It uses them all for one caller, so callers take turns."""
    with _turn:
        before = torch.get_num_threads()
        torch.set_num_threads(thread_count())
        try:
            yield
        except RuntimeError as error:  # each device has its own way to say so
            if not re.search("out of memory|can't allocate memory|not enough memory", str(error)):
                raise
            raise OptionError(
                "the network ran out of memory; try --device cpu, or a smaller --window, "
                "network or --set batch=N"
            ) from None
        finally:
            torch.set_num_threads(before)
