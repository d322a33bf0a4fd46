"""The `v` collectives. An odd rank's pieces are one element short, so that counts do differ."""

from __future__ import annotations

from abc import abstractmethod
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpicoll._cli.bench.cells.base import ArrayCell


class UnevenCell(ArrayCell):
    def _prepare(self) -> None:
        self._counts = [self._count - rank % 2 for rank in range(self._world.size)]
        self._offsets = [0, *accumulate(self._counts[:-1])]
        self._is_root = self._world.rank == self._method.root
        super()._prepare()
        self._call = getattr(self._world, self._case.name)
        self._raw_call = getattr(self._comm, self._case.name.capitalize())
        self._xs = list(self._inputs)
        self._raw_calls = [self._raw_arguments(x) for x in self._xs]

    @abstractmethod
    def _raw_arguments(self, x: Any) -> tuple[Any, ...]: ...

    def _input_shape(self, rank: int) -> tuple[int, ...]:
        return (self._counts[rank],)

    def _output_shape(self) -> tuple[int, ...]:
        return (sum(self._counts),)

    def _joined(self, array: Any) -> tuple[Any, ...]:
        """How mpi4py is told of an array that holds a piece for each rank."""
        return (array, self._counts, self._offsets, self._datatype)

    def _raw(self) -> None:
        call = self._raw_call
        for positional in self._raw_calls:
            call(*positional)


class Allgatherv(UnevenCell):
    def _raw_arguments(self, x: Any) -> tuple[Any, ...]:
        return ((x, self._datatype), self._joined(self._out))

    def _ours(self) -> None:
        call, out = self._call, self._out
        for x in self._xs:
            call(x, out=out)

    def _expected(self) -> NDArray[Any] | None:
        return np.concatenate([self._input_of(rank) for rank in range(self._world.size)])


class Gatherv(Allgatherv):
    def _raw_arguments(self, x: Any) -> tuple[Any, ...]:
        out = self._joined(self._out) if self._is_root else None
        return ((x, self._datatype), out, self._method.root)

    def _ours(self) -> None:
        call, root, out = self._call, self._method.root, self._out
        for x in self._xs:
            call(x, root=root, out=out)

    def _expected(self) -> NDArray[Any] | None:
        return super()._expected() if self._is_root else None


class Scatterv(UnevenCell):
    def _input_shape(self, rank: int) -> tuple[int, ...]:
        return (sum(self._counts),)

    def _output_shape(self) -> tuple[int, ...]:
        return (self._counts[self._world.rank],)

    def _raw_arguments(self, x: Any) -> tuple[Any, ...]:
        source = self._joined(x) if self._is_root else None
        return (source, (self._out, self._datatype), self._method.root)

    def _ours(self) -> None:
        call, root, counts, out = self._call, self._method.root, self._counts, self._out
        for x in self._xs:
            call(x, root=root, counts=counts, out=out)

    def _expected(self) -> NDArray[Any]:
        return np.split(self._input_of(self._method.root), self._offsets[1:])[self._world.rank]


class Alltoallv(UnevenCell):
    def _prepare(self) -> None:
        super()._prepare()
        self._pieces = [list(x) for x in self._xs]
        self._outs = np.split(self._out, self._offsets[1:])

    def _input_shape(self, rank: int) -> tuple[int, ...]:
        return (self._world.size, self._counts[rank])

    def _raw_arguments(self, x: Any) -> tuple[Any, ...]:
        ranks, count = x.shape
        offsets = [rank * count for rank in range(ranks)]
        return ((x, [count] * ranks, offsets, self._datatype), self._joined(self._out))

    def _ours(self) -> None:
        call, outs = self._call, self._outs
        for pieces in self._pieces:
            call(pieces, out=outs)

    def _expected(self) -> NDArray[Any]:
        world = self._world
        return np.concatenate([self._input_of(rank)[world.rank] for rank in range(world.size)])
