"""The host's copy of a call's GPU arrays, and the way back."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mpicoll._arrays.buffers import Buffer, HostBuffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import element_of, numpy_dtype
from mpicoll._calls.arguments import Arrays, Output
from mpicoll._engine.inner import Program
from mpicoll._gpu.routing import Router
from mpicoll._gpu.staged import StagedTransport


class Staging:
    """For contiguous buffers. All of them have to be read or allocated before the first copy."""

    def __init__(self, router: Router, arrays: Arrays) -> None:
        self._router, self._arrays = router, arrays

    @cached_property
    def _transport(self) -> StagedTransport:
        return self._router.staged(self._arrays.work)

    def copy(self, target: Buffer, source: Buffer) -> Program[None]:
        if DeviceBuffer in (type(target), type(source)):
            yield from self._transport.copy_own(as_bytes(target), as_bytes(source))
        elif target is not source:
            as_bytes(target)[:] = as_bytes(source)

    def fetch(self, buffer: Buffer) -> Program[HostBuffer]:
        values = stand_in(buffer)
        yield from self.copy(values, buffer)
        return values

    def deliver(self, output: Output | None, values: HostBuffer | None) -> Program[object]:
        if output is None:
            return None
        yield from self.copy(output.buffer, values)
        return output.deliver()


def stand_in(buffer: Buffer) -> HostBuffer:
    """A host buffer itself, or else room for its values."""
    if isinstance(buffer, np.ndarray):
        return buffer
    return np.empty(buffer.shape, numpy_dtype(element_of(buffer.dtype)))
