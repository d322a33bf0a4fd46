"""Times one collective at one size, beside the baseline and the machine's own limit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from mpicoll._cli.bench.cases import Collective
from mpicoll._cli.bench.gloo import Gloo
from mpicoll.group import Group

# A sample is a run of calls, each on an input of its own, all rewritten just before. Small calls
# need the run to outweigh the clock and the ranks' skew; large ones run alone.
_RUN_BYTES = 128 << 10
_LONGEST_RUN = 64
_BYTES_TO_TIME = 256 << 20
_SAMPLES = (21, 201)

_MPI_OPS = {
    "sum": MPI.SUM,
    "prod": MPI.PROD,
    "min": MPI.MIN,
    "max": MPI.MAX,
    "and": MPI.BAND,
    "or": MPI.BOR,
    "xor": MPI.BXOR,
}

Run = Callable[[], None]


@dataclass(frozen=True)
class Method:
    dtype: np.dtype[Any]
    op: str
    root: int
    in_place: bool
    compare: bool
    check: bool
    warmups: int
    samples: int | None


def has_baseline(collective: Collective, method: Method) -> bool:
    """MPI has no mean, no float16, no order on complex numbers and no arithmetic on bool."""
    if not collective.reduces:
        return True
    if method.dtype.kind == "c":
        return method.op in ("sum", "prod")
    return method.op in _MPI_OPS and method.dtype.name not in ("float16", "bool")


class Cell:
    def __init__(self, world: Group, collective: Collective, count: int, method: Method) -> None:
        self._world, self._collective, self._method = world, collective, method
        self._shape = (world.size, count) if collective.stacked_input else (count,)
        out_shape = (world.size, count) if collective.stacked_output else (count,)
        self.piece_bytes = count * method.dtype.itemsize
        # MPI's broadcast is always in place, so ours is too.
        self.in_place = collective.name == "broadcast" or (
            method.in_place and self._shape == out_shape
        )
        length = min(max(_RUN_BYTES // self.piece_bytes, 1), _LONGEST_RUN)
        self._inputs = self._filled((length, *self._shape))
        self._spare = self._filled(out_shape)
        self._calls = [(x, x if self.in_place else self._spare) for x in self._inputs]

    @staticmethod
    def _library() -> Any:
        return np

    def _settle(self) -> None:
        """Waits for what the library has been asked to do."""

    def _to_host(self, array: Any) -> Any:
        return array

    def _filled(self, shape: tuple[int, ...]) -> Any:
        array = self._library().empty(shape, self._method.dtype)
        array.fill(1)
        return array

    def _baselines(self) -> dict[str, Run]:
        return {"raw": self._raw()} if has_baseline(self._collective, self._method) else {}

    def _ours(self) -> Run:
        # Four loops, because `**options` would cost a third of a small call.
        call, calls = getattr(self._world, self._collective.name), self._calls
        op, root = self._method.op, self._method.root

        def plain() -> None:
            for x, out in calls:
                call(x, out=out)

        def with_op() -> None:
            for x, out in calls:
                call(x, op=op, out=out)

        def with_root() -> None:
            for x, out in calls:
                call(x, root=root, out=out)

        def with_both() -> None:
            for x, out in calls:
                call(x, op=op, root=root, out=out)

        loops = (plain, with_op, with_root, with_both)
        return loops[self._collective.reduces + 2 * self._collective.has_root]

    def _raw(self) -> Run:
        collective, method = self._collective, self._method
        call = getattr(self._world.mpi_comm, collective.mpi_name)
        # Naming the datatype spares mpi4py the look at the buffer's format.
        datatype = MPI.Datatype.fromcode("H" if method.dtype == np.float16 else method.dtype.char)
        options: list[Any] = [_MPI_OPS[method.op]] if collective.reduces else []
        options += [method.root] if collective.has_root else []
        has_result = not collective.has_root or self._world.rank == method.root

        def arguments(x: NDArray[Any], out: NDArray[Any]) -> tuple[Any, ...]:
            if collective.name == "broadcast":
                return ((x, datatype), *options)
            source = MPI.IN_PLACE if self.in_place and has_result else (x, datatype)
            return (source, (out, datatype), *options)

        calls = [arguments(x, out) for x, out in self._calls]

        def run() -> None:
            for positional in calls:
                call(*positional)

        return run

    def _limit(self) -> Run:
        """One local add, or copy, that writes as many bytes as the result has."""
        spare = self._spare
        if self._collective.reduces:
            other = self._filled(spare.shape)
            pieces = [x[0] if self._collective.stacked_input else x for x in self._inputs]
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

    def time(self, gloo: Gloo | None = None) -> dict[str, float]:
        """Microseconds a call for each contestant: the median sample, on its slowest rank."""
        method = self._method
        runs = {"ours": self._ours(), "limit": self._limit()}
        if method.compare:
            runs |= self._baselines()
        samples = method.samples or int(np.clip(_BYTES_TO_TIME // self.piece_bytes, *_SAMPLES))
        times = self._take_turns(runs, samples)
        if gloo and (run := gloo.bind(self._collective, method.op, method.root, self._calls)):
            # Apart, since its threads would disturb the others. It is slow, so briefly.
            times |= self._take_turns({"gloo": run}, method.samples or _SAMPLES[0])
        return times

    def _take_turns(self, runs: dict[str, Run], samples: int) -> dict[str, float]:
        method, comm = self._method, self._world.mpi_comm
        order = list(enumerate(runs.values()))
        seconds = np.empty((len(runs), method.warmups + samples))
        for sample in range(seconds.shape[1]):
            # In turn, and each after each, so that noise and warm caches favour none.
            for index, run in order if sample % 2 else order[::-1]:
                self._inputs.fill(sample % 2 + 1)
                self._settle()
                comm.Barrier()
                start = perf_counter()
                run()
                seconds[index, sample] = perf_counter() - start
                comm.Barrier()
        slowest = self._world.allreduce(seconds[:, method.warmups :], op="max")
        times = np.median(slowest, axis=1) / len(self._calls) * 1e6
        return dict(zip(runs, times.tolist(), strict=True))

    def count_wrong(self) -> int:
        """Over all ranks, from one more run on values that differ by rank and by index."""
        world, method = self._world, self._method

        def input_of(rank: int) -> NDArray[Any]:
            period = 2 if method.op == "prod" and self._collective.reduces else 61
            values = np.resize((np.arange(period) + 7 * rank) % period + 1, self._shape)
            return (values % 2 if method.dtype == bool else values).astype(method.dtype)

        self._spare.fill(0)
        self._inputs[:] = self._library().asarray(input_of(world.rank))
        self._ours()()
        expected = self._collective.expected(
            input_of, world.rank, world.size, method.op, method.root
        )
        result, wrong = self._to_host(self._calls[-1][1]), 0
        if expected is not None:
            # NCCL rounds each rank's share of a mean.
            tolerance = world.size * np.finfo(method.dtype).eps if method.op == "mean" else 0
            same = np.isclose(result, expected, tolerance, 0) if tolerance else result == expected
            wrong = int(np.count_nonzero(~same))
        return int(world.allreduce(wrong))
