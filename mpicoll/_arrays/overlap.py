"""Whether arrays share memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import combinations, starmap
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer, address
from mpicoll._arrays.device_buffer import DeviceBuffer, span

# Sorting this many elements takes as long as comparing two arrays.
_ELEMENTS_A_PAIR = 100


def _bounds(array: Buffer) -> tuple[int, int]:
    if type(array) is DeviceBuffer:
        return array.bounds
    return span(address(array), array.shape, array.strides, array.itemsize)


def may_overlap(a: Buffer, b: Buffer) -> bool:
    """By their bounds. Host and GPU memory lie in one address space."""
    if type(a) is not DeviceBuffer and type(b) is not DeviceBuffer:
        return np.may_share_memory(a, b)
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    return bool(a.nbytes and b.nbytes and a_low < b_high and b_low < a_high)


def _share_an_element(a: Buffer, b: Buffer) -> bool:
    def outline(array: Buffer) -> Any:
        # NumPy works this out from addresses alone, so it can do it for the GPU's too.
        interface = {"data": (address(array), True), "shape": array.shape, "strides": array.strides}
        interface |= {"typestr": f"|V{array.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(outline(a), outline(b)))


def _addresses(array: Buffer) -> Any:
    """Of all its elements."""
    found = np.array([address(array)], np.int64)
    for stride, length in zip(array.strides, array.shape, strict=True):
        found = np.add.outer(found, np.arange(length) * stride).ravel()
    return found


def overlaps_itself(array: Buffer) -> bool:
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
    return _any_meet([array])


def _any_meet(arrays: Sequence[Buffer]) -> bool:
    """By sorting their elements, so that the time does not grow with the square of their number."""
    each = [_addresses(array) for array in arrays]
    starts = np.concatenate(each)
    ends = np.concatenate([s + array.itemsize for s, array in zip(each, arrays, strict=True)])
    return bool((np.sort(starts)[1:] < np.sort(ends)[:-1]).any())


def any_overlap(arrays: Sequence[Buffer]) -> bool:
    """Whether two of these arrays, of any layout, share an element."""
    spans = sorted((*_bounds(array), index) for index, array in enumerate(arrays) if array.nbytes)
    clusters: list[list[Buffer]] = []  # of those whose bounds meet
    reach = 0
    for low, high, index in spans:
        if low >= reach:
            clusters.append([])
        clusters[-1].append(arrays[index])
        reach = max(reach, high)
    return any(
        _any_meet(cluster)
        if len(cluster) ** 2 * _ELEMENTS_A_PAIR > sum(prod(array.shape) for array in cluster)
        else any(starmap(_share_an_element, combinations(cluster, 2)))
        for cluster in clusters
        if len(cluster) > 1
    )


def apart_from(source: Buffer, target: Buffer, in_place: int | None) -> Buffer:
    """The contiguous `source`, or a copy if writing `target` could change it before it is read.

    Transports cope with one overlap: `source` starting exactly `in_place` bytes into `target`.
    """
    if source is target and in_place == 0:
        return source
    if not may_overlap(source, target) or address(source) - address(target) == in_place:
        return source
    return source.copy()


def each_apart_from(
    sources: Sequence[Buffer], targets: Sequence[Buffer], own: Sequence[Buffer | None]
) -> list[Buffer]:
    """`apart_from` for many pieces: source i may be exactly `own[i]`, one of the targets."""
    spans = sorted(_bounds(target) for target in targets if target.nbytes)

    def is_safe(source: Buffer, allowed: Buffer | None) -> bool:
        if source.nbytes == 0:
            return True
        low, high = _bounds(source)
        before = bisect_left(spans, (high,))
        is_allowed = allowed is not None and (low, high) == _bounds(allowed)
        return before == 0 or spans[before - 1][1] <= low or is_allowed

    return [s if is_safe(s, mine) else s.copy() for s, mine in zip(sources, own, strict=True)]


def any_in_place(sources: Sequence[Buffer], targets: Sequence[Buffer]) -> bool:
    return any(s.nbytes and address(s) == address(t) for s, t in zip(sources, targets, strict=True))
