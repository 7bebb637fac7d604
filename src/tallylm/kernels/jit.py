"""The decorators that turn a function into a cached, GIL-free kernel."""

import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

from tallylm import progress
from tallylm.kernels.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens a number in a kernel, and keeps a constant from compiling a callee once more for its value.
int64 = cast(Callable[[Any], int], np.int64)

# Without the runtime a kernel cannot allocate, and pays for no reference counts.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. The caller allocates every array."""
    return _cached(function, no_cfunc_wrapper=True)


def exclusive_kernel(function: Function) -> Function:
    """A kernel that keeps the GIL: too short to gain by releasing it, and free to share scratch."""
    return _cached(function, nogil=False)


def _cached(function: Function, **options: bool) -> Function:
    dispatcher = numba.njit(**_OPTIONS | options)(function)
    try:
        dispatcher._cache = KernelCache(function)
    except (RuntimeError, OSError):  # a read-only install with no home compiles on every run
        _watch.outlook = "To keep them, set NUMBA_CACHE_DIR to a folder that can be written."
    return cast(Function, dispatcher)


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(**_OPTIONS, **_NO_WRAPPERS)(function))


def inlined(function: Function) -> Function:
    """A subroutine that is always expanded where it is called."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS, **_NO_WRAPPERS)(function))


def specialised(function: Function, *arguments: Any) -> Function:
    """The kernel's compiled form for arguments of these very types, which it does not check.

    A kernel with many arrays spends longer choosing its form than running, if it is called for
    every token.
    """
    if numba.config.DISABLE_JIT:
        return function
    return cast(Function, cast(Any, function).compile(tuple(map(numba.typeof, arguments))))


class _CompileWatch(event.Listener):  # type: ignore[misc]
    def __init__(self) -> None:
        self.given, self.depth, self.began = False, 0, 0.0
        self.outlook = "Later runs start at once."
        self.spells: list[tuple[float, float]] = []

    def on_start(self, started: Any) -> None:
        self.began = self.began if self.depth else time.monotonic()
        self.depth += 1
        if not self.given and started.data["dispatcher"].py_func.__module__.startswith("tallylm"):
            self.given = True
            progress.notice(f"Compiling kernels for this machine. {self.outlook}")

    def on_end(self, ended: Any) -> None:
        self.depth -= 1
        if not self.depth:
            self.spells.append((self.began, time.monotonic()))


_watch = _CompileWatch()
event.register("numba:compile", _watch)


def compile_seconds(since: float) -> float:
    """The time spent compiling after this reading of `time.monotonic`."""
    return sum(stop - start for start, stop in _watch.spells if start >= since)
