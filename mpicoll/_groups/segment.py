"""Sets up a group's shared segment, on all of its ranks or on none."""

from __future__ import annotations

import os
from contextlib import suppress

from mpicoll._engine import _native
from mpicoll._engine.inner import Inner, Program
from mpicoll.errors import raise_first_problem


def _attach(engine: _native.Engine, path: str) -> None:
    rank, size = engine.rank, engine.size
    descriptor = os.open(path, os.O_RDWR)
    try:
        # Reserved now, so that a full file system is an error here and not SIGBUS later. Each rank
        # reserves its own part, which puts those pages on its NUMA node.
        start = _native.segment_offset(rank, size) if rank else 0
        os.posix_fallocate(descriptor, start, _native.segment_offset(rank + 1, size) - start)
        engine.attach(descriptor)
    finally:
        os.close(descriptor)


def share_memory(engine: _native.Engine) -> Program[None]:
    """Raises Unavailable, and leaves the engine on MPI, unless all ranks can."""
    folder = os.environ.get("MPICOLL_SHM_DIR") or "/dev/shm"
    path = os.path.join(folder, f"mpicoll-{os.getpid()}-{os.urandom(8).hex()}")
    remedy = f"Free space in {folder}, or set MPICOLL_SHM_DIR to another folder in memory"
    allgather, ranks, problem = Inner(engine).allgather_objects, range(engine.size), None
    try:
        try:
            if engine.rank == 0:
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
        except OSError as error:
            problem = f"the segment cannot be made ({error.strerror}). {remedy}"
        offers = yield from allgather((problem, path, os.sched_getaffinity(0)))
        problems, paths, cores = zip(*offers, strict=True)
        raise_first_problem(problems, ranks)

        path = paths[0]
        try:
            _attach(engine, path)
        except (OSError, ValueError) as error:
            problem = f"the segment cannot be reserved ({error}). {remedy}"
        problems = tuple((yield from allgather(problem)))
        engine.choose_link(not any(problems), len(set().union(*cores)) < engine.size)
        raise_first_problem(problems, ranks)
    finally:
        # All have attached or given up. Every rank tries, in case rank 0 dies first.
        with suppress(OSError):
            os.unlink(path)
