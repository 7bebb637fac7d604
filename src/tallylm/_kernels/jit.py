"""The decorators that compile a function into a GIL-free kernel."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import overload

from tallylm._base import progress
from tallylm._kernels import cache, cpu
from tallylm._kernels.linking import SubroutineCompiler

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")

# Widens a number in a kernel, and keeps a constant from compiling a callee once more for its value.
int64 = cast(Callable[[Any], int], np.int64)

# Without the runtime a kernel cannot allocate, and pays for no reference counts.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_FOR_KERNELS: dict[str, Any] = {
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": SubroutineCompiler,
}
# The compiler makes millions of objects. Collecting at the usual rate takes a tenth of its time.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_NOWHERE_TO_KEEP = "To keep them, set NUMBA_CACHE_DIR to a folder that can be written."


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. The caller allocates every array."""
    return _cached(function, no_cfunc_wrapper=True)


def exclusive_kernel(function: Function) -> Function:
    """A kernel that keeps the GIL: too short to gain by releasing it, and free to share scratch."""
    return _cached(function, nogil=False)


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(**_OPTIONS, **_FOR_KERNELS)(function))


def inlined(function: Function) -> Function:
    """A subroutine that is always expanded where it is called."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS, **_FOR_KERNELS)(function))


def by_class(choices: Mapping[type, Callable[..., Any]]) -> Callable[..., Any]:
    """One of some inlined functions, chosen by the named tuple that is its first argument."""

    def chosen(*arguments: Any) -> Any:
        raise TypeError("only a kernel can call this")

    @overload(chosen, {"forceinline": True, **_OPTIONS, **_FOR_KERNELS}, strict=False)
    def choose(*arguments: Any) -> Any:
        return cast(Any, choices[arguments[0].instance_class]).py_func

    return chosen


def specialised(function: Function, *arguments: Any) -> Function:
    """The kernel's compiled form for arguments of these very types, which it does not check.

    A kernel with many arrays spends longer choosing its form than running, if it is called for
    every token.
    """
    if numba.config.DISABLE_JIT:
        return function
    return cast(Function, cast(Any, function).compile(tuple(map(numba.typeof, arguments))))


def compile_seconds(since: float) -> float:
    """The time spent compiling after this reading of `time.monotonic`."""
    return sum(stop - start for start, stop in _watch.intervals if start >= since)


class Deadline:
    """So many seconds from now, not counting those that go on compiling."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.began, self.seconds = time.monotonic(), seconds

    @property
    def has_passed(self) -> bool:
        return time.monotonic() - self.began - compile_seconds(self.began) > self.seconds

    def cut(self, items: Iterable[Item]) -> Iterator[Item]:
        """The first item, and then more for as long as there is time."""
        for item in items:
            yield item
            if self.has_passed:
                return


def _cached(function: Function, **options: bool) -> Function:
    dispatcher = numba.njit(**_OPTIONS | options)(function)
    dispatcher._cache = cache.KernelCache(function)
    return cast(Function, dispatcher)


class _CompileWatch(event.Listener):  # type: ignore[misc]
    """Tells the user once that kernels are compiling, and records how long they take."""

    def __init__(self) -> None:
        self.announced, self.depth, self.began = False, 0, 0.0
        self.intervals: list[tuple[float, float]] = []

    def on_start(self, started: Any) -> None:
        if not self.depth:
            self.began, self.thresholds = time.monotonic(), gc.get_threshold()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self.depth += 1
        if started.data["dispatcher"].py_func.__module__.startswith("tallylm"):
            self.announce()

    def on_end(self, ended: Any) -> None:
        self.depth -= 1
        if not self.depth:
            gc.set_threshold(*self.thresholds)
            self.intervals.append((self.began, time.monotonic()))

    def announce(self) -> None:
        if not self.announced:
            self.announced = True
            outlook = "Each is compiled only once." if cache.writable_root() else _NOWHERE_TO_KEEP
            progress.notice(f"Compiling kernels for this machine. {outlook}")


_watch = _CompileWatch()
event.register("numba:compile", _watch)
if cache.portable_folders():
    cpu.use_portable_lanes()
