"""Spares a repeated blocking call the checks that its predecessor has passed.

Whether a call on plain NumPy arrays is valid depends only on their dtypes, shapes and flags, and on
whether they overlap. So the step that was prepared for one call serves the next that matches.
"""

from __future__ import annotations

from typing import Any

from numpy import empty, may_share_memory, ndarray

from mpicoll.agreement import Agreement
from mpicoll.arrays import Arrays
from mpicoll.call import Call, Kind, Label
from mpicoll.calls import fixed
from mpicoll.progress import is_from_signal_handler
from mpicoll.schedule import Schedule
from mpicoll.step import UNSIZED, Step
from mpicoll.transports.interface import BlockingCall

MOST_REMEMBERED = 1024
# MPI copies a message of this size when it is sent, and never reads the sender's buffer later.
_COPIED_AT_ONCE_BYTES = 1024

# A step without its buffers; whether it reads x; whether it has a result; the shape and dtype to
# allocate for that, if there is no out.
_Known = tuple[Step, bool, bool, Any]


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
    def __init__(self, agreement: Agreement, schedule: Schedule, general: BlockingCall) -> None:
        self.label = Label.of("")
        self._agreement = agreement
        self._schedule = schedule
        self._general = general
        self._known: dict[object, _Known] = {}

    def call(self, kind: Kind, x: Any, out: Any, op: Any, root: Any) -> Any:
        if not (
            (x is None or type(x) is ndarray)
            and (out is None or type(out) is ndarray)
            and (op is None or type(op) is str)
            and type(root) is int
        ):
            return self._general(kind, x, out, op, root)
        key = (
            kind,
            op,
            root,
            x is None or (x.dtype, x.shape, x.flags.num),
            out is None or out is x or (out.dtype, out.shape, out.flags.num),
            out is x,
        )
        # Taken out while in use, so that a signal handler or a stray thread cannot share it.
        known = self._known.pop(key, None) or self._learn(Call(kind, x, out, op, root))
        if known is None:
            return self._general(kind, x, out, op, root)
        step, reads, has_result, allocation = known
        try:
            if not has_result:
                result = None
            elif out is None:
                result = empty(*allocation)
            elif reads and out is not x and may_share_memory(x, out):
                return self._general(kind, x, out, op, root)
            else:
                result = out
        except MemoryError:
            return self._general(kind, x, out, op, root)
        step.source, step.target, step.label = x if reads else None, result, self.label
        self._schedule.run_collective(
            kind, self._agreement.perform(step), step.block > _COPIED_AT_ONCE_BYTES
        )
        step.source = step.target = None
        self._known[key] = known
        return result

    def _learn(self, call: Call) -> _Known | None:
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
        step.output = None
        allocation = None if target is None else (target.shape, target.dtype)
        return step, source is not None, target is not None, allocation
