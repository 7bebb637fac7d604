"""Compiled kernels on disk: a file for each kernel, mix of argument types and kind of CPU.

Numba's own cache is ignored if it is read-only or from another CPU model. It also watches only the
file that defines a kernel, so it would keep stale code after a change to a subroutine, a constant
or a named tuple elsewhere. Here a file is named by the text of every source that it depends on.
"""

import os
import pickle
import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core import caching, compiler, config, serialize
from numba.core.runtime import rtsys

from tallylm import __version__
from tallylm._kernels import cpu

_IMPORT = re.compile(r"^from (tallylm[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_FOLDER = f"tallylm-{__version__}-numba-{numba.__version__}-{sys.implementation.cache_tag}"

IN_PACKAGE = Path(__file__).parents[1] / "__pycache__" / _FOLDER


def _roots() -> Iterator[Path]:
    """Where kernels may be kept, in order of preference."""
    if config.CACHE_DIR:
        yield Path(config.CACHE_DIR, _FOLDER).absolute()
    yield IN_PACKAGE
    from platformdirs import user_cache_path

    with suppress(RuntimeError):
        if (of_user := user_cache_path("tallylm")).is_absolute():  # a user may have no home
            yield of_user / _FOLDER


@cache
def writable_root() -> Path | None:
    """Where new kernels are kept."""
    for root in _roots():
        with suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
            return root
    return None


@cache
def portable_folders() -> list[Path]:
    """What `tallylm compile` has left for levels that this CPU can run."""
    names = [cpu.target_name(level) for level in cpu.supported_levels()]
    return [root / name for root in _roots() for name in names if os.access(root / name, os.R_OK)]


@cache
def _folders_to_read() -> list[Path]:
    """Code for this very CPU comes first. An empty `NUMBA_CACHE_DIR` hides what other runs left."""
    roots, writable = list(_roots()), writable_root()
    visible = roots[: roots.index(writable) + 1] if writable in roots else roots
    return [*(root / cpu.own_target() for root in visible), *portable_folders()]


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """What a Numba dispatcher asks before it compiles, and tells afterwards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        checked = "-checked" * bool(config.BOUNDSCHECK)
        self._name = f"{function.__module__}.{function.__qualname__}{checked}"
        self._key = _fingerprint(function.__module__)
        if function.__closure__:
            raise TypeError("a kernel takes its settings as arguments, and not from a closure")

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._file_name(signature)
        for folder in _folders_to_read():
            if stored := _read(folder / name):
                # All that a kernel needs of `context.refresh()`, which imports most of Numba.
                rtsys.initialize(context)
                return compiler.CompileResult._rebuild(context, *stored)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not (root := writable_root()) or compiled.library.has_dynamic_globals:
            return
        folder = root / cpu.own_target()
        with suppress(OSError):  # a full disk costs the next run a compile, and this one nothing
            folder.mkdir(exist_ok=True)
            for path in folder.glob(f"{self._name}.*"):
                if self._key not in path.name:
                    path.unlink(missing_ok=True)
            _write(folder / self._file_name(signature), compiled._reduce())

    def _file_name(self, signature: Any) -> str:
        return f"{self._name}.{self._key}.{xxhash.xxh3_64_hexdigest(_spelled(signature))}.kernel"


def _spelled(kind: Any) -> bytes:
    """A Numba type in full. Its own name leaves out the module and fields of a named tuple."""
    if not isinstance(kind, tuple | numba.types.BaseTuple):
        return str(kind).encode()
    named = getattr(kind, "instance_class", tuple)
    head = f"{named.__module__}.{named.__qualname__}{getattr(named, '_fields', '')}"
    return head.encode() + b"(" + b",".join(map(_spelled, kind)) + b")"


def _read(path: Path) -> Any:
    """None if the file is missing or damaged, as after a copy that was cut short."""
    with suppress(OSError):
        data = path.read_bytes()
        if data[:8] == xxhash.xxh3_64_digest(data[8:]):
            return pickle.loads(data[8:])
    return None


def _write(path: Path, stored: Any) -> None:
    data = serialize.dumps(stored)
    partial = path.with_suffix(f".{os.getpid()}-{secrets.token_hex(4)}")
    try:
        partial.write_bytes(xxhash.xxh3_64_digest(data) + data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@cache
def _fingerprint(module: str) -> str:
    """A hash of the module's source and that of all it imports from this package.

    It is taken on import, so that it describes the running code even if an upgrade follows.
    """
    source = Path(sys.modules[module].__file__ or "").read_text("utf-8")
    digest = xxhash.xxh3_64(source.encode())
    digest.update(str(vars(sys.modules[module]).get("WIDTH")).encode())  # the CPU decides it
    for package, names in _IMPORT.findall(source):
        for imported in (package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))):
            # A package that re-exports this module is no dependency of it.
            if imported in sys.modules and not module.startswith(imported + "."):
                digest.update(_fingerprint(imported).encode())
    return digest.hexdigest()
