"""A repeated blocking fused call on contiguous host arrays, spared the schedule's queue.

On one node the native channel runs all of its steps, and hands back one that does not end promptly.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from mpicoll._calls import containers
from mpicoll._calls.arguments import Arrays
from mpicoll._calls.many import FusedCall
from mpicoll._calls.plans import Known, Plan, Plans
from mpicoll._engine.call import Call, Label
from mpicoll._engine.progress import is_from_signal_handler
from mpicoll.agreement import Agreement
from mpicoll.operation import Operation
from mpicoll.schedule import Schedule
from mpicoll.step import Program


def _script(plan: Plan) -> tuple[Any, ...] | None:
    """As Channel.call_many takes it. None until each step has been through the meeting once."""
    if plan.vote is None or any(bundle.spec not in plan.host_steps for bundle in plan.bundles):
        return None
    steps: list[tuple[Any, tuple[int, ...]]] = [(plan.vote.memo, ())]
    steps += [(plan.host_steps[spec].memo, indices) for indices, spec in plan.bundles]
    if any(signature is None for signature, _ in steps):
        return None
    return plan.vote.source, plan.vote.target, tuple(steps)


class ManyShortcut:
    def __init__(self, agreement: Agreement, schedule: Schedule) -> None:
        self._agreement, self._schedule = agreement, schedule
        self._channel: Any = agreement.meeting.fast_path
        self._plans: Plans | None = None

    def run(self, call: Call, label: Label) -> Any:
        """The call's result; or None, with nothing done, if it has to take the general path."""
        plans = self._plans = self._plans or Plans.of(self._agreement)
        try:
            known = plans.recall(call)
        except Exception as fault:
            if is_from_signal_handler(fault):
                raise
            return None  # the general path meets the same fault, and tells the other ranks
        if known is None:
            return None
        plan, batch, keys = known
        if self._channel is None:
            self._schedule.run_collective(call.kind, self._program(call, label, known), True)
        else:
            script = plan.script = plan.script or _script(plan)
            resume = partial(self._resume, call, label, known)
            if not (script and self._channel.call_many(*script, batch.table, plans.bucket, resume)):
                return None
        if call.out is not None:
            return call.out
        return containers.rebuilt(plan.listing.container, keys, batch.deliver())

    def _program(self, call: Call, label: Label, known: Known, posted: int = -1) -> Program[Any]:
        arrays = Arrays(self._agreement.router.choice)
        return FusedCall(self._agreement, call, label, arrays, known).run(posted)

    def _resume(self, call: Call, label: Label, known: Known, posted: int) -> None:
        program = self._program(call, label, known, posted)
        self._schedule.complete(Operation(call.kind, program, self._schedule), resumed=True)
