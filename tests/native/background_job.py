"""Work for the engine's own thread. test_native.py runs this on each rank, under a sanitizer."""

import ctypes
import threading

import numpy as np
import pytest
from mpi4py import MPI

pytestmark = pytest.mark.mpi(min_size=2)

LENGTHS = (1, 3_000, 200_000)


@pytest.fixture(autouse=True)
def _has_threads():
    assert MPI.Query_thread() == MPI.THREAD_MULTIPLE


def start_calls(world, length):
    """Pairs of a work and what it should give."""
    size, left, right = world.size, (world.rank - 1) % world.size, (world.rank + 1) % world.size
    x, total = np.full(length, world.rank), np.full(length, sum(range(size)))
    return [
        (world.irecv(left), np.full(length, left)),
        (world.iallreduce(x), total),
        (world.isend(x, right), None),
        (world.ialltoallv([x] * size), [np.full(length, rank) for rank in range(size)]),
        (world.iallreduce_many([x, x[:1]]), [total, total[:1]]),
    ]


def hold_the_gil(microseconds):
    ctypes.PyDLL(None).usleep(microseconds)


@pytest.mark.parametrize("microseconds", [0, 300, 3_000, 150_000])
def test_calls_while_the_gil_is_held(world, microseconds):
    for length in LENGTHS:
        calls = start_calls(world, length)
        hold_the_gil(microseconds)
        for work, expected in calls:
            np.testing.assert_equal(work.wait(), expected)


def test_callbacks_while_nobody_waits(world):
    ended = threading.Semaphore(0)
    for length in LENGTHS * 3:
        calls = start_calls(world, length)
        for work, _ in calls:
            work.add_done_callback(lambda _: ended.release())
        for _ in calls:
            assert ended.acquire(timeout=100)
        for work, expected in calls:
            np.testing.assert_equal(work.wait(0), expected)


def test_receives_that_are_dropped_while_the_thread_fills_them(world):
    left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    for length in LENGTHS:
        sends, got = [], []
        while len(got) < 20:
            try:
                work = world.irecv(left, out=np.empty(length, int) if len(got) % 2 else None)
                got.append(work.wait(0)[-1])
            except TimeoutError:
                hold_the_gil(1_500)
            if len(sends) < 20:
                sends.append(world.isend(np.full(length, len(sends)), right))
        assert got == list(range(20))
        for send in sends:
            send.wait()
