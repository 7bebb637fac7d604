"""Progress, notices and warnings: for a listener, or else for `logging` and `warnings`."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from tallylm._base.errors import TallyWarning

Step = TypeVar("Step")

_logger = logging.getLogger("tallylm")


class Listener(Protocol):
    def track(
        self, steps: Iterable[Step], label: str, total: int | None, size: Callable[[Step], int]
    ) -> Iterable[Step]: ...

    def notice(self, message: str) -> None: ...


_listeners: list[Listener] = []


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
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
    return _listeners[-1].track(steps, label, total, size) if _listeners else steps


def notice(message: str) -> None:
    """Say what is happening, where it changes no result."""
    if _listeners:
        _listeners[-1].notice(message)
    else:
        _logger.info(message)


def warn(message: str) -> None:
    """Say that a result is not quite what the caller may take it for."""
    if _listeners:
        _listeners[-1].notice(message)
    else:
        _logger.info(message)
        warnings.warn(message, TallyWarning, stacklevel=_callers_depth())


def _callers_depth() -> int:
    """The stack level of the user's own line, seen from `warn`."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals["__name__"].startswith(("tallylm.", "contextlib")):
        frame, depth = frame.f_back, depth + 1
    return depth
