"""Where shards run: an ordered map over threads. Results never depend on the thread count."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, islice
from typing import TypeVar

from tallylm.errors import require

Shard = TypeVar("Shard")
Result = TypeVar("Result")

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_worker = threading.local()


def thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _threads.get() or usable or 1


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Run the maps inside the block on `count` threads. `None` changes nothing."""
    require(count is None or count >= 1, f"--threads must be at least 1, not {count}")
    token = _threads.set(count or _threads.get())
    try:
        yield
    finally:
        _threads.reset(token)


def map_shards(work: Callable[[Shard], Result], shards: Iterable[Shard]) -> Iterator[Result]:
    """Yield `work(shard)` in order, reading only a few shards ahead.

    A map inside `work` shares the same threads, so one large shard does not leave the rest idle.
    """
    remaining = iter(shards)
    first = list(islice(remaining, 2))
    outer: tuple[ThreadPoolExecutor, int] | None = getattr(_worker, "pool", None)
    count = outer[1] if outer else thread_count()
    if count == 1 or len(first) < 2:
        yield from map(work, chain(first, remaining))
        return
    pool: ThreadPoolExecutor = (
        outer[0]
        if outer
        else ThreadPoolExecutor(count, initializer=lambda: setattr(_worker, "pool", (pool, count)))
    )
    waiting: deque[tuple[Shard, Future[Result]]] = deque()

    def next_result() -> Result:
        # A worker does unclaimed work itself: if all of them waited, none would be left to do it.
        for place in range(len(waiting) if outer else 0):
            if waiting[0][1].done():
                break
            shard, future = waiting[place]
            if future.cancel():
                waiting[place] = shard, Future()
                waiting[place][1].set_result(work(shard))
        return waiting.popleft()[1].result()

    try:
        for shard in chain(first, remaining):
            waiting.append((shard, pool.submit(work, shard)))
            if len(waiting) > 2 * count:
                yield next_result()
        while waiting:
            yield next_result()
    finally:
        for _, future in waiting:
            future.cancel()
        if not outer:
            pool.shutdown(cancel_futures=True)
