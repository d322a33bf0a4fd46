"""slurm/check.sbatch, on a real Slurm."""

import json

from batch_scripts import SCRIPTS

pytest_plugins = ["slurm_cluster"]


def test_the_check_script_passes_and_keeps_its_timings(slurm):
    bench = ["allreduce", "--per-rank=8,64K", "--iters=2"]
    batch = slurm.submit(SCRIPTS / "check.sbatch", *bench, timeout=400)
    job = batch.wait()
    assert job.returncode == 0 and job.stdout.endswith("== all passed\n"), job
    for step in ("doctor", "check", "bench"):
        assert f"== mpicoll {step}" in job.stdout, job
    timings = json.loads((slurm.workdir / f"mpicoll-check-{batch.id}/bench.json").read_text())
    assert timings["setting"]["ranks"] == 4 and len(timings["results"]) == 2, timings


def test_the_check_script_runs_every_step_and_names_those_that_failed(slurm):
    env = {"MPICOLL_TRANSPORT": "pigeon"}
    options = ["--ntasks-per-node=1", "--gpus-per-node=1"]
    job = slurm.submit(*options, SCRIPTS / "check.sbatch", env=env).wait()
    assert job.returncode == 1 and "== mpicoll check --arrays=cupy\n" in job.stdout, job
    assert job.stdout.endswith("== failed: doctor check check bench\n"), job
