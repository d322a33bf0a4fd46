"""Failures that tests ask for."""

import dataclasses
import threading

from ..settings import LAUNCHER_RANK, settings
from . import SYSTEM_ERROR, Failure

TRANSFERS = ("allReduce", "reduce", "broadcast", "reduceScatter", "allGather", "send", "recv")
_ACTIONS = {
    **dict.fromkeys((*TRANSFERS, "transfer"), ("fail", "stuck", "async")),
    **dict.fromkeys(("get_unique_id", "groupEnd"), ("fail", "stuck")),
    **dict.fromkeys(("destroy", "abort"), ("stuck",)),
    "init": ("fail", "stuck", "fail_late"),
}
_armed = []


@dataclasses.dataclass
class Fault:
    call: str
    action: str
    countdown: int
    status: int


def inject(call, action="fail", *, nth=1, status=SYSTEM_ERROR, rank=None):
    """Spoil the `nth` such call from now (0: every one), in the launcher's `rank` or in any.

    `call` is a method's name, "init", or "transfer" for any call that moves data. "fail" raises
    `status` at once, so peers are left waiting; "fail_late" lets the peers' init succeed first;
    "async" accepts the call, then stalls it with an asynchronous error; "stuck" never returns.
    """
    if action not in _ACTIONS.get(call, ()):
        raise ValueError(f"cannot inject {action!r} into {call!r}; the choices are {_ACTIONS}")
    if rank in (None, LAUNCHER_RANK):
        _armed.append(Fault(call, action, nth, status))


def clear_faults():
    _armed.clear()


def strike(call):
    """Raise or block if a fault is due. Returns the status of one that acts later, else 0."""
    due = None
    for fault in list(_armed):
        if fault.call == call or (fault.call == "transfer" and call in TRANSFERS):
            if fault.countdown == 1:
                _armed.remove(fault)
            if fault.countdown <= 1:
                due = fault
            else:
                fault.countdown -= 1
    if due is None:
        return 0
    if due.action == "stuck":
        threading.Event().wait()
    if due.action == "fail":
        raise Failure(due.status)
    return due.status


def _inject_from_environment():
    for text in filter(None, settings.faults.split(";")):
        fields = dict(field.strip().split("=") for field in text.split(","))
        inject(**{name: int(value) if value.isdigit() else value for name, value in fields.items()})


_inject_from_environment()
