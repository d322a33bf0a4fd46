"""Reduction arithmetic on CuPy's arrays, for what NCCL lacks or would get wrong."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.dtypes import Element

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Fold:
    """One op on one element type, over flat arrays. 16-bit floats accumulate in float32."""

    def __init__(self, name: str, op: str, library: Any) -> None:
        self._library = library
        self.widens = name in ("float16", "bfloat16")
        self._is_bfloat16 = name == "bfloat16"
        self.stored: np.dtype[Any] = np.dtype("uint16" if self._is_bfloat16 else name)
        self.accumulated: np.dtype[Any] = np.dtype("float32") if self.widens else self.stored
        self.is_mean = op == "mean"
        self.ufunc = getattr(library, UFUNCS[op].__name__)

    def widen(self, values: Buffer) -> Buffer:
        """The values as accumulators: a new array if the dtype differs, else the same one."""
        if self._is_bfloat16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        if self.widens:
            return values.astype(np.float32)
        return values

    def combine(self, left: Buffer, right: Buffer, out: Buffer) -> None:
        self.ufunc(left, right, out=out)

    def average(self, totals: Buffer, count: int) -> None:
        if self.is_mean:
            reals = totals.view(self.accumulated.char.lower())
            self._library.divide(reals, count, reals)

    def store(self, totals: Buffer, out: Buffer) -> None:
        if self._is_bfloat16:
            bits, library = totals.view(np.uint32), self._library
            nearest_even = bits + (bits >> 16 & 1) + 0x7FFF
            out[:] = library.where(library.isnan(totals), bits | 0x400000, nearest_even) >> 16
        elif self.widens:
            self._library.copyto(out, totals)
        elif totals is not out:
            out[:] = totals


@cache
def _fold_named(name: str, op: str, library: Any) -> Fold:
    return Fold(name, op, library)


def fold_for(element: Element, op: str | None, library: Any) -> Fold:
    assert op is not None
    return _fold_named(element.name, op, library)
