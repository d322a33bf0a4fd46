"""What engines and the notebook tell each other."""

from __future__ import annotations

import enum
from collections import Counter
from typing import NamedTuple

# Control messages, which an engine answers on a thread of its own while a cell runs.
REQUEST, REPLY = "mpicoll_request", "mpicoll_reply"
# Marks the line of the launcher's output in which rank 0 says where the engines are.
GREETING = "mpicoll engines: "


class Place(NamedTuple):
    host: str
    pid: int


class GroupKey(NamedTuple):
    """The same on all of a group's members."""

    name: str
    world_ranks: tuple[int, ...]
    serial: tuple[int, int]  # repairs so far, and groups like it since the last of them
    is_loaders: bool = False  # a Loader's own, on which its threads go on calling between cells


class Tally(NamedTuple):
    """The calls that one rank has made on one group. Peers are ranks of that group."""

    collectives: int
    sent: Counter[tuple[int, int]]  # by peer and tag
    receives: Counter[tuple[int | None, int]]  # done or pending; None is any source
    is_broken: bool = False


class Blame(enum.IntEnum):
    """How near a rank's exception is to the cause of a cell's failure, nearest first."""

    OWN = enum.auto()
    SHARED = enum.auto()  # a mismatch or a timeout
    BYSTANDER = enum.auto()  # it heard of another rank's failure
    INTERRUPTED = enum.auto()


class Failure(NamedTuple):
    blame: Blame
    summary: str  # the exception's type and message
    traceback: str
    line: str = ""  # the innermost one in a cell, else outside mpicoll


class Status(NamedTuple):
    tallies: dict[GroupKey, Tally]  # none for a group that the program has ended
    failure: Failure | None = None  # of the last cell
    is_waiting: bool = False  # inside a call of mpicoll
    names: tuple[str, ...] = ()  # that `get_group` knows
