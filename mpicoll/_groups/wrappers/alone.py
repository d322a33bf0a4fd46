"""What a rank with no peers and no MPI puts under the usual calls: every transfer is a copy."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays.buffers import Buffer, HostBuffer, address, as_bytes
from mpicoll._arrays.dtypes import Spec, spec_of
from mpicoll._calls.arguments import Arrays, Origin, Out
from mpicoll._calls.misfit import misfit
from mpicoll._calls.objects import pickled, unpickled
from mpicoll._engine.call import ANY_SOURCE, Call, Kind, checked_rank, checked_tag
from mpicoll._gpu.buffers import DeviceBuffer
from mpicoll._gpu.work import DeviceWork
from mpicoll.agreement import Agreement
from mpicoll.errors import Refusal, in_context, name_call
from mpicoll.step import DEVICE, Program, Step, Verdict
from mpicoll.transports.interface import Messages, Transport


def _begin(work: DeviceWork) -> int:
    """The call's own stream, ordered after the work on its arrays so far."""
    handle = work.stream
    if handle is None:
        work.held.append(stream := work.gpu.new_stream())
        handle = int(stream.ptr)
    work.begin(handle)
    return handle


def _copy(target: Buffer, source: Buffer, work: DeviceWork | None) -> None:
    """Flat bytes. It has ended on return, whichever of them is on the GPU."""
    if type(target) is not DeviceBuffer and type(source) is not DeviceBuffer:
        target[:] = source
        return
    assert work is not None
    stream = _begin(work)
    work.copy_bytes(address(target), address(source), len(source))
    with work.gpu.current():
        work.gpu.runtime.streamSynchronize(stream)


class _Copier(Transport):
    def __init__(self, work: DeviceWork | None) -> None:
        super().__init__(0, 1)
        self._work = work

    def exchange(
        self,
        sends: Messages,
        receives: Messages,
        copy: tuple[Buffer, Buffer] | None = None,
        *,
        in_place: bool = False,
    ) -> Program[None]:
        yield from ()
        if copy is not None:
            _copy(*copy, self._work)

    def move(self, step: Step) -> Program[None]:
        """Each movement and each op leaves one rank's piece as it is."""
        target, source = (b[0] if type(b) is list else b for b in (step.target, step.source))
        own = None if target is None else (as_bytes(target), as_bytes(source))
        return self.exchange((), (), own)


class SoleAgreement(Agreement):
    def __init__(self, group: str) -> None:
        self.group, self.rank, self.size = group, 0, 1

    def perform(self, step: Step, verdict: Verdict | None = None) -> Program[Transport]:
        if step.fault is not None:
            raise Refusal(in_context(step.fault, name_call(str(step.kind), self.group)))
        step.met = step.flags
        work = step.arrays.work if step.arrays else None
        if work is not None and step.flags & DEVICE:
            _begin(work)  # the fused calls pack on it
        copier = _Copier(work)
        if step.block:
            yield from copier.move(step)
        return copier


class _Letter(NamedTuple):
    contents: HostBuffer
    spec: Spec
    origin: Origin
    is_object: bool


class Pigeonholes:
    """Messages to oneself, by tag. A send never waits."""

    def __init__(self, group: str) -> None:
        self._group = group
        self._letters: defaultdict[int, deque[_Letter]] = defaultdict(deque)

    def start(self, call: Call, incoming: Arrays, outgoing: Arrays) -> Program[Any]:
        kind, tag, out = call.kind, checked_tag(call.tag), None
        both = kind is Kind.SENDRECV
        receives = kind in (Kind.RECV, Kind.RECV_OBJECT) or (both and call.src is not None)
        if receives:
            if call.src is not ANY_SOURCE:
                checked_rank(call.src, "src", 1)
            out = incoming.out(call.out)
            if out is None and kind is not Kind.RECV_OBJECT:
                incoming.expect_any_kind()
        if kind in (Kind.SEND, Kind.SEND_OBJECT) or (both and call.dst is not None):
            checked_rank(call.dst, "dst", 1)
            is_object = kind is Kind.SEND_OBJECT
            x = outgoing.read(pickled(call.x) if is_object else call.x)
            spec = spec_of(x.element, x.shape)
            contents = np.empty(spec.nbytes, np.uint8)
            _copy(contents, as_bytes(x.buffer), outgoing.work)
            self._letters[tag].append(_Letter(contents, spec, x.origin, is_object))
        return self._receive(call, tag, out, incoming) if receives else _nothing()

    def _receive(self, call: Call, tag: int, out: Out | None, arrays: Arrays) -> Program[Any]:
        while not self._letters[tag]:
            yield False
        contents, spec, origin, is_object = self._letters[tag].popleft()
        if error := misfit(call.kind, self._group, 0, is_object, spec, out and out.spec):
            raise Refusal(error)
        if is_object:
            result = unpickled(contents)
        else:
            output = arrays.output(out, origin, spec.element, spec.shape)
            _copy(as_bytes(output.buffer), contents, arrays.work)
            result = output.deliver()
        return (result, 0) if call.with_details else result


def _nothing() -> Program[None]:
    yield from ()
