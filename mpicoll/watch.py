"""Decides when a pending operation can no longer finish, and whose fault that is."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from mpicoll.cause import Cause
from mpicoll.control import Control
from mpicoll.errors import logger, name_call, name_ranks
from mpicoll.operation import Operation, Transfer
from mpicoll.transports.interface import Meeting

# How long ranks get to say where they are. Silence is not death: a rank may be holding the GIL.
_ROLL_CALL_SECONDS = 0.75
# Low ranks ask first and the rest then keep quiet, so that a job warns once and asks once.
_STAGGER_SECONDS = 0.05

# How long a call waits before, and between, looks at the processes of this node.
_PULSE_SECONDS = 0.1

_LATE_REMEDY = (
    "Look there for a skipped call or a hang; if the work is only slow, raise group.timeout"
)


@dataclass
class _RollCall:
    number: int
    ends: float
    is_final: bool  # for the deadline, not the warning


class Watch:
    def __init__(self, group: str, control: Control, meeting: Meeting, warn_after: float) -> None:
        self._group = group
        self._control = control
        self._meeting = meeting
        self._warn_after = warn_after
        self._stagger = _STAGGER_SECONDS * math.log2(control.rank + 1)
        self._roll_call: _RollCall | None = None
        self._pulse_at = 0.0

    def vanished(self, oldest: Operation, now: float) -> set[int]:
        """The ranks that are seen to have died with no goodbye."""
        if now < max(self._pulse_at, oldest.started) + _PULSE_SECONDS:
            return set()
        self._pulse_at = now
        return self._control.roster.dead() - self._control.goodbyes.keys()

    def departure(self, operation: Operation) -> Cause | None:
        """The cause, if a rank has left or failed without doing its part of the operation."""
        goodbyes = self._control.goodbyes
        if operation.number:
            gone = [peer for peer, bye in goodbyes.items() if bye.completed < operation.number]
        else:
            gone = [peer for peer, bye in goodbyes.items() if bye.cause is not None]
            gone += (peer for t in operation.transfers for peer in self._stranding(t))
        if not gone:
            return None
        first = goodbyes[next(peer for peer in goodbyes if peer in gone)]
        if first.cause is not None:
            return first.cause
        ranks = {
            p for p in gone if goodbyes[p].cause is None and goodbyes[p].manner == first.manner
        }
        return Cause(
            f"{name_ranks(ranks)} {first.manner} without joining {operation.kind}",
            "Every rank has to make the same calls before it leaves",
            tuple(ranks),
        )

    def stranded_message(self, operations: Collection[Operation], is_waiting: bool) -> Cause | None:
        """The first departure among pending messages, once it would fail none that can finish."""
        goodbyes = self._control.goodbyes
        if not goodbyes:
            return None
        all_just_left = not any(goodbye.cause for goodbye in goodbyes.values())
        found = None
        for operation in operations:
            cause = self.departure(operation)
            awaited = [t.peer for t in operation.transfers if not t.finished]
            if cause is None and all(peer in goodbyes for peer in awaited):
                return None  # its peers did their half before they left
            # Until this rank waits, it may yet read what the others sent, or send to itself.
            if is_waiting or None not in awaited or not all_just_left:
                found = found or cause
        return found

    def _stranding(self, transfer: Transfer) -> list[int]:
        control = self._control
        if transfer.peer is not None:
            return [transfer.peer] if control.strands(transfer.peer, transfer) else []
        rank, tag, ledger = control.rank, transfer.tag, control.ledger
        sent_to_itself = ledger.sent[rank][tag] > ledger.received[rank][tag]
        if sent_to_itself or not all(control.strands(peer, transfer) for peer in control.peers):
            return []
        return control.peers

    def late_message(self, operation: Operation, now: float) -> Cause | None:
        """The cause, if a point-to-point call is past its deadline."""
        waited = now - operation.started
        expired = operation.timeout is not None and waited > operation.timeout
        if not expired and (operation.warned or waited < self._warn_after):
            return None
        awaited = [transfer.peer for transfer in operation.transfers if not transfer.finished]
        late = self._control.peers if None in awaited else [p for p in awaited if p is not None]
        if expired:
            return self._timeout(operation, set(late), "did not complete")
        self._warn(operation, set(late), waited)
        return None

    def late_collective(
        self, operation: Operation, expired: Operation | None, now: float
    ) -> Cause | None:
        """Watches the collective at the head of the queue. `expired` is any queued one that is
        past its deadline."""
        control, roll_call = self._control, self._roll_call
        if roll_call is not None and roll_call.number != operation.number:
            roll_call = self._roll_call = None
        if expired is not None:
            if behind := self._meeting.behind():
                return self._timeout(expired, behind, "did not enter or finish")
            if roll_call is None or not roll_call.is_final:
                self._ask(operation, now, is_final=True)
            elif (late := self._absent(roll_call, now)) is not None:
                return self._timeout(expired, late, "did not enter or finish")
            return None

        waited = now - operation.started
        if operation.warned or waited < self._warn_after + self._stagger:
            return None
        asker = control.lowest_asker.get(operation.number)
        if asker is not None and (roll_call is None or asker < control.rank):
            operation.warned = True
        elif roll_call is None:
            self._ask(operation, now, is_final=False)
        elif now > roll_call.ends:
            self._warn(operation, self._meeting.behind() or self._absent(roll_call, now), waited)
        return None

    def _ask(self, operation: Operation, now: float, *, is_final: bool) -> None:
        self._roll_call = _RollCall(operation.number, now + _ROLL_CALL_SECONDS, is_final)
        self._control.ask(operation.number)

    def _absent(self, roll_call: _RollCall, now: float) -> list[int] | None:
        """The ranks not known to have entered the call; None while more may answer."""
        control, number = self._control, roll_call.number
        reached = {p: a.entered for p, a in control.answers.items() if a.number == number}
        reached.update((peer, bye.completed) for peer, bye in control.goodbyes.items())
        absent = [peer for peer in control.peers if reached.get(peer, 0) < number]
        all_answered = len(reached) == control.size - 1
        return absent if now > roll_call.ends or (absent and all_answered) else None

    def _timeout(self, operation: Operation, late: Iterable[int], failing: str) -> Cause:
        ranks = tuple(late)
        limit = f"{operation.kind} within {operation.timeout:g} s"
        if ranks:
            return Cause(f"{name_ranks(ranks)} {failing} {limit}", _LATE_REMEDY, ranks, True)
        remedy = "Check the network and the order of calls across groups, or raise group.timeout"
        return Cause(f"no rank is missing, but they did not finish {limit}", remedy, (), True)

    def _warn(self, operation: Operation, late: Iterable[int] | None, waited: float) -> None:
        operation.warned = True
        limit = "no limit" if operation.timeout is None else f"a limit of {operation.timeout:g} s"
        logger.warning(
            "mpicoll: %s: rank %d has waited %.0f s for %s, and goes on waiting with %s",
            name_call(str(operation.kind), self._group),
            self._control.rank,
            waited,
            name_ranks(late) if late else "the data to arrive",
            limit,
        )
