"""The processes that a rank starts, and those that start a rank."""

import sys

import pytest
from faults import check
from jobs import run_job, run_script

pytestmark = pytest.mark.each_mpi

STARTS = ["pass", "from mpi4py import MPI"]


@pytest.mark.parametrize("start", STARTS)
def test_a_fork_has_a_closed_world_and_ends_as_it_likes(start):
    check(
        f"""
        {start}

        def status_of(ending):
            if pid := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with raises(GroupClosedError, "fork"):
                mpicoll.init().barrier()
            assert mpicoll.init().size == 2
            exec(ending)

        assert status_of("sys.exit()") == 0
        world = mpicoll.init()
        from mpi4py import MPI

        assert status_of("sys.exit()") == 0
        assert status_of("raise SystemExit(7)") == 7
        assert status_of("raise KeyError") == 1
        assert status_of("MPI.Finalize(); sys.exit(3)") == 3
        assert status_of("atexit.register(announce, 'exit', world.rank); sys.exit()") == 0
        wait_for("exit", ranks=[0, 1])
        assert (world.allreduce(np.ones(LARGE)) == 2).all() and MPI.COMM_WORLD.allreduce(1) == 2
        """,
        ranks=2,
    )


@pytest.mark.parametrize("start", STARTS)
def test_workers_of_multiprocessing_import_a_script_that_calls_init(start):
    job = run_script(
        f"""
        import multiprocessing, sys
        {start}
        import mpicoll
        from faults import raises

        world = mpicoll.init()

        def work():
            for call in (
                world.barrier, world.dup, world.shrink, lambda: world.isend(1, 0),
                lambda: world.allgather_object(1), lambda: world.mpi_comm,
                lambda: mpicoll.from_mpi(None).barrier(), mpicoll.init().barrier,
            ):
                with raises(mpicoll.GroupClosedError, "child"):
                    call()
            assert "{start}" != "pass" or "mpi4py.MPI" not in sys.modules
            return world.rank, world.size, world.local_rank, world.local_size

        if __name__ == "__main__":
            method = ("spawn", "forkserver")[world.rank]
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.apply(work) == (world.rank, 2, world.rank, 2)
            assert world.allreduce(1) == 2
        """,
        ranks=2,
    )
    assert job.returncode == 0, job


SIZE = "import mpicoll; print(mpicoll.init().allreduce(1))"


@pytest.mark.parametrize("lost", [None, 0], ids=["plain", "resilient"])
def test_a_program_that_a_rank_starts_is_a_world_of_one(lost, tmp_path):
    check(
        """
        import subprocess

        def output(*args, **options):
            return subprocess.check_output([sys.executable, *args], text=True, **options).split()

        earlier = dict(os.environ)
        world = mpicoll.init()
        os.environ.update(RANK=str(world.rank), WORLD_SIZE="2")
        if world.rank == 0:
            assert output("-c", sys.argv[1]) == ["1"]
            assert output("-c", f"from mpi4py import MPI; {sys.argv[1]}", close_fds=False) == ["1"]
        else:
            assert output("-c", sys.argv[1], env=earlier, close_fds=False) == ["1"]
        assert world.allreduce(1) == 2
        """,
        SIZE,
        ranks=2,
        lost=lost,
        env={"MPICOLL_TRACE": tmp_path},
    )
    assert [len(list(tmp_path.glob(f"{where}rank-*"))) for where in ("", "program-*/")] == [2, 3]


def test_a_rank_of_plain_mpi4py_starts_a_program_and_a_job(tmp_path):
    (tmp_path / "size.py").write_text("import mpicoll; assert mpicoll.init().allreduce(1) == 2")
    job = run_script(
        """
        import subprocess, sys
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 0:
            subprocess.check_call([sys.executable, "-m", "mpicoll", "run", "-n", "2", sys.argv[2]])
        else:
            subprocess.check_call([sys.executable, "-c", sys.argv[1]])
        MPI.COMM_WORLD.Barrier()
        """,
        SIZE,
        tmp_path / "size.py",
        ranks=2,
    )
    assert (job.returncode, job.stdout.split()) == (0, ["1"]), job


def test_a_rank_may_be_wrapped_and_replace_its_program_before_init(tmp_path):
    (script := tmp_path / "rank.py").write_text(
        "import os, subprocess, sys, mpicoll\n"
        "if len(sys.argv) == 1:\n"
        "    os.execv(sys.executable, [sys.executable, __file__, 'again'])\n"
        "if len(sys.argv) == 2:\n"
        "    sys.exit(subprocess.call([sys.executable, *sys.argv, 'inner'], close_fds=False))\n"
        "assert mpicoll.init().allreduce(1) == 2\n"
    )
    shell = f"import os; os.execv('/bin/sh', ['sh', '-c', '{sys.executable} {script}; exit $?'])"
    job = run_job(["-c", shell], ranks=2)
    assert job.returncode == 0, job


def test_a_rank_that_replaces_its_program_after_init_is_refused():
    replace = "import os, sys; os.execv(sys.executable, [sys.executable, '-c', sys.argv[1]])"
    job = run_job(["-c", f"import mpicoll; mpicoll.init(); {replace}", SIZE], ranks=2)
    assert job.returncode != 0 and "MPI cannot start twice" in job.stderr, job


def test_a_wrapper_that_closes_the_launchers_socket_never_makes_worlds_of_one():
    wrapper = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    job = run_job(["-c", wrapper, "-c", SIZE], ranks=2)
    is_refused = job.returncode != 0 and "close_fds=False" in job.stderr and "1" not in job.stdout
    assert is_refused or job.stdout.count("2") == 2, job  # Open MPI needs no socket
