"""Allocations, kernels and copies: what an array library asks of a device."""

import numpy as np

from . import devices, graphs, ledger, memory, scheduler, streams
from .devices import misuse
from .nccl import communicator
from .scheduler import entry_point
from .settings import settings

HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, INFERRED = range(5)
_DIRECTIONS = ("host_to_host", "host_to_device", "device_to_host", "device_to_device")

device_region = entry_point(memory.device_region)
find = entry_point(memory.find)
_loaded = set()


@entry_point
def allocate(size, stream_handle, pool, device=None):
    if pool == "cupy":  # which may have to grow. torch's relaxes the thread by itself
        graphs.check_is_safe("cudaMalloc")
    return memory.Allocation(size, streams.resolve(stream_handle, device), pool)


@entry_point
def allocate_pinned(size):
    devices.count()
    return memory.Allocation(size)


def check_placement(name, region, stream):
    if region.allocation is None:
        return
    if region.allocation.device != stream.device:
        message = f"{name} on device {stream.device} got memory of {region.allocation.device}"
        raise misuse(devices.ILLEGAL_ADDRESS, "device", message)
    if region.ptr % region.view.itemsize:
        raise misuse(devices.MISALIGNED, "alignment", f"{name} got the address {region.ptr:#x}")


def _load(name, regions):
    """A kernel's first use waits for those that run. CuPy has one for each dtype and layout."""
    views = [region.view for region in regions]
    kernel = name, *((view.dtype, view.flags.c_contiguous or view.ndim) for view in views)
    if settings.lazy_loading and kernel not in _loaded:
        comms = list(communicator.live.values())
        scheduler.block_until(
            lambda: all(scheduler.advance(comm.clock) for comm in comms), f"the load of {name}"
        )
    _loaded.add(kernel)


@entry_point
def launch(name, compute, reads, target, stream_handle, device=None):
    """Queue a kernel. `compute` must hold no array object, or it would hide a missing hold."""
    stream = streams.resolve(stream_handle, device)
    for region in (*reads, target):
        check_placement(name, region, stream)

    _load(name, (*reads, target))

    def step():
        with np.errstate(all="ignore"):
            compute()

    ledger.counters["kernels"] += 1
    scheduler.enqueue(stream, name, step, reads, [target])


def convert(target, source, stream_handle, device=None):
    """Queue an elementwise copy, which unlike a ufunc takes no care over overlap."""
    same_elements = target.view.__array_interface__ == source.view.__array_interface__
    if not same_elements and target.overlaps(source):
        ledger.report("overlap", f"a copy's source and target overlap in {target.allocation}")

    def compute():
        np.copyto(target.view, source.view, casting="unsafe")

    launch("a copy kernel", compute, [source], target, stream_handle, device)


@entry_point
def copy_bytes(target_ptr, source_ptr, size, kind, stream_handle, device=None):
    stream = streams.resolve(stream_handle, device)
    if not size:
        return
    direction = memory.is_device_address(target_ptr) + 2 * memory.is_device_address(source_ptr)
    name = f"a {_DIRECTIONS[direction]} copy"
    if kind not in (direction, INFERRED):
        raise misuse(devices.INVALID_VALUE, "pointer", f"{name} was declared as kind {kind}")
    target, source = memory.bytes_at(target_ptr, size), memory.bytes_at(source_ptr, size)
    if 0 < abs(target_ptr - source_ptr) < size:
        ledger.report("overlap", f"the two ends of {name} overlap")
    ledger.counters[f"{_DIRECTIONS[direction]}_copies"] += 1
    ledger.counters[f"{_DIRECTIONS[direction]}_bytes"] += size
    ledger.counters["pageable_copies"] += not (source.allocation and target.allocation)

    # The driver stages pageable memory: it reads it during the call, and blocks to write it.
    data = source.view if source.allocation else source.view.copy()
    if target.allocation:
        scheduler.enqueue(stream, name, lambda: np.copyto(target.view, data), [source], [target])
    else:
        streams.completion_clock(stream)
        staged = np.empty_like(data)
        clock = scheduler.enqueue(stream, name, lambda: np.copyto(staged, data), [source])
        scheduler.synchronize(clock, f"{name} to pageable memory")
        target.view[...] = staged
