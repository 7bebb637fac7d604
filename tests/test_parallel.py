import itertools
import threading

import pytest

from tallylm.parallel import limit_threads, map_shards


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
