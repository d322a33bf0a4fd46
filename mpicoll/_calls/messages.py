"""Point-to-point calls, on arrays of any kind.

The engine carries and matches every message. For an array on a GPU that is only an envelope, with
its dtype and shape. The payload follows over NCCL, or on an MPI tag of its own.
"""

from __future__ import annotations

import numbers
import pickle
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays.buffers import HostBuffer, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import Origin, Spec, numpy_dtype, read_note, spec_of, write_note
from mpicoll._arrays.overlap import apart_from
from mpicoll._calls.arguments import Arrays, Input, Out
from mpicoll._calls.objects import check_pickles
from mpicoll._calls.plan import Plan
from mpicoll._engine import _native, tags
from mpicoll._engine._native import Operation
from mpicoll._engine.call import ANY_SOURCE, Call, Kind, checked_rank, checked_tag
from mpicoll._engine.inner import ENVELOPE, Messages, Program, failing
from mpicoll._gpu.routing import Router
from mpicoll.errors import MismatchError, Refusal, TransportFailure, name_call


class _Envelope(NamedTuple):
    note: bytes
    number: int  # of its payload, among those to this receiver
    asks: bool  # the sender waits to hear whether the receiver's array is on a GPU too


class Status(NamedTuple):
    """What `probe` tells of a message. An object has neither dtype nor shape."""

    src: int
    tag: int
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...] | None


def _status_of_gpu(src: int, tag: int, envelope: bytes) -> Status:
    spec, _ = read_note(pickle.loads(envelope).note)
    return Status(src, tag, numpy_dtype(spec.element), spec.shape)


def checked_seconds(timeout: Any) -> float | None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        refusal = ValueError if isinstance(timeout, numbers.Real) else TypeError
        raise refusal(f"timeout must be None or at least 0 seconds; got {timeout!r}")
    return None if timeout is None else float(timeout)


def misfit(
    kind: Kind, group: str, src: int, is_object: bool, spec: Spec, expected: Spec | None
) -> MismatchError | None:
    """The error for a message that is not what its receive asked for."""
    if is_object != (kind is Kind.RECV_OBJECT):
        sent, call = ("an object", "recv_object") if is_object else ("an array", "recv")
        problem = f"{sent}, which takes {call}"
    elif expected is not None and expected.key != spec.key:
        problem = f"{spec}, but out is {expected}. Pass an out that matches, or none"
    else:
        return None
    context = name_call(str(kind), group)
    return MismatchError(f"{context}: rank {src} sent {problem}. The message is consumed.", [src])


class Messenger:
    def __init__(self, group: str, router: Router, tag_count: int) -> None:
        self._group, self._router, self._inner = group, router, router.inner
        self._payloads_sent: Counter[int] = Counter()
        self._to_self: dict[int, HostBuffer] = {}
        self._tag_pairs = (tag_count - tags.FIRST_PAYLOAD) // 2

    def plan(self, outer: Operation, call: Call, incoming: Arrays, outgoing: Arrays) -> Plan:
        kind, size, tag = call.kind, self._inner.size, checked_tag(call.tag, call.kind)
        src = dst = out = x = None
        if kind not in (Kind.SEND, Kind.SEND_OBJECT) and call.src is not None:
            src = call.src if call.src is ANY_SOURCE else checked_rank(call.src, "src", size)
            out = incoming.out(call.out)
            if out is None and kind not in (Kind.RECV_OBJECT, Kind.PROBE):
                incoming.expect_any_kind()
        if kind is Kind.PROBE:
            probe = Call(kind, checked_seconds(call.x), src=src, tag=tag)
            return Plan(lambda _: failing(SystemError("the engine held a probe")), probe)
        if kind not in (Kind.RECV, Kind.RECV_OBJECT) and call.dst is not None:
            dst = checked_rank(call.dst, "dst", size)
            if kind is Kind.SEND_OBJECT:
                check_pickles(call.x)
            else:
                x = outgoing.read(call.x)
        if x is not None and out is not None:
            x = x._replace(buffer=apart_from(x.buffer, out.view, None))
            if outgoing.on_device and isinstance(out.view, DeviceBuffer):
                out.view.work.depend_on(x.buffer.stream)  # which may be copying out of `out`
        output, with_source = incoming.stand_in(out), bool(call.with_details)
        target = None if output is None else output.buffer
        sent = call.x if x is None else x.buffer
        plain = Call(kind, sent, target, dst=dst, src=src, tag=tag, with_details=with_source)

        def deliver(result: Any) -> Any:
            if output is None:
                return result
            return (output.deliver(), result[1]) if with_source else output.deliver()

        def receive(held: Operation | None) -> Program[Any]:
            receiving = plain._replace(x=None, dst=None, with_details=True)
            operation = held or self._inner.start(receiving, kind)
            if held is None:
                outer.receive = operation
                arrived = yield from self._inner.outcome(operation)
            if operation.envelope is not None:
                sender, contents = operation.envelope
                result = yield from self._receive(
                    kind, sender, pickle.loads(contents), out, incoming
                )
            else:
                array, sender = arrived
                result = (
                    output.deliver() if output else self._place(kind, sender, array, out, incoming)
                )
            if incoming.work is not None:
                incoming.work.seal()
            return (result, sender) if with_source else result

        def program(held: Operation | None) -> Program[Any]:
            halves = [] if src is None else [receive(held)]
            if held is None and x is not None and dst is not None:
                assert isinstance(tag, int)
                halves.append(self._send(kind, x, dst, tag, outgoing))
            if held is not None:
                halves.append(_both_halves_of(held))
            return _together(halves, src is not None)

        return Plan(program, plain, deliver, x.origin if x else Origin.NUMPY)

    def _payload_tag(self, number: int, src: int, dst: int) -> int:
        """Odd one way and even the other, as a receiver's answers travel on it too."""
        return tags.FIRST_PAYLOAD + 2 * (number % self._tag_pairs) + (dst > src)

    def _send(self, kind: Kind, x: Input, dst: int, tag: int, arrays: Arrays) -> Program[None]:
        inner, sending = self._inner, Call(Kind.SEND, x.buffer, dst=dst, tag=tag)
        if arrays.work is None:
            yield from inner.outcome(inner.start(sending, kind, x.origin))
            return
        self._payloads_sent[dst] += 1
        number, payload = self._payloads_sent[dst], as_bytes(x.buffer)
        note = write_note(spec_of(x.element, x.shape), x.origin)
        envelope = _Envelope(note, number, dst != inner.rank and len(payload) > 0)
        sending = sending._replace(x=np.frombuffer(pickle.dumps(envelope), np.uint8))
        yield from inner.outcome(inner.start(sending, kind, ENVELOPE))
        if dst == inner.rank:
            fetched = np.empty(len(payload), np.uint8)
            yield from self._router.staged(arrays.work).copy_own(fetched, payload)
            self._to_self[number] = fetched
        else:
            tag = self._payload_tag(number, inner.rank, dst)
            between_gpus = envelope.asks and (yield from inner.receive_object(dst, tag))
            yield from self._carry([(dst, payload)], (), arrays, number, tag, between_gpus)
        arrays.work.seal()

    def _carry(
        self,
        sends: Messages,
        receives: Messages,
        arrays: Arrays,
        number: int,
        tag: int,
        between_gpus: bool,
    ) -> Program[None]:
        if between_gpus:
            assert arrays.work is not None
            ((peer, _),) = (*sends, *receives)
            if nccl := (yield from self._router.for_message(arrays.work, peer, tag)):
                yield from nccl.exchange(sends, receives)
                return
        staged = self._router.staged(arrays.work if arrays.on_device else None)
        yield from staged.exchange(sends, receives, tag=tag)
        # Its number vouches for the payload. A sender that gave up may have reused its buffer
        # while MPI could still read it; and tags come round again.
        voucher = np.array([number], np.int64)
        yield from self._inner.trade(
            [(peer, voucher) for peer, _ in sends], [(peer, voucher) for peer, _ in receives], tag
        )
        if voucher[0] != number:
            raise TransportFailure(
                f"more than {self._tag_pairs} large messages overtook one from the same rank. "
                "Receive them nearer to the order in which they were sent"
            )

    def _receive(
        self, kind: Kind, src: int, envelope: _Envelope, out: Out | None, arrays: Arrays
    ) -> Program[Any]:
        inner, number = self._inner, envelope.number
        spec, origin = read_note(envelope.note)
        if problem := misfit(kind, self._group, src, False, spec, out and out.spec):
            # It is consumed all the same, so that its sender can finish.
            out, origin, arrays = None, Origin.NUMPY, Arrays(self._router.choice)
        output = arrays.output(out, origin, spec.element, spec.shape)
        payload, tag = as_bytes(output.buffer), self._payload_tag(number, src, inner.rank)
        if envelope.asks:
            yield from inner.send_object(arrays.on_device, src, tag)
        if src != inner.rank:
            between_gpus = envelope.asks and arrays.on_device
            yield from self._carry((), [(src, payload)], arrays, number, tag, between_gpus)
        else:
            while number not in self._to_self:
                yield False
            staged = self._router.staged(arrays.work if arrays.on_device else None)
            staged.copy(payload, self._to_self.pop(number))
        if problem:
            raise Refusal(problem)
        return output.deliver()

    def _place(self, kind: Kind, src: int, array: Any, out: Out | None, arrays: Arrays) -> Any:
        """Copies what came from a host into an `out` on the GPU, if there is one."""
        if out is None:
            return array
        arrived = Arrays(self._router.choice).read(array)
        spec = spec_of(arrived.element, arrived.shape)
        if problem := misfit(kind, self._group, src, False, spec, out.spec):
            raise Refusal(problem)
        output = arrays.output(out, arrived.origin, spec.element, spec.shape)
        self._router.staged(arrays.work).copy(as_bytes(output.buffer), as_bytes(arrived.buffer))
        return output.deliver()


def _both_halves_of(held: Operation) -> Program[None]:
    while not all(finished for *_, finished in held.transfers):
        yield False


def _together(programs: list[Program[Any]], first_has_result: bool) -> Program[Any]:
    """Runs the halves of a sendrecv side by side. A refusal waits for the other half to end."""
    pending, result, refusal = list(programs), None, None
    try:
        while pending:
            moved = False
            for program in list(pending):
                try:
                    moved |= next(program)
                except StopIteration as stop:
                    pending.remove(program)
                    if first_has_result and program is programs[0]:
                        result = stop.value
                except Refusal as error:
                    pending.remove(program)
                    refusal = error
            if pending:
                yield moved
    finally:
        for program in pending:
            program.close()
    if refusal is not None:
        raise refusal
    return result


_native.install(status_type=Status, status_of_gpu=_status_of_gpu)
