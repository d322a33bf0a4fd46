"""Which function starts each collective that carries data. Importing this starts no MPI."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpicoll._calls import fixed, many, objects, ragged
from mpicoll._calls.arguments import Arrays
from mpicoll._engine.call import ALLTOALL, Call, Kind, Label
from mpicoll.agreement import Agreement
from mpicoll.step import Program

Starter = Callable[[Agreement, Call, Label, Arrays], Program[Any]]

DATA_STARTERS: dict[Kind, Starter] = {
    **{kind: fixed.start for kind in Kind if kind <= ALLTOALL},
    Kind.GATHERV: ragged.start_gather,
    Kind.ALLGATHERV: ragged.start_gather,
    Kind.SCATTERV: ragged.start_scatter,
    Kind.ALLTOALLV: ragged.start_alltoall,
    Kind.BROADCAST_OBJECT: objects.start_broadcast,
    Kind.GATHER_OBJECT: objects.start_gather,
    Kind.ALLGATHER_OBJECT: objects.start_gather,
    Kind.SCATTER_OBJECT: objects.start_scatter,
    Kind.ALLREDUCE_MANY: many.start,
    Kind.BROADCAST_MANY: many.start,
}
