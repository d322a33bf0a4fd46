"""Ends the job when a thread is stuck inside NCCL or CUDA past its deadline.

NCCL blocks the caller while it connects to a peer, and CUDA while it loads a kernel behind one that
runs. No signal reaches it there, and aborting a communicator that another thread is using is
unsafe. watchdog.c does the watching.
"""

from __future__ import annotations

import threading
from functools import cache

from mpicoll._engine import _native


@cache
def start() -> None:
    from mpi4py import MPI  # which starts MPI, and a Dummy does without

    rank = MPI.COMM_WORLD.rank
    threading.Thread(target=_watch, args=(rank,), name="mpicoll-watchdog", daemon=True).start()


def _watch(rank: int) -> None:
    from mpicoll._launch.exits import end_job

    _native.await_stuck(rank)
    end_job()
