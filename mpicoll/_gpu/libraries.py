"""Tells the engine how to read CuPy's arrays and CUDA tensors, so that it can launch by itself."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays.dtypes import REDUCIBLE
from mpicoll._arrays.tensors import TORCH
from mpicoll._engine import _native

CUPY = "cupy"


class Library(NamedTuple):
    """gpu_arrays.c reads the fields by position."""

    is_torch: bool
    elements: dict[Any, tuple[int, int]]  # by dtype: its index in REDUCIBLE, and its size
    # From a GPU's index to its current stream, or the handle of that.
    stream_finders: tuple[Callable[[int], Any] | None]
    empty: Callable[[Any, tuple[int, ...]], Any]  # like an array, but of that shape
    is_grad_enabled: Callable[[], bool] | None = None
    bump_versions: Callable[[tuple[Any, ...]], None] | None = None


# By the exact type, since a subclass may keep its values anywhere.
_libraries: dict[type, Library] = {}


def _elements(dtypes: dict[str, Any]) -> dict[Any, tuple[int, int]]:
    return {dtype: (REDUCIBLE.index(name), dtype.itemsize) for name, dtype in dtypes.items()}


def _learn(kind: type) -> None:
    cupy, torch = sys.modules[CUPY], sys.modules.get(TORCH)
    if kind is cupy.ndarray:
        _libraries[kind] = Library(
            False,
            _elements({name: np.dtype(name) for name in REDUCIBLE if name != "bfloat16"}),
            (cupy.cuda.get_current_stream,),
            lambda like, shape: cupy.ndarray(shape, like.dtype),
        )
    elif torch and issubclass(kind, torch.Tensor) and kind in (torch.Tensor, torch.nn.Parameter):
        _libraries[kind] = _torch_library(torch)


def _torch_library(torch: Any) -> Library:
    """One for both types. The public forms of the two private functions take microseconds."""
    if known := [library for library in _libraries.values() if library.is_torch]:
        return known[0]
    return Library(
        True,
        _elements({name: getattr(torch, name) for name in REDUCIBLE if hasattr(torch, name)}),
        # A build without CUDA lacks it, and has no tensor for which it is called.
        (getattr(torch._C, "_cuda_getCurrentRawStream", None),),
        lambda like, shape: torch.empty(shape, dtype=like.dtype, device=like.device),
        torch.is_grad_enabled,
        torch._C._increment_version,
    )


_native.install(gpu_libraries=_libraries, learn_library=_learn)
