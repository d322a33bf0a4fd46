"""Making a group's communicators when a member stays away, and freeing them."""

import pytest
from faults import check


@pytest.mark.parametrize(
    ("call", "level"),
    [pytest.param("mpi_comm", "single", marks=pytest.mark.wide), ("dup", "multiple")],
)
def test_only_the_member_that_stays_away_is_blamed(call, level):
    check(
        """
        from mpicoll._groups import attendance
        from mpicoll._groups.member import Member

        attendance._ANSWER_SECONDS = 3  # for a busy machine
        group = mpicoll.init()
        if sys.argv[1] == "mpi_comm":
            group = group.shrink()  # which makes its communicator only when asked
        build = Member._build

        def build_together(member, *arguments):
            announce("building", group.rank)
            wait_for("building", ranks=range(3))
            if group.rank == 1:
                wait_for("raised", ranks=[0, 2])
            group.timeout = 1
            return build(member, *arguments)

        Member._build = build_together
        with raises(CollectiveTimeout, "rank 1 did not take part in", ranks=[1]):
            group.dup() if sys.argv[1] == "dup" else group.mpi_comm
        announce("raised", group.rank)
        group.timeout = 600
        wait_for("raised", ranks=range(3))
        """,
        call,
        ranks=3,
        env={"MPI4PY_RC_THREAD_LEVEL": level},
    )


def test_a_lent_communicator_is_kept_where_freeing_it_may_wait_for_peers():
    check(
        """
        import mmap
        from mpicoll._groups import departures, member

        world = mpicoll.init()

        def outlives_its_group():
            member._free_may_wait.cache_clear()
            with world.dup() as group:
                comm = group.mpi_comm
            while len(departures._process.members) > 1:
                group.close()
            return bool(comm)

        assert not outlives_its_group()
        with open(f"{os.environ['TEST_EVENTS']}/libucc_tl_nccl.so.{world.rank}", "w+b") as file:
            file.truncate(1)
            with mmap.mmap(file.fileno(), 1):
                assert outlives_its_group()
        """,
        ranks=2,
    )
