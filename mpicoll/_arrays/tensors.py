"""torch's CPU tensors, seen as NumPy arrays. Nothing here imports torch.

`Tensor.numpy()` would not do: it refuses bfloat16, and forbids resizing the tensor ever after.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import HostBuffer
from mpicoll._arrays.dtypes import BFLOAT16_BITS, Element, element_of, numpy_dtype
from mpicoll._gpu.kinds import TORCH, plain_tensor
from mpicoll.native import native_module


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


def plain_view(value: Any) -> HostBuffer | None:
    """The memory of a contiguous CPU tensor that needs no checks. None for anything else."""
    if native := native_module():
        quick: HostBuffer | None = native.view_tensor(value, _bfloat16)
        return quick
    if not is_off_gpu(value):
        return None
    try:
        return view(value, "x", writes=True)
    except (TypeError, ValueError):
        return None


def view(tensor: Any, name: str, *, writes: bool) -> HostBuffer:
    """The tensor's own memory, unless it is lazily conjugated or negated."""
    if native_module() and (quick := plain_view(tensor)) is not None:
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
    return np.asarray(_Memory(tensor.untyped_storage(), interface)).view(dtype)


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
