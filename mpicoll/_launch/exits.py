"""Hooks on the ways that a process ends, and the means to end the whole job."""

from __future__ import annotations

import atexit
import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from mpi4py import MPI

from mpicoll._launch.output import FORWARDING_SECONDS
from mpicoll._launch.output import flush_output as flush_output
from mpicoll._launch.resilience import is_resilient

_ABORT_SECONDS = 3


def _ipython() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or _ipython() is not None


def end_job(delay: float = 0) -> NoReturn:
    flush_output()
    with suppress(KeyboardInterrupt):
        time.sleep(delay + FORWARDING_SECONDS)
    # Abort may hang. The job is over, so it does not matter that this clock runs during a stop.
    with suppress(ValueError):  # not the main thread
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_ABORT_SECONDS)
    MPI.COMM_WORLD.Abort(1)
    # MPICH may only ask its launcher to end the job, and return.
    try:
        time.sleep(_ABORT_SECONDS)
    finally:
        os._exit(1)


class _LastHandler:
    """`atexit` drops its handlers only after it has run them all. So `__del__` comes after the
    program's own, whenever they were registered, and while the interpreter is still whole."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._process = os.getpid()
        self._is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = os.getpid() == self._process

    def __del__(self) -> None:
        if self._is_exiting:
            self._action()


def before_finalize(action: Callable[[], None], *, then_finalize: bool) -> None:
    """Runs the action once: at exit, or when the program calls MPI.Finalize() itself."""
    pending = [action]

    def run_once(*_: object) -> None:
        if pending:
            pending.pop()()

    # MPI_Finalize begins by deleting the attributes of COMM_SELF.
    key = MPI.Comm.Create_keyval(delete_fn=run_once)
    MPI.COMM_SELF.Set_attr(key, True)

    def at_exit() -> None:
        if not MPI.Is_finalized():
            run_once()
            MPI.COMM_SELF.Delete_attr(key)
            if then_finalize:
                MPI.Finalize()

    def leave_mpi_running() -> None:
        run_once()
        MPI.COMM_SELF.Delete_attr(key)
        vars(MPI).update(Is_finalized=lambda: True, Finalize=lambda: None)

    if is_resilient():  # MPI_Finalize would wait for the dead
        vars(MPI).update(Finalize=leave_mpi_running)
    atexit.register(_LastHandler(at_exit))


def on_uncaught(action: Callable[[BaseException], None]) -> None:
    """Shows an uncaught exception with this rank's number, then runs the action."""
    previous, process, rank = sys.excepthook, os.getpid(), MPI.COMM_WORLD.rank
    stderr = sys.stderr

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # A later hook, such as torch's, collects our text to print once we return. We may not.
        if isinstance(sys.stderr, io.StringIO):
            sys.stderr = stderr
        if os.getpid() != process or MPI.Is_finalized():
            previous(kind, error, trace)
            return
        try:
            if previous is sys.__excepthook__:
                # One write, so that the tracebacks of several ranks do not interleave.
                lines = "".join(traceback.format_exception(kind, error, trace)).splitlines()
                sys.stderr.write("".join(f"[rank {rank}] {line}\n" for line in lines))
            else:
                sys.stderr.write(f"[rank {rank}] uncaught {kind.__name__}\n")
                previous(kind, error, trace)
        finally:
            action(error)

    def after_cell(result: Any) -> None:
        if result is not None and result.error_in_exec is not None:
            action(result.error_in_exec)

    sys.excepthook = hook
    if (shell := _ipython()) is not None:  # it never calls sys.excepthook
        shell.events.register("post_run_cell", after_cell)
