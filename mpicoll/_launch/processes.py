"""Tells for certain that another process of this node has ended, where Linux lets us see it."""

from __future__ import annotations

import os
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    started: bytes  # tells it from a later process with the same id
    scope: tuple[int, int]  # its PID namespace and user: only those who share both can see it

    def has_ended(self) -> bool:
        try:
            state, started = _inspect(self.pid)
        except (FileNotFoundError, ProcessLookupError):
            return True
        except (OSError, IndexError):
            return False
        return state in b"ZX" or started != self.started


def _inspect(pid: int) -> tuple[bytes, bytes]:
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        fields = file.read().rpartition(b")")[2].split()
    return fields[0], fields[19]


def this_process() -> Process | None:
    pid = os.getpid()
    try:
        if os.readlink("/proc/self") != str(pid):  # /proc is that of another namespace
            return None
        return Process(pid, _inspect(pid)[1], (os.stat("/proc/self/ns/pid").st_ino, os.getuid()))
    except (OSError, IndexError):
        return None
