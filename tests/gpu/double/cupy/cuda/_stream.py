"""Streams, events, and CuPy's current stream for each thread and device."""

import collections
import threading
import warnings

from simulated_gpu import devices, graphs, streams
from simulated_gpu.settings import CUPY_14

from . import runtime


class _Current(threading.local):
    def __init__(self):
        self.streams = {}
        # Leaving a `with` goes back to the enclosing `with`, and so forgets any `use`.
        self.entered = collections.defaultdict(lambda: [Stream.null])
        self.entered_devices = []


_current = _Current()


def get_current_stream(device_id=-1):
    device = devices.current() if device_id == -1 else devices.checked(device_id)
    return _current.streams.get(device, Stream.null)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr = 0
        if interprocess and not disable_timing:
            raise ValueError("an interprocess event needs disable_timing")
        self.ptr = streams.create_event()

    def __del__(self, destroy=streams.destroy):
        destroy(self.ptr)

    @property
    def done(self):
        return streams.event_done(self.ptr)

    def record(self, stream=None):
        runtime.eventRecord(self.ptr, (get_current_stream() if stream is None else stream).ptr)

    def synchronize(self):
        streams.synchronize_event(self.ptr)


class Graph:
    _captured = None

    def __init__(self, *args, **kwargs):
        raise NotImplementedError("a graph comes from a stream's capture")

    def __del__(self):
        if self._captured:
            self._captured.is_alive = False

    def launch(self, stream=None):
        streams.launch_graph(self._captured, (stream or get_current_stream()).ptr)


class _BaseStream:
    def __init__(self, ptr, device_id):
        self.ptr = ptr
        self.device_id = device_id

    def __eq__(self, other):
        return isinstance(other, _BaseStream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __repr__(self):
        return f"<{type(self).__name__} {self.ptr} (device {self.device_id})>"

    def __enter__(self):
        self.use()
        _current.entered[devices.current()].append(self)
        _current.entered_devices.append(devices.current())
        return self

    def __exit__(self, *args):
        device = _current.entered_devices.pop()
        _current.entered[device].pop()
        _current.streams[device] = _current.entered[device][-1]

    def use(self):
        device = devices.current()
        if self.device_id not in (-1, device):
            raise RuntimeError(
                f"the stream is of device {self.device_id}, not the current {device}"
            )
        _current.streams[device] = self
        return self

    @property
    def done(self):
        return runtime.streamQuery(self.ptr) == 0

    def synchronize(self):
        runtime.streamSynchronize(self.ptr)

    def record(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        runtime.streamWaitEvent(self.ptr, event.ptr)

    def is_capturing(self):
        return runtime.streamIsCapturing(self.ptr)

    def begin_capture(self, mode=None):
        if self.ptr in (0, streams.LEGACY):
            raise RuntimeError("the legacy default stream cannot be captured")
        streams.begin_capture(self.ptr, graphs.RELAXED if mode is None else mode)

    def end_capture(self):
        graph = object.__new__(Graph)
        graph._captured = streams.end_capture(self.ptr)
        return graph

    if CUPY_14:

        def __cuda_stream__(self):
            return 0, self.ptr


class Stream(_BaseStream):
    _owns_handle = False

    def __init__(self, null=False, non_blocking=False, ptds=False):
        if null or ptds:
            super().__init__(0 if null else streams.PER_THREAD, -1)
        else:
            super().__init__(streams.create_stream(blocking=not non_blocking), devices.current())
            self._owns_handle = True

    def __del__(self, destroy=streams.destroy):
        if self._owns_handle:
            destroy(self.ptr)

    if CUPY_14:

        @classmethod
        def from_external(cls, obj):
            match obj.__cuda_stream__() if hasattr(obj, "__cuda_stream__") else None:
                case (0, int(ptr)):
                    stream = cls(null=True)
                    stream.ptr, stream._foreign = ptr, obj
                    return stream
            raise TypeError("expected an object whose __cuda_stream__() gives (0, handle)")


class ExternalStream(_BaseStream):
    def __init__(self, ptr, device_id=-1):
        if CUPY_14:
            message = "ExternalStream is deprecated: use Stream.from_external()"
            warnings.warn(message, DeprecationWarning, stacklevel=2)
        super().__init__(ptr, device_id)


Stream.null = Stream(null=True)
Stream.ptds = Stream(ptds=True)
