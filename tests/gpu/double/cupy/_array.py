"""cupy.ndarray. Its operators are added by `_ufuncs`."""

import collections
import math
import operator
import warnings

import numpy as np
from simulated_gpu import devices, operations, streams

from .cuda import Device, MemoryPointer, get_current_stream
from .cuda._memory import allocate

Flags = collections.namedtuple("Flags", "c_contiguous f_contiguous")
DLPACK_CUDA = 2


class Capsule:
    """Stands for a DLPack capsule, which C code would follow to an unreadable address."""

    def __init__(self, array):
        self.array = array


def supported(dtype):
    dtype = np.dtype(dtype)
    if dtype.char not in "?bBhHiIlLqQefdFD" or not dtype.isnative or dtype.isbuiltin == 2:
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


def check_on_current_device(*arrays):
    for array in arrays:
        if array.data.device_id != devices.current():
            raise ValueError(
                f"the array is on device {array.data.device_id}, "
                f"but the current device is {devices.current()}"
            )


def assign(target, source):
    check_on_current_device(target, source)
    read = source._region
    if source.dtype.kind == "c" and target.dtype.kind not in "bc":
        warnings.warn("the imaginary part is discarded", np.exceptions.ComplexWarning, stacklevel=3)
        read = read.seen_as(read.view.real)
    while read.view.ndim > target.ndim and read.view.shape[0] == 1:
        read = read.seen_as(read.view[0, ...])
    if np.broadcast_shapes(read.view.shape, target.shape) != target.shape:
        raise ValueError(f"cannot broadcast {source.shape} to {target.shape}")
    operations.convert(target._region, read, get_current_stream().ptr)


def _from_view(name):
    return property(lambda self: getattr(self._region.view, name))


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "_region", "data")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to our operators
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        dtype = supported(dtype)
        if any(length < 0 for length in shape):
            raise ValueError("Negative dimensions are not allowed")
        if memptr is None:
            if strides is not None:
                raise ValueError("strides need a memptr")
            memptr = allocate(math.prod(shape) * dtype.itemsize)
        elif not isinstance(memptr, MemoryPointer):
            raise TypeError(f"memptr must be a MemoryPointer, not {type(memptr).__name__}")
        self.data = memptr
        self._region = operations.device_region(memptr.ptr, shape, dtype, strides, order or "C")

    shape = _from_view("shape")
    dtype = _from_view("dtype")
    strides = _from_view("strides")
    size = _from_view("size")
    nbytes = _from_view("nbytes")
    ndim = _from_view("ndim")
    itemsize = _from_view("itemsize")

    @property
    def flags(self):
        flags = self._region.view.flags
        return Flags(flags.c_contiguous, flags.f_contiguous)

    @property
    def _c_contiguous(self):
        return self.flags.c_contiguous

    @property
    def device(self):
        return Device(self.data.device_id)

    def __repr__(self):
        # Showing values would synchronise, and so change what a test sees.
        return f"<cupy.ndarray double {self.shape} {self.dtype} on device {self.data.device_id}>"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __bool__(self):
        return bool(self.get())

    def __len__(self):
        return len(self._region.view)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def _seen_as(self, view):
        result = object.__new__(ndarray)
        result._region = self._region.seen_as(view)
        result.data = self.data + (result._region.ptr - self._region.ptr)
        return result

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        for part in key:
            is_basic = part is None or part is ... or isinstance(part, slice | int | np.integer)
            if not is_basic or isinstance(part, bool):
                raise IndexError("the double has basic indexing only")
        # The ellipsis keeps a single element as a 0-d array.
        return self._seen_as(self._region.view[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        if isinstance(value, ndarray):
            assign(self[key], value)
        else:
            self[key].fill(value)

    @property
    def T(self):
        return self.transpose()

    def transpose(self, *axes):
        return self._seen_as(self._region.view.transpose(*axes))

    def reshape(self, *shape, order="C"):
        view = self._region.view.reshape(*shape, order=order)
        if self.size and not np.may_share_memory(view, self._region.view):
            return self.copy(order).reshape(*shape, order=order)
        return self._seen_as(view)

    def ravel(self, order="C"):
        if order != "K":
            return self.reshape(-1, order=order)
        return self.transpose(self._axes_by_stride()).reshape(-1)

    def view(self, dtype=None, type=None):
        if type not in (None, ndarray):
            raise ValueError("the double has no subclasses")
        return self._seen_as(
            self._region.view.view(self.dtype if dtype is None else supported(dtype))
        )

    def _axes_by_stride(self):
        return sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis]))

    def _resolve_order(self, order):
        order = (order or "K").upper()
        if order in "AK" and self.flags.f_contiguous:
            return "F"
        return "C" if order == "A" or (order == "K" and self.flags.c_contiguous) else order

    def _has_order(self, order):
        return {"C": self.flags.c_contiguous, "F": self.flags.f_contiguous, "K": True}[order]

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if casting is not None or subok is not None:
            raise TypeError("casting and subok are not supported")
        order = self._resolve_order(order)
        if not copy and supported(dtype) == self.dtype and self._has_order(order):
            return self
        if order == "K":
            axes = self._axes_by_stride()
            result = ndarray([self.shape[axis] for axis in axes], dtype).transpose(np.argsort(axes))
        else:
            result = ndarray(self.shape, dtype, order=order)
        assign(result, self)
        return result

    def copy(self, order="C"):
        if self.data.device_id == devices.current():
            return self.astype(self.dtype, order)
        order = "F" if self._resolve_order(order) == "F" else "C"
        with self.device:
            source = self.astype(self.dtype, order, copy=False)
        result = ndarray(self.shape, self.dtype, order=order)
        result._copy_bytes(result.data.ptr, source.data.ptr, None)
        return result

    def fill(self, value):
        if np.ndim(value._region.view if isinstance(value, ndarray) else value):
            raise ValueError("non-scalar array cannot be used for fill")
        if isinstance(value, ndarray):
            return assign(self, value)
        check_on_current_device(self)
        view, value = self._region.view, np.array(value, self.dtype)
        stream = get_current_stream().ptr
        operations.launch("fill", lambda: np.copyto(view, value), [], self._region, stream)

    def _copy_bytes(self, target, source, stream):
        device = self.data.device_id
        stream = stream or get_current_stream(device)
        operations.copy_bytes(target, source, self.nbytes, operations.INFERRED, stream.ptr, device)

    def _check_host_twin(self, host):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"expected a numpy.ndarray of {self.dtype}")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {host.shape} on the host, {self.shape} here")

    def get(self, stream=None, order="C", out=None, blocking=True):
        stream = stream or get_current_stream()
        if out is None:
            out = np.empty(self.shape, self.dtype, self._resolve_order(order))
        self._check_host_twin(out)
        if not out.flags.forc:
            raise RuntimeError("`out` must be contiguous")
        with self.device:
            source = self
            order = "C" if out.flags.c_contiguous else "F"
            if not self._has_order(order):
                with stream:
                    source = self.astype(self.dtype, order)
            self._copy_bytes(out.ctypes.data, source.data.ptr, stream)
            if blocking and self.size:
                stream.synchronize()
        return out

    def set(self, arr, stream=None):
        self._check_host_twin(arr)
        if not any(self.flags):
            raise RuntimeError("Cannot set to non-contiguous array")
        arr = np.asarray(arr, order="C" if self.flags.c_contiguous else "F")
        self._copy_bytes(self.data.ptr, arr.ctypes.data, stream or get_current_stream())

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "stream": get_current_stream().ptr or streams.LEGACY,
            "version": 3,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
        }

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("the double exports only to the same device, without a copy")
        if stream is not None and (not isinstance(stream, int) or stream < -1):
            raise ValueError(f"{stream!r} is not a DLPack stream")
        if stream == 0:
            warnings.warn("DLPack calls the legacy default stream 1, not 0", stacklevel=2)
        if stream != -1:
            streams.order_after(stream or streams.LEGACY, get_current_stream().ptr)
        return Capsule(self)
