"""Progress, notices and warnings: for a listener, or else for `logging` and `warnings`."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

from tallylm._base.errors import TallyWarning, outermost_frame, worded

Step = TypeVar("Step")

_logger = logging.getLogger("tallylm")


class Listener(Protocol):
    """Whatever shows progress, such as the command line's bars."""

    def track(
        self, steps: Iterable[Step], label: str, total: int | None, size: Callable[[Step], int]
    ) -> Iterable[Step]: ...

    def notice(self, message: str) -> None: ...


_listeners: list[Listener] = []
_muted = ContextVar("muted", default=False)


def mute_thread() -> None:
    """Drop whatever this thread reports from now on."""
    _muted.set(True)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Send progress, notices and warnings to the listener for a while."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def track(
    steps: Iterable[Step],
    label: str,
    total: int | None = None,
    size: Callable[[Step], int] = lambda step: 1,
) -> Iterable[Step]:
    """Pass the steps on. Their sizes add up to `total`, if that is known."""
    is_shown = _listeners and not _muted.get()
    return _listeners[-1].track(steps, label, total, size) if is_shown else steps


def notice(message: str) -> None:
    """Say what is happening, where it changes no result."""
    if not _muted.get():
        (_listeners[-1].notice if _listeners else _logger.info)(worded(message))


def warn(message: str) -> None:
    """Say that a result is not quite what the caller may take it for."""
    notice(message)
    if not (_listeners or _muted.get()):
        warnings.warn(worded(message), TallyWarning, stacklevel=outermost_frame()[1] + 2)
