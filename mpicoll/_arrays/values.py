"""Scalars, lists and other host objects as NumPy arrays, where that changes no value."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays import tensors
from mpicoll._arrays.buffers import HostBuffer
from mpicoll._arrays.dtypes import BFLOAT16_BITS

SCALARS = (bool, int, float, complex, str, bytes, np.generic)
PYTHON_NUMBERS = (bool, int, float, complex)

_MOST_AXES = 64
_COMPARISONS = "min", "max", min, max
_EXACT_IN_A_FLOAT = 2**53
_INT64 = range(-(2**63), 2**63)
_MARKS_OF_ARRAYS = "shape", "__array__", "__array_interface__", "__array_struct__"
# By dtype.kind. NumPy makes one array of several of these, by turning one into another.
_SORTS = {"U": "text", "S": "bytes", "M": "dates", "m": "durations"}
_OBJECT_CALLS = "the _object calls, such as broadcast_object or allgather_object"


class IntegerTooLarge(OverflowError, TypeError):
    """A reduction's Python int is beyond int64: an overflow, and a value that has no dtype."""


class Converted(NamedTuple):
    array: HostBuffer
    has_python_ints: bool  # as integers, and so a sum or product of it must not wrap


def refuse_own_arithmetic(kind: type, name: str, verb: str = "is") -> None:
    """Such a type means more than its memory holds."""
    masked = sys.modules.get("numpy.ma")
    if masked and issubclass(kind, masked.MaskedArray):
        raise TypeError(
            f"{name} {verb} a masked array, whose mask would be lost. Pass its .filled(...), or "
            f"use {_OBJECT_CALLS}"
        )
    plain = np.ndarray.__array_ufunc__
    is_on_host = not hasattr(kind, "__cuda_array_interface__")
    if is_on_host and getattr(kind, "__array_ufunc__", plain) is not plain:
        raise TypeError(
            f"{name} {verb} a {kind.__name__}, which has arithmetic of its own, so its units or "
            "labels would be lost. Bring it to the same ones on every rank and pass np.asarray of "
            f"that, or use {_OBJECT_CALLS}"
        )


def refuse_pair(row: tuple[Any, ...], name: str, op: object) -> None:
    """Python compares tuples as wholes, which is how mpi4py's programs find the best rank."""
    if op in _COMPARISONS and set(map(_sort_of_number, row)) >= {"float", "int"}:
        op = getattr(op, "__name__", op)
        raise TypeError(
            f"{name} has a tuple of a float and an int, which would become an array, and not be "
            f"compared as a pair. For the best pair, use allreduce_object(pair, op={op}); for the "
            f'rank with the best value, op="arg{op}"; for each column\'s {op}, pass a list'
        )


def converted(x: Any, name: str, op: object = None) -> Converted:
    """`op` is that of the reduction that `x` is for, if any."""
    refuse_own_arithmetic(type(x), name)
    if not isinstance(x, SCALARS) and not _is_sequence(x):
        return Converted(np.asarray(x), False)
    for level in _levels(x) if op in _COMPARISONS else ():
        for row in chain.from_iterable(level[kind] for kind in level if issubclass(kind, tuple)):
            refuse_pair(row, name, op)
    x = tensors.unwrapped(x, name)
    leaves = _leaves(x)
    for kind in leaves:
        refuse_own_arithmetic(kind, name, "holds")
    array = np.asarray(x)
    has_ints = any(map(_is_int, leaves))
    if has_ints and op is not None and array.dtype != np.int64:
        _refuse_beyond_int64(leaves, name)
    if array.dtype.kind not in "biO":  # which change nothing, or are refused later
        _refuse_changes(leaves, array.dtype, name)
    return Converted(array, has_ints and array.dtype == np.int64)


def fitted(given: HostBuffer, dtype: np.dtype[Any], name: str, *, may_round: bool) -> HostBuffer:
    """In that dtype. One that `may_round`, as Python's floats do in NumPy, has to stay finite."""
    if given.dtype == dtype:
        return given
    if dtype == BFLOAT16_BITS:
        bits = fitted(given, np.dtype(np.float32), name, may_round=False).view(np.uint32)
        if not (bits % 2**16).any():
            return np.asarray(bits // 2**16, np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        cast = (given if dtype.kind == "c" else given.real).astype(dtype)
    pairs = zip(given.ravel().tolist(), cast.ravel().tolist(), strict=True)
    is_kept = all(
        before == after or (before != before and after != after) for before, after in pairs
    )
    is_inexact = dtype.kind in "fc" or dtype.name == "bfloat16"
    if not is_kept and may_round and is_inexact and given.dtype.kind in ("f", dtype.kind):
        is_kept = bool(np.isfinite(cast).all())
    if not is_kept:
        raise TypeError(
            f"{name} would have to become {dtype}, as x is, which cannot hold {given!s:.100}. "
            "Cast one of them"
        )
    return cast


def is_table(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether this holds scalars alone, in rows of equal lengths."""
    level = [items]
    for _ in range(_MOST_AXES):
        if len(set(map(len, level))) > 1:
            break
        level = list(chain.from_iterable(level))
        kinds = set(map(type, level))
        if not kinds or not kinds <= {list, tuple}:
            return bool(kinds) and all(issubclass(kind, SCALARS) for kind in kinds)
    return False


def _is_sequence(x: Any) -> bool:
    """Whether NumPy reads it item by item."""
    if isinstance(x, (list, tuple)):
        return True
    if isinstance(x, (*SCALARS, Mapping)) or any(hasattr(x, name) for name in _MARKS_OF_ARRAYS):
        return False
    try:
        memoryview(x).release()
    except TypeError:
        return hasattr(x, "__len__") and hasattr(x, "__getitem__")
    return False


def _levels(x: Any) -> Iterator[dict[type, list[Any]]]:
    """What lies at each depth, by type. A level at a time, so that the loops run in C."""
    level = [x]
    for _ in range(_MOST_AXES + 1):
        found: dict[type, list[Any]] = dict.fromkeys(map(type, level), level)
        if len(found) > 1:
            found = {kind: [item for item in level if type(item) is kind] for kind in found}
        yield found
        rows = [items for items in found.values() if _is_sequence(items[0])]
        if any(issubclass(kind, SCALARS) for kind in found):
            return  # NumPy refuses rows beside scalars
        if not (level := list(chain.from_iterable(chain.from_iterable(rows)))):
            return


def _leaves(x: Any) -> dict[type, list[Any]]:
    leaves: defaultdict[type, list[Any]] = defaultdict(list)
    for level in _levels(x):
        for kind, items in level.items():
            if not _is_sequence(items[0]):
                leaves[kind] += items
    return leaves


def _sort_of_number(item: Any) -> str | None:
    if getattr(item, "shape", None) == ():  # also a tensor, such as a loss
        dtype = str(item.dtype)
        return "float" if "float" in dtype else "int" if "int" in dtype else None
    return "float" if isinstance(item, float) else "int" if _is_int(type(item)) else None


def _is_int(kind: type) -> bool:
    return issubclass(kind, int) and kind is not bool


def _refuse_beyond_int64(leaves: dict[type, list[Any]], name: str) -> None:
    if any(issubclass(kind, (float, complex, np.inexact)) for kind in leaves):
        return
    ints = chain.from_iterable(leaves[kind] for kind in leaves if _is_int(kind))
    if any(int(value) not in _INT64 for value in ints):
        raise IntegerTooLarge(
            f"{name} has a Python int that does not fit in int64. Pass a float, or np.uint64 for "
            "bits; or use allreduce_object, in which ints have no limit"
        )


def _parts(leaves: dict[type, list[Any]]) -> Iterator[tuple[np.dtype[Any], Any]]:
    """Scalars of one type, or an array, with the dtype that they have on their own."""
    for kind, items in leaves.items():
        if issubclass(kind, SCALARS) and not issubclass(kind, (np.datetime64, np.timedelta64)):
            yield np.asarray(items[0]).dtype, items
        else:
            yield from ((array.dtype, array) for array in map(np.asarray, items))


def _refuse_changes(leaves: dict[type, list[Any]], dtype: np.dtype[Any], name: str) -> None:
    parts = list(_parts(leaves))
    if len(sorts := {_SORTS.get(own.kind, "numbers") for own, _ in parts}) > 1:
        raise TypeError(
            f"{name} mixes {' with '.join(sorted(sorts))}, which would all become {dtype}. Pass "
            f"them apart, or use {_OBJECT_CALLS}"
        )
    are_integers = all(own.kind in "biu" for own, _ in parts)
    for own, part in parts:
        if own.kind in "SU" and isinstance(part, list) and np.array(part).tolist() != part:
            raise TypeError(
                f"{name} has {_SORTS[own.kind]} that would not arrive whole, as NumPy drops "
                f"trailing zeros and reads an enum by its name. Use {_OBJECT_CALLS}"
            )
        if own.kind in "iu" and dtype.kind in "fc":
            is_kept = _fits_floats(part, has_to_stay_integer=are_integers)
        else:
            is_kept = own.kind not in "Mm" or own == dtype or _fits_unit(part, dtype)
        if not is_kept:
            raise TypeError(
                f"{name} would become {dtype}, which cannot hold its "
                f"{_SORTS.get(own.kind, 'integers')} exactly. Pass arrays of one dtype each, as "
                f"the _many calls take, or use {_OBJECT_CALLS}"
            )


def _fits_floats(integers: Any, *, has_to_stay_integer: bool) -> bool:
    if isinstance(integers, np.ndarray):
        integers = integers[np.abs(integers.astype(np.float64)) >= _EXACT_IN_A_FLOAT].tolist()
    large = [value for value in map(int, integers) if abs(value) > _EXACT_IN_A_FLOAT]
    return not large if has_to_stay_integer else all(float(value) == value for value in large)


def _fits_unit(times: HostBuffer, dtype: np.dtype[Any]) -> bool:
    return np.array_equal(times.astype(dtype).astype(times.dtype), times, equal_nan=True)
