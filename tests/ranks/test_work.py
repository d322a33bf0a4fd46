import gc
import threading
import time
import weakref

import numpy as np
import pytest
from memories import fetch, place
from mpi4py import MPI

import mpicoll

pytestmark = pytest.mark.mpi

needs_threads = pytest.mark.skipif(
    MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="needs THREAD_MULTIPLE"
)


@pytest.fixture
def other(world):
    with mpicoll.from_mpi(world.mpi_comm, name="other") as group:
        yield group


@pytest.mark.mpi(min_size=2)
def test_a_work_waits_for_no_peer_and_outlives_a_timeout(world, other):
    if world.rank != 0:
        other.barrier()
    work = world.iallreduce(world.rank)
    if world.rank == 0:
        assert not work.done()
        for wait in (work.wait, work.exception):
            with pytest.raises(TimeoutError) as caught:
                wait(0.01)
            assert type(caught.value) is TimeoutError
        other.barrier()
    assert work.wait() == sum(range(world.size))
    assert work.wait() is work.wait(0)
    assert work.done()
    assert work.exception() is None


def test_collectives_complete_in_order(world):
    order = []
    works = [world.iallreduce(place(np.full(length, 1))) for length in (500_000, 1, 20_000, 2)]
    for work in works:
        work.add_done_callback(lambda finished: order.append(works.index(finished)))
    world.barrier()
    assert all(work.done() for work in works)
    while len(order) < len(works):  # callbacks may be running on the background thread
        time.sleep(0.001)
    assert order == [0, 1, 2, 3]


def test_polling_done_is_enough(world):
    work = world.iallgather(place(np.full(100_000, world.rank)))
    while not work.done():
        time.sleep(0.0005)
    assert fetch(work.wait(0))[:, -1].tolist() == list(range(world.size))


def test_any_wait_advances_every_group(world, other):
    x = np.ones(600_000)
    if world.rank % 2:
        first = world.iallreduce(x)
        results = [other.allreduce(x), first.wait()]
    else:
        results = [world.allreduce(x), other.allreduce(x)]
    assert all((result == world.size).all() for result in results)


@needs_threads
def test_work_advances_while_the_caller_sleeps(world):
    finished = threading.Event()
    work = world.iallreduce(place(np.ones(1_000_000)))
    work.add_done_callback(lambda _: finished.set())
    assert finished.wait(100)
    assert (fetch(work.wait(0)) == world.size).all()


def test_a_callback_may_make_calls_and_may_raise(world, other, caplog):
    results, finished = [], threading.Event()

    def chain(work):
        results.append(other.allreduce(work.wait()))
        finished.set()

    work = world.iallreduce(1)
    work.add_done_callback(lambda _: 1 / 0)
    work.add_done_callback(chain)
    work.wait()
    assert finished.wait(100)
    assert results == [world.size**2]
    assert "ZeroDivisionError" in caplog.text


def test_wait_all_finishes_all_then_raises_the_first_error(world):
    works = [world.ibarrier(), world.ireduce(1, root=-1), world.iallreduce({}), world.iallreduce(1)]
    with pytest.raises(ValueError, match="root"):
        mpicoll.wait_all(iter(works))
    assert all(work.done() for work in works)
    assert isinstance(works[2].exception(), TypeError)
    assert mpicoll.wait_all(works[::3]) == [None, world.size]


def test_a_dropped_work_keeps_its_buffers_until_it_ends(world, other):
    if world.rank != 0:
        other.barrier()
    x, out = np.full(200_000, 2.0), np.zeros(200_000)
    alive = weakref.ref(x)
    world.iallreduce(x, out=out)
    del x
    gc.collect()
    if world.rank == 0:
        assert alive() is not None or world.size == 1
        other.barrier()
    world.barrier()
    assert (out == 2 * world.size).all()
    gc.collect()
    assert alive() is None


def test_a_dropped_failure_is_logged_once(world, caplog):
    world.ireduce(1, root=-1)
    seen = world.ireduce(1, root=-2)
    assert seen.exception()
    del seen
    gc.collect()
    assert caplog.text.count("nobody waited") == 1
    assert "got -1" in caplog.text


def test_the_label_is_that_of_the_moment_of_issue(world):
    works = []
    for step in range(5):
        world.label = str(step)
        works.append(world.iallreduce(np.full(50_000, step)))
        if world.rank == 0:
            works[-1].wait()
    assert [x[0] for x in mpicoll.wait_all(works)] == [step * world.size for step in range(5)]


@needs_threads
def test_threads_with_a_group_each(world):
    groups = [mpicoll.from_mpi(world.mpi_comm) for _ in range(3)]
    totals = {}

    def work(index, group):
        with group:
            lengths = [1 + 9000 * (turn % 3) for turn in range(30)]
            blocking = sum(group.allreduce(np.full(n, index))[-1] for n in lengths)
            totals[index] = blocking + group.iallreduce(index).wait()

    threads = [threading.Thread(target=work, args=pair) for pair in enumerate(groups)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {index: 31 * index * world.size for index in range(3)}
