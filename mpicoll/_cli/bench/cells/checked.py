"""mpi4py's own calls on a checked communicator, against the same on an unchecked one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll import Group
from mpicoll._cli.bench.cells.fixed import CollectiveCell
from mpicoll._cli.bench.cells.messages import PingPong
from mpicoll.mpi4py import checked


def problem_with(world: Group, op: str, dtype: np.dtype[Any]) -> str | None:
    if world.size < 2:
        return "the checked set needs at least 2 ranks"
    if op != "sum" or dtype.name in ("bool", "float16"):
        return "the checked set times MPI's sums. Leave -o away, and pass a -d that MPI can add"
    return None


class Collective(CollectiveCell):
    def _prepare(self) -> None:
        super()._prepare()
        self._call = getattr(checked(), self._case.like.mpi_name)

    def _run(self, call: Callable[..., None]) -> None:
        for positional in self._raw_calls:
            call(*positional)

    def _ours(self) -> None:
        self._run(self._call)

    def _raw(self) -> None:
        self._run(self._raw_call)


class SendRecv(PingPong):
    def _prepare(self) -> None:
        super()._prepare()
        self._unchecked, self._checked = self._comm, checked(self._comm)

    def _ours(self) -> None:
        self._comm = self._checked
        super()._raw()
        self._comm = self._unchecked
