"""A stand-in for the background thread, which a future's callback may block for any time.

The callback may even wait for another future, and a wait on a torch future advances nothing.
"""

from __future__ import annotations

import threading

from mpicoll._engine.progress import poll_until

_DELAY_SECONDS = 0.2

_lock = threading.Lock()
# One timer serves all that come before it fires: a thread for each would slow a small DDP step.
_awaited: list[threading.Event] = []


def stand_by_until(done: threading.Event) -> None:
    """Unless `done` is set soon, another thread advances all work until it is."""
    with _lock:
        if not _awaited:
            timer = threading.Timer(_DELAY_SECONDS, _relieve)
            timer.name, timer.daemon = "mpicoll-relief", True
            timer.start()
        _awaited.append(done)


def _relieve() -> None:
    with _lock:
        blocked = [done for done in _awaited if not done.is_set()]
        _awaited.clear()
    poll_until(lambda: all(done.is_set() for done in blocked), None)
