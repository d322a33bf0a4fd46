"""The calls that the engine describes and launches itself, and what every launch holds."""

import contextlib
import gc
import types

import cupy
import numpy as np
import pytest
from gpu_fixtures import double, late, needs_double, needs_nccl, needs_torch
from memories import Memory, fetch

import mpicoll
from mpicoll._calls.adapter import Adapter
from mpicoll._gpu.work import DeviceWork

pytestmark = [pytest.mark.mpi, needs_nccl]

each_library = pytest.mark.parametrize(
    "library", ["cupy", pytest.param("torch", marks=needs_torch)]
)


def on_gpu(values, library):
    return Memory(values.reshape(-1).view("u1"), library).view(values.shape, values.dtype, 0)


@pytest.fixture
def group(world):
    with mpicoll.from_mpi(world.mpi_comm) as made:
        made.connect()
        yield made


@each_library
def test_plain_calls_reach_nccl_without_being_adapted(group, monkeypatch, library):
    size, rank = group.size, group.rank
    rows = np.arange(size * 3.0).reshape(size, 3)
    x, outs = on_gpu(rows + rank, library), [on_gpu(rows * 0, library) for _ in range(2)]
    total = rows * size + sum(range(size))
    with monkeypatch.context() as patch:
        for method in ("adapt", "advance"):
            patch.setattr(Adapter, method, None)
        results = [
            (group.allreduce(x), total),
            (group.iallreduce(x, op="avg", out=outs[0]).wait(), total / size),
            (group.reduce_scatter(x), total[rank]),
            (group.allgather(x[0]), rows[0] + np.arange(size)[:, None]),
            (group.broadcast(None if rank else x, out=outs[1]), rows),
        ]
        reduced = group.ireduce(x, root=size - 1).wait_stream()
        group.barrier()
    assert np.array_equal(fetch(reduced), total) if rank == size - 1 else reduced is None
    for result, expected in results:
        assert type(result) is type(x) and np.allclose(fetch(result), expected)
    assert "float64" in str(group.history()[-2])


@each_library
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("other", ["host", "strided", "nothing"])
def test_a_pending_plain_call_meets_a_rank_that_needs_more(group, library, other):
    """On whichever thread, it keeps the stream and the result that it had when it was made."""
    x = on_gpu(np.arange(4.0), library)
    if group.rank:
        strided = on_gpu(np.zeros(8), library)[::2]
        x = {"host": np.zeros(4), "strided": strided, "nothing": None}[other]
    works = [group.ibroadcast(x) for _ in range(2)]
    cupy.cuda.Stream(non_blocking=True).use()
    assert [fetch(work.wait()).tolist() for work in works] == [[0, 1, 2, 3]] * 2


def test_a_plain_call_waits_for_its_turn_behind_another_groups(world, group):
    world.connect()
    if world.rank:
        world.mpi_comm.Barrier()
    # Rank 0's first cannot have launched, and the others come to the second one first.
    first, second = world.iallreduce(late(1)[::2]), group.iallreduce(late(2))
    if not world.rank:
        world.mpi_comm.Barrier()
    second.wait_stream()
    assert first._operation.launched or first.done()
    assert (fetch(first.wait())[0], fetch(second.wait())[0]) == (world.size, 2 * world.size)


@needs_double
def test_events_are_used_again(group):
    x = late(1)
    group.allreduce(x, out=x)
    kept = len(group._router.choice.gpu()._kept)
    for _ in range(20):
        group.allreduce(x, out=x)
    assert len(group._router.choice.gpu()._kept) == kept


@needs_double
def test_no_kernel_is_loaded_behind_nccls(group, monkeypatch):
    """CUDA would wait there for NCCL's, which a dead peer keeps running for ever."""
    from simulated_gpu import operations

    def load(name, regions):
        kernel = name, *(region.view.dtype for region in regions)
        assert kernel in loaded or not any(each.launches for each in double.live_communicators())
        loaded.add(kernel)

    loaded, x, out = set(), late(group.rank), cupy.zeros(2000, "f4")
    monkeypatch.setattr(group._router.choice.gpu(), "_loaded", set())
    monkeypatch.setattr(operations, "_load", load)
    with double.configured(delay=60):
        for _ in range(2):
            group.allreduce(x, op="max")
            group.scan(x)
            group.allreduce(x, out=out[::2])
    assert fetch(out)[-2] == sum(range(group.size))


def drop_memory(tensor):
    if double:
        tensor._owner = None
    else:
        tensor.data = tensor.new_empty(0)


FUSED_OR_NOT = {
    "one": lambda group, x, out: group.iallreduce(x, out=out),
    "many": lambda group, x, out: group.iallreduce_many([x], out=[out]),
}


@needs_torch
@pytest.mark.parametrize("start", FUSED_OR_NOT.values(), ids=FUSED_OR_NOT)
def test_a_tensors_storage_is_held_when_its_data_is_set(group, start):
    x, out = (on_gpu(np.ones(1000), "torch") for _ in range(2))
    work = start(group, x, out)
    drop_memory(x)
    gc.collect()
    others = [on_gpu(np.zeros(1000), "torch") for _ in range(3)]
    work.wait()
    assert (fetch(out) == group.size).all() and not any(fetch(other).any() for other in others)


@needs_torch
@needs_double
@pytest.mark.parametrize("start", FUSED_OR_NOT.values(), ids=FUSED_OR_NOT)
@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_storage_that_is_resized_too_early_fails_the_call(world, group, start, is_ordered):
    import torch

    x, out = (on_gpu(np.ones(1000), "torch") for _ in range(2))
    storage = x.untyped_storage()
    x.untyped_storage = lambda: storage
    with double.held_stream(torch.cuda.current_stream().cuda_stream):
        work = start(group, x, out)
        if is_ordered:
            work.wait_stream()
        world.barrier()
        storage.data_ptr = lambda: 0
    failure = pytest.raises(mpicoll.CollectiveError, match="storage was resized")
    with contextlib.nullcontext() if is_ordered else failure:
        work.wait()


@needs_double
def test_waiting_for_nccl_does_not_excuse_a_resize_under_the_fallback(group):
    """Its copies have a stream of their own, which NCCL's does not wait for."""
    staged, stream = DeviceWork(group._router.choice), cupy.cuda.Stream(non_blocking=True)
    storage, x = types.SimpleNamespace(data_ptr=lambda: 256), late(1)
    staged.launch.hold_storage(storage)
    staged.begin(stream.ptr)
    staged.seal()
    with double.held_stream(cupy.cuda.get_current_stream().ptr):
        work = group.iallreduce(x)
        work.wait_stream()
    work.wait()
    storage.data_ptr = lambda: 0
    with pytest.raises(RuntimeError, match="storage was resized"):
        staged.begin(stream.ptr)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("op", ["argmin", min])
def test_a_plain_call_is_told_from_one_that_folds_on_the_host(group, op):
    with pytest.raises(mpicoll.MismatchError, match="op"):
        group.allreduce(cupy.zeros(4, "i8"), op=op if group.rank else "min")
