"""What transports move: contiguous memory on the host or on the GPU."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mpicoll._arrays.device_buffer import DeviceBuffer

HostBuffer: TypeAlias = NDArray[Any]
# A HostBuffer or a DeviceBuffer. The route sees to it that each transport gets its own kind.
Buffer: TypeAlias = Any

_BYTE = np.dtype(np.uint8)
NOTHING = np.empty(0, _BYTE)


def as_bytes(buffer: Buffer | None, shape: tuple[int, ...] | None = None) -> Buffer:
    """A view of a contiguous buffer's bytes, flat unless a shape is given."""
    if buffer is None:
        return NOTHING
    if type(buffer) is DeviceBuffer:
        return buffer.as_bytes(shape)
    return np.ndarray(shape or buffer.nbytes, _BYTE, buffer)


def address(buffer: Buffer) -> int:
    if type(buffer) is DeviceBuffer:
        return buffer.pointer
    pointer: int = buffer.__array_interface__["data"][0]
    return pointer
