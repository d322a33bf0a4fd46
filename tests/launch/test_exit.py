"""How a job ends: broken ones in bounded time, healthy ones whenever they are done."""

import pytest
from faults import ONE_NODE_AND_TWO, check, run

pytestmark = pytest.mark.each_mpi

on_one_node_and_two = pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)


@pytest.mark.parametrize(
    ("ranks", "finalize"), [(3, "at exit"), ((2, 1), "at exit"), (3, "explicit")], ids=str
)
def test_a_job_with_a_hung_rank_ends_after_the_programs_handlers_and_output(ranks, finalize):
    job = run(
        """
        atexit.register(print, "handler from before init")
        world = mpicoll.init()
        atexit.register(print, "handler from after init")
        if world.rank == 1:
            hang()
        world.timeout = 0.3
        with raises(CollectiveTimeout):
            world.barrier()
        sys.stdout.reconfigure(line_buffering=False, write_through=False)
        print("buffered")
        announce("printed", world.rank)
        wait_for("printed", ranks=[0, 2])
        if sys.argv[1] == "explicit":
            from mpi4py import MPI

            MPI.Finalize()
        """,
        finalize,
        ranks=ranks,
        env={"MPICOLL_EXIT_TIMEOUT": "0.5"},
    )
    assert job.returncode != 0, job
    assert "rank 1" in job.stderr and "MPICOLL_EXIT_TIMEOUT" in job.stderr, job
    assert job.stdout.count("buffered") == 2, job
    if finalize == "at exit":
        assert job.stdout.count("handler from before init") == 2, job
        assert job.stdout.count("handler from after init") == 2, job
    assert job.orphans == (), job


def test_a_job_ends_when_a_rank_hangs_after_it_has_seen_the_break():
    job = run(
        """
        world = mpicoll.init()
        world.barrier()
        world.timeout = 0.3
        if world.rank == 1:
            with raises(CollectiveTimeout):
                world.recv(0)
            announce("broken")
            hang()
        wait_for("broken")
        with raises(CollectiveError):
            world.barrier()
        print("saved")
        """,
        ranks=2,
        env={"MPICOLL_EXIT_TIMEOUT": "0.5"},
    )
    assert job.returncode != 0 and "saved" in job.stdout, job
    assert job.orphans == (), job


@pytest.mark.wide
def test_a_suspension_does_not_use_up_the_time_to_save_after_a_break():
    check(
        """
        import subprocess

        world = mpicoll.init()
        pids = " ".join(map(str, world.allgather(os.getpid())))
        world.timeout = 5
        if world.rank == 0:
            from mpicoll._engine import _native

            die_within = _native.die_within
            _native.die_within = lambda seconds: (die_within(seconds), announce("counting"))
            wait_for("broken")
            with raises(PeerError):
                world.barrier()
        else:
            world.abort()
            announce("broken")
            wait_for("counting")
            subprocess.run(["sh", "-c", f"kill -STOP {pids}; sleep 6; kill -CONT {pids}"])
        """,
        ranks=2,
        env={"MPICOLL_EXIT_TIMEOUT": "0.5"},
    )


@on_one_node_and_two
def test_exit_handlers_may_use_the_group_whenever_they_were_registered(ranks):
    job = check(
        """
        def report(when):
            print(f"{when}: {world.allreduce(1)}")

        atexit.register(report, "before")
        world = mpicoll.init()
        atexit.register(report, "after")
        """,
        ranks=ranks,
    )
    assert job.stdout.count("before: 3") == job.stdout.count("after: 3") == 3, job
    assert job.stderr == "", job


@pytest.mark.parametrize(("ranks", "history"), [(3, "healthy"), ((2, 1), "rebuilt")], ids=str)
def test_a_rank_may_go_on_long_after_the_others(ranks, history):
    job = check(
        """
        world = mpicoll.init()
        if sys.argv[1] == "rebuilt":
            world.timeout = 0.1
            world.abort()
            world = mpicoll.init()
        world.barrier()
        world.timeout = 0.1
        atexit.register(announce, "exiting", world.rank)
        if world.rank == 0:
            wait_for("exiting", ranks=[1, 2])
            time.sleep(1.5)  # Past every limit that would apply to a broken job.
        """,
        history,
        ranks=ranks,
        env={"MPICOLL_EXIT_TIMEOUT": "0.1"},
    )
    assert job.stderr == "", job


@on_one_node_and_two
def test_an_explicit_finalize_leaves_the_groups(ranks):
    job = check(
        """
        from mpi4py import MPI

        world = mpicoll.init()
        assert world.allreduce(1) == 3
        if world.rank != 2:
            with raises(PeerError, ranks=[2]):
                world.barrier()
        MPI.Finalize()
        with raises(GroupClosedError):
            world.allreduce(np.ones(3))
        with raises(LaunchError, "finalized"):
            mpicoll.init()
        world.close()
        """,
        ranks=ranks,
    )
    assert job.stderr == "", job


USE_AND_EXIT = """
world = mpicoll.init()
assert (world.iallreduce(np.ones(LARGE)).wait() == 2).all()
assert world.sendrecv(world.rank, 1 - world.rank, 1 - world.rank) == 1 - world.rank
"""


@pytest.mark.parametrize("level", ["SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE"])
def test_a_program_may_start_and_end_mpi_itself_at_any_thread_level(level):
    start = f"""
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
provided = MPI.Init_thread(MPI.THREAD_{level})
"""
    end = """
assert MPI.Query_thread() == provided
assert MPI.COMM_WORLD.allreduce(1) == 2
MPI.Finalize()
"""
    job = check(start + USE_AND_EXIT + end, ranks=2)
    assert job.stderr == "", job


def test_init_starts_and_ends_mpi_when_mpi4py_is_told_not_to():
    # Launchers fail a job that exits without MPI_Finalize.
    job = check("import mpi4py\nmpi4py.rc.initialize = False\n" + USE_AND_EXIT, ranks=2)
    assert job.stderr == "", job


@pytest.mark.parametrize("side_timeout", [600, 0.1])
def test_a_broken_group_does_not_cut_a_live_rank_short(side_timeout):
    job = check(
        """
        import ctypes

        world = mpicoll.init()
        side = world.dup()
        world.barrier()
        side.timeout = float(sys.argv[1])
        if world.rank == 1:
            side.abort()
            atexit.register(announce, "exiting")
        else:
            wait_for("exiting")
            ctypes.PyDLL(None).sleep(2)  # With the GIL, and past MPICOLL_EXIT_TIMEOUT.
        """,
        side_timeout,
        ranks=2,
        env={"MPICOLL_EXIT_TIMEOUT": "0.1"},
    )
    assert "ending the job" not in job.stderr, job


def test_a_goodbye_that_comes_between_two_looks_does_not_end_the_job():
    check(
        """
        from mpicoll._groups.member import Member

        world = mpicoll.init()
        world.barrier()
        if world.rank == 0:
            world.abort()
            retire, looks = Member.retire, iter(range(3))

            def retire_late(member):  # As if the last goodbye came just after each early look.
                member.control.poll()
                is_early = not member.control.present and next(looks, None) is not None
                return None if is_early else retire(member)

            Member.retire = retire_late
        else:
            with raises(PeerError):
                world.barrier()
        """,
        ranks=2,
    )
