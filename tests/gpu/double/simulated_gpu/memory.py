"""Device and pinned allocations, with the checks that a real device does not make.

A device address lies in a reservation that faults when the host touches it. The bytes are in a
hidden NumPy array, one per allocation, which queued work keeps for as long as it needs them.
"""

import bisect
import collections
import ctypes
import functools
import math
import mmap

import numpy as np

from . import ledger
from .devices import ILLEGAL_ADDRESS, misuse

# Both read as large finite numbers in every float type, so no tolerance or NaN rule hides them.
GARBAGE, POISON = 0x6B, 0x75
_RESERVATION_BYTES = 1 << 38
_GRANULE = 512

# Finalisers run at any point of any thread, so they only leave a note here for the scheduler.
dropped = collections.deque()

_live = {}
_starts = []
_free_blocks = collections.defaultdict(list)


@functools.cache
def _reservation():
    libc_mmap = ctypes.CDLL(None).mmap
    libc_mmap.restype = ctypes.c_ssize_t
    libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    start = libc_mmap(None, _RESERVATION_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if start == -1:
        raise MemoryError("cannot reserve addresses for the simulated devices")
    return range(start, start + _RESERVATION_BYTES)


class _Addresses:
    used = 0

    @classmethod
    def take(cls, size):
        if cls.used + size > _RESERVATION_BYTES:
            raise MemoryError("the simulated devices are out of addresses")
        cls.used += size + _GRANULE  # the gap keeps an overrun out of the next block
        return _reservation()[cls.used - size - _GRANULE]


def is_device_address(ptr):
    return ptr in _reservation()


def address_of(array):
    return array.__array_interface__["data"][0]


class Allocation:
    """Device memory from `pool`'s arena for `stream`, or pinned memory if there is no stream."""

    def __init__(self, size, stream=None, pool=None):
        self.size = size
        self.stream = stream
        self.storage = np.full(size, GARBAGE, np.uint8)
        self.storage_address = address_of(self.storage)
        self.freed = False
        self.uses = {}
        if stream is None:
            self.kind, self.device, self.ptr = "pinned", None, self.storage_address
        else:
            self.kind, self.device = "device", stream.device
            rounded = -(-size // _GRANULE) * _GRANULE
            self.arena = _free_blocks[pool, stream, rounded]
            self.ptr = self.arena.pop() if self.arena else _Addresses.take(rounded)
        _live[self.ptr] = self
        bisect.insort(_starts, self.ptr)
        counters = ledger.counters
        counters[f"{self.kind}_allocations"] += 1
        counters[f"{self.kind}_live_bytes"] += size
        peak = f"{self.kind}_peak_bytes"
        counters[peak] = max(counters[peak], counters[f"{self.kind}_live_bytes"])

    def __str__(self):
        return f"the {self.size} bytes of {self.kind} memory at {self.ptr:#x}"

    def free(self):
        self.freed = True
        del _live[self.ptr]
        del _starts[bisect.bisect_left(_starts, self.ptr)]
        ledger.counters[f"{self.kind}_live_bytes"] -= self.size
        if self.stream is not None:
            self.arena.append(self.ptr)


class Owner:
    """Frees an allocation when the last array lets go. Queued work never holds one."""

    def __init__(self, allocation):
        self._allocation = allocation
        self.ptr = allocation.ptr
        self.size = allocation.size

    def __del__(self, note=dropped.append):
        note(self._allocation)


class Region(collections.namedtuple("Region", "allocation view")):
    """Elements of an allocation. That is None for pageable host memory and for no elements."""

    @property
    def ptr(self):
        if self.allocation is None:
            return 0
        return self.allocation.ptr + address_of(self.view) - self.allocation.storage_address

    def seen_as(self, view):
        return Region(self.allocation, view)

    def overlaps(self, other):
        return self.allocation is other.allocation and np.shares_memory(self.view, other.view)


def find(ptr):
    index = bisect.bisect_right(_starts, ptr) - 1
    if index >= 0 and ptr < _starts[index] + _live[_starts[index]].size:
        return _live[_starts[index]]
    return None


def _inside(allocation, ptr, shape, dtype, strides=None, order="C"):
    try:
        view = np.ndarray(shape, dtype, allocation.storage, ptr - allocation.ptr, strides, order)
    except (TypeError, ValueError):
        message = f"{shape} of {np.dtype(dtype)} at {ptr:#x} does not fit in {allocation}"
        raise misuse(ILLEGAL_ADDRESS, "bounds", message) from None
    return Region(allocation, view)


def device_region(ptr, shape, dtype, strides=None, order="C"):
    if not math.prod(shape):
        return Region(None, np.empty(shape, dtype, order))
    if not is_device_address(ptr):
        raise misuse(ILLEGAL_ADDRESS, "pointer", f"{ptr:#x} is not a device address")
    allocation = find(ptr)
    if allocation is None:
        raise misuse(ILLEGAL_ADDRESS, "liveness", f"nothing is allocated at {ptr:#x}")
    return _inside(allocation, ptr, shape, dtype, strides, order)


def bytes_at(ptr, size):
    """The region at an address of any kind: device, pinned or pageable."""
    if not ptr or is_device_address(ptr):
        return device_region(ptr, (size,), np.uint8)
    if allocation := find(ptr):
        return _inside(allocation, ptr, (size,), np.uint8)
    return Region(None, np.frombuffer((ctypes.c_ubyte * size).from_address(ptr), np.uint8))
