"""One rank has an uncaught exception."""

import os
import tempfile

import pytest
from faults import ONE_NODE_AND_TWO, run

pytestmark = pytest.mark.each_mpi

on_one_node_and_two = pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)


@on_one_node_and_two
def test_a_script_aborts_the_job_with_a_tagged_traceback_and_leaves_nothing(ranks):
    # A folder of its own, because other jobs on this machine share /dev/shm.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as segments:
        job = run(
            """
            def load_shard():
                raise KeyError("no such column")

            world = mpicoll.init()
            assert world.transport == ("shm" if world.local_size == 3 else "mpi")
            if world.rank == 0:
                once_waiting(announce, "waiting")
                world.barrier()
            elif world.rank == 1:
                hang()
            else:
                wait_for("waiting")
                print("last words", end="")
                load_shard()
            """,
            ranks=ranks,
            env={"MPICOLL_SHM_DIR": segments, "MPICOLL_EXIT_TIMEOUT": "600"},
        )
        assert os.listdir(segments) == []
    assert job.returncode != 0, job
    assert "last words" in job.stdout, job
    for text in ("Traceback", "in load_shard", "KeyError: 'no such column'"):
        lines = [line for line in job.stderr.splitlines() if text in line]
        assert len(lines) == 1 and lines[0].startswith("[rank 2]"), job
    assert job.orphans == (), job


def test_a_rank_goes_no_further_when_mpi_abort_returns():
    job = run(
        """
        from unittest import mock
        from mpicoll._launch import exits

        world = mpicoll.init()
        if world.rank == 1:
            exits.MPI = mock.Mock(**{"Is_finalized.return_value": False})
            atexit.register(print, "exit handler")
            raise KeyError("no such column")
        world.barrier()
        """,
        ranks=2,
    )
    assert job.returncode != 0, job
    assert "exit handler" not in job.stdout and "rank 1 raised" not in job.stderr, job


def test_the_programs_own_excepthook_still_runs_before_the_abort():
    job = run(
        """
        sys.excepthook = lambda kind, error, trace: print("reported", error)
        world = mpicoll.init()
        if world.rank == 1:
            raise ValueError("bad shard")
        hang()
        """,
        ranks=2,
    )
    assert job.returncode != 0, job
    assert "reported bad shard" in job.stdout and "[rank 1]" in job.stderr, job


def test_an_uncaught_timeout_ends_a_job_whose_late_rank_hangs():
    job = run(
        """
        world = mpicoll.init()
        if world.rank == 1:
            hang()
        world.timeout = 0.3
        world.barrier()
        """,
        ranks=2,
        env={"MPICOLL_EXIT_TIMEOUT": "600"},
    )
    assert job.returncode != 0, job
    assert "CollectiveTimeout: barrier on group 'world': rank 1 " in job.stderr, job


@pytest.mark.parametrize(
    ("ranks", "flags", "options"),
    [(3, [], "on_exception='leave'"), ((2, 1), [], "on_exception='leave'"), (3, ["-i"], "")],
    ids=["one node", "two nodes", "interactive default"],
)
def test_with_leave_only_that_rank_goes(ranks, flags, options):
    job = run(
        f"""
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # So that a prompt ends at once.
        world = mpicoll.init({options})
        survivors = mpicoll.from_mpi(world.mpi_comm.Split(world.rank == 2))
        if world.rank == 2:
            wait_for("waiting", ranks=[0, 1])
            raise KeyError("no such column")
        once_waiting(announce, "waiting", world.rank)
        with raises(PeerError, "rank 2", "KeyError", "no such column", ranks=[2]):
            world.allreduce(1)
        with raises(GroupClosedError, "no such column"):
            world.barrier()
        time.sleep(0.8)  # Well past the exit timeout, which must not end the survivors.
        print("survivors: %d" % survivors.allreduce(1))  # One write, or ranks interleave.
        """,
        ranks=ranks,
        flags=flags,
        env={"MPICOLL_EXIT_TIMEOUT": "0.2"},
    )
    assert job.stdout.count("survivors: 2") == 2, job
    assert "[rank 2] KeyError: 'no such column'" in job.stderr, job
    # Python itself exits with 0 from a prompt.
    assert (job.returncode == 0) == bool(flags), job
