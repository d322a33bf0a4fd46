"""Spares a repeated blocking call the checks that its predecessor has passed.

Whether a call on plain NumPy arrays is valid depends only on their dtypes, shapes and flags, and on
whether they overlap. So the step that was prepared for one call serves the next that matches. CPU
tensors take part as NumPy views.
"""

from __future__ import annotations

from time import time
from typing import Any

from numpy import empty, may_share_memory, ndarray

from mpicoll._arrays import tensors
from mpicoll._arrays.dtypes import element_of
from mpicoll._calls import fixed
from mpicoll._calls.arguments import CPU_TENSOR, NUMPY, Arrays, Origin
from mpicoll._engine.call import Call, Kind, Label
from mpicoll._engine.progress import is_from_signal_handler
from mpicoll._trace.history import Entry, Recorder
from mpicoll.agreement import Agreement
from mpicoll.schedule import Schedule
from mpicoll.step import UNSIZED, Step
from mpicoll.transports.interface import BlockingCall

MOST_REMEMBERED = 1024
# MPI copies a message of this size when it is sent, and never reads the sender's buffer later.
_COPIED_AT_ONCE_BYTES = 1024

# A step without its buffers; whether it reads x; whether it has a result; the arguments that
# allocate that, if there is no out; the dtype and the shape for the history.
_Known = tuple[Step, bool, bool, Any, Any, Any]


def plain_step(agreement: Agreement, call: Call, label: Label) -> Step | None:
    """The step of a valid call on contiguous arrays, else None."""
    if not all(array is None or array.flags.c_contiguous for array in (call.x, call.out)):
        return None
    try:
        arrays = Arrays(agreement.router.choice)
        return fixed.prepare(call, agreement.rank, agreement.size, label, arrays)
    except Exception as fault:
        if is_from_signal_handler(fault):
            raise
        return None  # the general path meets the same fault, and tells the other ranks


class Shortcut:
    def __init__(
        self, agreement: Agreement, schedule: Schedule, recorder: Recorder, general: BlockingCall
    ) -> None:
        self.label = Label.of("")
        self._agreement = agreement
        self._schedule = schedule
        self._recorder = recorder
        self._general = general
        self._known: dict[object, _Known] = {}

    def call(self, kind: Kind, x: Any, out: Any, op: Any, root: Any) -> Any:
        source, target, origin = x, out, NUMPY
        if type(x) is not ndarray and x is not None:
            source, origin = tensors.plain_view(x), CPU_TENSOR
            if source is None:
                return self._general(kind, x, out, op, root)
        if out is x:
            target = source
        elif type(out) is not ndarray and out is not None:
            target = tensors.plain_view(out)
            if target is None:
                return self._general(kind, x, out, op, root)
        if not ((op is None or type(op) is str) and type(root) is int):
            return self._general(kind, x, out, op, root)
        key = (
            kind,
            op,
            root,
            x is None or (source.dtype, source.shape, source.flags.num, origin),
            out is None or out is x or (target.dtype, target.shape, target.flags.num),
            out is x,
        )
        # Taken out while in use, so that a signal handler or a stray thread cannot share it.
        known = self._known.pop(key, None) or self._learn(
            Call(kind, source, target, op, root), origin
        )
        if known is None:
            return self._general(kind, x, out, op, root)
        step, reads, has_result, allocation, dtype, shape = known
        result = out
        try:
            if not has_result:
                result = target = None
            elif out is None and origin is NUMPY:
                result = target = empty(*allocation)
            elif out is None:
                result, target = tensors.allocate(*allocation)
            elif reads and out is not x and may_share_memory(source, target):
                return self._general(kind, x, out, op, root)
        except MemoryError:
            return self._general(kind, x, out, op, root)
        schedule, label = self._schedule, self.label
        step.source, step.target, step.label = source if reads else None, target, label
        entry: Entry = (
            schedule.issued + 1,
            kind,
            dtype,
            shape,
            op,
            root,
            None,
            label.text,
            time(),
            [],
        )
        self._recorder.keep(entry)
        try:
            program = self._agreement.perform(step)
            schedule.run_collective(kind, program, step.block > _COPIED_AT_ONCE_BYTES)
        except BaseException as error:
            self._recorder.end(entry, error)
            raise
        entry[-1].append(None)
        step.source = step.target = None
        self._known[key] = known
        return result

    def _learn(self, call: Call, origin: Origin) -> _Known | None:
        """None for a call that is invalid, or needs a copy, or takes its shape from the root."""
        step = plain_step(self._agreement, call, self.label)
        if step is None:
            return None
        source, target = step.source, step.target
        if (
            step.flags & UNSIZED
            or (source is not None and source is not call.x)
            or (target is not None and call.out is not None and target is not call.out)
        ):
            return None
        if len(self._known) >= MOST_REMEMBERED:
            self._known.clear()
        step.output, step.origin = None, origin
        allocation: Any = None
        if target is not None and origin is NUMPY:
            allocation = target.shape, target.dtype
        elif target is not None:
            allocation = element_of(target.dtype), target.shape
        shown = call.out if call.x is None else call.x
        dtype, shape = (
            (None, None) if shown is None else (element_of(shown.dtype).name, shown.shape)
        )
        return step, source is not None, target is not None, allocation, dtype, shape
