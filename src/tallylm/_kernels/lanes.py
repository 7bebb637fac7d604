"""A SIMD vector of float32 as a Numba type.

LLVM lowers it to whatever the CPU has. Operators act on each lane, and a plain number on either
side stands for itself in every lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import config
from numba.extending import intrinsic, models, overload, register_model

from tallylm._kernels.jit import inlined
from tallylm._kernels.memory import call_llvm, element_pointer

_TARGET_IS_HOST = config.CPU_NAME is None and config.CPU_FEATURES is None
WIDTH = 16 if _TARGET_IS_HOST and binding.get_host_cpu_features().get("avx512f") else 8

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)
_LN2 = math.log(2)
_ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """The signature and code of an intrinsic that spreads its plain operands over the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = []
        for value, kind in zip(args, signature.args, strict=True):
            if kind != _LANES:
                number = context.cast(builder, value, kind, types.float32)
                first = builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0))
                value = builder.shuffle_vector(first, first, _INTEGERS(None))
            vectors.append(value)
        return emit(builder, *vectors)

    return _LANES(*operands), generate


def _define_operator(operations: tuple[Any, Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        return _lanewise(
            lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)),
            left,
            right,
        )

    def resolve(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures
        return (lambda left, right: apply(left, right)) if _LANES in (left, right) else None

    for operation in operations:
        overload(operation, jit_options={"forceinline": True, "_nrt": False})(resolve)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The `WIDTH` floats from `array.flat[index]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, WIDTH)
        return builder.load(builder.bitcast(pointer, _FLOATS.as_pointer()), align=4)

    return _LANES(array, index), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, WIDTH)
        builder.store(args[2], builder.bitcast(pointer, _FLOATS.as_pointer()), align=4)

    return types.void(array, index, vector), generate


@intrinsic
def where_less(typing: Any, left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any, x: Any, y: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), x, y)

    return _lanewise(emit, left, right, if_less, otherwise)


@intrinsic
def add_within(typing: Any, total: Any, amount: Any, value: Any, low: Any, high: Any) -> Any:
    """`total`, plus `amount` in the lanes where `low <= value < high`."""

    def emit(builder: Any, total: Any, amount: Any, value: Any, low: Any, high: Any) -> Any:
        inside = builder.and_(
            builder.fcmp_ordered("<=", low, value), builder.fcmp_ordered("<", value, high)
        )
        return builder.select(inside, builder.fadd(total, amount), total)

    return _lanewise(emit, total, amount, value, low, high)


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    return _lanewise(
        lambda builder, x: call_llvm(builder, f"llvm.sqrt.v{WIDTH}f32", _FLOATS, [x]), vector
    )


@intrinsic
def lane_sum(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, half = args[0], WIDTH // 2
        while half:
            turned = _INTEGERS([(lane + half) % WIDTH for lane in range(WIDTH)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, turned))
            half //= 2
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(vector), generate


@intrinsic
def _exponent(typing: Any, vector: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        biased = builder.lshr(builder.bitcast(x, _INTEGERS), _INTEGERS([23] * WIDTH))
        return builder.sitofp(builder.sub(biased, _INTEGERS([127] * WIDTH)), _FLOATS)

    return _lanewise(emit, vector)


@intrinsic
def _mantissa(typing: Any, vector: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        fraction = builder.and_(builder.bitcast(x, _INTEGERS), _INTEGERS([(1 << 23) - 1] * WIDTH))
        return builder.bitcast(builder.or_(fraction, _INTEGERS([127 << 23] * WIDTH)), _FLOATS)

    return _lanewise(emit, vector)


@inlined
def rough_log(vector: Any) -> Any:
    """The natural log of positive numbers to within 0.001, and exact at powers of two."""
    fraction = _mantissa(vector) - 1.0
    bend = fraction * (1.0 - fraction) * (0.4228 - 0.1565 * fraction)
    return (_exponent(vector) + fraction + bend) * _LN2


@intrinsic
def _power_of_two(typing: Any, whole: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        biased = builder.add(builder.fptosi(x, _INTEGERS), _INTEGERS([127] * WIDTH))
        return builder.bitcast(builder.shl(biased, _INTEGERS([23] * WIDTH)), _FLOATS)

    return _lanewise(emit, whole)


@inlined
def exp(vector: Any) -> Any:
    """For numbers within 80 of zero, to about one part in a million."""
    whole = (vector * (1 / _LN2) + _ROUNDER) - _ROUNDER
    x = vector - whole * _LN2
    series = 1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))
    return (1.0 + x * (1.0 + x * (0.5 + x * series))) * _power_of_two(whole)
