"""The meetings of a collective that Python runs, and the explanation when ranks differ."""

from __future__ import annotations

from mpicoll._arrays.dtypes import OP_CODES, read_note, write_note
from mpicoll._calls.arguments import Arrays
from mpicoll._calls.autograd import lineage
from mpicoll._engine._native import DEVICE, FAULTY, UNSIZED, Operation
from mpicoll._engine.call import BARRIER, Call, Kind
from mpicoll._engine.inner import Program
from mpicoll._engine.progress import is_interruption
from mpicoll._faults.diagnosis import diagnose, report_on
from mpicoll._faults.members import Roster
from mpicoll._gpu import capture, order
from mpicoll._gpu.routing import Router
from mpicoll._gpu.step import Step
from mpicoll._gpu.transport import Transport
from mpicoll.errors import MismatchError, Refusal, in_context, name_call

# A flag of the signature that only Python reads: this rank's input requires grad.
REQUIRES_GRAD = 1 << 15


class Agreement:
    """For one call. What it raises is a Refusal, on every rank and with nothing written."""

    def __init__(
        self, group: str, roster: Roster, router: Router, operation: Operation, arrays: Arrays
    ) -> None:
        self.roster = roster
        self.router, self.inner, self.arrays = router, router.inner, arrays
        self.rank, self.size = router.inner.rank, router.inner.size
        self.kind, self.group = operation.kind, group
        self._label, self._label_key = operation.label, operation.label_key
        self.lineage: lineage.Lineage | None = None
        self._has_met = False

    @property
    def context(self) -> str:
        return name_call(str(self.kind), self.group)

    def take_turn(self) -> Program[None]:
        while not order.is_first(self.arrays.work):
            yield False

    def meet(self, step: Step, key: int, held: Operation | None = None) -> Program[int]:
        """The flags of all ranks. With `held`, the engine has met them already."""
        flags, op = step.flags, OP_CODES[step.op] if step.op else step.axis
        if self.lineage and self.lineage.needs_peers and not self._has_met:
            flags |= REQUIRES_GRAD
        flags |= capture.flag_of(self.arrays.work)
        self._has_met = True
        if held is not None:
            met = held.met
        else:
            met = yield from self.inner.meet(self._label_key, self.kind, op, step.root, key, flags)
        if met & REQUIRES_GRAD and not met & FAULTY:
            yield from lineage.compare(self.lineage, self.inner, self.kind, step.root)
        if met & capture.CAPTURES and not met & FAULTY:
            yield from capture.compare(self.arrays.work, met, self.inner, self.context)
        return met

    def explain(self, step: Step, fault: Exception | None = None) -> Program[None]:
        """Once all ranks know that they differ. Returns only if no report shows how."""
        report = report_on(self.kind, step.spec, step.op, step.root, self._label, fault)
        report = report._replace(variant=report.variant.with_terms(step.terms))
        reports = yield from self.inner.allgather_objects(report)
        if fault is not None:
            raise Refusal(in_context(fault, self.context))
        if error := diagnose(self.context, reports):
            raise Refusal(error)

    def agree(self, step: Step, held: Operation | None = None) -> Program[int]:
        """Meets. A step without a spec then has the root's."""
        return self.agree_on(step, step.spec.key if step.spec else 0, held)

    def agree_on(self, step: Step, key: int, held: Operation | None = None) -> Program[int]:
        met = yield from self.meet(step, key, held)
        if met & FAULTY:
            lacks_memory = held is not None and held.lacks_memory
            fault = MemoryError("the result does not fit in memory") if lacks_memory else None
            yield from self.explain(step, fault)
            raise Refusal(MismatchError(f"{self.context}: ranks differ. Nothing was written."))
        if met & UNSIZED:
            note = step.spec and write_note(step.spec, step.origin)
            note = yield from self.inner.run(Call(Kind.BROADCAST_OBJECT, note, root=step.root))
            if step.spec is None:
                step.spec, step.origin = read_note(note)
        return met

    def confirm(self, flags: int) -> Program[Transport]:
        """A further meeting, once every rank has its outputs and knows where they are."""
        if flags & DEVICE:
            yield from self.take_turn()
        return (yield from self.route((yield from self.agree(Step(BARRIER, flags=flags)))))

    def route(self, met: int) -> Program[Transport]:
        return self.router.for_collective(self.arrays.work, self.arrays.on_device, met)

    def refuse(self, fault: Exception) -> Program[None]:
        """Tells all ranks of this one's bad argument, in place of its next meeting."""
        if is_interruption(fault):
            raise fault
        step = Step(BARRIER, flags=FAULTY)
        yield from self.meet(step, 0)
        yield from self.explain(step, fault)
