"""The parent of one rank in a resilient job. The launcher sees only this, so it sees no death.

    python keeper.py FOLDER POLL_SECONDS PROGRAM...

Keepers and ranks report in FOLDER, with files named EVENT.RANK[.STATUS]. The supervisor removes
the folder when the job is over; each keeper then kills what is left of its rank, and exits.

It runs as a script and imports nothing from mpicoll, which keeps it small and quick to start.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "MPICOLL_STATUS_FOLDER"
LIFELINE_VARIABLE = "MPICOLL_KEEPER_PIPE"
STARTING, STARTED, STOPPED, ENDED, LOST = "starting", "started", "stopped", "ended", "lost"
TERMINATED = "terminated"  # It died of the launcher's signal to end the whole job.
LEFT = "left"

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FORWARDED_SIGNALS = (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)

# Slurm's comes last: under mpiexec in an allocation, it numbers the launcher's daemons.
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_PR_SET_PDEATHSIG = 1
_LAUNCHER_REPLY_SECONDS = 10


def own_rank() -> int:
    return next((int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ), 0)


def entry(folder: str, event: str, *numbers: int) -> Path:
    return Path(folder, ".".join(map(str, (event, *numbers))))


def report(folder: str, event: str, *numbers: int) -> None:
    try:
        entry(folder, event, *numbers).touch()
    except OSError:
        if not _is_gone(folder):
            raise


def signal_at_parents_death(number: int) -> Callable[[], object]:
    """Return a child's set-up that covers SIGKILL, the one signal that cannot be forwarded."""
    if sys.platform != "linux":
        return lambda: None
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(number))


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def _is_gone(folder: str) -> bool:
    try:
        os.close(os.open(folder, os.O_RDONLY))  # Unlike stat, this gets past the cache of NFS.
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESTALE)
    return False


class _Keeper:
    def __init__(self, folder: str, program: list[str]) -> None:
        self._folder = folder
        self._rank = own_rank()
        self._status: int | None = None
        self._segments: list[str] = []
        self._awaited = {signal.SIGCHLD, *FORWARDED_SIGNALS}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)
        die_with_keeper = signal_at_parents_death(signal.SIGKILL)

        def set_up() -> None:
            die_with_keeper()
            signal.pthread_sigmask(signal.SIG_SETMASK, inherited_mask)

        lifeline, _never_written = os.pipe()
        settings = {
            FOLDER_VARIABLE: folder,
            LIFELINE_VARIABLE: f"/proc/{os.getpid()}/fd/{lifeline}",
            "MPI4PY_RC_FINALIZE": "false",  # It would wait for the dead.
        }
        import subprocess  # slow to import, and every rank loads this module

        # The rank needs the descriptors that the launcher gave us.
        self._child = subprocess.Popen(
            program, env=os.environ | settings, close_fds=False, preexec_fn=set_up
        )

    def keep(self, poll_seconds: float) -> None:
        """Stay until the job is over."""
        is_told_to_end = False
        while not _is_gone(self._folder):
            if not self._segments:
                self._read_segments()
            received = signal.sigtimedwait(self._awaited, poll_seconds)
            if received and received.si_signo != signal.SIGCHLD:
                is_told_to_end |= self._pass_on(received)
            elif (status := self._collect()) is not None:
                self._read_segments()
                if is_told_to_end and status != 0:
                    report(self._folder, TERMINATED, self._rank)
                    status = shell_status(status)
                report(self._folder, ENDED, self._rank, status)

    def clean_up(self) -> None:
        if self._status is None:
            self._child.kill()
            self._child.wait()
        for path in self._segments:
            with suppress(OSError):
                os.unlink(path)

    def _pass_on(self, received: signal.struct_siginfo) -> bool:
        """See that the rank gets a signal. True if it means that the job is to end."""
        is_from_launcher = received.si_pid == os.getppid()
        # mpiexec signals our whole process group. With cgroups, Slurm may signal only its task.
        is_slurm_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
        if self._status is None and (is_slurm_task or not is_from_launcher):
            os.kill(self._child.pid, received.si_signo)
        return is_from_launcher and received.si_signo in ENDING_SIGNALS

    def _collect(self) -> int | None:
        """Return the rank's status if it has just ended: negative for a signal."""
        if self._status is not None:
            return None
        pid, change = os.waitpid(self._child.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid == 0:
            return None
        if os.WIFSTOPPED(change):
            report(self._folder, STOPPED, self._rank)
        elif os.WIFCONTINUED(change):
            with suppress(OSError):
                entry(self._folder, STOPPED, self._rank).unlink()
        else:
            self._status = self._child.returncode = os.waitstatus_to_exitcode(change)
        return self._status

    def _read_segments(self) -> None:
        with suppress(OSError):
            self._segments = entry(self._folder, STARTED, self._rank).read_text().split()


def _sign_off_for_rank() -> None:
    """Hydra fails a job in which a PMI connection closes without this word."""
    with suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        os.write(descriptor, b"cmd=finalize\n")
        # Replies that the rank never read come first.
        while select.select([descriptor], [], [], _LAUNCHER_REPLY_SECONDS)[0]:
            reply = os.read(descriptor, 4096)
            if not reply or b"finalize_ack" in reply:
                return


def main(folder: str, poll_seconds: str, *program: str) -> int | str:
    if _is_gone(folder):
        return (
            f"mpicoll: error: {os.uname().nodename} cannot see {folder}. Start a resilient job "
            "from a directory that all of its nodes share."
        )
    keeper = _Keeper(folder, list(program))
    try:
        keeper.keep(float(poll_seconds))
    finally:
        keeper.clean_up()
    _sign_off_for_rank()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
