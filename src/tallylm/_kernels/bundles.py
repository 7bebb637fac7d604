"""Arguments that are unpacked once for many calls.

Numba unpacks every array of every argument on each call, at about a tenth of a microsecond each.
A kernel that takes a whole model for one token would spend longer on that than on its work.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from tallylm._base.arrays import Array
from tallylm._kernels.jit import kernel
from tallylm._kernels.memory import element_pointer

_WORDS = 1024


class Bundle:
    """A tuple in the form that kernels hold it. Pass `*bundle.arguments`, and `unbundle` those."""

    def __init__(self, *values: Any) -> None:
        self._values = values  # the words point into these
        self.arguments = np.empty(_WORDS, np.int64), numba.typeof(values)
        _bundle(self.arguments[0], values)


def _pointer(context: Any, builder: Any, signature: Any, args: Any, kind: Any) -> Any:
    machine_type = context.get_value_type(kind)
    if context.get_abi_sizeof(machine_type) > 8 * _WORDS:
        raise TypeError("the values are too many for a bundle")
    first = element_pointer(context, builder, signature, args, 1)
    return builder.bitcast(first, machine_type.as_pointer())


@intrinsic
def _store(typing: Any, words: Any, index: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _pointer(context, builder, signature, args, values))

    return types.void(words, index, values), generate


@intrinsic
def unbundle(typing: Any, words: Any, index: Any, kind: Any) -> Any:
    """The tuple of this `kind` that starts at `words[index]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args, kind.instance_type))

    return kind.instance_type(words, index, kind), generate


@kernel
def _bundle(words: Array, values: Any) -> None:
    _store(words, 0, values)
