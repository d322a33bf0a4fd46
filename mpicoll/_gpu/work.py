"""Python's part of one call's dealings with the GPU. The engine's part is a `Launch`."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from math import gcd, prod
from typing import Any

import numpy as np

from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._engine._native import Launch
from mpicoll._gpu.device import DeviceChoice, Gpu
from mpicoll.errors import TransportFailure

_DRAIN_SECONDS = 1.0

# Failed calls whose device work had not ended. They hold their memory until it has.
_undrained: set[Launch] = set()


class DeviceWork:
    def __init__(self, choice: DeviceChoice, launch: Launch | None = None) -> None:
        self.choice, self.launch = choice, launch or Launch()
        # CuPy's and torch's pools reuse freed memory at once, whatever other streams still do.
        self.held = self.launch.held
        self.streams_of: dict[str, Any] = {}  # each library's current stream, at the call
        self.captured_on: int | None = None  # the stream, if it is capturing a CUDA graph
        self.check: Callable[[], None] | None = None  # raises if the transport has failed
        self.loads_kernel = False  # to write a strided `out`, at the end
        self._streams: set[int] = set()
        self._marked: set[int] = set()

    @property
    def gpu(self) -> Gpu:
        gpu = self.choice.gpu()
        self.launch.bind(gpu)
        return gpu

    @property
    def stream(self) -> int | None:
        """Where the transport's work went."""
        return self.launch.stream

    def depend_on(self, stream: int) -> None:
        self._streams.add(stream)
        self._marked.discard(stream)
        if self.captured_on is not None and self._streams != {self.captured_on}:
            raise RuntimeError(
                "its arrays are of CuPy and torch, whose current streams differ, and one captures "
                "a CUDA graph. Make that stream current in both libraries"
            )

    def mark_ready(self) -> None:
        """Notes how far the streams of the call's arrays are; what comes later is not awaited."""
        for stream in self._streams - self._marked - {self.captured_on}:
            self.launch.mark_ready(stream)
        self.take_as_marked()

    def take_as_marked(self) -> None:
        self._marked |= self._streams

    def begin(self, stream: int) -> None:
        """Makes the stream wait until the arrays are ready, and the call wait for the stream."""
        self.mark_ready()
        self.launch.bind(self.choice.gpu())
        self.launch.begin(stream)

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int) -> DeviceBuffer:
        with self.gpu.on(stream):
            memory = self.gpu.cupy.empty(prod(shape) * dtype.itemsize, np.uint8)
        self.held.append(memory)
        self.depend_on(stream)
        return DeviceBuffer(self, stream, memory.data.ptr, shape, dtype)

    def expect_assignment(self, target: DeviceBuffer) -> None:
        """Of a result to an `out` that may not be fit for a transport."""
        if not target.flags.c_contiguous or target.dtype.names:
            self.loads_kernel |= not self.gpu.has_loaded(_layout(target))

    def assign(self, target: DeviceBuffer, source: DeviceBuffer, stream: int) -> None:
        """Copies by index between buffers of any layout."""
        if target.flags.c_contiguous and source.flags.c_contiguous:
            self._copy(target.pointer, source.pointer, source.nbytes, stream)
            return
        addresses = (target.pointer, *target.strides, source.pointer, *source.strides)
        word = gcd(8, source.itemsize, *addresses)
        with self.gpu.on(stream):
            self.gpu.cupy.copyto(target.as_words(word), source.as_words(word))
        self.gpu.note_loaded(_layout(target))

    def copy_bytes(self, target: int, source: int, length: int) -> None:
        """Between any two addresses, on the transport's stream."""
        self._copy(target, source, length, self.stream)

    def _copy(self, target: int, source: int, length: int, stream: int | None) -> None:
        if length and target != source:
            runtime = self.gpu.runtime
            with self.gpu.current():
                runtime.memcpyAsync(target, source, length, runtime.memcpyDefault, stream)

    def seal(self) -> bool:
        """All is launched. True if the device has some of it to do."""
        return self.launch.seal()

    def drain(self) -> None:
        drain(self.launch)


def _layout(buffer: DeviceBuffer) -> Hashable:
    """All that decides which of CuPy's kernels copies into it."""
    return buffer.dtype, buffer.shape, buffer.strides, buffer.pointer % 8


def drain(launch: Launch) -> None:
    """After a failure: waits a little, so that nothing writes to `out` once the call raises."""
    # After a fault of the device every CUDA call fails, and the call has to end all the same.
    with suppress(RuntimeError, TransportFailure):
        _undrained.add(launch)
        try:
            launch.seal()
        finally:
            launch.leave()
        _undrained.difference_update([each for each in _undrained.copy() if each.is_complete()])
        limit = time.monotonic() + _DRAIN_SECONDS / max(len(_undrained), 1) ** 2
        while time.monotonic() < limit:
            if launch.is_complete():
                _undrained.discard(launch)
                return
            time.sleep(1e-4)
