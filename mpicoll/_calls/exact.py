"""Sums and products of Python's ints, which are exact or raise on every rank.

The engine lets through those whose values are too small to wrap (binding/integers.c). The rest are
tried here before anything is written.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mpicoll._arrays.buffers import HostBuffer
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.batches import Batch
from mpicoll._calls.entries import Listing
from mpicoll._calls.folds.staging import Staging
from mpicoll._engine._native import EXACT
from mpicoll._engine.call import ALLREDUCE, Call
from mpicoll._engine.inner import Program
from mpicoll._gpu.step import Step
from mpicoll.errors import Refusal


def flag_for(op: str | None, has_python_ints: bool) -> int:
    return EXACT if has_python_ints and op in ("sum", "prod") else 0


def check(agreement: Agreement, step: Step, initial: HostBuffer | None = None) -> Program[None]:
    """For a reduction whose meeting showed EXACT."""
    values = yield from Staging(agreement.router, agreement.arrays).fetch(step.source)
    call = Call(step.movement, values, None, step.op, step.root, initial)
    wraps = yield from _wraps(agreement, call)
    if (yield from agreement.inner.run(Call(ALLREDUCE, wraps.any(), op="or"))):
        raise _overflow(agreement, step.op, "x")


def check_entries(
    agreement: Agreement, listing: Listing, batch: Batch, op: str | None
) -> Program[None]:
    """Likewise for `allreduce_many`. An entry that is no rank's Python int may still wrap."""
    mine = np.array([batch.have_python_ints[index] for index in listing.order])
    anyones = yield from agreement.inner.run(Call(ALLREDUCE, mine, op="or"))
    indices: Sequence[int] = np.compress(anyones, listing.order).tolist()
    parts, staging = [], Staging(agreement.router, agreement.arrays)
    for index in indices:
        parts.append((yield from staging.fetch(batch.sources[index])).ravel())
    wraps = yield from _wraps(agreement, Call(ALLREDUCE, np.concatenate(parts), op=op))
    if wraps.any():
        owner = np.repeat(indices, list(map(len, parts)))[wraps.argmax()]
        raise _overflow(agreement, op, f"arrays{listing.subscripts[owner]}")


def _wraps(agreement: Agreement, call: Call) -> Program[HostBuffer]:
    """For each element of this rank's result.

    One that has wrapped is off by 2**64 or more, far beyond what floats lose. They give NaN only
    for a huge product times zero, which is exact in integers.
    """
    wrapped = yield from agreement.inner.run(call)
    x, initial = (a if a is None else a.astype(np.float64) for a in (call.x, call.counts))
    rounded = yield from agreement.inner.run(call._replace(x=x, counts=initial))
    return np.zeros(0, bool) if wrapped is None else np.asarray(abs(rounded - wrapped) > 2.0**62)


def _overflow(agreement: Agreement, op: str | None, name: str) -> Refusal:
    return Refusal(
        OverflowError(
            f"{agreement.context}: the {op} of the Python ints in {name} does not fit in int64. "
            "Pass floats, or use allreduce_object, in which ints have no limit. Nothing was "
            "written, and the group still works."
        )
    )
