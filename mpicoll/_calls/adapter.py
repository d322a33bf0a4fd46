"""Takes the calls that the engine cannot read, and the operations that it holds for Python."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from mpicoll._arrays.dtypes import element_of, spec_of
from mpicoll._calls import fixed, many, membership, objects, ragged, shared
from mpicoll._calls.agreement import Agreement
from mpicoll._calls.arguments import Arrays
from mpicoll._calls.messages import Messenger, misfit
from mpicoll._calls.plan import Plan
from mpicoll._engine._native import Operation
from mpicoll._engine.call import ALLTOALL, ANY_SOURCE, POINT_TO_POINT, Call, Kind
from mpicoll._engine.inner import Program, failing
from mpicoll._engine.progress import is_interruption
from mpicoll._faults.group_state import GroupState
from mpicoll._gpu import order
from mpicoll._gpu.routing import Router
from mpicoll._gpu.work import DeviceWork, landed
from mpicoll._trace.history import details_of
from mpicoll.errors import Refusal, TransportFailure, in_context, name_call

_PLANNERS: dict[Kind, Callable[[Agreement, Call], Plan]] = {
    **{kind: fixed.plan for kind in Kind if kind <= ALLTOALL},
    **dict.fromkeys((Kind.GATHERV, Kind.ALLGATHERV), ragged.plan_gather),
    Kind.SCATTERV: ragged.plan_scatter,
    Kind.ALLTOALLV: ragged.plan_alltoall,
    **dict.fromkeys(objects.KINDS, objects.plan),
    Kind.CONNECT: fixed.plan_connect,
    **dict.fromkeys((Kind.ALLREDUCE_MANY, Kind.BROADCAST_MANY), many.plan),
    **dict.fromkeys((Kind.SPLIT, Kind.SPLIT_BY_NODE, Kind.DUP), membership.plan_split),
    Kind.DECLARE_GROUPS: membership.plan_declare,
    Kind.BROADCAST_SHARED: shared.plan_broadcast,
    Kind.ZEROS_SHARED: shared.plan_zeros,
    Kind.SUBGROUP: membership.plan_subgroup,
}


class _Task:
    """Python's part of one operation."""

    def __init__(self, plan: Plan, all_arrays: tuple[Arrays, ...] = ()) -> None:
        self.plan = plan
        self.works: list[DeviceWork] = [a.work for a in all_arrays if a.work is not None]
        self.is_plain = plan.plain is not None and not any(a.on_device for a in all_arrays)
        self.program: Program[Any] | None = None
        self.has_begun = self.is_launched = self.is_over = False

    def enlist(self, operation: Operation, group: str) -> None:
        for work in self.works:
            work.call = name_call(str(operation.kind), group)
            work.deadline = operation.timeout and operation.started + operation.timeout
            work.mark_ready()
            if operation.kind not in POINT_TO_POINT:
                order.join(work)

    def conclude(self, result: Any) -> Any:
        for work in self.works:
            order.leave(work)
        return result if self.program else self.plan.deliver(result)

    def discard(self) -> None:
        if self.program is not None:
            self.program.close()
        for work in self.works:
            work.drain()


def _landing(works: list[DeviceWork], result: Any, error: Exception | None) -> Program[Any]:
    yield from landed(works)
    if error is not None:
        raise Refusal(error)
    return result


class Adapter:
    def __init__(self, group: str, router: Router, state: GroupState, tag_count: int) -> None:
        self._group, self._router, self._state = group, router, state
        self._messenger = Messenger(group, router, tag_count)

    def _agreement(self, operation: Operation, arrays: Arrays) -> Agreement:
        return Agreement(self._group, self._state.control.roster, self._router, operation, arrays)

    def _task(self, operation: Operation, call: Call) -> _Task:
        arrays = Arrays(self._router.choice)
        if call.kind in _PLANNERS:
            agreement = self._agreement(operation, arrays)
            return _Task(_PLANNERS[call.kind](agreement, call), (arrays,))
        # Each half has its own, since each is launched when its own peer is ready.
        outgoing = Arrays(self._router.choice)
        return _Task(self._messenger.plan(call, arrays, outgoing), (arrays, outgoing))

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
        if fault is not None and is_interruption(fault):
            raise fault
        call = Call(*fields)
        details = details_of(call)
        try:
            task = self._task(operation, call)
        except Exception as error:
            if is_interruption(error):
                raise
            task = _Task(self._refusal(operation, error))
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
            except (MemoryError, TransportFailure) as failure:
                state.fail_transport(failure)
            except BaseException as error:
                state.crash(error)
                if is_interruption(error):
                    raise
            return True

    def _poll(self, operation: Operation, task: _Task | None) -> bool:
        if task is None:
            call = Call(*operation.call)._replace(src=ANY_SOURCE)
            task = operation.task = self._task(operation, call)
            task.enlist(operation, self._group)
        if task.is_over:
            return False
        if task.program is None:
            task.program = task.plan.program(operation if task.is_plain or operation.met else None)
        result = error = None
        try:
            has_moved = next(task.program)
            task.has_begun = True
            return has_moved
        except StopIteration as stop:
            result = stop.value
        except Refusal as refusal:
            error = refusal.error
        if not task.is_launched and any([work.seal() for work in task.works]):
            task.program, task.is_launched = _landing(task.works, result, error), True
            if error is None:
                operation.launch(result)
        # An aborted peer's kernel passes garbage on. That peer said goodbye first, perhaps since
        # the last look, so this one cannot wait until it is due.
        elif not self._state.breaks_by_departure(operation):
            task.is_over = operation.end(result, error)
        return True
