"""One call's dealings with the GPU: what it waits for, what it holds, and when it is over."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from math import gcd, prod
from typing import Any

import numpy as np

from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._gpu import order
from mpicoll._gpu.device import DeviceChoice, Gpu
from mpicoll.errors import TransportFailure

_DRAIN_SECONDS = 1.0
_CHECK_SECONDS = 5e-3

# Failed calls whose device work had not ended. They hold their memory until it has.
_undrained: set[DeviceWork] = set()


class DeviceWork:
    def __init__(self, choice: DeviceChoice) -> None:
        self.choice = choice
        # CuPy's and torch's pools reuse freed memory at once, whatever other streams still do.
        self.held: list[object] = []
        self.stream: int | None = None  # where the transport's work went
        self.streams_of: dict[str, Any] = {}  # each library's current stream, at the call
        self.foreign_streams: set[int] = set()  # named by other libraries' arrays
        self.timeout: float | None = None
        self.started: float | None = None  # None for a receive that may stand for any time
        self.call = ""
        self.check: Callable[[], None] | None = None  # raises if the transport has failed
        self._unmarked: set[int] = set()
        self._ready: list[Any] = []
        self._completion: Any = None

    @property
    def gpu(self) -> Gpu:
        return self.choice.gpu()

    def depend_on(self, stream: int) -> None:
        self._unmarked.add(stream)

    def mark_ready(self) -> None:
        """Notes how far the streams of the call's arrays are; what comes later is not awaited."""
        while self._unmarked:
            self._ready.append(self.gpu.mark(self._unmarked.pop()))

    def begin(self, stream: int) -> None:
        """Makes the stream wait until the arrays are ready, and the call wait for the stream."""
        self.mark_ready()
        self.stream = stream
        with self.gpu.current():
            for event in self._ready:
                self.gpu.runtime.streamWaitEvent(stream, event.ptr)

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int) -> DeviceBuffer:
        with self.gpu.on(stream):
            memory = self.gpu.cupy.empty(prod(shape) * dtype.itemsize, np.uint8)
        self.held.append(memory)
        self.depend_on(stream)
        return DeviceBuffer(self, stream, memory.data.ptr, shape, dtype)

    def assign(self, target: DeviceBuffer, source: DeviceBuffer, stream: int) -> None:
        """Copies by index between buffers of any layout."""
        if source.nbytes:
            addresses = (target.pointer, *target.strides, source.pointer, *source.strides)
            word = gcd(8, source.itemsize, *addresses)
            with self.gpu.on(stream):
                self.gpu.cupy.copyto(target.as_words(word), source.as_words(word))

    def copy_bytes(self, target: int, source: int, length: int) -> None:
        """Between any two addresses, on the transport's stream."""
        if length and target != source:
            runtime = self.gpu.runtime
            with self.gpu.current():
                runtime.memcpyAsync(target, source, length, runtime.memcpyDefault, self.stream)

    def seal(self) -> bool:
        """All is launched. True if the device has some of it to do."""
        if self.stream is not None and self._completion is None:
            self._completion = self.gpu.mark(self.stream)
        order.leave(self)
        return self._completion is not None

    def is_complete(self) -> bool:
        if self._completion is not None and not self.gpu.is_done(self._completion):
            return False
        self.held.clear()
        return True

    def precede(self, streams: Iterable[int]) -> None:
        """Makes these streams wait for the sealed call."""
        if self._completion is not None:
            with self.gpu.current():
                for stream in streams:
                    self.gpu.runtime.streamWaitEvent(stream, self._completion.ptr)

    def drain(self) -> None:
        """After a failure: waits a little, so that nothing writes to `out` once the call raises."""
        # After a fault of the device every CUDA call fails, and the call has to end all the same.
        with suppress(RuntimeError, TransportFailure):
            try:
                self.seal()
            finally:
                _undrained.add(self)
                order.leave(self)
            _undrained.difference_update([w for w in _undrained.copy() if w.is_complete()])
            limit = time.monotonic() + _DRAIN_SECONDS / max(len(_undrained), 1) ** 2
            while time.monotonic() < limit:
                if self.is_complete():
                    _undrained.discard(self)
                    return
                time.sleep(1e-4)


def landed(works: Sequence[DeviceWork]) -> Generator[bool, None, None]:
    """Waits for the device to finish calls that are launched, and for their transports' word."""
    for work in works:
        work.seal()
    check_at = 0.0
    while True:
        is_complete = all(work.is_complete() for work in works)
        # A kernel that NCCL has given up on ends too, so completion alone proves nothing.
        if is_complete or time.monotonic() > check_at:
            check_at = time.monotonic() + _CHECK_SECONDS
            for work in works:
                if work.check is not None:
                    work.check()
        if is_complete:
            return
        yield False
