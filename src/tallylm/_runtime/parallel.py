"""Where shards run: an ordered map over threads or a Dask cluster, with the same results on any.

`map_shards` uses the threads that `limit_threads` allows. Inside `on_cluster`, `map_anywhere` sends
its shards to Dask, which does the scheduling and repeats whatever a worker loses.
"""

import logging
import pickle
import threading
import time
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from tallylm import __version__
from tallylm._base import progress
from tallylm._base.errors import ClusterError, needing_extra, require
from tallylm._runtime import budget
from tallylm._runtime.budget import default_threads, working_bytes

Shard = TypeVar("Shard")
Result = TypeVar("Result")

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_cluster: ContextVar["_Workers | None"] = ContextVar("cluster", default=None)
_worker = threading.local()

Cluster = Any
"""A scheduler's address, its scheduler file, or a `distributed.Client`."""

_CONNECT_SECONDS, _PATIENCE_SECONDS = 10, 5
_TASK_SECONDS = 0.5  # shorter shards are bundled, since each task costs the scheduler milliseconds
_LARGEST_BUNDLE = 32
_WORKER_SHARE = 0.7  # of a worker's memory limit; Dask pauses it at 0.8


def thread_count() -> int:
    if pool := getattr(_worker, "pool", None):
        return int(pool.size)
    return _threads.get() or default_threads()


def thread_bytes() -> int:
    """The memory that one thread may work on at once."""
    return working_bytes() // thread_count()


def cluster_size() -> int:
    """The threads of the cluster that is in use, or 0."""
    return workers.size() if (workers := _cluster.get()) else 0


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Run the maps inside the block on `count` threads. `None` changes nothing."""
    require(count is None or count >= 1, f"--threads must be at least 1, not {count}")
    token = _threads.set(count or _threads.get())
    try:
        yield
    finally:
        _threads.reset(token)


@contextmanager
def on_cluster(cluster: Cluster | None) -> Iterator[None]:
    """Send the block's `map_anywhere` calls to the cluster. `None` changes nothing."""
    if cluster is None:
        yield
        return
    with needing_extra("cluster", "--cluster"):
        import distributed
    with ExitStack() as stack:
        if not isinstance(cluster, distributed.Client):
            stack.enter_context(_quiet_dask())
            cluster = stack.enter_context(_connect(cluster))
        workers = _Workers(cluster)
        stack.callback(_cluster.reset, _cluster.set(workers))
        yield
    if not workers.used:
        progress.notice("No part of this job can run on a cluster, so it ran here.")


def map_shards(work: Callable[[Shard], Result], shards: Iterable[Shard]) -> Iterator[Result]:
    """Yield `work(shard)` in order, reading only a few shards ahead.

    A map inside `work` shares the same threads, so one large shard does not leave the rest idle.
    """
    remaining = iter(shards)
    first = list(islice(remaining, 2))
    outer: _ThreadPool | None = getattr(_worker, "pool", None)
    count = thread_count()
    if count == 1 or len(first) < 2:
        yield from map(work, chain(first, remaining))
        return
    pool = outer or _ThreadPool(count)
    waiting: deque[Future[Result]] = deque()
    try:
        for shard in chain(first, remaining):
            waiting.append(pool.submit(work, shard))
            if len(waiting) > 2 * count:
                yield pool.result(waiting.popleft())
        while waiting:
            yield pool.result(waiting.popleft())
    finally:
        for future in waiting:
            future.cancel()
        if not outer:
            pool.executor.shutdown(cancel_futures=True)


def map_anywhere(
    work: Callable[[Shard], Result], shards: Iterable[Shard], ahead: int = 3
) -> Iterator[Result]:
    """`map_shards`, on the cluster if one is in use, with so many tasks `ahead` for each thread.

    `work` goes to each worker once. It may run twice on a shard, and share nothing with its caller.
    """
    budget.reuse_freed_blocks()
    workers = _cluster.get()
    return workers.map(work, shards, ahead) if workers else map_shards(work, shards)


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


class _ThreadPool:
    """Threads that share one queue. Whoever waits for a result works meanwhile, the caller too."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.executor = ThreadPoolExecutor(size - 1)
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def submit(self, work: Callable[[Shard], Result], shard: Shard) -> Future[Result]:
        future = Future[Result]()
        self._queue.append((partial(copy_context().run, work, shard), future))
        self.executor.submit(self._run_one)
        return future

    def result(self, future: Future[Result]) -> Result:
        while not future.done():
            if not self._run_one():
                wait([future], timeout=0.002)  # its shard may yet hand out more work
        return future.result()

    def _run_one(self) -> bool:
        try:
            task, future = self._queue.popleft()
        except IndexError:
            return False
        before, _worker.pool = getattr(_worker, "pool", None), self
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):  # Ctrl-C must not wait for its turn
                raise
        finally:
            _worker.pool = before
        return True


@contextmanager
def _quiet_dask() -> Iterator[None]:
    """What goes wrong is raised, and need not be logged with a traceback too."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        yield


def _connect(address: object) -> Any:
    import distributed

    named = isinstance(address, str | Path) and str(address).strip()
    require(named, "--cluster takes a scheduler's address, or from Python a distributed.Client")
    is_file = str(address).lower().endswith(".json")
    require(not is_file or Path(str(address)).is_file(), f"there is no scheduler file {address}")
    where = {"scheduler_file" if is_file else "address": str(address)}
    try:
        return distributed.Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ClusterError(f"cannot reach a Dask scheduler at {address}: {error}") from None


class _Workers:
    """The workers of a Dask cluster, as an ordered map."""

    def __init__(self, client: Any) -> None:
        self._client, self.used = client, False
        self._shipped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def size(self) -> int:
        with _reported(self._client):
            if not self._client.nthreads():
                progress.notice("The cluster has no worker; waiting for one.")
                self._client.wait_for_workers(1)
            return max(1, sum(self._client.nthreads().values()))

    def map(self, work: Callable[[Any], Any], shards: Iterable[Any], ahead: int) -> Iterator[Any]:
        """Results wait on their workers, and come back one task at a time."""
        self.used = True
        remaining, waiting = iter(shards), deque[Any]()
        bundle_size, size, counted = 1, self.size(), time.monotonic()
        try:
            while True:
                while len(waiting) < ahead * size and (bundle := [*islice(remaining, bundle_size)]):
                    waiting.append(self._submit(_run_bundle, self._ship(work), _dumps(bundle)))
                if not waiting:
                    return
                seconds, results = self._result(waiting.popleft())
                fitting = int(_TASK_SECONDS * len(results) / max(seconds, 1e-6))
                bundle_size = max(1, min(fitting, 2 * bundle_size, _LARGEST_BUNDLE))
                if time.monotonic() - counted > _PATIENCE_SECONDS:  # workers come and go
                    size, counted = self.size(), time.monotonic()
                yield from results
        finally:
            waiting.clear()  # Dask drops a task that has no future

    def _result(self, future: Any) -> Any:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        while not (done.wait(_PATIENCE_SECONDS) or future.done()):
            self.size()  # says so if no worker is left
        with _reported(self._client):
            return future.result()

    def _ship(self, work: Callable[[Any], Any]) -> Any:
        """As a task and not as data, so that it outlives the worker that held it."""
        if work not in self._shipped:
            self._shipped[work] = self._submit(_PickledWork, __version__, _dumps(work))
        return self._shipped[work]

    def _submit(self, *call: Any) -> Any:
        with _reported(self._client), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(*call, key=f"tallylm-{uuid.uuid4().hex}")


@contextmanager
def _reported(client: Any) -> Iterator[None]:
    """Turn Dask's failures into one-line errors."""
    from concurrent.futures import CancelledError

    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    try:
        yield
    except KilledWorker:
        raise ClusterError(
            "one shard killed several workers; they may lack memory, or tallylm itself"
        ) from None
    except Exception as error:
        # What a closed client raises depends on Dask's version.
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise ClusterError("the connection to the Dask scheduler was lost") from None


def _dumps(value: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(value, protocol=5))


class _PickledWork:
    """A shard function, which each worker unpacks once."""

    def __init__(self, version: str, packed: bytes) -> None:
        self._version, self._packed = version, packed
        self._work: Callable[[Any], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._version, self._packed)

    def unpacked(self) -> Callable[[Any], Any]:
        if self._version != __version__:
            raise ClusterError(f"a worker has tallylm {__version__}, and this is {self._version}")
        self._work = self._work or pickle.loads(self._packed)
        return self._work


def _run_bundle(pickled: _PickledWork, bundle: bytes) -> tuple[float, list[Any]]:
    from distributed import get_worker

    worker, work = get_worker(), pickled.unpacked()
    limit = worker.memory_manager.memory_limit or budget.machine_memory()
    share = max(budget.SMALLEST, int(_WORKER_SHARE * limit / worker.state.nthreads))
    started = time.perf_counter()
    with limit_threads(1), budget.limit_memory(share, Path(worker.local_directory)):
        results = list(map(work, pickle.loads(bundle)))
    return time.perf_counter() - started, results
