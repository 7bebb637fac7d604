"""A tuple that is passed to kernels by its address."""

from typing import Any, Generic, TypeVar

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, typeof_impl, unbox

from tallylm._kernels.jit import kernel

Value = TypeVar("Value")
_I64 = ir.IntType(64)
_known_types: dict[tuple[type, int], Any] = {}  # working one out in Python takes a millisecond


class Pinned(Generic[Value]):
    """A tuple of arrays and numbers, converted for kernels once. They read it with `contents`.

    To convert twenty arrays on each call would take longer than to classify a sentence.
    """

    def __init__(self, value: Value) -> None:
        self.value = value  # keeps the arrays alive
        size, fingerprint = _copy_to(0, value)
        if (key := (type(value), fingerprint)) not in _known_types:
            _known_types[key] = _PinnedType(numba.typeof(value))
        self.numba_type, self._memory = _known_types[key], np.empty(size, np.uint8)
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
        fingerprint = xxhash.xxh3_64_intdigest(str(value).encode()) >> 1
        facts = [_I64(context.get_abi_sizeof(layout)), _I64(fingerprint)]
        return context.make_tuple(builder, signature.return_type, facts)

    return types.UniTuple(types.int64, 2)(types.int64, value), generate


@kernel
def _copy_to(address: int, value: Any) -> Any:
    """Return the size in bytes, and a fingerprint of the type. An address of 0 only asks."""
    return _store(address, value)
