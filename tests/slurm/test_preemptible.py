"""slurm/preemptible.sbatch with examples/preemptible.py, on a real Slurm."""

import functools
import re
import tempfile

import pytest
from batch_scripts import EXAMPLES, SCRIPTS, write_program
from jobs import run_job, run_python

pytest_plugins = ["slurm_cluster"]

SCRIPT, EXAMPLE = SCRIPTS / "preemptible.sbatch", EXAMPLES / "preemptible.py"
STEPS = ["--steps", "20"]
URGENT = ["--partition=urgent", "--nodes=2", "--ntasks-per-node=4"]

# The example, except that its first run stands at step 7 until a signal has come.
PAUSING_EXAMPLE = f"""
import itertools, runpy, time
from mpicoll._launch.signals import stop_was_requested

def stop_requested(world, calls=itertools.count(), ask=mpicoll.Group.stop_requested):
    if next(calls) == 7 and "SLURM_RESTART_COUNT" not in os.environ:
        print("paused", flush=True)
        while not stop_was_requested():
            time.sleep(0.02)
        time.sleep(1)  # Gives whatever would kill the ranks too early its chance.
    return ask(world)

mpicoll.Group.stop_requested = stop_requested
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


@functools.cache
def unbroken_ending():
    with tempfile.TemporaryDirectory() as folder:
        job = run_job([EXAMPLE, *STEPS, "--checkpoint", f"{folder}/fit.npz"], ranks=4)
    assert job.returncode == 0, job
    return job.stdout.splitlines()[-1]


def submit_until_paused(slurm, *options, run_options=(), env=None):
    program = write_program(slurm, PAUSING_EXAMPLE)
    batch = slurm.submit(*options, SCRIPT, *run_options, program, *STEPS, timeout=240, env=env)
    batch.wait_for_output("paused", count=4)
    return batch


def assert_resumes(batch):
    job = batch.wait()
    progress = re.findall(r"^(starting|stopped|finished) at step (\d+)", job.stdout, re.MULTILINE)
    assert progress == [
        ("starting", "0"),
        ("stopped", "7"),
        ("starting", "7"),
        ("finished", "20"),
    ], job
    assert job.returncode == 0 and unbroken_ending() in job.stdout, job
    assert batch.describe()["Restarts"] == "1"


def test_near_its_time_limit_the_job_saves_requeues_and_resumes(slurm):
    batch = submit_until_paused(slurm)
    # The script's own --signal is now due. Slurm looks at time limits every 30 s.
    slurm.ask("scontrol", "update", f"JobId={batch.id}", "TimeLimit=2")
    batch.wait_for_output("Requeueing")
    slurm.wait_until(lambda: batch.describe()["JobState"] == "PENDING", "it was not requeued")
    slurm.ask("scontrol", "update", f"JobId={batch.id}", "TimeLimit=60")
    assert_resumes(batch)


def test_a_preempted_job_saves_and_resumes(slurm):
    batch = submit_until_paused(slurm)
    slurm.submit_shell("true", *URGENT)
    assert_resumes(batch)


@pytest.mark.parametrize("run_options", [[], ["--resilient"]], ids=["plain", "resilient"])
def test_given_a_grace_time_the_job_saves_and_makes_way(slurm, run_options):
    batch = submit_until_paused(slurm, "--partition=patient", run_options=run_options)
    assert slurm.submit_shell("true", *URGENT).wait().returncode == 0
    batch.wait_for_output("stopped at step 7")
    batch.wait_for_output("Requeueing")
    assert batch.describe()["Restarts"] == "1"


def test_a_cancelled_job_saves_and_stays_cancelled(slurm):
    batch = submit_until_paused(slurm)
    slurm.ask("scancel", batch.id)
    slurm.wait_until(slurm.is_idle, "the job did not end")
    job = batch.wait()
    assert "stopped at step 7" in job.stdout and "Requeueing" not in job.stdout, job
    assert (batch.describe()["JobState"], job.returncode) == ("CANCELLED", 75), job


def test_requeues_end_at_the_limit(slurm):
    batch = submit_until_paused(slurm, env={"MAX_RESTARTS": 0})
    slurm.ask("scancel", "--signal=USR1", batch.id)
    job = batch.wait()
    assert job.returncode == 75, job
    assert "stopped at step 7" in job.stdout and "Not requeued" in job.stdout, job


def test_only_the_array_task_that_stopped_is_requeued(slurm):
    source = """
        import time
        if os.environ["SLURM_JOB_ID"] != os.environ["SLURM_ARRAY_JOB_ID"]:
            time.sleep(3600)
        if os.environ["SLURM_PROCID"] == "1":
            time.sleep(1)
            open("not killed", "w").close()
        sys.exit(75)
    """
    array = slurm.submit("--array=0-1", "--nodes=1", SCRIPT, write_program(slurm, source))

    def tasks():
        lines = slurm.ask("squeue", "-h", "--array", "--Format=ArrayTaskID,State,RestartCnt")
        return sorted(tuple(line.split()) for line in lines.splitlines())

    slurm.wait_until(lambda: ("1", "PENDING", "1") in tasks(), f"{array.id}_1 was not requeued")
    assert ("0", "RUNNING", "0") in tasks()
    assert (slurm.workdir / "not killed").exists()


@pytest.mark.parametrize("name", ["notes.txt", "no folder/fit.npz"])
def test_the_example_refuses_a_bad_checkpoint_at_the_start(tmp_path, name):
    (tmp_path / "notes.txt").write_text("not ours")
    job = run_python([EXAMPLE, "--checkpoint", tmp_path / name])
    assert job.returncode == 1 and job.stderr.startswith("cannot use"), job
    assert (tmp_path / "notes.txt").read_text() == "not ours"
