"""A SIMD vector of float32 as a Numba type.

LLVM lowers it to whatever the CPU has. Operators act on each lane, and a plain number on either
side stands for itself in every lane.
"""

import math
import operator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tallylm._kernels.jit import inlined
from tallylm._kernels.memory import call_llvm
from tallylm._kernels.vector_types import FLOAT_LANES, FLOATS, INTEGERS
from tallylm._kernels.vector_types import WIDTH as WIDTH

_LN2 = math.log(2)
_ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction

for _instruction, *_operations in (
    (ir.IRBuilder.fadd, operator.add, operator.iadd),
    (ir.IRBuilder.fsub, operator.sub, operator.isub),
    (ir.IRBuilder.fmul, operator.mul, operator.imul),
    (ir.IRBuilder.fdiv, operator.truediv, operator.itruediv),
):
    FLOAT_LANES.define_operator(partial(_instruction, flags=("contract",)), *_operations)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    return FLOAT_LANES.lanewise(lambda builder, vector: vector, number)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The `WIDTH` floats from `array.flat[index]`."""
    return FLOAT_LANES(array, index), FLOAT_LANES.generate_load


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    return types.void(array, index, vector), FLOAT_LANES.generate_store


@intrinsic
def where_less(typing: Any, left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any, x: Any, y: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), x, y)

    return FLOAT_LANES.lanewise(emit, left, right, if_less, otherwise)


@intrinsic
def add_within(typing: Any, total: Any, amount: Any, value: Any, low: Any, high: Any) -> Any:
    """`total`, plus `amount` in the lanes where `low <= value < high`."""

    def emit(builder: Any, total: Any, amount: Any, value: Any, low: Any, high: Any) -> Any:
        inside = builder.and_(
            builder.fcmp_ordered("<=", low, value), builder.fcmp_ordered("<", value, high)
        )
        return builder.select(inside, builder.fadd(total, amount), total)

    return FLOAT_LANES.lanewise(emit, total, amount, value, low, high)


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    return FLOAT_LANES.lanewise(
        lambda builder, x: call_llvm(builder, f"llvm.sqrt.v{WIDTH}f32", FLOATS, [x]), vector
    )


@intrinsic
def lane_sum(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, half = args[0], WIDTH // 2
        while half:
            turned = INTEGERS([(lane + half) % WIDTH for lane in range(WIDTH)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, turned))
            half //= 2
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(vector), generate


@intrinsic
def _exponent(typing: Any, vector: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        biased = builder.lshr(builder.bitcast(x, INTEGERS), INTEGERS([23] * WIDTH))
        return builder.sitofp(builder.sub(biased, INTEGERS([127] * WIDTH)), FLOATS)

    return FLOAT_LANES.lanewise(emit, vector)


@intrinsic
def _mantissa(typing: Any, vector: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        fraction = builder.and_(builder.bitcast(x, INTEGERS), INTEGERS([(1 << 23) - 1] * WIDTH))
        return builder.bitcast(builder.or_(fraction, INTEGERS([127 << 23] * WIDTH)), FLOATS)

    return FLOAT_LANES.lanewise(emit, vector)


@inlined
def rough_log(vector: Any) -> Any:
    """The natural log of positive numbers to within 0.001, and exact at powers of two."""
    fraction = _mantissa(vector) - 1.0
    bend = fraction * (1.0 - fraction) * (0.4228 - 0.1565 * fraction)
    return (_exponent(vector) + fraction + bend) * _LN2


@intrinsic
def _power_of_two(typing: Any, whole: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        biased = builder.add(builder.fptosi(x, INTEGERS), INTEGERS([127] * WIDTH))
        return builder.bitcast(builder.shl(biased, INTEGERS([23] * WIDTH)), FLOATS)

    return FLOAT_LANES.lanewise(emit, whole)


@inlined
def exp(vector: Any) -> Any:
    """For numbers within 80 of zero, to about one part in a million."""
    whole = (vector * (1 / _LN2) + _ROUNDER) - _ROUNDER
    x = vector - whole * _LN2
    series = 1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))
    return (1.0 + x * (1.0 + x * (0.5 + x * series))) * _power_of_two(whole)
