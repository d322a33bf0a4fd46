"""The arrays of the conformance check: making them, folding them with NumPy, comparing them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from math import fsum, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._arrays.dtypes import RANK_OPS, REDUCIBLE

Array = NDArray[Any]

ARRAY_KINDS = ("numpy", "cupy", "torch", "torch-cuda")

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Wrong(Exception):
    """Says what a call did, as a phrase that follows "rank 3"."""


def _is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.type.__name__ == "bfloat16"


def draw(dtype: np.dtype[Any], shape: tuple[int, ...], seed: list[int], op: str | None) -> Array:
    """Values that use all of the dtype's bits, so that a detour through a narrower one shows."""
    random, count = np.random.default_rng(seed), prod(shape)
    flat: Array
    if dtype.kind == "b":
        flat = random.random(count) < 0.5
    elif dtype.kind == "U":
        letters = random.integers(ord("a"), ord("z"), count * dtype.itemsize // 4, np.uint32)
        flat = letters.view(dtype)
    elif not _is_inexact(dtype):
        flat = np.frombuffer(
            random.bit_generator.random_raw(count * dtype.itemsize // 8 + 1), dtype, count
        )
        if op == "prod":
            flat = flat | 1  # a product of many even numbers wraps to 0
    else:
        is_complex = dtype.kind == "c"
        flat = random.uniform(-1, 1, count * (1 + is_complex)).view(
            complex if is_complex else float
        )
        if op == "prod":
            flat = np.exp(flat / 16)  # near 1, so that many factors stay in range
        elif op in ("min", "max") and dtype.kind != "c":
            flat[random.random(count) < 0.02] = np.nan
    return flat.astype(dtype).reshape(shape)


def filler(like: Array) -> Array:
    """What an `out` holds before the call, each element beside a neighbour."""
    pattern = draw(like.dtype, (min(2 * like.size, 127),), [0], None)
    return np.tile(pattern, 2 * like.size // 127 + 1)[: 2 * like.size].reshape(*like.shape, 2)


def fold(arrays: Iterable[Array], op: str) -> tuple[Array, Array | None]:
    """The reduction, and for each element how far rounding in any order may move it."""
    first, *rest = arrays
    dtype, count = first.dtype, len(rest) + 1
    if op in FUNCTIONS:
        return np.asarray(reduce(FUNCTIONS[op], rest, first)), None
    if op in RANK_OPS:
        return np.asarray(getattr(np, op)([first, *rest], axis=0), np.int64), None
    wide = np.dtype(complex if dtype.kind == "c" else float) if _is_inexact(dtype) else dtype
    total = first.astype(wide)
    with np.errstate(all="ignore"):
        for array in rest:
            _UFUNCS[op](total, array.astype(wide), out=total)
        if not _is_inexact(dtype) or op in ("min", "max") or count == 1:
            return total.astype(dtype), None
        if op == "mean":
            total /= count
    # No term of a sum is above 2 in size.
    scale = (
        np.abs(total) if op == "prod" else np.full(total.shape, 2 if op == "mean" else 2 * count)
    )
    epsilon = 2.0**-7 if dtype.name == "bfloat16" else float(np.finfo(dtype).eps)
    return total.astype(dtype), 2 * count * epsilon * scale


def keep_earlier(earlier: Any, later: Any) -> Any:
    """It is associative, shows the order, and takes any kind of array."""
    return earlier


# By their names in a case.
FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "np.maximum": np.maximum,
    "keep_earlier": keep_earlier,
}


def exact_sum(values: Array) -> float:
    return (
        fsum(values.astype(float).tolist())
        if _is_inexact(values.dtype)
        else float(sum(values.tolist()))
    )


def compare(what: str, actual: Array, wanted: Array, tolerance: Array | None = None) -> None:
    if actual.dtype != wanted.dtype:
        raise Wrong(f"got {what} of dtype {actual.dtype}, not {wanted.dtype}")
    if actual.shape != wanted.shape:
        raise Wrong(f"got {what} of shape {actual.shape}, not {wanted.shape}")
    if actual.tobytes() == wanted.tobytes():
        return
    if _is_inexact(wanted.dtype):
        got, expected = actual.astype(complex), wanted.astype(complex)
        is_near = np.abs(got - expected) <= (0 if tolerance is None else tolerance)
        differs = ~(is_near | (np.isnan(got) & np.isnan(expected)))
    else:
        raw = f"V{wanted.dtype.itemsize}"
        differs = actual.view(raw) != wanted.view(raw)
    if np.any(differs):
        index = tuple(map(int, np.argwhere(differs)[0]))
        raise Wrong(
            f"got {what} with {np.count_nonzero(differs)} of {wanted.size} values wrong: at "
            f"{list(index)} it has {actual[index]!s}, not {wanted[index]!s}"
        )


class Memory:
    """Puts NumPy's values into arrays of one kind, and reads them back."""

    def __init__(self, kind: str, device: int | None) -> None:
        self.kind, self._device = kind, device
        self._library = importlib.import_module(kind.removesuffix("-cuda"))

    def holds(self, dtype: np.dtype[Any]) -> bool:
        if self.kind == "numpy":
            return True
        if self.kind == "cupy":
            return dtype.name in REDUCIBLE and dtype.name != "bfloat16"
        return dtype.name in REDUCIBLE and hasattr(self._library, dtype.name)

    def selected(self) -> AbstractContextManager[Any]:
        """Makes the group's GPU the current one, for a while."""
        return self._library.cuda.Device(self._device) if self.kind == "cupy" else nullcontext()

    def place(self, values: Array) -> Any:
        copy = np.array(values, order="C")
        if self.kind == "numpy":
            return copy
        if self.kind == "cupy":
            return self._library.asarray(copy)
        if copy.dtype.name == "bfloat16":
            tensor = self._library.from_numpy(copy.view(np.int16)).view(self._library.bfloat16)
        else:
            tensor = self._library.from_numpy(copy)
        return tensor if self.kind == "torch" else tensor.cuda(self._device)

    def kind_of(self, value: object) -> str:
        if isinstance(value, np.ndarray):
            return "numpy"
        if self.kind == "cupy" and isinstance(value, self._library.ndarray):
            return "cupy"
        if self.kind.startswith("torch") and isinstance(value, self._library.Tensor):
            return "torch-cuda" if value.is_cuda else "torch"
        return "None" if value is None else type(value).__name__

    def fetch(self, what: str, value: Any) -> Array:
        if (kind := self.kind_of(value)) != self.kind:
            raise Wrong(f"got {kind} as {what}, not a {self.kind} array")
        if kind == "numpy":
            fetched = value
        elif kind == "cupy":
            fetched = value.get()
        elif value.dtype == self._library.bfloat16:
            fetched = value.view(self._library.int16).cpu().numpy().view("bfloat16")
        else:
            fetched = value.cpu().numpy()
        return np.asarray(fetched)
