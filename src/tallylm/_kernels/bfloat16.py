"""bfloat16, which is the high half of a float32, held in a uint16."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tallylm._base.arrays import Array
from tallylm._kernels.memory import element_pointer
from tallylm._kernels.vector_types import FLOAT_LANES, WIDTH


def to_bfloat16(values: Array) -> Array:
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x8000)) >> np.uint32(16)).astype(np.uint16)


@intrinsic
def load_floats(typing: Any, array: Any, index: Any) -> Any:
    """`lanes.load`, from float32 or from bfloat16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, WIDTH)
        stored, words = (ir.VectorType(ir.IntType(n), WIDTH) for n in (array.dtype.bitwidth, 32))
        bits = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=2)
        if array.dtype.bitwidth == 16:
            bits = builder.shl(builder.zext(bits, words), words([16] * WIDTH))
        return builder.bitcast(bits, ir.VectorType(ir.FloatType(), WIDTH))

    return FLOAT_LANES(array, index), generate


@intrinsic
def high_half(typing: Any, word: Any) -> Any:
    """The bfloat16 in bits 16 to 31 of an integer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.and_(builder.trunc(args[0], ir.IntType(32)), ir.IntType(32)(-0x10000))
        return builder.bitcast(bits, ir.FloatType())

    return types.float32(types.int64), generate
