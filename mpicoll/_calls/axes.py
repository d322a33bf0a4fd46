"""The arguments of the calls that cut or join an array along an axis."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.dtypes import Spec, spec_of
from mpicoll._arrays.pieces import axis_among, row_shape
from mpicoll._calls.arguments import Arrays, Input

_MOST_AXES = 64


def checked_axis(value: Any, name: str = "axis") -> int:
    """As it was given: a rank that has no array cannot count from the end."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if not -_MOST_AXES <= (axis := operator.index(value)) < _MOST_AXES:
        raise ValueError(f"{name} is {axis}, but no array has more than {_MOST_AXES} axes")
    return axis


class Block(NamedTuple):
    """An input, as `length` rows along an axis."""

    x: Input
    row: Spec
    length: int

    def as_joined(self, row: Spec) -> Buffer:
        """With strings at the width that ranks have settled on."""
        return self.x.widened(row.element).buffer if self.length else self.x.buffer

    def has_axes(self, *axes: int) -> bool:
        return all(-len(self.x.shape) <= axis < len(self.x.shape) for axis in axes)


def read_block(arrays: Arrays, value: object, name: str = "x", **axes: int) -> Block:
    """Along the first of `axes`. Any will do for `np.array([])`, which takes the others' shape."""
    x = arrays.read(value, name)
    if not x.shape:
        raise ValueError(f"{name} is 0-d, but needs a first axis to count along. Use np.atleast_1d")
    axis = 0
    if axes and x.shape != (0,):
        axis, *_ = (axis_among(len(x.shape), given, key, name) for key, given in axes.items())
    return Block(x, spec_of(x.element, row_shape(x.shape, axis)), x.shape[axis])


def checked_counts(counts: Any, size: int) -> list[int]:
    try:
        checked = [operator.index(count) for count in counts]
    except TypeError:
        raise TypeError(f"counts must be a list of {size} integers; got {counts!r}") from None
    if len(checked) != size:
        raise ValueError(f"counts must have {size} entries, one for each rank; got {len(checked)}")
    if min(checked) < 0:
        raise ValueError(f"counts cannot be negative; got {min(checked)}")
    return checked


def shares(counts: list[int] | None, size: int, total: int, whole: str) -> list[int]:
    """The counts, if they add up; without any, those of `np.array_split`."""
    if counts is None:
        return [total // size + (rank < total % size) for rank in range(size)]
    if sum(counts) != total:
        raise ValueError(f"counts must add up to the {total} {whole}; got {sum(counts)}")
    return counts
