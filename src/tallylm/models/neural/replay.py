"""CUDA graphs for training. A step is a thousand short kernels, which Python launches more slowly
than a GPU runs them. So the launches are recorded once for each shape of batch, and replayed.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

_RECORD_AT = 3  # the call with the same shapes that is recorded; rarer ones would not repay it
_MOST_GRAPHS = 512


class Replayer:
    """Runs one function, which adds its results to tensors made beforehand.

    The function must never wait for the GPU, as `item`, `nonzero` or an `if` on a tensor would.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls = Counter[Hashable]()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Sequence[Tensor | None]]] = {}
        self._pool = torch.cuda.graph_pool_handle()  # nothing in it outlives a replay
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __call__(self, function: Callable[..., None], setting: int, *tensors: Any) -> None:
        """A tensor may be None. A graph is kept for each `setting` and set of shapes."""
        key = setting, *(None if tensor is None else tensor.shape for tensor in tensors)
        self._calls[key] += 1
        with torch.cuda.device(self._device):
            if self._calls[key] == _RECORD_AT and len(self._graphs) < _MOST_GRAPHS:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    function(setting, *tensors)
                self._graphs[key] = graph, tensors
            if key in self._graphs:
                graph, recorded = self._graphs[key]
                for kept, given in zip(recorded, tensors, strict=True):
                    if kept is not None:
                        kept.copy_(given)
                graph.replay()
            else:  # on the stream that records, so that its libraries are set up by then
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    function(setting, *tensors)
                torch.cuda.current_stream().wait_stream(self._stream)
