"""A GPU, and which one a rank takes."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


class NoGpu(Exception):
    """Says why, and what to do about it."""


@dataclass(frozen=True)
class _ForeignStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Gpu:
    """One object for each device in the process. Streams are passed around as handles."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.cupy, self.runtime, self.index = cupy, cupy.cuda.runtime, index
        # All NCCL work runs on one stream, so that it has one order across all groups.
        self.nccl_stream = self.new_stream()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's device, for a while."""
        previous = self.runtime.getDevice()
        if previous == self.index:
            yield
            return
        self.runtime.setDevice(self.index)
        try:
            yield
        finally:
            self.runtime.setDevice(previous)

    @contextmanager
    def on(self, stream: int) -> Iterator[None]:
        """Makes CuPy allocate and compute on this stream, for a while."""
        cuda = self.cupy.cuda
        with self.current():
            # Not `with stream`, whose end forgets a stream that the caller chose with use().
            previous = cuda.get_current_stream()
            if stream == previous.ptr:
                chosen = previous
            elif stream == 0:
                chosen = cuda.Stream.null
            elif hasattr(cuda.Stream, "from_external"):
                chosen = cuda.Stream.from_external(_ForeignStream(stream))
            else:
                chosen = cuda.ExternalStream(stream, self.index)
            chosen.use()
            try:
                yield
            finally:
                previous.use()

    def new_stream(self) -> Any:
        with self.current():
            return self.cupy.cuda.Stream(non_blocking=True)

    def mark(self, stream: int) -> Any:
        """An event that is done when all that is now queued on the stream is."""
        with self.current():
            event = self.cupy.cuda.Event(disable_timing=True)
            self.runtime.eventRecord(event.ptr, stream)
        return event

    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for what is now queued on another."""
        if earlier != later:
            event = self.mark(earlier)
            with self.current():
                self.runtime.streamWaitEvent(later, event.ptr)

    def query(self, stream: int) -> int:
        """CUDA's status of the stream: 0 once it has run dry."""
        if self.runtime.getDevice() == self.index:
            return int(self.runtime.streamQuery(stream))
        with self.current():
            return int(self.runtime.streamQuery(stream))

    def is_nccl_idle(self) -> bool:
        return self.query(self.nccl_stream.ptr) == 0


def portable_stream(handle: int) -> int:
    """A handle that means the same on every thread. Stream 0 waits for per-thread streams too."""
    return 0 if handle in (_LEGACY_STREAM, _PER_THREAD_STREAM) else handle


@cache
def _gpu(cupy: Any, index: int) -> Gpu:
    return Gpu(cupy, index)


class DeviceChoice:
    """A rank's GPU. It is settled at first use, so that host programs never touch CUDA."""

    def __init__(self, asked: int | None, local_rank: int) -> None:
        self.asked, self._local_rank = asked, local_rank
        self.settled: Gpu | None = None

    def index(self) -> int:
        try:
            cupy = importlib.import_module("cupy")
        except ImportError:
            raise NoGpu("CuPy is not installed. Install cupy-cuda12x or cupy-cuda13x") from None
        try:
            count: int = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise NoGpu(f"CUDA does not start ({error}). Check nvidia-smi") from None
        if count == 0 or (self.asked or 0) >= count:
            raise NoGpu(
                f"there is no GPU {self.asked or 0}: this rank sees {count}. Check device= and "
                "CUDA_VISIBLE_DEVICES"
            )
        return self._local_rank % count if self.asked is None else self.asked

    def gpu(self) -> Gpu:
        if self.settled is None:
            index = self.index()
            self.settled = _gpu(importlib.import_module("cupy"), index)
        return self.settled
