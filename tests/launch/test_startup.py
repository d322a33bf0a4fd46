"""What `import mpicoll` and `init` do on machines that are set up in one way or another."""

import os
import sys

import pytest
from faults import check
from jobs import run_python

pytestmark = pytest.mark.each_mpi


def test_importing_loads_no_mpi_and_no_gpu_library(tmp_path):
    # Stand-ins, so that a guarded import shows even where these are not installed.
    for name in ("cupy", "torch"):
        (tmp_path / f"{name}.py").touch()
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    job = run_python(
        ["-c", "import sys, mpicoll; print(*sys.modules)"], env={"PYTHONPATH": search_path}
    )
    modules = set(job.stdout.split())
    assert "mpicoll" in modules, job
    assert not modules & {"cupy", "torch", "mpi4py.MPI"}


def test_a_plain_start_imports_nothing_for_launching_tracing_or_notebooks():
    check(
        """
        assert mpicoll.init().allreduce(1) == 2
        unused = ("launch.mpiexec", "launch.srun", "trace", "tables", "notebook")
        assert not {f"mpicoll.{name}" for name in unused} & set(sys.modules)
        """,
        ranks=2,
    )


def test_with_no_launcher_the_world_has_one_rank():
    job = check(
        """
        world = mpicoll.init()
        assert (world.rank, world.size, world.local_size) == (0, 1, 1)
        assert world.allgather(5).tolist() == [5]
        """,
        ranks=None,
        env={"SLURM_NTASKS": "4"},  # Plain `python` in a batch script sees this.
    )
    assert job.stderr == "", job


@pytest.mark.parametrize(
    ("variable", "fix"),
    [("OMPI_COMM_WORLD_SIZE", "mpicoll run -n 4"), ("SLURM_STEP_NUM_TASKS", "srun --mpi=pmi")],
)
def test_a_launcher_that_mpi_does_not_see_is_refused_with_the_fix(variable, fix):
    check(
        """
        from mpi4py import MPI  # First, as a real launcher's variables are not for MPI to read.

        os.environ[sys.argv[1]] = "4"
        for attempt in range(2):
            with raises(LaunchError, "4 processes", sys.argv[2]):
                mpicoll.init()
        """,
        variable,
        fix,
        ranks=None,
    )


@pytest.mark.skipif(
    "TEST_FOREIGN_MPIEXEC" not in os.environ,
    reason="set TEST_FOREIGN_MPIEXEC to the mpiexec of another MPI",
)
def test_another_mpis_launcher_is_refused_with_the_fix():
    program = "import mpicoll; mpicoll.init(); print('computed alone')"
    argv = [os.environ["TEST_FOREIGN_MPIEXEC"], "-n", "2", sys.executable, "-c", program]
    job = run_python(
        ["-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *argv],
        env={"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"},
    )
    assert job.returncode != 0 and "computed alone" not in job.stdout, job
    assert "LaunchError" in job.stderr and "mpicoll run -n 2" in job.stderr, job


def test_a_missing_mpi_library_is_reported_with_the_fix(tmp_path):
    check(
        """
        with raises(LaunchError, "pip install mpich"):
            mpicoll.init()
        """,
        ranks=None,
        env={"MPI4PY_LIBMPI": tmp_path / "libmpi.so"},
    )


def test_a_bad_environment_variable_is_named_before_mpi_starts():
    check(
        """
        durations = ["MPICOLL_TIMEOUT", "MPICOLL_WARN_AFTER", "MPICOLL_EXIT_TIMEOUT"]
        cases = [(name, text) for name in durations for text in ("soon", "0", "-1", "nan")]
        for name, text in [*cases, ("MPICOLL_TRANSPORT", "pigeon")]:
            os.environ[name] = text
            with raises(ValueError, name, text):
                mpicoll.init()
            del os.environ[name]
        assert "mpi4py.MPI" not in sys.modules

        os.environ.update(MPICOLL_TIMEOUT="12.5", MPICOLL_TRANSPORT="mpi")
        world = mpicoll.init()
        assert (world.timeout, world.transport) == (12.5, "mpi")
        """,
        ranks=None,
    )


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("no folder", "MPICOLL_SHM_DIR"),
        ("no room", "MPICOLL_SHM_DIR"),
    ],
)
def test_without_shared_memory_all_ranks_fall_back_with_one_warning(obstacle, reason, tmp_path):
    job = check(
        """
        import resource
        from mpi4py import MPI

        obstacle, reason = sys.argv[1:]
        if obstacle == "no room" and MPI.COMM_WORLD.rank == 2:
            # Reserving then fails as it does on a full file system, which only root could mount.
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))

        with raises(CollectiveError, "shm", reason):
            mpicoll.init(transport="shm")
        world = mpicoll.init()
        for group in (world, mpicoll.from_mpi(world.mpi_comm)):
            assert group.transport == "mpi"
            assert (group.allreduce(np.ones(LARGE)) == 3).all()
        """,
        obstacle,
        reason,
        ranks=3,
        env={"MPICOLL_SHM_DIR": tmp_path / "missing" if obstacle == "no folder" else tmp_path},
    )
    assert len(job.stderr.splitlines()) == 1 and reason in job.stderr, job
    assert list(tmp_path.iterdir()) == []


def test_insisting_on_shared_memory_across_nodes_is_an_error():
    job = check(
        """
        with raises(CollectiveError, "shm", "spans nodes"):
            mpicoll.init(transport="shm")
        assert mpicoll.init().transport == "mpi"
        """,
        ranks=(1, 1),
    )
    assert job.stderr == "", job


def test_a_launcher_that_is_not_mpis_is_refused_before_mpi_starts():
    check(
        """
        os.environ.update(RANK="0", WORLD_SIZE="4")
        with raises(LaunchError, "not MPI's", "mpicoll run -n 4"):
            mpicoll.init()
        os.environ.update(TORCHELASTIC_RUN_ID="none", SLURM_STEP_NUM_TASKS="1")
        with raises(LaunchError, "torchrun", "mpicoll run -n 4"):
            mpicoll.init()
        assert "mpi4py.MPI" not in sys.modules
        os.environ["WORLD_SIZE"] = "1"
        assert mpicoll.init().size == 1
        """,
        ranks=None,
    )


def test_a_job_may_set_torchs_variables_and_mpi4py_keeps_its_ways():
    check(
        """
        os.environ.update(RANK="0", WORLD_SIZE="2")
        assert mpicoll.init().size == 2
        from mpi4py import MPI

        assert MPI.Is_thread_main() and MPI.Query_thread() == MPI.THREAD_MULTIPLE
        with raises(MPI.Exception):
            MPI.COMM_WORLD.send(0, 7)
        """,
        ranks=2,
    )
