"""Sets up a group's shared segment, on all of its ranks or on none."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from mpicoll.errors import raise_first_problem
from mpicoll.native import how_to_build
from mpicoll.step import Program
from mpicoll.transports.interface import Meeting
from mpicoll.transports.mpi.link import Link

if TYPE_CHECKING:
    from mpicoll.transports.shm._native import Channel


def _usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _attach(path: str, rank: int, size: int, crowded: bool) -> Channel:
    from mpicoll.transports.shm import _native

    descriptor = os.open(path, os.O_RDWR)
    try:
        # Reserved now, so that a full file system is an error here and not SIGBUS later. Each rank
        # reserves its own part, which puts those pages on its NUMA node.
        start = _native.slots_offset(rank, size) if rank else 0
        os.posix_fallocate(descriptor, start, _native.slots_offset(rank + 1, size) - start)
        return _native.Channel(descriptor, rank, size, crowded)
    finally:
        os.close(descriptor)


def open_meeting(link: Link) -> Program[Meeting]:
    folder = os.environ.get("MPICOLL_SHM_DIR") or "/dev/shm"
    path = os.path.join(folder, f"mpicoll-{os.getpid()}-{os.urandom(8).hex()}")
    remedy = f"Free space in {folder}, or set MPICOLL_SHM_DIR to another folder in memory"
    problem = None
    try:
        try:
            from mpicoll.transports.shm.meeting import ShmMeeting

            if link.rank == 0:
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
        except ImportError:
            problem = f"the native module is not built. {how_to_build()}"
        except OSError as error:
            problem = f"the segment cannot be made ({error.strerror}). {remedy}"
        offers = yield from link.allgather_objects((problem, path, _usable_cores()))
        problems, paths, cores = zip(*offers, strict=True)
        raise_first_problem(problems, range(link.size))

        path = paths[0]
        try:
            channel = _attach(path, link.rank, link.size, len(set().union(*cores)) < link.size)
        except (OSError, ValueError) as error:
            problem = f"the segment cannot be reserved ({error}). {remedy}"
        raise_first_problem((yield from link.allgather_objects(problem)), range(link.size))
        return ShmMeeting(channel, link.size)
    finally:
        # All have attached or given up. Every rank tries, in case rank 0 dies first.
        with suppress(OSError):
            os.unlink(path)
