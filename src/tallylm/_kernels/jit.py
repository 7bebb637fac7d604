"""The decorators that compile a function into a GIL-free kernel, and the cache of that code.

Numba's cache watches only the file that defines a kernel. It would keep stale code after an
upgrade that changes a subroutine, a constant or a named tuple in another file. So the cache here
is keyed by every source file that a kernel can depend on.
"""

import gc
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import xxhash
from numba.core import caching, config, event

from tallylm._base import progress

_IMPORT = re.compile(r"^from (tallylm[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")

# Widens a number in a kernel, and keeps a constant from compiling a callee once more for its value.
int64 = cast(Callable[[Any], int], np.int64)

# Without the runtime a kernel cannot allocate, and pays for no reference counts.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# The compiler makes millions of objects. Collecting at the usual rate takes a tenth of its time.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. The caller allocates every array."""
    return _cached(function, no_cfunc_wrapper=True)


def exclusive_kernel(function: Function) -> Function:
    """A kernel that keeps the GIL: too short to gain by releasing it, and free to share scratch."""
    return _cached(function, nogil=False)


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
    try:
        dispatcher._cache = _KernelCache(function)
    except (RuntimeError, OSError):  # a read-only install with no home compiles on every run
        _watch.outlook = "To keep them, set NUMBA_CACHE_DIR to a folder that can be written."
    return cast(Function, dispatcher)


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Raises `RuntimeError` where Numba finds no folder that it may write."""

    def __init__(self, function: Callable[..., Any]) -> None:
        named = config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME")
        if not named and not os.access(Path(function.__code__.co_filename).parent, os.W_OK):
            Path.home()  # raises if there is none, where Numba would make a folder `~` here
        super().__init__(function)
        checked = "-checked" * bool(config.BOUNDSCHECK)
        name = f"{function.__module__}.{function.__qualname__}{checked}"
        self._prefix = f"{name}.{sys.implementation.cache_tag}."
        self._key = _fingerprint(function.__module__)
        self._cache_file = caching.IndexDataCacheFile(
            self.cache_path, self._prefix + self._key, self._key
        )

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs the next run a compile, and this one nothing
            for path in Path(self.cache_path).glob(self._prefix + "*"):
                if self._key not in path.name:
                    path.unlink(missing_ok=True)
            super().save_overload(signature, compiled)


@cache
def _fingerprint(module: str) -> str:
    """A hash of the module's source and that of all it imports from this package.

    It is taken on import, so that it describes the running code even if an upgrade follows.
    """
    source = Path(sys.modules[module].__file__ or "").read_text("utf-8")
    digest = xxhash.xxh3_64(source.encode())
    for package, names in _IMPORT.findall(source):
        for imported in (package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))):
            # A package that re-exports this module is no dependency of it.
            if imported in sys.modules and not module.startswith(imported + "."):
                digest.update(_fingerprint(imported).encode())
    return digest.hexdigest()


class _CompileWatch(event.Listener):  # type: ignore[misc]
    """Tells the user once that kernels are compiling, and records how long they take."""

    def __init__(self) -> None:
        self.announced, self.depth, self.began = False, 0, 0.0
        self.outlook = "Later runs start at once."
        self.intervals: list[tuple[float, float]] = []

    def on_start(self, started: Any) -> None:
        if not self.depth:
            self.began, self.thresholds = time.monotonic(), gc.get_threshold()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self.depth += 1
        if not self.announced and started.data["dispatcher"].py_func.__module__.startswith(
            "tallylm"
        ):
            self.announced = True
            progress.notice(f"Compiling kernels for this machine. {self.outlook}")

    def on_end(self, ended: Any) -> None:
        self.depth -= 1
        if not self.depth:
            gc.set_threshold(*self.thresholds)
            self.intervals.append((self.began, time.monotonic()))


_watch = _CompileWatch()
event.register("numba:compile", _watch)
