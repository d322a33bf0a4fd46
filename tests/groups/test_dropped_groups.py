"""Groups that the program lets go of without closing them."""

import pytest
from faults import check


@pytest.mark.each_mpi
@pytest.mark.parametrize("ranks", [2, pytest.param((2, 1), marks=pytest.mark.wide)], ids=str)
def test_dropped_groups_are_freed(ranks):
    job = check(
        """
        from mpicoll._groups import departures

        def segments():
            return open("/proc/self/maps").read().count("mpicoll-")

        gc.disable()
        world = mpicoll.init()
        before = segments()
        makers = [
            lambda: world.split(0),
            lambda: mpicoll.from_mpi(world.mpi_comm),
            lambda: world.subgroup(range(world.size)),
            lambda: mpicoll.RoundRobin([world.dup(), world.dup()]),
            lambda: mpicoll.ErrorSwallowing(world.dup()),
        ]
        for make in makers * 10:
            assert make().allreduce(1) == world.size
            work = make().iallreduce(np.ones(LARGE))  # It outlives its group.
            assert (work.wait() == world.size).all()
            make().irecv(mpicoll.ANY_SOURCE)
        comm = world.dup().mpi_comm
        while world.allreduce(len(departures._process.members), op="max") > 3:
            world.dup().close()
        assert segments() == before and (before or world.local_size == 1)
        assert comm.allreduce(1) == world.size

        named = world.dup(name="kept").name
        world.dup().close()
        assert mpicoll.get_group(named).allreduce(1) == world.size
        """,
        ranks=ranks,
    )
    assert job.stderr == "", job


def test_a_rank_that_waits_for_one_that_dropped_the_group_is_told():
    check(
        """
        world = mpicoll.init()
        group = world.dup()
        if world.rank == 0:
            work = group.ibarrier()
            del group
            announce("dropped")
            work.wait()
            wait_for("told")
        else:
            wait_for("dropped")
            group.barrier()
            with raises(PeerError, "rank 0 dropped the group", ranks=[0]):
                group.barrier()
            announce("told")
        world.barrier()
        """,
        ranks=2,
    )
