"""Making tables fit a size, by dropping the rows of their rarest addresses."""

import numpy as np

from tallylm.kernels.jit import int64, kernel
from tallylm.tables.counts import Counts
from tallylm.tables.packed import Tables, pack


def prune_to(tables: list[Tables], size: int) -> list[int]:
    """Prune the largest again and again, in place. Return the least total that each one keeps."""
    least = [1] * len(tables)
    while sum(table.nbytes for table in tables) > size:
        largest = max(range(len(tables)), key=lambda number: tables[number].nbytes)
        if not tables[largest].describe()["contexts"]:
            break
        least[largest] += -(-least[largest] // 2)
        tables[largest] = pruned(tables[largest], least[largest])
    return least


def pruned(table: Tables, least: int) -> Tables:
    """A single table without the rows that counted fewer than `least` tokens."""
    if least <= 1:
        return table
    counts, shape = table.unpack(0), table.shape(0)
    return pack(counts.head(_keep_rows(counts, np.uint64(shape.symbol_bits), least)), shape)


@kernel
def _keep_rows(counts: Counts, symbol_bits: np.uint64, least: int) -> int:
    keys, tallies = counts
    size = row_start = total = 0
    for i in range(len(keys)):
        ends = i + 1 == len(keys) or keys[i + 1] >> symbol_bits != keys[i] >> symbol_bits
        keys[size], tallies[size] = keys[i], tallies[i]
        total += int64(tallies[size])
        size += 1
        if ends:
            size = row_start = size if total >= least else row_start
            total = 0
    return size
