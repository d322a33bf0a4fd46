"""The road that every step takes: meet, then move the data or explain the difference."""

from __future__ import annotations

from mpicoll.call import BARRIER, Kind, Label
from mpicoll.diagnosis import diagnose, report_on
from mpicoll.errors import (
    Refusal,
    in_context,
    name_call,
)
from mpicoll.step import AGREED, DIFFERENT, FAULTY, UNSIZED, Program, Step, read_note
from mpicoll.transports.interface import Meeting, Transport
from mpicoll.transports.mpi.link import Link, allgather_objects


class Agreement:
    def __init__(self, group: str, meeting: Meeting, transport: Transport, link: Link) -> None:
        self.group = group
        self.rank, self.size = link.rank, link.size
        self.transport = transport
        self._meeting = meeting
        self._link = link

    def perform(self, step: Step) -> Program[None]:
        """Raises Refusal, on every rank and with nothing written, unless all agree."""
        while (verdict := (yield from self._meeting.meet(step))) is DIFFERENT:
            reports = yield from allgather_objects(self._link.comm, report_on(step, self.rank))
            context = name_call(str(step.kind), self.group)
            if step.fault is not None:
                raise Refusal(in_context(step.fault, context))
            if error := diagnose(context, reports):
                raise Refusal(error)
            # No mismatch: the root's dtype or shape was too long to ride with its signature.
            if step.flags & UNSIZED:
                step.learn(*read_note(reports[step.root].note))
            step.posted = False
        if verdict is AGREED:
            yield from self.transport.move(step)

    def confirm(self, kind: Kind, label: Label, fault: Exception | None) -> Program[None]:
        """A step with no data, which fails on all ranks if any has a fault to report."""
        step = Step(kind, BARRIER, 0, label)
        if fault is not None:
            step.fault, step.flags = fault, FAULTY
        return self.perform(step)
