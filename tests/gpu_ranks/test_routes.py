"""What each call asks of NCCL and of the GPU's memory, as the double records it."""

import ctypes

import cupy
import numpy as np
import pytest
import reference
import scenarios
from gpu_fixtures import USES_NCCL, double, late, needs_double, needs_nccl, neighbours
from memories import KINDS, fetch, own_kind, place
from scenarios import Habits, Scenario

import mpicoll
from mpicoll._gpu import staged
from mpicoll._gpu.nccl import launcher, reductions

pytestmark = [pytest.mark.mpi(min_size=2), needs_double]

TRANSFERS = ("allReduce", "reduce", "broadcast", "reduceScatter", "allGather", "send", "recv")


def recorded(world, action):
    world.connect()
    cupy.cuda.get_current_stream().synchronize()
    double.assert_clean()
    double.reset()
    action()
    return double.nccl_calls(*TRANSFERS), double.counters()


def test_the_suites_arrays_take_the_expected_route(world):
    x = place(np.ones(5, "f4"))
    calls, counters = recorded(world, lambda: world.allreduce(x))
    on_nccl = USES_NCCL and "numpy" not in KINDS[: world.size]
    assert [each.name for each in calls] == (["allReduce"] if on_nccl else [])
    assert bool(counters["device_to_host_bytes"]) == (not on_nccl and own_kind() != "numpy")


@needs_nccl
@pytest.mark.parametrize(
    ("call", "method"),
    [
        ("allreduce", "allReduce"),
        ("reduce", "reduce"),
        ("broadcast", "broadcast"),
        ("allgather", "allGather"),
        ("reduce_scatter", "reduceScatter"),
    ],
)
def test_nccls_own_collectives(world, call, method):
    x = cupy.zeros((world.size, 5), "f4")
    calls, counters = recorded(world, lambda: getattr(world, call)(x))
    assert [each.name for each in calls] == [method]
    assert counters["device_to_host_bytes"] == counters["kernels"] == 0


@needs_nccl
@pytest.mark.parametrize("call", ["gather", "gather into a list", "gatherv"])
def test_the_root_receives_straight_into_out_in_one_group(world, call):
    x, whole = late(world.rank, 5), cupy.zeros((world.size, 5), "f4")
    out = {"gather": whole, "gatherv": whole.reshape(-1)}.get(call, list(whole))
    calls, counters = recorded(world, lambda: getattr(world, call.split()[0])(x, out=out))
    assert {(each.depth, each.group) for each in calls} == {(1, calls[0].group)}
    assert counters["device_allocations"] == counters["pinned_allocations"] == 0
    if world.rank == 0:
        assert [(each.name, each.arguments["buffer"]) for each in calls] == [
            ("recv", row.data.ptr) for row in list(whole)[1:]
        ]
        assert fetch(whole)[:, 0].tolist() == list(range(world.size))
    else:
        assert [(each.name, each.arguments["buffer"]) for each in calls] == [("send", x.data.ptr)]


@needs_nccl
@pytest.mark.parametrize(
    ("call", "method"), [("allreduce_many", "allReduce"), ("broadcast_many", "broadcast")]
)
def test_a_fused_call_is_one_group_with_no_copies(world, call, method):
    xs = [late(world.rank + 1, length) for length in (3, 5, 40_000)] + [cupy.zeros(2, "i8") + 1]
    calls, counters = recorded(world, lambda: getattr(world, call)(xs, out=xs))
    assert [(each.name, each.depth, each.group) for each in calls] == [
        (method, 1, calls[0].group)
    ] * len(xs)
    assert {each.arguments["recvbuf"] for each in calls} == {x.data.ptr for x in xs}
    assert counters["device_to_device_copies"] == counters["kernels"] == 0
    expected = sum(range(world.size + 1)) if method == "allReduce" else 1
    assert all((fetch(x) == expected).all() for x in xs[:3])


@needs_nccl
@pytest.mark.parametrize("connected", [True, False])
def test_a_ring_carries_its_payload_over_nccl(world, connected):
    with mpicoll.from_mpi(world.mpi_comm) as group:
        if connected:
            group.connect()
        x, received = late(group.rank), []
        group.sendrecv(x, *neighbours(group))
        calls, counters = recorded(
            world, lambda: received.append(group.sendrecv(x, *neighbours(group)))
        )
    assert sorted(each.name for each in calls) == ["recv", "send"]
    assert counters["device_to_host_bytes"] == 0
    assert (fetch(received[0]) == neighbours(world)[1]).all()


def test_the_fallback_stages_chunks_in_bounded_pinned_memory(world):
    x = cupy.zeros(5 * staged.CHUNK_BYTES, "u1") + 1
    with mpicoll.from_mpi(world.mpi_comm, transport="mpi") as group:
        calls, counters = recorded(group, lambda: group.allreduce(x, out=x))
    assert calls == []
    assert counters["device_to_host_copies"] == counters["host_to_device_copies"] == 5
    assert counters["pageable_copies"] == 0
    assert counters["pinned_allocations"] == 4
    assert (fetch(x) == world.size).all()


def test_the_fallback_fetches_a_chunk_while_the_one_before_travels(world, monkeypatch):
    from mpicoll._engine.inner import Inner

    fetches_queued, move = [], Inner.run

    def noting(self, call):
        if str(call.kind) == "allreduce":
            fetches_queued.append(double.counters()["device_to_host_copies"])
        return move(self, call)

    x = cupy.zeros(4 * staged.CHUNK_BYTES, "u1")
    with mpicoll.from_mpi(world.mpi_comm, transport="mpi") as group:
        monkeypatch.setattr(Inner, "run", noting)
        recorded(group, lambda: group.allreduce(x, out=x))
    assert fetches_queued == [2, 3, 4, 4]


@pytest.mark.parametrize("asked", ["everywhere", "on some ranks", "nowhere"])
def test_device_pointers_go_to_mpi_only_if_every_rank_asks(world, monkeypatch, asked):
    """This MPI would crash on them, so it gets the memory that the double hides behind each."""
    handed = []

    def fromaddress(pointer, length):
        handed.append(pointer)
        return double.bytes_behind(pointer, length)

    class Boastful(ctypes.CDLL):
        """As an MPI that says that it takes them."""

        MPIX_Query_cuda_support = staticmethod(lambda: 1)
        MPIX_GPU_query_support = staticmethod(lambda _, flag: setattr(flag._obj, "value", 1))

    everywhere = asked == "everywhere"
    monkeypatch.setattr(ctypes, "CDLL", Boastful)
    monkeypatch.delenv("MPICOLL_CUDA_AWARE_MPI", raising=False)
    if everywhere or (asked == "on some ranks" and world.rank):
        monkeypatch.setenv("MPICOLL_CUDA_AWARE_MPI", "1")
    monkeypatch.setattr(staged, "_at_address", fromaddress)
    with mpicoll.from_mpi(world.mpi_comm, transport="mpi") as group:
        x = late(group.rank)
        assert fetch(group.allgather(x))[:, -1].tolist() == list(range(group.size))
    assert (x.data.ptr in handed) if everywhere else handed == []


@pytest.mark.parametrize("call", reference.CALLS)
def test_chunk_boundaries(world, monkeypatch, call):
    monkeypatch.setattr(reductions, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(launcher, "IN_PLACE_BYTES", 4096)
    monkeypatch.setattr(staged, "CHUNK_BYTES", 16384)
    habits = (Habits(out="in place"), Habits(out="plain"))
    for dtype, op, length in (("i2", "sum", 40_001), ("f4", "max", 2049), ("c8", "prod", 513)):
        scenarios.run(world, Scenario(call, np.dtype(dtype), (length,), op, 1, 0, habits))


def test_closed_groups_leave_no_communicator_and_no_memory(world):
    def cycle():
        with mpicoll.from_mpi(world.mpi_comm) as group:
            group.allgatherv(late(1))
        world.barrier()

    def settled():
        # A group is freed once a later one has seen all its goodbyes.
        with mpicoll.from_mpi(world.mpi_comm):
            return len(double.live_communicators()), double.counters()["device_live_bytes"]

    cycle()
    before = settled()
    for _ in range(4):
        cycle()
    assert settled() == before
