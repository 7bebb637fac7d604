"""The same sums as `population.CompiledTallier`, through PyTorch, for a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tallylm._base.arrays import Array, spans
from tallylm._runtime.devices import choose_device, torch_threads
from tallylm.ramnet.layers import padded_wiring
from tallylm.ramnet.population import PopulationData
from tallylm.search.genomes import Neuron

_CELLS_AT_ONCE = {"cpu": 1 << 21, "gpu": 1 << 26}


class TorchTallier:
    def __init__(self, rows: PopulationData, device: str) -> None:
        self._device = choose_device(device)
        self._labels, self._held = rows.labels, len(rows.held_out)
        bits = np.concatenate([rows.held_out, rows.written]).T
        # `NO_WIRE` is -1, which reads the row of zeros.
        self._planes = self._tensor(np.pad(bits, ((0, 1), (0, 0))))
        self._targets = self._tensor(rows.targets.astype(np.int64))
        self._responses = self._tensor(rows.responses)

    def sums(self, jobs: Sequence[tuple[int, Sequence[Neuron]]]) -> list[Array]:
        listed = [
            (job, task, wires) for job, (task, cluster) in enumerate(jobs) for wires in cluster
        ]
        capacity = _CELLS_AT_ONCE["cpu" if self._device.type == "cpu" else "gpu"]
        at_once = max(1, capacity // (self._planes.shape[1] + self._held * self._labels))
        with torch_threads(), torch.inference_mode():
            totals = self._responses.new_zeros(len(jobs), self._held, self._labels)
            for span in spans(len(listed), at_once):
                owners, tasks, neurons = zip(*listed[slice(*span)], strict=True)
                responses = self._respond(self._tensor(padded_wiring(neurons)), list(tasks))
                totals.index_add_(0, self._tensor(np.array(owners)), responses)
            return [total.copy() for total in totals.cpu().numpy()]

    def _respond(self, wiring: Tensor, tasks: list[int]) -> Tensor:
        addresses = wiring.new_zeros(len(wiring), self._planes.shape[1])
        for wires in wiring.T:
            addresses.mul_(2).add_(self._planes[wires])
        held = addresses[:, : self._held].contiguous()
        written = addresses[:, self._held :].contiguous()
        keys = held.sort(1).values
        cells = torch.searchsorted(keys, written).clamp_(max=self._held - 1)
        shared = (keys.gather(1, cells) == written).int()
        tallies = shared.new_zeros(len(wiring), self._held * self._labels)
        tallies.scatter_add_(1, cells * self._labels + self._targets[tasks], shared)
        asked = torch.searchsorted(keys, held)[..., None].expand(-1, -1, self._labels)
        found = tallies.view(len(wiring), self._held, self._labels).gather(1, asked)
        return self._responses[found.clamp_(max=len(self._responses) - 1)]

    def _tensor(self, array: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self._device)
