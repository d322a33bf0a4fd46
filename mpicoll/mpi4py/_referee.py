"""Python's part in the engine's calls for a checked communicator."""

from __future__ import annotations

import sys
from threading import get_ident
from typing import Any

from mpi4py import MPI

from mpicoll._engine._native import FAULTY, Operation
from mpicoll._engine.call import Call, Kind
from mpicoll._engine.inner import Inner, Program
from mpicoll._faults.group_state import GroupState
from mpicoll._faults.late_ranks import _place
from mpicoll.errors import MismatchError
from mpicoll.mpi4py._calls import Report, meeting, report_on
from mpicoll.mpi4py._verdict import judge


def with_place(report: Report) -> Report:
    return report._replace(place=_place(sys._getframe()))


class Referee:
    """The engine's adapter. A call that it ends with True is agreed on, and is left to MPI."""

    def __init__(self, state: GroupState, comm: MPI.Intracomm) -> None:
        self._state, self._comm = state, comm
        self._program: Program[MismatchError | None] | None = None

    def adapt(
        self, operation: Operation, fields: tuple[Any, ...], fault: BaseException | None, /
    ) -> tuple[tuple[Any, ...], int, tuple[Any, ...]]:
        if fault is not None:
            raise fault
        call = Call(*fields)
        report = report_on(call, self._comm)
        return meeting(call.with_details, report, self._state.engine.rank), 0, report.details()

    def advance(self, operation: Operation, /) -> bool:
        state = self._state
        if operation.thread != get_ident():  # whose line is to be reported
            return False
        with state.lock:
            if state.ended is not None or operation.done:
                return False
            if not operation.met & FAULTY:
                return operation.end(True, None)
            self._program = self._program or self._compare(operation)
            try:
                return next(self._program)
            except StopIteration as stop:
                self._program = None
                return operation.end(True, stop.value)

    def _compare(self, operation: Operation) -> Program[MismatchError | None]:
        call = Call(*operation.call)
        report = call.counts
        if not isinstance(report, Report):  # the engine has read the call itself
            report = report_on(call._replace(op=report, with_details=operation.label), self._comm)
        reports = yield from Inner(operation.engine).allgather_objects(with_place(report))
        return judge(f"{report.call} on {self._state.group}", reports)

    def fail(self, error: BaseException, /) -> None:
        self._state.crash(error)

    def misfit(self, kind: Kind, /, *_: Any) -> None:
        """Messages are MPI's own."""
