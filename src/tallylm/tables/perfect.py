"""A perfect hash for a fixed set of keys, after PTHash (Pibiri and Trani, 2021).

A key's high bits choose a bucket. The bucket's pilot is the first number that, mixed in, sends all
its keys to free slots. So a look-up has no branch, and a table has few empty slots. Any other key
gets some slot too, so a slot must hold a check of its key. Model files store pilots.
"""

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of
from tallylm._kernels.hashing import GOLDEN
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import read

_KEYS_IN_A_BUCKET, _SLOTS_FOR_A_KEY = 3, 1.15
_PILOTS = 1 << 16
_HALF = np.uint64(32)


def place(keys: Array) -> tuple[Array, Array, int]:
    """The pilots of some distinct hashes, the slot of each, and the number of slots."""
    order, buckets = np.argsort(keys, kind="stable"), 1 + len(keys) // _KEYS_IN_A_BUCKET
    homes = (keys >> _HALF) * np.uint64(buckets) >> _HALF
    sizes = np.bincount(homes.view(np.int64), minlength=buckets)
    largest_first = np.argsort(-sizes.astype(np.int16), kind="stable")
    pilots, slots = np.zeros(buckets, np.uint16), np.empty(len(keys), np.int64)
    rising, size = frozen(keys[order], np.uint64), int(len(keys) * _SLOTS_FOR_A_KEY) + 8
    while not _search(rising, offsets_of(sizes), largest_first, np.zeros(size, "?"), pilots, slots):
        size *= 2
    slots[order] = slots.copy()
    return pilots, slots, size


@inlined
def _scaled(word: np.uint64, size: int) -> int:
    return int64((word >> _HALF) * np.uint64(size) >> _HALF)


@inlined
def _slot(key: np.uint64, pilot: int, size: int) -> int:
    return _scaled((key ^ np.uint64(pilot) * GOLDEN) * GOLDEN, size)


@inlined
def slot_of(pilots: Array, size: int, key: np.uint64) -> int:
    return _slot(key, read(pilots, _scaled(key, len(pilots))), size)


@kernel
def _search(
    keys: Array, bounds: Array, buckets: Array, taken: Array, pilots: Array, slots: Array
) -> bool:
    for bucket in buckets:
        first, last = bounds[bucket], bounds[bucket + 1]
        for pilot in range(_PILOTS + 1):
            if pilot == _PILOTS:
                return False
            placed = first
            while placed < last and not taken[_slot(keys[placed], pilot, len(taken))]:
                slots[placed] = _slot(keys[placed], pilot, len(taken))
                taken[slots[placed]] = True
                placed += 1
            if placed == last:
                pilots[bucket] = pilot
                break
            for key in range(first, placed):
                taken[slots[key]] = False
    return True
