"""Each rank's share of the cores."""

import json
import os
from pathlib import Path

import pytest
from jobs import run_python

from mpicoll._launch import cores, mpiexec
from mpicoll._launch.sharing import share_cores

THREADS = "OMP_NUM_THREADS"
NODES = {"SLURM_JOB_ID": "1", "SLURM_JOB_CPUS_PER_NODE": "32(x2)"}


@pytest.fixture
def on_sixteen_cores(monkeypatch):
    monkeypatch.setattr(mpiexec, "mpi_library", lambda: mpiexec.MpiLibrary("Open MPI", "5", None))
    monkeypatch.setattr(mpiexec, "usable_cores", lambda: 16)
    monkeypatch.setattr(cores, "within_quota", lambda count: count)


@pytest.mark.usefixtures("on_sixteen_cores")
@pytest.mark.parametrize(
    ("ranks", "launcher", "args", "env", "threads"),
    [
        (3, "mpiexec", "", {}, "5"),
        (20, "mpiexec", "", {THREADS: ""}, "1"),
        (2, "mpiexec", "", {THREADS: "3"}, None),
        (2, "mpiexec", "--bind-to core", {}, None),
        (2, "mpiexec", "--bind-to socket", {}, "on the node"),
        (2, "mpiexec", "--host a,b", {}, "on the node"),
        (4, "mpiexec", "", NODES, "16"),
        (3, "srun", "", NODES, "16"),
        (4, "srun", "", {**NODES, "SLURM_CPUS_PER_TASK": "4"}, "4"),
        (32, "srun", "", {**NODES, "SLURM_CPUS_PER_TASK": "4"}, "2"),
        (4, "srun", "-c 3", {**NODES, "SLURM_CPUS_PER_TASK": "4"}, "3"),
    ],
)
def test_the_share(ranks, launcher, args, env, threads):
    share = share_cores(ranks, launcher, args.split(), env)
    assert ("on the node" if share.wrapper else share.settings.get(THREADS)) == threads


@pytest.mark.usefixtures("on_sixteen_cores")
@pytest.mark.parametrize(
    ("args", "env", "is_unbound"),
    [
        ("", {}, True),
        ("--map-by node", {}, True),
        ("--map-by slot:PE=2", {}, False),
        ("--bind-to core", {}, False),
        ("", {"OMPI_MCA_hwloc_base_binding_policy": "core"}, False),
    ],
)
def test_only_the_user_binds_ranks(args, env, is_unbound):
    options = share_cores(2, "mpiexec", args.split(), env).options
    assert options == (["--bind-to", "none"] if is_unbound else [])


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_a_containers_quota(tmp_path, line, files, expected):
    texts = {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}
    for name, text in texts.items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(f"{text}\n")
    assert cores.within_quota(8, tmp_path) == expected


@pytest.mark.each_mpi
@pytest.mark.parametrize("options", [[], ["--mpiexec-args=--bind-to none"]], ids=["here", "node"])
def test_real_ranks_get_their_share_and_all_the_cpus(tmp_path, options):
    (script := tmp_path / "report.py").write_text(
        "import os, mpicoll\n"
        "facts = int(os.environ['OMP_NUM_THREADS']), len(os.sched_getaffinity(0))\n"
        "if by_rank := mpicoll.init().gather_object(list(facts)): print(by_rank)\n"
    )
    job = run_python(["-m", "mpicoll", "run", "-n", 2, *options, script], env={THREADS: None})
    cpus = len(os.sched_getaffinity(0))
    assert job.returncode == 0, job
    assert json.loads(job.stdout) == [[cores.share(cpus, 2), cpus]] * 2


@pytest.mark.each_mpi
def test_the_doctor_reports_too_many_threads():
    command = ["-m", "mpicoll", "run", "-n", 2, "-m", "mpicoll", "doctor", "--json"]
    job = run_python(command, env={"OPENBLAS_NUM_THREADS": os.cpu_count() + 1})
    report = json.loads(job.stdout)
    (finding,) = (found for found in report["findings"] if found["topic"] == "BLAS threads")
    assert (report["version"], finding["status"]) == (1, "warning"), job
    assert "oversubscribed" in finding["detail"] and THREADS in finding["fix"]
