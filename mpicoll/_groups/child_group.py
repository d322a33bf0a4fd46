"""What `init` gives a forked or `multiprocessing` child, which may only be importing the script."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NoReturn

from mpicoll._engine._native import Operation
from mpicoll._engine.call import Kind
from mpicoll._groups.dummy import Dummy
from mpicoll._launch import variables
from mpicoll.errors import GroupClosedError, name_call

if TYPE_CHECKING:
    from mpi4py import MPI


class _Refuser:
    """The supervisor of an engine that never takes a call."""

    def __init__(self, group: str) -> None:
        self._group = group

    def tend(self) -> None:
        """It has no work to look after."""

    def break_for_threads(self) -> None:
        """It is refused before that."""

    def vet(self, operation: Operation, /) -> None:
        self.refuse(operation.kind)

    def refuse(self, kind: Kind | str, /) -> NoReturn:
        raise GroupClosedError(
            f"{name_call(str(kind), self._group)}: this is a forked or multiprocessing child, "
            "which is no rank. Return the data to the parent and make the call there; in a script, "
            'keep calls under `if __name__ == "__main__":`.'
        )


class ChildGroup(Dummy):
    """Closed from the start. It has the rank and size that the launcher gave the parent."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name)
        self.close()
        self._engine.supervisor = self._refuser = _Refuser(name)
        self.rank, self.size, self.local_rank, self.local_size = variables.place(os.environ)
        self.world_ranks = tuple(range(self.size))

    @property
    def mpi_comm(self) -> MPI.Intracomm:
        self._refuser.refuse("mpi_comm")

    def _shrink(self) -> NoReturn:
        self._refuser.refuse("shrink")
