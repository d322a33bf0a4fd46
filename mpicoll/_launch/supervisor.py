"""Follows a resilient job through its status folder, and decides when and how it has ended."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpicoll import _settings as settings
from mpicoll._clock import awake
from mpicoll._launch import keeper
from mpicoll.errors import LaunchError, name_ranks

_POLL_SECONDS = 0.05
# All keepers together look at a shared file system no more often than this.
_LOOKS_PER_SECOND = 500
# Removes the folder when its input closes, which it does even if this process is killed.
_JANITOR = 'trap "" HUP INT QUIT TERM USR1 USR2; read _; rm -rf -- "$0"'


def _poll_seconds(ranks: int) -> float:
    return max(_POLL_SECONDS, ranks / _LOOKS_PER_SECOND)


def keeper_command(folder: Path, ranks: int) -> list[str]:
    return [sys.executable, "-I", "-S", keeper.__file__, str(folder), f"{_poll_seconds(ranks):g}"]


@contextmanager
def status_folder(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700)
    except OSError as error:
        raise LaunchError(
            f"a resilient job keeps its status in {folder.parent}, but cannot write there "
            f"({error.strerror}). Start it from a writable directory that all of its nodes share."
        ) from None
    with subprocess.Popen(["/bin/sh", "-c", _JANITOR, folder], stdin=subprocess.PIPE):
        yield


def supervise(launcher: subprocess.Popen[bytes], folder: Path, ranks: int) -> int:
    """Wait for the job, and return its exit status."""
    job = _Job(folder, ranks)
    verdict, look_at = None, 0.0
    while launcher.poll() is None:
        if verdict is None and awake() >= look_at:
            verdict, look_at = job.verdict(), awake() + _poll_seconds(ranks)
        if verdict is not None:
            shutil.rmtree(folder, ignore_errors=True)  # This dismisses the keepers.
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(_POLL_SECONDS)
    if verdict is None:  # The launcher ended it: on a signal, MPI_Abort or the loss of a keeper.
        return keeper.shell_status(launcher.returncode) or 1
    return verdict


class _Job:
    def __init__(self, folder: Path, ranks: int) -> None:
        self._folder = folder
        self._everyone = set(range(ranks))
        self._statuses: dict[int, int] = {}
        self._patience = settings.exit_timeout()
        self._stuck_since: float | None = None

    def verdict(self) -> int | None:
        """The job's exit status, or None while it has to go on."""
        try:
            events = self._read()
        except FileNotFoundError:
            _say(f"ending the job, because its status folder {self._folder} was removed")
            return 1
        lost = events[keeper.LOST]
        if (events[keeper.TERMINATED] - lost) & set(self._statuses):
            return job_status(self._statuses, lost)
        excused = lost | events[keeper.LEFT]
        awaited = self._everyone - lost - set(self._statuses)
        if not awaited:
            if lingering := lost - set(self._statuses):
                _say(f"killing {name_ranks(lingering)}, which the job went on without")
            if killed := {rank for rank, status in self._statuses.items() if status < 0} - excused:
                _say(f"the job has failed, since no rank went on without {name_ranks(killed)}")
            return job_status(self._statuses, excused)

        obstacle = self._obstacle(awaited, events)
        if obstacle is None:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = awake()
        elif awake() - self._stuck_since > self._patience:
            _say(f"ending the job: {obstacle}")
            return job_status(self._statuses, excused) or 1
        return None

    def _obstacle(self, awaited: set[int], events: dict[str, set[int]]) -> str | None:
        """Why the ranks that are left will never end by themselves."""
        # Ranks that start MPI by importing mpi4py report nothing until they are through.
        is_doomed = any(self._statuses.values()) and not events[keeper.STARTED]
        is_starting = bool((events[keeper.STARTING] - events[keeper.STARTED]) & awaited)
        if is_doomed or (self._statuses and is_starting):
            return f"{name_ranks(self._statuses)} ended before MPI had started"
        if self._statuses and awaited <= events[keeper.STOPPED]:
            return f"all have ended but {name_ranks(awaited)}, stopped by a signal"
        return None

    def _read(self) -> dict[str, set[int]]:
        events: dict[str, set[int]] = defaultdict(set)
        for name in os.listdir(self._folder):
            event, *numbers = name.split(".")
            if event == keeper.ENDED:
                self._note_end(*map(int, numbers))
            elif event:  # Not a file that NFS has hidden.
                events[event].add(int(numbers[0]))
        return events

    def _note_end(self, rank: int, status: int) -> None:
        if rank not in self._statuses and status < 0:
            _say(f"rank {rank} was killed by signal {-status} ({signal.strsignal(-status)})")
        elif rank not in self._statuses and status > 0:
            _say(f"rank {rank} exited with status {status}")
        self._statuses[rank] = status


def job_status(statuses: dict[int, int], lost: set[int]) -> int:
    """0 if all finished but those that the others went on without. A negative status is a death
    by that signal."""
    of_members = [status for rank, status in sorted(statuses.items()) if rank not in lost]
    failures = sorted(filter(None, of_members), key=lambda status: status < 0)
    return keeper.shell_status(failures[0]) if failures else int(not of_members)


def _say(text: str) -> None:
    sys.stderr.write(f"mpicoll: {text}\n")
    sys.stderr.flush()
