"""Waits for MPI's own requests and messages, until a deadline that says where the peers stand.

Like MPI's, such a wait never sleeps: other ranks may need this one to make progress.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from time import monotonic

from mpi4py import MPI

from mpicoll import _settings as settings
from mpicoll._clock import awake
from mpicoll._engine import _native
from mpicoll._faults.group_state import EXITED
from mpicoll._faults.late_ranks import Informant, Whereabouts, summarise
from mpicoll._groups.bootstrap import ranks_in
from mpicoll._groups.mpi_group import MpiGroup
from mpicoll.errors import CollectiveTimeout, PeerError, logger, name_ranks

_LOOK_SECONDS = 5e-3
_INQUIRY_SECONDS = 1.0
_ROLL_CALL_SECONDS = 0.75
LATE_REMEDY = "Look there for a skipped call or a hang; if the work is only slow, raise the timeout"

_meetings: dict[int, int] = {}  # by thread, the serial of the communicator on which it waits


class Standing(Whereabouts):
    """It also tells of the meetings that no engine knows of."""

    meetings: tuple[int, ...]


class Informer(Informant):
    def tell(self, *, is_late: bool) -> Whereabouts:
        standing = Standing(*super().tell(is_late=is_late))
        standing.meetings = tuple(_meetings.values())
        return standing


class Wait:
    """For one peer, or for any or all with None. `group` has them all, and can ask them."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        group: MpiGroup | None,
        context: str,
        peer: int | None,
        meeting: int | None = None,
    ) -> None:
        self._comm, self._group, self._context = comm, group, context
        self._peer, self._meeting = peer, meeting
        self._in_group: Sequence[int] = ()  # by rank in `comm`

    def until(self, is_done: Callable[[], object], timeout: float | None) -> None:
        if self._meeting is not None:
            _meetings[get_ident()] = self._meeting
        try:
            self._watch(is_done, timeout or math.inf)
        finally:
            _meetings.pop(get_ident(), None)

    def _watch(self, is_done: Callable[[], object], timeout: float) -> None:
        if _holds_soon(is_done):
            return
        start, warn_after, left_at = awake(), settings.warn_after(), math.inf
        while not _holds_soon(is_done):
            _native.poll_once()
            waited = awake() - start
            if waited > _INQUIRY_SECONDS and (gone := self._departed()):
                if left_at == math.inf and self._meeting is None:
                    self._remind(gone[0])
                left_at = min(left_at, waited)
                # What they sent before they left may still be on its way.
                if waited > left_at + settings.exit_timeout() or waited > timeout:
                    raise PeerError(
                        f"{self._context}: {name_ranks(gone)} exited without "
                        f"{'joining it' if self._meeting else 'sending a message that matches'}. "
                        "Every rank has to do its part before it leaves.",
                        gone,
                    )
            if waited > timeout:
                if (said := self._roll_call(is_done)) is None:
                    return
                raise self._timeout(said, timeout)
            if waited > warn_after:
                warn_after = math.inf
                # If every rank asked every other, a large job would drown in the questions.
                if (said := {} if self._peer is None else self._roll_call(is_done)) is None:
                    return
                self._warn(said, waited)

    def _warn(self, said: Mapping[int, Whereabouts | None], waited: float) -> None:
        if self._meeting is None or self._comm.rank < 2:  # of which one may be the late one
            logger.warning(
                "mpicoll: %s: rank %d has waited %.0f s for %s, and goes on waiting%s",
                self._context,
                self._comm.rank,
                waited,
                "other ranks" if self._peer is None else name_ranks([self._peer]),
                summarise(said, said),
            )

    def _awaited(self) -> set[int]:
        if self._peer is not None:
            return {self._peer}
        return set(range(self._comm.size)) - {self._comm.rank} or {self._comm.rank}

    def _timeout(self, said: Mapping[int, Whereabouts | None], timeout: float) -> CollectiveTimeout:
        there = {p for p, told in said.items() if self._meeting in getattr(told, "meetings", ())}
        late = self._awaited() - there or self._awaited()
        details = summarise({peer: said[peer] for peer in late & said.keys()}, late)
        failing = "did not enter it" if self._meeting else "sent no message that matches"
        text = f"{self._context}: {name_ranks(late)} {failing} within {timeout:g} s"
        return CollectiveTimeout(f"{text}. {LATE_REMEDY}.{details}", late)

    def _can_ask(self) -> bool:
        group = self._group
        if group is None or group._has_ended() or _native.is_inside():
            return False
        self._in_group = self._in_group or ranks_in(group._member.footing.link.comm, self._comm)
        return True

    def _departed(self) -> list[int]:
        """A receive from any source may yet get a message from another thread."""
        if (self._peer is None and self._meeting is None) or not self._can_ask():
            return []
        assert self._group is not None
        state = self._group._state
        awaited = {self._in_group[peer]: peer for peer in self._awaited()}

        def look() -> list[int]:
            with state.lock:
                state.control.inquire(awaited)
                byes = state.control.goodbyes
                return [
                    awaited[p] for p, bye in byes.items() if p in awaited and bye.manner == EXITED
                ]

        return state.engine.inside(look)

    def _remind(self, peer: int) -> None:
        """So that it goes on to its destructors, from which a program may send its last word."""
        assert self._group is not None
        state = self._group._state

        def remind() -> None:
            with state.lock:
                state.control.remind(self._in_group[peer])

        state.engine.inside(remind)

    def _roll_call(self, is_done: Callable[[], object]) -> dict[int, Whereabouts | None] | None:
        """By rank, with None for silence. None if the wait has ended meanwhile."""
        if not self._can_ask():
            return {}
        assert self._group is not None
        state, control = self._group._state, self._group._state.control
        asked = {peer: self._in_group[peer] for peer in self._awaited() - {self._comm.rank}}

        def ask() -> None:
            with state.lock:
                control.ask(0, asked.values())

        state.engine.inside(ask)
        end = awake() + _ROLL_CALL_SECONDS
        while awake() < end:
            if _holds_soon(is_done):
                return None
            _native.poll_once()
        said = {p: answer.whereabouts for p, answer in control.answers.get(0, {}).copy().items()}
        said |= {p: Whereabouts(bye.manner, "") for p, bye in control.goodbyes.copy().items()}
        return {peer: said.get(member) for peer, member in asked.items()}


def _holds_soon(condition: Callable[[], object]) -> bool:
    end = monotonic() + _LOOK_SECONDS
    while not condition():
        if monotonic() > end:
            return False
        os.sched_yield()
    return True
