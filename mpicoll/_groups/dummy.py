"""A group of one rank that needs no MPI, for users' unit tests."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpicoll._calls import names
from mpicoll._calls.recipe import Recipe
from mpicoll._engine._native import Engine
from mpicoll._faults.cause import Cause
from mpicoll._faults.members import Roster
from mpicoll._gpu.device import DeviceChoice
from mpicoll._groups.engine_group import EngineGroup
from mpicoll.errors import GroupClosedError, name_call
from mpicoll.group import Group

if TYPE_CHECKING:
    from mpi4py import MPI


class _Alone(Roster):
    def dead(self) -> set[int]:
        return set()  # its rank 0 is not the job's


class Dummy(EngineGroup):
    """Rank 0 of 1, with a real group's argument checks, results and errors, and no MPI.

    The timeout is short, so that a receive which nothing answers fails a test and does not hang it.
    """

    def __init__(self, *, name: str = "dummy", timeout: float | None = 10.0) -> None:
        engine, roster = Engine((0, (0,), 0, 0), None, 0), _Alone(0, (0,), {0: None}, (0,))
        super().__init__(engine, roster, names.checked(name), timeout, DeviceChoice(None, None))
        self.transport = "dummy"
        self._may_shrink = True

    @property
    def gpu_transport(self) -> str | None:
        return None

    @property
    def mpi_comm(self) -> MPI.Intracomm:
        raise AttributeError(
            "a Dummy has no mpi_comm, since it uses no MPI. With no launcher, mpicoll.init() gives "
            "a group of one rank that has"
        )

    def _derive(self, recipe: Recipe) -> Group | None:
        if not self._run(recipe.kind, recipe):
            return None
        return Dummy(name=recipe.title(self.name), timeout=self.timeout)

    def _shrink(self) -> Group:
        if not self._may_shrink:
            reason = "it is closed, or has a successor"
            raise GroupClosedError(f"{name_call('shrink', self.name)}: {reason}.")
        self._break(Cause.fault_of(0, "called shrink"))
        self._may_shrink = False
        successor = Dummy(name=self.name, timeout=self.timeout)
        successor._milestone = self._milestone
        return successor

    def close(self) -> None:
        self._state.close("closed the group")
        self._may_shrink = False
        names.release(self)
