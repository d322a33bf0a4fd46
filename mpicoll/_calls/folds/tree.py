"""Folds one string of bytes from each rank, in rank order, with a function that may raise.

A rank holds a few at a time, and sends at most one in each of log N rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from mpicoll._arrays.buffers import NOTHING, HostBuffer
from mpicoll._calls.agreement import Agreement
from mpicoll._engine._native import FAULTY
from mpicoll._engine.call import BARRIER, BROADCAST, Call
from mpicoll._engine.inner import Inner, Messages, Program
from mpicoll._engine.progress import is_interruption
from mpicoll._faults.diagnosis import diagnose_op, report_on
from mpicoll.errors import Refusal, TransportFailure

# None is no value: a rank's fold has failed, and those that follow from it are skipped.
Value = HostBuffer | None

_LENGTH_BYTES = 8
_RIDING_BYTES = 4 << 10
_LONGEST_MESSAGE = 16 << 20


def shift(inner: Inner, value: Value) -> Program[Value]:
    """The previous rank's."""
    return _pass(inner, value, inner.rank + 1, inner.rank - 1)


def _pass(inner: Inner, value: Value, dst: int, src: int) -> Program[Value]:
    """Sends and receives at once. A peer outside the group skips that half."""

    def to(peer: int, *buffers: object) -> Messages:
        return [(peer, buffer) for buffer in buffers] if 0 <= peer < inner.size else []

    def rest_of(data: HostBuffer) -> Iterator[HostBuffer]:
        starts = range(_RIDING_BYTES, len(data), _LONGEST_MESSAGE)
        return (data[start : start + _LONGEST_MESSAGE] for start in starts)

    sent, length = (NOTHING, -1) if value is None else (value, len(value))
    head = length.to_bytes(_LENGTH_BYTES, "little", signed=True) + sent[:_RIDING_BYTES].tobytes()
    inbox = bytearray(b"\xff" * _LENGTH_BYTES + bytes(_RIDING_BYTES))
    yield from inner.trade(to(dst, head), to(src, inbox))
    length = int.from_bytes(inbox[:_LENGTH_BYTES], "little", signed=True)
    received = np.empty(max(length, 0), np.uint8)
    received[:_RIDING_BYTES] = memoryview(inbox)[_LENGTH_BYTES : _LENGTH_BYTES + len(received)]
    sends, receives = to(dst, *rest_of(sent)), to(src, *rest_of(received))
    if sends or receives:
        yield from inner.trade(sends, receives)
    return None if length < 0 else received


class Tree:
    """For one call. Each way to fold ends in a meeting, and raises on all ranks or on none.

    `combine` may change its operands, so each goes to it once.
    """

    def __init__(
        self, agreement: Agreement, combine: Callable[[HostBuffer, HostBuffer], Program[HostBuffer]]
    ) -> None:
        self._agreement, self._inner, self._combine = agreement, agreement.inner, combine
        self._fault: Exception | None = None

    def reduce(self, value: Value, root: int) -> Program[Value]:
        """Both ranks of a pair fold, so that a function that fails on any one rank is found."""
        inner, rank, distance = self._inner, self._inner.rank, 1
        while distance < inner.size and not rank % distance:
            if (peer := rank ^ distance) < inner.size:
                other = yield from _pass(inner, value, peer, peer)
                operands = (value, other) if rank < peer else (other, value)
                value = yield from self._fold(*operands)
            distance *= 2
        if root and rank in (0, root):
            value = yield from _pass(inner, value, *((-1, 0) if rank else (root, -1)))
        yield from self._conclude()
        return value if rank == root else None

    def allreduce(self, value: Value) -> Program[HostBuffer]:
        """All get one rank's bits, whatever the function does with another processor."""
        total = yield from self.reduce(value, 0)
        shared: HostBuffer = yield from self._inner.run(Call(BROADCAST, total))
        return shared

    def scan(self, value: Value, first: int = 0) -> Program[Value]:
        """Ranks before `first` have no part in it."""
        inner, rank, distance = self._inner, self._inner.rank, 1
        while rank >= first and first + distance < inner.size:
            src = rank - distance if rank - distance >= first else -1
            earlier = yield from _pass(inner, value, rank + distance, src)
            if src >= 0:
                value = yield from self._fold(earlier, value)
            distance *= 2
        yield from self._conclude()
        return value

    def fold_own(self, values: list[HostBuffer]) -> Program[Value]:
        total: Value = values[0]
        for value in values[1:]:
            total = yield from self._fold(total, value)
        yield from self._conclude()
        return total

    def _fold(self, left: Value, right: Value) -> Program[Value]:
        if left is None or right is None:
            return None
        try:
            return (yield from self._combine(left, right))
        except Exception as fault:
            if isinstance(fault, TransportFailure) or is_interruption(fault):
                raise
            self._fault = fault
            return None

    def _conclude(self) -> Program[None]:
        agreement, fault = self._agreement, self._fault
        flags = 0 if fault is None else FAULTY
        if (yield from self._inner.meet(0, BARRIER, 0, 0, 0, flags)) & FAULTY:
            report = report_on(agreement.kind, None, None, 0, "", fault)
            reports = yield from self._inner.allgather_objects(report)
            raise Refusal(diagnose_op(agreement.context, reports) if fault is None else fault)
