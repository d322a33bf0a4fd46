"""Pointers to device and pinned memory."""

import contextlib
import ctypes
import functools
import threading

from simulated_gpu import devices, memory, operations

from . import runtime
from ._c_types import c_int, intptr_t, size_t
from ._stream import get_current_stream

_SMALLEST_PINNED_BLOCK = 512


class BaseMemory:
    pass


class PooledMemory(memory.Owner, BaseMemory):
    def __init__(self, size):
        super().__init__(operations.allocate(size, get_current_stream().ptr, "cupy"))
        self.device_id = devices.current()


class UnownedMemory(BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = intptr_t(ptr), size_t(size), owner
        if c_int(device_id) < 0:
            if not ptr:
                raise RuntimeError("a null pointer needs an explicit device_id")
            device_id = runtime.pointerGetAttributes(ptr).device
        self.device_id = device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        if not isinstance(mem, BaseMemory):
            raise TypeError(f"mem must be device memory, not {type(mem).__name__}")
        assert mem.ptr or not offset
        self.mem = mem
        self.ptr = mem.ptr + intptr_t(offset)
        self.device_id = mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def _from_pool(size):
    block = PooledMemory(size) if size else UnownedMemory(0, 0, None, devices.current())
    return MemoryPointer(block, 0)


class _Allocator(threading.local):
    function = staticmethod(_from_pool)


_allocator = _Allocator()


def get_allocator():
    return _allocator.function


@contextlib.contextmanager
def using_allocator(allocator=None):
    previous, _allocator.function = _allocator.function, allocator or _from_pool
    try:
        yield
    finally:
        _allocator.function = previous


def allocate(size):
    return _allocator.function(size)


@functools.cache
def _pinned_pointer_type(length):
    # A ctypes array is how a Python class offers the buffer protocol before 3.12.
    class PinnedMemoryPointer(ctypes.c_byte * length):
        def size(self):
            return length

    return PinnedMemoryPointer


def alloc_pinned_memory(size):
    rounded = max(1 << (size_t(size) - 1).bit_length(), _SMALLEST_PINNED_BLOCK)
    allocation = operations.allocate_pinned(rounded)
    pointer = _pinned_pointer_type(rounded if size else 0).from_buffer(allocation.storage)
    pointer.mem, pointer.ptr = memory.Owner(allocation), allocation.ptr
    return pointer
