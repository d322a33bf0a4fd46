"""The cluster that the other tests stand on."""

import contextlib
import signal
import time
from pathlib import Path

import jobs
import pytest
import slurm_cluster

pytest_plugins = ["slurm_cluster"]


def processes_of(folder):
    setting = f"SLURM_CONF={folder}/slurm.conf".encode()
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if setting in (process / "environ").read_bytes().split(b"\0"):
                found.append(process.name)
    return found


def test_two_nodes_with_gpus_and_only_loopback_addresses(slurm):
    report = "echo $(hostname) $CUDA_VISIBLE_DEVICES $(ip -4 -o address | awk '{print $4}')"
    job = slurm.run(["srun", "--nodes=2", "--gpus-per-node=2", "sh", "-c", report])
    assert sorted(job.stdout.splitlines()) == [
        f"{node} 0,1 127.0.0.1/8 127.0.1.1/24" for node in slurm_cluster.NODES
    ], job


def test_a_batch_job_gives_its_output_and_status(slurm):
    job = slurm.submit_shell("pwd; exit 3").wait()
    assert (job.returncode, job.stdout) == (3, f"{slurm.workdir}\n"), job


def test_a_second_cluster_runs_beside_it_and_ends_with_a_killed_test_run(slurm):
    source = """if True:
        import time, slurm_cluster
        with slurm_cluster.start_cluster() as cluster:
            cluster.submit_shell("setsid sleep 600 & echo up; sleep 600").wait_for_output("up")
            print(cluster.folder, "is up", flush=True)
            time.sleep(600)
    """
    # What a killed run cannot remove is then in a folder of ours.
    with jobs.start_python(["-c", source], env={"TMPDIR": slurm.folder / "tmp"}) as other:
        other.wait_for_output("is up")
        folder = other.stdout.split()[0]
        assert slurm.is_idle()
        assert processes_of(folder)
        other.signal(signal.SIGKILL)
        deadline = time.monotonic() + 60
        while processes_of(folder) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not processes_of(folder)


@pytest.mark.parametrize(
    ("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)]
)
def test_without_slurm_tests_skip_unless_it_is_required(monkeypatch, required, outcome):
    monkeypatch.setattr(slurm_cluster, "PROGRAMS", ("no-slurmd",))
    monkeypatch.setenv("TEST_REQUIRE_SLURM", required)
    # Both are caught, or a wrong skip would skip this test.
    either = (pytest.skip.Exception, pytest.fail.Exception)
    with (
        pytest.raises(either, match="no-slurmd not found") as caught,
        slurm_cluster.start_cluster(),
    ):
        pass
    assert caught.type is outcome
