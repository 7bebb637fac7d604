"""A SIMD vector of int32 as a Numba type, with as many lanes as the float vector of `lanes`.

Operators act on each lane, and a plain number on either side stands for itself in every lane.
`a < b` is signed and gives a mask: -1 where it holds, and else 0. `>>` shifts in zeros.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from tallylm._kernels.jit import inlined
from tallylm._kernels.lanes import _FLOATS, _INTEGERS, _LANES, WIDTH
from tallylm._kernels.memory import element_pointer

_I32 = ir.IntType(32)


class _IntegerLanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("integer_lanes")


_INTEGER_LANES = _IntegerLanesType()


@register_model(_IntegerLanesType)
class _IntegerLanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _INTEGERS)


def _broadcast(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_INTEGERS(None), number, _I32(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _lanewise(emit: Callable[..., Any], *operands: Any, result: Any = _INTEGER_LANES) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            value
            if kind in (_INTEGER_LANES, _LANES)
            else _broadcast(builder, context.cast(builder, value, kind, types.int32))
            for value, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return result(*operands), generate


def _define_operator(operations: tuple[Any, ...], emit: Callable[..., Any]) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        return _lanewise(emit, left, right)

    def resolve(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures
        if _INTEGER_LANES in (left, right):
            return lambda left, right: apply(left, right)
        return None

    for operation in operations:
        overload(operation, jit_options={"forceinline": True, "_nrt": False})(resolve)


_define_operator((operator.add, operator.iadd), ir.IRBuilder.add)
_define_operator((operator.sub, operator.isub), ir.IRBuilder.sub)
_define_operator((operator.and_,), ir.IRBuilder.and_)
_define_operator((operator.or_, operator.ior), ir.IRBuilder.or_)
_define_operator((operator.lshift,), ir.IRBuilder.shl)
_define_operator((operator.rshift,), ir.IRBuilder.lshr)
_define_operator(
    (operator.lt,), lambda builder, a, b: builder.sext(builder.icmp_signed("<", a, b), _INTEGERS)
)


@intrinsic
def splat_integer(typing: Any, number: Any) -> Any:
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def select(typing: Any, mask: Any, if_set: Any, otherwise: Any) -> Any:
    """`if_set` in the lanes where `mask` is negative."""

    def emit(builder: Any, mask: Any, a: Any, b: Any) -> Any:
        return builder.select(builder.icmp_signed("<", mask, _INTEGERS(None)), a, b)

    return _lanewise(emit, mask, if_set, otherwise)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return _lanewise(lambda builder: _INTEGERS([*range(WIDTH)]))


@intrinsic
def unsigned_min(typing: Any, left: Any, right: Any) -> Any:
    return _lanewise(
        lambda builder, a, b: builder.select(builder.icmp_unsigned("<", a, b), a, b), left, right
    )


@intrinsic
def permute(typing: Any, vector: Any, indices: Any) -> Any:
    """`vector[indices % WIDTH]`. LLVM makes one instruction of it where the CPU has one."""

    def emit(builder: Any, vector: Any, indices: Any) -> Any:
        result, inside = _INTEGERS(None), builder.and_(indices, _INTEGERS([WIDTH - 1] * WIDTH))
        for lane in map(_I32, range(WIDTH)):
            value = builder.extract_element(vector, builder.extract_element(inside, lane))
            result = builder.insert_element(result, value, lane)
        return result

    return _lanewise(emit, vector, indices)


@intrinsic
def to_floats(typing: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, x: builder.sitofp(x, _FLOATS), vector, result=_LANES)


@intrinsic
def to_integers(typing: Any, vector: Any) -> Any:
    """Rounds towards zero."""
    return _lanewise(lambda builder, x: builder.fptosi(x, _INTEGERS), vector)


@intrinsic
def _bits_of(typing: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, x: builder.bitcast(x, _INTEGERS), vector)


@inlined
def coarse_log_ratio(above: Any, below: Any) -> Any:
    """`ln(above / below)` of positive floats to within 0.06, in three instructions.

    Read as an integer, a float is its logarithm, with straight lines between the powers of two.
    """
    return to_floats(_bits_of(above) - _bits_of(below)) * (math.log(2) / 2**23)


@intrinsic
def load_integers(typing: Any, array: Any, index: Any) -> Any:
    """The `WIDTH` int32 that start at `array.flat[index]`, which may be a byte."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(
            context, builder, signature, args, 32 * WIDTH // array.dtype.bitwidth
        )
        return builder.load(builder.bitcast(pointer, _INTEGERS.as_pointer()), align=1)

    return _INTEGER_LANES(array, index), generate


@intrinsic
def store_integers(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, WIDTH)
        builder.store(args[2], builder.bitcast(pointer, _INTEGERS.as_pointer()), align=4)

    return types.void(array, index, vector), generate


@intrinsic
def splat_bytes(typing: Any, data: Any, index: Any) -> Any:
    """The four bytes from `data[index]`, as a little-endian number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, 4)
        return _broadcast(
            builder, builder.load(builder.bitcast(pointer, _I32.as_pointer()), align=1)
        )

    return _INTEGER_LANES(data, index), generate
