"""Starts a background thread that leaves signals to the program's own threads."""

from __future__ import annotations

import signal
from collections.abc import Callable
from threading import Thread


def start_thread(target: Callable[[], None], name: str) -> Thread:
    thread = Thread(target=target, name=name, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread
