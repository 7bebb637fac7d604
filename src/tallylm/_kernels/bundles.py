"""Arguments that are unpacked once for many calls.

Numba unpacks every array of every argument on each call, at about a tenth of a microsecond each.
A kernel that takes a whole model for one token would spend longer on that than on its work.
"""

from typing import Any

import numba
import numpy as np
import xxhash
from numba import types
from numba.extending import intrinsic

from tallylm._base.arrays import Array
from tallylm._kernels.jit import kernel
from tallylm._kernels.memory import element_pointer

_WORDS = 1024
_kinds: dict[int, Any] = {}


class Bundle:
    """A tuple in the form that kernels hold it. Pass `*bundle.arguments`, and `unbundle` those."""

    def __init__(self, *values: Any) -> None:
        self._values = values  # the words point into these
        words = np.empty(_WORDS, np.int64)
        fingerprint = _bundle(words, values)
        if fingerprint not in _kinds:  # working out a type in Python takes a millisecond
            _kinds[fingerprint] = numba.typeof(values)
        self.arguments = words, _kinds[fingerprint]


def _pointer(context: Any, builder: Any, signature: Any, args: Any, kind: Any) -> Any:
    machine_type = context.get_value_type(kind)
    if context.get_abi_sizeof(machine_type) > 8 * _WORDS:
        raise TypeError("the values are too many for a bundle")
    first = element_pointer(context, builder, signature, args, 1)
    return builder.bitcast(first, machine_type.as_pointer())


@intrinsic
def _store(typing: Any, words: Any, index: Any, values: Any) -> Any:
    """Return a fingerprint of the tuple's type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _pointer(context, builder, signature, args, values))
        return context.get_constant(types.uint64, xxhash.xxh3_64_intdigest(str(values).encode()))

    return types.uint64(words, index, values), generate


@intrinsic
def unbundle(typing: Any, words: Any, index: Any, kind: Any) -> Any:
    """The tuple of this `kind` that starts at `words[index]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args, kind.instance_type))

    return kind.instance_type(words, index, kind), generate


@kernel
def _bundle(words: Array, values: Any) -> int:
    return _store(words, 0, values)  # type: ignore[no-any-return]
