"""`fsum`: an allreduce of exact sums (core/exact_sum.h), which are rounded once.

The engine sums a whole host array itself. Here ranks first agree on the digits that their values
can reach, which are usually four or five, and then take a bounded number of columns at a time.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import HostBuffer
from mpicoll._arrays.dtypes import element_of, spec_of
from mpicoll._arrays.overlap import apart_from
from mpicoll._calls import joining
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import NUMPY, SCALAR, Input
from mpicoll._calls.folds.staging import Staging, stand_in
from mpicoll._calls.plan import Plan
from mpicoll._engine import _native
from mpicoll._engine._native import FAULTY, Operation
from mpicoll._engine.call import ALLREDUCE, BARRIER, Call, Kind
from mpicoll._engine.inner import Inner, Program
from mpicoll._gpu import order
from mpicoll._gpu.step import Step

_FLOAT64 = element_of(np.dtype(np.float64))
_MOST_WORDS = 1 << 16  # of the sums that are in hand at a time


def plan(agreement: Agreement, call: Call) -> Plan:
    arrays = agreement.arrays
    x = arrays.read(call.x)
    by_rows = _is_by_rows(call.counts, x)
    _refuse_unreal(x)
    origin = SCALAR if x.origin is NUMPY else x.origin
    out = arrays.out(call.out)
    row = spec_of(x.element, x.shape[1:] if by_rows else ())
    rows = x.shape[0] if by_rows else prod(x.shape)
    # In place of a root, the signature has the axis.
    step = Step(ALLREDUCE, int(by_rows), row, terms={"axis": "0" if by_rows else "None"})
    try:
        output = arrays.output(out, origin, _FLOAT64, row.shape)
    except ValueError:
        if rows or not by_rows:
            raise
        step.flags = FAULTY  # `out` may yet fit the others' rows

    def program(held: Operation | None) -> Program[Any]:
        nonlocal output
        order.leave(arrays.work)
        if (yield from joining.agree(agreement, step, held, is_empty=not rows)) & FAULTY:
            assert step.spec is not None
            try:
                output = arrays.output(out, origin, _FLOAT64, step.spec.shape)
            except Exception as fault:
                yield from agreement.refuse(fault)
            yield from agreement.agree(Step(BARRIER))
        staging, totals = Staging(agreement.router, arrays), stand_in(output.buffer)
        values = apart_from((yield from staging.fetch(x.buffer)), totals, None)
        table = values.reshape(rows, totals.size)
        yield from _sum_columns(agreement.inner, table, x.element.code, totals.reshape(-1))
        return (yield from staging.deliver(output, totals))

    if by_rows or x.element.code < 0:
        return Plan(program)
    return Plan(program, Call(Kind.FSUM, x.buffer, output.buffer), lambda _: output.deliver())


def _is_by_rows(axis: Any, x: Input) -> bool:
    if axis is None:
        return False
    if isinstance(axis, bool) or not isinstance(axis, (int, np.integer)):
        raise TypeError(f"axis must be None or 0; got {axis!r}")
    if axis != 0:
        raise ValueError(
            f"axis must be None or 0; got {axis}. Move that axis to the front: "
            f"np.moveaxis(x, {axis}, 0)"
        )
    if not x.shape:
        raise ValueError("x is 0-d, so it has no rows. Leave axis away")
    return True


def _refuse_unreal(x: Input) -> None:
    dtype = x.element.dtype
    if dtype.kind == "c":
        raise TypeError(f"x must be real; got {x.element.name}. Sum x.real and x.imag apart")
    if x.element.code < 0 and dtype.type is not np.longdouble:
        raise TypeError(f"x must hold real numbers; got {x.element.name}. Cast it to float64")


def _sum_columns(inner: Inner, table: HostBuffer, code: int, totals: HostBuffer) -> Program[None]:
    low, high = _native.find_window(table, code)
    reach = yield from inner.run(Call(ALLREDUCE, np.array([-low, high]), op="max"))
    low, high = -int(reach[0]), int(reach[1])
    low, high = (low, high) if low < high else (0, 0)  # all are zero
    words = high - low + 2
    width = _MOST_WORDS // words
    for start in range(0, len(totals), width):
        columns = table[:, start : start + width]
        sums = np.zeros((columns.shape[1], words), np.int64)
        _native.add_columns(sums, low, columns, code)
        yield from inner.run(Call(ALLREDUCE, sums, sums, "sum"))
        _native.round_sums(sums, low, totals[start : start + width])
        yield True
