"""Threads that wait in the engine, which cannot see a wait on a torch future.

One stands in for the background thread, which a future's callback may block for any time: it may
even wait for another future. One keeps the deadlines of receives running.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from mpicoll._engine.progress import poll_until
from mpicoll.work import Work

_DELAY_SECONDS = 0.2

_lock = threading.Lock()
# One timer serves all that come before it fires: a thread for each would slow a small DDP step.
_awaited: list[threading.Event] = []
_receives: deque[Work] = deque()  # not empty while a thread waits for them, or is about to


def _start_soon(action: Callable[[], None]) -> None:
    timer = threading.Timer(_DELAY_SECONDS, action)
    timer.name, timer.daemon = "mpicoll-relief", True
    timer.start()


def stand_by_until(done: threading.Event) -> None:
    """Unless `done` is set soon, another thread advances all work until it is."""
    with _lock:
        if not _awaited:
            _start_soon(_relieve)
        _awaited.append(done)


def _relieve() -> None:
    with _lock:
        blocked = [done for done in _awaited if not done.is_set()]
        _awaited.clear()
    poll_until(lambda: all(done.is_set() for done in blocked), None)


def keep_waiting_for(receive: Work) -> None:
    """A receive's deadline runs only while someone waits for it."""
    with _lock:
        if not _receives:
            _start_soon(_wait_for_receives)
        _receives.append(receive)


def _wait_for_receives() -> None:
    """With a limit, since the program is not known to be blocked."""
    while True:
        if _receives[0]._await(_DELAY_SECONDS):
            with _lock:
                _receives.popleft()
                if not _receives:
                    return
