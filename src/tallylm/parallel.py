"""Where shards run: an ordered map over threads or a cluster, with the same results on any."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeVar

from tallylm.budget import default_threads, working_bytes
from tallylm.errors import require

Shard = TypeVar("Shard")
Result = TypeVar("Result")

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_worker = threading.local()


class Workers(Protocol):
    def size(self) -> int: ...

    def map(
        self, work: Callable[[Any], Any], shards: Iterable[Any], ahead: int
    ) -> Iterator[Any]: ...


_cluster: ContextVar[Workers | None] = ContextVar("cluster", default=None)


class _Team:
    """Threads that share one queue. Whoever waits for a result works meanwhile, the caller too."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.pool = ThreadPoolExecutor(size - 1)
        self._queue: deque[tuple[Callable[[Any], Any], Any, Future[Any]]] = deque()

    def submit(self, work: Callable[[Shard], Result], shard: Shard) -> Future[Result]:
        future = Future[Result]()
        context = copy_context()
        self._queue.append((lambda own: context.run(work, own), shard, future))
        self.pool.submit(self._run_one)
        return future

    def result(self, future: Future[Result]) -> Result:
        while not future.done():
            if not self._run_one():
                wait([future], timeout=0.002)  # its shard may yet hand out work of its own
        return future.result()

    def _run_one(self) -> bool:
        try:
            work, shard, future = self._queue.popleft()
        except IndexError:
            return False
        before, _worker.team = getattr(_worker, "team", None), self
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work(shard))
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):  # Ctrl-C must not wait for its turn
                raise
        finally:
            _worker.team = before
        return True


def thread_count() -> int:
    if team := getattr(_worker, "team", None):
        return int(team.size)
    return _threads.get() or default_threads()


def thread_bytes() -> int:
    """The memory that one thread may work on at once."""
    return working_bytes() // thread_count()


def cluster_size() -> int:
    """The threads of the cluster that is in use, or 0."""
    return workers.size() if (workers := _cluster.get()) else 0


@contextmanager
def sending_to(workers: Workers) -> Iterator[None]:
    token = _cluster.set(workers)
    try:
        yield
    finally:
        _cluster.reset(token)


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
    outer: _Team | None = getattr(_worker, "team", None)
    count = thread_count()
    if count == 1 or len(first) < 2:
        yield from map(work, chain(first, remaining))
        return
    team = outer or _Team(count)
    waiting: deque[Future[Result]] = deque()
    try:
        for shard in chain(first, remaining):
            waiting.append(team.submit(work, shard))
            if len(waiting) > 2 * count:
                yield team.result(waiting.popleft())
        while waiting:
            yield team.result(waiting.popleft())
    finally:
        for future in waiting:
            future.cancel()
        if not outer:
            team.pool.shutdown(cancel_futures=True)


def map_anywhere(
    work: Callable[[Shard], Result], shards: Iterable[Shard], ahead: int = 3
) -> Iterator[Result]:
    """`map_shards`, on the cluster if one is in use, with so many tasks `ahead` for each thread.

    `work` goes to each worker once. It may run twice on a shard, and share nothing with its caller.
    """
    workers = _cluster.get()
    return workers.map(work, shards, ahead) if workers else map_shards(work, shards)


class Local(Generic[Result]):
    """A value that each process makes for itself, once, since it is too large to send."""

    def __init__(self, make: Callable[[], Result]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._made: list[Result] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._make,)

    def __call__(self) -> Result:
        with self._lock:
            self._made = self._made or [self._make()]
        return self._made[0]


def map_processes(work: Callable[[Shard], Result], shards: Sequence[Shard]) -> Iterator[Result]:
    """`map_anywhere` for long jobs that hold the GIL. Processes share out the threads."""
    if _cluster.get():
        yield from map_anywhere(work, shards)
        return
    workers = min(thread_count(), len(shards))
    if workers <= 1:
        yield from map(work, shards)
        return
    # Unlike the standard pool, loky's does not run the caller's script again.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers)
    try:
        yield from pool.map(partial(_on_threads, thread_count() // workers, work), shards)
    finally:
        pool.shutdown(kill_workers=True)


def _on_threads(count: int, work: Callable[[Shard], Result], shard: Shard) -> Result:
    with limit_threads(count):
        return work(shard)
