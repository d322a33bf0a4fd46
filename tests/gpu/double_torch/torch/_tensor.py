"""torch.Tensor, on the host or on a simulated device."""

import copy
import math

import numpy as np
from simulated_gpu import memory, operations

from . import _types, autograd
from .cuda import current_stream

_CPU = _types.device("cpu")


def empty(*size, dtype=None, device=None, requires_grad=False):
    shape = tuple(size[0]) if len(size) == 1 and np.iterable(size[0]) else size
    dtype = dtype or _types.DTYPES["float32"]
    if device is None or _types.device(device).type == "cpu":
        result = Tensor(memory.Region(None, np.empty(shape, dtype._storage)), dtype, _CPU)
    else:
        index, owner = _types.cuda_index(device), None
        if nbytes := math.prod(shape) * dtype.itemsize:
            stream = current_stream(index).cuda_stream
            owner = memory.Owner(operations.allocate(nbytes, stream, "torch", index))
        region = operations.device_region(owner.ptr if owner else 0, shape, dtype._storage)
        result = Tensor(region, dtype, _types.device(index), owner)
    result.requires_grad = requires_grad
    return result


def from_numpy(ndarray):
    if ndarray.dtype.name not in _types.DTYPES or ndarray.dtype.name == "bfloat16":
        raise TypeError(f"can't convert np.ndarray of type {ndarray.dtype}")
    if not ndarray.dtype.isnative or any(stride < 0 for stride in ndarray.strides):
        raise ValueError("tensors have native byte order and no negative strides")
    return Tensor(memory.Region(None, ndarray), _types.DTYPES[ndarray.dtype.name], _CPU)


class Tensor:
    __module__ = "torch"
    layout = _types.strided
    is_nested = False

    def __init__(self, region, dtype, device, owner=None):
        self._region, self._owner = region, owner
        self._conjugated = self._negated = False
        self.dtype, self.device = dtype, device
        self.requires_grad, self.grad_fn = False, None
        self._versions = [0]  # which its views share

    def __repr__(self):
        return f"<torch.Tensor double {tuple(self.shape)} {self.dtype} on {self.device}>"

    @property
    def shape(self):
        return _types.Size(self._region.view.shape)

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def is_cuda(self):
        return self.device.type == "cuda"

    @property
    def _version(self):
        return self._versions[0]

    def get_device(self):
        return self.device.index if self.is_cuda else -1

    def is_inference(self):
        return False

    @property
    def real(self):
        return self._alias(self._region.view.real) if self.dtype.is_complex else self

    def data_ptr(self):
        if not self.numel():
            return 0
        return self._region.ptr if self.is_cuda else memory.address_of(self._region.view)

    def untyped_storage(self):
        """Stands for it, in that it holds the memory and has an address."""
        return self.detach()

    def resize_(self, size):
        raise NotImplementedError("the double's memory cannot be resized")

    def stride(self, dim=None):
        strides = tuple(stride // self.element_size() for stride in self._region.view.strides)
        return strides if dim is None else strides[dim]

    def numel(self):
        return self._region.view.size

    def element_size(self):
        return self.dtype.itemsize

    def is_contiguous(self):
        return self._region.view.flags.c_contiguous

    def is_conj(self):
        return self._conjugated

    def is_neg(self):
        return self._negated

    def __len__(self):
        return len(self._region.view)

    def _alias(self, view=None, **changes):
        result = copy.copy(self)
        vars(result).update(changes)
        if view is not None:
            result._region = self._region.seen_as(view)
        return result

    def detach(self):
        return self._alias(requires_grad=False, grad_fn=None)

    def requires_grad_(self, requires_grad=True):
        self.requires_grad = requires_grad
        return self

    def conj(self):
        is_complex = self.dtype._storage.kind == "c"
        return self._alias(_conjugated=not self._conjugated) if is_complex else self

    def _neg_view(self):
        return self._alias(_negated=not self._negated)

    @property
    def T(self):
        return self._alias(self._region.view.T)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        for part in key:
            if not (part is None or part is ... or isinstance(part, slice | int)):
                raise IndexError("the double has basic indexing only")
            if isinstance(part, slice) and part.step is not None and part.step <= 0:
                raise ValueError("step must be greater than zero")
        return self._alias(self._region.view[key if ... in key else (*key, ...)])

    def as_strided(self, size, stride, storage_offset=0):
        """Of a flat tensor that starts where its storage does."""
        flat = self._region.view
        strides = [step * flat.itemsize for step in stride]
        view = np.ndarray(size, flat.dtype, flat, storage_offset * flat.itemsize, strides)
        return self._alias(view)

    def view(self, dtype):
        if self._conjugated or self._negated:
            raise RuntimeError("a conjugate or negative view cannot be viewed as another dtype")
        if dtype.itemsize != self.element_size() and self.numel() and self.stride()[-1:] != (1,):
            raise RuntimeError("another element size needs a last dimension of stride 1")
        try:
            view = self._region.view.view(dtype._storage)
        except ValueError as error:
            raise RuntimeError(str(error)) from None
        return self._alias(view, dtype=dtype, requires_grad=False)

    def _empty_like(self, device, keep_order=True):
        view = self._region.view
        axes = list(range(self.ndim))
        if keep_order and not self.is_contiguous():
            axes.sort(key=lambda axis: -view.strides[axis])
        result = empty([view.shape[axis] for axis in axes], dtype=self.dtype, device=device)
        restored = result._region.view.transpose(np.argsort(axes))
        return result._alias(restored, requires_grad=self.requires_grad)

    def _materialised(self, keep_order=True):
        """A dense copy on the same device, with the lazy conjugation and negation applied."""
        result = self._empty_like(self.device, keep_order)
        source, target = self._region, result._region
        conjugated, negated = self._conjugated, self._negated
        is_bfloat16 = self.dtype is _types.DTYPES["bfloat16"]

        def compute():
            values = source.view.conj() if conjugated else source.view
            if negated:
                values = values ^ 0x8000 if is_bfloat16 else -values
            target.view[...] = values

        if self.is_cuda:
            stream = current_stream(self.device).cuda_stream
            operations.launch("a torch copy", compute, [source], target, stream, self.device.index)
        else:
            compute()
        return result

    def clone(self):
        result = self._materialised()
        result.grad_fn = autograd.Node() if self.requires_grad else None
        return result

    def contiguous(self):
        return self if self.is_contiguous() else self._materialised(keep_order=False)

    def resolve_conj(self):
        return self._materialised() if self._conjugated else self

    def resolve_neg(self):
        return self._materialised() if self._negated else self

    def to(self, device, dtype=None):
        if dtype not in (None, self.dtype):
            raise TypeError("the double converts no dtypes")
        device = _types.device(device)
        device = _CPU if device.type == "cpu" else _types.device(_types.cuda_index(device))
        if device == self.device:
            return self
        if self.is_cuda and device != _CPU:
            return self.cpu().to(device)
        source = self._materialised()
        result = source._empty_like(device)
        stream = current_stream(self.device if self.is_cuda else device)
        size = self.numel() * self.element_size()
        where = stream.cuda_stream, stream.device.index
        operations.copy_bytes(
            result.data_ptr(), source.data_ptr(), size, operations.INFERRED, *where
        )
        stream.synchronize()
        return result

    def cuda(self, device=None):
        return self.to(_types.cuda_index(device))

    def cpu(self):
        return self.to(_CPU)

    def numpy(self):
        if self.is_cuda:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if self.requires_grad or self._conjugated or self._negated:
            raise RuntimeError("numpy() needs a detached tensor with no conjugate or negative bit")
        if self.dtype is _types.DTYPES["bfloat16"]:
            raise TypeError("NumPy has no bfloat16")
        return self._region.view[...]

    def __array__(self, dtype=None, copy=None):
        return np.array(self.numpy(), dtype, copy=copy)

    @property
    def __cuda_array_interface__(self):
        """Version 2, which names no stream, and says nothing of conjugation."""
        if not self.is_cuda:
            raise AttributeError("a CPU tensor has no __cuda_array_interface__")
        if self.requires_grad:
            raise RuntimeError("a tensor that requires grad has no __cuda_array_interface__")
        view = self._region.view
        return {
            "typestr": "<V2" if self.dtype is _types.DTYPES["bfloat16"] else view.dtype.str,
            "shape": view.shape,
            "strides": None if self.is_contiguous() else view.strides,
            "data": (self.data_ptr(), False),
            "version": 2,
        }
