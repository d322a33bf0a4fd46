"""Two whole programs, written as a good user of each library would."""

from __future__ import annotations

from math import isqrt
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from mpicoll._cli.bench.cells.base import Cell, Run

Floats = NDArray[np.float32]

_SWEEPS = 20
_SAMPLES_A_RANK = 32


class Program(Cell):
    def _prepare(self) -> None:
        self.type, self.piece_bytes = "float32", 4 * self._count
        self._start = self._values_of(self._world.rank)

    def _values_of(self, rank: int) -> Floats:
        return np.random.default_rng(rank).random(self._count, np.float32)

    def _all_values(self) -> Floats:
        return np.concatenate([self._values_of(rank) for rank in range(self._world.size)])


def _sweep(grid: Floats) -> np.float32:
    """One Jacobi step on all but the border. Returns the largest change."""
    new = 0.25 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])
    change: np.float32 = np.abs(new - grid[1:-1, 1:-1]).max()
    grid[1:-1, 1:-1] = new
    return change


class Jacobi(Program):
    """Laplace's equation on a strip of squares, one for each rank."""

    def _bordered(self, values: Floats) -> Floats:
        return np.pad(values.reshape(-1, isqrt(self._count)), 1)

    def _rewrite(self, sample: int) -> None:
        self._grid = self._bordered(self._start)
        self._residuals = np.zeros(_SWEEPS, np.float32)

    def _neighbours(self, nobody: Any) -> tuple[Any, Any]:
        rank, last = self._world.rank, self._world.size - 1
        return (rank - 1 if rank > 0 else nobody, rank + 1 if rank < last else nobody)

    def _ours(self) -> None:
        world, grid = self._world, self._grid
        up, down = self._neighbours(None)
        top_halo, top, bottom, bottom_halo = grid[0], grid[1], grid[-2], grid[-1]
        for sweep in range(_SWEEPS):
            world.sendrecv(top, up, down, out=bottom_halo)
            world.sendrecv(bottom, down, up, out=top_halo)
            self._residuals[sweep] = world.allreduce(_sweep(grid), op="max")

    def _raw(self) -> None:
        comm, grid = self._comm, self._grid
        up, down = self._neighbours(MPI.PROC_NULL)
        top_halo, top, bottom, bottom_halo = ((grid[row], MPI.FLOAT) for row in (0, 1, -2, -1))
        residual = np.empty(1, np.float32)
        message = (residual, MPI.FLOAT)
        for sweep in range(_SWEEPS):
            comm.Sendrecv(top, up, 0, bottom_halo, down, 0)
            comm.Sendrecv(bottom, down, 0, top_halo, up, 0)
            residual[0] = _sweep(grid)
            comm.Allreduce(MPI.IN_PLACE, message, MPI.MAX)
            self._residuals[sweep] = residual[0]

    def _wrong_in(self, run: Run) -> int:
        self._rewrite(0)
        run()
        whole = self._bordered(self._all_values())
        residuals = [_sweep(whole) for _ in range(_SWEEPS)]
        expected = np.split(whole[1:-1], self._world.size)[self._world.rank]
        wrong = np.count_nonzero(self._grid[1:-1] != expected)
        return int(wrong + np.count_nonzero(self._residuals != residuals))


def _sort_and_sample(keys: Floats) -> Floats:
    keys.sort()
    return keys[:: len(keys) // _SAMPLES_A_RANK].copy()


def _cuts(keys: Floats, samples: Floats) -> NDArray[np.intp]:
    """Where the share of each rank but the first begins, given all ranks' samples."""
    return np.searchsorted(keys, np.sort(samples, axis=None)[_SAMPLES_A_RANK::_SAMPLES_A_RANK])


class SampleSort(Program):
    """No rank knows ahead how many keys it will get, so both sides allocate."""

    def _rewrite(self, sample: int) -> None:
        self._keys = self._start.copy()

    def _ours(self) -> None:
        world, keys = self._world, self._keys
        samples = world.allgather(_sort_and_sample(keys))
        self._keys = np.concatenate(world.alltoallv(np.split(keys, _cuts(keys, samples))))
        self._keys.sort()

    def _raw(self) -> None:
        comm, keys = self._comm, self._keys
        samples = np.empty((comm.size, _SAMPLES_A_RANK), np.float32)
        comm.Allgather((_sort_and_sample(keys), MPI.FLOAT), (samples, MPI.FLOAT))
        edges = np.array([0, *_cuts(keys, samples), len(keys)], np.int64)
        sent = edges[1:] - edges[:-1]
        received = np.empty_like(sent)
        comm.Alltoall((sent, MPI.INT64_T), (received, MPI.INT64_T))
        counts = received.tolist()
        self._keys = np.empty(sum(counts), np.float32)
        comm.Alltoallv((keys, sent.tolist(), MPI.FLOAT), (self._keys, counts, MPI.FLOAT))
        self._keys.sort()

    def _wrong_in(self, run: Run) -> int:
        self._rewrite(0)
        run()
        counts, whole = self._comm.allgather(len(self._keys)), np.sort(self._all_values())
        if sum(counts) != len(whole):
            return self._count
        expected = np.split(whole, np.cumsum(counts))[self._world.rank]
        return int(np.count_nonzero(self._keys != expected))
