"""The CPU script, and other ways to launch, on a real Slurm."""

import shutil

import pytest
from batch_scripts import (
    EXAMPLES,
    SCRIPTS,
    THREE_AND_ONE,
    is_open_mpi,
    mpiexec_line,
    reported,
    write_program,
)

pytest_plugins = ["slurm_cluster"]

PLACEMENT = """
import numpy as np

world = mpicoll.init()
assert (world.allreduce(np.full(1 << 18, world.rank)) == sum(range(world.size))).all()
report(
    node=os.uname().nodename,
    local_rank=world.local_rank,
    local_size=world.local_size,
    arguments=sys.argv[1:],
    plugin=os.environ.get("SLURM_MPI_TYPE"),
    cpus=[os.environ.get("SLURM_CPUS_PER_TASK"), os.environ.get("OMP_NUM_THREADS")],
    cpus_on_node=os.environ["SLURM_CPUS_ON_NODE"],
)
"""


def assert_placed(facts, counts):
    assert facts["node"] == ["n1"] * counts[0] + ["n2"] * counts[1]
    assert facts["local_rank"] == [rank for count in counts for rank in range(count)]
    assert facts["local_size"] == [count for count in counts for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "counts"), [([], (2, 2)), (THREE_AND_ONE.split(), (3, 1))], ids=["2+2", "3+1"]
)
@pytest.mark.each_mpi
def test_the_cpu_script_runs_a_program_with_its_arguments(slurm, options, counts):
    program = write_program(slurm, PLACEMENT, "my program.py")
    arguments = ["two words", "", "-n", "*", "$HOME"]
    facts = reported(slurm.submit(*options, SCRIPTS / "cpu.sbatch", program, *arguments).wait())
    assert_placed(facts, counts)
    assert facts["arguments"] == [arguments] * 4
    assert facts["plugin"][0].startswith("pmix" if is_open_mpi() else "pmi2")


def test_a_copy_of_the_cpu_script_runs_a_module_with_cpus_for_threads(slurm):
    write_program(slurm, PLACEMENT)
    script = shutil.copy(SCRIPTS / "cpu.sbatch", slurm.workdir)
    job = slurm.submit("--cpus-per-task=2", script, "-m", "program", env={"OMP_NUM_THREADS": None})
    facts = reported(job.wait())
    assert facts["cpus"] == [["2", "2"]] * 4
    assert facts["cpus_on_node"] == ["4"] * 4


@pytest.mark.parametrize("script", ["cpu", "gpu", "preemptible"])
def test_a_script_without_a_program_says_so(slurm, script):
    job = slurm.submit(SCRIPTS / f"{script}.sbatch").wait()
    assert job.returncode != 0 and f"sbatch {script}.sbatch program.py" in job.stdout, job


@pytest.mark.parametrize("script", ["cpu", "preemptible"])
def test_a_rank_that_raises_fails_the_job(slurm, script):
    source = """
        mpicoll.watch_signals()
        world = mpicoll.init()
        if world.rank == 3:
            raise KeyError("lost")
        import time; time.sleep(3600)
    """
    batch = slurm.submit(SCRIPTS / f"{script}.sbatch", write_program(slurm, source))
    job = batch.wait()
    assert job.returncode != 0 and "[rank 3] KeyError: 'lost'" in job.stdout, job
    assert batch.describe()["Restarts"] == "0"


@pytest.mark.each_mpi
def test_mpi_starts_whatever_the_heap_holds(slurm):
    # Over UCX, MPICH 5.0 aborts on this.
    source = """
        data = [os.urandom(2000) for _ in range(20000)]
        del data[::2]
        report(size=mpicoll.init().size)
    """
    job = slurm.submit(SCRIPTS / "cpu.sbatch", write_program(slurm, source)).wait()
    assert reported(job) == {"size": [4] * 4}


@pytest.mark.each_mpi
def test_a_resilient_job_loses_a_rank_and_completes(slurm):
    program = [EXAMPLES / "resilient_sgd.py", "--steps=10", "--at=5"]
    job = slurm.submit(SCRIPTS / "cpu.sbatch", "--resilient", *program).wait()
    assert job.returncode == 0 and "10 steps, 3 of 4 ranks left" in job.stdout, job


@pytest.mark.parametrize(
    ("tasks", "counts"), [("--ntasks-per-node=2", (2, 2)), ("--ntasks=4", (3, 1))]
)
@pytest.mark.each_mpi
def test_mpiexec_inside_sbatch(slurm, tasks, counts):
    script = mpiexec_line(write_program(slurm, PLACEMENT))
    job = slurm.submit_shell(script, "--nodes=2", tasks).wait()
    assert_placed(reported(job), counts)


def test_plain_python_in_a_batch_script_is_one_rank(slurm):
    program = write_program(slurm, "report(size=mpicoll.init().size)")
    job = slurm.submit_shell(f"python {program}", "--ntasks=4").wait()
    assert reported(job) == {"size": [1]}


@pytest.mark.parametrize("wrong", ["none", "the other MPI's"])
@pytest.mark.each_mpi
def test_a_wrong_plugin_is_a_launch_error_that_names_the_right_one(slurm, wrong):
    right, other = ("pmix", "pmi2") if is_open_mpi() else ("pmi2", "pmix")
    source = """
        try:
            mpicoll.init()
        except mpicoll.LaunchError as error:
            sys.stdout.write(f"LaunchError: {error}\\n")
    """
    plugin = "none" if wrong == "none" else other
    job = slurm.run(
        ["srun", "--nodes=2", f"--mpi={plugin}", "python", write_program(slurm, source)]
    )
    errors = [line for line in job.stdout.splitlines() if line.startswith("LaunchError")]
    assert len(errors) == 2 and all(f"--mpi={right}" in error for error in errors), job
