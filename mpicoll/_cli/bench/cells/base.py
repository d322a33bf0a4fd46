"""How any cell is timed and checked. A cell is one call, or program, at one size.

Each contestant writes out its own loop: a wrapper, or `**options`, would cost a third of a small
call.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from mpicoll import Group
from mpicoll._cli.bench.cases import Case
from mpicoll._cli.bench.gloo import Gloo

# A sample is a run of calls, each on an input of its own, all rewritten just before. Small calls
# need the run to outweigh the clock and the ranks' skew; large ones run alone.
_RUN_BYTES = 128 << 10
LONGEST_RUN = 64
_BYTES_TO_TIME = 256 << 20
_SAMPLES = (21, 201)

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


class Cell(ABC):
    type: str | None = None
    piece_bytes = 0
    in_place = False
    _length = 1  # calls in a run

    def __init__(self, world: Group, case: Case, count: int, method: Method) -> None:
        self._world, self._comm = world, world.mpi_comm
        self._case, self._count, self._method = case, count, method
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None:
        """Makes all that a program could make ahead of its calls."""

    @abstractmethod
    def _ours(self) -> None:
        """A run with mpicoll."""

    @abstractmethod
    def _raw(self) -> None:
        """The same with mpi4py."""

    @abstractmethod
    def _rewrite(self, sample: int) -> None:
        """Writes new inputs, and returns once they are there."""

    @abstractmethod
    def _wrong_in(self, run: Run) -> int:
        """This rank's wrong values, from one more run."""

    def _baselines(self) -> dict[str, Run]:
        return {"raw": self._raw}

    def _contestants(self) -> dict[str, Run]:
        return {"ours": self._ours} | (self._baselines() if self._method.compare else {})

    def _gloo_run(self, gloo: Gloo) -> Run | None:
        return None

    def time(self, gloo: Gloo | None = None) -> dict[str, float]:
        """Microseconds a call for each contestant: the median sample, on its slowest rank."""
        asked, by_size = self._method.samples, _BYTES_TO_TIME // max(self.piece_bytes, 1)
        times = self._take_turns(self._contestants(), asked or int(np.clip(by_size, *_SAMPLES)))
        if gloo and (run := self._gloo_run(gloo)):
            # Apart, since its threads would disturb the others. It is slow, so briefly.
            times |= self._take_turns({"gloo": run}, asked or _SAMPLES[0])
        return times

    def _take_turns(self, runs: dict[str, Run], samples: int) -> dict[str, float]:
        method, comm = self._method, self._comm
        order = list(enumerate(runs.values()))
        seconds = np.empty((len(runs), method.warmups + samples))
        for sample in range(seconds.shape[1]):
            # In turn, and each after each, so that noise and warm caches favour none.
            for index, run in order if sample % 2 else order[::-1]:
                self._rewrite(sample)
                comm.Barrier()
                start = perf_counter()
                run()
                seconds[index, sample] = perf_counter() - start
                comm.Barrier()
        slowest = self._world.allreduce(seconds[:, method.warmups :], op="max")
        times = np.median(slowest, axis=1) / self._length * 1e6
        return dict(zip(runs, times.tolist(), strict=True))

    def count_wrong(self) -> dict[str, int]:
        """Over all ranks, for mpicoll and for its baseline."""
        return {
            name: int(self._world.allreduce(self._wrong_in(run)))
            for name, run in self._contestants().items()
            if name in ("ours", "raw")
        }


class ArrayCell(Cell):
    """A call that reads an array and writes one."""

    @abstractmethod
    def _input_shape(self, rank: int) -> tuple[int, ...]: ...

    @abstractmethod
    def _output_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def _expected(self) -> NDArray[Any] | None:
        """This rank's result, if each rank passes `_input_of` itself."""

    def _prepare(self) -> None:
        dtype = self._method.dtype
        self.type, self.piece_bytes = dtype.name, self._count * dtype.itemsize
        self._length = min(max(_RUN_BYTES // self.piece_bytes, 1), LONGEST_RUN)
        self._inputs = self._new_inputs((self._length, *self._input_shape(self._world.rank)))
        self._out = self._filled(self._output_shape())
        # Naming the datatype spares mpi4py the look at the buffer's format.
        self._datatype = MPI.Datatype.fromcode("H" if dtype == np.float16 else dtype.char)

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

    def _new_inputs(self, shape: tuple[int, ...]) -> Any:
        return self._filled(shape)

    def _rewrite(self, sample: int) -> None:
        self._inputs.fill(sample % 2 + 1)
        self._settle()

    def _input_of(self, rank: int) -> NDArray[Any]:
        """Values that differ by rank and by index."""
        method = self._method
        period = 2 if method.op == "prod" and self._case.like.reduces else 61
        if method.compare and method.op == "sum" and method.dtype.kind in "iu":
            # MPI leaves overflow undefined, and Open MPI saturates.
            period = min(period, max(np.iinfo(method.dtype).max // self._world.size, 1))
        values = np.resize((np.arange(period) + 7 * rank) % period + 1, self._input_shape(rank))
        return (values % 2 if method.dtype == bool else values).astype(method.dtype)

    def _wrong_in(self, run: Run) -> int:
        world, method = self._world, self._method
        self._out.fill(0)
        self._inputs[:] = self._library().asarray(self._input_of(world.rank))
        self._settle()
        run()
        if (expected := self._expected()) is None:
            return 0
        result = self._to_host(self._inputs[-1] if self.in_place else self._out)
        if result.size != expected.size:
            return int(max(result.size, expected.size))
        if method.op == "mean" and self._case.like.reduces:
            # NCCL rounds each rank's share of a mean.
            tolerance = world.size * np.finfo(method.dtype).eps
            return int(np.count_nonzero(~np.isclose(result, expected, tolerance, 0)))
        return int(np.count_nonzero(result != expected))
