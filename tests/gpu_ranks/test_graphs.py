"""Calls during the capture of a CUDA graph."""

import contextlib
import types

import cupy
import numpy as np
import pytest
from gpu_fixtures import USES_NCCL, double, late, needs_double, needs_nccl, needs_torch
from memories import fetch

import mpicoll

pytestmark = pytest.mark.mpi


@pytest.fixture
def group(world):
    """Its own, since NCCL keeps a communicator for as long as a graph has it."""
    with mpicoll.from_mpi(world.mpi_comm) as made:
        made.connect()
        yield made


@contextlib.contextmanager
def capture():
    """In the strictest mode, which is torch's."""
    stream, captured = cupy.cuda.get_current_stream(), types.SimpleNamespace()
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        yield captured
    finally:
        captured.graph = stream.end_capture()


def stacked(value, size):
    return np.stack([np.full(6, value + rank, "f4") for rank in range(size)])


# Each with what rank r gets when rank k's (N, 6) input is full of `value + k`.
CALLS = {
    "allreduce": (lambda g, x: g.allreduce(x), lambda rows, r: rows.sum(0)),
    "iallreduce": (lambda g, x: g.iallreduce(x).wait(), lambda rows, r: rows.sum(0)),
    "strided": (lambda g, x: g.allreduce(x[:, ::2]), lambda rows, r: rows.sum(0)[::2]),
    "float max": (lambda g, x: g.allreduce(x, op="max"), lambda rows, r: rows[-1]),
    "scan": (lambda g, x: g.scan(x), lambda rows, r: rows[: r + 1].sum(0)),
    "broadcast": (lambda g, x: g.broadcast(None if g.rank else x), lambda rows, r: rows[0]),
    "alltoall": (lambda g, x: g.alltoall(x), lambda rows, r: rows),
    "allgatherv": (lambda g, x: g.allgatherv(x[:1]), lambda rows, r: rows),
    "many": (lambda g, x: g.allreduce_many([x, x[0]])[0], lambda rows, r: rows.sum(0)),
}


@needs_nccl
@pytest.mark.parametrize("name", CALLS)
def test_a_graph_replays_the_call(group, name):
    call, expected = CALLS[name]
    x = cupy.zeros((group.size, 6), "f4")
    call(group, x)  # which compiles any kernels
    with capture() as captured:
        result = call(group, x)
    issued = group._engine.issued
    for value in (1, 10):
        others = [late(-1, length) for length in (6, 100)]  # which would take any freed scratch
        x.fill(value + group.rank)
        captured.graph.launch()
        assert (fetch(result) == expected(stacked(value, group.size), group.rank)).all()
        assert all((fetch(other) == -1).all() for other in others)
    assert group._engine.issued == issued
    assert fetch(group.allreduce(late(1)))[0] == group.size


@needs_nccl
@pytest.mark.parametrize("wait", ["wait", "wait_stream"])
def test_a_wait_on_another_stream_is_an_edge_of_the_graph(group, wait):
    x, out = late(1), cupy.zeros(1000, "f4")
    main, side = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    with capture() as captured:
        side.wait_event(main.record())
        side.use()
        work = group.iallreduce(x, out=x)
        main.use()
        cupy.add(getattr(work, wait)(), 1, out)
    captured.graph.launch()
    assert (fetch(out) == group.size + 1).all()
    assert work.wait() is x


@needs_nccl
@needs_torch
def test_a_tensors_call_is_captured_on_torchs_stream(group):
    import torch

    x, stream = torch.from_numpy(np.ones(4, "f4")).cuda(), cupy.cuda.get_current_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        with capture() as captured:
            group.allreduce(x, out=x)
        for _ in range(2):
            captured.graph.launch()
        assert fetch(x).tolist() == [group.size**2] * 4


@needs_nccl
@needs_double
def test_an_earlier_call_is_polled_without_ruining_a_capture(group):
    x, other = late(1), cupy.cuda.Stream(non_blocking=True)
    with double.held_stream(cupy.cuda.get_current_stream().ptr):
        work = group.iallreduce(x)
        work.wait_stream()
        previous = cupy.cuda.get_current_stream()
        other.use()
        with capture():
            assert not work.done()
        previous.use()
    assert fetch(work.wait())[0] == group.size


@needs_nccl
@pytest.mark.mpi(min_size=2)
def test_a_captured_call_is_checked_across_ranks(group):
    x = late(1)
    with capture(), pytest.raises(mpicoll.MismatchError, match="shape"):
        group.allreduce(x[group.rank :])
    only_here = capture() if group.rank else contextlib.nullcontext()
    with only_here, pytest.raises(mpicoll.MismatchError, match="only some ranks are capturing"):
        group.allreduce(x, out=x)
    assert fetch(group.allreduce(x))[0] == group.size


def test_what_needs_the_host_is_refused(world, group):
    x = late(1)
    with (
        mpicoll.from_mpi(world.mpi_comm, transport="auto") as unconnected,
        mpicoll.from_mpi(world.mpi_comm, transport="mpi") as fallback,
    ):
        with capture():
            for refused, reason in (
                (lambda: group.allreduce(x, out=np.empty(1000, "f4")), "a host array"),
                (lambda: group.sendrecv(x, group.rank, group.rank), "message"),
                (lambda: unconnected.allreduce(x), r"connect\(\)"),
                (lambda: fallback.allreduce(x), "no NCCL"),
            ):
                with pytest.raises(RuntimeError, match=f"CUDA graph.*{reason}"):
                    refused()
        for each in (group, fallback, *[unconnected] * USES_NCCL):
            assert fetch(each.allreduce(x))[0] == world.size
