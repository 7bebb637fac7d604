"""A SIMD vector of int32 as a Numba type, with as many lanes as the float vector of `lanes`.

Operators act on each lane, and a plain number on either side stands for itself in every lane.
`a < b` is signed and gives a mask: -1 where it holds, and else 0. `>>` shifts in zeros.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tallylm._kernels.jit import inlined
from tallylm._kernels.memory import element_pointer
from tallylm._kernels.vector_types import FLOAT_LANES, FLOATS, INTEGER_LANES, INTEGERS, WIDTH

_I32 = ir.IntType(32)

INTEGER_LANES.define_operator(ir.IRBuilder.add, operator.add, operator.iadd)
INTEGER_LANES.define_operator(ir.IRBuilder.sub, operator.sub, operator.isub)
INTEGER_LANES.define_operator(ir.IRBuilder.and_, operator.and_)
INTEGER_LANES.define_operator(ir.IRBuilder.or_, operator.or_)
INTEGER_LANES.define_operator(ir.IRBuilder.shl, operator.lshift)
INTEGER_LANES.define_operator(ir.IRBuilder.lshr, operator.rshift)
INTEGER_LANES.define_operator(
    lambda builder, a, b: builder.sext(builder.icmp_signed("<", a, b), INTEGERS), operator.lt
)


@intrinsic
def splat_integer(typing: Any, number: Any) -> Any:
    return INTEGER_LANES.lanewise(lambda builder, vector: vector, number)


@intrinsic
def select(typing: Any, mask: Any, if_set: Any, otherwise: Any) -> Any:
    """`if_set` in the lanes where `mask` is negative."""

    def emit(builder: Any, mask: Any, a: Any, b: Any) -> Any:
        return builder.select(builder.icmp_signed("<", mask, INTEGERS(None)), a, b)

    return INTEGER_LANES.lanewise(emit, mask, if_set, otherwise)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return INTEGER_LANES.lanewise(lambda builder: INTEGERS([*range(WIDTH)]))


@intrinsic
def unsigned_min(typing: Any, left: Any, right: Any) -> Any:
    return INTEGER_LANES.lanewise(
        lambda builder, a, b: builder.select(builder.icmp_unsigned("<", a, b), a, b), left, right
    )


@intrinsic
def permute(typing: Any, vector: Any, indices: Any) -> Any:
    """`vector[indices % WIDTH]`. LLVM makes one instruction of it where the CPU has one."""

    def emit(builder: Any, vector: Any, indices: Any) -> Any:
        result, inside = INTEGERS(None), builder.and_(indices, INTEGERS([WIDTH - 1] * WIDTH))
        for lane in map(_I32, range(WIDTH)):
            value = builder.extract_element(vector, builder.extract_element(inside, lane))
            result = builder.insert_element(result, value, lane)
        return result

    return INTEGER_LANES.lanewise(emit, vector, indices)


@intrinsic
def to_floats(typing: Any, vector: Any) -> Any:
    return INTEGER_LANES.lanewise(
        lambda builder, x: builder.sitofp(x, FLOATS), vector, result=FLOAT_LANES
    )


@intrinsic
def to_integers(typing: Any, vector: Any) -> Any:
    """Rounds towards zero."""
    return INTEGER_LANES.lanewise(lambda builder, x: builder.fptosi(x, INTEGERS), vector)


@intrinsic
def _bits_of(typing: Any, vector: Any) -> Any:
    return INTEGER_LANES.lanewise(lambda builder, x: builder.bitcast(x, INTEGERS), vector)


@inlined
def coarse_log_ratio(above: Any, below: Any) -> Any:
    """`ln(above / below)` of positive floats to within 0.06, in three instructions.

    Read as an integer, a float is its logarithm, with straight lines between the powers of two.
    """
    return to_floats(_bits_of(above) - _bits_of(below)) * (math.log(2) / 2**23)


@intrinsic
def load_integers(typing: Any, array: Any, index: Any) -> Any:
    """The `WIDTH` int32 that start at `array.flat[index]`, which may be a byte."""
    return INTEGER_LANES(array, index), INTEGER_LANES.generate_load


@intrinsic
def store_integers(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    return types.void(array, index, vector), INTEGER_LANES.generate_store


@intrinsic
def splat_bytes(typing: Any, data: Any, index: Any) -> Any:
    """The four bytes from `data[index]`, as a little-endian number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, 4)
        return INTEGER_LANES.broadcast(
            builder, builder.load(builder.bitcast(pointer, _I32.as_pointer()), align=1)
        )

    return INTEGER_LANES(data, index), generate
