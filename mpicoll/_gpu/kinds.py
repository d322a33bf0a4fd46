"""CuPy arrays, CUDA tensors and other libraries' GPU arrays, to DeviceBuffer and back."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import numpy as np

from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import Element, numpy_dtype
from mpicoll._arrays.tensors import TORCH as TORCH
from mpicoll._arrays.tensors import plain_tensor
from mpicoll._engine._native import Launch
from mpicoll._gpu.device import DeviceChoice, NoGpu, portable_stream
from mpicoll._gpu.libraries import CUPY as CUPY
from mpicoll._gpu.work import DeviceWork

_DLPACK_CUDA = (2, 13)  # device and managed memory


def library_of(value: object) -> str | None:
    """The library whose arrays a result for this argument is made of; None for host data."""
    if isinstance(value, (np.ndarray, np.generic)):
        return None
    if TORCH in sys.modules and isinstance(value, sys.modules[TORCH].Tensor):
        return TORCH
    if CUPY in sys.modules and isinstance(value, sys.modules[CUPY].ndarray):
        return CUPY
    if hasattr(value, "__dlpack_device__"):
        return CUPY if value.__dlpack_device__()[0] in _DLPACK_CUDA else None
    return CUPY if hasattr(value, "__cuda_array_interface__") else None


def is_imported(library: str) -> bool:
    """In a build that can use a GPU. Asking does not start CUDA."""
    return library in sys.modules and (
        library != TORCH or sys.modules[TORCH].backends.cuda.is_built()
    )


def can_make(library: str, choice: DeviceChoice) -> bool:
    """For a rank that passed no array: whether it has imported the library, and has the device."""
    if library not in sys.modules or (
        library == TORCH and not sys.modules[TORCH].cuda.is_available()
    ):
        return False
    try:
        choice.gpu()
    except NoGpu:
        return False
    return True


def _current_stream(library: str, index: int) -> tuple[Any, int]:
    """The library's stream object, and its handle."""
    if library == TORCH:
        stream = sys.modules[TORCH].cuda.current_stream(index)
        return stream, portable_stream(stream.cuda_stream)
    stream = sys.modules[CUPY].cuda.get_current_stream(index)
    return stream, portable_stream(stream.ptr)


def _current_handle(library: str, index: int) -> int:
    return _current_stream(library, index)[1]


def remember_stream(library: str, work: DeviceWork) -> int:
    """The handle of the stream that was current when the call was made."""
    if library not in work.streams_of:
        stream, handle = work.streams_of[library] = _current_stream(library, work.gpu.index)
        work.launch.stream_finders += (partial(_current_handle, library),)
        if work.captured_on is None and work.gpu.is_capturing(handle):
            work.captured_on, work.launch.is_captured = handle, True
            work.held.append(stream)  # which a later wait asks whether it still captures
    remembered: int = work.streams_of[library][1]
    return remembered


def take_over(choice: DeviceChoice, launch: Launch) -> DeviceWork:
    """For a call that the engine has described, perhaps on another thread."""
    work, found = DeviceWork(choice, launch), launch.found_stream
    if isinstance(found, int):
        work.streams_of[TORCH] = None, portable_stream(found)
    else:
        work.streams_of[CUPY] = found, portable_stream(found.ptr)
    return work


def describe(
    value: Any, library: str, name: str, work: DeviceWork, *, writes: bool
) -> DeviceBuffer:
    try:
        gpu = work.gpu
    except NoGpu as reason:
        raise TypeError(f"{name} is a GPU array, but {reason}") from None
    stream = remember_stream(library, work)
    is_foreign = library != TORCH and not isinstance(value, gpu.cupy.ndarray)
    interface = getattr(value, "__cuda_array_interface__", None) if is_foreign else None
    if library == TORCH:
        value, buffer, device = _describe_tensor(value, name, work, stream, writes)
    # Before version 3 the interface names no stream, so only DLPack says when the data is ready.
    elif interface is None or (interface.get("version", 0) < 3 and hasattr(value, "__dlpack__")):
        if is_foreign:
            with gpu.on(stream):  # the producer orders this stream after its own
                value = gpu.cupy.from_dlpack(value)
        strides = None if value.flags.c_contiguous else value.strides
        buffer = DeviceBuffer(work, stream, value.data.ptr, value.shape, value.dtype, strides)
        buffer.writeable = interface is None or not interface["data"][1]  # CuPy has no such flag
        device = value.device.id
    else:
        buffer, device = _describe_interface(interface, name, work, stream)
    if device != gpu.index:
        raise ValueError(
            f"{name} is on GPU {device}, but this rank's is {gpu.index}. Select it before making "
            "arrays, with cupy.cuda.Device(group.device).use() or "
            "torch.cuda.set_device(group.device); or pass device= to init"
        )
    work.held.append(value)
    work.depend_on(stream)
    if writes:
        work.expect_assignment(buffer)
    return buffer


def _describe_tensor(
    tensor: Any, name: str, work: DeviceWork, stream: int, writes: bool
) -> tuple[Any, DeviceBuffer, int]:
    tensor, dtype = plain_tensor(tensor, name, writes=writes)
    if tensor.numel():
        work.launch.hold_storage(tensor.untyped_storage())
    strides = None if tensor.is_contiguous() else tuple(s * dtype.itemsize for s in tensor.stride())
    buffer = DeviceBuffer(work, stream, tensor.data_ptr(), tuple(tensor.shape), dtype, strides)
    return tensor, buffer, tensor.device.index


def _describe_interface(
    interface: dict[str, Any], name: str, work: DeviceWork, stream: int
) -> tuple[DeviceBuffer, int]:
    gpu, dtype = work.gpu, np.dtype(interface["typestr"])
    if dtype.kind == "V" and len(interface.get("descr") or ()) > 1:
        dtype = np.dtype(interface["descr"])
    if interface.get("mask") is not None or not dtype.isnative:
        raise TypeError(f"{name} is masked or byte-swapped. Pass a plain GPU array")
    pointer, is_read_only = interface["data"]
    strides = None if interface.get("strides") is None else tuple(interface["strides"])
    buffer = DeviceBuffer(work, stream, pointer, tuple(interface["shape"]), dtype, strides)
    buffer.writeable = not is_read_only
    if interface.get("stream") is not None:
        producer = portable_stream(interface["stream"])
        work.launch.stream_finders += (lambda _: producer,)
        gpu.order(producer, stream)
    return buffer, gpu.runtime.pointerGetAttributes(pointer).device if buffer.nbytes else gpu.index


def allocate(
    library: str, element: Element, shape: tuple[int, ...], work: DeviceWork
) -> tuple[Any, DeviceBuffer]:
    """On the caller's stream, to whose part of the pool the memory then belongs."""
    gpu, stream = work.gpu, remember_stream(library, work)
    if library == TORCH:
        torch = sys.modules[TORCH]
        with gpu.current(), torch.cuda.stream(work.streams_of[TORCH][0]):
            result = torch.empty(
                shape, dtype=getattr(torch, element.name), device=f"cuda:{gpu.index}"
            )
        pointer = result.data_ptr()
    else:
        with gpu.on(stream):
            result = gpu.cupy.empty(shape, numpy_dtype(element))
        pointer = result.data.ptr
    work.held.append(result)
    work.depend_on(stream)
    return result, DeviceBuffer(work, stream, pointer, shape, element.dtype)
