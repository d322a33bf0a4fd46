"""Starts and ends a cluster's processes: the MPI job of the engines, and their controller."""

from __future__ import annotations

import ipaddress
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import zmq

from mpicoll._clock import awake
from mpicoll._launch import mpiexec
from mpicoll._launch.job import plan_job
from mpicoll.errors import LaunchError
from mpicoll.notebook import keeper
from mpicoll.notebook.reports import GREETING, Place

T = TypeVar("T")

_JOB, _CONTROLLER = "the MPI job", "the controller"
_LOOPBACK = "127.0.0.1"
# On one host MPI needs no TCP, but each rank would still listen on the network for it.
_ONE_HOST = {"OMPI_MCA_btl": "^tcp", "UCX_TLS": "^tcp", "FI_TCP_IFACE": "lo"}
_POLL_SECONDS = 0.02
_QUOTED_LINES = 25
# An engine counts as started at its first heartbeat, and as dead after a minute without one.
_HEARTBEAT_MILLISECONDS = 250
_MISSED_HEARTBEATS = 240
# A launcher answers one death by killing all ranks, and MPICH's then names the wrong one. Only the
# shell of the rank that died first lives to speak.
_WITNESS = (
    '"$@"; status=$?; rank=${PMIX_RANK:-${PMI_RANK:-${SLURM_PROCID:-0}}}; '
    'echo "mpicoll exit: $rank $status" >&2; exit $status'
)
_EXIT = re.compile(r"mpicoll exit: (\d+) (\d+)")
# The part of a crash's traceback that lies outside the user's code.
_OUTER_FRAMES = re.compile(r"  File .* in (run_code|_invoke)\n(  File .*\n)*")
# Our own marks, ipyparallel's routine notes, and MPICH's banner.
_NOISE = re.compile(
    rf"{GREETING}|{_EXIT.pattern}|\[KernelNanny|^=|^-+$|^\s*$"
    r"|^(YOUR APPLICATION|This typically|Please see the FAQ|Extension modules)"
)


class Processes:
    def __init__(self, start_timeout: float) -> None:
        self.places: list[Place] = []  # by rank
        self.start_timeout = start_timeout
        self._deadline = awake() + start_timeout
        self._keepers: dict[str, subprocess.Popen[bytes]] = {}
        self._logs: dict[str, IO[bytes]] = {}

    def start(
        self,
        ranks: int,
        options: Mapping[str, object],
        launcher_args: Sequence[str],
        env: Mapping[str, str],
        address: str | None,
    ) -> dict[str, Any]:
        """Returns what a client needs to connect. `options` are those of the engines' `init`."""
        # MPI starts first. Under srun, MPICH sends unwritten memory along with its address, and
        # Slurm refuses the message once large imports have filled that.
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import mpi4py.MPI; "
            f"from mpicoll.notebook.engine import main; main({dict(options)!r})"
        )
        if not mpiexec.may_use_other_hosts(launcher_args, env):
            env = {**_ONE_HOST, **env}
        try:
            command = plan_job(
                ["-c", program],
                ranks,
                launcher_args=launcher_args,
                env=env,
                wrapper=["/bin/sh", "-c", _WITNESS, "sh"],
            ).command
        except mpiexec.MpiNotFoundError as error:
            raise LaunchError(str(error)) from None
        launcher = self._keep(_JOB, command.argv, command.env, stdin=subprocess.PIPE)
        self.places = self.wait_for(self._read_greeting, "MPI to start")
        if len(self.places) != ranks:
            raise LaunchError(f"{ranks} engines were asked for, but MPI has {len(self.places)}.")
        for_client, for_engines = self._start_controller(address or _address_for(self.places))
        # Launchers pass their input to rank 0. So the key shows in no command line, and the
        # nodes need share no folder.
        assert launcher.stdin is not None
        with launcher.stdin, suppress(BrokenPipeError):  # The next wait tells why.
            launcher.stdin.write(f"{json.dumps(for_engines)}\n".encode())
        return for_client

    def wait_for(self, result: Callable[[], T | None], awaited: str) -> T:
        """A step of the start."""
        while not (found := result()):
            if ending := self.ending():
                raise LaunchError(f"the engines did not start: {ending}.{self.last_output()}")
            if awake() > self._deadline:
                raise LaunchError(
                    f"gave up waiting for {awaited} after {self.start_timeout:g} s. If it is only "
                    f"slow, raise start_timeout.{self.last_output()}"
                )
            time.sleep(_POLL_SECONDS)
        return found

    def ending(self) -> str | None:
        """What has ended, if anything has."""
        for name, process in self._keepers.items():
            if process.poll() is not None:
                return f"{name} ended with status {process.returncode}"
        return None

    def first_exit(self) -> tuple[int, str] | None:
        """The rank that ended first, and how."""
        if not (match := _EXIT.search(self._output())):
            return None
        rank, status = map(int, match.groups())
        with suppress(ValueError):
            return rank, f"was killed by {signal.Signals(status - 128).name}"
        return rank, f"exited with status {status}"

    def _output(self, name: str = _JOB) -> str:
        log = self._logs[name].fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def last_output(self) -> str:
        """To follow a message."""
        controller = self._keepers.get(_CONTROLLER)
        output = self._output(_CONTROLLER if controller and controller.poll() is not None else _JOB)
        lines = [
            line for line in _OUTER_FRAMES.sub("", output).splitlines() if not _NOISE.search(line)
        ]
        # A crash's traceback begins with its innermost frame, which later output must not push out.
        crashes = (i for i, line in enumerate(lines) if line.startswith("Fatal Python error"))
        quoted = lines[next(crashes, -_QUOTED_LINES) :][:_QUOTED_LINES]
        return "\n  ".join([" The last output:", *quoted]) if quoted else ""

    def wait_for_job(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._keepers[_JOB].wait(seconds)

    def end(self) -> None:
        for process in self._keepers.values():
            process.terminate()
        for process in self._keepers.values():
            process.wait()
            if process.stdin is not None:
                process.stdin.close()
        for log in self._logs.values():
            log.close()

    def _keep(
        self,
        name: str,
        argv: Sequence[str],
        env: Mapping[str, str],
        *,
        stdin: int = subprocess.DEVNULL,
        folder: str = "",
    ) -> subprocess.Popen[bytes]:
        # It has no name, so nothing is left of it however the kernel ends.
        log = self._logs[name] = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._keepers[name] = subprocess.Popen(
            [sys.executable, "-I", keeper.__file__, str(os.getpid()), folder, *argv],
            env=env,
            bufsize=0,
            stdin=stdin,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
        )
        return self._keepers[name]

    def _read_greeting(self) -> list[Place] | None:
        line, is_complete, _ = self._output().partition(GREETING)[2].partition("\n")
        return [Place(*place) for place in json.loads(line)] if is_complete else None

    def _start_controller(self, address: str) -> list[dict[str, Any]]:
        # A profile of its own, since the user's might open it to the network.
        folder = tempfile.mkdtemp(prefix="mpicoll-")
        settings = {
            "ProfileDir.location": folder,
            "IPController.client_ip": _LOOPBACK,
            "IPController.engine_ip": address,
            "IPController.location": _LOOPBACK,
            "IPController.enable_curve": zmq.has("curve"),  # Other users reach loopback too.
            "IPController.registration_timeout": int(self.start_timeout) + 1,
            "IPController.broadcast_scheduler_depth": 0,
            "IPController.log_level": "ERROR",
            "TaskScheduler.scheme_name": "none",
            "HeartMonitor.period": _HEARTBEAT_MILLISECONDS,
            "HeartMonitor.max_heartmonitor_misses": _MISSED_HEARTBEATS,
        }
        argv = [sys.executable, "-m", "ipyparallel.controller", "--nodb", "--usethreads"]
        argv += (f"--{name}={value}" for name, value in settings.items())
        env = {name: value for name, value in os.environ.items() if not name.startswith("IPP_")}
        env["IPP_SESSION_KEY"] = secrets.token_hex()  # Else encryption turns signing off.
        self._keep(_CONTROLLER, argv, env, folder=folder)

        def read_connections() -> list[dict[str, Any]] | None:
            files = [Path(folder, f"security/ipcontroller-{u}.json") for u in ("client", "engine")]
            with suppress(FileNotFoundError, json.JSONDecodeError):
                return [json.loads(file.read_text()) for file in files]
            return None

        return self.wait_for(read_connections, _CONTROLLER)


def check_address(address: str) -> None:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((str(ipaddress.IPv4Address(address)), 0))
    except (OSError, ValueError):
        raise ValueError(
            f"address must be an IPv4 address of this host (see `ip address`); got {address!r}"
        ) from None


def _address_for(places: Sequence[Place]) -> str:
    """The one address of this host at which the engines reach it."""
    others = [place.host for place in places if place.host != socket.gethostname()]
    if not others:
        return _LOOPBACK
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((others[0], 1))  # This sends nothing, and only chooses the route.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise LaunchError(
            f"found no route to {others[0]}, where engines run ({error}). Pass address=, with an "
            "IPv4 address of this host that they can reach."
        ) from None
