"""The deadline of MPI_Init, which waits for every rank and cannot be left. So it ends the job."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from mpicoll import _settings as settings
from mpicoll._clock import awake
from mpicoll._launch import lineage, output, processes, variables
from mpicoll._launch.threads import start_thread
from mpicoll.errors import logger, name_ranks

# A timeout that suits calls may be shorter than Python takes to start on a busy node.
_LEAST_SECONDS = 5
# A rank that cannot see who is missing lets one that can speak first.
_WITNESS_FIRST_SECONDS = 1.5
_LOOK_SECONDS = 0.1


@contextmanager
def enforced(timeout: float | None) -> Iterator[None]:
    """For a body that releases the GIL."""
    has_started, began = Event(), awake()
    limit, warn_after = max(timeout or math.inf, _LEAST_SECONDS), settings.warn_after()
    place = variables.place(os.environ)

    def outlasts(seconds: float) -> bool:
        while awake() - began < seconds:
            if has_started.wait(_LOOK_SECONDS):
                return False
        return not has_started.is_set()

    def watch() -> None:
        if warn_after < limit and outlasts(warn_after):
            present, absent = _look_around(place)
            if place.rank == min(present):
                whom = name_ranks(absent) if absent else "MPI to start"
                text = "mpicoll: init: rank %d has waited %.0f s for %s, and goes on waiting"
                logger.warning(text, place.rank, warn_after, whom)
        if outlasts(limit):
            present, absent = _look_around(place)
            is_witness = bool(absent) and place.rank == min(present)
            if outlasts(0 if is_witness else limit + _WITNESS_FIRST_SECONDS):
                _end(place, _complaint(place, present, absent, limit))

    watcher = start_thread(watch, "mpicoll-start")
    try:
        yield
    finally:
        has_started.set()
        watcher.join()


def _look_around(place: variables.Place) -> tuple[set[int], set[int]]:
    """The ranks that are seen to have reached MPI, and those that are seen not to have."""
    children = processes.children()

    def has_arrived(pid: int) -> bool:
        if processes.has_mpi(pid):
            return not processes.is_stopped(pid)
        return any(map(has_arrived, children.get(pid, ())))

    launcher = processes.parent_of([os.getpid(), *lineage.rank_ancestors()][-1])
    present, seen = {place.rank}, set(range(place.size) if place.local_size == place.size else ())
    for pid in children.get(launcher, ()):
        if variables.has_launcher(env := processes.first_environment(pid)):
            seen.add(rank := variables.place(env).rank)
            if has_arrived(pid):
                present.add(rank)
    return present, seen - present


def _complaint(place: variables.Place, present: set[int], absent: set[int], limit: float) -> str:
    remedy = "Look there for a hang or an exit before init; if it is only slow, raise the timeout"
    if absent:
        return f"{name_ranks(absent)} did not arrive within {limit:g} s. {remedy}"
    text = f"MPI did not start within {limit:g} s, though {name_ranks(present)} arrived"
    if len(present) < place.size:
        text += ". A rank on another node is missing, or the network does not join the nodes"
    return f"{text}. Run `mpicoll doctor` under this launcher, or raise the timeout"


def _end(place: variables.Place, complaint: str) -> None:
    try:
        sys.stderr.write(
            f"[rank {place.rank}] mpicoll.CollectiveTimeout: init: {complaint}. MPI cannot give up "
            "its start, so this ends the job.\n"
        )
        output.flush_output()
        time.sleep(output.FORWARDING_SECONDS)
        if "PMI_FD" in os.environ:  # as MPI_Abort says it. Else srun waits for the missing rank
            os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=1\n")
    finally:
        os._exit(1)
