"""Signals, threads and forks that cut into a call."""

import pytest
from faults import ONE_NODE_AND_TWO, check, run

on_one_node_and_two = pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)
# Two ranks have a core each on a small machine, so their waits spin.
on_each_transport = pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)


@on_one_node_and_two
@pytest.mark.each_mpi
def test_ctrl_c_during_a_wait_breaks_the_group(ranks):
    check(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
        calls = {
            "small": lambda: world.allreduce(np.ones(3)),
            "large": lambda: world.allgather(np.ones(LARGE)),
            "object": lambda: world.allgather_object("text"),
            "work": lambda: world.ibarrier().wait(),
            "recv": lambda: world.recv(1),
        }
        for name, call in calls.items():
            world = mpicoll.init()
            pids = world.allgather(os.getpid())
            announce(name, "ready", world.rank)
            wait_for(name, "ready", ranks=range(3))
            if world.rank == 0:
                with raises(KeyboardInterrupt):
                    once_waiting(announce, name, "waiting")
                    call()
                announce(name, "interrupted")
            else:
                if world.rank == 1:
                    wait_for(name, "waiting")
                    os.kill(pids[0], signal.SIGINT)
                    wait_for(name, "interrupted")
                with raises(PeerError, "KeyboardInterrupt", ranks=[0]):
                    world.recv(0)
            with raises(GroupClosedError, "KeyboardInterrupt"):
                world.barrier()
        """,
        ranks=ranks,
    )


def test_an_uncaught_ctrl_c_ends_the_job():
    job = run(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world = mpicoll.init()
        if world.rank == 1:
            hang()
        once_waiting(signal.raise_signal, signal.SIGINT)
        world.barrier()
        """,
        ranks=2,
        env={"MPICOLL_EXIT_TIMEOUT": "600"},
    )
    assert job.returncode != 0, job
    assert "[rank 0] KeyboardInterrupt" in job.stderr, job


@on_one_node_and_two
def test_a_call_from_a_handler_is_refused_and_the_wait_goes_on(ranks):
    check(
        """
        def handler(name):
            x = np.ones(3)
            for call in (
                lambda: world.allreduce(x),
                lambda: world.iallreduce(x),
                lambda: world.allgather_object("text"),
                lambda: world.send(x, 1),
                lambda: other.allreduce(x),
                world.close,
                mpicoll.init,
            ):
                with raises(RuntimeError, "signal handler"):
                    call()
            announce(name, "handled")

        world = mpicoll.init()
        other = mpicoll.from_mpi(world.mpi_comm)
        calls = {
            "small": lambda: world.allreduce(np.ones(3)),
            "small again": lambda: world.allreduce(np.ones(3)),
            "large": lambda: world.allreduce(np.ones(LARGE)),
            "work": lambda: world.iallreduce(np.ones(3)).wait(),
            "message": lambda: world.sendrecv(np.full(3, 3), (rank + 1) % 3, (rank - 1) % 3),
        }
        rank = world.rank
        for name, call in calls.items():
            if rank == 0:
                once_waiting(handler, name)
            else:
                wait_for(name, "handled")
            assert (call() == 3).all()
            assert other.allreduce(1) == 3
        """,
        ranks=ranks,
    )


@on_each_transport
def test_a_hail_of_harmless_signals_changes_no_result(ranks):
    check(
        """
        world = mpicoll.init()
        handled = []
        signal.signal(signal.SIGALRM, lambda *_: handled.append(True))
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        for size, turns in [(3, 2000), (8 * LARGE, 4)]:
            for turn in range(turns):
                x = np.full(size, turn + world.rank)
                total = world.iallreduce(x).wait() if turn % 4 == 3 else world.allreduce(x)
                assert (total == 2 * turn + 1).all()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert handled
        """,
        ranks=ranks,
    )


@on_each_transport
def test_a_handler_may_raise_at_any_point_of_a_loop_of_calls(ranks):
    check(
        """
        import itertools

        class Preempted(Exception):
            pass

        def preempt(*_):
            raise Preempted

        def loop(size, nonblocking):
            x, out = np.empty(size), np.empty(size)
            for step in itertools.count():
                x[:] = step + world.rank
                if nonblocking:
                    world.iallreduce(x, out=out).wait()
                else:
                    world.allreduce(x, out=out)
                assert out[0] == out[-1] == 2 * step + 1

        signal.signal(signal.SIGALRM, preempt)
        delays = np.random.default_rng(0).uniform(0.0002, 0.004, 40)
        for turn, delay in enumerate(delays):
            world = mpicoll.init()
            assert world.allreduce(turn) == 2 * turn
            size, nonblocking = 4 * LARGE if turn % 5 == 0 else 3, turn % 3 == 0
            if world.rank == 0:
                with raises(Preempted):
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    loop(size, nonblocking)
            else:
                with raises(PeerError, ranks=[0]):
                    loop(size, nonblocking)
            world.close()  # The group is still whole if the signal fell outside a wait.
        """,
        ranks=ranks,
    )


@on_each_transport
def test_collecting_what_was_closed_runs_no_code_that_could_swallow_a_ctrl_c(ranks):
    check(
        """
        import weakref
        from mpicoll.data import Loader, Pipe

        def use(group):
            for _ in range(3):
                group.allreduce_many([np.ones(2), np.ones(3)])
                group.iallreduce(np.ones(2)).wait()
            with Loader(Pipe(range(8)).shard().fullsync(), group=group) as loader:
                assert len(list(loader)) == 4
            group.close()
            return loader, group

        world = mpicoll.init()
        gc.collect()
        gc.disable()
        used = use(world.dup())
        world.barrier()
        world.dup()  # which retires the others
        witness, ran = weakref.ref(used[1]._member), []
        sys.setprofile(lambda frame, event, _: event == "call" and ran.append(str(frame)))
        del used
        gc.collect()
        sys.setprofile(None)
        assert (witness(), ran) == (None, []), ran
        """,
        ranks=ranks,
    )


@on_one_node_and_two
def test_abort_from_a_handler_or_a_thread_ends_the_wait(ranks):
    check(
        """
        def from_thread():
            threading.Thread(target=world.abort).start()

        aborts = {"handler": lambda: world.abort(), "thread": from_thread}
        calls = {
            "blocking": lambda: world.allreduce(np.ones(3)),
            "work": lambda: world.ibarrier().wait(),
            "recv": lambda: world.recv(1),
        }
        for source, abort in aborts.items():
            for name, call in calls.items():
                world = mpicoll.init()
                announce(source, name, world.rank)
                wait_for(source, name, ranks=range(3))
                if world.rank == 0:
                    once_waiting(abort)
                    with raises(GroupClosedError, "aborted"):
                        call()
                else:
                    with raises(PeerError, "aborted", ranks=[0]):
                        world.recv(0)
        """,
        ranks=ranks,
    )


@pytest.mark.parametrize(
    ("ranks", "ending"),
    [(2, "os._exit"), (2, "exception"), (2, "multiprocessing"), ((1, 1), "sys.exit")],
    ids=str,
)
@pytest.mark.each_mpi
def test_a_forked_child_is_refused_and_leaves_the_parents_group_alone(ranks, ending):
    check(
        """
        import multiprocessing

        def child():
            for call in (
                lambda: world.allreduce(np.ones(3)),
                world.ibarrier,
                lambda: world.send(1, 0),
                pending.wait,
                lambda: mpicoll.init().barrier(),
            ):
                with raises(GroupClosedError, "fork"):
                    call()
            world.close()
            world.abort()
            announce("refused", world.rank)

        ending = sys.argv[1]
        world = mpicoll.init()
        assert (world.allreduce(np.ones(3)) == 2).all()
        pending = world.irecv(1 - world.rank)
        if ending == "multiprocessing":
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            status = process.exitcode
        elif pid := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        else:
            child()
            if ending == "exception":
                raise KeyError("in the child")
            (os._exit if ending == "os._exit" else sys.exit)(0)
        assert status == (1 if ending == "exception" else 0), status
        wait_for("refused", ranks=[0, 1])
        world.send(world.rank, 1 - world.rank)
        assert pending.wait() == 1 - world.rank
        assert (world.allreduce(np.ones(LARGE)) == 2).all()
        """,
        ending,
        ranks=ranks,
    )


def test_work_whose_wait_was_interrupted_is_not_logged_as_unseen():
    job = check(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world = mpicoll.init()
        if world.rank == 0:
            once_waiting(signal.raise_signal, signal.SIGINT)
            with raises(KeyboardInterrupt):
                world.ibarrier().wait()
            gc.collect()
            announce("interrupted")
        wait_for("interrupted")
        """,
        ranks=2,
    )
    assert "nobody waited" not in job.stderr, job
