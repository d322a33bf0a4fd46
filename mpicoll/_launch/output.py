"""Gets what a rank prints to its launcher, which may kill the rank at any moment with no notice."""

from __future__ import annotations

import atexit
import ctypes
import io
import os
import sys
from contextlib import suppress
from functools import cache
from threading import Event, Lock

from mpicoll._launch.threads import start_thread

_FLUSH_SECONDS = 0.1
# Before a job is ended: for the other ranks to flush, and for the launcher to pass that on.
FORWARDING_SECONDS = _FLUSH_SECONDS + 0.2


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _plain_streams() -> list[io.TextIOWrapper]:
    """Not one that the program has put on top of something else, which may not expect threads."""
    return [
        stream
        for stream in (sys.stdout, sys.stderr, sys.__stdout__)
        if type(stream) is io.TextIOWrapper
        and type(getattr(stream.buffer, "raw", stream.buffer)) is io.FileIO
    ]


def send_whole_lines() -> None:
    """One write for each line, so that it has left even if compiled code then keeps the GIL."""
    for stream in _plain_streams():
        with suppress(OSError, ValueError):
            stream.reconfigure(line_buffering=True)


@cache
def keep_flushing() -> None:
    """For unfinished lines, bytes, and what compiled code prints."""
    libc = ctypes.CDLL(None)
    c_stdout = ctypes.c_void_p.in_dll(libc, "stdout")
    is_exiting, flushing, process = Event(), Lock(), os.getpid()

    def flush_until_exit() -> None:
        while not is_exiting.wait(_FLUSH_SECONDS):
            with flushing:
                for stream in _plain_streams():
                    with suppress(OSError, ValueError):
                        stream.flush()
                libc.fflush(c_stdout)

    def stop() -> None:
        """Python aborts if a thread still has a stream's lock at its end."""
        if os.getpid() == process:
            is_exiting.set()
            thread.join()

    # Nor must a child inherit that lock while it is taken.
    os.register_at_fork(
        before=flushing.acquire, after_in_parent=flushing.release, after_in_child=flushing.release
    )
    thread = start_thread(flush_until_exit, "mpicoll-output")
    atexit.register(stop)
