"""A repeated blocking call on contiguous CuPy arrays, with as little Python as it can have.

With nothing else in flight it launches on the caller's own stream, which needs no events.
"""

from __future__ import annotations

from time import monotonic
from typing import Any, NamedTuple

from mpicoll.agreement import Agreement
from mpicoll.arrays import Arrays
from mpicoll.call import Call, Kind, Label
from mpicoll.calls import fixed
from mpicoll.errors import Refusal, TransportFailure
from mpicoll.gpu import order
from mpicoll.gpu.kinds import CUPY
from mpicoll.gpu.work import DeviceWork, landed
from mpicoll.progress import busy_runners, is_from_signal_handler
from mpicoll.routing import Router
from mpicoll.schedule import Schedule
from mpicoll.step import AGREED, DEVICE, Program, Step, Verdict
from mpicoll.transports.interface import BlockingCall
from mpicoll.transports.nccl import watchdog
from mpicoll.transports.nccl.connection import Connection, failure
from mpicoll.transports.nccl.native import native_call

_MOST_REMEMBERED = 1024
_POLLS_BETWEEN_CHECKS = 64
_NOT_READY = 600  # cudaErrorNotReady
_PER_THREAD_STREAM = 2


class _Plan(NamedTuple):
    step: Step  # the signature alone
    name: str
    method: str
    arguments: tuple[int, ...]
    source_bytes: int
    target_bytes: int


class GpuShortcut:
    def __init__(
        self, agreement: Agreement, router: Router, schedule: Schedule, general: BlockingCall
    ) -> None:
        self.label = Label.of("")
        self._agreement, self._router, self._schedule = agreement, router, schedule
        self._general = general
        self._plans: dict[object, _Plan | None] = {}

    def call(self, kind: Kind, x: Any, out: Any, op: Any, root: Any) -> Any:
        connection = self._router.connection
        if connection is None or busy_runners:
            return self._general(kind, x, out, op, root)
        gpu = connection.gpu
        array_type = gpu.cupy.ndarray
        if not (
            type(x) is array_type
            and type(out) is array_type
            and (op is None or type(op) is str)
            and type(root) is int
        ):
            return self._general(kind, x, out, op, root)
        key = (kind, op, root, x.dtype, x.shape, x.strides)
        key += (None,) if out is x else (out.dtype, out.shape, out.strides)  # type: ignore[assignment]
        try:
            plan = self._plans[key]
        except KeyError:
            plan = self._learn(key, Call(kind, x, out, op, root), connection)
        source, target = x.data, out.data
        stream = gpu.cupy.cuda.get_current_stream(gpu.index)
        handle, start, end = stream.ptr, source.ptr, target.ptr
        if (
            plan is None
            or not source.device_id == target.device_id == gpu.runtime.getDevice() == gpu.index
            or (start | end) & 15
            or not (
                start + plan.source_bytes <= end
                or end + plan.target_bytes <= start
                or (start == end and plan.source_bytes == plan.target_bytes)
            )
            or handle == _PER_THREAD_STREAM
            or (handle and gpu.runtime.streamIsCapturing(handle))
        ):
            return self._general(kind, x, out, op, root)
        call = (kind, x, out, op, root)
        if not order.join_if_empty(self):
            return self._general(*call)
        try:
            self._schedule.run_collective(
                kind, self._run(connection, plan, call, start, end, stream), 0
            )
        finally:
            order.leave(self)
        return out

    def _learn(self, key: object, call: Call, connection: Connection) -> _Plan | None:
        """None unless the call is one of NCCL's own, with a result, straight on these arrays."""
        plan, agreement = None, self._agreement
        if call.x.flags.c_contiguous and call.out.flags.c_contiguous:
            try:
                arrays = Arrays(self._router.choice)
                step = fixed.prepare(call, agreement.rank, agreement.size, self.label, arrays)
            except Exception as fault:
                if is_from_signal_handler(fault):
                    raise
                return None  # the general path meets the same fault, and tells the other ranks
            native = native_call(connection.nccl, step)
            if native is not None and step.block and step.target is not None:
                step.source = step.target = step.output = step.arrays = None
                name = f"{call.kind} on group {agreement.group!r}"
                plan = _Plan(step, name, *native, call.x.nbytes, call.out.nbytes)
        if len(self._plans) >= _MOST_REMEMBERED:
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
            while status := gpu.query(handle):
                if status != _NOT_READY:
                    raise TransportFailure(f"CUDA reports error {status} on the stream")
                polls += 1
                if polls % _POLLS_BETWEEN_CHECKS == 0:
                    connection.check()
                yield False
            connection.check()
        except BaseException:
            connection.abort()
            work = DeviceWork(self._router.choice)
            work.held, work.stream = [call, stream], handle
            work.drain()
            raise

    def _take_the_long_road(
        self, call: Call, verdict: Verdict, met: int, stream: Any, deadline: float | None
    ) -> Program[None]:
        """Some rank differs, passed no array, or passed a host array."""
        agreement, arrays = self._agreement, Arrays(self._router.choice)
        work = arrays.device_work()
        work.streams_of[CUPY], work.turn = (stream, stream.ptr), self
        work.call, work.deadline = f"{call.kind} on group {agreement.group!r}", deadline
        try:
            step = fixed.prepare(call, agreement.rank, agreement.size, self.label, arrays)
            step.met = met
            yield from agreement.perform(step, verdict)
            yield from landed([work])
        except Refusal:
            raise
        except BaseException:
            self._router.abort()
            work.drain()
            raise
