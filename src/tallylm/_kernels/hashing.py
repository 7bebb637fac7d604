"""Hashing, and an open-addressing map from hashes to integers."""

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64
from tallylm._kernels.memory import prefetch, read

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
LOOK_AHEAD = 16  # how many keys ahead a loop over a map prefetches


@inlined
def mix(state: np.uint64, value: np.uint64) -> np.uint64:
    """Fold a value into a hash. The high bits of the result are the best."""
    return (state ^ (state >> np.uint64(29)) ^ value) * GOLDEN


@inlined
def finish(state: np.uint64) -> np.uint64:
    """Turn a hash into a key, which is never 0."""
    return mix(state, GOLDEN) | np.uint64(1)


def slots_for(keys: int) -> int:
    """The array length of a map with room for so many keys."""
    return 2 << max(4, (3 * keys // 2).bit_length())


def new_map(keys: int) -> Array:
    """An empty map: each key is followed by its value, and a key of 0 marks a free slot."""
    return np.zeros(slots_for(keys), np.uint64)


@inlined
def _home(slots: Array, key: np.uint64) -> int:
    return int64(key >> np.uint64(30)) & int64(len(slots) - 2)


@inlined
def find_slot(slots: Array, key: np.uint64) -> int:
    """The index of `key`, or of the free slot where it belongs."""
    slot = _home(slots, key)
    while (read(slots, slot) != key) & (read(slots, slot) != 0):
        slot = (slot + 2) & (len(slots) - 1)
    return slot


@inlined
def prefetch_key(slots: Array, key: np.uint64) -> None:
    prefetch(slots, _home(slots, key))


@inlined
def prefetch_slot(slots: Array, keys: Array, index: int) -> None:
    """Fetch the slot of a key that a loop now at `keys[index]` will soon want."""
    prefetch_key(slots, read(keys, min(index + LOOK_AHEAD, len(keys) - 1)))
