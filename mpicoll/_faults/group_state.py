"""Whether a group is open, closed or broken, and every way in which that changes.

The engine halts in one step, and `_settle` does the rest. A signal may cut that short, and the next
look at the group then finishes it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from threading import Lock

from mpicoll import _settings as settings
from mpicoll._clock import awake
from mpicoll._engine import _native, progress
from mpicoll._engine._native import Operation
from mpicoll._engine.call import Kind
from mpicoll._engine.inner import failure_of
from mpicoll._faults.cause import REBUILD, RECOVER, Cause
from mpicoll._faults.control import Control, transfers_of
from mpicoll._faults.watch import Watch, is_listening
from mpicoll.errors import GroupClosedError, TransportFailure, name_call, quote

EXITED = "exited"  # a manner of leaving, after which the rank only waits for the others

_POLLS_TO_CATCH_UP = 32
# MPI's error usually follows a death, which that rank's neighbours are about to announce.
_EXPLANATION_SECONDS = 0.5
# A look at all pending operations takes at most this share of the time, however many they are.
_WATCH_SHARE = 1 / 20


def _is_forsaken(operation: Operation) -> bool:
    return is_listening(operation) and operation.is_dropped


class GroupState:
    """`lock` guards everything here, and Python's programs. It is never held across a wait.

    The methods that take it are for `engine.inside`, so that no signal handler can want it too.
    """

    def __init__(self, group: str, control: Control, abort_transports: Callable[[], None]) -> None:
        self.group, self.control, self.engine = group, control, control.engine
        self.lock = Lock()
        self.is_forgiven = False  # broken, but all ranks have met again since
        self.abort_transports = abort_transports
        self._lacks_memory = False  # that is why it broke
        self._watch = Watch(group, control, settings.warn_after())
        self._cause: Cause | None = None
        self._manner = ""  # in which this rank left, if the group did not break
        self._is_settled = False
        self._first_vetoed = math.inf  # collective that ended, but had to fail after all
        self._watch_at = self._failed_at = 0.0

    @property
    def timeout(self) -> float | None:
        return self.engine.timeout or None

    @property
    def cause(self) -> Cause | None:
        """Why the group broke."""
        if (error := self.engine.interruption) is not None:
            self._cause = self._cause or self._cut_short(error)
            self.engine.interruption = None
        return self._cause

    @property
    def ended(self) -> str | None:
        """Why it takes no more calls."""
        if not self.engine.is_halted:
            return None
        if self.engine.is_forked:
            return (
                f"it belongs to process {os.getppid()}, and this is a forked child. Return the "
                "data to the parent and make the call there"
            )
        if cause := self.cause:
            return f"it broke when {cause.text}. {RECOVER}"
        return f"it is closed. {REBUILD}"

    @property
    def is_own(self) -> bool:
        """Whether the group broke by this rank's doing."""
        return self.cause is not None and self.cause.is_fault_of(self.control.rank)

    @property
    def succeeded(self) -> int:
        """The collectives that no break made fail."""
        return int(min(self.engine.completed, self._first_vetoed - 1))

    def refuse(self, kind: Kind, /) -> None:
        if not self._is_settled and not self.engine.is_forked and not _native.is_inside():
            self.engine.inside(self.tend)
        ranks = self.cause.ranks if self.cause else ()
        raise GroupClosedError(f"{name_call(str(kind), self.group)}: {self.ended}.", ranks)

    def tend(self) -> None:
        with self.lock:
            self.control.poll()
            if self.engine.is_dropped and not self.engine.is_halted:
                self._manner = self._manner or "dropped the group"
                if all(o.is_inner or _is_forsaken(o) for o in self.engine.pending()):
                    self._withdraw_receives()
                self.engine.halt_if_idle()
            if self.engine.is_halted:
                self._settle()
            elif (now := awake()) > self._watch_at and (pending := self.engine.pending()):
                if self._watch.closing_at is not None:
                    self._withdraw_receives()  # that a callback has made meanwhile
                self._look_after(pending, now)
                self._watch_at = now + min((awake() - now) / _WATCH_SHARE, 1.0)

    def _look_after(self, pending: list[Operation], now: float) -> None:
        try:
            if self.engine.failure:
                self._failed_at = self._failed_at or now
                if self.engine.failure < 0 or now > self._failed_at + _EXPLANATION_SECONDS:
                    raise failure_of(self.engine)
            # One half of a sendrecv may have failed on the device while the other waits for it.
            for task in filter(None, [o.task for o in pending if not o.number]):
                for work in task.works:
                    if work.check is not None:
                        work.check()
        except (MemoryError, TransportFailure) as failure:
            self.fail_transport(failure)
            return
        if not self._breaks_by_death(self._watch.vanished(pending[0], now)) and (
            cause := self._watch.doom(pending, now)
        ):
            self._break(cause)

    def vet(self, operation: Operation, /) -> None:
        with self.lock:
            if cause := self._watch.departure(operation):
                self._first_vetoed = min(self._first_vetoed, operation.number or math.inf)
                self._break(cause)
                raise self._error_for(operation, self.cause or cause)
            for transfer in transfers_of(operation):
                if transfer.place >= 0:
                    self.control.note_send(transfer.peer)

    def breaks_by_departure(self, operation: Operation) -> bool:
        """For a holder of the lock."""
        self.control.poll()
        if cause := self._watch.departure(operation):
            self._break(cause)
        return self.engine.is_halted

    def heed_goodbyes(self) -> None:
        """Breaks the group now if another rank has, though no call is pending."""
        with self.lock:
            self._catch_up()

    def _catch_up(self) -> None:
        # MPI may take in one message a poll, and a goodbye comes behind its sender's others.
        for _ in range(0 if self.engine.is_halted else _POLLS_TO_CATCH_UP):
            self.control.poll()
        if causes := [bye.cause for bye in self.control.goodbyes.values() if bye.cause]:
            self._break(causes[0])

    def _breaks_by_death(self, dead: set[int]) -> bool:
        if dead:
            self._catch_up()  # they may have said goodbye after all
            if dead := dead - self.control.goodbyes.keys():
                self._break(Cause.death_of(dead))
        return self.engine.is_halted

    def abort(self, error: BaseException | None = None) -> None:
        """Breaks the group; with `error`, because that was raised on this rank. A signal handler
        may call this: the wait that it interrupted does the rest."""
        deed = f"raised {quote(error)}" if error else "aborted the group"
        cause = Cause.fault_of(self.control.rank, deed)
        if _native.is_inside():
            self._halt(cause)
        elif not self.engine.is_halted:
            self.engine.inside(self._locked_break, cause)

    def break_for_threads(self) -> None:
        self._locked_break(Cause.two_threads(self.control.rank))

    def _locked_break(self, cause: Cause) -> None:
        with self.lock:
            self._break(cause)

    def give_up(self, cause: Cause) -> None:
        """Blames whoever broke the group or died first, if any did."""
        with self.lock:
            self._catch_up()
            if not self.engine.is_halted and not self._breaks_by_death(self.control.roster.dead()):
                self._break(cause)

    def _cut_short(self, error: BaseException) -> Cause:
        return Cause.fault_of(self.control.rank, f"was cut short in a call by {quote(error)}")

    def crash(self, error: BaseException) -> None:
        """For a holder of the lock, as is `fail_transport`."""
        self._lacks_memory |= isinstance(error, MemoryError) and not self.engine.is_halted
        self._break(self._cut_short(error))

    def fail_transport(self, failure: Exception) -> None:
        # A peer's abort shows here as NCCL's error. Its goodbye came first, and has the cause.
        if isinstance(failure, TransportFailure):
            self._catch_up()
        self._breaks_by_death(self.control.roster.dead())
        self.crash(failure)

    def _halt(self, cause: Cause) -> None:
        if not self.engine.is_halted:
            self._cause = cause
            self.engine.halt()

    def _break(self, cause: Cause) -> None:
        self._halt(cause)
        self._settle()

    def _settle(self) -> None:
        if self._is_settled:
            return
        cause = self.cause
        manner = "failed" if cause else self._manner
        will_answer = manner == EXITED or progress.is_running()
        # First, since an aborted kernel lets its peers' kernels end with garbage.
        self.control.say_goodbye(cause, manner, will_answer=will_answer)
        if cause is not None:
            self.abort_transports()
            for operation in self.engine.pending():
                if (task := operation.task) is not None:
                    task.discard()
                operation.end(None, self._error_for(operation, cause))
        self._is_settled = True

    def _error_for(self, operation: Operation, cause: Cause) -> Exception:
        error = cause.error(name_call(str(operation.kind), self.group), self.control.rank)
        return MemoryError(str(error)) if self._lacks_memory else error

    def close(self, manner: str) -> None:
        """Waits for pending work, but for receives that nothing has matched."""
        if not self.engine.is_halted:
            self.engine.inside(_native.poll_until, lambda: self.close_if_idle(manner), None)

    def close_if_idle(self, manner: str) -> bool:
        with self.lock:
            if not self.engine.is_halted:
                self._manner = manner
                if self._watch.closing_at is None:
                    for _ in range(_POLLS_TO_CATCH_UP):  # a message may have come for them
                        self.control.poll()
                    self._withdraw_receives()
                    self._watch.closing_at = awake()
                self.engine.halt_if_idle()
            if self.engine.is_halted:
                self._settle()
            return self._is_settled

    def _withdraw_receives(self) -> None:
        pending = [operation for operation in self.engine.pending() if not operation.number]
        for operation in filter(is_listening, pending):
            operation.excused = operation.excused or GroupClosedError
            operation.insist(True)
        for operation in pending:
            context = name_call(str(operation.kind), self.group)
            text = f"{context}: this rank {self._manner} before a message came."
            operation.withdraw(GroupClosedError(text))
