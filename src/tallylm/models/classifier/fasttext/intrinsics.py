"""What these kernels need and Numba lacks: a tuple passed by its address, and a few operations."""
# mypy: allow-untyped-decorators

from typing import Any, Generic, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, typeof_impl, unbox

from tallylm._kernels.jit import kernel
from tallylm._kernels.lanes import WIDTH
from tallylm._kernels.memory import call_llvm

Value = TypeVar("Value")
_I64 = ir.IntType(64)


class Pinned(Generic[Value]):
    """A tuple of arrays and numbers, converted for kernels once. They read it with `contents`.

    To convert twenty arrays on each call would take longer than to classify a sentence.
    """

    def __init__(self, value: Value) -> None:
        self.value = value  # keeps the arrays alive
        self.numba_type = _PinnedType(numba.typeof(value))
        self._memory = np.empty(_copy_to(0, value), np.uint8)
        self.address = self._memory.ctypes.data
        _copy_to(self.address, value)


class _PinnedType(types.Type):  # type: ignore[misc]
    def __init__(self, value_type: Any) -> None:
        self.value_type = value_type
        super().__init__(f"pinned({value_type})")


@register_model(_PinnedType)
class _PinnedModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _I64)


@typeof_impl.register(Pinned)
def _type_of_pinned(pinned: Pinned[Any], context: Any) -> Any:
    return pinned.numba_type


@unbox(_PinnedType)
def _unbox_pinned(numba_type: Any, pinned: Any, call: Any) -> Any:
    address = call.pyapi.object_getattr_string(pinned, "address")
    number = call.pyapi.long_as_longlong(address)
    call.pyapi.decref(address)
    return NativeValue(number)


@intrinsic
def contents(typing: Any, pinned: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        layout = context.get_value_type(pinned.value_type)
        return builder.load(builder.inttoptr(args[0], layout.as_pointer()))

    return pinned.value_type(pinned), generate


@intrinsic
def _store(typing: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        layout = args[1].type
        with builder.if_then(cgutils.is_not_null(builder, args[0])):
            builder.store(args[1], builder.inttoptr(args[0], layout.as_pointer()))
        return _I64(context.get_abi_sizeof(layout))

    return types.int64(types.int64, value), generate


@kernel
def _copy_to(address: int, value: Any) -> Any:
    """Return the size in bytes. An address of 0 only asks for that."""
    return _store(address, value)


@intrinsic
def count_ones(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "llvm.ctpop.i64", _I64, [args[0]])

    return types.int64(types.uint64), generate


@intrinsic
def remainder(typing: Any, number: Any, divisor: Any) -> Any:
    """`%` for uint32 and a divisor below 2**31, in operations that vectors have.

    Numba would widen each to 64 bits. The quotient, from half the number, is at most one short.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (number, divisor), word, double = args, ir.IntType(32), ir.DoubleType()

        def least(left: Any, right: Any) -> Any:
            return call_llvm(builder, "llvm.umin.i32", word, [left, right])

        # A divisor of 1 would overflow the quotient. The last step gives it its remainder.
        safe = call_llvm(builder, "llvm.umax.i32", word, [divisor, word(2)])
        inverse = builder.fdiv(double(2 - 2.0**-49), builder.sitofp(safe, double))
        half = builder.sitofp(builder.lshr(number, word(1)), double)
        quotient = builder.fptosi(builder.fmul(half, inverse), word)
        rest = builder.sub(number, builder.mul(quotient, divisor))
        return least(least(rest, builder.sub(rest, divisor)), builder.sub(divisor, word(1)))

    return types.uint32(types.uint32, types.uint32), generate


@intrinsic
def rounded(typing: Any, product: Any) -> Any:
    """The same lanes, kept from fusing with the sum that they go into."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.arithmetic.fence.v{WIDTH}f32", args[0].type, [args[0]])

    return product(product), generate
