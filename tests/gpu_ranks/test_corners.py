"""Faults that real hardware has and the double lacks, and orders of calls that are easy to miss."""

import threading
import time

import cupy
import cupyx
import numpy as np
import pytest
from gpu_fixtures import late, needs_double, needs_nccl
from memories import fetch
from mpi4py import MPI

import mpicoll
from mpicoll._engine import progress
from mpicoll._faults.control import Control
from mpicoll._gpu import order

pytestmark = pytest.mark.mpi(min_size=2)

ILLEGAL_ADDRESS = 700


@pytest.fixture
def group(world):
    with mpicoll.from_mpi(world.mpi_comm, timeout=30) as made:
        made.connect()
        yield made


class Communicator:
    """The group's own, with some methods replaced."""

    def __init__(self, group, **methods):
        link = group._router.connection
        self.real, link.comm = link.comm, self
        vars(self).update(methods)

    def __getattr__(self, name):
        return getattr(self.real, name)


@pytest.mark.skipif(MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="needs threads")
@pytest.mark.parametrize("call", ["broadcast_object", "scatter_object"])
def test_a_wait_for_an_object_does_not_hold_up_gpu_calls(world, group, call):
    with mpicoll.from_mpi(world.mpi_comm, timeout=30) as other:
        loader = threading.Thread(target=getattr(other, call), args=([0] * world.size,))
        if world.rank:
            loader.start()
            time.sleep(0.2)
        assert fetch(group.allreduce(late(1)))[0] == world.size
        if not world.rank:
            loader.start()
        loader.join()


@needs_double
@pytest.mark.skipif(MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="needs threads")
def test_the_background_thread_selects_no_other_gpu(group, monkeypatch):
    """Since CUDA 12, selecting a GPU makes a context on it."""
    selected, select = set(), cupy.cuda.runtime.setDevice
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", lambda i: (selected.add(i), select(i)))
    time.sleep(0.2 * (group.rank == 0))
    work = group.iallreduce(late(1))
    time.sleep(0.4)
    work.wait()
    assert selected <= {group.device}


@needs_double
@needs_nccl
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("everything_fails", [False, True])
def test_a_fault_of_the_device_fails_the_call_at_once(
    group, monkeypatch, everything_fails, blocking
):
    def fail(*_):
        raise cupy.cuda.runtime.CUDARuntimeError(ILLEGAL_ADDRESS)

    def launch_and_fault(*_):
        patch.setattr(cupy.cuda.Event, "done", False)
        for query in ("eventQuery", "streamQuery"):
            patch.setattr(cupy.cuda.runtime, query, lambda _: ILLEGAL_ADDRESS)
        if everything_fails:
            patch.setattr(cupy.cuda.runtime, "eventRecord", fail)

    Communicator(group, allReduce=launch_and_fault)
    x = late(1)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError) as caught:
        group.allreduce(x) if blocking else group.iallreduce(x).wait()
    assert not isinstance(caught.value, mpicoll.CollectiveTimeout)
    assert not group._engine.pending()
    assert order.is_empty()


@needs_double
@needs_nccl
def test_a_repeated_call_says_goodbye_before_it_aborts(world, group, monkeypatch, request):
    """An aborted kernel lets its peers' kernels end, with garbage and no error."""
    events, say_goodbye = [], Control.say_goodbye

    def interrupted(*_):
        raise KeyboardInterrupt

    def noting(*arguments, **options):
        events.append("goodbye")
        say_goodbye(*arguments, **options)

    x = late(1)
    group.allreduce(x, out=x)
    world.barrier()
    monkeypatch.setattr(Control, "say_goodbye", noting)
    comm = Communicator(
        group, allReduce=interrupted, abort=lambda: (events.append("abort"), comm.real.abort())
    )
    if progress.is_running():  # whose thread, which no signal strikes, could make the launch
        progress.stop()
        request.addfinalizer(progress.start)
    with pytest.raises((KeyboardInterrupt, mpicoll.PeerError)):
        group.allreduce(x, out=x)
    assert events == ["goodbye", "abort"]


@needs_double
@needs_nccl
def test_an_abort_that_waits_for_another_groups_kernel_holds_nothing_up(world, group):
    kernel_ended, aborted = threading.Event(), threading.Event()
    comm = Communicator(
        group, abort=lambda: (kernel_ended.wait(20), comm.real.abort(), aborted.set())
    )
    world.barrier()
    group.abort()
    assert not aborted.is_set()
    kernel_ended.set()
    assert aborted.wait(60)


def test_a_result_on_the_host_is_there_after_wait_stream(world):
    out = cupyx.empty_pinned((world.size, 1000), "f4")
    out[...] = -1
    work = world.iallgather(late(world.rank), out=out)
    assert np.array(work.wait_stream())[:, -1].tolist() == list(range(world.size))
    work.wait()


def test_a_sendrecv_of_host_arrays_answers_a_peer_that_sends_from_its_gpu_first(world):
    if world.rank == 0:
        assert (world.sendrecv(np.ones(100_000), 1, 1, out=np.zeros(1000, "f4")) == 7).all()
    elif world.rank == 1:
        world.send(late(7), 0)
        assert (world.recv(0) == 1).all()
