"""Order and lifetime. The double runs streams late, so a missing wait gives a wrong answer."""

import contextlib
import gc
import types

import cupy
import numpy as np
import pytest
from gpu_fixtures import USES_NCCL, double, late, needs_double, needs_nccl, needs_torch, neighbours
from memories import fetch, kind_of, place

import mpicoll

pytestmark = pytest.mark.mpi


class ByInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


# The engine reads CuPy's own arrays, and Python adapts any other.
each_reader = pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: ByInterface(x, stream=None)], ids=["plain", "adapted"]
)


def test_the_transport_is_the_one_asked_for(world):
    world.connect()
    assert world.gpu_transport == ("nccl" if USES_NCCL else "mpi")
    assert world.device == cupy.cuda.runtime.getDevice()


@each_reader
@pytest.mark.parametrize("blocking", [True, False])
def test_a_call_follows_the_callers_stream_and_ends_with_the_device(world, blocking, wrap):
    for turn in range(3):
        x, out = wrap(late(world.rank + turn)), cupy.empty(1000, "f4")
        if blocking:
            world.allreduce(x, out=out)
        else:
            world.iallreduce(x, out=out).wait()
        with cupy.cuda.Stream(non_blocking=True) as elsewhere:
            result = out.get(elsewhere)
        cupy.cuda.Stream(non_blocking=True).use()
        assert (result == sum(range(world.size)) + turn * world.size).all()


def test_the_current_stream_is_left_as_it_was(world):
    chosen = cupy.cuda.Stream(non_blocking=True).use()
    world.scan(late(1)[::2], op="max")
    assert cupy.cuda.get_current_stream().ptr == chosen.ptr


def test_wait_stream_orders_the_stream_that_is_current_then(world):
    works = [world.iallreduce(late(index)) for index in range(4)]
    cupy.cuda.Stream(non_blocking=True).use()
    doubled = [work.wait_stream() * 2 for work in works]
    assert [fetch(x)[-1] for x in doubled] == [2 * index * world.size for index in range(4)]
    mpicoll.wait_all(works)


@needs_double
@needs_nccl
@pytest.mark.mpi(min_size=2)
def test_wait_stream_does_not_wait_for_the_device(world):
    with mpicoll.from_mpi(world.mpi_comm) as group:
        group.connect()
        # Rank 0's input waits for an event that nothing will set off until its wait has returned.
        held = double.held_stream(cupy.cuda.get_current_stream().ptr)
        with held if world.rank == 0 else contextlib.nullcontext():
            work = group.iallreduce(late(1))
            result = work.wait_stream()
            assert world.rank != 0 or not work.done()
        assert fetch(result)[0] == world.size


def test_wait_stream_on_host_arrays_and_on_errors_is_wait(world):
    assert world.iallreduce(np.ones(2)).wait_stream().tolist() == [world.size] * 2
    with pytest.raises(ValueError, match="root"):
        world.ireduce(late(1), root=-1).wait_stream()


@each_reader
def test_buffers_are_held_until_the_device_has_finished(world, wrap):
    out = cupy.empty(1000, "f4")
    work = world.iallreduce(wrap(late(world.rank + 1)), out=out)
    gc.collect()
    # These would take the input's memory from the pool, had it been freed.
    others = [late(-1) for _ in range(4)]
    cupy.cuda.get_current_stream().synchronize()
    work.wait()
    assert (fetch(out) == sum(range(world.size + 1))).all()
    assert all(fetch(x)[0] == -1 for x in others)


def test_host_and_gpu_collectives_complete_in_order(world):
    first = world.iallreduce(late(1))
    world.iallreduce(1).wait()
    assert first.done()


def test_groups_share_one_launch_order(world):
    with mpicoll.from_mpi(world.mpi_comm) as other:
        # The large host call holds the world's GPU call back, on some ranks more than on others.
        works = [world.iallreduce(np.ones(1_000_000))]
        works += [group.iallreduce(late(1)) for group in (world, other, other, world)]
        for work in works[:: 1 if world.rank % 2 else -1]:
            assert fetch(work.wait())[0] == world.size


@pytest.mark.mpi(min_size=2)
def test_messages_cross_collectives_in_any_order(world):
    after, before = neighbours(world)
    for turn in range(6):
        starts = [
            lambda: world.isend(late(world.rank), after),
            lambda: world.irecv(before),
            lambda: world.iallreduce(late(1)),
        ]
        shift = (world.rank + turn) % 3
        works = {index: starts[index]() for index in np.roll(range(3), shift)}
        mpicoll.wait_all(works.values())
        assert (fetch(works[1].wait())[0], fetch(works[2].wait())[0]) == (before, world.size)


@pytest.mark.mpi(min_size=2)
def test_a_message_is_not_held_up_by_a_collective_that_waits_for_it(world):
    early = world.iallreduce(late(1)) if world.rank == 0 else None
    if world.rank == 0:
        world.send(late(5), 1)
    elif world.rank == 1:
        assert fetch(world.recv(0))[0] == 5
    assert fetch((early or world.iallreduce(late(1))).wait())[0] == world.size


def by_dlpack(array):
    return types.SimpleNamespace(
        array=array, __dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__
    )


def test_an_interfaces_stream_is_waited_for(world):
    producer = cupy.cuda.Stream(non_blocking=True).use()
    x = ByInterface(late(2))
    cupy.cuda.Stream(non_blocking=True).use()
    assert (fetch(world.allreduce(x)) == 2 * world.size).all()
    producer.synchronize()


@pytest.mark.parametrize("wrap", [ByInterface, by_dlpack])
def test_other_libraries_arrays_serve_as_input_and_out(world, wrap):
    _producer = cupy.cuda.get_current_stream()  # which has to outlive the interfaces that name it
    x, out = wrap(late(2)[::2]), wrap(cupy.zeros(1000, "f4")[1::2])
    assert world.allreduce(x, out=out) is out
    assert (fetch(out.array) == 2 * world.size).all()
    assert kind_of(world.allreduce(x)) == "cupy"


def test_a_read_only_interface_is_no_out(world):
    x = late(1)
    with pytest.raises(ValueError, match="read-only"):
        world.allreduce(x, out=ByInterface(x, data=(x.data.ptr, True)))


@needs_torch
def test_tensors_keep_their_kind(world):
    import torch

    values = np.array([1 + 2j, 3 - 1j], "c8")
    x = torch.from_numpy(values).cuda().requires_grad_()
    result = world.allreduce(x.conj())
    assert isinstance(result, torch.Tensor)
    assert result.requires_grad
    assert fetch(result.detach()).tolist() == (values.conj() * world.size).tolist()
    with pytest.raises(ValueError, match="conjugated"):
        world.allreduce(x, out=x.conj())


@needs_torch
def test_a_cpu_tensor_stays_on_the_host_and_out_of_the_launch_order(world):
    import torch

    x = torch.from_numpy(np.arange(3.0))
    work = world.iallreduce(x)
    assert not work._operation.launches
    assert (
        kind_of(work.wait()) == kind_of(world.broadcast(None if world.rank else x)) == "torch-cpu"
    )
    assert fetch(work.wait()).tolist() == [0, world.size, 2 * world.size]


def test_a_rank_that_passes_nothing_gets_the_roots_kind(world):
    x = place(np.arange(3.0))
    roots_kind = world.broadcast_object(kind_of(x))
    only_on_root = x if world.rank == 0 else None
    for result in (world.broadcast(only_on_root), world.scatterv(only_on_root)):
        assert kind_of(result) == roots_kind


def test_input_and_out_may_live_apart(world):
    for length in (3, 700_000):
        on_host, on_gpu = np.zeros(length, "f4"), cupy.zeros(length, "f4")
        world.allreduce(late(1, length), out=on_host)
        world.allreduce(on_host, out=on_gpu)
        assert (fetch(on_gpu) == world.size**2).all()
        after, before = neighbours(world)
        world.sendrecv(late(world.rank, length), after, before, out=on_host)
        world.sendrecv(on_host + 1, before, after, out=on_gpu)
        assert (fetch(on_gpu) == world.rank + 1).all()


@pytest.mark.mpi(min_size=2)
def test_a_repeated_call_still_notices_what_other_ranks_do(world):
    x, out = late(1), cupy.zeros(1000, "f4")
    is_odd = world.rank == world.size - 1
    for _ in range(2):
        world.allreduce(x, out=out)
    with pytest.raises(mpicoll.MismatchError, match="shape"):
        world.allreduce(x[1:] if is_odd else x, out=None if is_odd else out)
    result = world.allreduce(np.full(1000, 5, "f4")) if is_odd else world.allreduce(x, out=out)
    assert (fetch(result) == 4 + world.size).all()
    for _ in range(2):
        world.broadcast(x, out=out)
    assert (fetch(world.broadcast() if is_odd else world.broadcast(x, out=out)) == 1).all()


@pytest.mark.skipif(cupy.cuda.runtime.getDeviceCount() < 2, reason="needs two GPUs")
def test_an_array_on_another_gpu_is_refused(world):
    with cupy.cuda.Device((world.device + 1) % cupy.cuda.runtime.getDeviceCount()):
        x = cupy.zeros(3)
    with pytest.raises(ValueError, match=r"this rank's is.*group\.device"):
        world.allreduce(x)
