"""Calls during the capture of a CUDA graph."""

import contextlib
import operator
import types
from functools import partial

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
    "redistribute": (lambda g, x: g.redistribute(x[:1], 0, 0), lambda rows, r: rows[r]),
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
def test_a_graph_replays_the_moves_of_a_grid(group):
    grid, whole = group.grid((4, 6)), cupy.zeros((4, 6), "f4")

    def there_and_back():
        return grid.allgather(grid.scatter(whole, halo=1), halo=1)

    there_and_back()
    with capture() as captured:
        result = there_and_back()
    whole.fill(7)
    captured.graph.launch()
    assert (fetch(result) == 7).all()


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
                (lambda: group.allreduce_many([x, np.ones(2)]), "a host array"),
                (lambda: group.sendrecv(x, group.rank, group.rank), "message"),
                (lambda: unconnected.allreduce(x), r"connect\(\)"),
                (lambda: fallback.allreduce(x), "no NCCL"),
            ):
                with pytest.raises(RuntimeError, match=f"CUDA graph.*{reason}"):
                    refused()
        for each in (group, fallback, *[unconnected] * USES_NCCL):
            assert fetch(each.allreduce(x))[0] == world.size


# Each takes the group, a periodic grid of 2 cells a rank, 4 floats, and 4 zeros that are ints.
ON_THE_HOST = {
    "fill_halo": lambda g, grid, x, zeros: grid.fill_halo(x),
    "ifill_halo": lambda g, grid, x, zeros: grid.ifill_halo(x).wait(),
    "fsum": lambda g, grid, x, zeros: g.fsum(x),
    "ifsum of rows": lambda g, grid, x, zeros: g.ifsum(x, 0).wait(),
    "exchange": lambda g, grid, x, zeros: g.exchange(x, [0] * 4),
    "exchange by a GPU's dst": lambda g, grid, x, zeros: g.exchange(x, zeros),
    "function": lambda g, grid, x, zeros: g.allreduce(x, op=operator.add),
    "function on many": lambda g, grid, x, zeros: g.allreduce_many([x, x], op=operator.add),
    "argmin": lambda g, grid, x, zeros: g.reduce(x, op="argmin"),
    "initial": lambda g, grid, x, zeros: g.exscan(x, 0),
    "initial on a GPU": lambda g, grid, x, zeros: g.exscan(zeros, zeros),
    "broadcast_shared": lambda g, grid, x, zeros: g.broadcast_shared(x),
}


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_a_call_that_runs_on_the_host_is_refused_on_every_rank(group, name):
    grid, x = group.grid(2 * group.size, periodic=True), late(1, 4)
    call = partial(ON_THE_HOST[name], group, grid, x, cupy.zeros(4, "i8"))
    with capture(), pytest.raises(RuntimeError, match=r"CUDA graph.*needs the host"):
        call()
    only_here = contextlib.nullcontext() if group.rank else capture()
    is_told = "halo" not in name or group.rank in (0, 1, group.size - 1)
    error = pytest.raises(mpicoll.PeerError if group.rank else RuntimeError, match="CUDA graph")
    with only_here, error if is_told else contextlib.nullcontext():
        call()
    group.barrier()
    call()
