"""Finds ranks that wait for each other in `send`, by chasing probes (Chandy, Misra and Haas).

A rank that is stuck in a send tells its receiver. If that has no receive for the message and is
stuck too, it passes the probe on. One that comes back has gone round a cycle.
"""

from __future__ import annotations

import threading

from mpicoll._engine import progress
from mpicoll._engine._native import Operation
from mpicoll._engine.call import Kind
from mpicoll._faults.cause import Cause
from mpicoll._faults.control import Control, Probe, Transfer, transfers_of
from mpicoll.errors import logger, name_ranks

_PROBE_SECONDS = 1.0
_SENDS = frozenset({Kind.SEND, Kind.SEND_OBJECT, Kind.SENDRECV})
_REMEDY = "A large send waits for its receive, so exchange with sendrecv, or isend and then recv"


def _may_yet_receive() -> bool:
    """Another thread of the program could, or a callback."""
    threads = [t for t in threading.enumerate() if not t.name.startswith("mpicoll-")]
    return len(threads) > 1 or bool(progress.promised)


def _stuck_send(messages: list[Operation], is_closing: bool) -> Transfer | None:
    """One that was offered, and for which this rank waits with no limit of its own."""
    sends = [o for o in messages if o.kind in _SENDS and not o.is_inner]
    blocked = [o for o in sends if is_closing or o.is_blocking or o.is_blocked]
    if len(blocked) == len(sends) > 0:  # so those of GPU arrays are awaited too
        blocked += [o for o in messages if o.is_inner]
    offers = (t for o in blocked for t in transfers_of(o) if t.place >= 0 and not t.matched)
    return next(offers, None)


class SendCycles:
    def __init__(self, group: str, control: Control) -> None:
        self._group, self._control = group, control
        self._stuck: Transfer | None = None
        self._warned: Transfer | None = None
        self._probe_at = 0.0

    def find(self, messages: list[Operation], now: float, is_closing: bool) -> Cause | None:
        control, send = self._control, _stuck_send(messages, is_closing)
        probes, control.probes = control.probes, {}
        if send != self._stuck:
            self._stuck, self._probe_at = send, now + _PROBE_SECONDS
        if send is None:
            return None
        if now > self._probe_at:
            self._probe_at = now + _PROBE_SECONDS
            self._pass_on(Probe((), send, send, True), send)
        for probe in probes.values():
            if not self._is_unwanted(probe.path[-1], probe.last, messages):
                continue
            if control.rank not in probe.path:
                self._pass_on(probe, send)
            elif probe.path[0] == control.rank and probe.first == send:
                text = f"{name_ranks(probe.path)} wait for each other in send"
                if probe.is_certain:
                    return Cause(text, _REMEDY, tuple(sorted(probe.path)))
                if self._warned != send and control.rank == min(probe.path):
                    self._warned = send
                    logger.warning(
                        "mpicoll: on group %r, %s, unless another thread receives. %s",
                        *(self._group, text, _REMEDY),
                    )
        return None

    def _pass_on(self, probe: Probe, send: Transfer) -> None:
        is_certain = probe.is_certain and not _may_yet_receive()
        path = (*probe.path, self._control.rank)
        self._control.probe(send.peer, Probe(path, probe.first, send, is_certain))

    def _is_unwanted(self, sender: int, send: Transfer, messages: list[Operation]) -> bool:
        # The receives first, as another thread may match one meanwhile.
        receives = (t for o in messages for t in transfers_of(o) if t.place < 0 and not t.matched)
        if any(t.takes(send.tag) and t.peer in (sender, -1) for t in receives):
            return False
        return self._control.engine.counts(sender, send.tag)[1] <= send.place
