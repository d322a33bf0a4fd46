"""What Linux lets us see of the processes of this node."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

_STATE, _PARENT, _FLAGS, _STARTED = 0, 1, 6, 19  # of /proc/PID/stat, after the name
_FORKED_WITHOUT_EXEC = 0x40
_CODE_OF_MPI4PY = rb"(?m)^(\w+)-(\w+) ..x. .*/mpi4py/MPI\.[^/\n]*$"
# Not any OSError, since a signal handler's TimeoutError is one.
_HIDDEN = FileNotFoundError, PermissionError, ProcessLookupError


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
    return fields[_STATE], fields[_STARTED]


def this_process() -> Process | None:
    pid = os.getpid()
    try:
        if os.readlink("/proc/self") != str(pid):  # /proc is that of another namespace
            return None
        return Process(pid, _inspect(pid)[1], (os.stat("/proc/self/ns/pid").st_ino, os.getuid()))
    except (OSError, IndexError):
        return None


def _read(pid: int | str, name: str) -> bytes:
    """Nothing, if the process is gone or hidden."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except _HIDDEN:
        return b""


def _field(pid: int | str, index: int) -> bytes:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return fields[index] if fields else b"0"


def parent_of(pid: int) -> int:
    return int(_field(pid, _PARENT))


def is_stopped(pid: int) -> bool:
    return _field(pid, _STATE) == b"T"


def has_forked_without_exec() -> bool:
    return bool(int(_field("self", _FLAGS)) & _FORKED_WITHOUT_EXEC)


def children() -> dict[int, list[int]]:
    """Of every process that has any."""
    found: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        found.setdefault(parent_of(pid), []).append(pid)
    return found


def first_environment(pid: int) -> dict[str, str]:
    """The one that the process was started with."""
    entries = (entry.partition("=") for entry in os.fsdecode(_read(pid, "environ")).split("\0"))
    return {name: value for name, _, value in entries}


def socket_behind(pid: int | str, descriptor: str) -> str | None:
    try:
        target = os.readlink(f"/proc/{pid}/fd/{descriptor}") if descriptor else ""
    except _HIDDEN:
        return None
    return target if target.startswith("socket:") else None


def code_of_mpi4py(pid: int | str) -> list[range]:
    """The addresses at which the process has the code of `mpi4py.MPI`."""
    spans = re.findall(_CODE_OF_MPI4PY, _read(pid, "maps"))
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def has_mpi(pid: int) -> bool:
    return bool(code_of_mpi4py(pid))
