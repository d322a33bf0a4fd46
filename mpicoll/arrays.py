"""Turns what callers pass into contiguous buffers for the transports, and buffers into results."""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll.dtypes import Element, Spec, element_of, spec_of
from mpicoll.overlap import any_overlap, overlaps_itself

Buffer = NDArray[Any]

_BYTE = np.dtype(np.uint8)
_SCALARS = (bool, int, float, complex, str, bytes, np.generic)


class Origin(enum.IntEnum):
    """The kind of object that a caller passed, which is the kind that it gets back."""

    NUMPY = 0
    SCALAR = 1


NUMPY, SCALAR = Origin


class Input:
    """An argument's values, in a contiguous, aligned buffer of native byte order."""

    __slots__ = ("buffer", "element", "origin", "shape")

    def __init__(self, buffer: Buffer, element: Element, origin: Origin) -> None:
        self.buffer = buffer
        self.element = element
        self.origin = origin
        self.shape: tuple[int, ...] = buffer.shape


class Output:
    """Where a result goes. Transports fill `buffer`; `deliver` then gives what the call returns."""

    __slots__ = ("_result", "_views", "buffer")

    def __init__(self, buffer: Buffer, result: Any, views: Sequence[Buffer] = ()) -> None:
        self.buffer = buffer
        self._result = result
        self._views = views  # the caller's arrays, where `buffer` only stands in for them

    def deliver(self) -> Any:
        if self._views:
            pieces = self.buffer.reshape((len(self._views), *self._views[0].shape))
            for index, view in enumerate(self._views):
                view[...] = pieces[index, ...]
        return self.buffer[()] if self._result is SCALAR else self._result


def _refuse_unsupported(value: object, name: str) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost. Pass {name}.filled(...), or use "
            "the _object calls, such as allgather_object"
        )
    if not isinstance(value, np.ndarray) and (
        hasattr(type(value), "__cuda_array_interface__") or hasattr(type(value), "data_ptr")
    ):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a NumPy array")


def _view(x: object, name: str) -> Buffer:
    if x is None:
        raise TypeError(f"{name} is None, but this rank has to pass an array")
    for part in x if isinstance(x, (list, tuple)) else (x,):
        if not isinstance(part, _SCALARS):
            _refuse_unsupported(part, name)
    return np.asarray(x)


def _is_packed(array: Buffer) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def read(x: object, name: str = "x") -> Input:
    if type(x) is np.ndarray:
        array, origin = x, NUMPY
    else:
        array, origin = _view(x, name), SCALAR if isinstance(x, _SCALARS) else NUMPY
    element = element_of(array.dtype)
    if not (_is_packed(array) and array.dtype == element.dtype):
        array = array.astype(element.dtype, order="C")
    return Input(array, element, origin)


def describe(x: object, name: str = "x") -> tuple[Spec, Origin]:
    """For an argument that is only compared, never read."""
    array = _view(x, name)
    origin = SCALAR if isinstance(x, _SCALARS) else NUMPY
    return spec_of(element_of(array.dtype), array.shape), origin


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


def is_pieces(value: object) -> bool:
    """Whether this is a list or tuple of array objects, as opposed to one of numbers."""
    return isinstance(value, (list, tuple)) and len(value) > 0 and all(map(is_array, value))


def read_pieces(pieces: Any, count: int, name: str, *, ragged: bool) -> list[Input]:
    """One array for each rank. If `ragged`, they may differ in their first dimension."""
    if len(pieces) != count:
        raise ValueError(f"{name} must have {count} pieces, one for each rank; got {len(pieces)}")
    inputs = [read(piece, f"{name}[{index}]") for index, piece in enumerate(pieces)]
    first = inputs[0]
    for index, piece in enumerate(inputs):
        if piece.element.key != first.element.key:
            raise TypeError(
                f"{name}[{index}] has dtype {piece.element.name}, but {name}[0] has "
                f"{first.element.name}. Cast the pieces to one dtype"
            )
        if ragged and not piece.shape:
            raise ValueError(f"{name}[{index}] is 0-d. Give it a first axis: np.atleast_1d")
        if piece.shape[ragged:] != first.shape[ragged:]:
            rule = "may differ only along axis 0" if ragged else "must have one shape"
            raise ValueError(
                f"{name}[{index}] has shape {piece.shape}, but {name}[0] has {first.shape}. "
                f"The pieces {rule}"
            )
    return inputs


def read_stack(x: Any, count: int) -> Input:
    """An (N, *S) input, from an array or from N arrays."""
    if is_pieces(x):
        pieces = read_pieces(x, count, "x", ragged=False)
        first = pieces[0]
        buffer = np.empty((count, *first.shape), first.element.dtype)
        for index, piece in enumerate(pieces):
            buffer[index, ...] = piece.buffer
        return Input(buffer, first.element, first.origin)
    stack = read(x)
    if stack.shape[:1] != (count,):
        raise ValueError(
            f"x must have shape ({count}, ...), one piece for each rank; got {stack.shape}. "
            "Reshape it, or for uneven pieces use scatterv or alltoallv"
        )
    return stack


def allocate(origin: Origin, element: Element, shape: tuple[int, ...]) -> Output:
    buffer = np.empty(shape, element.dtype)
    return Output(buffer, SCALAR if origin is SCALAR and not shape else buffer)


def writable(out: object, name: str = "out") -> Buffer:
    if type(out) is not np.ndarray:
        _refuse_unsupported(out, name)
        if not isinstance(out, np.ndarray):
            raise TypeError(f"{name} must be an array; got {type(out).__name__}")
        out = out.view(np.ndarray)
    flags = out.flags
    if not flags.c_contiguous and overlaps_itself(out):
        raise ValueError(f"{name} overlaps itself (strides {out.strides}). Pass a copy of it")
    if not flags.writeable:
        raise ValueError(f"{name} is read-only. Pass a writable array, or leave out= away")
    return out


def _checked(out: object, element: Element, shape: tuple[int, ...], name: str) -> Buffer:
    view = writable(out, name)
    if view.dtype != element.dtype and element_of(view.dtype).key != element.key:
        raise TypeError(
            f"{name} must have dtype {element.name}; got {view.dtype}. Dtypes are never converted"
        )
    if view.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {view.shape}")
    return view


def output(
    out: Any, origin: Origin, element: Element, shape: tuple[int, ...], name: str = "out"
) -> Output:
    if out is None:
        return allocate(origin, element, shape)
    view = _checked(out, element, shape, name)
    if _is_packed(view) and view.dtype == element.dtype:
        return Output(view, out)
    return Output(np.empty(shape, element.dtype), out, [view])


def check_out_pieces(out: Any, count: int) -> None:
    if not isinstance(out, (list, tuple)):
        raise TypeError(f"out must be a list of {count} arrays; got {type(out).__name__}")
    if len(out) != count:
        raise ValueError(f"out must have {count} pieces, one for each rank; got {len(out)}")
    if any_overlap([writable(piece, f"out[{index}]") for index, piece in enumerate(out)]):
        raise ValueError("the pieces of out overlap each other. Pass separate arrays")


def output_stack(out: Any, origin: Origin, spec: Spec, count: int) -> Output:
    """An (N, *S) output, into an array or into N arrays."""
    shape = (count, *spec.shape)
    if not isinstance(out, (list, tuple)):
        return output(out, origin, spec.element, shape)
    check_out_pieces(out, count)
    views = [_checked(p, spec.element, spec.shape, f"out[{i}]") for i, p in enumerate(out)]
    return Output(np.empty(shape, spec.element.dtype), out, views)


def as_bytes(buffer: Buffer) -> Buffer:
    """A flat view of a contiguous buffer's bytes."""
    return np.ndarray(buffer.nbytes, _BYTE, buffer)
