"""torch's CPU tensors, seen as NumPy arrays. Nothing here imports torch.

`Tensor.numpy()` would not do: it refuses bfloat16, and forbids resizing the tensor ever after.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import HostBuffer, as_bytes
from mpicoll._arrays.dtypes import BFLOAT16_BITS, REDUCIBLE, Element, element_of, numpy_dtype
from mpicoll._engine import _native

TORCH = "torch"


class _Memory:
    """Describes a tensor to NumPy, and keeps its storage alive as the array's base."""

    def __init__(self, storage: object, interface: dict[str, Any]) -> None:
        self.storage, self.__array_interface__ = storage, interface


@cache
def _bfloat16() -> np.dtype[Any]:
    return numpy_dtype(element_of(BFLOAT16_BITS))


def is_off_gpu(value: Any) -> bool:
    """Whether this is a tensor, and not a CUDA one."""
    return (
        TORCH in sys.modules and isinstance(value, sys.modules[TORCH].Tensor) and not value.is_cuda
    )


def can_make(element: Element) -> bool:
    return TORCH in sys.modules and hasattr(sys.modules[TORCH], element.name)


def plain_tensor(tensor: Any, name: str, *, writes: bool) -> tuple[Any, np.dtype[Any]]:
    """A tensor, on any device, whose memory holds this one's values; and their dtype."""
    type_name = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor. Pass one of its parts, or pad it")
    if tensor.layout != sys.modules[TORCH].strided:
        raise TypeError(f"{name} is a {tensor.layout} tensor. Pass a dense one: {name}.to_dense()")
    if type_name not in REDUCIBLE:
        raise TypeError(
            f"{name} is a tensor of {tensor.dtype}. Pass one of a dtype that NumPy has, or "
            "bfloat16; to move any other, pass its .view(torch.uint8)"
        )
    if tensor.numel() and not _has_memory(tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__} with no memory of its own. Pass the plain tensor "
            "that holds its values, such as a DTensor's to_local(), and not from inside torch.func"
        )
    if tensor.is_conj() or tensor.is_neg():
        if writes:
            raise ValueError(f"{name} is a lazily conjugated or negated view. Pass a plain tensor")
        tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor, BFLOAT16_BITS if type_name == "bfloat16" else np.dtype(type_name)


def _has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False


def view(tensor: Any, name: str, *, writes: bool) -> HostBuffer:
    """The tensor's own memory, unless it is lazily conjugated or negated."""
    if (quick := _native.view_tensor(tensor)) is not None:
        return quick
    if tensor.device.type != "cpu":
        raise TypeError(
            f"{name} is a tensor on {tensor.device}. Pass one whose values are on the CPU or on a "
            "CUDA device"
        )
    tensor, dtype = plain_tensor(tensor, name, writes=writes)
    dtype, shape = _bfloat16() if dtype == BFLOAT16_BITS else dtype, tuple(tensor.shape)
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "data": (tensor.data_ptr(), False),
        "shape": shape,
        "strides": tuple(step * dtype.itemsize for step in tensor.stride()),
        "typestr": f"|V{dtype.itemsize}",
        "version": 3,
    }
    claim = _native.claim_storage(tensor.untyped_storage())
    return np.asarray(_Memory(claim, interface)).view(dtype)


def _take_memory(storage: Any) -> object:
    """Before a claimed storage is resized: a new owner of its memory, or None if that stays."""
    if not (storage.resizable() and storage.nbytes()):
        return None
    if storage.is_shared():
        raise RuntimeError(
            "a call of mpicoll's is using this shared storage. Wait for it before you resize that"
        )
    torch = sys.modules[TORCH]
    owner = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)._lazy_clone()
    storage.data_ptr()  # copies on write, which leaves the old address to the clone
    return owner


def unwrapped(items: Any, name: str) -> Any:
    """Nested lists with views for their tensors, which NumPy would read by `Tensor.numpy()`."""
    if TORCH not in sys.modules or not isinstance(items, (list, tuple)):
        return view(items, name, writes=False) if is_off_gpu(items) else items
    holders = list, tuple, sys.modules[TORCH].Tensor
    if not any(issubclass(kind, holders) for kind in set(map(type, items))):
        return items
    return [unwrapped(item, f"{name}[{index}]") for index, item in enumerate(items)]


def allocate(element: Element, shape: tuple[int, ...]) -> tuple[Any, HostBuffer]:
    torch = sys.modules[TORCH]
    try:
        tensor = torch.empty(shape, dtype=getattr(torch, element.name), device="cpu")
    except RuntimeError as error:  # torch's word for a failed allocation
        raise MemoryError(str(error)) from None
    return tensor, view(tensor, "the result", writes=True)


def as_tensor(array: HostBuffer) -> Any:
    """Of a result that was not allocated as one: a copy that torch can resize."""
    element = element_of(array.dtype)
    if not can_make(element):
        return array
    tensor, memory = allocate(element, array.shape)
    as_bytes(memory)[:] = as_bytes(array)
    return tensor


_native.install(as_tensor=as_tensor, take_memory=_take_memory)
