"""Collectives that return the right answer or raise by their deadline, naming the rank at fault.

The names in `__all__` are the public interface. The modules behind them are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mpicoll._calls.messages import Status
from mpicoll._engine.call import ANY_SOURCE, ANY_TAG
from mpicoll._groups.dummy import Dummy
from mpicoll._groups.world import declare_groups, from_mpi, get_group, has_group, init
from mpicoll._groups.wrappers.error_swallowing import ErrorSwallowing
from mpicoll._groups.wrappers.managed import Managed
from mpicoll._groups.wrappers.round_robin import RoundRobin
from mpicoll._launch.signals import watch_signals
from mpicoll._trace.history import CallRecord
from mpicoll.errors import (
    CollectiveError,
    CollectiveTimeout,
    GroupClosedError,
    LaunchError,
    MismatchError,
    PeerError,
)
from mpicoll.grid import Grid
from mpicoll.group import Group
from mpicoll.work import Work, as_completed, wait_all

__version__ = "0.1.0"

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "CallRecord",
    "CollectiveError",
    "CollectiveTimeout",
    "Dummy",
    "ErrorSwallowing",
    "Grid",
    "Group",
    "GroupClosedError",
    "LaunchError",
    "Managed",
    "MismatchError",
    "PeerError",
    "RoundRobin",
    "Status",
    "Work",
    "as_completed",
    "declare_groups",
    "from_mpi",
    "get_group",
    "has_group",
    "init",
    "wait_all",
    "watch_signals",
]

if not TYPE_CHECKING:  # so that a type checker still finds misspelt names

    def __getattr__(name):
        """Subpackages with heavy dependencies are imported when they are first used."""
        if name in ("data", "mpi4py", "notebook", "testing", "torch"):
            return import_module(f"mpicoll.{name}")
        raise AttributeError(f"module 'mpicoll' has no attribute {name!r}")
