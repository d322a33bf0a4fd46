"""Shrinks in which a rank stops, leaves or dies at the worst moment."""

import pytest
from faults import check, run

pytestmark = pytest.mark.wide


def test_a_rank_that_finished_before_the_shrink_is_not_killed_while_it_saves():
    job = run(
        """
        from mpicoll._launch import keeper
        folder = os.environ[keeper.FOLDER_VARIABLE]
        world = mpicoll.init()
        with mpicoll.Managed(world) as group:
            group.begin_step()
            if world.rank == 1:  # as when a third rank dies halfway through the last vote
                def barrier():
                    mpicoll.Group.barrier(world)
                    wait_for("closed")
                    raise PeerError("planted")
                world.barrier = barrier
            assert group.should_commit()
        if world.rank == 0:
            announce("closed")
            while not keeper.entry(folder, keeper.ENDED, 1, 0).exists():
                time.sleep(0.01)
            time.sleep(1)  # many looks of the supervisor
            print("<saved>")
        """,
        ranks=2,
        resilient=True,
    )
    assert (job.returncode, job.stdout.count("<saved>")) == (0, 1), job


@pytest.mark.parametrize("tag", ["ELECTION", "CONFIRMATION"])
def test_a_rank_stopped_as_it_decides_does_not_go_on_beside_the_others(tag):
    check(
        """
        from mpicoll._groups import shrink
        world = mpicoll.init()
        pids = world.allgather(os.getpid())
        world.timeout = 3
        if world.rank == 0:
            decide, send = shrink._Round.decide, shrink.Post.send

            def stop_and_send(post, *arguments):
                del post.send
                os.kill(os.getpid(), signal.SIGSTOP)
                send(post, *arguments)

            def decide_last(voting, *arguments):
                if voting._post._tag == getattr(shrink.tags, sys.argv[1]):
                    shrink._Round.decide = decide
                    while voting.election.awaited:
                        voting.listen()
                    voting._post.send = lambda *a: stop_and_send(voting._post, *a)
                return decide(voting, *arguments)

            shrink._Round.decide = decide_last
            try:
                with raises(GroupClosedError, "rank 0 is out"):
                    group = world.shrink()
                    print("rank 0 goes on with", group.world_ranks)
                    with raises(CollectiveError):
                        group.barrier()
                    print("rank 0 goes on with", group.shrink().world_ranks)
            except AssertionError:
                print("<two halves>")
                raise
            finally:
                announce("over")
        else:
            group = world.shrink()
            assert group.world_ranks == (1, 2)
            announce("shrunk", world.rank)
            if world.rank == 1:
                wait_for("shrunk", 2)
                die()
            with raises(CollectiveError):
                group.barrier()
            print("rank 2 goes on with", group.shrink().world_ranks)
            os.kill(pids[0], signal.SIGCONT)
            wait_for("over")
        """,
        tag,
        ranks=3,
        lost=1,
    )


def test_a_death_as_the_communicator_is_made_does_not_hang_the_others():
    check(
        """
        from mpicoll._engine.link import Link
        world = mpicoll.init()
        if world.rank == 2:
            Link.create_comm = die
        with raises(PeerError, "rank 2 died"):
            world.split(0, key=-world.rank)
        assert world.shrink().allreduce(1) == 2
        """,
        ranks=3,
        lost=1,
    )


def test_a_rank_that_asks_for_mpi_comm_after_the_other_gave_up_does_not_hang():
    check(
        """
        group = mpicoll.init().shrink()
        if group.rank == 0:
            group.timeout = 0.5
        else:
            wait_for("gave up")
        with raises(CollectiveError):
            group.mpi_comm
        announce("gave up")
        wait_for("gave up")
        announce("raised", group.rank)
        wait_for("raised", ranks=range(2))
        """,
        ranks=2,
    )


def test_a_rank_that_was_only_held_up_by_the_silent_one_stays_in():
    check(
        """
        from mpicoll._groups import shrink
        world = mpicoll.init()
        world.barrier()
        if world.rank == 4:
            hang()
        if world.rank == 3:
            with raises(CollectiveError):
                world.recv(4)
            wait_for("voting", ranks=range(3))
            time.sleep(2 * shrink._LAST_CHANCE_SECONDS)  # the rest of its step
        else:
            world.timeout = 2
            with raises(CollectiveTimeout, ranks=[3, 4]):
                world.barrier()
            world.timeout = 600
            announce("voting", world.rank)
        assert world.shrink().world_ranks == (0, 1, 2, 3)
        """,
        ranks=5,
        lost=1,
    )


@pytest.mark.parametrize(("ranks", "victims"), [((1, 1), [0]), ((2, 2), [0, 1])], ids=str)
def test_deaths_that_no_neighbour_sees_are_known_from_the_keepers(ranks, victims):
    check(
        """
        world, victims = mpicoll.init(), eval(sys.argv[1])
        announce("ready", world.rank)
        wait_for("ready", ranks=range(world.size))
        if world.rank in victims:
            die()
        world.timeout = 5
        with raises(CollectiveError):
            world.barrier()
        assert world.shrink().allreduce(1) == world.size - len(victims)
        """,
        victims,
        ranks=ranks,
        lost=len(victims),
    )


def test_a_handler_that_closes_the_group_during_its_shrink_does_not_deadlock():
    check(
        """
        world = mpicoll.init()
        world.abort()
        if world.rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: (world.close(), sys.exit()))
            control = world._member.control

            def poll():
                if threading.current_thread() is threading.main_thread():
                    del control.poll
                    signal.raise_signal(signal.SIGTERM)

            control.poll = poll
            with raises(SystemExit):
                world.shrink()
            announce("left")
        else:
            wait_for("left")
            assert world.shrink().size == 1
        """,
        ranks=2,
        lost=0,
    )
