"""What a rank tells `mpicoll run --resilient`. In any other launch, nothing here has an effect."""

from __future__ import annotations

import ctypes
import os
import re
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpicoll._launch import keeper
from mpicoll.errors import warn_once

_SEGMENT_OF_MPI = re.compile(
    r" (/\S+/(?:mpich_shm_|sm_segment\.|vader_segment\.|Intel_MPI_)[^\s/]+)$", re.MULTILINE
)
_CLONE_FILES, _CLONE_PARENT = 0x400, 0x8000
_HOLDER_STACK_BYTES = 1 << 18
HOLDER_NAME = "mpicoll-holder"


def is_resilient() -> bool:
    """Whether the job outlives a dead rank. If so, no rank may call MPI_Finalize."""
    return bool(os.environ.get(keeper.FOLDER_VARIABLE))


def report_lost(world_ranks: Iterable[int]) -> None:
    """The job goes on without these ranks: it does not wait for them, and ignores their status."""
    for rank in world_ranks:
        _report(keeper.LOST, rank)


def report_left(world_ranks: Iterable[int]) -> None:
    """These left a group, and may still have work to do: the job ignores only their status."""
    for rank in world_ranks:
        _report(keeper.LEFT, rank)


def report_return() -> None:
    """This rank is in a group of all ranks again, so the job no longer goes on without it."""
    for event in (keeper.LOST, keeper.LEFT) if is_resilient() else ():
        entry = keeper.entry(os.environ[keeper.FOLDER_VARIABLE], event, keeper.own_rank())
        entry.unlink(missing_ok=True)


@contextmanager
def starting_mpi() -> Iterator[None]:
    """MPI_Init waits for every rank, so the job has to end if one is gone before it returns."""
    if not is_resilient():
        yield
        return
    rank = keeper.own_rank()
    _report(keeper.STARTING, rank)
    if lifeline := os.environ.pop(keeper.LIFELINE_VARIABLE, None):
        try:
            _hold_descriptors(lifeline)
        except OSError as error:
            warn_once(f"mpicoll: the job may not survive the death of rank {rank}: {error}")
    yield
    # MPI_Finalize would have removed these files. The keeper does, once no rank can need them.
    with suppress(OSError):
        segments = set(_SEGMENT_OF_MPI.findall(Path("/proc/self/maps").read_text(errors="replace")))
        keeper.entry(os.environ[keeper.FOLDER_VARIABLE], keeper.STARTED, rank).write_text(
            "\n".join(segments)
        )


def _hold_descriptors(lifeline: str) -> None:
    """Keep this rank's sockets open after its death, so that to MPI it has only gone silent.

    When a connection breaks, Open MPI aborts, MPICH fails calls that have nothing to do with it,
    and Slurm's PMIx plugin kills the step. So an idle process shares our table of descriptors,
    those yet to be opened too. All it does is read from a pipe that closes when the keeper exits.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.fopen.restype = ctypes.c_void_p
    pipe = ctypes.c_void_p(libc.fopen(os.fsencode(lifeline), b"re"))
    if not pipe:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), lifeline)
    libc.setbuf(pipe, None)  # The copy must not allocate: another thread may hold malloc's lock.
    stack = ctypes.create_string_buffer(_HOLDER_STACK_BYTES)
    stack_top = ctypes.c_void_p((ctypes.addressof(stack) + len(stack)) & ~15)

    # It inherits its name, and its deafness to signals, from this thread.
    name_file = Path("/proc/thread-self/comm")
    own_name = name_file.read_bytes().rstrip(b"\n")
    name_file.write_text(HOLDER_NAME)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if libc.clone(libc.fgetc, stack_top, _CLONE_FILES | _CLONE_PARENT, pipe) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "clone")
    finally:
        name_file.write_bytes(own_name)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Obituaries:
    """The ranks whose keepers have seen them end, on any node."""

    _LEAST_SECONDS, _SECONDS_PER_FILE = 0.2, 1e-3  # it may be a shared file system

    def __init__(self) -> None:
        self._ranks: set[int] = set()
        self._look_at = 0.0

    def __call__(self) -> set[int]:
        if is_resilient() and (now := time.monotonic()) > self._look_at:
            names = []
            with suppress(OSError):
                names = [name.split(".") for name in os.listdir(os.environ[keeper.FOLDER_VARIABLE])]
            self._look_at = now + max(self._LEAST_SECONDS, len(names) * self._SECONDS_PER_FILE)
            self._ranks = {int(name[1]) for name in names if name[0] == keeper.ENDED}
        return self._ranks


ended_ranks = _Obituaries()


def _report(event: str, rank: int) -> None:
    if is_resilient():
        keeper.report(os.environ[keeper.FOLDER_VARIABLE], event, rank)
