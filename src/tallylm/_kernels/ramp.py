"""Writing a run of consecutive integers with one vector store."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tallylm._kernels.lanes import WIDTH
from tallylm._kernels.memory import element_pointer


@intrinsic
def store_ramp(typing: Any, array: Any, index: Any, first: Any) -> Any:
    """Write `first`, `first + 1` and so on over `WIDTH` int32 from `array[index]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(number := ir.IntType(32), WIDTH)
        head = builder.insert_element(vector(None), builder.trunc(args[2], number), number(0))
        ramp = builder.add(
            builder.shuffle_vector(head, head, vector(None)), vector([*range(WIDTH)])
        )
        pointer = element_pointer(context, builder, signature, args, WIDTH)
        builder.store(ramp, builder.bitcast(pointer, vector.as_pointer()), align=4)

    return types.void(array, index, types.int64), generate
