"""Whether arrays share memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer, address
from mpicoll._gpu.buffers import DeviceBuffer, span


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
    offsets = np.zeros(1, np.int64)
    for stride, length in axes:
        offsets = np.add.outer(np.arange(length) * stride, offsets).ravel()
    return bool((np.diff(np.sort(offsets)) < array.itemsize).any())


def any_overlap(arrays: Sequence[Buffer]) -> bool:
    """Whether two of these arrays, of any layout, share an element."""
    spans = sorted((*_bounds(array), index) for index, array in enumerate(arrays) if array.nbytes)
    for position, (_, high, index) in enumerate(spans):
        for _, _, other in spans[position + 1 : bisect_left(spans, (high,))]:
            if _share_an_element(arrays[index], arrays[other]):
                return True
    return False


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
