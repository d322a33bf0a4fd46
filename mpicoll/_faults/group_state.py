"""Whether a group is open, closed or broken, and every way in which that changes."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from threading import Lock
from time import monotonic

from mpi4py import MPI

from mpicoll._engine import progress
from mpicoll._engine.call import Kind
from mpicoll._faults.cause import REBUILD, RECOVER, Cause
from mpicoll._faults.control import Control
from mpicoll.errors import GroupClosedError, TransportFailure, name_call, quote
from mpicoll.transports.interface import Meeting

_LISTEN_SECONDS = 5e-3
_POLLS_TO_CATCH_UP = 64


class _NoFastPath:
    direct = busy = False
    issued = 0


class Standing(ABC):
    """`lock` guards everything here. It is held for one poll at a time, never across a wait."""

    def __init__(
        self, group: str, control: Control, meeting: Meeting, abort_transports: Callable[[], None]
    ) -> None:
        self.group = group
        self.lock = Lock()
        self.cause: Cause | None = None  # why the group broke
        self.ended: str | None = None  # why it takes no more calls
        self.abort_requested = False
        self.is_forked = False
        self.is_forgiven = False  # broken, but all ranks have met again since
        self.abort_transports = abort_transports
        self._control = control
        self._meeting = meeting
        self._fast_path = meeting.fast_path or _NoFastPath()
        self._listen_at = 0.0

    @property
    @abstractmethod
    def is_idle(self) -> bool: ...

    @property
    @abstractmethod
    def _unfinished(self) -> int:
        """How many of the collectives that were issued have yet to end."""

    @abstractmethod
    def advance(self) -> bool: ...

    @abstractmethod
    def _fail_pending(self) -> None: ...

    @property
    def is_own(self) -> bool:
        """Whether the group broke by this rank's doing."""
        return self.cause is not None and self.cause.is_fault_of(self._control.rank)

    @property
    def issued(self) -> int:
        return self._fast_path.issued

    def check_process(self, kind: Kind) -> None:
        if self.is_forked:
            self.check_open(kind)

    def check_open(self, kind: Kind) -> None:
        if self.ended is not None:
            ranks = self.cause.ranks if self.cause else ()
            raise GroupClosedError(f"{name_call(str(kind), self.group)}: {self.ended}.", ranks)

    def listen(self) -> None:
        with self.lock:
            if self.ended is None and self.abort_requested:
                self._break(self._aborted())
            elif self in progress.open_runners:
                # After its end too, since a long goodbye leaves only as MPI is polled.
                self._listen_if_due(monotonic())
                if self.ended is not None and self._control.is_flushed:
                    progress.open_runners.pop(self, None)

    def _listen_if_due(self, now: float) -> None:
        if now > self._listen_at:
            self._listen_at = now + _LISTEN_SECONDS
            self._control.poll(self.issued)

    def heed_goodbyes(self) -> None:
        """Breaks the group now if another rank has, though no call is pending."""
        with self.lock:
            if self.ended is None:
                self._catch_up()

    def _catch_up(self) -> None:
        # MPI may take in one message a poll, and a goodbye comes behind its sender's others.
        for _ in range(_POLLS_TO_CATCH_UP):
            self._control.poll(self.issued)
        causes = [bye.cause for bye in self._control.goodbyes.values() if bye.cause]
        if causes and self.ended is None:
            self._break(causes[0])

    def _breaks_by_death(self, dead: set[int]) -> bool:
        if dead:
            self._catch_up()  # they may have said goodbye after all
            if self.ended is None and (dead := dead - self._control.goodbyes.keys()):
                self._break(Cause.death_of(dead))
        return self.ended is not None

    def request_abort(self) -> None:
        """For a signal handler, which cannot take the lock."""
        self.abort_requested = True
        self._fast_path.direct = False

    def _aborted(self) -> Cause:
        return Cause.fault_of(self._control.rank, "aborted the group")

    def abort(self, error: BaseException | None = None) -> None:
        """Breaks the group; with `error`, because that was raised on this rank."""
        with self.lock:
            if self.ended is None:
                self._break(
                    Cause.fault_of(self._control.rank, f"raised {quote(error)}")
                    if error
                    else self._aborted()
                )

    def give_up(self, cause: Cause) -> None:
        with self.lock:
            if self.ended is None:
                self._catch_up()
            if self.ended is None and not self._breaks_by_death(self._control.roster.dead()):
                self._break(cause)

    def interrupt(self, error: BaseException) -> None:
        with self.lock:
            self._crash(error)

    def _crash(self, error: BaseException) -> None:
        if self.is_forked:  # what is pending is the parent's
            return
        if self.ended is None:
            self._break(
                Cause.fault_of(self._control.rank, f"was cut short in a call by {quote(error)}")
            )
        self._fail_pending()

    def _transport_failed(self, failure: Exception) -> None:
        # A peer's abort shows here as NCCL's error. Its goodbye came first, and has the cause.
        if isinstance(failure, TransportFailure):
            self._catch_up()
        self._breaks_by_death(self._control.roster.dead())
        self._crash(failure)

    def _break(self, cause: Cause) -> None:
        self.cause = cause
        self._end(f"it broke when {cause.text}. {RECOVER}")
        self._meeting.abandon()
        self._meeting.release()
        with suppress(MPI.Exception):
            self._control.say_goodbye(self.issued - self._unfinished, cause, "failed")
        self.abort_transports()
        self._fail_pending()

    def _end(self, reason: str) -> None:
        self.ended = reason
        self._fast_path.direct = False

    def close_if_idle(self, manner: str) -> bool:
        with self.lock:
            if self.ended is None and self.is_idle:
                self._end(f"it is closed. {REBUILD}")
                self._meeting.release()
                self._control.say_goodbye(self.issued, None, manner)
            return self.ended is not None

    def disown(self) -> None:
        """In a forked child, which shares its parent's segment and must not touch MPI."""
        self.lock = Lock()
        self.is_forked = True
        self._end(
            f"it belongs to process {os.getppid()}, and this is a forked child. Return the data "
            "to the parent and make the call there"
        )
