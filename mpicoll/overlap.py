"""Whether arrays share memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def address(array: NDArray[Any]) -> int:
    pointer: int = array.__array_interface__["data"][0]
    return pointer


def _bounds(array: NDArray[Any]) -> tuple[int, int]:
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = address(array)
    low = start + sum(reach for reach in reaches if reach < 0)
    return low, start + sum(reach for reach in reaches if reach > 0) + array.itemsize


def overlaps_itself(array: NDArray[Any]) -> bool:
    if array.nbytes == 0:
        return False
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    extent = array.itemsize
    for stride, length in axes:
        if stride < extent:
            break
        extent += stride * (length - 1)
    else:
        return False
    low, high = _bounds(array)
    if axes[0][0] < array.itemsize or high - low < array.nbytes:
        return True
    # Axes that interleave may still miss each other; only counting settles it.
    offsets = np.zeros(1, np.int64)
    for stride, length in axes:
        offsets = np.add.outer(np.arange(length) * stride, offsets).ravel()
    return bool((np.diff(np.sort(offsets)) < array.itemsize).any())


def any_overlap(arrays: Sequence[NDArray[Any]]) -> bool:
    """Whether two of these arrays, of any layout, share an element."""
    spans = sorted((*_bounds(array), index) for index, array in enumerate(arrays) if array.nbytes)
    for position, (_, high, index) in enumerate(spans):
        for _, _, other in spans[position + 1 : bisect_left(spans, (high,))]:
            if np.shares_memory(arrays[index], arrays[other]):
                return True
    return False


def apart_from(source: NDArray[Any], target: NDArray[Any], in_place: int | None) -> NDArray[Any]:
    """The contiguous `source`, or a copy if writing `target` could change it before it is read.

    Transports cope with one overlap: `source` starting exactly `in_place` bytes into `target`.
    """
    if source is target and in_place == 0:
        return source
    if not np.may_share_memory(source, target) or address(source) - address(target) == in_place:
        return source
    return source.copy()


def each_apart_from(
    sources: Sequence[NDArray[Any]], targets: Sequence[NDArray[Any]]
) -> list[NDArray[Any]]:
    """`apart_from` for many pieces: a source may be exactly the target of the same index."""
    spans = sorted(_bounds(target) for target in targets if target.nbytes)

    def is_safe(source: NDArray[Any], own: NDArray[Any]) -> bool:
        if source.nbytes == 0:
            return True
        low, high = _bounds(source)
        before = bisect_left(spans, (high,))
        return before == 0 or spans[before - 1][1] <= low or (low, high) == _bounds(own)

    return [s if is_safe(s, own) else s.copy() for s, own in zip(sources, targets, strict=True)]
