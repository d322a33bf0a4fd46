"""The fixed-size collectives: blocking, nonblocking, and on a strided column; and fsum."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from mpicoll._cli.bench.cells.base import ArrayCell, Cell, Run
from mpicoll._cli.bench.gloo import Gloo

_MPI_OPS = {
    "sum": MPI.SUM,
    "prod": MPI.PROD,
    "min": MPI.MIN,
    "max": MPI.MAX,
    "and": MPI.BAND,
    "or": MPI.BOR,
    "xor": MPI.BXOR,
}

_MATRIX_COLUMNS = 16


class CollectiveCell(ArrayCell):
    def _input_shape(self, rank: int) -> tuple[int, ...]:
        return self._shape(self._case.like.stacked_input)

    def _output_shape(self) -> tuple[int, ...]:
        return self._shape(self._case.like.stacked_output)

    def _shape(self, stacked: bool) -> tuple[int, ...]:
        return (self._world.size, self._count) if stacked else (self._count,)

    def _expected(self) -> NDArray[Any] | None:
        world, method = self._world, self._method
        return self._case.like.expected(
            self._input_of, world.rank, world.size, method.op, method.root
        )

    def _prepare(self) -> None:
        super()._prepare()
        like, method = self._case.like, self._method
        # MPI's broadcast is always in place, so ours is too.
        self.in_place = like.name == "broadcast" or (
            method.in_place and like.stacked_input == like.stacked_output
        )
        self._calls = [(x, x if self.in_place else self._out) for x in self._inputs]
        self._call = getattr(self._world, like.name)
        self._raw_call = getattr(self._comm, like.mpi_name)
        self._raw_calls = [self._raw_arguments(x, out) for x, out in self._calls]

    def _raw_arguments(self, x: Any, out: Any) -> tuple[Any, ...]:
        like, method = self._case.like, self._method
        options: list[Any] = [_MPI_OPS.get(method.op)] if like.reduces else []
        options += [method.root] if like.has_root else []
        if like.name == "broadcast":
            return ((x, self._datatype), *options)
        has_result = not like.has_root or self._world.rank == method.root
        source = MPI.IN_PLACE if self.in_place and has_result else (x, self._datatype)
        return (source, (out, self._datatype), *options)

    def _baselines(self) -> dict[str, Run]:
        """MPI has no mean, no float16, no order on complex numbers and no arithmetic on bool."""
        op, dtype = self._method.op, self._method.dtype
        ops = ("sum", "prod") if dtype.kind == "c" else _MPI_OPS
        can_reduce = op in ops and dtype.name not in ("float16", "bool")
        return super()._baselines() if can_reduce or not self._case.like.reduces else {}


class Blocking(CollectiveCell):
    def _ours(self) -> None:
        call, like, op, root = self._call, self._case.like, self._method.op, self._method.root
        if like.reduces and like.has_root:
            for x, out in self._calls:
                call(x, op=op, root=root, out=out)
        elif like.reduces:
            for x, out in self._calls:
                call(x, op=op, out=out)
        elif like.has_root:
            for x, out in self._calls:
                call(x, root=root, out=out)
        else:
            for x, out in self._calls:
                call(x, out=out)

    def _raw(self) -> None:
        call = self._raw_call
        for positional in self._raw_calls:
            call(*positional)

    def _contestants(self) -> dict[str, Run]:
        # Between the two, as the order of turns decides who finds the caches warm.
        return {"ours": self._ours, "limit": self._limit()} | super()._contestants()

    def _gloo_run(self, gloo: Gloo) -> Run | None:
        return gloo.bind(self._case.like, self._method.op, self._method.root, self._calls)

    def _limit(self) -> Run:
        """One local add, or copy, that writes as many bytes as the result has."""
        spare = self._out
        if self._case.like.reduces:
            other = self._filled(spare.shape)
            pieces = [x[0] if self._case.like.stacked_input else x for x in self._inputs]
            calls = [(x, other, x if self.in_place else spare) for x in pieces]
            function: Callable[..., Any] = self._library().add
        else:
            pieces = [x[0] if x.ndim > spare.ndim else x for x in self._inputs]
            calls, function = [(spare, x) for x in pieces], self._library().copyto

        def run() -> None:
            for positional in calls:
                function(*positional)
            self._settle()

        return run


class Nonblocking(CollectiveCell):
    def _prepare(self) -> None:
        super()._prepare()
        self._call = getattr(self._world, self._case.name)
        self._raw_call = getattr(self._comm, f"I{self._case.like.mpi_name.lower()}")

    def _ours(self) -> None:
        call, op, root = self._call, self._method.op, self._method.root
        if self._case.like.reduces:
            for x, out in self._calls:
                call(x, op=op, out=out).wait()
        else:
            for x, out in self._calls:
                call(x, root=root, out=out).wait()

    def _raw(self) -> None:
        call = self._raw_call
        for positional in self._raw_calls:
            call(*positional).Wait()


class Column(CollectiveCell):
    """An allreduce of one column of a matrix, into a contiguous array."""

    def _new_inputs(self, shape: tuple[int, ...]) -> Any:
        return self._filled((*shape, _MATRIX_COLUMNS))[..., 1]

    def _ours(self) -> None:
        call, op = self._call, self._method.op
        for column, out in self._calls:
            call(column, op=op, out=out)

    def _raw(self) -> None:
        # MPI's own ops take no derived datatype, so the column is packed where the result goes.
        call, positional = self._raw_call, (MPI.IN_PLACE, *self._raw_calls[0][1:])
        for column, out in self._calls:
            out[...] = column
            call(*positional)


class Fsum(Cell):
    """Beside `np.sum` and an allreduce, which round as they go, and so are not checked."""

    def _prepare(self) -> None:
        self._values = np.random.default_rng(self._world.rank).normal(size=self._count)
        self.type, self.piece_bytes = self._values.dtype.name, self._values.nbytes
        self._total = np.zeros(())

    def _ours(self) -> None:
        self._world.fsum(self._values, out=self._total)

    def _raw(self) -> None:
        self._values.sum(out=self._total)
        self._comm.Allreduce(MPI.IN_PLACE, (self._total, MPI.DOUBLE))

    def _rewrite(self, sample: int) -> None:
        """The values are too many to stay in a cache."""

    def _wrong_in(self, run: Run) -> int:
        if run != self._ours:
            return 0
        # Each rank's sum, as floats whose own sum is exactly that.
        parts: list[float] = []
        while part := math.fsum(chain(self._values.data, (-p for p in parts))):
            parts.append(part)
        run()
        return int(self._total != math.fsum(chain(*self._comm.allgather(parts))))
