"""Bits as arrays of 0 and 1, high bit first, and packed into words for the kernels."""

import numpy as np
from numpy.typing import ArrayLike

from tallylm.arrays import Array
from tallylm.errors import require


def to_bits(values: ArrayLike, width: int) -> Array:
    """`to_bits([6], 4)` is `[[0, 1, 1, 0]]`."""
    require(1 <= width <= 64, "a value has 1 to 64 bits")
    numbers = np.asarray(values)
    if numbers.dtype.kind == "f" and not isinstance(values, np.ndarray):  # as for [1, 2**63]
        numbers = np.array(values, object)
    fits = not numbers.size or 0 <= int(numbers.min()) <= int(numbers.max()) < 2**width
    require(fits and (numbers % 1 == 0).all(), f"values must be whole, from 0 to {2**width - 1}")
    shifts = np.arange(width, dtype=np.uint64)[::-1]
    return (numbers.astype(np.uint64)[..., None] >> shifts & np.uint64(1)).astype(np.uint8)


def from_bits(bits: ArrayLike) -> Array:
    """The unsigned value of the last axis."""
    array = as_bits(bits)
    require(array.shape[-1] <= 64, "a value has at most 64 bits")
    values: Array = array @ (np.uint64(1) << np.arange(array.shape[-1], dtype=np.uint64)[::-1])
    return values if array.shape[-1] == 64 else values.astype(np.int64)


def as_bits(values: ArrayLike, width: int | None = None) -> Array:
    """Check that these are bits, `width` of them along the last axis."""
    array = np.asarray(values)
    require(
        array.ndim and width in (None, array.shape[-1]), f"expected rows of {width or 'some'} bits"
    )
    if array.dtype == np.uint8:
        require(array.max(initial=0) <= 1, "bits must be 0 or 1")
        return array
    bits: Array = array == 1
    require(np.array_equal(bits, array), "bits must be 0 or 1")
    return bits.view(np.uint8)


def packed(rows: Array) -> Array:
    """Bit `i` of row `r` becomes bit `i % 64` of `words[i // 64, r]`."""
    octets = np.zeros((len(rows), -(-rows.shape[1] // 64) * 8), np.uint8)
    octets[:, : -(-rows.shape[1] // 8)] = np.packbits(rows, 1, bitorder="little")
    return np.ascontiguousarray(octets.view("<u8").T)
