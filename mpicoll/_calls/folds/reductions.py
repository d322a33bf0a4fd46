"""A reduction of one array with a function, "argmin" or "argmax" for its op, or with `initial`."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from mpicoll._arrays import values
from mpicoll._arrays.buffers import Buffer, HostBuffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import (
    RANK_OPS,
    Origin,
    checked_op,
    digest,
    element_of,
    numpy_dtype,
    spec_of,
)
from mpicoll._calls import exact
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import Input, Output
from mpicoll._calls.folds import tree
from mpicoll._calls.folds.functions import Entry, Function
from mpicoll._calls.folds.staging import Staging
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import EXACT, Operation, fold_key, in_ieee_mode
from mpicoll._engine.call import ALLREDUCE, ALLTOALL, EXSCAN, REDUCE, REDUCE_SCATTER, SCAN, Call
from mpicoll._engine.inner import Program
from mpicoll._gpu import order
from mpicoll._gpu.step import Step

_INDEX = element_of(np.dtype(np.int64))
_MOST_SHOWN = 6


def takes(call: Call) -> bool:
    return callable(call.op) or call.counts is not None or _finds_ranks(call.op)


def _finds_ranks(op: object) -> bool:
    return isinstance(op, str) and op in RANK_OPS


def plan(agreement: Agreement, call: Call, root: int, x: Input) -> Plan:
    return _Reduction(agreement, call, root, x).plan()


class _Reduction:
    def __init__(self, agreement: Agreement, call: Call, root: int, x: Input) -> None:
        arrays, kind = agreement.arrays, call.kind
        self._agreement, self._call, self._root, self._x = agreement, call, root, x
        self._spec = spec = spec_of(x.element, x.shape[kind is REDUCE_SCATTER :])
        self._staging = Staging(agreement.router, arrays)
        self._op = checked_op(call.op, x.element, finds_ranks=kind in (ALLREDUCE, REDUCE))
        self._step = Step(kind, root, spec, terms={"op": self._op})
        self._step.flags = exact.flag_for(self._op, x.has_python_ints)
        self._initial: Buffer = None
        if call.counts is not None:
            if self._op == "mean":
                raise ValueError('a mean takes no initial. Use op="sum", and divide')
            self._initial = arrays.read(call.counts, "initial").buffer
            if isinstance(self._initial, np.ndarray):
                in_ieee_mode(self._fit, self._initial)
        self._output: Output | None = None
        self._first = int(kind is EXSCAN and self._initial is None)  # rank with a result
        if agreement.rank >= self._first and (kind is not REDUCE or agreement.rank == root):
            element = _INDEX if _finds_ranks(call.op) else spec.element
            self._output = arrays.output(arrays.out(call.out), x.origin, element, spec.shape)
        # The engine has no room for a rank beside one of these.
        self._is_too_wide = _finds_ranks(call.op) and x.element.name == "complex128"

    def plan(self) -> Plan:
        if callable(self._call.op) or self._is_too_wide:
            return Plan(self._run)
        output, origin = self._output, Origin.PYTHON_INTS if self._step.flags else Origin.NUMPY
        plain = self._plain(self._x.buffer, output and output.buffer)
        return Plan(self._run, plain, lambda _: output and output.deliver(), origin)

    def _plain(self, x: Buffer, out: Buffer = None) -> Call:
        return Call(self._call.kind, x, out, self._op, self._root, self._initial)

    def _run(self, held: Operation | None) -> Program[Any]:
        agreement, step, staging = self._agreement, self._step, self._staging
        order.leave(agreement.arrays.work)
        if isinstance(self._initial, DeviceBuffer):
            given = yield from staging.fetch(self._initial)
            try:
                in_ieee_mode(self._fit, given)
            except Exception as fault:
                yield from agreement.refuse(fault)
        if callable(self._call.op):
            yield from agreement.agree_on(step, self._spec.key ^ digest(repr(step.terms)))
            result = yield from self._apply_function()
        else:
            result = yield from self._fold_in_engine(held)
        return (yield from staging.deliver(self._output, result))

    def _fit(self, given: HostBuffer) -> None:
        """Gives `initial` the dtype and shape of `x`, and words that tell it from any other."""
        spec, is_number = self._spec, type(self._call.counts) in values.PYTHON_NUMBERS
        given = values.fitted(given, numpy_dtype(spec.element), "initial", may_round=is_number)
        initial = np.empty(spec.shape, given.dtype)
        try:
            if given.ndim > initial.ndim:
                raise ValueError
            initial[...] = given
        except ValueError:
            raise ValueError(
                f"initial must be a number, or broadcast to the shape of x, {spec.shape}; got "
                f"{given.shape}"
            ) from None
        shown = initial.ravel()[:_MOST_SHOWN].tolist() if initial.ndim else initial.item()
        more = f"... (checksum {zlib.crc32(as_bytes(initial)):08x})" * (initial.size > _MOST_SHOWN)
        self._initial, self._step.terms["initial"] = initial, f"{shown!r}{more}"

    def _fold_in_engine(self, held: Operation | None) -> Program[HostBuffer | None]:
        agreement, step, op = self._agreement, self._step, self._op
        step.op = RANK_OPS.get(op, op)
        key = fold_key(self._spec.key, as_bytes(self._initial))
        met = yield from agreement.agree_on(step, key, held)
        x = step.source = yield from self._staging.fetch(self._x.buffer)
        if met & EXACT:
            yield from exact.check(agreement, step, self._initial)
        call = self._plain(x)
        if self._is_too_wide:  # the best value, and then the first rank that has it
            best = yield from agreement.inner.run(Call(ALLREDUCE, x, op=step.op))
            with np.errstate(invalid="ignore"):
                has_best = in_ieee_mode(lambda: np.asarray((x == best) | np.isnan(x)))
            call = call._replace(x=has_best, op="argmax")
        result: HostBuffer | None = yield from agreement.inner.run(call)
        return result

    def _apply_function(self) -> Program[HostBuffer | None]:
        agreement, kind, x = self._agreement, self._call.kind, self._x
        entry = Entry(self._spec, x.origin, x.has_python_ints)
        function = Function(agreement, self._call.op, [entry])
        folds = tree.Tree(agreement, function.combine)
        if kind is REDUCE_SCATTER:
            stack = yield from self._staging.fetch(x.buffer)
            rows = as_bytes(stack, (agreement.size, entry.spec.nbytes))
            pieces = yield from agreement.inner.run(Call(ALLTOALL, rows))
            total = yield from folds.fold_own(list(pieces))
        else:
            total = yield from function.pack(self._staging, [x.buffer])
        if kind is EXSCAN:
            total = yield from tree.shift(agreement.inner, total)
            if agreement.rank == 0 and self._initial is not None:
                total = as_bytes(self._initial)
        if kind in (SCAN, EXSCAN):
            total = yield from folds.scan(total, self._first)
        elif kind is REDUCE:
            total = yield from folds.reduce(total, self._root)
        elif kind is ALLREDUCE:
            total = yield from folds.allreduce(total)
        return None if total is None else function.unpack(total)[0]
