"""cupy.cuda.runtime."""

import hashlib as _hashlib
import types as _types

from simulated_gpu import devices as _devices
from simulated_gpu import operations as _operations
from simulated_gpu import streams as _streams
from simulated_gpu.settings import settings as _settings

from . import _c_types as _c

CUDARuntimeError = _devices.CUDARuntimeError

memcpyHostToHost, memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = range(4)
memcpyDefault = 4
memoryTypeUnregistered, memoryTypeHost, memoryTypeDevice, memoryTypeManaged = range(4)
streamCaptureModeGlobal, streamCaptureModeThreadLocal, streamCaptureModeRelaxed = range(3)
streamLegacy, streamPerThread = _streams.LEGACY, _streams.PER_THREAD

_NOT_READY = 600
_CUDA_VERSION = 12090


def runtimeGetVersion():
    return _CUDA_VERSION


def driverGetVersion():
    return _CUDA_VERSION if _settings.driver else 0


def getDeviceCount():
    return _devices.count()


def getDevice():
    return _devices.current()


def setDevice(device):
    _devices.select(_c.c_int(device))


def deviceGetPCIBusId(device):
    return _devices.bus_id(_c.c_int(device))


def getDeviceProperties(device):
    uuid = _hashlib.sha256(deviceGetPCIBusId(device).encode()).digest()[:16]
    return {"name": b"Simulated GPU", "uuid": uuid}


def deviceSynchronize():
    _streams.synchronize_device(getDevice())


def memcpyAsync(dst, src, size, kind, stream):
    _operations.copy_bytes(
        _c.intptr_t(dst), _c.intptr_t(src), _c.size_t(size), _c.c_int(kind), _c.intptr_t(stream)
    )


def eventRecord(event, stream):
    _streams.record(_c.intptr_t(event), _c.intptr_t(stream))


def streamWaitEvent(stream, event, flags=0):
    _streams.wait_event(_c.intptr_t(stream), _c.intptr_t(event))


def streamIsCapturing(stream):
    return _streams.is_capturing(_c.intptr_t(stream))


def streamQuery(stream):
    """A status, so 0 means done. Errors are returned, not raised."""
    try:
        return 0 if _streams.stream_done(_c.intptr_t(stream)) else _NOT_READY
    except CUDARuntimeError as error:
        return error.status


def eventQuery(event):
    return 0 if _streams.event_done(_c.intptr_t(event)) else _NOT_READY


def streamSynchronize(stream):
    _streams.synchronize_stream(_c.intptr_t(stream))


def pointerGetAttributes(ptr):
    current = getDevice()
    allocation = _operations.find(_c.intptr_t(ptr))
    if allocation is None:
        values = memoryTypeUnregistered, -2, 0, 0
    elif allocation.kind == "pinned":
        values = memoryTypeHost, current, ptr, ptr
    else:
        values = memoryTypeDevice, allocation.device, ptr, 0
    names = "type", "device", "devicePointer", "hostPointer"
    return _types.SimpleNamespace(**dict(zip(names, values, strict=True)))
