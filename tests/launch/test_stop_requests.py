"""watch_signals and stop_requested, which need no Slurm."""

import pytest
from faults import ONE_NODE_AND_TWO, check, run

on_one_node_and_two = pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)


@on_one_node_and_two
@pytest.mark.parametrize(("name", "before_init"), [("SIGUSR1", True), ("SIGTERM", False)])
def test_one_ranks_signal_shows_on_all_at_the_next_call_and_stays(ranks, name, before_init):
    job = check(
        f"""
        if {before_init}:
            mpicoll.watch_signals()
        world = mpicoll.init()
        if not {before_init}:
            mpicoll.watch_signals()
        answers = []
        for step in range(6):
            if step == 3 and world.rank == 2:
                signal.raise_signal(signal.{name})
            answers.append(world.stop_requested())
        assert answers == [False] * 3 + [True] * 3 and answers[-1] is True, answers
        """,
        ranks=ranks,
    )
    assert "watch_signals" not in job.stderr, job


@on_one_node_and_two
def test_signals_at_any_moment_stop_all_ranks_at_the_same_step(ranks):
    check(
        """
        mpicoll.watch_signals()
        world = mpicoll.init()
        pids = world.allgather(os.getpid())
        step = 0
        while not world.stop_requested():
            step += 1
            if step == 20 and world.rank == 0:
                for delay, pid in enumerate(pids[1:]):
                    threading.Timer(delay / 1000, os.kill, (pid, signal.SIGTERM)).start()
            assert (world.allreduce(np.full(1000, step)) == 3 * step).all()
        assert step >= 20 and (world.allgather(step) == step).all()
        while world.rank and not mpicoll._launch.signals.stop_was_requested():
            time.sleep(0.002)  # Python drops its handlers as it exits.
        """,
        ranks=ranks,
    )


@on_one_node_and_two
def test_a_signal_during_a_wait_leaves_the_group_whole(ranks):
    check(
        """
        def interrupt(name):
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)
            announce(name)

        mpicoll.watch_signals()
        world = mpicoll.init()
        calls = {
            "stop": world.stop_requested,
            "large": lambda: world.allreduce(np.ones(LARGE))[-1],
            "work": lambda: world.iallreduce(1).wait(),
        }
        results = {}
        for name, call in calls.items():
            if world.rank == 0:
                once_waiting(interrupt, name)
            else:
                wait_for(name)
            results[name] = call()
        # Rank 0 had given its answer when the signal came.
        assert results == {"stop": False, "large": 3, "work": 3}, results
        assert world.stop_requested()
        """,
        ranks=ranks,
    )


def test_a_signal_before_init_is_kept():
    check(
        """
        mpicoll.watch_signals()
        assert "mpi4py.MPI" not in sys.modules
        signal.raise_signal(signal.SIGTERM)
        with mpicoll.init() as world:
            assert world.stop_requested()
        assert mpicoll.init().stop_requested()
        """,
        ranks=None,
    )


def test_the_programs_handlers_run_once_for_each_signal():
    check(
        """
        seen = []
        signal.signal(signal.SIGUSR1, lambda number, _: seen.append(("first", number)))
        mpicoll.watch_signals()
        mpicoll.watch_signals()

        def later(number, frame):
            seen.append(("later", number))
            replaced(number, frame)

        replaced = signal.signal(signal.SIGUSR1, later)
        mpicoll.watch_signals()
        world = mpicoll.init()
        assert not world.stop_requested()
        signal.raise_signal(signal.SIGUSR1)
        assert seen == [("later", signal.SIGUSR1), ("first", signal.SIGUSR1)], seen
        assert world.stop_requested()
        """,
        ranks=None,
    )


def test_a_handler_that_raises_still_cuts_a_blocking_call_short():
    check(
        """
        def leave(*_):
            raise KeyError

        signal.signal(signal.SIGTERM, leave)
        mpicoll.watch_signals()
        main = threading.get_ident()
        with raises(KeyError):
            threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGTERM)).start()
            os.read(os.pipe()[0], 1)
        assert mpicoll.init().stop_requested()
        """,
        ranks=None,
    )


def test_a_librarys_system_call_is_not_interrupted():
    check(
        """
        import ctypes

        def interrupt_then_write():
            for _ in range(20):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                time.sleep(0.005)
            os.write(writer, b"x")

        mpicoll.watch_signals()
        reader, writer = os.pipe()
        read = ctypes.CDLL(None).read
        threading.Thread(target=interrupt_then_write).start()
        assert read(reader, ctypes.create_string_buffer(1), 1) == 1
        assert mpicoll.init().stop_requested()
        """,
        ranks=None,
    )


def test_only_the_main_thread_turns_it_on_and_any_may_ask():
    check(
        """
        from concurrent.futures import ThreadPoolExecutor

        world = mpicoll.init()
        with ThreadPoolExecutor(1) as other:
            with raises(RuntimeError, "main thread"):
                other.submit(mpicoll.watch_signals).result()
            mpicoll.watch_signals()
            other.submit(mpicoll.watch_signals).result()
            signal.raise_signal(signal.SIGUSR1)
            assert other.submit(world.stop_requested).result()
        """,
        ranks=None,
    )


def test_a_forked_worker_can_be_terminated_and_outlives_slurms_notice():
    check(
        """
        import multiprocessing

        def notified():
            signal.raise_signal(signal.SIGUSR1)

        mpicoll.watch_signals()
        forks = multiprocessing.get_context("fork")
        for _ in range(20):  # The signal often arrives before the child has run at all.
            worker = forks.Process(target=hang)
            worker.start()
            worker.terminate()
            worker.join()
            assert worker.exitcode == -signal.SIGTERM
        worker = forks.Process(target=notified)
        worker.start()
        worker.join()
        assert worker.exitcode == 0

        world = mpicoll.init()
        assert not world.stop_requested()
        signal.raise_signal(signal.SIGTERM)
        assert world.stop_requested()
        """,
        ranks=None,
    )


def test_without_watching_it_is_false_and_warns_once_a_job():
    job = check(
        """
        world = mpicoll.init()
        assert [world.stop_requested(), world.stop_requested()] == [False, False]
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        """,
        ranks=3,
    )
    assert job.stderr.count("Call mpicoll.watch_signals()") == 1, job


def test_a_failing_rank_still_ends_a_job_that_watches():
    job = run(
        """
        mpicoll.watch_signals()
        if mpicoll.init().rank == 1:
            raise KeyError("lost")
        hang()
        """,
        ranks=2,
    )
    assert job.returncode != 0 and "KeyError" in job.stderr and not job.orphans, job
