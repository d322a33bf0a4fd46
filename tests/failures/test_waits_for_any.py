"""What probe, ANY_TAG and as_completed do when a peer is late, has left or has failed."""

import pytest
from faults import check

on_one_node_and_two = pytest.mark.parametrize("ranks", [3, (2, 1)], ids=str)


@on_one_node_and_two
def test_a_late_sender_is_named(ranks):
    check(
        """
        world = mpicoll.init()
        waits = [
            lambda group: group.probe(1, mpicoll.ANY_TAG),
            lambda group: next(mpicoll.as_completed([group.irecv_object(1)])).wait(),
        ]
        for wait in waits:
            with world.dup() as group:
                if world.rank == 0:
                    group.timeout = 0.1
                    assert group.probe(1, timeout=0.3) is None
                    with raises(CollectiveTimeout, "rank 1 did not complete", ranks=[1]):
                        wait(group)
                world.barrier()
        """,
        ranks=ranks,
    )


@on_one_node_and_two
def test_a_sender_that_has_left_fails_only_waits_that_cannot_end(ranks):
    job = check(
        """
        world = mpicoll.init()
        waits = [
            lambda group: group.probe(1),
            lambda group: group.recv(1, tag=mpicoll.ANY_TAG),
            lambda group: mpicoll.wait_all(
                mpicoll.as_completed([group.irecv(1), group.irecv(1)])
            ),
        ]
        for wait in waits:
            with world.dup() as group:
                if world.rank == 1:
                    group.send(5, 0, tag=5)
                    group.close()
                world.barrier()
                if world.rank == 2:
                    time.sleep(0.3)
                    group.send(6, 0)
                if world.rank == 0:
                    assert group.probe(1, timeout=0.05) is None
                    assert group.recv(1, tag=mpicoll.ANY_TAG) == 5
                    never, coming = group.irecv(1), group.irecv(2)
                    assert next(mpicoll.as_completed([never, coming])) is coming
                    assert never.cancel()
                    with raises(PeerError, "rank 1 closed the group", ranks=[1]):
                        wait(group)
                world.barrier()
        """,
        ranks=ranks,
    )
    assert "mpicoll:" not in job.stderr, job


def test_a_loop_of_polls_hears_of_an_abort_and_of_a_death():
    check(
        """
        world = mpicoll.init()
        group = world.dup()
        if world.rank == 1:
            group.abort()
        with raises(CollectiveError, "rank 1 aborted"):
            while True:
                assert group.probe(timeout=0) is None
        world.barrier()
        announce("passed", world.rank)
        if world.rank == 2:
            wait_for("passed", ranks=range(3))
            die()
        with raises(CollectiveError, ranks=[2]):
            while True:
                assert world.probe(timeout=0) is None
        assert world.shrink().allreduce(1) == 2
        """,
        ranks=3,
        lost=1,
    )
