"""A GPU, and which one a rank takes."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

from mpicoll.errors import TransportFailure

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_NOTHING_TO_DO = nullcontext()
_NOT_READY = 600  # cudaErrorNotReady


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

    def current(self) -> AbstractContextManager[None]:
        """Makes this the thread's device, for a while."""
        previous = self.runtime.getDevice()
        return _NOTHING_TO_DO if previous == self.index else self._switched_from(previous)

    @contextmanager
    def _switched_from(self, previous: int) -> Iterator[None]:
        self.runtime.setDevice(self.index)
        try:
            yield
        finally:
            # Our own threads start on GPU 0, and since CUDA 12 going back makes a context there.
            if not threading.current_thread().name.startswith("mpicoll-"):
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
            elif stream == self.nccl_stream.ptr:
                # CuPy's async allocator frees on this stream only while this object lives.
                chosen = self.nccl_stream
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

    def is_idle(self, stream: int) -> bool:
        return self._ask(self.runtime.streamQuery, stream)

    def is_done(self, event: Any) -> bool:
        """Not `event.done`, which takes a fault of the device for "not yet", for ever."""
        return self._ask(self.runtime.eventQuery, event.ptr)

    def _ask(self, query: Callable[[int], int], handle: int) -> bool:
        with self.current():
            status = query(handle)
        if status not in (0, _NOT_READY):
            raise TransportFailure(
                f"CUDA reports error {status} on GPU {self.index}, perhaps from an earlier kernel "
                "(CUDA_LAUNCH_BLOCKING=1 shows which)"
            )
        return status == 0

    def is_nccl_idle(self) -> bool:
        return self.is_idle(self.nccl_stream.ptr)


def portable_stream(handle: int) -> int:
    """A handle that means the same on every thread. Stream 0 waits for per-thread streams too."""
    return 0 if handle in (_LEGACY_STREAM, _PER_THREAD_STREAM) else handle


@cache
def _gpu(cupy: Any, index: int) -> Gpu:
    return Gpu(cupy, index)


def is_cuda_started() -> bool:
    return _gpu.cache_info().currsize > 0


class DeviceChoice:
    """A rank's GPU. It is settled at first use, so that host programs never touch CUDA."""

    def __init__(self, asked: int | None, local_rank: int) -> None:
        self.asked, self._local_rank = asked, local_rank
        self._settled: Gpu | None = None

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

    def index_if_any(self) -> int | None:
        try:
            return self.index()
        except NoGpu:
            return None

    def gpu(self) -> Gpu:
        if self._settled is None:
            index = self.index()
            self._settled = _gpu(importlib.import_module("cupy"), index)
        return self._settled
