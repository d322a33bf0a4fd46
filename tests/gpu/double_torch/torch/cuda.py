"""torch.cuda. The current device is the runtime's, but the current stream is torch's own."""

import contextlib as _contextlib
import threading as _threading

from simulated_gpu import devices as _devices
from simulated_gpu import streams as _streams

from . import _types


class _Current(_threading.local):
    def __init__(self):
        self.streams = {}


_current = _Current()


class Stream:
    def __init__(self, device=None, priority=0):
        index = _types.cuda_index(device)
        self.device = _types.device(index)
        # torch's streams come from a pool: non-blocking, and never destroyed.
        self.cuda_stream = _streams.create_stream(blocking=False, device=index)

    def __eq__(self, other):
        return isinstance(other, Stream) and vars(self) == vars(other)

    def __hash__(self):
        return hash((self.cuda_stream, self.device))

    def synchronize(self):
        _streams.synchronize_stream(self.cuda_stream, self.device.index)

    def wait_stream(self, stream):
        with _on_device(stream.device.index):
            _streams.order_after(self.cuda_stream, stream.cuda_stream)


class ExternalStream(Stream):
    def __init__(self, stream_ptr, device=None):
        self.device = _types.device(_types.cuda_index(device))
        self.cuda_stream = stream_ptr


def is_available():
    try:
        return _devices.count() > 0
    except _devices.CUDARuntimeError:
        return False


def current_device():
    return _devices.current()


def current_stream(device=None):
    index = _types.cuda_index(device)
    return _current.streams.get(index) or ExternalStream(0, index)


@_contextlib.contextmanager
def _on_device(index):
    previous = _devices.current()
    _devices.select(index)
    try:
        yield
    finally:
        _devices.select(previous)


@_contextlib.contextmanager
def stream(stream):
    if stream is None:
        yield
        return
    index = stream.device.index
    previous = current_stream(index)
    _current.streams[index] = stream
    try:
        with _on_device(index):
            yield
    finally:
        _current.streams[index] = previous


def synchronize(device=None):
    _streams.synchronize_device(_types.cuda_index(device))


def is_current_stream_capturing():
    return _streams.is_capturing(current_stream().cuda_stream)
