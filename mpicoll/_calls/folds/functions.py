"""`op=f` on arrays: they travel as bytes, and `f` sees them as the kind that its rank passed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays import values
from mpicoll._arrays.buffers import Buffer, HostBuffer
from mpicoll._arrays.dtypes import Origin, Spec, element_of, name_of_op, numpy_dtype
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import NUMPY, SCALAR, Arrays, Input
from mpicoll._calls.folds.staging import Staging
from mpicoll._engine._native import in_ieee_mode
from mpicoll._engine.inner import Program

_ALIGNMENT = 16
_RESULT = "the result of op"


class Entry(NamedTuple):
    spec: Spec
    origin: Origin
    has_python_ints: bool


class Function:
    """Applied to each of a call's entries."""

    def __init__(
        self, agreement: Agreement, function: Callable[[Any, Any], Any], entries: Sequence[Entry]
    ) -> None:
        self._agreement, self._function, self._entries = agreement, function, entries
        lengths = (-(-entry.spec.nbytes // _ALIGNMENT) * _ALIGNMENT for entry in entries)
        *self._starts, self._length = accumulate(lengths, initial=0)

    def pack(self, staging: Staging, sources: Sequence[Buffer]) -> Program[HostBuffer]:
        packed = np.empty(self._length, np.uint8)
        for part, source in zip(self.unpack(packed), sources, strict=True):
            yield from staging.copy(part, source)
        return packed

    def unpack(self, packed: HostBuffer) -> list[HostBuffer]:
        return [
            np.ndarray(spec.shape, numpy_dtype(spec.element), packed, start)
            for (spec, *_), start in zip(self._entries, self._starts, strict=True)
        ]

    def combine(self, left: HostBuffer, right: HostBuffer) -> Program[HostBuffer]:
        for entry, *parts in zip(self._entries, self.unpack(left), self.unpack(right), strict=True):
            yield from self._apply(entry, *parts)
        return left

    def _apply(self, entry: Entry, left: HostBuffer, right: HostBuffer) -> Program[None]:
        """The result takes the place of `left`."""
        operands = yield from self._operands(entry, left, right)
        work = self._agreement.arrays.work
        with nullcontext() if work is None else work.gpu.current():
            result = in_ieee_mode(self._function, *operands)
        arrays = Arrays(self._agreement.router.choice)
        source = self._read(arrays, entry, result).buffer
        yield from self._copy(arrays, [(left, source)])

    def _operands(self, entry: Entry, *parts: HostBuffer) -> Program[Sequence[Any]]:
        is_ufunc = isinstance(self._function, np.ufunc)
        if entry.has_python_ints:  # which must not wrap
            parts = tuple(part.astype(object) for part in parts)
        if is_ufunc or entry.origin is NUMPY:
            return parts
        if entry.origin is SCALAR:
            return [part[()] for part in parts]
        arrays, spec = Arrays(self._agreement.router.choice), entry.spec
        if self._agreement.arrays.work is not None:
            arrays.device_work()
        outputs = [arrays.allocate(entry.origin, spec.element, spec.shape) for _ in parts]
        yield from self._copy(arrays, [(o.buffer, p) for o, p in zip(outputs, parts, strict=True)])
        return [output.deliver() for output in outputs]

    def _copy(self, arrays: Arrays, pairs: list[tuple[Buffer, Buffer]]) -> Program[None]:
        """To its end, so that the GPU's memory goes back after each fold and not after the call."""
        staging = Staging(self._agreement.router, arrays)
        if arrays.work is not None:
            self._agreement.arrays.device_work().held.append(arrays.work)  # in case it is cut short
        for target, source in pairs:
            yield from staging.copy(target, source)
        if arrays.work is not None and arrays.work.seal():
            while not arrays.work.launch.is_complete():
                yield False

    def _read(self, arrays: Arrays, entry: Entry, result: Any) -> Input:
        spec = entry.spec
        if result is None:
            raise TypeError(f"{self._culprit} returned None. It has to return the combined array")
        if entry.has_python_ints and isinstance(result, np.ndarray) and result.dtype.hasobject:
            result = result.tolist()
        found = arrays.read(result, _RESULT, self._function)
        if type(result) in values.PYTHON_NUMBERS:
            fitted = values.fitted(found.buffer, numpy_dtype(spec.element), _RESULT, may_round=True)
            found = found._replace(buffer=fitted, element=element_of(fitted.dtype))
        if found.element.key != spec.element.key:
            raise TypeError(
                f"{self._culprit} returned {found.element.name} for two of {spec.element.name}. "
                "Dtypes are never converted: cast its result, or else x"
            )
        if found.shape != spec.shape:
            raise ValueError(
                f"{self._culprit} returned shape {found.shape} for two of {spec.shape}. For "
                "results of another shape, use allreduce_object"
            )
        return found

    @property
    def _culprit(self) -> str:
        return f"{self._agreement.context}: op={name_of_op(self._function)}"
