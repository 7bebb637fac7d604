"""Progress reports. The library is silent unless a caller installs a listener."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

Step = TypeVar("Step")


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
    if _listeners:
        _listeners[-1].notice(message)
