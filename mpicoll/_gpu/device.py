"""A GPU, and which one a rank takes."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

from mpicoll._engine import _native
from mpicoll._gpu import order
from mpicoll.errors import TransportFailure

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_NOTHING_TO_DO = nullcontext()
_NOT_READY = 600  # cudaErrorNotReady
_CAPTURE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_MOST_LOADED = 4096  # that are remembered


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
        # CuPy does not bind it, and has loaded the driver by now.
        self._exchange_capture_mode = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
        address = ctypes.cast(self._exchange_capture_mode, ctypes.c_void_p).value
        _native.bind_cuda(address or 0, order.is_shared())
        # All NCCL work runs on one stream, so that it has one order across all groups.
        self.nccl_stream = self.new_stream()
        self.nccl_handle: int = self.nccl_stream.ptr
        # launch.c reads these by position. The list is of events, which it takes and gives back.
        self.for_engine: tuple[Any, ...] = vars(self.runtime), index, [], self.nccl_handle
        self._kept: list[Any] = []  # those events, and the memory of graphs
        self._loaded: set[Hashable] = set()

    def current(self) -> AbstractContextManager[None]:
        """Makes this the thread's device, for a while."""
        return _NOTHING_TO_DO if self.runtime.getDevice() == self.index else self._selected()

    def select(self) -> int | None:
        """Returns the device to go back to. There is none for a thread that has not used CUDA:
        it only starts on GPU 0, and since CUDA 12 going back would make a context there."""
        previous = self.runtime.getDevice() if self.cupy.cuda.driver.ctxGetCurrent() else None
        self.runtime.setDevice(self.index)
        return previous

    @contextmanager
    def _selected(self) -> Iterator[None]:
        previous = self.select()
        try:
            yield
        finally:
            if previous is not None:
                self.runtime.setDevice(previous)

    def is_capturing(self, stream: int) -> bool:
        if not stream:  # which cannot
            return False
        with self.current():
            return bool(self.runtime.streamIsCapturing(stream))

    @contextmanager
    def _for_graph(self) -> Iterator[None]:
        """Lets the pool grow during a capture. Every replay uses that memory again, and nothing
        tells when the graph is gone."""
        cuda, mode = self.cupy.cuda, ctypes.c_int(_CAPTURE_RELAXED)
        allocate = cuda.get_allocator()

        def keep(size: int) -> Any:
            self._kept.append(memory := allocate(size))
            return memory

        self._exchange_capture_mode(ctypes.byref(mode))
        try:
            with cuda.using_allocator(keep):
                yield
        finally:
            self._exchange_capture_mode(ctypes.byref(mode))

    @contextmanager
    def on(self, stream: int) -> Iterator[None]:
        """Makes CuPy allocate and compute on this stream, for a while."""
        cuda = self.cupy.cuda
        in_graph = self._for_graph() if self.is_capturing(stream) else _NOTHING_TO_DO
        with self.current(), in_graph:
            # Not `with stream`, whose end forgets a stream that the caller chose with use().
            previous = cuda.get_current_stream()
            if stream == previous.ptr:
                chosen = previous
            elif stream == self.nccl_handle:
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

    def new_event(self) -> int:
        """For the engine, which has made this the thread's device."""
        self._kept.append(event := self.cupy.cuda.Event(disable_timing=True))
        return int(event.ptr)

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

    def is_done(self, event: Any) -> bool:
        """Not `event.done`, which takes a fault of the device for "not yet", for ever."""
        with self.current():
            return self.check_status(self.runtime.eventQuery(event.ptr))

    def is_nccl_idle(self) -> bool:
        with self.current():
            return self.check_status(self.runtime.streamQuery(self.nccl_handle))

    def check_status(self, status: int) -> bool:
        """Of a query: whether the work is done."""
        if status not in (0, _NOT_READY):
            raise TransportFailure(
                f"CUDA reports error {status} on GPU {self.index}, perhaps from an earlier kernel "
                "(CUDA_LAUNCH_BLOCKING=1 shows which)"
            )
        return status == 0

    def has_loaded(self, kernels: Hashable) -> bool:
        return kernels in self._loaded

    def note_loaded(self, kernels: Hashable) -> None:
        if len(self._loaded) == _MOST_LOADED:
            self._loaded.clear()
        self._loaded.add(kernels)


def portable_stream(handle: int) -> int:
    """A handle that means the same on every thread. Stream 0 waits for per-thread streams too."""
    return 0 if handle in (_LEGACY_STREAM, _PER_THREAD_STREAM) else handle


@cache
def _gpu(cupy: Any, index: int) -> Gpu:
    return Gpu(cupy, index)


def is_cuda_started() -> bool:
    return _gpu.cache_info().currsize > 0


class DeviceChoice:
    """A rank's GPU. It is settled at first use, so that host programs never touch CUDA.

    With no place on a node, it is the one that is current then.
    """

    def __init__(self, asked: int | None, local_rank: int | None) -> None:
        self.asked, self._local_rank = asked, local_rank
        self._settled: Gpu | None = None

    def index(self) -> int:
        if self._settled:
            return self._settled.index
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
        if self.asked is not None:
            return self.asked
        if self._local_rank is None:
            return int(cupy.cuda.runtime.getDevice())
        return self._local_rank % count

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
