"""Drives pending operations: inside any wait, and from a background thread where MPI allows one."""

from __future__ import annotations

import os
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from time import monotonic, sleep
from typing import Any, TypeVar

from mpicoll.errors import logger
from mpicoll.operation import Operation, Runner

T = TypeVar("T")

# A wait that sees no progress spins, then yields, then sleeps for a share of the time it has
# waited. So a long wait costs little processor time, and waking adds little to any wait.
_SPIN_SECONDS = 20e-6
_YIELD_SECONDS = 20e-3  # longer than a wave of a large transfer, whose progress MPI does not show
_BACKGROUND_YIELD_SECONDS = 2e-3  # it shares a core with the program
_SLEEP_SHARE = 1 / 16
_LONGEST_SLEEP = 4e-3

_NAP_SECONDS = 1e-3
_ALERT_SECONDS = 0.05
_LISTEN_SECONDS = 0.2

# Dicts as ordered sets; `list(...)` takes a snapshot of one atomically.
open_runners: dict[Runner, None] = {}
busy_runners: dict[Runner, None] = {}
waiting_threads: set[int] = set()
due_callbacks: deque[Callable[[], object]] = deque()


def rest(idle: float, sleep_after: float = _YIELD_SECONDS) -> None:
    """Gives way, after `idle` seconds without progress."""
    if idle > sleep_after:
        sleep(min(idle * _SLEEP_SHARE, _LONGEST_SLEEP))
    elif idle > _SPIN_SECONDS:
        os.sched_yield()


def refuse_reentry() -> int:
    """This thread's id, unless a signal handler has interrupted it inside the library."""
    thread = get_ident()
    if thread in waiting_threads:
        raise RuntimeError(
            "mpicoll was called from a signal handler during a wait. Set a flag in the handler, "
            "and make the call once the wait has returned"
        )
    return thread


def is_from_signal_handler(error: BaseException) -> bool:
    """Such an exception only happens to strike inside a check, and says nothing of its argument."""
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def release_callbacks(operation: Operation) -> None:
    """Two threads may race here; each callback goes to one of them."""
    with suppress(IndexError):
        while True:
            due_callbacks.append(operation.callbacks.pop(0))


def run_callbacks() -> None:
    """Callbacks run with no lock held and outside the wait, so they may make calls of their own."""
    thread = get_ident()
    was_waiting = thread in waiting_threads
    waiting_threads.discard(thread)
    try:
        while due_callbacks:
            try:
                callback = due_callbacks.popleft()
            except IndexError:
                break
            try:
                callback()
            except Exception:
                logger.exception("mpicoll: a done callback raised")
    finally:
        if was_waiting:
            waiting_threads.add(thread)


def advance_all() -> bool:
    moved = False
    for runner in list(busy_runners):
        if not runner.lock.locked() and runner.advance():
            moved = True
    if due_callbacks:
        run_callbacks()
    return moved


def poll_until(finished: Callable[[], object], timeout: float | None) -> bool:
    """Advances every group until `finished()`. False if the timeout passed first."""
    start = moved_at = monotonic()
    while not finished():
        moved = advance_all()
        now = monotonic()
        if timeout is not None and now - start >= timeout:
            return bool(finished())
        if moved:
            moved_at = now
        else:
            rest(now - moved_at)
    return True


def inside(runner: Runner, action: Callable[..., T], *arguments: Any) -> T:
    """Runs anything that takes a runner's lock. An exception that cuts it short, as from a signal
    handler, breaks the runner's group."""
    thread = refuse_reentry()
    try:
        waiting_threads.add(thread)
        return action(*arguments)
    except BaseException as error:
        runner.interrupt(error)
        raise
    finally:
        waiting_threads.discard(thread)
        if due_callbacks:
            run_callbacks()


def wait(operation: Operation, timeout: float | None, *, until_launched: bool = False) -> bool:
    def finished() -> bool:
        return operation.done or (until_launched and operation.launched)

    operation.runner.check_process(operation.kind)
    return inside(operation.runner, poll_until, finished, timeout)


class _Background:
    """Advances work while no thread waits, and answers ranks that ask where this one is."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._asleep = False
        self._stopping = False

    def start(self) -> None:
        if self._thread is None:
            self._stopping = False
            self._thread = threading.Thread(target=self._run, name="mpicoll-progress", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopping = True
            self._wake.set()
            thread.join()

    def notify(self) -> None:
        if self._asleep:
            self._asleep = False
            self._wake.set()

    def _run(self) -> None:
        # For a while after work it only naps, which spares each new call the cost of waking it.
        active_at = moved_at = listened_at = float("-inf")
        while not self._stopping:
            now = monotonic()
            if now - listened_at > _LISTEN_SECONDS:
                listened_at = now
                self._guarded(self._listen)
            if busy_runners and not waiting_threads:
                if self._guarded(advance_all):
                    moved_at = monotonic()
                rest(monotonic() - moved_at, _BACKGROUND_YIELD_SECONDS)
                active_at = now
            elif now - active_at < _ALERT_SECONDS:
                sleep(_NAP_SECONDS)
            else:
                self._wake.clear()
                self._asleep = True
                idle = not busy_runners and not self._stopping
                if self._wake.wait(_LISTEN_SECONDS if idle else _ALERT_SECONDS):
                    active_at = monotonic()
                self._asleep = False

    @staticmethod
    def _listen() -> None:
        for runner in list(open_runners):
            runner.listen()

    @staticmethod
    def _guarded(action: Callable[[], object]) -> object:
        try:
            return action()
        except Exception:
            # The runner has broken its group, whose work now reports this.
            logger.debug("mpicoll: background progress failed", exc_info=True)
            return False


background = _Background()


def _forget_parent() -> None:
    open_runners.clear()
    busy_runners.clear()
    waiting_threads.clear()
    due_callbacks.clear()
    background._thread = None


os.register_at_fork(after_in_child=_forget_parent)
