"""Decides when a pending operation can no longer finish, and whose fault that is."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from mpicoll._clock import awake_at
from mpicoll._engine._native import Operation
from mpicoll._engine.call import POINT_TO_POINT, Kind
from mpicoll._faults import any_of
from mpicoll._faults.cause import Cause
from mpicoll._faults.control import Control, Transfer, invited_by, transfers_of
from mpicoll._faults.late_ranks import Whereabouts, at_fault, stray_face, summarise
from mpicoll._faults.send_cycles import SendCycles
from mpicoll._trace.history import name_of
from mpicoll.errors import logger, name_call, name_ranks

# How long ranks get to say where they are. Silence is not death: a rank may have no thread.
_ROLL_CALL_SECONDS = 0.75
# Low ranks ask first and the rest then keep quiet, so that a job warns once and asks once.
_STAGGER_SECONDS = 0.05
# In a large group: how long a message waits before it asks whether its peer has left.
_INQUIRY_SECONDS = 0.3

# Far longer than a polling loop takes from making a receive to dropping the one before.
_DEFERRAL_SECONDS = 0.1
_CLAIM_SECONDS = 1.0
_RECEIVES = frozenset({Kind.RECV, Kind.RECV_OBJECT, Kind.SENDRECV})

# How long a call waits before, and between, looks at the processes of this node.
_PULSE_SECONDS, _PULSE_SECONDS_PER_PROCESS = 0.1, 2e-3

_LATE_REMEDY = (
    "Look there for a skipped call or a hang; if the work is only slow, raise group.timeout"
)
_SLOW_REMEDY = "Check the network and the order of calls across groups, or raise group.timeout"


_ALONE_REMEDY = "It is the only rank, so send before you wait"


def _age(operation: Operation, now: float) -> float:
    return now - awake_at(operation.started)


def _name(operation: Operation) -> str:
    return name_of(operation.kind, operation.label)


def is_listening(operation: Operation) -> bool:
    """Whether it is a nonblocking call that has nothing left to do but receive."""
    if operation.is_blocking or operation.is_inner:
        return False
    if operation.kind is Kind.SENDRECV and (transfers := transfers_of(operation)):
        return all(transfer.finished for transfer in transfers if transfer.place >= 0)
    return operation.kind in _RECEIVES and operation.kind is not Kind.SENDRECV


def _awaited(operation: Operation) -> list[int]:
    return [transfer.peer for transfer in transfers_of(operation) if not transfer.finished]


@dataclass
class _RollCall:
    operation: Operation
    number: int
    ends: float
    is_final: bool  # for the deadline, not the warning


class Watch:
    def __init__(self, group: str, control: Control, warn_after: float) -> None:
        self._group = group
        self._control = control
        self._warn_after = warn_after
        self.closing_at: float | None = None  # from when it waits for all that is pending
        self._cycles = SendCycles(group, control)
        self._stranded: dict[Operation, int] = {}  # listeners, with their asks when that was seen
        self._stagger = _STAGGER_SECONDS * math.log2(control.rank + 1)
        self._roll_call: _RollCall | None = None
        self._message_roll_call: _RollCall | None = None
        self._pulse = max(_PULSE_SECONDS, _PULSE_SECONDS_PER_PROCESS * len(control.roster.on_node))
        self._pulse_at = self._blame_at = 0.0
        self._missed_at: dict[int, float] = {}

    def vanished(self, oldest: Operation, now: float) -> set[int]:
        """The ranks that are seen to have died with no goodbye."""
        since = 0 if oldest.has_limit else awake_at(oldest.started)  # a loop of probes is one wait
        if now < max(self._pulse_at, since) + self._pulse:
            return set()
        self._pulse_at = now
        control = self._control
        dead = control.roster.dead() - control.goodbyes.keys()
        if control.news.is_loud:
            return dead
        # It may have said one to its neighbours alone.
        control.inquire(dead, of_witnesses=True)
        return {
            rank
            for rank in dead
            if rank in control.news.neighbours
            or now > self._missed_at.setdefault(rank, now) + _ROLL_CALL_SECONDS
        }

    def doom(self, pending: list[Operation], now: float) -> Cause | None:
        """The cause, if some pending operation can no longer finish. Warns of long waits."""
        messages = [operation for operation in pending if operation.kind in POINT_TO_POINT]
        self._inquire(messages, now)
        self._claim_overdue(pending, now)
        cause = self._stranded_message(messages)
        cause = cause or stray_face(self._control.engine, self._control.informant)
        cause = cause or self._cycles.find(messages, now, self.closing_at is not None)
        for operation in messages:
            cause = cause or self._late_message(operation, messages, now)
        if cause is None and (head := pending[0]).number:
            overdue = (o for o in pending if o.number and o.timeout and _age(o, now) > o.timeout)
            if cause := self.departure(head):
                return cause if self._knows_who_left(now) else None
            cause = self._late_collective(head, next(overdue, None), now)
        return cause

    def _waited(self, operation: Operation, now: float) -> float:
        """What counts against its deadline."""
        if not is_listening(operation):
            return _age(operation, now)
        before, since = operation.waits
        if not since and (wait := any_of.wait_with(operation)):
            before, since = 0, wait.since
        since = awake_at(since) if since else self.closing_at or now
        return before + now - since

    def _claim_overdue(self, pending: list[Operation], now: float) -> None:
        """A sender may be waiting for a receive that was deferred, or has a GPU's envelope."""
        is_stuck = any(o.is_blocking and _age(o, now) > _CLAIM_SECONDS for o in pending)
        for operation in pending:
            is_receive = operation.kind in _RECEIVES and not operation.is_inner
            if is_receive and _age(operation, now) > _DEFERRAL_SECONDS:
                has_lapsed = is_stuck and operation.has_lapsed
                operation.insist(has_lapsed and bool((operation.receive or operation).envelope))

    def _inquire(self, messages: list[Operation], now: float) -> None:
        control = self._control
        if control.news.is_loud:
            return
        slow = [o for o in messages if not o.is_inner and _age(o, now) > _INQUIRY_SECONDS]
        inner = [o for o in messages if o.is_inner and slow]
        awaited = {peer for operation in (*slow, *inner) for peer in _awaited(operation)}
        if -1 in awaited and control.goodbyes.keys() >= set(control.news.neighbours):
            control.inquire(control.peers)
        if awaited := awaited - {-1}:
            # A rank that has sent this one a message tells it unasked.
            senders = {peer for peer, _, _, received in control.engine.ledger() if received}
            control.inquire(awaited - senders, of_witnesses=True)

    def _knows_who_left(self, now: float) -> bool:
        """In a large group it has heard of a few, and all of them are to blame."""
        control = self._control
        if not control.news.is_loud and not self._blame_at:
            control.inquire(control.peers)
            self._blame_at = now + _ROLL_CALL_SECONDS
        return control.news.is_loud or now > self._blame_at or not control.present

    def departure(self, operation: Operation) -> Cause | None:
        """The cause, if a rank has left or failed without doing its part of the operation."""
        goodbyes = self._control.goodbyes
        if operation.number:
            gone = [peer for peer, bye in goodbyes.items() if bye.completed < operation.number]
            if operation.kind is Kind.FILL_HALO:  # a rank may fail while it is calls ahead
                gone += [peer for peer, bye in goodbyes.items() if bye.cause is not None]
        else:
            gone = [peer for peer, bye in goodbyes.items() if bye.cause is not None]
            # Twice, as another thread may match a receive between the look at it and the count.
            gone += goodbyes and self._stranders(operation) and self._stranders(operation)
        if not gone:
            return None
        first = goodbyes[next(filter(set(gone).__contains__, goodbyes))]
        if first.cause is not None:
            return first.cause
        ranks = {
            p for p in gone if goodbyes[p].cause is None and goodbyes[p].manner == first.manner
        }
        for cause in filter(None, (goodbyes[peer].cause for peer in gone)):
            if ranks < set(cause.ranks):  # that rank has heard from more of them
                return cause
        return Cause(
            f"{name_ranks(ranks)} {first.manner} without joining {_name(operation)}",
            "Every rank has to make the same calls before it leaves",
            tuple(ranks),
        )

    def _stranded_message(self, operations: Collection[Operation]) -> Cause | None:
        """The first departure among pending messages, once it would fail none that can finish."""
        goodbyes = self._control.goodbyes
        if not goodbyes:
            return None
        all_just_left = not any(goodbye.cause for goodbye in goodbyes.values())
        found, owners = None, {o.receive: o for o in operations if o.receive is not None}
        for operation in operations:
            cause = self.departure(operation)
            awaited = _awaited(operation)
            if cause is None and awaited and all(peer in goodbyes for peer in awaited):
                return None  # its peers did their half before they left
            if cause and (not all_just_left or self._is_wanted(owners.get(operation, operation))):
                found = found or cause
        return found

    def _is_wanted(self, operation: Operation) -> bool:
        """A listener whose senders have left fails only if the program still asks for it."""
        if not is_listening(operation) or operation.waits[1]:
            return not operation.has_limit
        if wait := any_of.wait_with(operation):
            return wait.is_hopeless_without(operation)
        # One for any source may yet get a message from this rank itself.
        if operation.is_followed and -1 not in _awaited(operation):
            return True
        return self._stranded.setdefault(operation, operation.asks) != operation.asks

    def _stranders(self, operation: Operation) -> list[int]:
        return [peer for transfer in transfers_of(operation) for peer in self._stranding(transfer)]

    def _stranding(self, transfer: Transfer) -> list[int]:
        control = self._control
        if transfer.peer >= 0:
            return [transfer.peer] if control.strands(transfer.peer, transfer) else []
        is_stranded = all(control.strands(peer, transfer) for peer in control.peers)
        return control.peers if is_stranded and not control.has_sent_to_itself(transfer) else []

    def _late_message(
        self, operation: Operation, messages: list[Operation], now: float
    ) -> Cause | None:
        """The cause, if a point-to-point call is past its deadline."""
        waited = self._waited(operation, now)
        expired = operation.timeout is not None and waited > operation.timeout
        if not expired and (operation.warned or waited < self._warn_after):
            return None
        # What Python runs waits in its inner operations.
        awaited = _awaited(operation) or [p for o in messages if o.is_inner for p in _awaited(o)]
        late = (self._control.peers or [0]) if -1 in awaited else awaited
        invited = invited_by(operation)
        if not expired and not invited:
            self._warn(operation, set(late), waited)
            return None
        roll_call = self._message_roll_call
        asker = roll_call and roll_call.operation
        if roll_call is None or not asker or asker.done:
            self._message_roll_call = self._ask(operation, now, is_final=expired)
        elif asker is operation and self._is_over(roll_call, now):
            there = {p for p, a in self._control.answers[0].items() if a.joining == hash(invited)}
            absent = set(invited) - there - {self._control.rank} or set(late)
            if roll_call.is_final:
                return self._timeout(operation, roll_call, absent, "did not complete")
            self._warn(operation, absent, waited)
            self._message_roll_call = None
        return None

    def _late_collective(
        self, operation: Operation, expired: Operation | None, now: float
    ) -> Cause | None:
        """Watches the collective at the head of the queue. `expired` is any queued one that is
        past its deadline."""
        control, roll_call = self._control, self._roll_call
        if roll_call is not None and roll_call.operation is not operation:
            roll_call = self._roll_call = None
        if expired is not None:
            if roll_call is None or not roll_call.is_final:
                self._roll_call = self._ask(operation, now, is_final=True)
            elif self._is_over(roll_call, now):
                late = self._late(roll_call)
                if late or now > roll_call.ends:
                    return self._timeout(expired, roll_call, late, "did not enter or finish")
            return None

        waited = _age(operation, now)
        if operation.warned or waited < self._warn_after + self._stagger:
            return None
        asker = control.lowest_asker.get(operation.number)
        if asker is not None and (roll_call is None or asker < control.rank):
            operation.warned = True
        elif roll_call is None:
            self._roll_call = self._ask(operation, now, is_final=False)
        elif now > roll_call.ends:
            late = self._late(roll_call)
            self._warn(operation, late, waited, self._details(roll_call, late))
        return None

    def _ask(self, operation: Operation, now: float, *, is_final: bool) -> _RollCall:
        self._control.ask(operation.number)
        return _RollCall(operation, operation.number, now + _ROLL_CALL_SECONDS, is_final)

    def _is_over(self, roll_call: _RollCall, now: float) -> bool:
        answers = self._control.answers[roll_call.number]
        return now > roll_call.ends or self._control.present <= {
            p for p, a in answers.items() if not a.is_bare
        }

    def _late(self, roll_call: _RollCall) -> list[int]:
        """The ranks that are seen to be behind, or else not known to have entered the call."""
        control, number = self._control, roll_call.number
        reached = {peer: answer.entered for peer, answer in control.answers[number].items()}
        reached.update((peer, bye.completed) for peer, bye in control.goodbyes.items())
        behind = list(filter(control.engine.is_behind, control.peers))
        late = behind or [p for p in control.peers if reached.get(p, 0) < number]
        return at_fault(late, {p: a.whereabouts for p, a in control.answers[number].items()})

    def _details(self, roll_call: _RollCall, late: Collection[int]) -> str:
        control = self._control
        said: dict[int, Whereabouts | None] = dict.fromkeys(control.present)
        for peer, answer in control.answers[roll_call.number].items():
            said[peer] = answer.whereabouts
        said[control.rank] = control.informant.tell(is_late=False)
        return summarise(said, set(late))

    def _timeout(
        self, operation: Operation, roll_call: _RollCall, late: Collection[int], failing: str
    ) -> Cause:
        limit = f"{_name(operation)} within {operation.timeout:g} s"
        text, remedy = f"{name_ranks(late)} {failing} {limit}", _LATE_REMEDY
        if not self._control.peers:
            remedy = _ALONE_REMEDY
        elif not late:
            text, remedy = f"no rank is missing, but they did not finish {limit}", _SLOW_REMEDY
        return Cause(text, remedy, tuple(late), True, details=self._details(roll_call, late))

    def _warn(
        self, operation: Operation, late: Collection[int], waited: float, details: str = ""
    ) -> None:
        operation.warned = True
        limit = "no limit" if operation.timeout is None else f"a limit of {operation.timeout:g} s"
        logger.warning(
            "mpicoll: %s: rank %d has waited %.0f s for %s, and goes on waiting with %s%s",
            name_call(_name(operation), self._group),
            self._control.rank,
            waited,
            name_ranks(late) if late else "the data to arrive",
            limit,
            details,
        )
