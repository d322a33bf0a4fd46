"""A rank is late. It stays late until the others have given up, so no test races a clock."""

import pytest
from faults import ONE_NODE_AND_TWO, check

on_one_node_and_two = pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)
SINGLE = {"MPI4PY_RC_THREAD_LEVEL": "single"}


@pytest.mark.parametrize(
    ("ranks", "env"),
    [(3, {}), ((2, 1), {}), ((2, 1), SINGLE)],
    ids=["one node", "two nodes", "no threads"],
)
@pytest.mark.each_mpi
def test_the_timeout_names_the_late_rank_which_then_learns_of_it(ranks, env):
    check(
        """
        world = mpicoll.init()
        if world.rank == 1:
            wait_for("gave up", ranks=[0, 2])
            with raises(CollectiveError, "rank 1", "allreduce"):
                # A call that was complete but for this rank may succeed; the next one may not.
                assert (world.allreduce(np.ones(3)) == 3).all()
                world.barrier()
        else:
            world.timeout = 0.3
            with raises(CollectiveTimeout, "allreduce", "world", "rank 1", "0.3 s", ranks=[1]):
                world.allreduce(np.ones(3))
            announce("gave up", world.rank)
        with raises(GroupClosedError, "rank 1"):
            world.barrier()
        assert mpicoll.init().allreduce(1) == 3
        """,
        ranks=ranks,
        env=env,
    )


@pytest.mark.parametrize("ranks", [4, (2, 2)], ids=str)
def test_several_late_ranks_fail_all_queued_work_even_where_there_is_no_deadline(ranks):
    check(
        """
        world = mpicoll.init()
        if world.rank in (1, 2):
            wait_for("gave up", ranks=[0, 3])
        else:
            world.timeout = 0.3 if world.rank == 3 else None
            works = [world.iallgather(np.ones(LARGE)), world.ibarrier()]
            for work in works:
                with raises(CollectiveTimeout, "ranks 1-2", ranks=[1, 2]):
                    work.wait()
            assert isinstance(works[0].exception(), TimeoutError)
            announce("gave up", world.rank)
        """,
        ranks=ranks,
    )


@on_one_node_and_two
def test_a_long_wait_warns_once_and_goes_on(ranks):
    job = check(
        """
        import logging

        class Announcer(logging.StreamHandler):
            def emit(self, record):
                super().emit(record)
                announce("warned")

        logging.getLogger("mpicoll").addHandler(Announcer())
        world = mpicoll.init()
        if world.rank == 2:
            wait_for("warned")
            time.sleep(1)  # Room for a second warning, which must not come.
        assert world.allreduce(world.rank) == 3
        """,
        ranks=ranks,
        env={"MPICOLL_WARN_AFTER": "0.5"},
    )
    warnings = job.stderr.replace("\n  ", " ").splitlines()
    assert len(warnings) == 1, job
    assert "rank 2: no call yet   at " in warnings[0], job
    assert "allreduce" in warnings[0] and "for rank 2," in warnings[0], job


@on_one_node_and_two
def test_a_stopped_rank_is_named(ranks):
    check(
        """
        world = mpicoll.init()
        pids = world.allgather(os.getpid())
        world.barrier()
        announce("ready", world.rank)
        wait_for("ready", ranks=range(3))
        if world.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            world.timeout = 0.3
            with raises(CollectiveTimeout, ranks=[0]):
                world.broadcast(None, root=0)
            announce("gave up", world.rank)
            wait_for("gave up", ranks=[1, 2])
            os.kill(pids[0], signal.SIGCONT)
        assert mpicoll.init().allreduce(1) == 3
        """,
        ranks=ranks,
    )


@pytest.mark.parametrize(
    ("ranks", "transport"), [(2, "shm"), (2, "mpi"), ((1, 1), "auto")], ids=str
)
@pytest.mark.each_mpi
@pytest.mark.wide
def test_a_peer_that_resumes_an_abandoned_transfer_is_right_or_raises(ranks, transport):
    # With no threads, rank 1's work stands still from the moment that it stops polling.
    check(
        """
        from mpi4py import MPI

        SIZE = 5 << 20  # 40 MiB: many rounds, and given back to the system when freed
        rank = MPI.COMM_WORLD.rank
        cases = {
            "allreduce": (lambda: world.iallreduce(x, out=out), 3),
            "broadcast": (lambda: world.ibroadcast(x, root=0, out=out), 1),
            "sendrecv": (lambda: world.isendrecv(x, 1 - rank, 1 - rank, out=out), 1),
        }
        for name, (start, expected) in cases.items():
            world = mpicoll.init()
            x, out = np.full(SIZE, rank + 1.0), np.zeros(SIZE)
            world.barrier()
            if rank == 0:
                world.timeout = 0.3
                with raises(CollectiveTimeout):
                    start().wait()
                x[:] = -99
                del x, out
                gc.collect()
                bystanders = [np.zeros(SIZE) for _ in range(2)]  # These may reuse the addresses.
                announce(name, "gave up")
                MPI.COMM_WORLD.Barrier()  # MPI moves the abandoned messages meanwhile.
                assert not any(array.any() for array in bystanders)
            else:
                work = start()
                while not out[::4096].any() and not work.done():
                    pass
                wait_for(name, "gave up")
                with raises(CollectiveError):
                    assert (work.wait() == expected).all(), name
                    world.barrier()
                MPI.COMM_WORLD.Barrier()
            with raises(GroupClosedError):
                world.barrier()
        assert mpicoll.init().allreduce(1) == 2
        """,
        ranks=ranks,
        env={**SINGLE, "MPICOLL_TRANSPORT": transport},
    )


@pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)
def test_a_receive_has_a_deadline(ranks):
    check(
        """
        for turn, source in enumerate([1, mpicoll.ANY_SOURCE]):
            world = mpicoll.init()
            if world.rank == 0:
                world.timeout = 0.2
                with raises(CollectiveTimeout, "recv", "rank 1", ranks=[1]):
                    world.recv(source)
                announce("gave up", turn)
            else:
                wait_for("gave up", turn)
                with raises(CollectiveError, "rank 1"):
                    world.barrier()
            with raises(GroupClosedError, "rank 1"):
                world.barrier()
        """,
        ranks=ranks,
    )


@pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)
@pytest.mark.each_mpi
def test_a_late_receiver_never_reads_a_buffer_that_its_sender_has_reused(ranks):
    check(
        """
        from mpi4py import MPI

        # With several sends, the news of the timeout comes behind all the others.
        for sends in (1, 12):
            world = mpicoll.init()
            if world.rank == 0:
                world.timeout = 0.2
                x = np.ones(LARGE)
                with raises(CollectiveTimeout, "send", "rank 1", ranks=[1]):
                    mpicoll.wait_all([world.isend(x, 1) for _ in range(sends)])
                x[:] = -99
                announce("gave up", sends)
            else:
                wait_for("gave up", sends)
                with raises(CollectiveError):
                    assert (world.recv(0) == 1).all(), f"wrong data after {sends} sends"
                    world.barrier()
            MPI.COMM_WORLD.Barrier()
        """,
        ranks=ranks,
        env=SINGLE,
    )


@on_one_node_and_two
def test_init_has_a_deadline_and_can_be_tried_again(ranks):
    check(
        """
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank
        if rank == 2:
            wait_for("gave up", ranks=[0, 1])
        else:
            try:
                mpicoll.init(timeout=0.3)
            except CollectiveTimeout as error:
                assert 2 in error.ranks and rank not in error.ranks
                announce("gave up", rank)
        assert mpicoll.init().allreduce(1) == 3
        """,
        ranks=ranks,
    )


@pytest.mark.each_mpi
@pytest.mark.wide
def test_after_a_managed_step_has_failed_a_late_peer_writes_to_no_out():
    # Over TCP the sender pushes the data. With no threads, it stands still outside of a wait.
    check(
        """
        from mpi4py import MPI

        rank, SIZE = MPI.COMM_WORLD.rank, 5 << 20
        mpicoll.Managed(mpicoll.Dummy())
        cases = {
            "broadcast": lambda: world.ibroadcast(x, root=1, out=out),
            "message": lambda: world.isend(x, 0) if rank else world.irecv(1, out=out),
        }
        for name, start in cases.items():
            world = mpicoll.init()
            x, out = np.arange(1.0, SIZE + 1), np.zeros(SIZE)
            start().wait()
            assert rank or (out == x).all()
            out[:] = 0
            world.barrier()
            work = start()
            for turn in range(1000):  # in step, until some of it has come
                work.done()
                if MPI.COMM_WORLD.bcast(out[0] != 0):
                    break
            if rank == 0:
                for _ in range(20):
                    work.done()
                world.abort()
                out[:] = -7
                announce(name)
            else:
                wait_for(name)
                work.exception()
                world.abort()
            for _ in range(300):
                MPI.COMM_WORLD.Barrier()
            assert rank or (out == -7).all(), name
        """,
        ranks=(1, 1),
        env={**SINGLE, "MPIR_CVAR_CH4_NETMOD": "ofi"},
    )
