"""cupy.cuda. As in real CuPy, `nccl` is no attribute until something imports it."""

from simulated_gpu import devices as _devices
from simulated_gpu.settings import CUPY_14 as _CUPY_14

from . import driver, runtime
from ._device import Device
from ._memory import (
    MemoryPointer,
    UnownedMemory,
    alloc_pinned_memory,
    get_allocator,
    using_allocator,
)
from ._stream import Event, ExternalStream, Graph, Stream, get_current_stream

__all__ = [
    "Device", "Event", "ExternalStream", "Graph", "MemoryPointer", "Stream", "UnownedMemory",
    "alloc_pinned_memory", "driver", "get_allocator", "get_current_stream", "is_available",
    "runtime", "using_allocator",
]  # fmt: skip


def is_available():
    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError as error:
        if _CUPY_14 or error.status == _devices.NO_DEVICE:
            return False
        raise
