"""Starts a job on N ranks, and stays with it until it has ended."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mpicoll import _settings as settings
from mpicoll._launch import keeper, mpiexec, sharing, srun, supervisor, variables
from mpicoll._launch.mpiexec import LaunchCommand, MpiNotFoundError
from mpicoll.errors import warn_once

LAUNCHERS = ("auto", "srun", "mpiexec")

_RESILIENCE_SETTINGS = {
    # Messages to the dead keep their cells, and with none left MPICH sends to nobody on the node.
    # Its single copy stays on, since a large message then takes one cell and fails with an error.
    "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_NUM_CELLS": "512",
    # These MPIs and UCX crash when they read a message straight from a dead peer's memory.
    "I_MPI_SHM_CMA": "0",
    "OMPI_MCA_smsc": "^cma,knem,xpmem",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    # Over its shared memory, a death in mid-transfer stalls the survivors.
    "I_MPI_FABRICS": "ofi",
    # Else Open MPI's launcher fails a job whose ranks skip MPI_Finalize. For versions 5 and 4.
    "PRTE_MCA_prte_allowed_exit_without_sync": "1",
    "OMPI_MCA_orte_allowed_exit_without_sync": "1",
}


def _without_single_copy(ucx_transports: str) -> str:
    """Edit a value of UCX_TLS, which lists the allowed transports or, after ^, the others."""
    single_copy = ["cma", "knem", "xpmem"]
    if ucx_transports in ("", "all") or ucx_transports.startswith("^"):
        excluded = ucx_transports[1:].split(",") if ucx_transports.startswith("^") else []
        return "^" + ",".join(dict.fromkeys([*excluded, *single_copy]))
    allowed = [name for name in ucx_transports.split(",") if name not in single_copy]
    return ",".join("posix,sysv" if name in ("sm", "shm", "mm") else name for name in allowed)


class Plan(NamedTuple):
    """A job that is ready to start. A resilient one has a status folder, yet to be made."""

    command: LaunchCommand
    ranks: int
    launcher: str  # "srun" or "mpiexec"
    status_folder: Path | None


def choose_launcher(env: Mapping[str, str]) -> str:
    """srun inside a Slurm allocation, if it can start our MPI library; else mpiexec."""
    if env.get("MPICOLL_MPIEXEC") or not srun.in_allocation(env):
        return "mpiexec"
    library = mpiexec.mpi_library()
    try:
        srun.choose_plugin(library, env)
    except MpiNotFoundError as reason:
        warn_once(f"mpicoll: using mpiexec instead of srun: {reason}.")
        return "mpiexec"
    return "srun"


def plan_job(
    python_args: Sequence[str],
    ranks: int,
    *,
    launcher: str = "auto",
    launcher_args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    resilient: bool = False,
    wrapper: Sequence[str] = (),
    shares_cores: bool = True,
) -> Plan:
    """Plan to run this Python with `python_args` on `ranks` ranks, starting from `env`.

    `wrapper` is a command that each rank's Python runs under. Without `shares_cores`, binding and
    threads are left to the launcher and the libraries.

    The plan's command can be started by any means, but a resilient one only by `run_job`.
    Raises MpiNotFoundError when there is no MPI library or no launcher for it.
    """
    if ranks < 1:
        raise ValueError(f"the number of ranks must be at least 1, got {ranks}")
    env = variables.for_a_new_job(os.environ if env is None else env)
    if settings.checked_choice(launcher, "launcher", LAUNCHERS) == "auto":
        launcher = choose_launcher(env)

    if shares_cores:
        share = sharing.share_cores(ranks, launcher, launcher_args, env)
        env |= share.settings
        launcher_args, wrapper = [*share.options, *launcher_args], [*share.wrapper, *wrapper]
    folder = None
    if resilient:
        on_this_host = launcher != "srun" and not mpiexec.may_use_other_hosts(launcher_args, env)
        parent = tempfile.gettempdir() if on_this_host else Path.cwd()
        folder = Path(parent, f".mpicoll-{os.urandom(6).hex()}")
        wrapper = [*wrapper, *supervisor.keeper_command(folder, ranks)]
        env = _RESILIENCE_SETTINGS | env | {"UCX_TLS": _without_single_copy(env.get("UCX_TLS", ""))}
    build = srun.launch_command if launcher == "srun" else mpiexec.launch_command
    command = build(python_args, ranks, launcher_args=launcher_args, env=env, wrapper=wrapper)
    return Plan(command, ranks, launcher, folder)


def run_job(plan: Plan) -> int:
    """Return the job's exit status. It shares this process's streams and receives its signals."""
    folder = plan.status_folder
    with supervisor.status_folder(folder) if folder else contextlib.nullcontext():
        launcher = subprocess.Popen(
            plan.command.argv,
            env=plan.command.env,
            preexec_fn=keeper.signal_at_parents_death(signal.SIGTERM),
        )
        with _forward_signals(launcher, plan) as received:
            status = (
                supervisor.supervise(launcher, folder, plan.ranks) if folder else launcher.wait()
            )
    endings = [number for number in received if number in keeper.ENDING_SIGNALS]
    if status == 0 and endings:
        return 128 + endings[0]  # Hydra can report success for a job that it was told to end.
    return keeper.shell_status(status)


@contextlib.contextmanager
def _forward_signals(launcher: subprocess.Popen[bytes], plan: Plan) -> Iterator[list[int]]:
    """Pass signals on to the launcher, and yield the growing list of those received."""
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        # The terminal has sent Ctrl-C to the launcher too, and a second one skips its clean-up.
        if number == signal.SIGINT and _in_terminal_foreground():
            return
        # Launchers end their ranks in good order on SIGTERM, but just die of these two.
        if number in (signal.SIGHUP, signal.SIGQUIT):
            number = signal.SIGTERM
        is_for_srun = number == signal.SIGTERM and plan.launcher == "srun"
        if not (is_for_srun and srun.terminate_ranks(plan.command.env)):
            launcher.send_signal(number)

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in keeper.FORWARDED_SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    restore.callback(signal.signal, number, signal.signal(number, forward))
        yield received


def _in_terminal_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
