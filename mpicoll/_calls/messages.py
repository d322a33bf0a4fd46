"""Point-to-point calls.

A message is an envelope with its dtype and shape. A small payload rides in it. A large one follows
on an MPI tag of its own, which the envelope names; or, between two GPUs, over NCCL.
"""

from __future__ import annotations

import struct
from collections import Counter
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import as_bytes
from mpicoll._arrays.dtypes import Spec, spec_of
from mpicoll._arrays.overlap import apart_from
from mpicoll._calls.arguments import NUMPY, Arrays, Input, Out
from mpicoll._calls.mailbox import Mailbox
from mpicoll._calls.misfit import misfit
from mpicoll._calls.objects import pickled, unpickled
from mpicoll._engine.call import ANY_SOURCE, Call, Kind, checked_rank, checked_tag
from mpicoll._faults.control import Ledger
from mpicoll._gpu.buffers import DeviceBuffer
from mpicoll._gpu.routing import Router
from mpicoll.errors import Refusal, TransportFailure
from mpicoll.operation import Transfer
from mpicoll.step import Program, read_note, write_note
from mpicoll.transports.interface import Messages
from mpicoll.transports.mpi.link import FIRST_PAYLOAD_TAG

# The payload's number (0 if it rides along), the length of the note, whether it is a pickle, and
# whether the sender waits to hear if the receiver's array is on a GPU too.
_HEADER = struct.Struct("<qI??2x")
ENVELOPE_BYTES = 4096
_OBJECTS = frozenset({Kind.SEND_OBJECT, Kind.RECV_OBJECT})


class Messenger:
    def __init__(self, group: str, router: Router, ledger: Ledger) -> None:
        self._group = group
        self._router = router
        self._link = router.host.link
        self.mailbox = Mailbox(self._link, ledger)
        self._payloads_sent: Counter[int] = Counter()
        self._tag_pairs = (self._link.tags - FIRST_PAYLOAD_TAG) // 2

    def start(
        self, call: Call, incoming: Arrays, outgoing: Arrays
    ) -> tuple[Program[Any], list[Transfer]]:
        """Each half has its own Arrays, since each is launched when its own peer is ready."""
        kind, size, tag = call.kind, self._link.size, checked_tag(call.tag)
        both = kind is Kind.SENDRECV
        programs: list[Program[Any]] = []
        transfers = []
        out = None
        if kind in (Kind.RECV, Kind.RECV_OBJECT) or (both and call.src is not None):
            src = None if call.src is ANY_SOURCE else checked_rank(call.src, "src", size)
            out = incoming.out(call.out)
            if out is None and kind not in _OBJECTS:
                incoming.expect_any_kind()
            transfers.append(Transfer(src, tag))
            programs.append(self._receive(call, out, out and out.spec, incoming, transfers[-1]))
        receives = bool(programs)
        if kind in (Kind.SEND, Kind.SEND_OBJECT) or (both and call.dst is not None):
            dst = checked_rank(call.dst, "dst", size)
            x = outgoing.read(pickled(call.x) if kind in _OBJECTS else call.x)
            if out is not None:
                x = x._replace(buffer=apart_from(x.buffer, out.view, None))
                if outgoing.on_device and isinstance(out.view, DeviceBuffer):
                    out.view.work.depend_on(x.buffer.stream)  # which may be copying out of `out`
            transfers.append(Transfer(dst, tag))
            programs.append(self._send(x, dst, kind in _OBJECTS, outgoing, transfers[-1]))
        if len(programs) == 1:
            return programs[0], transfers
        return _together(programs, receives), transfers

    def _payload_tag(self, number: int, src: int, dst: int) -> int:
        """Odd one way and even the other, as a receiver's answers travel on it too."""
        return FIRST_PAYLOAD_TAG + 2 * (number % self._tag_pairs) + (dst > src)

    def _send(
        self, x: Input, dst: int, is_object: bool, arrays: Arrays, transfer: Transfer
    ) -> Program[None]:
        link = self._link
        note = write_note(spec_of(x.element, x.shape), x.origin)
        payload, room = as_bytes(x.buffer), ENVELOPE_BYTES - _HEADER.size
        if len(note) + len(payload) <= room and not arrays.on_device:
            envelope = _HEADER.pack(0, len(note), is_object, False) + note + payload.tobytes()
            yield from self.mailbox.send(transfer, envelope)
        else:
            self._payloads_sent[dst] += 1
            number = self._payloads_sent[dst]
            tag = self._payload_tag(number, link.rank, dst)
            asks = arrays.on_device and dst != link.rank and len(payload) > 0
            envelope = _HEADER.pack(number, len(note), is_object, asks) + note[:room]
            yield from self.mailbox.send(transfer, envelope)
            if len(note) > room:
                yield from link.trade([(dst, note[room:])], (), tag)
            between_gpus = asks and (yield from link.receive_object(dst, tag))
            yield from self._carry([(dst, payload)], (), arrays, number, tag, between_gpus)
            if arrays.work is not None:
                arrays.work.seal()
        transfer.finished = True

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
        transport = self._router.staged(arrays) if arrays.on_device else self._router.host
        yield from transport.exchange(sends, receives, tag=tag)
        # Its number vouches for the payload. A sender that gave up may have reused its buffer
        # while MPI could still read it; and tags come round again.
        voucher = np.array([number], np.int64)
        yield from self._link.trade(
            [(peer, voucher) for peer, _ in sends], [(peer, voucher) for peer, _ in receives], tag
        )
        if voucher[0] != number:
            raise TransportFailure(
                f"more than {self._tag_pairs} large messages overtook one from the same rank. "
                "Receive them nearer to the order in which they were sent"
            )

    def _receive(
        self, call: Call, out: Out | None, expected: Spec | None, arrays: Arrays, transfer: Transfer
    ) -> Program[Any]:
        link = self._link
        envelope = yield from self.mailbox.receive(transfer)
        src = transfer.peer
        assert src is not None
        number, note_bytes, is_object, is_asked = _HEADER.unpack_from(envelope)
        tag = self._payload_tag(number, src, link.rank)
        body = np.frombuffer(envelope, np.uint8, offset=_HEADER.size)
        note = body[:note_bytes].tobytes()
        if len(note) < note_bytes:
            rest = np.empty(note_bytes - len(note), np.uint8)
            yield from link.trade((), [(src, rest)], tag)
            note += rest.tobytes()
        spec, origin = read_note(note)

        if problem := misfit(call.kind, self._group, src, is_object, spec, expected):
            # It is consumed all the same, so that its sender can finish.
            out, origin = None, NUMPY
        output = arrays.output(out, origin, spec.element, spec.shape)
        payload = as_bytes(output.buffer)
        if is_asked:
            yield from link.send_object(arrays.on_device, src, tag)
        if number:
            yield from self._carry(
                (), [(src, payload)], arrays, number, tag, is_asked and arrays.on_device
            )
        elif arrays.on_device:
            self._router.staged(arrays).copy(payload, body[note_bytes : note_bytes + len(payload)])
        else:
            payload[:] = body[note_bytes : note_bytes + len(payload)]
        transfer.finished = True
        if problem:
            raise Refusal(problem)
        result = unpickled(payload) if is_object else output.deliver()
        if arrays.work is not None:
            arrays.work.seal()
        return (result, src) if call.with_details else result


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
