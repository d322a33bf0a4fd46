import json
import os

import pytest
from jobs import TESTS, run_job, run_python, run_script

from mpicoll.cli import main

QUICK = ["-n", "2", "-w", "1"]
WITH_DOUBLE = os.pathsep.join([str(TESTS / "gpu/double"), os.environ.get("PYTHONPATH", "")])


def test_alone_it_starts_ranks_and_writes_table_json_and_plot(tmp_path):
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    job = run_python(["-m", "mpicoll", "bench", "--compare", "--per-rank", "8,64K", *QUICK, *files])
    assert job.returncode == 0, job
    for heading in ("size", "time", "algbw", "busbw", "#wrong", "local", "mpi4py", "speed-up"):
        assert heading in job.stdout
    assert "[16/16]" in job.stderr
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["format"], document["version"]) == ("mpicoll-bench", 1)
    assert document["setting"]["ranks"] == 2
    assert len(document["results"]) == 16
    for row in document["results"]:
        assert row["wrong"] == 0
        assert row["speedup"] == pytest.approx(row["baseline_us"] / row["time_us"])
        assert row["algbw"] == pytest.approx(row["size"] / row["time_us"] / 1e3)


def test_sizes_and_bus_factors_are_those_of_nccl_tests():
    names = ["all_reduce", "allgather", "broadcast", "scan"]
    options = ["-b", "96", "-e", "1536", "-f", "4", "-d", "double", "-o", "avg", "-r", "2"]
    job = run_job(
        ["-m", "mpicoll", "bench", *names, *options, *QUICK, "--in-place", "--json"], ranks=3
    )
    assert job.returncode == 0, job
    rows = json.loads(job.stdout)["results"]
    assert [row["size"] for row in rows] == [96, 384, 1536] * 4
    assert [row["count"] for row in rows[::3]] == [12, 4, 12, 12]
    assert [row["busbw"] / row["algbw"] for row in rows[::3]] == pytest.approx([4 / 3, 2 / 3, 1, 1])
    assert [row["wrong"] for row in rows] == [0] * 12


def test_wrong_values_are_counted_and_fail_the_run():
    job = run_script(
        """
        import sys, mpicoll, mpicoll.cli
        allgather = mpicoll.Group.allgather
        def swapped(group, x, *, out):
            out[:] = allgather(group, x)[::-1]
        mpicoll.Group.allgather = swapped
        sys.exit(mpicoll.cli.main(["bench", "allgather", "--per-rank", "40", "-n", "1"]))
        """,
        ranks=2,
    )
    assert job.returncode == 1, job
    assert "40 FAILED" in job.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", "8X"], "such as 8, 64K"),
        (["-b", "1M", "-e", "1K"], "above"),
        (["-f", "1"], "from 2"),
        (["-b", "8", "--per-rank", "8"], "not both"),
        (["nonsense"], "expected one of"),
        (["--json", "allreduce"], "collectives first"),
        (["--plot", "out.txt"], ".png"),
        (["--json", "no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_flags_are_refused_before_the_run(arguments, message, capsys):
    with pytest.raises(SystemExit) as caught:
        main(["bench", *arguments])
    assert caught.value.code == 2
    assert message in capsys.readouterr().err


def test_on_the_gpu_double_beside_raw_nccl():
    options = ["--device", "cuda", "--compare", "--per-rank", "64K", *QUICK, "--json"]
    job = run_job(["-m", "mpicoll", "bench", *options], ranks=2, env={"PYTHONPATH": WITH_DOUBLE})
    assert job.returncode == 0, job
    assert "violation" not in job.stderr
    document = json.loads(job.stdout)
    assert (document["setting"]["transport"], document["setting"]["baseline"]) == ("nccl", "NCCL")
    assert [(row["wrong"], row["baseline_us"] > 0) for row in document["results"]] == [
        (0, True)
    ] * 8


def test_cuda_without_a_gpu_says_so():
    env = {"PYTHONPATH": WITH_DOUBLE, "CUPY_DOUBLE_DRIVER_1": "0"}
    job = run_job(["-m", "mpicoll", "bench", "--device", "cuda"], ranks=2, env=env)
    assert job.returncode == 2, job
    assert "which rank 1 cannot find" in job.stderr


def test_a_bad_root_is_reported_once():
    job = run_job(["-m", "mpicoll", "bench", "-r", "2"], ranks=2)
    assert job.returncode == 2, job
    assert job.stderr.count("-r must be a rank") == 1
