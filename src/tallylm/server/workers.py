"""Running a model off the event loop, in short turns.

No request holds a thread for long. So requests take turns, and one whose client has left is simply
not given another.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

from tallylm._base import progress

T = TypeVar("T")
Settings = TypeVar("Settings", bound=Hashable)

_BATCH_CHARACTERS = 1 << 14
_CHARACTERS_FOR_AN_ITEM = 16  # so that a batch of empty texts has an end too


class Workers:
    """Threads that report no progress, since a notice may quote a user's text."""

    def __init__(self, threads: int = 1) -> None:
        self._pool = ThreadPoolExecutor(threads, "tallylm-server", progress.mute_thread)

    def wait_for(self, function: Callable[[], object]) -> None:
        self._pool.submit(function).result()

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    async def steps(
        self, items: Generator[T, None, None], seconds: float
    ) -> AsyncGenerator[list[T], None]:
        """The items, in turns of about so many seconds. With 0, each is passed on as it comes."""
        turn = self._pool.submit(_take, items, seconds)
        try:
            while taken := await asyncio.wrap_future(turn):
                if isinstance(taken[-1], Exception):
                    if taken[:-1]:
                        yield taken[:-1]
                    raise taken[-1]
                yield taken
                turn = self._pool.submit(_take, items, seconds)
        finally:
            turn.add_done_callback(lambda _: items.close())  # a running one cannot be closed


def _take(items: Iterator[Any], seconds: float) -> list[Any]:
    """The next items, and after them the exception that ended them, if one did."""
    taken, deadline = [], time.perf_counter() + seconds
    try:
        for item in items:
            taken.append(item)
            if time.perf_counter() >= deadline:
                break
    except Exception as error:
        taken.append(error)
    return taken


Item = tuple[str, ...]
"""A text, with any others that belong to it, such as its context."""


class _Job(NamedTuple):
    settings: Any
    items: list[Item]
    size: int
    results: "asyncio.Future[list[Any]]"


class Batcher(Generic[Settings]):
    """Joins the texts of many requests into one call of the model.

    A batch is whatever arrived while the last one ran, so a lone request waits for nothing.
    """

    def __init__(self, work: Callable[[Settings, list[Item]], list[Any]], workers: Workers) -> None:
        self._work, self._workers = work, workers
        self._waiting: deque[_Job] = deque()
        self._running: asyncio.Task[None] | None = None

    async def results(self, settings: Settings, items: Sequence[Item]) -> list[Any]:
        """One for each item. A large request queues a batch's worth at a time."""
        results = []
        for portion, size in _portions(items):
            job = _Job(settings, portion, size, asyncio.get_running_loop().create_future())
            self._waiting.append(job)
            if not self._running or self._running.done():
                self._running = asyncio.create_task(self._run_all())
            results += await job.results
        return results

    async def _run_all(self) -> None:
        while jobs := self._next_batch():
            await self._run(jobs)

    def _next_batch(self) -> list[_Job]:
        """The oldest job that is still wanted, and those with its settings that fit beside it."""
        jobs: list[_Job] = []
        size, waiting, self._waiting = 0, self._waiting, deque()
        for job in waiting:
            if job.results.cancelled():
                continue
            fits = size + job.size <= _BATCH_CHARACTERS
            if not jobs or (fits and job.settings == jobs[0].settings):
                jobs.append(job)
                size += job.size
            else:
                self._waiting.append(job)
        return jobs

    async def _run(self, jobs: list[_Job]) -> None:
        items = [item for job in jobs for item in job.items]
        try:
            results = await self._workers.call(self._work, jobs[0].settings, items)
        except Exception as error:
            if len(jobs) > 1:  # one request's mistake must not fail the others, or reach them
                for job in jobs:
                    await self._run([job])
            elif not jobs[0].results.cancelled():
                jobs[0].results.set_exception(error)
            return
        start = 0
        for job in jobs:
            if not job.results.cancelled():
                job.results.set_result(results[start : start + len(job.items)])
            start += len(job.items)


def _portions(items: Sequence[Item]) -> Iterator[tuple[list[Item], int]]:
    portion: list[Item] = []
    size = 0
    for item in items:
        portion.append(item)
        size += sum(map(len, item)) + _CHARACTERS_FOR_AN_ITEM
        if size >= _BATCH_CHARACTERS:
            yield portion, size
            portion, size = [], 0
    if portion:
        yield portion, size
