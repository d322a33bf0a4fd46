"""`fill_halo` on a periodic grid, beside Sendrecv with subarray datatypes."""

from __future__ import annotations

from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from mpicoll._cli.bench.cells.base import Cell, Run


class Halo(Cell):
    """Squares of float64, with one ghost cell on each side."""

    in_place = True
    _axes = 2
    _length = 8

    def _prepare(self) -> None:
        self.type, self.piece_bytes = "float64", 8 * self._count
        side = round(self._count ** (1 / self._axes))
        dims = MPI.Compute_dims(self._comm.size, self._axes)
        self._grid = self._world.grid([side * ranks for ranks in dims], dims=dims, periodic=True)
        self._u = np.zeros((side + 2,) * self._axes)
        face, peer = self._face, self._grid.neighbor
        # Later faces carry the corners. From the last axis, so that those of the first are whole.
        self._swaps: list[tuple[Any, ...]] = [
            (face(axis, sent), peer(axis, step), face(axis, ghosts), peer(axis, -step))
            for axis in reversed(range(self._axes))
            for step, sent, ghosts in ((1, side, 0), (-1, 1, side + 1))
        ]

    def _face(self, axis: int, place: int) -> tuple[Any, ...]:
        shape, later = self._u.shape, self._axes - axis - 1
        lengths = [*[shape[0] - 2] * axis, 1, *[shape[0]] * later]
        starts = [*[1] * axis, place, *[0] * later]
        return self._u, 1, MPI.DOUBLE.Create_subarray(shape, lengths, starts).Commit()

    def _ours(self) -> None:
        fill_halo, u = self._grid.fill_halo, self._u
        for _ in range(self._length):
            fill_halo(u, 1)

    def _raw(self) -> None:
        call, swaps = self._comm.Sendrecv, self._swaps
        for _ in range(self._length):
            for face, dst, ghosts, src in swaps:
                call(face, dst, 0, ghosts, src, 0)

    def _rewrite(self, sample: int) -> None:
        self._u.fill(sample)

    def _wrong_in(self, run: Run) -> int:
        grid, interior = self._grid, (slice(1, -1),) * self._axes
        places = np.ix_(*(np.arange(part.start - 1, part.stop + 1) for part in grid.block))
        expected: NDArray[Any] = np.ravel_multi_index(places, grid.shape, mode="wrap")
        self._u.fill(-1)
        self._u[interior] = expected[interior]
        run()
        return int(np.count_nonzero(self._u != expected))


class CubeHalo(Halo):
    _axes = 3
