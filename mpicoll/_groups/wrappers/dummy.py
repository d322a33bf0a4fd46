"""A group of one rank that needs no MPI, for users' unit tests."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from threading import Lock, get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any

from mpicoll import _settings as settings
from mpicoll._calls.arguments import Arrays
from mpicoll._calls.starters import DATA_STARTERS
from mpicoll._engine import progress
from mpicoll._engine.call import BARRIER, POINT_TO_POINT, Call, Kind, Label
from mpicoll._faults.cause import Cause
from mpicoll._gpu.device import DeviceChoice
from mpicoll._gpu.work import landed
from mpicoll._groups import names
from mpicoll._groups.recipe import Recipe
from mpicoll._groups.wrappers.alone import Pigeonholes, SoleAgreement
from mpicoll._trace.history import CallRecord, Recorder
from mpicoll.errors import GroupClosedError, Refusal, in_context, name_call, quote
from mpicoll.group import Group
from mpicoll.operation import Operation
from mpicoll.step import Program, failing
from mpicoll.work import Work

if TYPE_CHECKING:
    from mpi4py import MPI


def _to_the_end(program: Program[Any], all_arrays: Sequence[Arrays]) -> Program[Any]:
    """Runs the program, and blocks until the GPU has done its part."""
    result = yield from program
    for _ in landed([arrays.work for arrays in all_arrays if arrays.work is not None]):
        progress.rest(1e-3)
    return result


class _Desk:
    """Runs each call at once. Only a receive can stay pending, until its message is sent."""

    def __init__(self, group: str) -> None:
        self.lock = Lock()
        self.cause: Cause | None = None
        self.requested: Cause | None = None
        self.ended: str | None = None
        self.pending: list[Operation] = []
        self._group = group

    def check_process(self, kind: Kind) -> None:
        pass

    def listen(self) -> None:
        pass

    def submit(self, operation: Operation) -> None:
        with self.lock:
            self.pending.append(operation)
        self.advance()

    def advance(self) -> bool:
        if self.requested is not None:
            self.give_up(self.requested)
        with self.lock:
            ended = [operation for operation in self.pending.copy() if self._poll(operation)]
            now = monotonic()
            late = [o for o in self.pending if o.timeout and now - o.started > o.timeout]
            if self.pending:
                progress.busy_runners[self] = None
        if late:
            text = f"rank 0 did not complete {late[0].kind} within {late[0].timeout:g} s"
            self.give_up(Cause(text, "It is the only rank, so send before you wait", (0,), True))
        return bool(ended)

    def _poll(self, operation: Operation) -> bool:
        try:
            next(operation.program)
        except StopIteration as stop:
            self._finish(operation, stop.value, None)
        except Refusal as refusal:
            self._finish(operation, None, refusal.error)
        return operation.done

    def _finish(self, operation: Operation, result: object, error: Exception | None) -> None:
        operation.end(result, error)
        self.pending.remove(operation)
        if not self.pending:
            progress.busy_runners.pop(self, None)
        progress.release_callbacks(operation)
        if operation.dropped:
            operation.log_unseen_failure()

    def interrupt(self, error: BaseException) -> None:
        self.give_up(Cause.fault_of(0, f"was cut short in a call by {quote(error)}"))

    def give_up(self, cause: Cause) -> None:
        with self.lock:
            if self.ended is None:
                self.cause, self.ended = cause, f"it broke when {cause.text}"
            for operation in self.pending.copy():
                context = name_call(str(operation.kind), self._group)
                self._finish(operation, None, cause.error(context, 0))


class Dummy(Group):
    """Rank 0 of 1, with a real group's argument checks, results and errors, and no MPI.

    The timeout is short, so that a receive which nothing answers fails a test and does not hang it.
    """

    def __init__(self, *, name: str = "dummy", timeout: float | None = 10.0) -> None:
        self.name = names.checked(name)
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        self.world_ranks, self.transport, self._milestone = (0,), "dummy", 0
        self._recorder = Recorder()
        self.timeout, self.label = timeout, ""
        self._choice = DeviceChoice(None, 0)
        self._agreement, self._pigeonholes = SoleAgreement(name), Pigeonholes(name)
        self._desk = _Desk(name)
        self._may_shrink = True
        self._collectives = 0

    @property
    def device(self) -> int | None:
        return self._choice.index_if_any()

    @property
    def gpu_transport(self) -> str | None:
        return None

    @property
    def mpi_comm(self) -> MPI.Intracomm:
        raise AttributeError(
            "a Dummy has no mpi_comm, since it uses no MPI. With no launcher, mpicoll.init() gives "
            "a group of one rank that has"
        )

    @property
    def timeout(self) -> float | None:
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._timeout = settings.checked_timeout(seconds)

    @property
    def label(self) -> str:
        return self._label.text

    @label.setter
    def label(self, text: str) -> None:
        self._label = Label.checked(text)
        self._recorder.label = text

    def history(self) -> list[CallRecord]:
        return self._recorder.history()

    def _check_open(self, kind: Kind) -> None:
        desk = self._desk
        if desk.ended is not None:
            ranks = desk.cause.ranks if desk.cause else ()
            raise GroupClosedError(f"{name_call(str(kind), self.name)}: {desk.ended}.", ranks)

    def _submit(self, call: Call) -> Work:
        self._check_open(call.kind)
        progress.refuse_reentry()
        entry = self._recorder.begin_call(self._collectives, call)
        self._collectives += call.kind not in POINT_TO_POINT
        arrays, outgoing = Arrays(self._choice), Arrays(self._choice)
        try:
            if call.kind in POINT_TO_POINT:
                program = self._pigeonholes.start(call, arrays, outgoing)
            else:
                call = Call(BARRIER) if call.kind is Kind.CONNECT else call
                program = DATA_STARTERS[call.kind](self._agreement, call, self._label, arrays)
        except Exception as fault:
            if progress.is_from_signal_handler(fault):
                raise
            program = failing(Refusal(in_context(fault, name_call(str(call.kind), self.name))))
        operation = Operation(call.kind, _to_the_end(program, (arrays, outgoing)), self._desk)
        operation.on_end = partial(self._recorder.end, entry)
        operation.started, operation.timeout = monotonic(), self._timeout
        progress.inside(self._desk, self._desk.submit, operation)
        return Work(operation)

    def _derive(self, recipe: Recipe) -> Group | None:
        self._check_open(recipe.kind)
        try:
            recipe.check()
        except (TypeError, ValueError) as error:
            raise in_context(error, name_call(str(recipe.kind), self.name)) from None
        if recipe.color is None:
            return None
        return Dummy(name=recipe.title(self.name), timeout=self._timeout)

    def _shrink(self) -> Group:
        if not self._may_shrink:
            reason = "it is closed, or has a successor"
            raise GroupClosedError(f"{name_call('shrink', self.name)}: {reason}.")
        self._break(Cause.fault_of(0, "called shrink"))
        self._may_shrink = False
        successor = Dummy(name=self.name, timeout=self._timeout)
        successor._milestone = self._milestone
        return successor

    def _has_ended(self) -> bool:
        return self._desk.ended is not None

    def _cause(self) -> Cause | None:
        return self._desk.cause

    def _break(self, cause: Cause) -> None:
        if get_ident() in progress.waiting_threads:  # a signal handler, which cannot take the lock
            self._desk.requested = cause
        else:
            progress.inside(self._desk, self._desk.give_up, cause)

    def close(self) -> None:
        desk = self._desk
        progress.inside(desk, progress.poll_until, lambda: not desk.pending, None)
        desk.ended, self._may_shrink = desk.ended or "it is closed", False
        names.release(self)

    def abort(self) -> None:
        self._break(Cause.fault_of(0, "aborted the group"))

    def _leave(self, error: BaseException) -> None:
        self._break(Cause.fault_of(0, f"raised {quote(error)}"))
