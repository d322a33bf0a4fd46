"""Forks a child that leaves the rank's MPI, exit handlers and signal handlers alone."""

from __future__ import annotations

import ctypes
import fcntl
import gc
import io
import os
import signal
import stat
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from mpicoll._launch.output import flush_output

_PR_SET_PDEATHSIG = 1
_ORPHAN_CHECK_SECONDS = 0.2
_OPEN_FILES = "/proc/self/fd"

# Looked up here, since another thread may hold the dynamic linker's lock at a fork.
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


class Child:
    """`start` runs a function in a fork of this process."""

    def __init__(self) -> None:
        self.pid = 0
        self.fate: str | None = None  # how it ended, once it is reaped

    def start(self, main: Callable[[], None]) -> None:
        parent = os.getpid()
        is_main_thread = threading.current_thread() is threading.main_thread()
        flush_output()  # or the child would print it again
        # Until the child has its own handlers, a signal would run the rank's there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        is_collecting = gc.isenabled()
        gc.disable()
        try:
            with warnings.catch_warnings():
                # Python warns of any fork beside threads. The child takes no lock of ours.
                warnings.simplefilter("ignore", DeprecationWarning)
                self.pid = os.fork()
            if self.pid == 0:
                _live(main, parent, is_main_thread, mask)
        finally:
            if os.getpid() != parent:
                os._exit(1)
            if is_collecting:
                gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def has_ended(self, options: int = os.WNOHANG) -> bool:
        if self.fate is None and self.pid:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # the program reaps its children itself
                self.fate = "has ended"
            else:
                self.fate = _describe(os.waitstatus_to_exitcode(status)) if pid else None
        return self.fate is not None or not self.pid

    def end_by(self, deadline: float) -> None:
        """Reaps the child, and kills it first if it is still there at the deadline."""
        try:
            while not self.has_ended() and time.monotonic() < deadline:
                time.sleep(0.0005)
        finally:
            if not self.has_ended():
                os.kill(self.pid, signal.SIGKILL)
                self.has_ended(0)


def _describe(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def _live(main: Callable[[], None], parent: int, is_main_thread: bool, mask: set[int]) -> NoReturn:
    status = 1
    try:
        gc.freeze()  # the finalizers of the rank's garbage are the rank's to run
        gc.enable()
        _die_with(parent, is_main_thread)
        _unlock_output()
        _reopen_inputs()
        # Ctrl-C and a scheduler's warning go to every process. What follows is up to the rank.
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # its thread pool does not survive a fork
        main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(status)


def _die_with(parent: int, is_main_thread: bool) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_ORPHAN_CHECK_SECONDS)
        os._exit(1)

    # The kernel's signal needs no GIL, but it comes when the forking thread ends.
    if not (is_main_thread and _prctl and _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0) == 0):
        threading.Thread(target=watch, daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _unlock_output() -> None:
    """A thread that was printing at the fork does not exist here, and still has the lock."""
    for stream in (sys.stdout, sys.stderr):
        if type(buffer := getattr(stream, "buffer", None)) is io.BufferedWriter:
            # In place, for the log handlers that hold it. This also drops that thread's text.
            io.BufferedWriter.__init__(buffer, buffer.raw)


def _reopen_inputs() -> None:
    """Forks share the position in an open file, so each would read only some of it."""
    with suppress(OSError):
        for number in map(int, os.listdir(_OPEN_FILES)):
            with suppress(OSError):
                flags, mode = fcntl.fcntl(number, fcntl.F_GETFL), os.fstat(number).st_mode
                is_seekable = stat.S_ISREG(mode) or stat.S_ISDIR(mode)
                if is_seekable and flags & os.O_ACCMODE == os.O_RDONLY:
                    own = os.open(f"{_OPEN_FILES}/{number}", flags & ~os.O_NOFOLLOW)
                    try:
                        os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                        os.dup2(own, number, os.get_inheritable(number))
                    finally:
                        os.close(own)
