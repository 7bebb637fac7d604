"""Machine operations that Numba lacks: unaligned words, prefetch and bit scans."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

# For treating a word as eight bytes at once. `EACH_BYTE * n` has n in every byte.
EACH_BYTE = np.uint64(0x0101010101010101)
HIGH_BITS = EACH_BYTE * np.uint64(128)

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def element_pointer(context: Any, builder: Any, signature: Any, args: Any, count: int) -> Any:
    """The address of `array.flat[index]`, for the first two arguments of an intrinsic.

    Under `NUMBA_BOUNDSCHECK=1`, `count` elements from there must lie inside the array.
    """
    array = context.make_array(signature.args[0])(context, builder, args[0])
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    if config.BOUNDSCHECK and count:
        for checked in (index, builder.add(index, _I64(count - 1))):
            cgutils.do_boundscheck(context, builder, checked, array.nitems)
    return builder.gep(array.data, [index])


def call_llvm(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _make_array(context: Any, builder: Any, kind: Any, pointer: Any, shape: list[Any]) -> Any:
    array = context.make_array(kind)(context, builder)
    size = _I64(kind.dtype.bitwidth // 8)
    strides = [builder.mul(size, shape[1]), size] if len(shape) == 2 else [size]
    data = builder.bitcast(pointer, array.data.type)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return array._getvalue()


@intrinsic
def array_at(typing: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """The array at an address, which the caller keeps alive. `shape` is a number or two."""
    two = isinstance(shape, types.BaseTuple)
    kind = types.Array(dtype.dtype, 1 + two, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sizes = cgutils.unpack_tuple(builder, args[1]) if two else [args[1]]
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        return _make_array(context, builder, kind, pointer, sizes)

    return kind(
        types.int64, types.UniTuple(types.int64, 2) if two else types.int64, dtype
    ), generate


@intrinsic
def as_bytes(typing: Any, text: Any) -> Any:
    """`bytes` as the read-only array that `np.frombuffer` gives."""
    kind = types.Array(types.uint8, 1, "C", readonly=True)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffer = context.make_array(text)(context, builder, args[0])
        return _make_array(context, builder, kind, buffer.data, [buffer.nitems])

    return kind(text), generate


@intrinsic
def load_word(typing: Any, data: Any, index: Any) -> Any:
    """The eight bytes from `data[index]`, as a little-endian uint64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, 8)
        return builder.load(builder.bitcast(pointer, _I64.as_pointer()), align=1)

    return types.uint64(data, index), generate


@intrinsic
def store_word(typing: Any, data: Any, index: Any, word: Any) -> Any:
    """Write a uint64 over the eight bytes from `data[index]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, 8)
        builder.store(args[2], builder.bitcast(pointer, _I64.as_pointer()), align=1)

    return types.void(data, index, types.uint64), generate


@intrinsic
def read(typing: Any, array: Any, index: Any) -> Any:
    """`array.flat[index]` without the test for a negative index, which stops vectorisation."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, 1)
        return context.unpack_value(builder, array.dtype, pointer)

    return array.dtype(array, index), generate


@intrinsic
def write(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """The counterpart of `read`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, 1)
        context.pack_value(builder, array.dtype, args[2], pointer)

    return types.void(array, index, array.dtype), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start fetching `array.flat[index]` into the cache. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature, args, 0)
        address = builder.bitcast(pointer, cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _I32(0), _I32(3), _I32(1)])

    return types.void(array, index), generate


@intrinsic
def choose(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A conditional move between integers, for conditions that a branch would mispredict."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic
def keep_rolled(typing: Any) -> Any:
    """Stop LLVM from unrolling the loop that this stands in.

    A short loop of changing length mispredicts its exit once; unrolled, it does so two or three
    times, and takes longer to compile.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=("convergent", "nounwind"))

    return types.void(), generate


@intrinsic
def first_of_eight(typing: Any, words: Any, index: Any, low: Any, high: Any) -> Any:
    """Which of eight uint32 words is the first in `low:high` or with all bits set; 8 if none."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_I32, 8)

        def spread(number: Any) -> Any:
            first = builder.insert_element(vector(None), builder.trunc(number, _I32), _I32(0))
            return builder.shuffle_vector(first, first, vector(None))

        pointer = element_pointer(context, builder, signature, args, 8)
        values = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=4)
        above, width = builder.sub(values, spread(args[2])), spread(builder.sub(args[3], args[2]))
        full = builder.icmp_unsigned("==", values, vector([-1] * 8))
        mask = builder.or_(builder.icmp_unsigned("<", above, width), full)
        bits = builder.or_(builder.zext(builder.bitcast(mask, ir.IntType(8)), _I64), _I64(256))
        return call_llvm(builder, "llvm.cttz.i64", _I64, [bits, cgutils.false_bit])

    return types.int64(words, index, types.int64, types.int64), generate


@intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    """The index of the lowest set bit, or 64 if there is none."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "llvm.cttz.i64", _I64, [args[0], cgutils.false_bit])

    return types.int64(types.uint64), generate


@intrinsic
def leading_zeros(typing: Any, word: Any) -> Any:
    """The number of clear bits above the highest set one, or 64 if there is none."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "llvm.ctlz.i64", _I64, [args[0], cgutils.false_bit])

    return types.int64(types.uint64), generate
