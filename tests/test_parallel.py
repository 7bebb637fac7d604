import itertools
import math
import os
import threading
from pathlib import Path

import pytest

from tallylm._runtime import budget
from tallylm._runtime.parallel import limit_threads, map_shards, thread_count

from support import write


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_nested_maps_keep_order_and_finish(threads):
    def outer(n):
        return list(map_shards(lambda m: n * m, range(20)))

    with limit_threads(threads):
        assert list(map_shards(outer, range(9))) == [[n * m for m in range(20)] for n in range(9)]


def test_reads_only_a_little_ahead():
    endless = itertools.count()
    with limit_threads(2):
        assert list(itertools.islice(map_shards(abs, endless), 3)) == [0, 1, 2]
    assert next(endless) < 10


def test_one_thread_means_this_one():
    with limit_threads(1):
        assert set(map_shards(lambda _: threading.get_ident(), range(4))) == {threading.get_ident()}


def test_an_error_in_a_shard_reaches_the_caller():
    with limit_threads(2), pytest.raises(ZeroDivisionError):
        list(map_shards(lambda n: list(map_shards(lambda m: 1 / (m - n), range(9))), range(5)))


@pytest.mark.parametrize("large", [0, 1])
def test_one_large_shard_gets_every_thread(large):
    meeting = threading.Barrier(2, timeout=10)

    def outer(n):
        return sorted(map_shards(lambda _: meeting.wait(), range(2))) if n == large else []

    with limit_threads(2):
        assert list(map_shards(outer, range(2)))[large] == [0, 1]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 50000"}, 2),
        (
            "3:cpu,cpuacct:/docker/1",  # a container sees its own group as the root
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ("2:cpuset:/", {"cpu.max": "100000 100000"}, math.inf),
    ],
)
def test_the_quota_of_a_container_is_found(here, membership, files, cores):
    for name, text in files.items():
        write(Path("root", name), text + "\n")
    write("groups", membership + "\n")
    assert budget.cpu_quota(here / "groups", here / "root") == cores


@pytest.mark.parametrize(
    ("quota", "processes", "threads"),
    [(math.inf, 1, 16), (math.inf, 2, 8), (0.5, 1, 1), (2.5, 1, 3), (6, 2, 3), (2, 4, 1)],
)
def test_each_process_takes_its_share_of_the_cores(monkeypatch, quota, processes, threads):
    import torch

    from tallylm._runtime.devices import torch_threads

    monkeypatch.setattr("tallylm._runtime.devices.thread_count", thread_count)  # as users have it
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(budget, "cpu_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    with torch_threads():
        assert thread_count() == torch.get_num_threads() == threads
    with limit_threads(5):
        assert thread_count() == 5


def test_each_process_takes_its_share_of_the_memory(monkeypatch):
    monkeypatch.setattr(budget, "machine_memory", lambda: 8 << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with budget.limit_memory(None, None):
        assert budget.active().total == 3 << 30
