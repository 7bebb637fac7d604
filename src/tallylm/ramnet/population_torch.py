"""The same sums as `population.CompiledTallier`, through PyTorch, for a GPU.

The new neurons of a whole population go through together, some hundreds at a time. A matrix product
gives their addresses, and each address is then traded for a cell: the number of a held-out row that
has it.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tallylm._base.arrays import Array, spans
from tallylm._runtime.devices import choose_device, torch_threads
from tallylm.ramnet.layers import padded_wiring
from tallylm.ramnet.population import PopulationData
from tallylm.search.genomes import Neuron

_NUMBERS_AT_ONCE = 1 << 28
_EXACT_BITS = 24  # of a float32
_WIDEST_DIRECTORY = 21
_UNUSED = 1024  # cells that take turns with the rows that no held-out row shares an address with


class TorchTallier:
    def __init__(self, rows: PopulationData, device: str) -> None:
        self._device = choose_device(device)
        self._labels, self._held = rows.labels, len(rows.held_out)
        self._bits = [self._tensor(bits).T.float() for bits in (rows.held_out, rows.written)]
        self._targets = self._tensor(rows.targets.astype(np.int64))
        self._responses = self._tensor(rows.responses)
        self._cells = self._tensor(_UNUSED + np.arange(self._held, dtype=np.int32))
        self._unused = self._tensor(np.arange(len(rows.written), dtype=np.int32) % _UNUSED)
        # From NumPy, since an Apple GPU may round the powers of an integer.
        self._powers = self._tensor(1 << np.arange(_EXACT_BITS, dtype=np.int64))

    def sums(self, jobs: Sequence[tuple[int, Sequence[Neuron]]]) -> list[Array]:
        by_task = sorted(range(len(jobs)), key=lambda job: jobs[job][0])
        with torch_threads(), torch.inference_mode():
            totals = self._responses.new_zeros(len(jobs), self._held, self._labels)
            for task, alike in groupby(by_task, lambda job: jobs[job][0]):
                numbers = list(alike)
                neurons = [wires for job in numbers for wires in jobs[job][1]]
                owners = self._tensor(np.repeat(numbers, [len(jobs[job][1]) for job in numbers]))
                for span in spans(len(neurons), self._at_once(neurons)):
                    wiring = self._tensor(padded_wiring(neurons[slice(*span)]))
                    totals.index_add_(0, owners[slice(*span)], self._respond(wiring, task))
            return [total.copy() for total in totals.cpu().numpy()]

    def _at_once(self, neurons: Sequence[Neuron]) -> int:
        directory = 1 << min(max(map(len, neurons), default=0), _WIDEST_DIRECTORY)
        each = directory + 4 * len(self._unused) + 4 * (_UNUSED + self._held) * self._labels
        return max(1, _NUMBERS_AT_ONCE // each)

    def _respond(self, wiring: Tensor, task: int) -> Tensor:
        """`[neurons, held-out rows, labels]`."""
        held, written = (self._addresses(wiring, bits) for bits in self._bits)
        asked, cells = self._cells_of(held, written, wiring.shape[1])
        tallies = cells.new_zeros(len(wiring), _UNUSED + self._held, self._labels)
        # Thousands of additions to one cell would wait for each other.
        slots = self._targets[task].add(cells.maximum(self._unused), alpha=self._labels)
        tallies.flatten(1).scatter_add_(1, slots, cells.new_ones(1).expand(slots.shape))
        found = tallies.gather(1, asked.long()[..., None].expand(-1, -1, self._labels))
        return self._responses[found.clamp_(max=len(self._responses) - 1)]

    def _addresses(self, wiring: Tensor, bits: Tensor) -> Tensor:
        def part(wires: Tensor) -> Tensor:
            values = self._powers[: wires.shape[1]] * (wires >= 0)
            weights = wires.new_zeros(len(wires), len(bits))
            return (weights.scatter_add_(1, wires.clamp(min=0), values).float() @ bits).long()

        addresses, *others = map(part, torch.split(wiring, _EXACT_BITS, 1))
        for number, other in enumerate(others, 1):
            addresses |= other << number * _EXACT_BITS
        return addresses

    def _cells_of(self, held: Tensor, written: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Of the held-out rows and of the written ones, with 0 for an address that none has."""
        if width <= _WIDEST_DIRECTORY:
            directory = self._cells.new_zeros(len(held), 1 << width)
            directory.scatter_(1, held, self._cells.expand(held.shape))  # any one writer will do
            return directory.gather(1, held), directory.gather(1, written)
        keys = held.sort(1).values
        nearest = torch.searchsorted(keys, written).clamp_(max=self._held - 1)
        cells = self._cells[nearest] * (keys.gather(1, nearest) == written)
        return self._cells[torch.searchsorted(keys, held)], cells

    def _tensor(self, array: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self._device)
