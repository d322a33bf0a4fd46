"""Real MPI jobs for the tests, on one node or on several pretend nodes of this Linux host.

    job = run_script("print('hello')", ranks=(2, 2))
    assert job.returncode == 0, job

From a shell, with live output: `python tests/jobs.py 1,1 -m mpicoll bench`.

A job runs in a private network namespace where the machine allows one, because launchers listen
on every interface. That takes `unshare` and `ip`; pretend nodes need it, except on MPICH.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import pytest

from mpicoll._launch import keeper, mpiexec, resilience

TESTS = Path(__file__).resolve().parent
POLL_SECONDS = 0.02
GRACE_SECONDS = 2

# Left by a launcher or scheduler around the test run, these would tie the job to that one.
OUTER_JOB_PREFIXES = ("PMI_", "PMIX_", "HYDRA_", "OMPI_COMM_WORLD_", "SLURM_", "PBS_", "LSB_")
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")

LOOPBACK_SETTINGS = {
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "self,sm",  # Its tcp does not work over `lo`.
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "HYDRA_IFACE": "lo",
    "I_MPI_HYDRA_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",  # Open MPI 4 has only this name for shared memory.
    "OMPI_MCA_btl_tcp_if_include": "lo",
}

# Open MPI's daemons refuse `lo`, so they get an unconnected bridge with a loopback address.
NETWORK_SETUP = """
ip link set lo up && ip link add v0 type bridge && ip addr add 127.0.1.1/24 dev v0 &&
ip link set v0 up && exec "$@"
"""

# Launchers run this as `ssh [-FLAG...] HOST COMMAND...`, and tell nodes apart by host name.
PRETEND_SSH = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec unshare --uts sh -c "hostname $host && $*"
"""


@dataclasses.dataclass(frozen=True, repr=False)
class Job:
    """A finished job. Give it as an assertion's message to see its output."""

    returncode: int
    stdout: str
    stderr: str
    elapsed: float
    orphans: tuple[int, ...] = ()  # Processes that outlived the launcher, and were killed.

    def __str__(self):
        return (
            f"exit status {self.returncode} after {self.elapsed:.1f} s\n"
            f"--- stdout ---\n{self.stdout}\n--- stderr ---\n{self.stderr}"
        )

    __repr__ = __str__


class RunningJob:
    """A job in progress. Leaving its `with` block ends whatever is left of it."""

    def __init__(self, argv, env, *, timeout, live=False):
        self._timeout = timeout
        self._files = contextlib.ExitStack()
        self._folder = Path(self._files.enter_context(tempfile.TemporaryDirectory(prefix="job-")))
        # Ranks leave the launcher's session and may outlive it, but they keep their environment.
        self._marker = f"TEST_JOB_{uuid.uuid4().hex}"
        # Files, unlike pipes, never fill up and are not held open by an orphan.
        stdout, stderr = (
            self._files.enter_context((self._folder / name).open("wb"))
            for name in ("stdout", "stderr")
        )
        streams = {} if live else {"stdout": stdout, "stderr": stderr}
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            argv,
            env={**env, self._marker: "1"},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **streams,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._end()
        self._files.close()

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text(errors="replace")

    def wait_for_output(self, text, *, count=1):
        """Return once `text` has appeared `count` times. Ranks must flush what they print."""
        while True:
            has_ended = self._process.poll() is not None
            if self.stdout.count(text) + self.stderr.count(text) >= count:
                return
            if has_ended or self._seconds_left() == 0:
                self._fail(f"the job did not print {text!r} {count} time(s)")
            time.sleep(POLL_SECONDS)

    def rank_pid(self, rank):
        processes = self._processes()
        matches = {
            pid
            for pid, environment in processes.items()
            if any(f"{name}={rank}".encode() in environment for name in RANK_VARIABLES)
            and not _serves_a_rank(pid)
        }
        for pid in matches:
            if _parent_of(pid) not in matches:  # A rank's children inherit its variables.
                return pid
        return self._fail(f"rank {rank} is not running")

    def signal(self, number):
        """Signal the process that was started: the launcher, or start_python's Python."""
        self._process.send_signal(number)

    def signal_rank(self, rank, number):
        os.kill(self.rank_pid(rank), number)

    def wait(self, timeout=None):
        """Return the finished Job. At its time limit (or `timeout` from now), fail the test."""
        try:
            self._process.wait(self._seconds_left() if timeout is None else timeout)
        except subprocess.TimeoutExpired:
            self._fail("the job did not end in time")
        elapsed = time.monotonic() - self._started
        self._wait_until_gone()
        orphans = tuple(self._processes())
        self._end()
        return Job(self._process.returncode, self.stdout, self.stderr, elapsed, orphans)

    def _seconds_left(self):
        if self._timeout is None:
            return None
        return max(0, self._started + self._timeout - time.monotonic())

    def _fail(self, reason):
        elapsed = time.monotonic() - self._started
        self._end()
        job = Job(self._process.returncode, self.stdout, self.stderr, elapsed)
        pytest.fail(f"{reason}\n{job}")

    def _processes(self):
        """Map the id of each live process of this job to its environment entries."""
        marker = f"{self._marker}=1".encode()
        processes = {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                environment = Path("/proc", pid, "environ").read_bytes().split(b"\0")
                if marker in environment:
                    processes[int(pid)] = environment
        return processes

    def _signal_all(self, number):
        for pid in self._processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _wait_until_gone(self):
        deadline = time.monotonic() + GRACE_SECONDS
        while self._processes() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _end(self):
        if self._process.poll() is None:
            # Ask first, so that the launcher removes its files and passes on the last output.
            self._signal_all(signal.SIGCONT)
            self._process.terminate()
            self._wait_until_gone()
            self._process.kill()
        while self._processes():
            self._signal_all(signal.SIGKILL)
            time.sleep(POLL_SECONDS)
        self._process.wait()


def run_job(python_args, *, ranks, timeout=60, env=None, resilient=False):
    """Run this Python with `python_args` under mpiexec, and return the finished Job.

    `ranks` is a count, or a tuple of counts by pretend node. `env` adds to the environment, and
    a value of None removes a variable. A `resilient` job starts as `mpicoll run --resilient` does.
    """
    with start_job(python_args, ranks=ranks, timeout=timeout, env=env, resilient=resilient) as job:
        return job.wait()


def run_script(source, *args, ranks, timeout=60, env=None, resilient=False):
    """As run_job, for inline source, which is dedented and gets `args` as sys.argv[1:]."""
    with start_script(
        source, *args, ranks=ranks, timeout=timeout, env=env, resilient=resilient
    ) as job:
        return job.wait()


def run_suite(*pytest_args, ranks, timeout=600, env=None):
    """Run tests with pytest-mpi on every rank. The first failure on any rank ends the job."""
    python_args = [
        "-m",
        "mpi4py",
        "-m",
        "pytest",
        "--with-mpi",
        "-x",
        "-q",
        "--color=no",  # Open MPI gives each rank a terminal.
        "-p",
        "no:cacheprovider",
    ]
    env = {
        "MPICOLL_TIMEOUT": "120",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTEST_ADDOPTS": None,
        **(env or {}),
    }
    job = run_job(
        [*python_args, "-W", "error::DeprecationWarning", *pytest_args],
        ranks=ranks,
        timeout=timeout,
        env=env,
    )
    assert job.returncode == 0, job
    assert job.stdout.count(" passed") == (ranks if isinstance(ranks, int) else sum(ranks)), job
    return job


def run_python(python_args, *, timeout=60, env=None):
    """As run_job, with no launcher: for a world of one rank, or a command that starts its own."""
    with start_python(python_args, timeout=timeout, env=env) as job:
        return job.wait()


@contextlib.contextmanager
def start_job(python_args, *, ranks, timeout=60, env=None, live=False, resilient=False):
    """Start what run_job runs, and yield the RunningJob. The time limit counts from now."""
    nodes = (ranks,) if isinstance(ranks, int) else tuple(ranks)
    with tempfile.TemporaryDirectory(prefix="nodes-") as folder:
        launcher_args, settings = _pretend_nodes(nodes, Path(folder))
        build = _resilient_command if resilient else mpiexec.launch_command
        command = build(
            [str(arg) for arg in python_args],
            sum(nodes),
            launcher_args=launcher_args,
            env=_environment(settings | (env or {})),
        )
        argv = [*_private_network(), *command.argv]
        with RunningJob(argv, command.env, timeout=timeout, live=live) as job:
            yield job


@contextlib.contextmanager
def start_script(source, *args, ranks, timeout=60, env=None, resilient=False):
    """Start what run_script runs, and yield the RunningJob."""
    # A file rather than -c, so that it counts as a script and tracebacks show its lines.
    with tempfile.TemporaryDirectory(prefix="script-") as folder:
        script = Path(folder, "script.py")
        script.write_text(textwrap.dedent(source))
        with start_job(
            [script, *args], ranks=ranks, timeout=timeout, env=env, resilient=resilient
        ) as job:
            yield job


def start_python(python_args, *, timeout=60, env=None):
    """Start what run_python runs, and return the RunningJob, for a `with` block."""
    argv = [*_private_network(), sys.executable, *map(str, python_args)]
    return RunningJob(argv, _environment(env or {}), timeout=timeout)


def _resilient_command(python_args, ranks, *, launcher_args, env):
    program = "from mpicoll._launch.job import plan_job, run_job; import sys; "
    plan = f"plan_job({python_args!r}, {ranks}, launcher_args={launcher_args!r}, resilient=True)"
    return mpiexec.LaunchCommand([sys.executable, "-c", f"{program}sys.exit(run_job({plan}))"], env)


def _environment(changes):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(OUTER_JOB_PREFIXES)
    }
    environment |= LOOPBACK_SETTINGS
    environment["PATH"] = _path_with_system_tools()
    environment |= changes
    search_path = [str(TESTS), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    return {name: str(value) for name, value in environment.items() if value is not None}


def _path_with_system_tools():
    return os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])


def _serves_a_rank(pid):
    with contextlib.suppress(OSError):
        is_keeper = os.fsencode(keeper.__file__) in Path(f"/proc/{pid}/cmdline").read_bytes()
        return is_keeper or resilience.HOLDER_NAME in Path(f"/proc/{pid}/comm").read_text()
    return False


def _parent_of(pid):
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return None


@functools.cache
def _private_network():
    """Return the prefix that runs a command in a new network namespace, or () if we cannot."""
    if shutil.which("unshare") is None:
        return ()
    for privileges in ((), ("--map-current-user", "--keep-caps")):
        prefix = ("unshare", *privileges, "--net", "sh", "-c", NETWORK_SETUP, "sh")
        trial = subprocess.run(
            [*prefix, "unshare", "--uts", "hostname", "node0"],
            env={"PATH": _path_with_system_tools()},
            capture_output=True,
            timeout=30,
            check=False,
        )
        if trial.returncode == 0:
            return prefix
    return ()


def _pretend_nodes(nodes, folder):
    """Return the launcher arguments and variables that put nodes[i] ranks on node i."""
    if len(nodes) == 1:
        return [], {}
    vendor = mpiexec.mpi_library().vendor
    # The launcher is told of several hosts, so it cannot know that they share cores.
    settings = mpiexec.core_sharing_settings(vendor) if sum(nodes) > mpiexec.usable_cores() else {}

    hosts = [f"127.0.0.{index + 1}:{count}" for index, count in enumerate(nodes)]
    if vendor not in (mpiexec.OPEN_MPI, mpiexec.INTEL_MPI):
        return ["-launcher", "fork", "-hosts", ",".join(hosts)], settings

    if not _private_network():
        pytest.skip(
            f"pretend nodes on {vendor} need `unshare` and `ip` (Debian: util-linux, iproute2), "
            "and either root or user namespaces"
        )
    ssh = folder / "pretend-ssh"
    ssh.write_text(PRETEND_SSH)
    ssh.chmod(0o700)
    # Pinning is off on both, because each node would put its first rank on the same core.
    if vendor == mpiexec.INTEL_MPI:
        machines = folder / "machines"
        machines.write_text("\n".join(hosts) + "\n")
        arguments = ["-bootstrap", "ssh", "-bootstrap-exec", ssh, "-machinefile", machines]
        settings |= {"I_MPI_FABRICS": "shm:ofi", "I_MPI_PIN": "off"}
    else:
        names = ",".join(f"node{index}:{count}" for index, count in enumerate(nodes))
        arguments = ["--host", names, "--bind-to", "none", "--mca", "plm_rsh_agent", ssh]
    return [str(argument) for argument in arguments], settings


def main(argv):
    counts = argv[0].split(",") if len(argv) > 1 else [""]
    if not all(count.isdecimal() and int(count) > 0 for count in counts):
        return "usage: python tests/jobs.py RANKS[,RANKS...] PYTHON_ARGS..."
    # Leave through the `with` block, which ends the job.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        with start_job(argv[1:], ranks=map(int, counts), timeout=None, live=True) as job:
            return job.wait().returncode
    except (pytest.skip.Exception, mpiexec.MpiNotFoundError) as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
