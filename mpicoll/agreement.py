"""The road that every step takes: meet, then move the data or explain the difference."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpicoll._calls.arguments import Arrays
from mpicoll._engine.call import BARRIER, Kind, Label
from mpicoll._faults.diagnosis import diagnose, report_on
from mpicoll._gpu import order
from mpicoll.errors import Refusal, in_context, name_call
from mpicoll.step import DEVICE, DIFFERENT, DONE, FAULTY, UNSIZED, Program, Step, Verdict, read_note
from mpicoll.transports.interface import Meeting, Transport

if TYPE_CHECKING:  # it starts MPI, and Dummy runs the calls without
    from mpicoll._gpu.routing import Router


class Agreement:
    def __init__(self, group: str, meeting: Meeting, router: Router) -> None:
        self.group = group
        self.rank, self.size = router.host.rank, router.host.size
        self.meeting = meeting
        self.router = router

    def perform(self, step: Step, verdict: Verdict | None = None) -> Program[Transport]:
        """Raises Refusal, on every rank and with nothing written, unless all agree.

        Returns the transport for the call's arrays. With a `verdict`, the ranks have met already.
        """
        while True:
            if verdict is None:
                if step.flags & DEVICE:
                    yield from self.take_turn(step.arrays)
                verdict = yield from self.meeting.meet(step)
            if verdict is DONE:
                return self.router.host
            if verdict is DIFFERENT:
                yield from self._explain(step)
            elif step.met & (DEVICE | UNSIZED) != DEVICE | UNSIZED:
                break
            # Ranks that passed no array have now made one, and have yet to say where it is.
            verdict, step.posted = None, False

        transport: Transport = self.router.host
        if step.met & DEVICE:
            transport = yield from self.router.for_collective(step.arrays, step.met)
        if step.block:
            yield from transport.move(step)
        return transport

    @staticmethod
    def take_turn(arrays: Arrays | None) -> Program[None]:
        assert arrays is not None and arrays.work is not None
        while not order.is_first(arrays.work.turn):
            yield False

    def _explain(self, step: Step) -> Program[None]:
        reports = yield from self.router.host.link.allgather_objects(report_on(step, self.rank))
        context = name_call(str(step.kind), self.group)
        if step.fault is not None:
            raise Refusal(in_context(step.fault, context))
        if error := diagnose(context, reports):
            raise Refusal(error)
        # No mismatch: the root's dtype or shape was too long to ride with its signature.
        if step.flags & UNSIZED:
            step.learn(*read_note(reports[step.root].note))

    def refuse(self, kind: Kind, label: Label, fault: Exception) -> Program[Transport]:
        """A step that tells all ranks of this one's bad argument, and so never returns."""
        step = Step(kind, BARRIER, 0, label)
        step.fault, step.flags = fault, FAULTY
        return self.perform(step)
