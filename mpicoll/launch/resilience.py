"""What a rank tells `mpicoll run --resilient`. In any other launch, nothing here has an effect."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpicoll.launch import keeper

_SEGMENT_OF_MPI = re.compile(
    r" (/\S+/(?:mpich_shm_|sm_segment\.|vader_segment\.|Intel_MPI_)[^\s/]+)$", re.MULTILINE
)


def is_resilient() -> bool:
    """Whether the job outlives a dead rank. If so, no rank may call MPI_Finalize."""
    return bool(os.environ.get(keeper.FOLDER_VARIABLE))


def report_lost(world_ranks: Iterable[int]) -> None:
    """The job goes on without these ranks: it does not wait for them, and ignores their status."""
    for rank in world_ranks:
        _report(keeper.LOST, rank)


@contextmanager
def starting_mpi() -> Iterator[None]:
    """MPI_Init waits for every rank, so the job has to end if one is gone before it returns."""
    if not is_resilient():
        yield
        return
    rank = keeper.own_rank()
    _report(keeper.STARTING, rank)
    yield
    # MPI_Finalize would have removed these files. The keeper does, once no rank can need them.
    with suppress(OSError):
        segments = set(_SEGMENT_OF_MPI.findall(Path("/proc/self/maps").read_text(errors="replace")))
        keeper.entry(os.environ[keeper.FOLDER_VARIABLE], keeper.STARTED, rank).write_text(
            "\n".join(segments)
        )


def _report(event: str, rank: int) -> None:
    if is_resilient():
        keeper.report(os.environ[keeper.FOLDER_VARIABLE], event, rank)
