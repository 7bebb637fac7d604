"""Arrays that grow with the text: in memory while the budget allows, and else on disk.

The functions mirror NumPy's, but work a slice at a time, so that a mapped array is never resident
all at once. A scratch file has no name, so nothing is left behind however the process ends.
"""

import errno
import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tallylm._base import progress
from tallylm._base.arrays import Array, spans
from tallylm._runtime import budget
from tallylm._runtime.budget import MEGABYTE, Budget

_SMALLEST_TRACKED = 4 * MEGABYTE  # a smaller array is part of a thread's work, unless it is kept
_SMALLEST_FILE = 16 * MEGABYTE
_CHUNK = 1 << 18


class _Allocations:
    """One budget's arrays. Small ones share files, since each mapping takes a descriptor."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.held: dict[int, int] = {}
        self.in_memory = self.on_disk = 0
        self.spilled = False
        self._open: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def hold(self, owner: Array, size: int, limits: Budget) -> bool:
        with self.lock:
            if self.in_memory + size > limits.may_hold:
                return False
            self.held[id(owner)] = size
            self.in_memory += size
        weakref.finalize(owner, self._forget, id(owner))
        return True

    def _forget(self, key: int) -> None:
        with self.lock:
            self.in_memory -= self.held.pop(key)

    def _forget_file(self, size: int) -> None:
        with self.lock:
            self.on_disk -= size

    def mapped(self, count: int, dtype: np.dtype[Any], limits: Budget) -> Array:
        size = -(-max(1, count * dtype.itemsize) // 64) * 64
        with self.lock:
            shared = max(_SMALLEST_FILE, self.on_disk // 32)
            if size > shared // 4:
                return np.frombuffer(self._new_file(size, limits), dtype, count)
            mapping = self._open() if self._open else None
            if mapping is None or self._used + size > len(mapping):
                mapping = self._new_file(shared, limits)
                self._open, self._used = weakref.ref(mapping), 0
            self._used += size
            return np.frombuffer(mapping, dtype, count, self._used - size)

    def _new_file(self, size: int, limits: Budget) -> mmap.mmap:
        if not self.spilled:
            self.spilled = True
            total = budget.size_text(limits.total)
            progress.notice(f"Spilling to {limits.folder.absolute()}, to stay within {total}.")
        with tempfile.TemporaryFile(dir=limits.folder, buffering=0) as file:
            try:
                _reserve(file, size)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                advice = " left; name another folder with --scratch"
                needed = self.on_disk + size
                raise budget.no_disk("by now the job", needed, limits.folder, advice) from None
            mapping = mmap.mmap(file.fileno(), size)
        with suppress(AttributeError, OSError):  # where it is known, it makes faults far cheaper
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.on_disk += size
        weakref.finalize(mapping, self._forget_file, size)
        return budget.releasable(mapping)


def _reserve(file: Any, size: int) -> None:
    """Take the blocks now: a full disk would kill a process that writes through a mapping."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    while file.seek(0, os.SEEK_END) < size:
        file.write(bytes(min(MEGABYTE, size - file.tell())))


_allocations: weakref.WeakKeyDictionary[Budget, _Allocations] = weakref.WeakKeyDictionary()


def _allocations_of(limits: Budget) -> _Allocations:
    return _allocations.get(limits) or _allocations.setdefault(limits, _Allocations())


def _allocate(shape: int | Sequence[int], dtype: DTypeLike, new: Any) -> Array:
    count, kind = int(math.prod(shape) if isinstance(shape, Sequence) else shape), np.dtype(dtype)
    size, limits = count * kind.itemsize, budget.active()
    if size >= _SMALLEST_TRACKED and limits:
        allocations = _allocations_of(limits)
        with allocations.lock:
            if allocations.in_memory + size > limits.may_hold:
                return allocations.mapped(count, kind, limits).reshape(shape)
            allocations.hold(array := new(shape, kind), size, limits)
    else:
        array = new(shape, kind)
    return np.asarray(array)


def empty(shape: int | Sequence[int], dtype: DTypeLike) -> Array:
    return _allocate(shape, dtype, np.empty)


def zeros(shape: int | Sequence[int], dtype: DTypeLike) -> Array:
    return _allocate(shape, dtype, np.zeros)


def full(size: int, value: float, dtype: DTypeLike) -> Array:
    array = empty(size, dtype)
    array.fill(value)
    return array


def keep(array: Array) -> Array:
    """One of many arrays that wait together: as it is if it fits, or else moved to disk."""
    if not (limits := budget.active()):
        return array
    allocations, owner = _allocations_of(limits), array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    is_mapped = isinstance(getattr(owner.base, "obj", None), mmap.mmap)
    if is_mapped or id(owner) in allocations.held:
        return array
    if array.nbytes < owner.nbytes // 2:
        array = owner = array.copy()
    if allocations.hold(owner, owner.nbytes, limits):
        return array
    moved = allocations.mapped(array.size, array.dtype, limits).reshape(array.shape)
    moved[...] = array
    return moved


def slices(size: int) -> Iterator[slice]:
    """Pieces small enough for NumPy's temporaries."""
    for span in spans(size, _CHUNK):
        yield slice(*span)
        budget.relieve()


def chunks(array: Array) -> Iterator[Array]:
    return (array[part] for part in slices(len(array)))


def concatenate(parts: Iterable[Array], dtype: DTypeLike) -> Array:
    kept = list(map(keep, parts))
    joined, filled = empty(sum(map(len, kept)), dtype), 0
    kept.reverse()
    while kept:
        part = kept.pop()
        joined[filled : filled + len(part)] = part
        filled += len(part)
        budget.relieve()
    return joined


def select(values: Array | None, mask: Array) -> Array:
    """`values[mask]`, or without values the positions where the mask is set."""
    chosen, filled = empty(int(np.count_nonzero(mask)), getattr(values, "dtype", np.int64)), 0
    for part in slices(len(mask)):
        wanted = mask[part]
        piece = np.flatnonzero(wanted) + part.start if values is None else values[part][wanted]
        chosen[filled : filled + len(piece)] = piece
        filled += len(piece)
    return chosen


def every(array: Array, step: int) -> Array:
    """A copy of `array[::step]`, which would otherwise map all of it at once."""
    picked = (array[part][-part.start % step :: step].copy() for part in slices(len(array)))
    return np.concatenate([array[:0], *picked])


def search_sorted(array: Array, sought: Array) -> Array:
    below = (np.searchsorted(chunk, sought) for chunk in chunks(array))
    return sum(below, np.zeros(len(sought), np.int64))


def histogram(values: Array, size: int) -> Array:
    counts = np.zeros(size, np.int64)
    for chunk in chunks(values):
        np.add.at(counts, chunk, 1)
    return counts


def inserted(values: Array, positions: Array, marker: int) -> Array:
    """`values` with the marker before each of the positions, which are in rising order."""
    longer = full(len(values) + len(positions), marker, values.dtype)
    for part in slices(len(values)):
        first, last = np.searchsorted(positions, [part.start, part.stop])
        piece = np.insert(values[part], positions[first:last] - part.start, marker)
        longer[part.start + first : part.stop + last] = piece
    return longer
