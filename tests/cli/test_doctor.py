"""`mpicoll doctor`, on set-ups that are well and on set-ups that are broken on purpose."""

import json
import os
import sys

import pytest
from jobs import TESTS, run_job, run_python

from mpicoll._cli import main
from mpicoll._cli.doctor import findings
from mpicoll._launch import mpiexec

pytest_plugins = ["slurm_cluster"]

DOCTOR = ["-m", "mpicoll", "doctor"]


def examine(*options, ranks=None, env=None):
    argv, env = [*DOCTOR, "--json", *options], {"MPICOLL_TRANSPORT": None, **(env or {})}
    return read(run_python(argv, env=env) if ranks is None else run_job(argv, ranks=ranks, env=env))


def read(job):
    assert "{" in job.stdout, job
    report, _ = json.JSONDecoder().raw_decode(job.stdout[job.stdout.index("{") :])
    assert (report["format"], report["version"]) == ("mpicoll-doctor", 1)
    assert (job.returncode == 0) == report["ok"] == (not having("problem", report)), job
    assert all(found["fix"] for found in report["findings"] if found["status"] != "ok"), job
    return report


def having(status, report):
    """By topic, the text of the findings with that status."""
    found = [finding for finding in report["findings"] if finding["status"] == status]
    return {finding["topic"]: f"{finding['detail']} / {finding['fix']}" for finding in found}


def importing_from(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


@pytest.mark.each_mpi
def test_alone_it_prints_a_table():
    job = run_python(DOCTOR, env={"MPICOLL_TRANSPORT": None})
    assert (job.returncode, job.stderr) == (0, ""), job
    for text in (
        mpiexec.mpi_library(),
        mpiexec.find_mpiexec(),
        "MULTIPLE",
        "/dev/shm",
        "0 problems",
    ):
        assert str(text) in job.stdout, job


@pytest.mark.parametrize(
    ("ranks", "nodes", "transport"), [(2, [0, 0], "shm"), ((2, 1), [0, 0, 2], "mpi")]
)
@pytest.mark.each_mpi
def test_under_a_launcher_it_reports_on_the_job(ranks, nodes, transport):
    report = examine(ranks=ranks)
    assert report["ok"] and "host arrays" in having("ok", report), report
    assert [rank["node"] for rank in report["ranks"]] == nodes
    assert report["transports"]["host"] == transport
    placement = report["placement"]
    assert placement["ranks_by_node"] == [nodes.count(node) for node in sorted(set(nodes))]
    assert placement["in_blocks"] and placement["shared_memory"]
    assert ("MPI joins the nodes" in having("ok", report)["placement"]) == (transport == "mpi")


@pytest.mark.parametrize(
    ("variable", "value", "topic", "phrase"),
    [
        ("MPI4PY_LIBMPI", "/absent/libmpi.so", "library", "pip install mpich"),
        ("MPICOLL_SHM_DIR", "/absent", "shared memory", "MPICOLL_SHM_DIR"),
        ("MPICOLL_TIMEOUT", "soon", "settings", "MPICOLL_TIMEOUT"),
        ("MPICOLL_MPIEXEC", "true", "launcher", "MPICOLL_MPIEXEC"),
    ],
)
def test_a_bad_variable_is_a_problem(variable, value, topic, phrase):
    problems = having("problem", examine(env={variable: value}))
    assert list(problems) == [topic] and phrase in problems[topic], problems


def test_a_wheel_that_hides_the_sites_mpi_is_a_problem(tmp_path):
    if not mpiexec.mpi_library().path.startswith(sys.prefix):
        pytest.skip("this MPI is not from a wheel")
    (tmp_path / "libmpi.so.99").touch()
    problem = having("problem", examine(env={"LD_LIBRARY_PATH": tmp_path}))["library"]
    assert str(tmp_path) in problem and "pip uninstall" in problem


def test_what_only_slows_a_job_is_a_warning(tmp_path):
    (tmp_path / "mpiexec").write_text("#!/bin/sh\necho another launcher")
    (tmp_path / "mpiexec").chmod(0o700)
    env = {"MPI4PY_RC_THREAD_LEVEL": "funneled", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    report = examine(env=env | importing_from(tmp_path))
    assert {"launcher", "threads"} <= set(having("warning", report)), report
    assert report["ok"]


@pytest.mark.each_mpi
def test_it_survives_an_mpi_that_aborts_at_start_up():
    env = {"UCX_TLS": "absent", "FI_PROVIDER": "absent", "OMPI_MCA_pml": "absent"}
    report = examine(env=env | {"I_MPI_FABRICS": "ofi"})
    assert "It said" in having("problem", report)["start-up"], report
    assert str(mpiexec.mpi_library()) in having("ok", report)["library"]


def test_it_survives_a_hang(tmp_path):
    (tmp_path / "cupy.py").write_text("import time; time.sleep(600)")
    report = examine("--timeout", 2, env=importing_from(tmp_path))
    assert any("no answer within 2 s" in text for text in having("problem", report).values())


@pytest.mark.parametrize("plugin", ["none", "pmi2", "pmix"])
@pytest.mark.each_mpi
def test_under_srun_a_wrong_plugin_is_a_problem(slurm, plugin):
    right = "pmix" if mpiexec.mpi_library().has_pmix else "pmi2"
    srun = ["srun", f"--mpi={plugin}", "--nodes=2", "--kill-on-bad-exit"]
    problems = having("problem", read(slurm.run([*srun, "python", *DOCTOR, "--json"])))
    if plugin == right:
        assert not problems
    else:
        assert f"srun --mpi={right}" in problems["start-up"]


@pytest.mark.parametrize(("devices", "transport"), [(2, "nccl"), (1, "mpi")])
def test_on_the_gpu_double_it_tries_nccl(devices, transport):
    env = importing_from(TESTS / "gpu" / "double") | {"CUPY_DOUBLE_DEVICES": devices}
    report = examine(ranks=2, env=env)
    assert report["transports"]["gpu"] == transport, report
    assert [gpu["device"] for gpu in report["gpus"]] == [0, devices - 1]
    assert "NCCL 2." in having("ok", report)["GPU libraries"]
    assert "CUDA-aware MPI" in having("ok", report)
    assert ("share the GPU" in having("problem", report).get("GPU arrays", "")) == (devices == 1)


def test_ranks_that_differ_and_a_small_shm_are_problems():
    common = {"host": "n1", "node": 0, "node_cores": 1, "thread_level": "MULTIPLE"}
    common |= {"native_module": True, "shm_folder": "/dev/shm", "shm_free_bytes": 64 << 20}
    ranks = [common | {"rank": n, "versions": {"NumPy": f"2.{n // 3}"}} for n in range(4)]
    transport = {"name": "shm", "obstacle": None, "is_required": False, "is_right": False}
    found = {f.topic: f for f in findings.of_hosts(ranks, transport) if f.status != "ok"}
    assert set(found) == {"ranks", "versions", "shared memory", "host arrays"}
    assert found["versions"].detail == "ranks 0-2: NumPy 2.0; rank 3: NumPy 2.1"


@pytest.mark.parametrize("library", ["MVAPICH 2.3.7", "MPICH 5.0"])
def test_a_low_thread_level_on_mvapich_names_its_binding(library):
    rank = {"host": "n1", "node": 0, "node_cores": 1, "thread_level": "SINGLE"}
    rank |= {"shm_folder": "/dev/shm", "shm_free_bytes": 64 << 20, "versions": {"MPI": library}}
    transport = {"name": "shm", "obstacle": None, "is_required": False, "is_right": True}
    (found,) = (f for f in findings.of_hosts([rank], transport) if f.status != "ok")
    assert ("MV2_ENABLE_AFFINITY=0" in found.fix) == library.startswith("MVAPICH")


@pytest.mark.parametrize("text", ["0", "nan", "inf", "soon"])
def test_a_bad_timeout_is_explained(capsys, text):
    with pytest.raises(SystemExit):
        main(["doctor", "--timeout", text])
    assert "seconds above 0" in capsys.readouterr().err


def test_help_does_not_load_mpi():
    job = run_python(["-X", "importtime", *DOCTOR, "--help"])
    assert "--json" in job.stdout and "mpi4py" not in job.stderr, job
