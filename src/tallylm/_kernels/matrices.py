"""Small matrix products on SIMD lanes, for blocks that lie inside larger arrays."""

from typing import Any

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined
from tallylm._kernels.lanes import WIDTH, load, splat, store, where_less
from tallylm._kernels.memory import read


@inlined
def multiply(
    out: Array,
    out_at: tuple[int, int],
    left: Array,
    left_at: tuple[int, int, int],
    right: Array,
    right_at: tuple[int, int],
    shape: tuple[int, int, int],
    add: bool,
    slope: float,
    bias: int,
) -> None:
    """`out = left @ right [+ out]`, negatives times `slope`. An `_at` is an origin and strides.

    If `bias` is not 0, each row's sum starts at the number so far on from its first in `left`.
    """
    rows, inner, columns = shape
    for row in range(0, rows, 4):
        first, step = left_at[0] + row * left_at[1], left_at[1]
        for column in range(0, columns, 2 * WIDTH):
            a0 = b0 = c0 = d0 = splat(0.0)
            if bias:
                a0, b0, c0, d0 = splat_four(left, first + bias, step)
            a1, b1, c1, d1 = a0, b0, c0, d0
            factor, vector = first, right_at[0] + column
            for _ in range(inner):
                x0, x1 = load(right, vector), load(right, vector + WIDTH)
                a, b, c, d = splat_four(left, factor, step)
                a0, a1, b0, b1 = a0 + a * x0, a1 + a * x1, b0 + b * x0, b1 + b * x1
                c0, c1, d0, d1 = c0 + c * x0, c1 + c * x1, d0 + d * x0, d1 + d * x1
                factor += left_at[2]
                vector += right_at[1]
            cell = out_at[0] + row * out_at[1] + column
            _put(out, cell, a0, a1, add, slope)
            _put(out, cell + out_at[1], b0, b1, add, slope)
            _put(out, cell + 2 * out_at[1], c0, c1, add, slope)
            _put(out, cell + 3 * out_at[1], d0, d1, add, slope)


@inlined
def splat_four(numbers: Array, at: int, step: int) -> tuple[Any, Any, Any, Any]:
    a, b = splat(read(numbers, at)), splat(read(numbers, at + step))
    return a, b, splat(read(numbers, at + 2 * step)), splat(read(numbers, at + 3 * step))


@inlined
def _put(out: Array, cell: int, first: Array, second: Array, add: bool, slope: float) -> None:
    if add:
        first, second = first + load(out, cell), second + load(out, cell + WIDTH)
    store(out, cell, leaky(first, slope))
    store(out, cell + WIDTH, leaky(second, slope))


@inlined
def leaky(values: Any, slope: float) -> Any:
    scaled = values * slope
    return where_less(scaled, values, values, scaled)


@inlined
def whole_blocks(size: int) -> int:
    """`multiply` takes two vectors at a time."""
    return (size + 2 * WIDTH - 1) // (2 * WIDTH) * (2 * WIDTH)
