"""Boxes of an array on the host or the GPU, and flat bytes that hold them one after another."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import element_of
from mpicoll._calls.arguments import Output
from mpicoll._calls.grid_layout import Box, lengths_of
from mpicoll._gpu import grouped


def box_of(array: Buffer, box: Box) -> Buffer:
    if not isinstance(array, DeviceBuffer):
        return array[box]
    offset = sum(part.start * step for part, step in zip(box, array.strides, strict=False))
    shape = (*lengths_of(box), *array.shape[len(box) :])
    pointer = array.pointer + offset
    return DeviceBuffer(array.work, array.stream, pointer, shape, array.dtype, array.strides)


def write(pairs: Sequence[tuple[Buffer, Buffer]]) -> None:
    """Copies each second into its first; on a GPU, behind the call's transfers."""
    Output(None, None, pairs).deliver()


class Packed:
    """Room beside an array for some of its boxes. `pieces` has the bytes of each."""

    def __init__(self, array: Buffer, boxes: Sequence[Box], *, may_be_itself: bool = False) -> None:
        """If it `may_be_itself`, boxes that are all of a contiguous array get no copy."""
        views = [box_of(array, box) for box in boxes]
        lengths, dtype = [view.nbytes for view in views], element_of(array.dtype).dtype
        is_itself = (
            may_be_itself
            and sum(lengths) == array.nbytes
            and all(view.shape[1:] == array.shape[1:] for view in views)
        )
        self.flat: Buffer
        if is_itself:
            self.flat = as_bytes(array)
        elif isinstance(array, DeviceBuffer):
            self.flat = array.work.scratch((sum(lengths),), np.dtype(np.uint8), array.stream)
        else:
            self.flat = np.empty(sum(lengths), np.uint8)
        self.pieces = grouped.split(self.flat, lengths)
        pairs = () if is_itself else zip(views, self.pieces, strict=True)
        self._pairs = [(v, _shaped(piece, v.shape, dtype)) for v, piece in pairs if prod(v.shape)]

    def pack(self) -> Packed:
        for view, part in self._pairs:
            if isinstance(view, DeviceBuffer):
                view.work.depend_on(view.stream)
                view.work.assign(part, view, view.stream)
            else:
                part[...] = view
        return self

    def unpack(self) -> None:
        write(self._pairs)


def _shaped(piece: Buffer, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Buffer:
    if isinstance(piece, DeviceBuffer):
        return DeviceBuffer(piece.work, piece.stream, piece.pointer, shape, dtype)
    return np.ndarray(shape, dtype, piece)
