"""Which dtype and row shape pieces are joined at, within a rank's list and across ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from mpicoll._arrays.dtypes import Element, Spec, element_of

T = TypeVar("T")


def deciding(rows: Sequence[Spec], are_empty: Sequence[bool]) -> list[int]:
    """The pieces that have rows. If none has, the one that least looks like `np.array([])`."""

    def detail(index: int) -> tuple[int, bool]:
        return len(rows[index].shape), rows[index].element.name not in ("float64", "float32")

    return [i for i, is_empty in enumerate(are_empty) if not is_empty] or [
        max(range(len(rows)), key=detail)
    ]


def widest(elements: Iterable[Element]) -> Element:
    """Of one family, as `np.concatenate` would join them."""
    first, *others = {element.key: element for element in elements}.values()
    return element_of(np.result_type(first.dtype, *(e.dtype for e in others))) if others else first


def row_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """What the pieces that are joined along this axis have in common."""
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]


def joined_shape(row: Sequence[T], axis: int, length: T) -> tuple[T, ...]:
    axis %= len(row) + 1
    return (*row[:axis], length, *row[axis:])


def axis_among(ndim: int, axis: int, name: str = "axis", array: str = "x") -> int:
    """Counted from the front."""
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"{name} must be from {-ndim} to {ndim - 1}, as {array} is {ndim}-d; got {axis}"
        )
    return axis % ndim
