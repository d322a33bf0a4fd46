"""Valid MPI is never refused, and gives MPI's result."""

from pathlib import Path

import pytest
from faults import LAUNCHER_NOISE
from jobs import run_job, run_script

from mpicoll._launch import mpiexec

HERE = Path(__file__).parent
CHECKED = ["-m", "mpicoll.mpi4py"]
pytestmark = pytest.mark.each_mpi


@pytest.fixture
def env():
    """MPI's own calls are to share the cores with other tests."""
    sharing = mpiexec.core_sharing_settings(mpiexec.mpi_library().vendor)
    return {**sharing, "MPICOLL_TIMEOUT": "120"}


def assert_finished(job, ranks):
    assert job.returncode == 0, job
    assert job.stdout.count("<finished>") == (ranks if isinstance(ranks, int) else sum(ranks)), job
    assert "mpicoll" not in LAUNCHER_NOISE.sub("", job.stderr), job


@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        (2, (0, 12)),
        ((2, 1), (12, 18)),
        pytest.param(1, (18, 24), marks=pytest.mark.full),
        pytest.param(4, (24, 54), marks=pytest.mark.full),
        pytest.param((2, 3), (54, 66), marks=pytest.mark.full),
    ],
)
def test_drawn_programs_give_the_same_checked_and_unchecked(ranks, seeds, env):
    job = run_job([HERE / "drawn_programs.py", *seeds], ranks=ranks, timeout=300, env=env)
    assert_finished(job, ranks)


@pytest.mark.parametrize(
    ("ranks", "runner", "scale"),
    [
        (2, CHECKED, "few"),
        ((2, 1), CHECKED, "few"),
        pytest.param(2, CHECKED, "many", marks=pytest.mark.wide),
        pytest.param(2, [], "many", marks=pytest.mark.full, id="the cases are valid"),
    ],
)
def test_unchanged_programs_keep_working(ranks, runner, scale, tmp_path, env):
    program = [*runner, HERE / "valid_cases.py", tmp_path, scale]
    job = run_job(program, ranks=ranks, timeout=300, env=env)
    assert_finished(job, ranks)
    assert job.stdout.count("<destroyed") == job.stdout.count("<finished>"), job


def test_a_destructor_may_send_what_a_receive_waits_for(env):
    source = """
        import mpicoll.mpi4py, sys, types
        world = mpicoll.mpi4py.checked()

        class Pool:
            def __del__(self, send=world.Send):
                send(b"stop", 1)

        if world.rank == 0:
            sys.modules["library"] = types.ModuleType("library")
            sys.modules["library"].pool = Pool()
        else:
            world.Recv(bytearray(4), 0)
        print("<finished>")
    """
    assert_finished(run_script(source, ranks=2, env=env), 2)


def test_an_interrupted_receive_takes_no_later_message():
    """A tracer stands for a signal handler that raises, at each line in turn."""
    source = """
        import contextlib, itertools, sys
        import mpicoll.mpi4py
        from mpi4py import MPI
        world = mpicoll.mpi4py.checked()

        def interrupt(*_):
            if next(lines) == last:
                raise KeyboardInterrupt
            return interrupt

        for last in range(12):
            for call, *first in [(world.Recv,), (world.Sendrecv, b"", MPI.PROC_NULL, 0)]:
                room, lines = bytearray(1), itertools.count()
                with contextlib.suppress(KeyboardInterrupt):
                    sys.settrace(interrupt)
                    call(*first, room, 0)
                later = world.Irecv(bytearray(1), 0)
                world.Send(b"x", 0)
                assert room != b"x", (call, last)
                later.Wait()
        print("<finished>")
    """
    assert_finished(run_script(source, ranks=1, env={"MPICOLL_TIMEOUT": "20"}), 1)


def test_plain_calls_run_on_the_engine_and_a_group_is_at_hand():
    """MPI's own collectives would leave the engine nothing to send."""
    source = """
        import os
        import numpy as np
        from mpi4py import MPI
        import mpicoll
        from mpicoll._engine._native import traffic

        before = dict(os.environ)
        world = mpicoll.mpi4py.checked()
        assert os.environ == before
        assert world is mpicoll.mpi4py.checked(MPI.COMM_WORLD) and world is not MPI.COMM_WORLD
        x, both = np.ones(1000), np.ones(2000)

        def sent_by(call, *arguments):
            start = traffic()[2]
            call(*arguments)
            return world.allreduce(traffic()[2] - start)

        for comm in (world, world.Create_cart([2]), mpicoll.mpi4py.checked(MPI.COMM_WORLD.Dup())):
            for call, *arguments in [
                (comm.Allreduce, MPI.IN_PLACE, [x, MPI.DOUBLE], MPI.MAX),
                (comm.Reduce, x, x.copy()),
                (comm.Scan, x, x.copy()),
                (comm.Exscan, x, x.copy()),
                (comm.Reduce_scatter_block, both, x),
                (comm.Bcast, bytearray(8000), np.int64(1)),
                (comm.Gather, x, [both, 1000]),
                (comm.Scatter, [both, 1000, MPI.DOUBLE], x),
                (comm.Allgather, x, both),
                (comm.Alltoall, MPI.IN_PLACE, both),
            ]:
                assert sent_by(call, *arguments) >= x.nbytes, call
            assert sent_by(comm.Allreduce, None, x * np.nan, MPI.MAX) < x.nbytes
            assert mpicoll.from_mpi(comm).allgather(comm.rank).tolist() == [0, 1]

        for wrong, error in [(MPI.COMM_NULL, ValueError), ("world", TypeError)]:
            try:
                mpicoll.mpi4py.checked(wrong)
            except error as refusal:
                assert "comm " in str(refusal)
            else:
                raise AssertionError(wrong)
        print("<finished>")
    """
    assert_finished(run_script(source, ranks=2, env={"MPICOLL_TRANSPORT": "mpi"}), 2)


@pytest.mark.wide
def test_the_benchmark_times_right_answers():
    options = ["checked", "--compare", "--per-rank", "8,64K", "-n", "1", "-w", "0"]
    job = run_job(["-m", "mpicoll", "bench", *options], ranks=2)
    assert job.returncode == 0 and "[9/9] Send_Recv" in job.stderr, job
    assert "0 OK" in job.stdout and "Speed-up, checked" in job.stdout, job
