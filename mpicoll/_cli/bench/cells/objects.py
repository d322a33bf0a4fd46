"""The calls that take no array: barrier, and those on objects."""

from __future__ import annotations

import pickle
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from mpicoll._cli.bench.cells.base import LONGEST_RUN, Cell, Run


class Barrier(Cell):
    def _prepare(self) -> None:
        self._length = LONGEST_RUN

    def _ours(self) -> None:
        call = self._world.barrier
        for _ in range(self._length):
            call()

    def _raw(self) -> None:
        call = self._comm.Barrier
        for _ in range(self._length):
            call()

    def _rewrite(self, sample: int) -> None:
        """It has no input."""

    def _wrong_in(self, run: Run) -> int:
        """It has no values."""
        return 0


def _record(rank: int, step: int) -> dict[str, Any]:
    return {"rank": rank, "step": step, "loss": 1 / (step + 1), "files": ["train", "test"]}


class ObjectCell(Cell):
    _result: object

    @abstractmethod
    def _expected(self, step: int) -> object: ...

    def _prepare(self) -> None:
        self.type, self._length = "object", LONGEST_RUN
        self.piece_bytes = len(pickle.dumps(_record(0, 0), pickle.HIGHEST_PROTOCOL))

    def _rewrite(self, sample: int) -> None:
        self._records = [_record(self._world.rank, sample + i) for i in range(self._length)]

    def _wrong_in(self, run: Run) -> int:
        self._rewrite(0)
        self._result = None
        run()
        return int(self._result != self._expected(self._length - 1))


class BroadcastObject(ObjectCell):
    def _ours(self) -> None:
        call, root = self._world.broadcast_object, self._method.root
        for record in self._records:
            self._result = call(record, root=root)

    def _raw(self) -> None:
        call, root = self._comm.bcast, self._method.root
        for record in self._records:
            self._result = call(record, root)

    def _expected(self, step: int) -> object:
        return _record(self._method.root, step)


class AllgatherObject(ObjectCell):
    def _ours(self) -> None:
        self._each(self._world.allgather_object)

    def _raw(self) -> None:
        self._each(self._comm.allgather)

    def _each(self, call: Callable[[object], object]) -> None:
        for record in self._records:
            self._result = call(record)

    def _expected(self, step: int) -> object:
        return [_record(rank, step) for rank in range(self._world.size)]
