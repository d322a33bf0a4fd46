"""`mpicoll run` inside a Slurm allocation: on a real Slurm, and with a stand-in for srun."""

import re
import shlex
import signal
import sys

import pytest
from jobs import run_python

from mpicoll._cli import main
from mpicoll._launch import intel_pmi, mpiexec, srun
from mpicoll._launch.mpiexec import MpiLibrary

pytestmark = pytest.mark.each_mpi

pytest_plugins = ["slurm_cluster"]

RUN = ["python", "-m", "mpicoll", "run"]
SALLOC = ["salloc", "--quiet", "--nodes=2", "--ntasks-per-node=2"]

REPORT = """
import os, sys, mpicoll
world = mpicoll.init()
hosts = world.allgather_object(os.uname().nodename)
if world.rank == 0:
    is_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    print("srun" if is_task else "mpiexec", *hosts, sys.argv[1:])
"""


@pytest.fixture
def program(tmp_path):
    def write(source):
        (tmp_path / "program.py").write_text(source)
        return tmp_path / "program.py"

    return write


@pytest.mark.parametrize(
    ("around", "options", "expected"),
    [
        ([], [], "srun n1 n1 n2 n2"),
        ([], ["-n", 1], "srun n1"),
        ([], ["-n", 5], "srun n1 n1 n1 n2 n2"),
        ([], ["--srun-args=--distribution=cyclic"], "srun n1 n2 n1 n2"),
        ([], ["--launcher", "mpiexec"], "mpiexec n1 n1 n2 n2"),
        (["srun", "--ntasks=1", "--nodes=1"], ["-n", 4], "srun n1 n1 n2 n2"),
    ],
    ids=["all tasks", "fewer", "more", "srun-args", "mpiexec", "inside a step"],
)
def test_ranks_form_one_world_in_the_allocation(slurm, program, around, options, expected):
    command = shlex.join(map(str, [*RUN, *options, program(REPORT), ":", "-n"]))
    job = slurm.run([*SALLOC, *around, "sh", "-c", command])
    assert (job.returncode, job.stdout) == (0, f"{expected} [':', '-n']\n"), job


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_second_program_in_one_step_runs_or_gets_the_remedy(slurm, program, tasks):
    plugin = srun.fitting_plugins(mpiexec.mpi_library(), {})[0]
    script = program("import mpicoll\nprint(f'<{mpicoll.init().allreduce(1)}>')")
    shell = ["sh", "-c", f"python {script} && python {script}"]
    job = slurm.run(["srun", f"--ntasks={tasks}", f"--mpi={plugin}", *shell])
    if tasks > 1 and plugin == "pmi2":
        assert job.stdout.count("<2>") == 2 and job.stderr.count("srun or mpicoll run of") == 2, job
    else:
        assert job.returncode == 0 and job.stdout.count(f"<{tasks}>") == 2 * tasks, job


def test_a_task_that_never_comes_ends_the_users_own_srun(slurm, program):
    source = """if True:
        import os, time, mpicoll
        if os.environ["SLURM_PROCID"] == "1":
            print("still loading")
            open("printed", "w").close()
            time.sleep(600)
        while not os.path.exists("printed"):
            time.sleep(0.01)
        mpicoll.init(timeout=1)
    """
    plugin = srun.fitting_plugins(mpiexec.mpi_library(), {})[0]
    command = ["srun", "--nodes=1", "--ntasks=2", f"--mpi={plugin}", "python", program(source)]
    job = slurm.run(command, env={"PYTHONUNBUFFERED": None})
    assert job.returncode != 0 and "rank 1 did not arrive" in job.stderr, job
    assert "still loading" in job.stdout, job


def test_a_program_that_a_task_starts_is_a_world_of_one(slurm, program):
    source = """if True:
        import subprocess, sys, mpicoll
        world = mpicoll.init()
        if world.size > 1 and world.rank == 0:
            subprocess.check_call([sys.executable, __file__])
        print(f"<{world.allreduce(1)}>")
    """
    job = slurm.run([*SALLOC, *RUN, "-n", 2, program(source)])
    assert (job.returncode, job.stdout.count("<1>"), job.stdout.count("<2>")) == (0, 1, 2), job


def test_one_failing_task_ends_the_step(slurm, program):
    source = (
        "import os, time\nos._exit(7) if os.environ['SLURM_PROCID'] == '3' else time.sleep(600)"
    )
    assert slurm.run([*SALLOC, *RUN, program(source)]).returncode != 0


@pytest.mark.parametrize("resilient", [[], ["--resilient"]], ids=["plain", "resilient"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_ranks_get_the_signal_that_ends_the_job(slurm, program, number, resilient):
    source = """if True:
        import os, signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [int(sys.argv[1])])
        open("ready" + os.environ["SLURM_PROCID"], "w").close()
        signal.sigwait([int(sys.argv[1])])
        os.write(1, b"saved\\n")
    """
    shell = f"""
        (until [ -e ready0 -a -e ready1 ]; do sleep 0.05; done; kill -{int(number)} $$) &
        exec {" ".join([*RUN, *resilient])} -n 2 {program(source)} {int(number)}
    """
    job = slurm.run([*SALLOC, "sh", "-c", shell])
    assert (job.returncode, job.stdout) == (128 + number, "saved\n" * 2), job


def test_a_resilient_job_outlives_a_killed_and_a_stopped_rank(slurm, program, tmp_path):
    source = """if True:
        import os, signal, mpicoll
        world = mpicoll.init()
        world.barrier()
        if world.rank in (0, 3):
            os.kill(os.getpid(), signal.SIGSTOP if world.rank else signal.SIGKILL)
        world.timeout = 3
        try:
            world.barrier()
        except mpicoll.CollectiveError:
            os.write(1, b"%d\\n" % world.shrink().allreduce(world.rank))
    """
    job = slurm.run([*SALLOC, *RUN, "--resilient", program(source)], env={"SLURM_WAIT": 1})
    assert (job.returncode, job.stdout) == (0, "3\n3\n"), job
    assert "rank 0 was killed" in job.stderr and "srun: error" not in job.stderr, job
    assert list(tmp_path.glob(".mpicoll*")) == []


def test_one_task_runs_under_any_plugin(slurm, program):
    job = slurm.run(["srun", "--mpi=pmix", "--ntasks=1", "python", program(REPORT)])
    assert (job.returncode, job.stdout) == (0, "srun n1 []\n"), job


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Pretends an allocation of 3 tasks, whose srun lists the given text as its plugins."""

    def offer(listing):
        (tmp_path / "srun").write_text(f"#!/bin/sh\nprintf '{listing}' >&2")
        (tmp_path / "srun").chmod(0o700)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.setenv("SLURM_JOB_ID", "1")
        monkeypatch.setenv("SLURM_NTASKS", "3")
        return {"PATH": str(tmp_path)}

    return offer


@pytest.mark.parametrize(
    ("vendor", "has_pmix", "listing", "expected"),
    [
        ("MPICH", False, "none pmix pmi2", "pmi2"),
        ("MPICH", True, "none pmix pmi2", "pmix"),
        ("Open MPI", False, r"srun: pmi2\nsrun: pmix_v3\nsrun: pmix_v4", "pmix_v4"),
        ("Open MPI", True, r"\tpmix\nspecific pmix plugin versions available: pmix_v4", "pmix"),
        ("Intel MPI", False, "cray_shasta pmix pmi2", "pmi2"),
        ("Cray MPICH", False, "cray_shasta pmix pmi2", "cray_shasta"),
    ],
)
def test_the_plugin_fits_the_library(offer, vendor, has_pmix, listing, expected):
    assert srun.choose_plugin(MpiLibrary(vendor, "5", None, has_pmix), offer(listing)) == expected


SEVERAL = "none pmi2 pmix pmix_v3 pmix_v4"
OPEN_MPI_4 = MpiLibrary("Open MPI", "4.1", None, has_pmi=True)
OPEN_MPI_5 = MpiLibrary("Open MPI", "5.0", None, has_pmix=True)
INTEL = MpiLibrary("Intel MPI", "2021.19", None)


@pytest.mark.parametrize(
    ("library", "listing", "default", "env", "expected"),
    [
        (OPEN_MPI_5, SEVERAL, "pmix_v4", {"SLURM_MPI_TYPE": "pmix_v3"}, "pmix_v3"),
        (OPEN_MPI_5, SEVERAL, "pmix_v3", {"SLURM_MPI_TYPE": "none"}, "pmix_v3"),
        (OPEN_MPI_5, SEVERAL, "pmi2", {"SLURM_MPI_TYPE": "pmi2"}, "pmix"),
        (OPEN_MPI_5, SEVERAL, "none", {"SLURM_MPI_TYPE": "pmix_v2"}, "pmix"),
        (OPEN_MPI_4, SEVERAL, "none", {}, "pmix"),
        (OPEN_MPI_4, SEVERAL, "pmi2", {}, "pmi2"),
        (OPEN_MPI_4, "none pmi2", "none", {}, "pmi2"),
        (INTEL, SEVERAL, "pmix", {"I_MPI_PMI_LIBRARY": "/opt/pmix/libpmi2.so"}, "pmi2"),
        (INTEL, SEVERAL, "pmi2", {"I_MPI_PMI_LIBRARY": "/opt/pmi2/libpmix.so.2"}, "pmix"),
        (INTEL, SEVERAL, "none", {"I_MPI_PMI": "pmix"}, "pmix"),
        (INTEL, SEVERAL, "none", {"I_MPI_PMI_LIBRARY": "libpmi.so"}, "pmi2"),
    ],
)
def test_a_plugin_that_the_user_or_the_site_chose_is_kept_if_it_fits(
    offer, tmp_path, library, listing, default, env, expected
):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho 'MpiDefault    = {default}'")
    (tmp_path / "scontrol").chmod(0o700)
    assert srun.choose_plugin(library, offer(listing) | env) == expected


def test_a_libpmi2_from_pmix_needs_pmix(tmp_path):
    (tmp_path / "libpmi2.so").write_bytes(b"\0PMI2_Init\0PMIx_Init\0")
    env = {"I_MPI_PMI_LIBRARY": str(tmp_path / "libpmi2.so")}
    assert srun.fitting_plugins(INTEL, env) == ("pmix",)


@pytest.mark.parametrize(("component", "has_pmi"), [("s1", True), ("s2", True), ("ext3x", False)])
def test_an_open_mpi_that_was_built_with_pmi_is_known(tmp_path, component, has_pmi):
    (tmp_path / "openmpi").mkdir()
    (tmp_path / f"openmpi/mca_pmix_{component}.so").touch()
    assert mpiexec._has_slurms_pmi(str(tmp_path / "libmpi.so.40")) == has_pmi


def test_a_version_of_pmix_in_the_variable_starts_the_job(slurm, program):
    version = re.search(r"pmix_v\d+", str(slurm.run(["srun", "--mpi=list"])))[0]
    source = """if True:
        import os, mpicoll
        print(mpicoll.init().size, os.environ["SLURM_MPI_TYPE"])
    """
    job = slurm.run([*SALLOC, *RUN, "-n", 2, program(source)], env={"SLURM_MPI_TYPE": version})
    used = version if mpiexec.mpi_library().has_pmix else "pmi2"
    assert (job.returncode, job.stdout) == (0, f"2 {used}\n" * 2), job


def test_intel_mpi_refuses_a_plugin_that_its_client_cannot_reach(slurm, program):
    source = """if True:
        import mpicoll
        from mpicoll._launch import mpiexec
        mpiexec.mpi_library = lambda: mpiexec.MpiLibrary("Intel MPI", "2021.19", None)
        mpicoll.init()
    """
    command = ["srun", "--nodes=2", "--mpi=pmi2", "python", program(source)]
    job = slurm.run(command, env={"I_MPI_PMI_LIBRARY": "libpmix.so"})
    assert job.returncode != 0 and "LaunchError" in job.stderr, job
    assert "srun --mpi=pmix" in job.stderr and "I_MPI_PMI_LIBRARY" in job.stderr, job


@pytest.mark.parametrize(
    ("launcher", "is_hidden"),
    [(None, True), ("PMIX_RANK", True), ("PMI_RANK", False), ("MPI_LOCALRANKID", False)],
)
def test_intel_mpi_starts_without_a_client_that_nobody_serves(monkeypatch, launcher, is_hidden):
    env = {"I_MPI_PMI_LIBRARY": "libpmi2.so"} | ({launcher: "0"} if launcher else {})
    monkeypatch.setattr(intel_pmi.os, "environ", env)
    with intel_pmi.without_unserved_client():
        assert ("I_MPI_PMI_LIBRARY" not in env) == is_hidden
    assert env["I_MPI_PMI_LIBRARY"] == "libpmi2.so"


def test_with_no_fitting_plugin_mpiexec_is_used_unless_srun_was_asked_for(offer, capsys, caplog):
    offer("none")
    assert main(["run", "--dry-run", "-m", "this"]) == 0
    line = capsys.readouterr().out
    assert str(mpiexec.find_mpiexec()) in line and f" -n 3 {sys.executable} " in line
    assert "using mpiexec" in caplog.text and "--mpi=list shows none" in caplog.text
    assert main(["run", "--dry-run", "--launcher=srun", "-m", "this"]) == 1
    assert "needs srun --mpi=pmi" in capsys.readouterr().err


@pytest.mark.parametrize("by_variable", [False, True])
def test_choosing_an_mpiexec_or_its_arguments_means_mpiexec(
    offer, capsys, monkeypatch, by_variable
):
    offer("pmi2 pmix")
    if by_variable:
        monkeypatch.setenv("MPICOLL_MPIEXEC", str(mpiexec.find_mpiexec()))
    options = [] if by_variable else ["--mpiexec-args=-v"]
    assert main(["run", "--dry-run", *options, "-m", "this"]) == 0
    assert str(mpiexec.find_mpiexec()) in capsys.readouterr().out


@pytest.mark.parametrize("other", ["--launcher=mpiexec", "--mpiexec-args=-v"])
def test_two_launchers_at_once_are_refused(capsys, other):
    with pytest.raises(SystemExit):
        main(["run", "-n", "2", "--srun-args=-v", other, "-m", "this"])
    assert "different launchers" in capsys.readouterr().err


def test_mpich_refuses_a_pmix_launcher_before_it_starts():
    library = mpiexec.mpi_library()
    if library.vendor != mpiexec.MPICH or library.has_pmix:
        pytest.skip("needs an MPICH that was built without PMIx")
    env = {"PMIX_RANK": 0, "PMIX_NAMESPACE": "job", "SLURM_STEP_NUM_TASKS": 2}
    job = run_python(["-c", "import mpicoll; mpicoll.init()"], env=env)
    assert "LaunchError" in job.stderr and "srun --mpi=pmi2" in job.stderr, job
