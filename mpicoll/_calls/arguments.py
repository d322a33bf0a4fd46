"""Turns what callers pass into contiguous buffers for the engine, and buffers into results.

Above this module, `tensors` and `_gpu.kinds`, nothing knows NumPy from CuPy from torch.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays import tensors
from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import Element, Origin, Spec, element_of, numpy_dtype, spec_of
from mpicoll._arrays.overlap import any_overlap, overlaps_itself
from mpicoll._engine._native import DEVICE, HOST
from mpicoll._gpu import kinds
from mpicoll._gpu.device import DeviceChoice, is_cuda_started
from mpicoll._gpu.work import DeviceWork

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)


NUMPY, SCALAR, CPU_TENSOR = Origin.NUMPY, Origin.SCALAR, Origin.CPU_TENSOR
_LIBRARIES = {Origin.CUPY: kinds.CUPY, Origin.TORCH: kinds.TORCH}
_ORIGINS = {library: origin for origin, library in _LIBRARIES.items()}


class Input(NamedTuple):
    """An argument's values, in a contiguous, aligned buffer of native byte order."""

    buffer: Buffer
    element: Element
    origin: Origin
    shape: tuple[int, ...]


class Out(NamedTuple):
    """An `out` argument that is fit to be written, before its dtype and shape are compared."""

    argument: Any
    view: Buffer
    name: str

    @property
    def spec(self) -> Spec:
        return spec_of(element_of(self.view.dtype), self.view.shape)


class Output:
    """Where a result goes. Transports fill `buffer`; `deliver` then gives what the call returns."""

    __slots__ = ("_result", "buffer", "views")

    def __init__(self, buffer: Buffer, result: Any, views: Sequence[tuple[Any, Any]] = ()) -> None:
        self.buffer = buffer
        self._result = result
        self.views = views  # the caller's arrays, each with the part of `buffer` that stands in

    def deliver(self) -> Any:
        for view, part in self.views:
            if not isinstance(view, DeviceBuffer):
                view[...] = part
            elif view.work.stream is not None:
                view.work.assign(view, part, view.work.stream)
        return self.buffer[()] if self._result is SCALAR else self._result


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or kinds.library_of(value) is not None


def is_pieces(value: object) -> bool:
    """Whether this is a list or tuple of array objects, as opposed to one of numbers."""
    return isinstance(value, (list, tuple)) and len(value) > 0 and all(map(is_array, value))


def _refuse_masked(value: object, name: str) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost. Pass {name}.filled(...), or use "
            "the _object calls, such as allgather_object"
        )


def _is_usable(view: Buffer, element: Element) -> bool:
    flags = view.flags
    is_native = view.dtype is element.dtype or view.dtype == element_of(view.dtype).dtype
    return bool(flags.c_contiguous and flags.aligned and is_native)


def _piece(stack: Buffer, index: int) -> Buffer:
    return stack[index] if isinstance(stack, DeviceBuffer) else stack[index, ...]


class Arrays:
    """The arrays of one call. It notes where they live, for the signature and the route."""

    __slots__ = ("_choice", "on_device", "on_host", "work")

    def __init__(self, choice: DeviceChoice) -> None:
        self._choice = choice
        self.on_host = self.on_device = False
        self.work: DeviceWork | None = None

    @property
    def flags(self) -> int:
        return HOST * self.on_host | DEVICE * self.on_device

    def device_work(self) -> DeviceWork:
        if self.work is None:
            self.work = DeviceWork(self._choice)
        return self.work

    def expect_any_kind(self) -> None:
        """For a rank that passed no array, and may yet be sent a GPU's."""
        for library in _ORIGINS:
            if kinds.is_imported(library):
                work = self.device_work()
                # Asking for a stream starts CUDA, so only once the process has used it.
                if is_cuda_started() and kinds.can_make(library, self._choice):
                    kinds.remember_stream(library, work)

    def note_place(self, buffer: Buffer) -> None:
        if type(buffer) is DeviceBuffer:
            self.on_device = True
        else:
            self.on_host = True

    def _view(self, x: Any, name: str, *, writes: bool = False) -> tuple[Buffer, Origin]:
        if type(x) is np.ndarray:
            return x, NUMPY
        if isinstance(x, _SCALARS) and not writes:
            return np.asarray(x), SCALAR
        if x is None:
            raise TypeError(f"{name} is None, but this rank has to pass an array")
        if tensors.is_off_gpu(x):
            return tensors.view(x, name, writes=writes), CPU_TENSOR
        if library := kinds.library_of(x):
            view = kinds.describe(x, library, name, self.device_work(), writes=writes)
            return view, _ORIGINS[library]
        for part in x if isinstance(x, (list, tuple)) else (x,):
            _refuse_masked(part, name)
        if not isinstance(x, np.ndarray) and hasattr(x, "__dlpack__"):
            if writes or not hasattr(x, "__array__"):
                return np.from_dlpack(x), NUMPY
        elif writes and not isinstance(x, np.ndarray):
            raise TypeError(f"{name} must be an array; got {type(x).__name__}")
        return np.asarray(tensors.unwrapped(x, name)), NUMPY

    def describe(self, x: object, name: str = "x") -> tuple[Spec, Origin]:
        """For an argument that is only compared, never read."""
        view, origin = self._view(x, name)
        return spec_of(element_of(view.dtype), view.shape), origin

    def read(self, x: object, name: str = "x") -> Input:
        view, origin = self._view(x, name)
        element = element_of(view.dtype)
        if not _is_usable(view, element):
            view = (
                view.copy() if isinstance(view, DeviceBuffer) else view.astype(element.dtype, "C")
            )
        self.note_place(view)
        return Input(view, element, origin, view.shape)

    def read_in_any_layout(self, x: object) -> Buffer:
        """A host array as it lies, or else a contiguous one on the GPU."""
        view, _ = self._view(x, "x")
        if isinstance(view, DeviceBuffer) and not _is_usable(view, element_of(view.dtype)):
            view = view.copy()
        self.note_place(view)
        return view

    def read_pieces(self, pieces: Any, count: int, name: str, *, ragged: bool) -> list[Input]:
        """One array for each rank. If `ragged`, they may differ in their first dimension."""
        if len(pieces) != count:
            raise ValueError(
                f"{name} must have {count} pieces, one for each rank; got {len(pieces)}"
            )
        inputs = [self.read(piece, f"{name}[{index}]") for index, piece in enumerate(pieces)]
        first = inputs[0]
        _refuse_scattered([piece.buffer for piece in inputs], name)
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

    def read_stack(self, x: Any, count: int, *, may_be_list: bool) -> Input:
        """An (N, *S) input, from an array or from N arrays.

        If `may_be_list`, N arrays on the GPU are not joined, and the buffer is a list of theirs.
        """
        if not is_pieces(x):
            stack = self.read(x)
            if stack.shape[:1] != (count,):
                raise ValueError(
                    f"x must have shape ({count}, ...), one piece for each rank; got "
                    f"{stack.shape}. Reshape it, or for uneven pieces use scatterv or alltoallv"
                )
            return stack
        pieces = self.read_pieces(x, count, "x", ragged=False)
        first = pieces[0]
        shape = (count, *first.shape)
        if may_be_list and isinstance(first.buffer, DeviceBuffer):
            return Input([piece.buffer for piece in pieces], first.element, first.origin, shape)
        buffer = _scratch_beside(first.buffer, first.element, shape)
        for index, piece in enumerate(pieces):
            if isinstance(buffer, DeviceBuffer):
                buffer.work.gpu.order(piece.buffer.stream, buffer.stream)
                buffer.work.assign(buffer[index], piece.buffer, buffer.stream)
            else:
                buffer[index, ...] = piece.buffer
        return Input(buffer, first.element, first.origin, shape)

    def out(self, argument: Any, name: str = "out") -> Out | None:
        if argument is None:
            return None
        view, _ = self._view(argument, name, writes=True)
        flags = view.flags
        if not flags.c_contiguous and overlaps_itself(view):
            raise ValueError(f"{name} overlaps itself (strides {view.strides}). Pass a copy of it")
        if not flags.writeable:
            raise ValueError(f"{name} is read-only. Pass a writable array, or leave out= away")
        return Out(argument, view, name)

    def out_pieces(self, argument: Any, count: int) -> list[Out]:
        if not isinstance(argument, (list, tuple)):
            raise TypeError(f"out must be a list of {count} arrays; got {type(argument).__name__}")
        if len(argument) != count:
            raise ValueError(
                f"out must have {count} pieces, one for each rank; got {len(argument)}"
            )
        outs = [self.out(piece, f"out[{index}]") for index, piece in enumerate(argument)]
        if None in outs:
            raise TypeError("each piece of out must be an array; got None")
        pieces = [out for out in outs if out is not None]
        _refuse_scattered([out.view for out in pieces], "out")
        if any_overlap([out.view for out in pieces]):
            raise ValueError("the pieces of out overlap each other. Pass separate arrays")
        return pieces

    def allocate(self, origin: Origin, element: Element, shape: tuple[int, ...]) -> Output:
        """A result of that kind if this rank can make one, else NumPy."""
        if origin in _LIBRARIES and self.work and kinds.can_make(_LIBRARIES[origin], self._choice):
            result, memory = kinds.allocate(_LIBRARIES[origin], element, shape, self.work)
            self.on_device = True
            return Output(memory, result)
        self.on_host = True
        if origin is CPU_TENSOR and tensors.can_make(element):
            result, buffer = tensors.allocate(element, shape)
            return Output(buffer, result)
        buffer = np.empty(shape, numpy_dtype(element))
        return Output(buffer, SCALAR if origin is SCALAR and not shape else buffer)

    def output(
        self, out: Out | None, origin: Origin, element: Element, shape: tuple[int, ...]
    ) -> Output:
        if out is None:
            return self.allocate(origin, element, shape)
        _compare(out, element, shape)
        self.note_place(out.view)
        if _is_usable(out.view, element):
            return Output(out.view, out.argument)
        buffer = _scratch_beside(out.view, element, shape)
        return Output(buffer, out.argument, [(out.view, buffer)])

    def stand_in(self, out: Out | None) -> Output | None:
        """For the engine, which compares the dtype and shape. None unless `out` is on the host."""
        if out is None:
            return None
        self.note_place(out.view)
        if isinstance(out.view, DeviceBuffer):
            return None
        return self.output(out, NUMPY, out.spec.element, out.spec.shape)

    def output_stack(
        self, argument: Any, origin: Origin, spec: Spec, count: int, *, may_be_list: bool
    ) -> Output:
        """An (N, *S) output, into an array or into N arrays; as `read_stack`."""
        shape = (count, *spec.shape)
        if not isinstance(argument, (list, tuple)):
            return self.output(self.out(argument), origin, spec.element, shape)
        outs = self.out_pieces(argument, count)
        if may_be_list and isinstance(outs[0].view, DeviceBuffer):
            outputs = [self.output(out, origin, spec.element, spec.shape) for out in outs]
            return Output(
                [o.buffer for o in outputs], argument, [v for o in outputs for v in o.views]
            )
        for out in outs:
            _compare(out, spec.element, spec.shape)
        buffer = _scratch_beside(outs[0].view, spec.element, shape)
        self.note_place(buffer)
        return Output(buffer, argument, [(o.view, _piece(buffer, i)) for i, o in enumerate(outs)])


def _scratch_beside(view: Buffer, element: Element, shape: tuple[int, ...]) -> Buffer:
    if isinstance(view, DeviceBuffer):
        return view.work.scratch(shape, element.dtype, view.stream)
    return np.empty(shape, numpy_dtype(element))


def _refuse_scattered(pieces: Sequence[Buffer], name: str) -> None:
    if len({type(piece) for piece in pieces}) > 1:
        raise TypeError(
            f"some pieces of {name} are on the host and some on the GPU. Move them to one"
        )


def _compare(out: Out, element: Element, shape: tuple[int, ...]) -> None:
    view = out.view
    if view.dtype is not element.dtype and element_of(view.dtype).key != element.key:
        raise TypeError(
            f"{out.name} must have dtype {element.name}; got {element_of(view.dtype).name}. Dtypes "
            "are never converted"
        )
    if view.shape != shape:
        raise ValueError(f"{out.name} must have shape {shape}; got {view.shape}")
