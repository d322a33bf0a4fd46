"""Turns a scheduler's signals into a request to stop, which the ranks then agree on."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)

_is_watching = False
_was_requested = False
_forking = threading.local()


class _Watcher:
    """Only sets a flag, so a wait that it cuts into goes on, and the group stays whole."""

    def __init__(self, previous: Callable[[int, FrameType | None], object] | int | None) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _was_requested
        _was_requested = True
        if callable(self.previous):
            self.previous(number, frame)


def watch_signals() -> None:
    """Makes SIGUSR1 and SIGTERM a request to stop, which `Group.stop_requested()` reports.

    They then no longer end the process. Call it on every rank, from the main thread, and as early
    as you can: it needs no `init()`. A Python handler that the program has set still runs. One
    that is set later replaces ours, unless you call this again.
    """
    global _is_watching
    watchers = {number: _watcher_for(number) for number in _STOP_SIGNALS}
    if threading.current_thread() is not threading.main_thread():
        if all(signal.getsignal(number) is watcher for number, watcher in watchers.items()):
            return
        raise RuntimeError(
            "Python lets only the main thread set signal handlers. Call watch_signals() there; "
            "any thread may then call stop_requested()"
        )
    if not _is_watching:
        _guard_forks()
    _is_watching = True
    for number, watcher in watchers.items():
        signal.signal(number, watcher)
        # MPI and file libraries may take an interrupted system call for a failure. The program's
        # own handler, though, has to cut a blocking call short as it did before.
        signal.siginterrupt(number, callable(watcher.previous))


def stop_was_requested() -> bool:
    """Whether this process has had one of the signals since `watch_signals()`. It stays true."""
    return _was_requested


@cache
def warn_once_if_unwatched() -> None:
    if not _is_watching:
        logging.getLogger("mpicoll").warning(
            "stop_requested() cannot see this rank's signals, and SIGUSR1 or SIGTERM will end it. "
            "Call mpicoll.watch_signals() at the start of the program, on every rank."
        )


def _watcher_for(number: int) -> _Watcher:
    current = signal.getsignal(number)
    return current if isinstance(current, _Watcher) else _Watcher(current)


def _guard_forks() -> None:
    """Gives SIGTERM back to a forked child, since multiprocessing ends its workers with it.

    SIGUSR1 stays harmless there: Slurm sends it to every process of a task.
    """

    # Python drops a signal that reaches the child before these hooks have run.
    def hold() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def in_child() -> None:
        if isinstance(watcher := signal.getsignal(signal.SIGTERM), _Watcher):
            signal.signal(signal.SIGTERM, watcher.previous or signal.SIG_DFL)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=in_child)
