"""A repeated blocking call on contiguous CuPy arrays, with as little Python as it can have.

With nothing else in flight it launches on the caller's own stream, which needs no events.
"""

from __future__ import annotations

from time import monotonic
from typing import Any, NamedTuple

from mpicoll._calls import fixed
from mpicoll._calls.arguments import Arrays
from mpicoll._engine.call import Call, Kind, Label
from mpicoll._engine.progress import busy_runners
from mpicoll._gpu import order
from mpicoll._gpu.kinds import CUPY
from mpicoll._gpu.nccl import watchdog
from mpicoll._gpu.nccl.connection import Connection, failure
from mpicoll._gpu.nccl.native import native_call
from mpicoll._gpu.routing import Router
from mpicoll._gpu.work import DeviceWork, landed
from mpicoll.agreement import Agreement
from mpicoll.errors import name_call
from mpicoll.schedule import Schedule
from mpicoll.shortcut import MOST_REMEMBERED, plain_step
from mpicoll.step import AGREED, DEVICE, Program, Step, Verdict
from mpicoll.transports.interface import BlockingCall

_POLLS_BETWEEN_CHECKS = 64
_PER_THREAD_STREAM = 2
_ALIGNMENT = 15  # the low bits of an address that has to suit any dtype


class _Plan(NamedTuple):
    step: Step  # the signature alone
    name: str
    method: str
    arguments: tuple[int, ...]
    source_bytes: int
    result_shape: tuple[int, ...] | None  # None on a rank that gets no result
    target_bytes: int


class GpuShortcut:
    def __init__(
        self, agreement: Agreement, router: Router, schedule: Schedule, general: BlockingCall
    ) -> None:
        self.label = Label.of("")
        self._agreement, self._router, self._schedule = agreement, router, schedule
        self._general = general
        self._plans: dict[object, _Plan | None] = {}
        self._cut_short: list[DeviceWork] = []

    def call(self, kind: Kind, x: Any, out: Any, op: Any, root: Any) -> Any:
        connection = self._router.connection
        if connection is None or busy_runners:
            return self._general(kind, x, out, op, root)
        gpu = connection.gpu
        cupy = gpu.cupy
        if not (
            type(x) is cupy.ndarray
            and (out is None or type(out) is cupy.ndarray)
            and (op is None or type(op) is str)
            and type(root) is int
        ):
            return self._general(kind, x, out, op, root)
        of_out = out is x if out is None or out is x else (out.dtype, out.shape, out.strides)
        key = (kind, op, root, x.dtype, x.shape, x.strides, of_out)
        try:
            plan = self._plans[key]
        except KeyError:
            plan = self._learn(key, Call(kind, x, out, op, root), connection)
        stream, memory = cupy.cuda.get_current_stream(gpu.index), x.data
        handle, source = stream.ptr, memory.ptr
        if (
            plan is None
            or not memory.device_id == gpu.runtime.getDevice() == gpu.index
            or source & _ALIGNMENT
            or handle == _PER_THREAD_STREAM
            or (handle and gpu.runtime.streamIsCapturing(handle))
        ):
            return self._general(kind, x, out, op, root)

        result, target = None, source
        if plan.result_shape is not None and out is None:
            try:
                result = cupy.empty(plan.result_shape, x.dtype)
            except MemoryError:
                return self._general(kind, x, out, op, root)
            target = result.data.ptr
        elif plan.result_shape is not None:
            result, memory = out, out.data
            target = memory.ptr
            is_apart = source + plan.source_bytes <= target or target + plan.target_bytes <= source
            is_in_place = source == target and plan.source_bytes == plan.target_bytes
            if (
                not (is_apart or is_in_place)
                or target & _ALIGNMENT
                or memory.device_id != gpu.index
            ):
                return self._general(kind, x, out, op, root)

        if not order.join_if_empty(self):
            return self._general(kind, x, out, op, root)
        try:
            program = self._run(
                connection, plan, (kind, x, result, op, root), source, target, stream
            )
            # An aborted peer's kernel passes garbage on, whatever the size.
            self._schedule.run_collective(kind, program, reads_peers_memory=True)
        finally:
            # Only now, as the schedule has to say goodbye before it aborts the communicator.
            while self._cut_short:
                self._cut_short.pop().drain()
            order.leave(self)
        return result

    def _learn(self, key: object, call: Call, connection: Connection) -> _Plan | None:
        """None unless the call is one of NCCL's own, straight on these arrays."""
        plan, step = None, plain_step(self._agreement, call, self.label)
        nccl, size = connection.nccl, self._agreement.size
        if step is not None and step.block and (native := native_call(nccl, step, size)):
            result = (None, 0) if step.target is None else (step.target.shape, step.target.nbytes)
            step.source = step.target = step.output = step.arrays = None
            name = name_call(str(call.kind), self._agreement.group)
            plan = _Plan(step, name, *native, call.x.nbytes, *result)
        if len(self._plans) >= MOST_REMEMBERED:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _run(
        self, connection: Connection, plan: _Plan, call: Any, source: int, target: int, stream: Any
    ) -> Program[None]:
        step, timeout = plan.step, self._schedule.timeout
        step.label = self.label
        deadline = None if timeout is None else monotonic() + timeout
        verdict = yield from self._agreement.meeting.meet(step)
        if verdict is not AGREED or step.met != DEVICE:
            yield from self._take_the_long_road(Call(*call), verdict, step.met, stream, deadline)
            return

        gpu, handle = connection.gpu, stream.ptr
        try:
            watchdog.inside[self] = plan.name, deadline
            try:
                # NCCL makes the communicator's device current for the call, on whichever thread.
                getattr(connection.comm, plan.method)(source, target, *plan.arguments, handle)
            except connection.nccl.NcclError as error:
                raise failure(error) from error
            finally:
                del watchdog.inside[self]
            polls = 0
            while not gpu.is_idle(handle):
                polls += 1
                if polls % _POLLS_BETWEEN_CHECKS == 0:
                    connection.check()
                yield False
            connection.check()
        except BaseException:
            work = DeviceWork(self._router.choice)
            work.held, work.stream = [call, stream], handle
            self._cut_short.append(work)
            raise

    def _take_the_long_road(
        self, call: Call, verdict: Verdict, met: int, stream: Any, deadline: float | None
    ) -> Program[None]:
        """Some rank differs, passed no array, or passed a host array."""
        agreement, arrays = self._agreement, Arrays(self._router.choice)
        work = arrays.device_work()
        work.streams_of[CUPY], work.turn = (stream, stream.ptr), self
        work.call, work.deadline = name_call(str(call.kind), agreement.group), deadline
        try:
            step = fixed.prepare(call, agreement.rank, agreement.size, self.label, arrays)
            step.met = met
            yield from agreement.perform(step, verdict)
            yield from landed([work])
        except BaseException:
            self._cut_short.append(work)
            raise
