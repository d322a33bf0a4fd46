"""Sums and products of Python's ints, which are exact or raise on every rank.

The engine lets through those whose values are too small to wrap (binding/integers.c). The rest are
tried here before anything is written.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mpicoll._arrays.buffers import Buffer, HostBuffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.batches import Batch
from mpicoll._calls.entries import Listing
from mpicoll._engine._native import EXACT
from mpicoll._engine.call import ALLREDUCE, Call
from mpicoll._engine.inner import Program
from mpicoll._gpu.step import Step
from mpicoll.errors import Refusal


def flag_for(op: str | None, has_python_ints: bool) -> int:
    return EXACT if has_python_ints and op in ("sum", "prod") else 0


def check(agreement: Agreement, step: Step) -> Program[None]:
    """For a reduction whose meeting showed EXACT."""
    values = yield from _on_host(agreement, step.source)
    wraps = yield from _wraps(agreement, Call(step.movement, values, None, step.op, step.root))
    if (yield from agreement.inner.run(Call(ALLREDUCE, wraps.any(), op="or"))):
        raise _overflow(agreement, step.op, "x")


def check_entries(
    agreement: Agreement, listing: Listing, batch: Batch, op: str | None
) -> Program[None]:
    """Likewise for `allreduce_many`. An entry that is no rank's Python int may still wrap."""
    mine = np.array([batch.have_python_ints[index] for index in listing.order])
    anyones = yield from agreement.inner.run(Call(ALLREDUCE, mine, op="or"))
    indices: Sequence[int] = np.compress(anyones, listing.order).tolist()
    parts = []
    for index in indices:
        parts.append((yield from _on_host(agreement, batch.sources[index])).ravel())
    wraps = yield from _wraps(agreement, Call(ALLREDUCE, np.concatenate(parts), op=op))
    if wraps.any():
        owner = np.repeat(indices, list(map(len, parts)))[wraps.argmax()]
        raise _overflow(agreement, op, f"arrays{listing.subscripts[owner]}")


def _on_host(agreement: Agreement, buffer: Buffer) -> Program[HostBuffer]:
    if not isinstance(buffer, DeviceBuffer):
        return np.asarray(buffer)
    values = np.empty(buffer.shape, np.int64)
    yield from agreement.router.staged(agreement.arrays.work).copy_own(
        as_bytes(values), as_bytes(buffer)
    )
    return values


def _wraps(agreement: Agreement, call: Call) -> Program[HostBuffer]:
    """For each element of this rank's result.

    One that has wrapped is off by 2**64 or more, far beyond what floats lose. They give NaN only
    for a huge product times zero, which is exact in integers.
    """
    wrapped = yield from agreement.inner.run(call)
    rounded = yield from agreement.inner.run(call._replace(x=call.x.astype(np.float64)))
    return np.zeros(0, bool) if wrapped is None else np.asarray(abs(rounded - wrapped) > 2.0**62)


def _overflow(agreement: Agreement, op: str | None, name: str) -> Refusal:
    return Refusal(
        OverflowError(
            f"{agreement.context}: the {op} of the Python ints in {name} does not fit in int64. "
            "Pass floats, or combine the results of allgather_object in Python. Nothing was "
            "written, and the group still works."
        )
    )
