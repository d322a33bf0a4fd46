"""A rank exits, or closes the group, short of a call that others wait in."""

import pytest
from faults import ONE_NODE_AND_TWO, check, run

pytestmark = pytest.mark.each_mpi

on_one_node_and_two = pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)


@pytest.mark.parametrize(("ranks", "status"), [(3, 0), (3, 3), ((2, 1), 0)], ids=str)
def test_an_exit_fails_every_kind_of_call_that_needs_the_rank(ranks, status):
    job = run(
        """
        world = mpicoll.init()
        groups = [mpicoll.from_mpi(world.mpi_comm) for _ in range(6)]
        if world.rank == 2:
            wait_for("waiting", ranks=[0, 1])
            if status := int(sys.argv[1]):
                sys.exit(status)
        else:
            pending = [
                groups[0].iallreduce(np.ones(LARGE)),
                groups[1].irecv(2),
                groups[2].isend(np.ones(LARGE), 2),
            ]
            once_waiting(announce, "waiting", world.rank)
            with raises(PeerError, "allreduce", "world", "rank 2", ranks=[2]):
                world.allreduce(np.ones(3))
            with raises(GroupClosedError, "rank 2 exited"):
                world.barrier()
            for work in pending:
                with raises(PeerError, ranks=[2]):
                    work.wait()

            # These begin only after the exit.
            with raises(PeerError, ranks=[2]):
                groups[3].broadcast(np.ones(3), root=0)
            with raises(PeerError, ranks=[2]):
                groups[4].recv(2)
            with raises(PeerError, ranks=[2]):
                groups[5].send(np.ones(LARGE), 2)
            print("survived")
        """,
        status,
        ranks=ranks,
    )
    assert job.stdout.count("survived") == 2, job
    assert job.returncode == status, job


@on_one_node_and_two
def test_a_receive_from_any_source_fails_only_when_no_sender_is_left(ranks):
    job = run(
        """
        world = mpicoll.init()
        if world.rank == 0:
            once_waiting(announce, "first receive")
            assert world.recv(mpicoll.ANY_SOURCE, return_source=True) == (7, 2)
            once_waiting(announce, "second receive")
            with raises(PeerError, ranks=[1, 2]):
                world.recv(mpicoll.ANY_SOURCE)
            print("survived")
        elif world.rank == 1:
            world.close()
            announce("closed")
        else:
            wait_for("closed")
            wait_for("first receive")
            world.send(7, 0)
            wait_for("second receive")
            world.close()
        """,
        ranks=ranks,
    )
    assert (job.returncode, job.stdout.strip()) == (0, "survived"), job


def test_a_receive_from_any_source_outlasts_its_peers_while_another_call_waits():
    check(
        """
        world = mpicoll.init()
        group, other = world.dup(), world.dup()
        if world.rank == 0:
            works = [each.irecv(mpicoll.ANY_SOURCE) for each in (group, other)]
            world.barrier()
            group.send(7, 0)
            assert works[0].wait() == 7
            other.close()
            assert isinstance(works[1].exception(), GroupClosedError)
        else:
            group.close()
            other.close()
            time.sleep(0.3)  # for many looks at the receives
            world.barrier()
        """,
        ranks=2,
    )


@pytest.mark.parametrize(("ranks", "thread_level"), [(3, "multiple"), ((2, 1), "single")], ids=str)
def test_leaving_the_group_fails_the_waiting_ranks_and_init_rebuilds(ranks, thread_level):
    check(
        """
        def close(group):
            group.close()
            group.close()

        def leave_with_block(group):
            with group:
                pass

        def raise_in_with_block(group):
            with raises(KeyError), group:
                raise KeyError("no such column")

        ways_out = {close: "closed", leave_with_block: "closed", raise_in_with_block: "no such col"}
        calls = {
            "allreduce": lambda: world.allreduce(np.ones(3)),
            "allgather": lambda: world.iallgather(np.ones(LARGE)).wait(),
            "gather_object": lambda: world.gather_object("text"),
            "recv": lambda: world.recv(2),
            "send": lambda: world.send(np.ones(LARGE), 2),
        }
        for leave, cause in ways_out.items():
            for name, call in calls.items():
                case = leave.__name__, name
                world = mpicoll.init()
                assert world.allreduce(world.rank) == 3
                if world.rank == 2:
                    wait_for(*case, "waiting", ranks=[0, 1])
                    leave(world)
                    # The news has to travel with no further call from this rank.
                    wait_for(*case, "told", ranks=[0, 1])
                else:
                    once_waiting(announce, *case, "waiting", world.rank)
                    with raises(PeerError, name, cause, ranks=[2]):
                        call()
                    announce(*case, "told", world.rank)
                with raises(GroupClosedError, cause):
                    world.barrier()
        """,
        ranks=ranks,
        env={"MPI4PY_RC_THREAD_LEVEL": thread_level},
    )


@on_one_node_and_two
def test_leaving_at_once_never_fails_a_peer_in_the_same_call(ranks):
    job = check(
        """
        from mpi4py import MPI

        def last_call(group, turn):
            x, root = np.full([1, 5000, LARGE][turn % 3], group.rank + 1.0), turn // 12 % 3
            if turn % 4 == 0:
                assert (group.allreduce(x) == 6).all()
            elif turn % 4 == 1:
                assert (group.broadcast(x, root=root) == root + 1).all()
            elif turn % 4 == 2:
                rows = group.gather(x, root=root)
                assert group.rank != root or (rows.sum(axis=0) == 6).all()
            elif group.rank == root:
                assert (sum(group.recv(peer) for peer in {0, 1, 2} - {root}) + x == 6).all()
            else:
                group.send(x, root)

        for turn in range(36):
            with mpicoll.from_mpi(MPI.COMM_WORLD) as group:
                last_call(group, turn)
        # The root still has data to collect when the others exit.
        last_call(mpicoll.init(), 2)
        """,
        ranks=ranks,
    )
    assert job.stderr == "", job


@on_one_node_and_two
def test_an_exit_delivers_dropped_sends_and_gives_up_unmatched_receives(ranks):
    check(
        """
        world = mpicoll.init()
        never_matched = world.irecv(mpicoll.ANY_SOURCE, tag=9)
        if world.rank == 2:
            world.isend(np.arange(LARGE), 0)
            world.isend(np.arange(3), 1)
            atexit.register(announce, "exiting")
        else:
            wait_for("exiting")
            assert (world.recv(2) == np.arange([LARGE, 3][world.rank])).all()
        """,
        ranks=ranks,
    )


@on_one_node_and_two
def test_init_builds_a_fresh_world_on_ranks_that_had_not_noticed_the_break(ranks):
    check(
        """
        for turn in range(6):
            old = mpicoll.init()
            if old.rank == turn % 3:
                old.abort()
                announce("broken", turn)
            wait_for("broken", turn)
            fresh = mpicoll.init()
            assert fresh is not old
            assert fresh.allreduce(turn) == 3 * turn
            with raises(GroupClosedError, f"rank {turn % 3}"):
                old.barrier()
            fresh.close()
        """,
        ranks=ranks,
    )
