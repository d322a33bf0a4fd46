"""A real Slurm cluster for the tests: nodes n1 and n2, each with 4 CPUs and 2 fake GPUs.

    pytest_plugins = ["slurm_cluster"]  # In any test module.

    def test_hosts(slurm):
        job = slurm.run(["srun", "--nodes=2", "hostname"])
        job = slurm.run(["salloc", "--nodes=2", sys.executable, "-m", "mpicoll", "run", ...])
        job = slurm.submit_shell("python program.py", "--nodes=2").wait()
        assert job.returncode == 0, job

The cluster has its own network (loopback only), /dev/shm and process ids, so several can run at
once, and the kernel ends all of it when the tests end, however they do. An id that a task prints
means nothing outside: use RunningJob.rank_pid, or scancel.

It takes root and Debian's slurm-wlm, munge, libpmix-dev and iproute2. Without them a test is
skipped, or fails if TEST_REQUIRE_SLURM=1. PYTEST_DONT_REWRITE lets tests import this plugin too.
"""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import jobs
import pytest

from mpicoll._launch import mpiexec

NODES = ("n1", "n2")
GPUS_PER_NODE = 2
POLL_SECONDS = 0.1
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
FINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED")

CONFIGURATION = """\
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
# A requeued job waits out cred_expire, which is 120 s by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=15
MailProg=/bin/true

StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n/spool
TmpFS={folder}/%n

# No cgroups and no pinning: the nodes claim more CPUs than the host may have.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MessageTimeout=30
KillWait={kill_wait}
ReturnToService=2

GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 Port=7001 CPUs=4 Gres=gpu:{gpus}
NodeName=n2 NodeAddr=127.0.0.1 Port=7002 CPUs=4 Gres=gpu:{gpus}
PartitionName=tests Nodes=ALL Default=YES
PartitionName=patient Nodes=ALL GraceTime=600
# Its jobs preempt those of the other two.
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

# Commands join the namespaces of this process, in which /proc is still the host's.
OUTER_SETUP = """
mount --bind hosts /etc/hosts && mount -t tmpfs shm /dev/shm &&
exec unshare --pid --fork --kill-child unshare --mount-proc sh -ec "$0"
"""

# The cluster's process 1. It ends, and all the others with it, when its input is closed.
# Open MPI finds the peers on its node only if the host name is Slurm's name for the node.
DAEMONS = f"""
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" >munged.log 2>&1 &
until [ -S munge.socket ]; do kill -0 $!; sleep 0.05; done
slurmctld -D >slurmctld.log 2>&1 &
for node in {" ".join(NODES)}; do
    unshare --uts sh -c "hostname $node && exec slurmd -D -N $node" >$node.log 2>&1 &
done
touch started
cat
"""


@pytest.fixture(scope="session")
def _shared_cluster():
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(_shared_cluster, tmp_path):
    """The Cluster, with an empty queue. Commands run in the test's `tmp_path`."""
    _shared_cluster.workdir = tmp_path
    yield _shared_cluster
    _shared_cluster.cancel_all()


@contextlib.contextmanager
def start_cluster(*, kill_wait=10):
    """Yield a Cluster of one's own. `kill_wait` is the seconds from Slurm's SIGTERM to SIGKILL."""
    if reason := why_unavailable():
        give_up = pytest.fail if os.environ.get("TEST_REQUIRE_SLURM") == "1" else pytest.skip
        give_up(f"no Slurm cluster for the tests: {reason}")
    # Not under tmp_path, whose name would be too long for the sockets in it.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        folder = Path(name)
        _write_files(folder, kill_wait)
        argv = ["unshare", "--mount", "--ipc", *jobs._private_network()]
        with (
            (folder / "setup.log").open("w") as log,
            subprocess.Popen(
                [*argv, "sh", "-c", OUTER_SETUP, DAEMONS],
                cwd=folder,
                env={"PATH": jobs._path_with_system_tools(), "SLURM_CONF": f"{folder}/slurm.conf"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ) as holder,
        ):
            try:
                cluster = Cluster(folder, holder)
                cluster.wait_until((folder / "started").exists, "the daemons did not start")
                cluster.wait_until(cluster.is_idle, "the nodes did not come up")
                yield cluster
            finally:
                holder.stdin.close()
                try:
                    holder.wait(10)
                except subprocess.TimeoutExpired:
                    holder.kill()


def why_unavailable():
    path = jobs._path_with_system_tools()
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=path)]:
        return (
            f"{', '.join(missing)} not found "
            "(apt-get install --no-install-recommends slurm-wlm munge libpmix-dev iproute2)"
        )
    if os.geteuid() != 0:
        return "its daemons need root"
    trial = ["unshare", "--pid", "--fork", "--ipc", "--mount-proc", "true"]
    if not jobs._private_network() or subprocess.run(trial, capture_output=True).returncode:
        return "this machine does not let root create namespaces"
    return None


def _write_files(folder, kill_wait):
    for name in ("state", "tmp", *(f"{node}/spool" for node in NODES)):
        (folder / name).mkdir(parents=True)
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(folder=folder, gpus=GPUS_PER_NODE, kill_wait=kill_wait)
    )
    # Slurm wants a device file of its own for each GPU, and never opens it.
    for index in range(GPUS_PER_NODE):
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS_PER_NODE - 1}]\n")
    (folder / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename} {' '.join(NODES)}\n")
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(64))


class Cluster:
    """Runs commands as on a login node, where `python` is the Python of these tests."""

    def __init__(self, folder, holder):
        self.folder = folder
        self.workdir = folder / "tmp"
        self._holder = holder

    def start(self, argv, *, timeout=90, env=None):
        """Return the RunningJob of any command, for a `with` block. `env` is as in run_job."""
        return jobs.RunningJob(self._enter(argv), self._environment(env), timeout=timeout)

    def run(self, argv, *, timeout=90, env=None):
        """Run any command, and return the finished Job."""
        with self.start(argv, timeout=timeout, env=env) as job:
            return job.wait()

    def ask(self, *argv, env=None):
        """Return the output of a command that has to succeed, such as squeue or scancel."""
        done = subprocess.run(
            self._enter(argv),
            env=self._environment(env),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )
        if done.returncode != 0:
            pytest.fail(f"{argv} failed: {done.stderr}\n{self._logs()}")
        return done.stdout.strip()

    def submit(self, *sbatch_args, timeout=90, env=None):
        """Run `sbatch OPTIONS SCRIPT ARGUMENTS`, and return the BatchJob."""
        return BatchJob(self, self.ask("sbatch", "--parsable", *sbatch_args, env=env), timeout)

    def submit_shell(self, source, *options, timeout=90, env=None):
        """As `submit`, for the inline text of a bash script."""
        script = self.workdir / f"{uuid.uuid4().hex}.sbatch"
        script.write_text(f"#!/bin/bash\n{textwrap.dedent(source)}\n")
        return self.submit(*options, script, timeout=timeout, env=env)

    def is_idle(self):
        states = self.ask("sinfo", "--noheader", "--partition=tests", "--Node", "--format=%T")
        return states.split() == ["idle"] * len(NODES)

    def cancel_all(self):
        self.ask("scancel", "--user=root", "--quiet")
        self.wait_until(self.is_idle, "cancelled jobs did not end")

    def wait_until(self, condition, failure, *, timeout=90):
        deadline = time.monotonic() + timeout
        while not condition():
            if self._holder.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{failure}\n{self._logs()}")
            time.sleep(POLL_SECONDS)

    def _enter(self, argv):
        target = f"--target={self._holder.pid}"
        return [
            *("nsenter", target, "--net", "--mount", "--ipc"),
            # nsenter's own --wd would leave the directory in the host's mount namespace.
            *("env", f"--chdir={self.workdir}", *map(str, argv)),
        ]

    def _environment(self, changes):
        path = os.pathsep.join([str(Path(sys.executable).parent), jobs._path_with_system_tools()])
        return jobs._environment(
            {
                **mpiexec.core_sharing_settings(mpiexec.mpi_library().vendor),
                "PATH": path,
                "SLURM_CONF": self.folder / "slurm.conf",
                "TMPDIR": self.folder / "tmp",  # MPI names its files by host, job and process id.
                "OPENBLAS_NUM_THREADS": "1",
                **(changes or {}),
            }
        )

    def _logs(self):
        return "".join(
            f"--- {log.name} ---\n{log.read_text(errors='replace')[-1500:]}\n"
            for log in sorted(self.folder.glob("*.log"))
        )


class BatchJob:
    """A submitted job. Its time limit counts from the submission, and spans any requeues."""

    def __init__(self, cluster, job_id, timeout):
        self.id = job_id
        self._cluster = cluster
        self._started = time.monotonic()
        self._timeout = timeout

    def describe(self):
        """Return the fields of `scontrol show job`, such as JobState and Restarts."""
        return dict(
            re.findall(r"(\w+)=(\S*)", self._cluster.ask("scontrol", "show", "job", self.id))
        )

    def wait_for_output(self, text, *, count=1):
        self._poll(
            lambda job, _: (job.stdout + job.stderr).count(text) >= count,
            f"the job did not print {text!r} {count} time(s)",
        )

    def wait(self):
        """Return the finished Job, whose `stdout` holds both streams unless --error is set."""
        return self._poll(lambda _, has_ended: has_ended, "the job did not end in time")

    def _poll(self, condition, failure):
        while True:
            fields = self.describe()
            has_ended = fields["JobState"] in FINAL_STATES
            job = self._snapshot(fields)
            if condition(job, has_ended):
                return job
            if has_ended or job.elapsed > self._timeout:
                pytest.fail(f"{failure} ({fields['JobState']}, {fields['Reason']})\n{job}")
            time.sleep(POLL_SECONDS)

    def _snapshot(self, fields):
        def read(stream):
            path = Path(fields[stream])
            return path.read_text(errors="replace") if path.exists() else ""

        status, signal_number = map(int, fields["ExitCode"].split(":"))
        return jobs.Job(
            128 + signal_number if signal_number else status,
            read("StdOut"),
            read("StdErr") if fields["StdErr"] != fields["StdOut"] else "",
            time.monotonic() - self._started,
        )
