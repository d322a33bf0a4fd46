"""The `_object` collectives: pickles, carried as arrays of bytes."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer
from mpicoll._calls import fixed, ragged
from mpicoll._calls.arguments import Arrays
from mpicoll._engine.call import BROADCAST, Call, Label, checked_rank
from mpicoll._gpu import grouped
from mpicoll.agreement import Agreement
from mpicoll.errors import Refusal, quote
from mpicoll.step import Program


def pickled(value: object, name: str = "obj") -> Buffer:
    try:
        return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
    except Exception as error:
        raise TypeError(
            f"{name} does not pickle ({quote(error)}). Send plain data, or define its class or "
            "function at the top level of a module"
        ) from error


def unpickled(data: Buffer) -> Any:
    try:
        return pickle.loads(data.data)
    except Exception as error:
        # The bytes have all arrived, so the group is unharmed.
        raise Refusal(error) from None


def start_broadcast(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    is_root = agreement.rank == checked_rank(call.root, "root", agreement.size)
    data = pickled(call.x).copy() if is_root else None
    arrays.is_pickle = True
    as_array = Call(BROADCAST, data, data, root=call.root)
    step = fixed.prepare(as_array, agreement.rank, agreement.size, label, arrays)
    step.kind = call.kind

    def run() -> Program[Any]:
        received = yield from fixed.run(agreement, step)
        return call.x if is_root else unpickled(received)

    return run()


def start_gather(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    program = ragged.start_gather(
        agreement, replace(call, x=pickled(call.x), with_details=True), label, arrays
    )

    def run() -> Program[Any]:
        gathered = yield from program
        return None if gathered is None else list(map(unpickled, grouped.split(*gathered)))

    return run()


def start_scatter(agreement: Agreement, call: Call, label: Label, arrays: Arrays) -> Program[Any]:
    size, pieces = agreement.size, None
    if agreement.rank == checked_rank(call.root, "root", size):
        if not isinstance(call.x, (Sequence, np.ndarray)):
            raise TypeError(f"obj must be a list of {size} objects; got {type(call.x).__name__}")
        if len(call.x) != size:
            raise ValueError(f"obj must have {size} items, one for each rank; got {len(call.x)}")
        pieces = [pickled(item, f"obj[{index}]") for index, item in enumerate(call.x)]
    arrays.is_pickle = True
    program = ragged.start_scatter(agreement, replace(call, x=pieces), label, arrays)

    def run() -> Program[Any]:
        return unpickled((yield from program))

    return run()
