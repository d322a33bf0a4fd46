"""What running a program unchanged does once the program has imported mpi4py.MPI."""

from __future__ import annotations

import copyreg
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from mpi4py import MPI

from mpicoll._groups import departures
from mpicoll._launch import exits, lineage
from mpicoll.mpi4py import checked


def check_world() -> None:
    if lineage.is_child():
        return
    unchecked, world = MPI.COMM_WORLD, checked()

    def then_check(start: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start)
        def start_and_check(*arguments: Any, **keywords: Any) -> Any:
            provided = start(*arguments, **keywords)
            checked()
            return provided

        return start_and_check

    def pickled(comm: MPI.Intracomm) -> Any:
        """mpi4py pickles its own object by a name that is now the checked one's."""
        return (MPI.Intracomm, (world,)) if comm is unchecked else comm.__reduce__()

    vars(MPI).update(
        COMM_WORLD=world, Init=then_check(MPI.Init), Init_thread=then_check(MPI.Init_thread)
    )
    copyreg.pickle(MPI.Intracomm, pickled)
    _hide_threads()


def _hide_threads() -> None:
    """A program may wait until it has no other thread, and mpicoll's never ends."""
    listed = threading.enumerate

    def programs_own() -> list[threading.Thread]:
        return [thread for thread in listed() if not thread.name.startswith("mpicoll-")]

    vars(threading).update(enumerate=programs_own, active_count=lambda: len(programs_own()))


def end_job() -> None:
    """After an uncaught exception, for a program that has put its own excepthook over ours."""
    is_running = MPI.Is_initialized() and not MPI.Is_finalized() and not lineage.is_child()
    if is_running and MPI.COMM_WORLD.size > 1 and departures.exception_policy() == "abort":
        exits.end_job()
