import gc
import os
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import mpicoll
from mpicoll import GroupClosedError, PeerError

pytestmark = pytest.mark.mpi

COMM = MPI.COMM_WORLD


def segments_mapped():
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "/mpicoll-" in line
    ]


def test_the_world_describes_the_job(world):
    node = COMM.Split_type(MPI.COMM_TYPE_SHARED, key=COMM.rank)
    assert (world.name, world.rank, world.size) == ("world", COMM.rank, COMM.size)
    assert (world.local_rank, world.local_size) == (node.rank, node.size)
    assert world.world_ranks == tuple(range(COMM.size))
    uses_mpi = os.environ.get("MPICOLL_TRANSPORT") == "mpi" or node.size < COMM.size
    assert world.transport == ("mpi" if uses_mpi else "shm")
    assert isinstance(world, mpicoll.Group)
    node.Free()


def test_init_returns_the_same_world_unless_options_conflict(world):
    assert mpicoll.init() is world
    assert mpicoll.init(timeout=world.timeout, transport=world.transport) is world
    for options in ({"timeout": 1.25}, {"on_exception": "leave"}):
        with pytest.raises(ValueError, match="already exists"):
            mpicoll.init(**options)


def test_the_segment_is_private_and_unlinked(world):
    if os.environ.get("MPICOLL_TRANSPORT") == "mpi" or world.local_size == 1:
        assert segments_mapped() == []
        pytest.skip("no segment")
    (line,) = segments_mapped()
    assert line.endswith("(deleted)")
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    assert end - start < 1.05 * world.local_size * 2**20
    if os.geteuid() == 0:
        assert os.stat(f"/proc/self/map_files/{line.split()[0]}").st_mode & 0o777 == 0o600


def test_from_mpi_ranks_are_relative(world):
    half = COMM.Split(COMM.rank % 2, -COMM.rank)
    members = tuple(range(COMM.rank % 2, COMM.size, 2))[::-1]
    with mpicoll.from_mpi(half, name="half", timeout=None) as group:
        half.Free()
        assert (group.name, group.timeout, group.world_ranks) == ("half", None, members)
        assert group.broadcast(COMM.rank) == members[0]
        assert tuple(group.allgather(COMM.rank)) == members


def test_other_libraries_can_use_mpi_comm_freely(world):
    catch_all = world.mpi_comm.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    world.sendrecv(np.ones(9000), (world.rank + 1) % world.size, (world.rank - 1) % world.size)
    world.allgatherv(np.ones(9000))
    assert not catch_all.Test()
    world.mpi_comm.send("mine", world.rank)
    assert catch_all.wait() == "mine"


@pytest.mark.parametrize(
    ("comm", "options", "error"),
    [
        (None, {}, TypeError),
        ("world", {}, TypeError),
        (MPI.COMM_NULL, {}, ValueError),
        (COMM, {"name": ""}, ValueError),
        (COMM, {"timeout": 0}, ValueError),
        (COMM, {"timeout": float("nan")}, ValueError),
        (COMM, {"timeout": "5"}, TypeError),
        (COMM, {"transport": "tcp"}, ValueError),
        (COMM, {"on_exception": "ignore"}, ValueError),
    ],
)
def test_bad_options(comm, options, error):
    with pytest.raises(error, match=next(iter(options), "comm")):
        mpicoll.from_mpi(comm, **options)


def test_bad_settings_change_nothing(world):
    before = world.timeout
    with pytest.raises(ValueError, match="timeout"):
        world.timeout = -1
    with pytest.raises(TypeError, match="label"):
        world.label = 7
    assert (world.timeout, world.label) == (before, "")


@pytest.mark.mpi(min_size=2)
def test_one_rank_asking_for_mpi_takes_all_there(world):
    with mpicoll.from_mpi(COMM, transport="mpi" if world.rank == 1 else "auto") as group:
        assert (group.transport, group.allreduce(1)) == ("mpi", world.size)
    with pytest.raises(mpicoll.MismatchError, match="transport"):
        mpicoll.from_mpi(COMM, transport="mpi" if world.rank == 1 else "shm")


def test_close_waits_for_pending_work_and_is_idempotent(world):
    group = mpicoll.from_mpi(COMM)
    work = group.iallreduce(np.ones(300_000))
    group.close()
    group.close()
    assert work.wait(0)[-1] == world.size
    for call in (group.barrier, group.ibarrier, lambda: group.send(1, 0), lambda: group.mpi_comm):
        with pytest.raises(GroupClosedError, match="closed"):
            call()


@pytest.mark.mpi(min_size=2)
def test_close_waits_for_no_peer(world):
    group = mpicoll.from_mpi(COMM)
    if world.rank == 0:
        group.close()
    assert world.allreduce(1) == world.size
    group.close()


@pytest.mark.mpi(min_size=2)
def test_abort_fails_pending_work_everywhere(world):
    group = mpicoll.from_mpi(COMM)
    works = [group.irecv(mpicoll.ANY_SOURCE)] + [group.ibarrier() for _ in range(world.rank)]
    world.barrier()
    if world.rank == 0:
        group.abort()
    for work in works:
        with pytest.raises(
            PeerError if world.rank else GroupClosedError, match="aborted"
        ) as caught:
            work.wait()
        assert caught.value.ranks == (0,)
    with pytest.raises(GroupClosedError, match="rank 0 aborted"):
        group.allreduce(np.ones(1))


@pytest.mark.mpi(min_size=2)
def test_a_buffer_reused_after_an_abort_is_never_taken_for_the_message(world):
    group, x = mpicoll.from_mpi(COMM), np.ones(100_000)
    if world.rank == 0:
        group.isend(x, 1).add_done_callback(mpicoll.Work.exception)
        group.abort()
        x[:] = 7
    world.barrier()
    if world.rank == 1:
        with pytest.raises(PeerError, match="aborted"):
            group.recv(0)
    group.close()


def test_a_closed_world_is_built_afresh():
    with mpicoll.init() as closed:
        closed.barrier()
    fresh = mpicoll.init()
    assert fresh is not closed
    assert fresh.allreduce(1) == COMM.size


@pytest.mark.mpi(min_size=2)
def test_an_unread_message_never_reaches_a_later_group(world):
    for turn in range(6):
        with mpicoll.from_mpi(COMM) as group:
            after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
            assert group.sendrecv(turn, after, before) == turn
            group.send(-1, after)
            group.barrier()


def test_groups_come_and_go_without_leaks(world):
    def cycles(count):
        handles = set()
        for _ in range(count):
            with mpicoll.from_mpi(COMM) as group:
                assert group.allreduce(1) == world.size
                handles.add(group.mpi_comm.py2f())
        return handles

    def in_use():
        # A group's NCCL sockets close once a later group has seen all its goodbyes.
        world.barrier()
        with mpicoll.from_mpi(COMM):
            gc.collect()
            return len(os.listdir("/proc/self/fd")), len(segments_mapped())

    cycles(2)
    before = in_use()
    handles = cycles(30)
    assert in_use() == before
    assert len(handles) < 20  # MPI hands out the freed ones again
