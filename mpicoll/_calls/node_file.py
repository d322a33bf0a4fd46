"""A file in memory that all of a group's ranks on one node hold open."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mpicoll import _settings as settings
from mpicoll._engine.call import BARRIER, Call
from mpicoll._engine.inner import Inner, Program
from mpicoll._engine.progress import is_interruption
from mpicoll._faults.members import Roster
from mpicoll.errors import name_bytes

# MPI's own files are sparse, and it dies of SIGBUS if it finds the folder full.
_SPARED_SHARE, _MOST_SPARED = 1 / 4, 256 << 20
# A signal undoes a reservation, and its handler waits for one.
_RESERVED_AT_ONCE = 16 << 20


class NodeFile:
    """It loses its name before it takes any memory, so that goes back however the ranks end.

    All of the group's ranks take each step, so a step notes its `problem` and does not raise. A
    rank that is alone on its node gets no file.
    """

    def __init__(self, inner: Inner, roster: Roster, nbytes: int) -> None:
        self._inner, self._nbytes = inner, nbytes
        self._leader, self._is_alone = min(roster.on_node), len(roster.on_node) == 1
        self._folder = settings.shm_folder()
        self.descriptor = -1
        self.problem: str | None = None

    def __enter__(self) -> NodeFile:
        return self

    def __exit__(self, *_: object) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    @contextmanager
    def noting(self, failing: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if is_interruption(error):
                raise
            self._note(f"{failing} ({getattr(error, 'strerror', None) or error})")

    def _note(self, trouble: str) -> None:
        self.problem = self.problem or (
            f"{trouble}. Free space in {self._folder} or enlarge it, or set MPICOLL_SHM_DIR to "
            "another folder in memory"
        )

    def open(self) -> Program[None]:
        path = os.path.join(self._folder, f"mpicoll-{os.getpid()}-{os.urandom(8).hex()}")
        makes = self._inner.rank == self._leader and not self._is_alone
        try:
            if makes and not self.problem:
                with self.noting("the shared file cannot be made"):
                    self._make(path)
            offers = yield from self._inner.allgather_objects(makes and (path, self.problem))
            if not self._is_alone and not makes:
                path, self.problem = offers[self._leader]
                with self.noting("the shared file cannot be opened"):
                    self.descriptor = -1 if self.problem else os.open(path, os.O_RDWR)
            yield from self._inner.run(Call(BARRIER))
        finally:
            with suppress(FileNotFoundError):  # every rank tries, in case the leader dies first
                if self.descriptor >= 0:
                    os.unlink(path)

    def _make(self, path: str) -> None:
        space = os.statvfs(self._folder)
        spared = min(int(space.f_blocks * space.f_frsize * _SPARED_SHARE), _MOST_SPARED)
        free = space.f_bavail * space.f_frsize
        if space.f_blocks and self._nbytes > free - spared:
            self._note(
                f"{name_bytes(self._nbytes)} of shared memory do not fit: {name_bytes(free)} are "
                f"free, and MPI may need {name_bytes(spared)} of that"
            )
            return
        self.descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)

    def reserve(self, start: int, end: int) -> Program[None]:
        """So that a full file system is an error here, and not SIGBUS later."""
        with self.noting("shared memory cannot be reserved"):
            for at in range(start, end if self.descriptor >= 0 else 0, _RESERVED_AT_ONCE):
                os.posix_fallocate(self.descriptor, at, min(end - at, _RESERVED_AT_ONCE))
                yield True
