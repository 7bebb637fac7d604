"""The array type, and NumPy idioms that several layers need."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]

_ZERO = np.zeros(1, np.int64)


def frozen(values: ArrayLike, dtype: DTypeLike) -> Array:
    """A contiguous read-only view. Kernels then compile once for fitted and mapped arrays."""
    view = np.ascontiguousarray(values, dtype).view()
    view.setflags(False)  # type: ignore[call-arg]  # a keyword would double this function's time
    return view


def offsets_of(lengths: ArrayLike) -> Array:
    """`[2, 3]` gives `[0, 2, 5]`."""
    sums = np.asarray(lengths).cumsum(dtype=np.int64)
    return np.concatenate([_ZERO, sums])


def ranges(starts: Array, lengths: Array) -> Array:
    """The indices `start, start + 1, ...` of each range, one range after another."""
    offsets = offsets_of(lengths)
    indices: Array = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return indices


def sums_between(values: Array, offsets: Array, dtype: DTypeLike) -> Array:
    """The sum of each segment; 0 for an empty one."""
    sums = np.zeros(len(offsets) - 1, dtype)
    filled = np.flatnonzero(offsets[1:] > offsets[:-1])
    sums[filled] = np.add.reduceat(values[: offsets[-1]], offsets[filled], dtype=dtype)
    return sums


def spans(total: int, size: int) -> Iterator[tuple[int, int]]:
    """Cut `range(total)` into `(start, stop)` pieces of `size`."""
    return ((start, min(start + size, total)) for start in range(0, total, size))


def under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
