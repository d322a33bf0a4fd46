"""Groups too large for a goodbye to go to every peer. Of 12, 0 is no neighbour of 3 or 6."""

import pytest
from faults import check

pytestmark = pytest.mark.wide


@pytest.mark.parametrize("thread_level", ["multiple", "single"])
def test_a_rank_that_has_left_is_named_by_any_rank_that_waits_for_it(thread_level):
    job = check(
        """
        from mpi4py import MPI

        world = mpicoll.init()
        rank = world.rank

        def case(name, leavers, waiters, call, blamed):
            '''The leavers go, the first of them first, and then make no call until it is over.'''
            group = world.dup()
            for leaver in leavers:
                if rank == leaver:
                    group.close()
                world.barrier()
            if rank in waiters:
                with raises(PeerError, name, "closed the group", ranks=blamed):
                    call(group)
                announce(name, len(leavers), rank)
            elif rank in leavers[-1:]:
                wait_for(name, len(leavers), ranks=waiters)
            world.barrier()
            group.close()

        but = lambda *ranks: [rank for rank in range(12) if rank not in ranks]
        case("barrier", [6], but(6), lambda group: group.barrier(), [6])
        case("allreduce", but(0, 1) + [1], [0], lambda group: group.allreduce(1), but(0))
        case("recv", [9, 6], [0], lambda group: group.recv(6), [6])
        case("send", [9, 6], [0], lambda group: group.send(np.ones(LARGE), 6), [6])
        case("recv", but(0, 1) + [1], [0], lambda group: group.recv(mpicoll.ANY_SOURCE), but(0))

        # What it sent before it left still arrives, and the others go on among themselves.
        with world.dup() as group:
            if rank == 6:
                group.send(7, 0)
                group.close()
            world.barrier()
            if rank == 0:
                assert group.recv(3) == 3 and group.recv(6) == 7
            elif rank == 3:
                time.sleep(0.6)  # so that it is asked about
                group.send(3, 0)
        """,
        ranks=12,
        env={"MPI4PY_RC_THREAD_LEVEL": thread_level},
        timeout=180,
    )
    assert job.stderr == "", job


@pytest.mark.each_mpi
def test_closed_groups_give_their_communicators_back_with_nothing_on_them():
    job = check(
        """
        from mpicoll._groups import departures

        world = mpicoll.init()
        for turn in range(12):
            with world.dup() as group:
                assert group.allreduce(turn) == 10 * turn
                if group.rank == turn % 10:
                    group.send(turn, (turn + 3) % 10)  # which nobody receives
                group.barrier()
        while len(departures._process.members) > 1:
            group.close()
            time.sleep(0.002)
        assert not departures._process.broken_links
        assert world.dup().sendrecv(1, (world.rank + 3) % 10, (world.rank - 3) % 10) == 1
        """,
        ranks=(5, 5),
        timeout=180,
    )
    logged = job.stderr.splitlines()
    assert len(logged) == 12 and all("never received: 1 from" in line for line in logged), job


def test_a_subgroups_members_hear_of_a_difference_far_away():
    check(
        """
        from mpicoll import MismatchError

        world, everyone = mpicoll.init(), list(range(12))
        with raises(MismatchError, "their arguments", ranks=[6]):
            world.subgroup(everyone[::-1] if world.rank == 6 else everyone)
        with raises(TypeError) if world.rank == 6 else raises(PeerError, "rank 6", ranks=[6]):
            world.subgroup(everyone, name=5 if world.rank == 6 else None)
        assert world.subgroup(everyone[::-1]).rank == 11 - world.rank
        if world.rank < 11:
            with raises(CollectiveError, "who the members are"):
                world.subgroup(everyone[: 10 if world.rank == 6 else 11])
        """,
        ranks=12,
        timeout=180,
    )


def test_survivors_shrink_and_a_rank_that_exits_early_is_not_taken_for_dead():
    check(
        """
        world = mpicoll.init()
        if world.rank == 6:
            die()
        with raises(PeerError, "died", ranks=[6]):
            world.barrier()
        group = world.shrink()
        pids = group.allgather(os.getpid())
        if group.rank == 0:
            assert group.recv(3) == 3
        elif group.rank == 3:
            while any(os.path.exists(f"/proc/{pid}") for pid in [*pids[1:3], *pids[4:]]):
                time.sleep(0.05)
            time.sleep(0.5)  # for a look at the node's processes
            group.send(3, 0)
        """,
        ranks=12,
        lost=1,
        env={"MPICOLL_EXIT_TIMEOUT": "1"},
        timeout=180,
    )


def test_a_member_that_never_calls_subgroup_is_named_and_none_that_waits_for_it():
    job = check(
        """
        world = mpicoll.init()
        if world.rank == 6:
            wait_for("gave up")
        else:
            if world.rank == 0:  # whose deadline comes first, once all others are in the call
                wait_for("waiting", ranks=[1, 2, 3, 4, 5, 7, 8, 9, 10, 11])
                world.timeout = 0.3
            else:
                once_waiting(announce, "waiting", world.rank)
            with raises(CollectiveTimeout, "rank 6 did not complete subgroup", ranks=[6]):
                world.subgroup(range(12))
            announce("gave up")
        """,
        ranks=12,
        env={"MPICOLL_WARN_AFTER": "1"},
        timeout=180,
    )
    assert all("6" in line.partition(" s for ")[2] for line in job.stderr.splitlines()), job


LEAVE_IN_TURN = """
world = mpicoll.init()
group = world.dup()
for leaver in (9, 6):  # Only the first one's goodbye is passed on to all.
    if world.rank == leaver:
        group.close()
    while 9 not in group._state.control.goodbyes and world.rank != 9 and leaver == 9:
        group._is_usable()
    world.barrier()
"""


def test_sends_to_a_rank_that_has_left_are_never_lost_in_silence():
    job = check(
        LEAVE_IN_TURN
        + """
if world.rank == 0:
    with raises(PeerError, "closed the group", ranks=[6]):
        while True:
            group.send(1, 6)
            time.sleep(0.01)
world.barrier()
""",
        ranks=12,
        timeout=180,
    )
    assert "rank 6 closed the group without receiving" in job.stderr, job


def test_the_death_of_a_rank_that_had_left_harms_nobody():
    check(
        LEAVE_IN_TURN
        + """
pids = world.allgather(os.getpid())
world.close()
announce("ready", world.rank)
wait_for("ready", ranks=range(12))
if world.rank == 6:
    os._exit(0)
elif world.rank == 0:
    assert group.recv(3) == 3
    announce("received")
elif world.rank == 3:
    while os.path.exists(f"/proc/{pids[6]}"):
        time.sleep(0.05)
    time.sleep(1.5)  # for rank 0 to see that
    group.send(3, 0)
wait_for("received")
""",
        ranks=12,
        lost=1,
        timeout=180,
    )


def test_without_threads_a_rank_that_closes_tells_all_since_it_will_not_answer():
    check(
        LEAVE_IN_TURN
        + """
if world.rank == 0:
    with raises(PeerError, "closed the group", ranks=[6]):
        group.recv(6)
    announce("told")
wait_for("told")
""",
        ranks=12,
        env={"MPI4PY_RC_THREAD_LEVEL": "single"},
        timeout=180,
    )
