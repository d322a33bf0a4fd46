"""Takes the calls that the engine cannot read, and the operations that it holds for Python."""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

from mpicoll._arrays.dtypes import element_of, spec_of
from mpicoll._calls import (
    exchange,
    fixed,
    grid_moves,
    halos,
    many,
    membership,
    objects,
    ragged,
    redistribute,
    shared,
)
from mpicoll._calls.agreement import REQUIRES_GRAD, Agreement
from mpicoll._calls.arguments import Arrays
from mpicoll._calls.autograd import lineage, versions
from mpicoll._calls.autograd.lineage import Lineage, Route
from mpicoll._calls.folds import fsum, reductions
from mpicoll._calls.messages import Messenger, misfit
from mpicoll._calls.plan import Plan
from mpicoll._engine import _native
from mpicoll._engine._native import FAULTY, Operation
from mpicoll._engine.call import (
    ALLTOALL,
    ANY_SOURCE,
    BARRIER,
    FILL_HALO,
    POINT_TO_POINT,
    REDUCTIONS,
    Call,
    Kind,
)
from mpicoll._engine.inner import Program, failing
from mpicoll._engine.progress import is_interruption
from mpicoll._faults.group_state import GroupState
from mpicoll._gpu import capture, kinds, order
from mpicoll._gpu.routing import Router
from mpicoll._gpu.step import Step
from mpicoll._gpu.work import DeviceWork
from mpicoll._trace.history import details_of
from mpicoll.errors import Refusal, TransportFailure, in_context, name_call

_PLANNERS: dict[Kind, Callable[[Agreement, Call], Plan]] = {
    **{kind: fixed.plan for kind in Kind if kind <= ALLTOALL},
    **dict.fromkeys((Kind.GATHERV, Kind.ALLGATHERV), ragged.plan_gather),
    Kind.SCATTERV: ragged.plan_scatter,
    Kind.ALLTOALLV: ragged.plan_alltoall,
    Kind.REDISTRIBUTE: redistribute.plan,
    Kind.EXCHANGE: exchange.plan,
    **dict.fromkeys(objects.KINDS, objects.plan),
    Kind.ALLREDUCE_OBJECT: objects.plan_allreduce,
    Kind.FSUM: fsum.plan,
    Kind.CONNECT: fixed.plan_connect,
    **dict.fromkeys((Kind.ALLREDUCE_MANY, Kind.BROADCAST_MANY), many.plan),
    **dict.fromkeys((Kind.SPLIT, Kind.SPLIT_BY_NODE, Kind.DUP), membership.plan_split),
    Kind.DECLARE_GROUPS: membership.plan_declare,
    Kind.BROADCAST_SHARED: shared.plan_broadcast,
    Kind.ZEROS_SHARED: shared.plan_zeros,
    Kind.GRID: grid_moves.plan_grid,
    Kind.GRID_SCATTER: grid_moves.plan_scatter,
    **dict.fromkeys((Kind.GRID_GATHER, Kind.GRID_ALLGATHER), grid_moves.plan_gather),
    Kind.FILL_HALO: halos.plan,
    Kind.SUBGROUP: membership.plan_subgroup,
}

# Those whose GPU arrays can move by NCCL and kernels alone, which is all that a graph replays.
_CAPTURABLE = frozenset(
    {
        *(kind for kind in Kind if kind <= ALLTOALL),
        *(Kind.GATHERV, Kind.ALLGATHERV, Kind.SCATTERV, Kind.ALLTOALLV, Kind.REDISTRIBUTE),
        *(Kind.ALLREDUCE_MANY, Kind.BROADCAST_MANY),
        *(Kind.GRID_SCATTER, Kind.GRID_GATHER, Kind.GRID_ALLGATHER),
    }
)


def _capture_fault(call: Call, *all_arrays: Arrays) -> RuntimeError | None:
    """Known before anything is communicated, so that it is refused as a bad argument is."""
    if not any(capture.flag_of(arrays.work) for arrays in all_arrays):
        return None
    if call.kind not in _CAPTURABLE:
        return capture.needs_host("a message" if call.kind in POINT_TO_POINT else "this call")
    if callable(call.op) or (call.kind in REDUCTIONS and reductions.takes(call)):
        return capture.needs_host("this op" if call.counts is None else "initial")
    return None


class _Task:
    """Python's part of one operation."""

    def __init__(
        self, plan: Plan, all_arrays: tuple[Arrays, ...] = (), lineage: Lineage | None = None
    ) -> None:
        self.plan, self.lineage = plan, lineage
        self.works: list[DeviceWork] = [a.work for a in all_arrays if a.work is not None]
        self.is_plain = plan.plain is not None and not any(a.on_device for a in all_arrays)
        if lineage is not None and lineage.needs_peers:
            self.is_plain = False
        self.written: list[Any] = []  # tensors that are marked again when the call ends
        self.program: Program[Any] | None = None
        self.has_begun = self.is_launched = self.is_over = False

    def enlist(self, operation: Operation, group: str) -> None:
        for work in self.works:
            work.launch.call = name_call(str(operation.kind), group)
            work.mark_ready()
        if self.works and not operation.launches:
            _native.set_launches(operation, tuple(work.launch for work in self.works))

    def step(self) -> bool:
        """One turn of its program, under the watchdog if that may enter CUDA."""
        assert self.program is not None
        return self.works[0].launch.run(next, self.program) if self.works else next(self.program)

    def conclude(self, result: Any) -> Any:
        for work in self.works:
            order.leave(work)
        if not self.is_launched:  # else the caller may be using them on its stream by now
            versions.bump(self.written)
        return result if self.program else self.with_history(self.plan.deliver(result))

    def with_history(self, result: Any, number: int = 0) -> Any:
        return result if self.lineage is None else self.lineage.attach(result, number)

    def discard(self) -> None:
        if self.program is not None:
            self.program.close()
        for work in self.works:
            work.drain()


def _true_cause(error: BaseException, handled: BaseException | None) -> BaseException:
    """Code that reads an argument may blame it for a lack of memory, or for a handler's exception.

    `handled` is what the program was dealing with when it made the call.
    """
    earlier: BaseException | None = error
    while earlier is not None and earlier is not handled:
        if isinstance(earlier, MemoryError) or is_interruption(earlier):
            return earlier
        earlier = earlier.__context__
    return error


class Adapter:
    def __init__(
        self,
        group: str,
        router: Router,
        state: GroupState,
        tag_count: int,
        find_route: Callable[[], Route],
    ) -> None:
        self._group, self._router, self._state = group, router, state
        self._find_route = find_route
        self._messenger = Messenger(group, router, tag_count)

    def _agreement(self, operation: Operation, arrays: Arrays) -> Agreement:
        return Agreement(self._group, self._state.control.roster, self._router, operation, arrays)

    def _lineage(self, call: Call) -> Lineage | None:
        inner = self._router.inner
        return lineage.trace(call, self._group, inner.rank, inner.size, self._find_route)

    def _task(self, operation: Operation, call: Call, *, is_traced: bool = True) -> _Task:
        arrays = Arrays(self._router.choice)
        if operation.launches:
            arrays.work = kinds.take_over(self._router.choice, operation.launches[0])
        if call.kind in _PLANNERS:
            agreement = self._agreement(operation, arrays)
            plan = _PLANNERS[call.kind](agreement, call)
            if fault := _capture_fault(call, arrays):
                if call.kind is not FILL_HALO:
                    raise fault
                return _Task(halos.refusal(agreement, call, fault))  # which has no meeting
            agreement.lineage = self._lineage(call) if is_traced else None
            return _Task(plan, (arrays,), agreement.lineage)
        # Each half has its own, since each is launched when its own peer is ready.
        outgoing = Arrays(self._router.choice)
        plan = self._messenger.plan(operation, call, arrays, outgoing)
        if fault := _capture_fault(call, arrays, outgoing):
            raise fault
        return _Task(plan, (arrays, outgoing), self._lineage(call) if is_traced else None)

    def _refusal(self, operation: Operation, fault: Exception) -> Plan:
        """A collective with bad arguments still meets, to tell the others."""
        if operation.kind in POINT_TO_POINT:
            error = in_context(fault, name_call(str(operation.kind), self._group))
            return Plan(lambda _: failing(Refusal(error)))
        agreement = self._agreement(operation, Arrays(self._router.choice))
        return Plan(lambda _: agreement.refuse(fault))

    def adapt(
        self, operation: Operation, fields: tuple[Any, ...], fault: BaseException | None, /
    ) -> tuple[Call | None, int, tuple[Any, ...]]:
        handled = sys.exc_info()[1]
        if fault is not None and is_interruption(fault := _true_cause(fault, handled)):
            raise fault
        call = Call(*fields)
        details = details_of(call)
        try:
            if isinstance(fault, MemoryError):  # a second try would only take as long again
                raise fault
            task = self._task(operation, call)
            task.written = versions.written_by(call, self._router.inner.rank)
            versions.bump(task.written)
        except Exception as error:
            cause = _true_cause(error, handled)
            if not isinstance(cause, Exception) or is_interruption(cause):
                raise cause from cause.__cause__
            task = _Task(self._refusal(operation, cause))
        operation.task = task
        task.enlist(operation, self._group)
        return task.plan.plain if task.is_plain else None, task.plan.origin, details

    def misfit(
        self, kind: Kind, src: int, is_object: int, dtype: Any, shape: tuple[int, ...], out: Any, /
    ) -> Exception | None:
        expected = None if out is None else Arrays(self._router.choice).describe(out)[0]
        sent = spec_of(element_of(dtype), shape)
        return misfit(kind, self._group, src, bool(is_object), sent, expected)

    def advance(self, operation: Operation, /) -> bool:
        state, task = self._state, operation.task
        if task is None and operation.is_blocking and operation.thread != get_ident():
            return False  # its arrays are read on the caller's thread, for the current stream
        # A program's first turn is not put off, since messages keep the order of their calls.
        if state.lock.locked() and task is not None and task.has_begun:
            return False
        with state.lock:
            # Before `done`: any thread may conclude one that has ended, which drops its task.
            task = operation.task
            if state.ended is not None or operation.done:
                return False
            try:
                return self._poll(operation, task)
            except BaseException as error:
                self.fail(error)
            return True

    def fail(self, error: BaseException, /) -> None:
        """Breaks the group, for a holder of its lock."""
        if is_interruption(error):
            self._state.crash(error)
            raise error
        if isinstance(error, (MemoryError, TransportFailure)):
            self._state.fail_transport(error)
        else:
            self._state.crash(error)

    def _take_over(self, operation: Operation) -> _Task:
        """For a call that the engine has read itself, and then held."""
        call = Call(*operation.call)._replace(src=ANY_SOURCE)
        # Grad mode is the thread's, and only a blocking call is still on its caller's.
        is_traced = operation.is_blocking and bool(operation.met & REQUIRES_GRAD)
        if operation.launches and not operation.is_blocking:
            call = call._replace(out=operation.result)  # which lies on the caller's stream
        try:
            task = self._task(operation, call, is_traced=is_traced)
            if operation.launches and not operation.is_blocking:
                task.works[0].take_as_marked()
            return task
        except MemoryError as error:
            if not operation.met & FAULTY or is_interruption(error):
                raise
            agreement = self._agreement(operation, Arrays(self._router.choice))
            explaining = agreement.explain(Step(BARRIER), error)
            return _Task(Plan(lambda _: explaining))

    def _poll(self, operation: Operation, task: _Task | None) -> bool:
        if task is None:
            task = operation.task = self._take_over(operation)
            task.enlist(operation, self._group)
        if task.is_over:
            return False
        if task.program is None:
            task.program = task.plan.program(operation if task.is_plain or operation.met else None)
        result = error = None
        try:
            has_moved = task.step()
            task.has_begun = True
            return has_moved
        except StopIteration as stop:
            result = task.with_history(stop.value, operation.number)
        except Refusal as refusal:
            error = refusal.error
        if any([work.seal() for work in task.works]):
            task.is_launched = task.is_over = True
            _native.land(operation, result, error)
        # An aborted peer's kernel passes garbage on. That peer said goodbye first, perhaps since
        # the last look, so this one cannot wait until it is due.
        elif not self._state.breaks_by_departure(operation):
            task.is_over = operation.end(result, error)
        return True
