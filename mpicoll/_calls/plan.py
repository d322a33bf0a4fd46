"""What Python makes of a call's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mpicoll._arrays.dtypes import Origin
from mpicoll._engine._native import Operation
from mpicoll._engine.call import Call
from mpicoll._engine.inner import Program


def _unchanged(result: Any) -> Any:
    return result


class Plan(NamedTuple):
    """The arguments are checked and the buffers taken. Nothing has been communicated."""

    # Runs the call in Python: from its start for None, else from where the engine has held it.
    program: Callable[[Operation | None], Program[Any]]
    # The same call on plain host arrays, if the engine can run it; and what turns the result of
    # that into the caller's.
    plain: Call | None = None
    deliver: Callable[[Any], Any] = _unchanged
    origin: Origin = Origin.NUMPY
    invited: tuple[int, ...] = ()  # of a subgroup whose members do not all hear from each other
