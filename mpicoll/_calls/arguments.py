"""Turns what callers pass into contiguous buffers for the engine, and buffers into results.

Above this module, `tensors` and `_gpu.kinds`, nothing knows NumPy from CuPy from torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays import tensors, values
from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import Element, Origin, Spec, element_of, numpy_dtype, spec_of
from mpicoll._arrays.overlap import any_overlap, overlaps_itself
from mpicoll._arrays.pieces import axis_among, deciding, joined_shape, row_shape, widest
from mpicoll._engine._native import DEVICE, HOST
from mpicoll._gpu import kinds
from mpicoll._gpu.device import DeviceChoice, is_cuda_started
from mpicoll._gpu.work import DeviceWork

NUMPY, SCALAR, CPU_TENSOR = Origin.NUMPY, Origin.SCALAR, Origin.CPU_TENSOR
_LIBRARIES = {Origin.CUPY: kinds.CUPY, Origin.TORCH: kinds.TORCH}
_ORIGINS = {library: origin for origin, library in _LIBRARIES.items()}


class Input(NamedTuple):
    """An argument's values, in a contiguous, aligned buffer of native byte order."""

    buffer: Buffer
    element: Element
    origin: Origin
    shape: tuple[int, ...]
    has_python_ints: bool = False

    def widened(self, element: Element) -> Input:
        """With its strings at that width."""
        if element.key == self.element.key:
            return self
        if not isinstance(self.buffer, np.ndarray):
            raise TypeError(f"strings on a GPU are not widened. Cast them to {element.name}")
        return self._replace(buffer=self.buffer.astype(element.dtype), element=element)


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
            _assign(view, part)
        return self.buffer[()] if self._result is SCALAR else self._result


def _assign(view: Buffer, part: Buffer) -> None:
    if element_of(view.dtype).has_gaps:  # which may be other fields of the caller's array
        for name in view.dtype.names:
            _assign(*(a.field(name) if type(a) is DeviceBuffer else a[name] for a in (view, part)))
    elif not isinstance(view, DeviceBuffer):
        view[...] = part
    elif view.work.stream is not None:
        view.work.assign(view, part, view.work.stream)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or kinds.library_of(value) is not None


def is_pieces(value: object) -> bool:
    """Whether this is a list or tuple of array objects, as opposed to one of numbers.

    Beside an array, an empty list is a piece with no rows.
    """
    return (
        isinstance(value, (list, tuple))
        and all(is_array(item) or (isinstance(item, (list, tuple)) and not item) for item in value)
        and any(map(is_array, value))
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

    def _view(self, x: Any, name: str, *, writes: bool = False, op: object = None) -> Input:
        """As it lies, so that its buffer may have any layout."""
        origin, has_python_ints = NUMPY, False
        view: Buffer
        if type(x) is np.ndarray:
            view = x
        elif isinstance(x, values.SCALARS) and not writes:
            (view, has_python_ints), origin = values.converted(x, name, op), SCALAR
        elif x is None:
            raise TypeError(f"{name} is None, but this rank has to pass an array")
        elif tensors.is_off_gpu(x):
            view, origin = tensors.view(x, name, writes=writes), CPU_TENSOR
        elif library := kinds.library_of(x):
            view = kinds.describe(x, library, name, self.device_work(), writes=writes)
            origin = _ORIGINS[library]
        elif writes or (hasattr(x, "__dlpack__") and not hasattr(x, "__array__")):
            view = _host_memory(x, name)
        else:
            view, has_python_ints = values.converted(x, name, op)
        return Input(view, element_of(view.dtype), origin, view.shape, has_python_ints)

    def describe(self, x: object, name: str = "x") -> tuple[Spec, Origin]:
        """For an argument that is only compared, never read."""
        seen = self._view(x, name)
        return spec_of(seen.element, seen.shape), seen.origin

    def read(self, x: object, name: str = "x", op: object = None) -> Input:
        """`op` is that of the reduction that `x` is for, if any."""
        return self._packed(self._view(x, name, op=op))

    def _packed(self, x: Input) -> Input:
        view = x.buffer
        self.note_place(view)
        if _is_usable(view, x.element):
            return x
        is_on_device = isinstance(view, DeviceBuffer)
        return x._replace(buffer=view.copy() if is_on_device else view.astype(x.element.dtype, "C"))

    def read_in_any_layout(self, x: object) -> Buffer:
        """A host array as it lies, or else a contiguous one on the GPU."""
        view = self._view(x, "x").buffer
        if isinstance(view, DeviceBuffer) and not _is_usable(view, element_of(view.dtype)):
            view = view.copy()
        self.note_place(view)
        return view

    def read_pieces(
        self, pieces: Any, count: int, name: str, *, ragged: bool, axis: int = 0
    ) -> list[Input]:
        """One array for each rank. If `ragged`, they may differ along `axis`."""
        if len(pieces) != count:
            raise ValueError(
                f"{name} must have {count} pieces, one for each rank; got {len(pieces)}"
            )
        seen = [self._view(piece, f"{name}[{index}]") for index, piece in enumerate(pieces)]
        for index, piece in enumerate(seen):
            if ragged and not piece.shape:
                raise ValueError(f"{name}[{index}] is 0-d. Give it a first axis: np.atleast_1d")
            if ragged and piece.shape != (0,):
                axis_among(len(piece.shape), axis, "axis", f"{name}[{index}]")
        rows = [spec_of(p.element, row_shape(p.shape, axis) if ragged else p.shape) for p in seen]
        are_empty = [ragged and not piece.shape[axis % len(piece.shape)] for piece in seen]
        indices = deciding(rows, are_empty)
        _refuse_unlike({index: seen[index] for index in indices}, name, axis if ragged else None)
        element = widest(seen[index].element for index in indices)
        inputs = {index: self._packed(seen[index]).widened(element) for index in indices}
        if len(inputs) == count:
            return list(inputs.values())
        first = inputs[indices[0]]
        shape = joined_shape(rows[indices[0]].shape, axis_among(len(first.shape), axis), 0)
        empty = first._replace(buffer=_scratch_beside(first.buffer, element, shape), shape=shape)
        return [inputs.get(index, empty) for index in range(count)]

    def read_stack(self, x: Any, count: int, *, may_be_list: bool, op: object = None) -> Input:
        """An (N, *S) input, from an array or from N arrays.

        If `may_be_list`, N arrays on the GPU are not joined, and the buffer is a list of theirs.
        """
        if not is_pieces(x):
            stack = self.read(x, op=op)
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
        view = self._view(argument, name, writes=True).buffer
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
        if _is_usable(out.view, element) and not element.has_gaps:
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


def _host_memory(x: Any, name: str) -> Buffer:
    """The object's own, never a copy."""
    values.refuse_own_arithmetic(type(x), name)
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"{name} must be an array; got {type(x).__name__}")
    return np.from_dlpack(x)


def _scratch_beside(view: Buffer, element: Element, shape: tuple[int, ...]) -> Buffer:
    if isinstance(view, DeviceBuffer):
        return view.work.scratch(shape, element.dtype, view.stream)
    return np.empty(shape, numpy_dtype(element))


def _refuse_scattered(pieces: Sequence[Buffer], name: str) -> None:
    if len({type(piece) for piece in pieces}) > 1:
        raise TypeError(
            f"some pieces of {name} are on the host and some on the GPU. Move them to one"
        )


def _refuse_unlike(pieces: dict[int, Input], name: str, axis: int | None) -> None:
    _refuse_scattered([piece.buffer for piece in pieces.values()], name)
    place, first = next(iter(pieces.items()))
    for index, piece in pieces.items():
        if piece.element.family != first.element.family:
            raise TypeError(
                f"{name}[{index}] has dtype {piece.element.name}, but {name}[{place}] has "
                f"{first.element.name}. Cast the pieces to one dtype"
            )
        if len({p.shape if axis is None else row_shape(p.shape, axis) for p in (piece, first)}) > 1:
            rule = "must have one shape" if axis is None else f"may differ only along axis {axis}"
            raise ValueError(
                f"{name}[{index}] has shape {piece.shape}, but {name}[{place}] has {first.shape}. "
                f"The pieces {rule}"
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
