"""The `_object` collectives. The engine pickles and carries them; Python names what is wrong."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import HostBuffer
from mpicoll._arrays.dtypes import checked_function, digest
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.folds.tree import Tree
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import Operation, in_ieee_mode
from mpicoll._engine.call import BARRIER, FROM_ROOT, Call, Kind, checked_rank
from mpicoll._engine.inner import Program
from mpicoll._engine.progress import is_interruption
from mpicoll._gpu.step import Step
from mpicoll.errors import Refusal, quote

KINDS = Kind.BROADCAST_OBJECT, Kind.GATHER_OBJECT, Kind.ALLGATHER_OBJECT, Kind.SCATTER_OBJECT


def check_pickles(value: object, name: str = "obj") -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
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


def plan_allreduce(agreement: Agreement, call: Call) -> Plan:
    op = checked_function(call.op, "a function of two objects, such as operator.add or min")
    own = np.frombuffer(check_pickles(call.x), np.uint8)

    def combine(left: HostBuffer, right: HostBuffer) -> Program[HostBuffer]:
        yield from ()
        total = in_ieee_mode(call.op, pickle.loads(left.data), pickle.loads(right.data))
        return np.frombuffer(check_pickles(total, "the result of op"), np.uint8)

    def program(_: Operation | None) -> Program[Any]:
        yield from agreement.agree_on(Step(BARRIER, terms={"op": op}), digest(op))
        total = yield from Tree(agreement, combine).allreduce(own)
        try:
            return pickle.loads(total.data)
        except Exception as error:  # this rank's alone, as in the other calls
            if is_interruption(error):
                raise
            raise Refusal(error) from None

    return Plan(program)
