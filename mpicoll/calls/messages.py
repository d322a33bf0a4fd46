"""Point-to-point calls.

A message is a header on the user's tag, so that MPI's matching keeps the order. A small payload
rides in it. A large one follows on a tag of its own, which the header names, and then an
empty message. That vouches for the payload: a sender that gave up may have reused its buffer while
MPI could still read it.
"""

from __future__ import annotations

import struct
from collections import Counter
from typing import Any

import numpy as np
from mpi4py import MPI

from mpicoll import arrays
from mpicoll.arrays import Buffer, Input, as_bytes
from mpicoll.call import ANY_SOURCE, Call, Kind, checked_rank, checked_tag
from mpicoll.calls.objects import pickled, unpickled
from mpicoll.control import Ledger
from mpicoll.dtypes import Spec, spec_of
from mpicoll.errors import MismatchError, Refusal, name_call
from mpicoll.operation import Transfer
from mpicoll.overlap import apart_from
from mpicoll.step import Program, read_note, write_note
from mpicoll.transports.mpi.link import FIRST_PAYLOAD_TAG, Link
from mpicoll.transports.mpi.transport import MpiTransport

# The payload's tag (0 if it rides along), the length of the note, and whether it is a pickle.
_HEADER = struct.Struct("<iI?7x")
ENVELOPE_BYTES = 4096
_OBJECTS = frozenset({Kind.SEND_OBJECT, Kind.RECV_OBJECT})


class Messenger:
    def __init__(self, group: str, link: Link, transport: MpiTransport, ledger: Ledger) -> None:
        self._group = group
        self._link = link
        self._transport = transport
        self._ledger = ledger
        self._payloads_sent: Counter[int] = Counter()
        self._payload_tags = int(MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) - FIRST_PAYLOAD_TAG

    def start(self, call: Call) -> tuple[Program[Any], list[Transfer]]:
        kind, size, tag = call.kind, self._link.size, checked_tag(call.tag)
        both = kind is Kind.SENDRECV
        programs: list[Program[Any]] = []
        transfers = []
        out = None
        if kind in (Kind.RECV, Kind.RECV_OBJECT) or (both and call.src is not None):
            src = None if call.src is ANY_SOURCE else checked_rank(call.src, "src", size)
            out = None if call.out is None else arrays.writable(call.out)
            expected = None if out is None else arrays.describe(out, "out")[0]
            transfers.append(Transfer(src, tag))
            programs.append(self._receive(call, expected, transfers[-1]))
        receives = bool(programs)
        if kind in (Kind.SEND, Kind.SEND_OBJECT) or (both and call.dst is not None):
            dst = checked_rank(call.dst, "dst", size)
            x = arrays.read(pickled(call.x) if kind in _OBJECTS else call.x)
            if out is not None:
                x.buffer = apart_from(x.buffer, out, None)
            transfers.append(Transfer(dst, tag))
            programs.append(self._send(x, dst, kind in _OBJECTS, transfers[-1]))
        if len(programs) == 1:
            return programs[0], transfers
        return _together(programs, receives), transfers

    def _send(self, x: Input, dst: int, is_object: bool, transfer: Transfer) -> Program[None]:
        transfer.index = self._ledger.sent[dst][transfer.tag]
        self._ledger.sent[dst][transfer.tag] += 1
        note = write_note(spec_of(x.element, x.shape), x.origin)
        payload, room = as_bytes(x.buffer), ENVELOPE_BYTES - _HEADER.size
        if len(note) + payload.size <= room:
            envelope = _HEADER.pack(0, len(note), is_object) + note + payload.tobytes()
            yield from self._link.trade([(dst, envelope)], (), transfer.tag)
        else:
            tag = FIRST_PAYLOAD_TAG + self._payloads_sent[dst] % self._payload_tags
            self._payloads_sent[dst] += 1
            envelope = _HEADER.pack(tag, len(note), is_object) + note[:room]
            yield from self._link.trade([(dst, envelope)], (), transfer.tag)
            if len(note) > room:
                yield from self._link.trade([(dst, note[room:])], (), tag)
            yield from self._transport.exchange([(dst, payload)], (), tag=tag)
            yield from self._link.trade([(dst, b"")], (), tag)
        transfer.finished = True

    def _receive(self, call: Call, expected: Spec | None, transfer: Transfer) -> Program[Any]:
        envelope, statuses = np.empty(ENVELOPE_BYTES, np.uint8), [MPI.Status()]
        wanted = MPI.ANY_SOURCE if transfer.peer is None else transfer.peer
        yield from self._link.trade((), [(wanted, envelope)], transfer.tag, None, statuses)
        src = transfer.peer = statuses[0].Get_source()
        self._ledger.received[src][transfer.tag] += 1
        transfer.matched = True

        tag, note_bytes, is_object = _HEADER.unpack_from(envelope.data)
        body = envelope[_HEADER.size :]
        note = body[:note_bytes].tobytes()
        if len(note) < note_bytes:
            rest = np.empty(note_bytes - len(note), np.uint8)
            yield from self._link.trade((), [(src, rest)], tag)
            note += rest.tobytes()
        spec, origin = read_note(note)

        problem = _mismatch(call.kind in _OBJECTS, is_object, expected, spec)
        # A message that does not fit is consumed all the same, so that its sender can finish.
        output = arrays.output(None if problem else call.out, origin, spec.element, spec.shape)
        payload: Buffer = as_bytes(output.buffer)
        if tag:
            yield from self._transport.exchange((), [(src, payload)], tag=tag)
            yield from self._link.trade((), [(src, payload[:0])], tag)
        else:
            payload[:] = body[note_bytes : note_bytes + payload.size]
        transfer.finished = True
        if problem:
            context = name_call(str(call.kind), self._group)
            message = f"{context}: rank {src} sent {problem}. The message is consumed."
            raise Refusal(MismatchError(message, [src]))
        result = unpickled(payload) if is_object else output.deliver()
        return (result, src) if call.with_details else result


def _mismatch(wants_object: bool, is_object: bool, expected: Spec | None, spec: Spec) -> str | None:
    if is_object != wants_object:
        sent, call = ("an object", "recv_object") if is_object else ("an array", "recv")
        return f"{sent}, which takes {call}"
    if expected is not None and expected.key != spec.key:
        return f"{spec}, but out is {expected}. Pass an out that matches, or none"
    return None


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
