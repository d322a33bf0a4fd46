import argparse
import importlib.util
import json
import os
from statistics import geometric_mean

import pytest
from jobs import TESTS, run_job, run_python, run_script

from mpicoll._cli import main
from mpicoll._cli.bench import report
from mpicoll._cli.bench.cases import CASES

QUICK = ["-n", "2", "-w", "1"]
WITH_DOUBLE = os.pathsep.join([str(TESTS / "gpu/double"), os.environ.get("PYTHONPATH", "")])
STORED = TESTS / "cli/bench_version_1.json"  # written by mpicoll 0.1.0, which had no gloo
SIZED = ["iallreduce", "ibroadcast", "allgatherv", "gatherv", "scatterv", "alltoallv"]
SIZED += ["sendrecv", "pingpong", "faces"]
UNSIZED = ["barrier", "broadcast_object", "allgather_object", "column"]
HALOS = ["halo_128", "halo_1024", "halo_64_cubed"]
BLOCKS = ["redistribute_64", "redistribute_2048", "exchange_100", "exchange_100000"]
PROGRAMS = ["jacobi", "sample_sort"]
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def test_alone_it_starts_ranks_and_writes_table_json_and_plot(tmp_path):
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    options = ["--compare", "--no-gloo", "--per-rank", "8,64K", *QUICK]
    job = run_python(["-m", "mpicoll", "bench", *options, *files])
    assert job.returncode == 0, job
    for heading in ("size", "time", "algbw", "busbw", "#wrong", "local", "mpi4py", "speed-up"):
        assert heading in job.stdout
    assert "[47/47]" in job.stderr
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["format"], document["version"]) == ("mpicoll-bench", 1)
    assert document["setting"]["ranks"] == 2
    for row in document["results"]:
        assert (row["wrong"], row["baseline_wrong"]) == (0, 0)
        assert row["speedup"] == pytest.approx(row["baseline_us"] / row["time_us"])
        if row["collective"] not in UNSIZED + HALOS + BLOCKS + PROGRAMS:
            assert row["algbw"] == pytest.approx(row["size"] / row["time_us"] / 1e3)
        assert row["gloo_us"] is None

    for word, cells in {"fixed": 16, "other": 22, "halos": 3, "blocks": 4, "programs": 2}.items():
        rows = [row for row in document["results"] if row["set"] == word]
        summary, worst = document["sets"][word], min(rows, key=lambda row: row["speedup"])
        assert len(rows) == summary["cells"] == cells
        mean = geometric_mean(row["speedup"] for row in rows)
        assert summary["geometric_mean_speedup"] == pytest.approx(mean)
        assert summary["worst"] == {f: worst[f] for f in ("collective", "piece_bytes", "speedup")}
        line = f"{word:8}: geometric mean {mean:.2f}, least {worst['speedup']:.2f}"
        assert f"{line} ({worst['collective']}, " in job.stdout
    assert document["geometric_mean_speedup"] == document["sets"]["fixed"]["geometric_mean_speedup"]


@pytest.mark.parametrize(("ranks", "root"), [(1, "0"), ((2, 1), "1")])
def test_other_calls_and_programs_are_right_on_one_rank_and_across_nodes(ranks, root):
    options = ["--compare", "--per-rank", "64K", "-n", "1", "-w", "0", "-d", "int64", "-o", "max"]
    job = run_job(
        ["-m", "mpicoll", "bench", "other", "blocks", "programs", *options, "-r", root, "--json"],
        ranks=ranks,
        timeout=120,
    )
    assert job.returncode == 0, job
    document = json.loads(job.stdout)
    names = [
        name for name in SIZED + UNSIZED + BLOCKS + PROGRAMS if (name, ranks) != ("pingpong", 1)
    ]
    rows = [(row["collective"], row["wrong"], row["baseline_wrong"]) for row in document["results"]]
    assert rows == [(name, 0, 0) for name in names]
    setting = document["setting"]
    assert (setting["nodes"], setting["placement"]) == (1 if ranks == 1 else 2, "blocks")
    assert document["geometric_mean_speedup"] is None


def test_each_set_has_its_default_sizes():
    assert CASES["allreduce"].default_sizes() == [8, 1 << 10, 1 << 16, 1 << 20, 1 << 24]
    assert CASES["faces"].default_sizes() == [8, 1 << 10, 1 << 16, 1 << 20]


def test_a_stored_file_of_version_1_opens_whole(tmp_path, capsys):
    stored = json.loads(STORED.read_text())
    files = {"json": str(tmp_path / "again.json"), "plot": str(tmp_path / "again.png")}
    options = argparse.Namespace(compare=True, check=1, on_terminal=False, **files)
    results = report.Results(stored["setting"], len(stored["results"]), options, speaks=True)
    for row in stored["results"]:
        results.add(report.Row(**row))
    assert results.finish() == 0
    assert "gloo" not in capsys.readouterr().out
    again = json.loads((tmp_path / "again.json").read_text())
    added = {"gloo_us": None, "torch_us": None, "set": "fixed", "baseline_wrong": None}
    for field, value in added.items():
        assert [row.pop(field) for row in again["results"]] == [value] * 4
    assert list(again.pop("sets")) == ["fixed"]
    assert again == stored


@needs_torch
def test_gloo_is_compared_and_the_json_keeps_all_of_version_1(tmp_path):
    names = ["allreduce", "gather", "reduce", "reduce_scatter", "broadcast", "scatter"]
    names += ["allgather", "alltoall", "scan"]
    options = ["--compare", "--per-rank", "8,1K", *QUICK, "--json", tmp_path / "out.json"]
    job = run_job(
        ["-m", "mpicoll", "bench", *names, *options, "-r", "1"],
        ranks=(1, 1),
        env={"GLOO_SOCKET_IFNAME": "lo"},
        timeout=120,
    )
    assert job.returncode == 0, job
    assert " gloo " in job.stdout, job
    document, stored = (json.loads(path.read_text()) for path in (tmp_path / "out.json", STORED))
    assert [bool(row["gloo_us"]) for row in document["results"]] == [True] * 16 + [False] * 2

    def types(part):
        return {(name, type(value)) for name, value in part.items()}

    assert (document["format"], document["version"]) == (stored["format"], stored["version"])
    assert types(document) == types(stored) | {("sets", dict)}
    added = {("torch", str), ("placement", str), ("single_copy", bool)}
    assert types(document["setting"]) == types(stored["setting"]) | added
    for row, old in zip(document["results"], stored["results"], strict=False):
        assert types(row) == types(old) | {
            ("gloo_us", float),
            ("torch_us", type(None)),
            ("set", str),
            ("baseline_wrong", int),
        }
        assert row["speedup"] == pytest.approx(row["baseline_us"] / row["time_us"])


@needs_torch
def test_gloo_gives_the_right_answers_or_is_left_out_with_the_reason():
    job = run_script(
        """
        import os, sys
        import numpy as np
        import mpicoll, mpicoll._cli
        from mpicoll._cli.bench.cases import COLLECTIVES, SETS
        from mpicoll._cli.bench.gloo import Gloo

        world = mpicoll.init()
        gloo = Gloo(world)
        for collective in map(COLLECTIVES.get, SETS["fixed"]):
            def input_of(rank):
                values = np.arange(6.0).reshape(2, 3) + 10 * rank + 1
                return values if collective.stacked_input else values[0]

            x, out = input_of(world.rank), np.zeros((2, 3) if collective.stacked_output else 3)
            gloo.bind(collective, "prod", 1, [(x, out)])()
            expected = collective.expected(input_of, world.rank, 2, "prod", 1)
            result = x if collective.name in ("allreduce", "reduce", "broadcast") else out
            assert expected is None or (result == expected).all(), collective

        if world.rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        sys.exit(mpicoll._cli.main("bench allreduce --compare --per-rank 8 -n 1".split()))
        """,
        ranks=2,
        timeout=120,
    )
    assert job.returncode == 0, job
    assert job.stderr.count("gloo is left out: on rank 1,") == 1, job
    assert "speed-up" in job.stdout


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
        import sys, mpicoll, mpicoll._cli
        allgather = mpicoll.Group.allgather
        def swapped(group, x, *, out):
            out[:] = allgather(group, x)[::-1]
        mpicoll.Group.allgather = swapped
        sys.exit(mpicoll._cli.main(["bench", "allgather", "--per-rank", "40", "-n", "1"]))
        """,
        ranks=2,
    )
    assert job.returncode == 1, job
    assert "40 FAILED" in job.stdout


def test_every_cell_notices_either_side_doing_nothing(tmp_path):
    job = run_script(
        """
        import sys, mpicoll._cli
        from mpicoll._cli.bench.cells import CELLS
        for cell in CELLS.values():
            cell._ours = cell._raw = lambda self: None
        sys.exit(mpicoll._cli.main(["bench", *sys.argv[1:]]))
        """,
        *["--compare", "--no-gloo", "--per-rank", "40", "-n", "1", "-w", "0"],
        *["--json", tmp_path / "out.json"],
        ranks=2,
    )
    assert job.returncode == 1, job
    assert "from mpi4py)" in job.stdout
    for row in json.loads((tmp_path / "out.json").read_text())["results"]:
        assert row["wrong"] == 2 * row["baseline_wrong"], row
        assert (row["wrong"] > 0) == (row["collective"] != "barrier"), row


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", "8X"], "such as 8, 64K"),
        (["-b", "1M", "-e", "1K"], "above"),
        (["-f", "1"], "from 2"),
        (["-b", "8", "--per-rank", "8"], "not both"),
        (["nonsense"], "expected one of"),
        (["--json", "allreduce"], "collectives first"),
        (["--json", "programs"], "collectives first"),
        (["other", "--in-place"], "--in-place is only for the fixed"),
        (["jacobi", "--device", "cuda"], "and jacobi is not one"),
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
