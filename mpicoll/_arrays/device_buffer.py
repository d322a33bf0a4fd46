"""A plain description of an array in GPU memory."""

from __future__ import annotations

from math import gcd, prod
from typing import Any, NamedTuple, Protocol

import numpy as np

_BYTE = np.dtype(np.uint8)


class Holder(Protocol):
    """The call that a buffer belongs to: a DeviceWork."""

    @property
    def stream(self) -> int | None: ...

    @property
    def gpu(self) -> Any: ...

    def depend_on(self, stream: int) -> None: ...

    def scratch(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int
    ) -> DeviceBuffer: ...

    def assign(self, target: DeviceBuffer, source: DeviceBuffer, stream: int) -> None: ...


class Flags(NamedTuple):
    c_contiguous: bool
    aligned: bool
    writeable: bool


def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(
    pointer: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, int]:
    """The lowest address of an array with elements, and the one past its highest."""
    reaches = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    low = pointer + sum(reach for reach in reaches if reach < 0)
    return low, pointer + sum(reach for reach in reaches if reach > 0) + itemsize


class DeviceBuffer:
    """Has the attributes of a NumPy array that the checks and the send/recv algorithms read.

    Its memory is held by `work`, and is ready after what is queued on `stream`.
    """

    __slots__ = ("_strides", "dtype", "nbytes", "pointer", "shape", "stream", "work", "writeable")

    def __init__(
        self,
        work: Holder,
        stream: int,
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any] = _BYTE,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.work, self.stream = work, stream
        self.pointer, self.shape, self.dtype = pointer, shape, dtype
        self.nbytes = prod(shape) * dtype.itemsize
        self.writeable = True
        self._strides = strides  # None if known to be contiguous

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return self._strides or packed_strides(self.shape, self.itemsize)

    @property
    def flags(self) -> Flags:
        contiguous = self._strides is None or self.nbytes == 0
        if not contiguous:
            packed = packed_strides(self.shape, self.itemsize)
            axes = zip(self.shape, self.strides, packed, strict=True)
            contiguous = all(length == 1 or stride == wanted for length, stride, wanted in axes)
        # CUDA loads a complex number whole, so it needs more alignment than NumPy asks for.
        aligned = self.pointer % gcd(self.itemsize, 16) == 0
        return Flags(contiguous, aligned, self.writeable)

    @property
    def bounds(self) -> tuple[int, int]:
        if self._strides is None:
            return self.pointer, self.pointer + self.nbytes
        return span(self.pointer, self.shape, self._strides, self.itemsize)

    def as_bytes(self, shape: tuple[int, ...] | None = None) -> DeviceBuffer:
        return DeviceBuffer(self.work, self.stream, self.pointer, shape or (self.nbytes,))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> DeviceBuffer:
        """Rows of a contiguous buffer."""
        shape, row_bytes = self.shape[1:], prod(self.shape[1:]) * self.itemsize
        if isinstance(rows, slice):
            first, last, _ = rows.indices(len(self))
            shape = (max(last - first, 0), *shape)
        else:
            first = rows
        pointer = self.pointer + first * row_bytes
        return DeviceBuffer(self.work, self.stream, pointer, shape, self.dtype)

    def field(self, name: str) -> DeviceBuffer:
        assert self.dtype.fields is not None
        dtype, offset = self.dtype.fields[name][:2]
        shape = (*self.shape, *dtype.shape)
        strides = (*self.strides, *packed_strides(dtype.shape, dtype.base.itemsize))
        pointer = self.pointer + offset
        return DeviceBuffer(self.work, self.stream, pointer, shape, dtype.base, strides)

    def copy(self) -> DeviceBuffer:
        """A contiguous copy, made on the buffer's own stream."""
        packed = self.work.scratch(self.shape, self.dtype, self.stream)
        self.work.assign(packed, self, self.stream)
        return packed

    def as_cupy(self, dtype: np.dtype[Any]) -> Any:
        """A flat CuPy view of a contiguous buffer."""
        return self._view((self.nbytes // dtype.itemsize,), dtype, None)

    def as_words(self, word: int) -> Any:
        """A CuPy view with each element split into integers, which any dtype can be copied as."""
        shape = (*self.shape, self.itemsize // word)
        return self._view(shape, np.dtype(f"u{word}"), (*self.strides, word))

    def _view(self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: Any) -> Any:
        gpu = self.work.gpu
        cuda = gpu.cupy.cuda
        if self.nbytes == 0:
            return gpu.cupy.ndarray(shape, dtype)
        low, high = self.bounds
        memory = cuda.UnownedMemory(low, high - low, self, gpu.index)
        return gpu.cupy.ndarray(
            shape, dtype, cuda.MemoryPointer(memory, self.pointer - low), strides
        )
