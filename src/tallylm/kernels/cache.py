"""Compiled kernels on disk, keyed by every source file that they can depend on.

Numba's own cache watches only the file that defines a kernel. It would keep stale code after an
upgrade that changes a subroutine, a constant or a named tuple in another file.
"""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from numba.core import caching, config

_IMPORT = re.compile(r"^from (tallylm[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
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
