"""Making, converting and joining arrays."""

import numpy as np
from simulated_gpu import operations, streams

from . import _ufuncs
from ._array import DLPACK_CUDA, assign, check_on_current_device, ndarray
from .cuda import Device, MemoryPointer, UnownedMemory, get_current_stream


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def zeros(shape, dtype=float, order="C"):
    result = empty(shape, dtype, order)
    result.fill(0)
    return result


def _from_interface(owner):
    interface = owner.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("masked arrays are not supported")
    shape, (ptr, _) = interface["shape"], interface["data"]
    dtype = np.dtype(interface["typestr"])
    size = int(np.prod(shape)) * dtype.itemsize
    memory = UnownedMemory(ptr, size, owner, -1 if size else Device().id)
    if interface.get("stream") is not None:
        streams.synchronize_stream(interface["stream"])
    return ndarray(shape, dtype, MemoryPointer(memory, 0), interface.get("strides"))


def _from_host(a, dtype, order):
    host = np.asarray(a, dtype)
    if (order or "K").upper() in "KA":
        order = "F" if host.flags.fnc else "C"
    # Always a pageable copy, which is read at once: real CuPy keeps this source alive itself.
    host = np.array(host, host.dtype.newbyteorder("="), order=order)
    result = ndarray(host.shape, host.dtype, order=order)
    result.set(host)
    return result


def asarray(a, dtype=None, order=None, *, blocking=False):
    if not isinstance(a, ndarray) and hasattr(a, "__cuda_array_interface__"):
        a = _from_interface(a)
    if isinstance(a, ndarray):
        a = a if a.device == Device() else a.copy("A")
        return a.astype(a.dtype if dtype is None else dtype, order, copy=False)
    result = _from_host(a, dtype, order)
    if blocking:
        get_current_stream().synchronize()
    return result


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if not isinstance(a, ndarray) and hasattr(a, "__cuda_array_interface__"):
        a = _from_interface(a)
    if isinstance(a, ndarray):
        return a.get(stream, order, out, blocking)
    if out is None:
        return np.asarray(a, order=order)
    out[...] = a
    return out


def _check_arrays(*arrays):
    for array in arrays:
        if not isinstance(array, ndarray):
            raise TypeError(f"expected a cupy.ndarray, not {type(array)}")


def _contiguous(a, dtype, order):
    _check_arrays(a)
    a = a if a.ndim else a.reshape(1)
    return a.astype(a.dtype if dtype is None else dtype, order, copy=False)


def ascontiguousarray(a, dtype=None):
    return _contiguous(a, dtype, "C")


def asfortranarray(a, dtype=None):
    return _contiguous(a, dtype, "F")


def copyto(dst, src, casting="same_kind", where=None):
    _check_arrays(dst)
    if where is not None:
        src = _ufuncs.where(where, src, dst)
    if not isinstance(src, ndarray):
        if np.size(src) != 1:
            raise ValueError("non-scalar numpy.ndarray cannot be used for copyto")
        value = np.empty((), dst.dtype)
        np.copyto(value, src, casting)
        dst.fill(value)
    elif not np.can_cast(src.dtype, dst.dtype, casting):
        raise TypeError(f"Cannot cast {src.dtype} to {dst.dtype} in {casting} casting mode")
    else:
        assign(dst, src)


def concatenate(tup, axis=0, out=None, *, dtype=None, casting="same_kind"):
    arrays = list(tup)
    _check_arrays(*arrays)
    if out is not None and dtype is not None:
        raise TypeError("give `out` or `dtype`, not both")
    if axis is None:
        arrays, axis = [array.ravel() for array in arrays], 0
    # Elements of no size let NumPy check the shapes without any data.
    shape = np.concatenate([np.empty(array.shape, []) for array in arrays], axis).shape
    if out is None:
        common = np.result_type(*(array.dtype for array in arrays))
        out = ndarray(shape, common if dtype is None else dtype)
    elif out.shape != shape:
        raise ValueError("Output array is the wrong shape")
    start, leading = 0, (slice(None),) * (axis % len(shape))
    for array in arrays:
        stop = start + array.shape[axis]
        copyto(out[(*leading, slice(start, stop))], array, casting)
        start = stop
    return out


def stack(tup, axis=0, out=None, *, dtype=None, casting="same_kind"):
    arrays = list(tup)
    _check_arrays(*arrays)
    arrays = [array._seen_as(np.expand_dims(array._region.view, axis)) for array in arrays]
    return concatenate(arrays, axis, out, dtype=dtype, casting=casting)


def take(a, indices, axis=None, out=None):
    _check_arrays(a, indices, out)
    check_on_current_device(a, indices, out)
    source, order, target = a._region, indices._region, out._region
    if axis != 0 or out.dtype != a.dtype or out.shape != (*indices.shape, *a.shape[1:]):
        raise ValueError("the double takes along axis 0, into an `out` that fits")

    def compute():
        np.take(source.view, order.view, 0, target.view)

    operations.launch("take", compute, [source, order], target, get_current_stream().ptr)
    return out


def from_dlpack(array, *, device=None, copy=None):
    if device is not None:
        raise NotImplementedError("from_dlpack takes no device")
    kind, index = array.__dlpack_device__()
    if kind != DLPACK_CUDA:
        raise TypeError(f"cannot import an array of DLPack device type {kind}")
    with Device(index):
        stream = get_current_stream().ptr or streams.LEGACY
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=copy)
        except TypeError:
            if copy is not None:
                raise
            capsule = array.__dlpack__(stream=stream)
    return capsule.array[...]
