"""Ends the job when a thread is stuck inside NCCL past its deadline.

NCCL blocks the caller while it connects to a peer. No signal reaches it there, and aborting a
communicator that another thread is using is unsafe.
"""

from __future__ import annotations

import sys
import threading
import time
from functools import cache

from mpicoll._clock import awake

_GRACE_SECONDS = 1.0
_CHECK_SECONDS = 0.2

# By whatever is inside NCCL: the call's name and its deadline, by `awake`.
inside: dict[object, tuple[str, float | None]] = {}


@cache
def start() -> None:
    from mpi4py import MPI  # which starts MPI, and a Dummy does without

    rank = MPI.COMM_WORLD.rank
    threading.Thread(target=_watch, args=(rank,), name="mpicoll-watchdog", daemon=True).start()


def _watch(rank: int) -> None:
    from mpicoll._launch.exits import end_job

    overdue_since: dict[object, float] = {}
    while True:
        time.sleep(_CHECK_SECONDS)
        now, entries = awake(), inside.copy()
        overdue_since = {
            key: overdue_since.get(key, now)
            for key, (_, deadline) in entries.items()
            if deadline is not None and now > deadline
        }
        for key, since in overdue_since.items():
            if now - since >= _GRACE_SECONDS:
                sys.stderr.write(
                    f"mpicoll: {entries[key][0]}: rank {rank} of the job is stuck inside NCCL past "
                    "the deadline and cannot be interrupted, so the job ends. NCCL_DEBUG=INFO "
                    "shows what it waits for; MPICOLL_TRANSPORT=mpi does without it.\n"
                )
                end_job()
