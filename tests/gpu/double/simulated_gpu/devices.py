"""The visible devices, each thread's current one, and the runtime's errors."""

import threading

from . import ledger
from .settings import settings

INVALID_VALUE, NO_DRIVER, NO_DEVICE, INVALID_DEVICE = 1, 35, 100, 101
INVALID_HANDLE, ILLEGAL_STATE, ILLEGAL_ADDRESS, MISALIGNED = 400, 401, 700, 716
CAPTURE_UNSUPPORTED, CAPTURE_UNJOINED, CAPTURE_ISOLATION = 900, 904, 905
CAPTURE_IMPLICIT, CAPTURED_EVENT = 906, 907

# Callers match on these texts, so they are the runtime's own.
_ERRORS = {
    INVALID_VALUE: "InvalidValue: invalid argument",
    NO_DRIVER: "InsufficientDriver: CUDA driver version is insufficient for CUDA runtime version",
    NO_DEVICE: "NoDevice: no CUDA-capable device is detected",
    INVALID_DEVICE: "InvalidDevice: invalid device ordinal",
    INVALID_HANDLE: "InvalidResourceHandle: invalid resource handle",
    ILLEGAL_STATE: "IllegalState: the operation cannot be performed in the present state",
    ILLEGAL_ADDRESS: "IllegalAddress: an illegal memory access was encountered",
    MISALIGNED: "MisalignedAddress: misaligned address",
    CAPTURE_UNSUPPORTED: "StreamCaptureUnsupported: operation not permitted when stream is "
    "capturing",
    CAPTURE_IMPLICIT: "StreamCaptureImplicit: operation would make the legacy stream depend on a "
    "capturing blocking stream",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__("cudaError" + _ERRORS.get(status, "Unknown: unknown error"))
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


def misuse(status, kind, message):
    """Report a violation, and return the error to raise for it."""
    ledger.report(kind, message)
    return CUDARuntimeError(status)


class _Current(threading.local):
    device = 0  # a new thread does not inherit its parent's choice
    has_context = False


_current = _Current()
contexts = set()  # the devices on which this process has taken memory for one


def count():
    ledger.counters["cuda_calls"] += 1
    if not settings.driver:
        raise CUDARuntimeError(NO_DRIVER)
    visible = len(settings.bus_ids.split(",")) if settings.bus_ids else settings.devices
    if not visible:
        raise CUDARuntimeError(NO_DEVICE)
    return visible


def checked(device):
    if not 0 <= device < count():
        raise CUDARuntimeError(INVALID_DEVICE)
    return device


def current():
    count()
    return _current.device


def select(device):
    """Since CUDA 12, this makes a context."""
    _current.device, _current.has_context = checked(device), True
    contexts.add(device)


def in_use():
    """The current device, for a call that needs a context on it."""
    select(current())
    return _current.device


def context():
    return 0xC0_0000 + _current.device if _current.has_context else 0


def bus_id(device):
    checked(device)
    return (
        settings.bus_ids.split(",")[device] if settings.bus_ids else f"0000:{device + 1:02X}:00.0"
    )
