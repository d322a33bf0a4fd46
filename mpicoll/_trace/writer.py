"""Writes this rank's calls to its trace file, whose format docs/tracing.md gives.

Each line goes to the kernel at once, so a rank that is killed loses none but perhaps its last.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections import Counter
from functools import lru_cache
from itertools import count
from time import monotonic_ns
from typing import Any

from mpicoll._engine import _native
from mpicoll._engine.call import POINT_TO_POINT, Kind
from mpicoll._trace.history import described
from mpicoll.errors import logger

FORMAT, VERSION = "mpicoll-trace", 1


class TraceFile:
    def __init__(self, folder: str, rank: int, size: int) -> None:
        host, pid = socket.gethostname(), os.getpid()
        self._path = os.path.join(
            folder, f"rank-{rank}.{time.strftime('%Y%m%dT%H%M%S')}.{pid}.jsonl"
        )
        self._descriptor: int | None = None
        self.call_ids, self._group_ids = count(), count()
        self._groups_of: Counter[tuple[int, ...]] = Counter()
        try:
            os.makedirs(folder, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
            self._descriptor = os.open(self._path, flags, 0o666)
        except OSError as error:
            self._give_up(error)
        header = {"format": FORMAT, "version": VERSION, "rank": rank, "size": size, "host": host}
        self.write(json.dumps({**header, "epoch_ns": time.time_ns(), "clock_ns": monotonic_ns()}))

    def write(self, line: str) -> None:
        if self._descriptor is not None:
            try:
                os.write(self._descriptor, f"{line}\n".encode())
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        """The job matters more than its trace."""
        self._descriptor = None
        logger.warning(
            "mpicoll: cannot write %s (%s), so this rank goes on with no trace. Set MPICOLL_TRACE "
            "to a writable folder with space in it",
            self._path,
            error.strerror,
        )

    def add_group(self, name: str, world_ranks: tuple[int, ...]) -> int:
        """Ranks make the groups that they share in one order, so `nth` is the same on each."""
        group = next(self._group_ids)
        self._groups_of[world_ranks] += 1
        self.write(json.dumps(["group", group, name, world_ranks, self._groups_of[world_ranks]]))
        return group

    def disown(self) -> None:
        self._descriptor = None


@lru_cache(maxsize=1024, typed=True)
def _call_and_arguments(kind: Kind, details: tuple[Any, ...], label: str) -> str:
    record = described((0, 0, kind, details, label, 0.0, False, None))
    return json.dumps([record.call, record.arguments])[1:-1]


class Tracer:
    def __init__(self, file: TraceFile, name: str, world_ranks: tuple[int, ...]) -> None:
        self._file, self._group = file, file.add_group(name, world_ranks)

    def begin(self, entry: _native.Entry, /) -> int:
        call, text = next(self._file.call_ids), _call_and_arguments(*entry[2:5])
        number = "null" if entry[2] in POINT_TO_POINT else entry[1]
        self._file.write(f'["begin", {call}, {monotonic_ns()}, {self._group}, {number}, {text}]')
        return call

    def end(self, call: int, time_ns: int, error: str | None, /) -> None:
        text = "null" if error is None else json.dumps(error)
        self._file.write(f'["end", {call}, {time_ns}, {text}]')


_files: dict[str, TraceFile] = {}


def tracer_for(folder: str, rank: int, size: int, name: str, members: tuple[int, ...]) -> Tracer:
    """For a new group. `rank`, `size` and `members` are in the terms of the whole job."""
    if folder not in _files:
        file = _files[folder] = TraceFile(folder, rank, size)
        os.register_at_fork(after_in_child=file.disown)
    return Tracer(_files[folder], name, members)
