"""Notes the signals by which a scheduler asks a job to stop."""

from __future__ import annotations

import signal

_received: list[int] = []


def watch_signals() -> None:
    """Makes SIGUSR1 and SIGTERM show in `Group.stop_requested`, and no longer end the process."""
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: _received.append(received))


def stop_was_requested() -> bool:
    return bool(_received)
