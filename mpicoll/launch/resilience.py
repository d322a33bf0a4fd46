"""What a rank tells `mpicoll run --resilient`. In any other launch, nothing here has an effect."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# Names the folder of empty files through which ranks and their keepers report.
FOLDER_VARIABLE = "MPICOLL_STATUS_FOLDER"


def is_resilient() -> bool:
    """Whether the job outlives a dead rank. If so, no rank may call MPI_Finalize."""
    return bool(os.environ.get(FOLDER_VARIABLE))


def report_lost(world_ranks: Iterable[int]) -> None:
    """The job goes on without these ranks: it does not wait for them, and ignores their status."""
    for rank in world_ranks:
        _report(f"lost.{rank}")


def _report(name: str) -> None:
    if is_resilient():
        with suppress(FileNotFoundError):  # The job is over.
            Path(os.environ[FOLDER_VARIABLE], name).touch()
