"""An array's parts along one axis, as the flat bytes that transports move."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import gcd, prod
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer

_BYTE = np.dtype(np.uint8)


def bytes_beside(buffer: Buffer, length: int) -> Buffer:
    """Scratch memory, on the host or the GPU as `buffer` is."""
    if type(buffer) is DeviceBuffer:
        return buffer.work.scratch((length,), _BYTE, buffer.stream)
    return np.empty(length, _BYTE)


def _lines(flat: Buffer, lines: int, run: int, stride: int, word: int) -> Buffer:
    """Runs of bytes from the start of `flat`. Words copy faster than bytes."""
    shape, dtype, strides = (lines, run // word), np.dtype(f"u{word}"), (stride, word)
    if type(flat) is DeviceBuffer:
        return DeviceBuffer(flat.work, flat.stream, flat.pointer, shape, dtype, strides)
    return np.ndarray(shape, dtype, flat, 0, strides)


def _assign(target: Buffer, source: Buffer) -> None:
    if type(target) is not DeviceBuffer:
        target[...] = source
    elif target.work.stream is not None:
        target.work.assign(target, source, target.work.stream)


class Slabs:
    """A contiguous array, cut along an axis. `pieces` has the flat bytes for each rank.

    Slabs that are not contiguous have stand-ins, which the ranks of one of the `waves` have in
    turn. On a GPU, `pack` and `unpack` run on the stream of the call's transport.
    """

    def __init__(
        self,
        whole: Buffer,
        axis: int,
        lengths: Sequence[int],
        waves: Iterable[Sequence[int]] | None = None,
    ) -> None:
        flat, lines = as_bytes(whole), prod(whole.shape[:axis])
        cell = prod(whole.shape[axis + 1 :]) * whole.itemsize
        starts = list(accumulate((length * cell for length in lengths), initial=0))
        self._pairs: dict[int, tuple[Any, Any]] = {}  # each slab, and its stand-in
        if lines == 1 or not whole.nbytes:
            self.pieces = [flat[start * lines : end * lines] for start, end in pairwise(starts)]
            return
        waves = [range(len(lengths))] if waves is None else list(waves)
        runs, word = [length * cell for length in lengths], gcd(cell, 8)
        stage = bytes_beside(whole, lines * max(sum(runs[rank] for rank in w) for w in waves))
        self.pieces = [stage[:0]] * len(lengths)
        for wave in waves:
            used = 0
            for rank in filter(runs.__getitem__, wave):
                run = runs[rank]
                piece = self.pieces[rank] = stage[used : (used := used + lines * run)]
                slab = _lines(flat[starts[rank] :], lines, run, starts[-1], word)
                self._pairs[rank] = slab, _lines(piece, lines, run, run, word)

    def _pairs_of(self, wave: Iterable[int] | None) -> Iterable[tuple[Any, Any]]:
        return self._pairs.values() if wave is None else filter(None, map(self._pairs.get, wave))

    def pack(self, wave: Iterable[int] | None = None) -> None:
        for slab, stand_in in self._pairs_of(wave):
            _assign(stand_in, slab)

    def unpack(self, wave: Iterable[int] | None = None) -> None:
        for slab, stand_in in self._pairs_of(wave):
            _assign(slab, stand_in)
