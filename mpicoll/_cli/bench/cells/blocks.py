"""redistribute and exchange, beside what a good user of mpi4py writes for them."""

from __future__ import annotations

from math import isqrt
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from mpicoll._cli.bench.cells.base import ArrayCell, Run

_ROW = 3  # elements, as of a particle's position


class Redistribute(ArrayCell):
    """A square from rows to columns and back, against Alltoallw with datatypes made beforehand."""

    def _prepare(self) -> None:
        side, size = isqrt(self._count), self._world.size
        self._parts = np.array_split(np.arange(side), size)
        super()._prepare()
        self.piece_bytes //= size
        self._xs, self._back = list(self._inputs), self._filled(self._input_shape(self._world.rank))
        self._length *= 2
        self._types = self._subarrays(self._back.shape, 1), self._subarrays(self._out.shape, 0)

    def _subarrays(self, shape: tuple[int, ...], axis: int) -> tuple[Any, ...]:
        """Alltoallw's counts, displacements and datatypes. MPI has no empty subarray."""
        counts, types = [], []
        for part in self._parts:
            sizes, starts = list(shape), [0, 0]
            sizes[axis], starts[axis] = len(part), int(part[0]) if len(part) else 0
            counts.append(int(all(sizes)))
            make = self._datatype.Create_subarray
            types.append(make(shape, sizes, starts).Commit() if all(sizes) else self._datatype)
        return counts, [0] * len(counts), types

    def _input_shape(self, rank: int) -> tuple[int, ...]:
        return len(self._parts[rank]), isqrt(self._count)

    def _output_shape(self) -> tuple[int, ...]:
        return self._input_shape(self._world.rank)[::-1]

    def _ours(self) -> None:
        call, out, back = self._world.redistribute, self._out, self._back
        for x in self._xs:
            call(x, 0, 1, out=out)
            call(out, 1, 0, out=back)

    def _raw(self) -> None:
        call, (rows, columns) = self._comm.Alltoallw, self._types
        out, back = (self._out, *columns), (self._back, *rows)
        for x in self._xs:
            call((x, *rows), out)
            call(out, back)

    def _expected(self) -> NDArray[Any]:
        whole = np.concatenate([self._input_of(rank) for rank in range(self._world.size)])
        return whole[:, self._parts[self._world.rank]]

    def _wrong_in(self, run: Run) -> int:
        self._back.fill(0)
        return super()._wrong_in(run) + int(np.count_nonzero(self._back != self._inputs[-1]))


class Exchange(ArrayCell):
    """Rows go to random ranks. None knows ahead how many it will get, so both sides allocate."""

    def _prepare(self) -> None:
        super()._prepare()
        self.piece_bytes *= _ROW
        self._xs, self._dst = list(self._inputs), self._dst_of(self._world.rank)
        self._row = self._datatype.Create_contiguous(_ROW).Commit()

    def _dst_of(self, rank: int) -> NDArray[np.int64]:
        return np.random.default_rng(rank).integers(self._world.size, size=self._count)

    def _input_shape(self, rank: int) -> tuple[int, ...]:
        return self._count, _ROW

    def _output_shape(self) -> tuple[int, ...]:
        return 0, _ROW

    def _ours(self) -> None:
        call, dst = self._world.exchange, self._dst
        for x in self._xs:
            self._out = call(x, dst)

    def _raw(self) -> None:
        comm, dst, row, size = self._comm, self._dst, self._row, self._comm.size
        narrow, received = np.min_scalar_type(size), np.empty(size, np.int64)
        for x in self._xs:
            order = dst.astype(narrow).argsort(kind="stable")  # by radix, as the keys are short
            sent = np.bincount(dst, minlength=size)
            comm.Alltoall((sent, MPI.INT64_T), (received, MPI.INT64_T))
            counts = received.tolist()
            self._out = out = np.empty((sum(counts), _ROW), x.dtype)
            comm.Alltoallv((x.take(order, axis=0), sent.tolist(), row), (out, counts, row))

    def _expected(self) -> NDArray[Any]:
        world = self._world
        rows = (self._input_of(r)[self._dst_of(r) == world.rank] for r in range(world.size))
        return np.concatenate(list(rows))
