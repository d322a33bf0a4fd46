"""The `_object` collectives. The engine pickles and carries them; Python names what is wrong."""

from __future__ import annotations

import pickle
from collections.abc import Sequence

import numpy as np

from mpicoll._calls.agreement import Agreement
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import Operation
from mpicoll._engine.call import BARRIER, FROM_ROOT, Call, Kind, checked_rank
from mpicoll._engine.inner import Program
from mpicoll._engine.progress import is_interruption
from mpicoll._gpu.step import Step
from mpicoll.errors import quote

KINDS = Kind.BROADCAST_OBJECT, Kind.GATHER_OBJECT, Kind.ALLGATHER_OBJECT, Kind.SCATTER_OBJECT


def check_pickles(value: object, name: str = "obj") -> None:
    try:
        pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        if isinstance(error, MemoryError) or is_interruption(error):
            raise
        raise TypeError(
            f"{name} does not pickle ({quote(error)}). Send plain data, or define its class or "
            "function at the top level of a module"
        ) from error


def plan(agreement: Agreement, call: Call) -> Plan:
    size, x = agreement.size, call.x
    root = checked_rank(call.root, "root", size)
    if call.kind in FROM_ROOT and agreement.rank != root:
        x = None
    elif call.kind is not Kind.SCATTER_OBJECT:
        check_pickles(x)
    elif not isinstance(x, (Sequence, np.ndarray)):
        raise TypeError(f"obj must be a list of {size} objects; got {type(x).__name__}")
    elif len(x) != size:
        raise ValueError(f"obj must have {size} items, one for each rank; got {len(x)}")
    else:
        x = list(x)
        for index, item in enumerate(x):
            check_pickles(item, f"obj[{index}]")

    def explain(held: Operation | None) -> Program[int]:
        return agreement.agree(Step(BARRIER, root), held)

    return Plan(explain, Call(call.kind, x, root=root))
