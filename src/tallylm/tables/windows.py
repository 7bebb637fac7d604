"""Random access to an array that may not fit in memory: a window of it at a time."""

from functools import partial

import numpy as np

from tallylm.arrays import Array, spans
from tallylm.kernels.hashing import LOOK_AHEAD
from tallylm.kernels.jit import inlined, int64, kernel
from tallylm.kernels.memory import choose, prefetch, read, write
from tallylm.parallel import map_shards, thread_bytes

_AT_ONCE = 1 << 18


def windows(size: int, item_bytes: int) -> list[tuple[int, int]]:
    return list(spans(size, thread_bytes() // item_bytes))


def gather(table: Array, indices: Array, out: Array) -> None:
    """`out[:] = table[indices]`, for entries of four bytes.

    `out` may be `indices` if no entry is below its own index, since the last window goes first.
    """
    table, out = table.view(np.int32), out.view(np.int32)

    def fill(low: int, high: int, span: tuple[int, int]) -> None:
        _gather(table[low:high], low, indices[slice(*span)], out[slice(*span)])

    for window in reversed(windows(len(table), 4)):
        list(map_shards(partial(fill, *window), spans(len(indices), _AT_ONCE)))


def count_into(table: Array, indices: Array) -> None:
    for low, high in windows(len(table), table.itemsize):
        _count_into(table[low:high], low, indices)


@inlined
def _place(window: Array, low: int, indices: Array, i: int) -> tuple[int, bool]:
    """Where index `i` falls in the window, or 0 if it is outside."""
    place = int64(read(indices, min(i, len(indices) - 1))) - low
    inside = (place >= 0) & (place < len(window))
    return choose(inside, place, 0), inside


@kernel
def _gather(window: Array, low: int, indices: Array, out: Array) -> None:
    for i in range(len(indices)):
        prefetch(window, _place(window, low, indices, i + 2 * LOOK_AHEAD)[0])
        place, inside = _place(window, low, indices, i)
        write(out, i, choose(inside, read(window, place), read(out, i)))


@kernel
def _count_into(window: Array, low: int, indices: Array) -> None:
    for i in range(len(indices)):
        prefetch(window, _place(window, low, indices, i + 2 * LOOK_AHEAD)[0])
        place, inside = _place(window, low, indices, i)
        write(window, place, read(window, place) + inside)
