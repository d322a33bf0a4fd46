"""Steps through the native channel, which compares signatures and moves data of any size."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from mpicoll._arrays.dtypes import BFLOAT16_BITS, OP_CODES, Element, element_of, spec_of
from mpicoll._calls.arguments import Origin
from mpicoll.step import AGREED, DEVICE, DIFFERENT, DONE, Program, Step, Verdict
from mpicoll.transports.interface import Meeting
from mpicoll.transports.shm import _native

# More than this is not moved in the poll that posts it, so that a nonblocking call returns soon.
_AT_ONCE_BYTES = 16 << 10


@cache
def _admit_to_fast_path(element: Element, type_number: int) -> None:
    _native.register_dtype(type_number, element.key, element.code)


def _signature(step: Step) -> tuple[Any, ...]:
    """As Channel.begin takes it."""
    dtype_key, code, type_number = 0, -1, -1
    shape: tuple[int, ...] = ()
    if step.spec is not None:
        element, shape = step.spec.element, step.spec.shape
        dtype_key, code, type_number = element.key, element.code, element.dtype.num
        if element.dtype.isbuiltin == 2:  # from another package, as bfloat16 is
            _admit_to_fast_path(element, type_number)
    call = step.kind, step.movement, OP_CODES[step.op] if step.op else 0, step.root, step.flags
    return *call, dtype_key, shape, code, type_number, step.origin


class ShmMeeting(Meeting):
    name = "shm"

    def __init__(self, channel: _native.Channel, size: int) -> None:
        self._channel = self.fast_path = channel
        self._size = size
        for code in "?bBhHiIlLqQefdFD":
            dtype = np.dtype(code)
            _admit_to_fast_path(element_of(dtype), dtype.num)
        _admit_to_fast_path(element_of(BFLOAT16_BITS), _native.TENSOR_BFLOAT16)

    def meet(self, step: Step) -> Program[Verdict]:
        channel = self._channel
        if not step.posted:
            while channel.is_broken():
                yield False  # until the goodbye that says why
            signature = step.memo = step.memo or _signature(step)
            if step.flags & DEVICE:
                channel.begin(step.label.key, signature, None, None, 0)
            else:
                channel.begin(step.label.key, signature, step.source, step.target, step.block)
                if step.block > _AT_ONCE_BYTES:
                    yield True
        while (status := channel.advance()) != _native.DONE:
            if status == _native.ELSEWHERE:
                step.met = channel.met
                return AGREED
            if status == _native.DIFFERENT:
                return DIFFERENT
            if status == _native.NEEDS_TARGET:
                dtype, shape, origin = channel.note()
                step.learn(spec_of(element_of(dtype), shape), Origin(origin))
                channel.provide(None if step.flags & DEVICE else step.target, step.block)
            else:
                yield status == _native.MOVING
        return DONE

    def behind(self) -> list[int]:
        return list(filter(self._channel.is_behind, range(self._size)))

    def abandon(self) -> None:
        self._channel.mark_broken()

    def release(self) -> None:
        self._channel.release()
