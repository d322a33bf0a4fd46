"""The GPU that each rank takes under Slurm's options. Slurm is real, and CuPy is the double."""

import os

import numpy as np
import pytest
from batch_scripts import EXAMPLES, SCRIPTS, THREE_AND_ONE, mpiexec_line, reported, write_program
from jobs import TESTS

pytest_plugins = ["slurm_cluster"]

FALLBACK_WARNING = "GPU arrays go through MPI"

PROGRAM = """
# The double knows nothing of Slurm, so tell it which GPUs and which node it has.
visible = [int(index) for index in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")]
os.environ["CUPY_DOUBLE_BUS_IDS"] = ",".join(f"0000:A{index}:00.0" for index in visible)
os.environ["NCCL_HOSTID"] = os.uname().nodename
import cupy

world = mpicoll.init()
cupy.cuda.Device(world.device).use()
total = world.allreduce(cupy.zeros(5, "f4") + world.rank)
assert total.get()[0] == sum(range(world.size))
report(visible=visible, device=world.device, gpu=visible[world.device], over=world.gpu_transport)
"""


def over_the_double():
    path = [str(TESTS / "gpu/double"), os.environ.get("PYTHONPATH")]
    inherited = [name for name in os.environ if name.startswith(("CUPY_DOUBLE_", "NCCL_"))]
    return {
        **dict.fromkeys(inherited),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }


def assert_choice(job, visible, gpus, transport):
    facts = reported(job)
    assert (facts["visible"], facts["gpu"], facts["over"]) == (
        visible,
        gpus,
        [transport] * len(gpus),
    )
    assert job.stdout.count(FALLBACK_WARNING) == (transport == "mpi"), job
    assert "GPU double, rank" not in job.stdout, job


def test_the_gpu_script_gives_each_rank_a_gpu_and_leaves_its_peers_visible(slurm):
    program = write_program(slurm, PROGRAM)
    job = slurm.submit(SCRIPTS / "gpu.sbatch", program, env=over_the_double()).wait()
    assert_choice(job, [[0, 1]] * 4, [0, 1, 0, 1], "nccl")


def test_the_gpu_script_keeps_off_the_gpu_of_another_job(slurm):
    slurm.submit_shell("echo up; sleep 600", "--nodes=2", "--gpus-per-node=1").wait_for_output("up")
    program = write_program(slurm, PROGRAM)
    one_each = ["--gpus-per-node=1", "--ntasks-per-node=1"]
    job = slurm.submit(*one_each, SCRIPTS / "gpu.sbatch", program, env=over_the_double()).wait()
    assert_choice(job, [[1], [1]], [1, 1], "nccl")


@pytest.mark.parametrize(
    ("options", "visible", "gpus", "transport"),
    [
        ("--gres=gpu:2", [[0, 1]] * 4, [0, 1, 0, 1], "nccl"),
        ("--gpus=4", [[0, 1]] * 4, [0, 1, 0, 1], "nccl"),
        ("--gpus-per-task=1", [[0], [1]] * 2, [0, 1, 0, 1], "nccl"),
        ("--gpus-per-task=1 --gpu-bind=none", [[0, 1]] * 4, [0, 1, 0, 1], "nccl"),
        ("--gpus-per-node=2 --gpu-bind=map_gpu:1,0", [[1], [0]] * 2, [1, 0, 1, 0], "nccl"),
        ("--gres=gpu:1", [[0]] * 4, [0, 0, 0, 0], "mpi"),
        (f"--gpus-per-node=2 {THREE_AND_ONE}", [[0, 1]] * 4, [0, 1, 0, 0], "mpi"),
    ],
    ids=lambda value: value if str(value).startswith("--") else "",
)
def test_the_choice_under_each_option(slurm, options, visible, gpus, transport):
    program = write_program(slurm, PROGRAM)
    batch = slurm.submit(*options.split(), SCRIPTS / "cpu.sbatch", program, env=over_the_double())
    assert_choice(batch.wait(), visible, gpus, transport)


def test_the_choice_under_mpiexec_where_slurms_local_id_is_always_zero(slurm):
    script = mpiexec_line(write_program(slurm, PROGRAM))
    options = ["--nodes=2", "--ntasks-per-node=2", "--gpus-per-node=2"]
    job = slurm.submit_shell(script, *options, env=over_the_double()).wait()
    assert_choice(job, [[0, 1]] * 4, [0, 1, 0, 1], "nccl")


def test_the_kmeans_script_runs_on_nccl_from_an_unbuilt_clone(slurm):
    for folder in (SCRIPTS, EXAMPLES):
        (slurm.workdir / folder.name).symlink_to(folder)
    (slurm.workdir / "mpicoll").mkdir()
    (slurm.workdir / "mpicoll/__init__.py").write_text("raise ImportError('not built')")
    np.save(slurm.workdir / "my points.npy", [[0], [2], [10], [12]] * 5)
    prolog = slurm.workdir / "prolog"  # which tells the double its node
    prolog.write_text('#!/bin/sh\necho "export NCCL_HOSTID=$(uname -n)"')
    prolog.chmod(0o700)
    arguments = ["slurm/kmeans_gpu.sbatch", "my points.npy", "--clusters", 2]
    job = slurm.submit(*arguments, env=over_the_double() | {"SLURM_TASK_PROLOG": prolog}).wait()
    assert job.returncode == 0 and job.stdout.endswith("inertia 20, transport nccl\n"), job
    assert "shards of [2, 4, 6, 8]" in job.stdout and "GPU double, rank" not in job.stdout, job


def test_the_kmeans_script_says_where_to_submit_it(slurm):
    job = slurm.submit(SCRIPTS / "kmeans_gpu.sbatch").wait()
    assert job.returncode == 1 and "the folder that holds slurm/ and examples/" in job.stdout, job
