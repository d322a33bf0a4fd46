"""This rank's place in one group, from which it builds further groups and at last retires."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

from mpi4py import MPI

from mpicoll._engine import _native
from mpicoll._engine.call import Kind
from mpicoll._engine.inner import Program
from mpicoll._faults.cause import Cause
from mpicoll._faults.control import Leftovers
from mpicoll._faults.election import View
from mpicoll._faults.group_state import GroupState
from mpicoll._groups import bootstrap, shrink
from mpicoll._groups.attendance import Attendance
from mpicoll._groups.bootstrap import Footing
from mpicoll.errors import GroupClosedError, name_call

T = TypeVar("T")


@cache
def _free_may_wait() -> bool:
    """Open MPI's UCC gives a communicator one of NCCL's at its first collective on a GPU. Freeing
    that waits for the node's other ranks, which retire a group each at a time of its own."""
    return re.search(rb"/libucc_tl_[nr]ccl\.", Path("/proc/self/maps").read_bytes()) is not None


class Member:
    """It is kept until every other member has said goodbye too."""

    def __init__(self, group: object, state: GroupState, footing: Footing) -> None:
        self.state, self.control, self.footing = state, state.control, footing
        self._group = weakref.ref(group, state.engine.drop)
        self.is_closed = False
        self._has_lent_comm = False
        self.has_successor = False
        self._has_stood = False  # in the election of a successor, if only to resign
        self._is_retired = False

    @property
    def may_shrink(self) -> bool:
        return self.state.cause is not None and not self._has_stood

    @property
    def is_known_broken(self) -> bool:
        return bool(self.state.cause or any(b.cause for b in self.control.goodbyes.values()))

    def build_part(self, kind: Kind, members: Sequence[int], name: str) -> Footing:
        return self._build(str(kind), members, bootstrap.build_part(self.footing, members, name))

    def public_comm(self) -> MPI.Intracomm:
        footing, everyone = self.footing, range(self.control.size)
        if footing.public_comm is None:
            building = bootstrap.build_comm(footing, everyone)
            footing.public_comm = self._build("mpi_comm", everyone, building)
        self._has_lent_comm = True
        return footing.public_comm

    def _build(self, call: str, members: Sequence[int], program: Program[T]) -> T:
        """If that fails, messages are left on the link, so it breaks the group."""
        state, attendance = self.state, Attendance(self.state, members)
        built: T | None = None
        # A member that has given up has left its word that it is ready, and will not follow it.
        state.engine.inside(state.heed_goodbyes)
        if state.cause is None or set(state.cause.ranks).isdisjoint(members):
            with attendance:
                built = state.engine.inside(bootstrap.drive, program, None, attendance.is_hopeless)
        if built is not None:
            return built
        cause = attendance.cause(call)
        state.engine.inside(state.give_up, cause)
        raise (state.cause or cause).error(name_call(call, state.group), self.control.rank)

    def shrink(self) -> tuple[Footing, int, bool]:
        """The survivors' footing, their highest milestone, and whether this rank is ahead."""
        state, control = self.state, self.control
        if not state.engine.is_forked:
            _native.check_entry(state.engine)
        if state.ended is None:
            state.engine.inside(state.give_up, Cause.fault_of(control.rank, "called shrink"))
        cause = state.cause
        if cause is None or self._has_stood or state.engine.is_forked:
            reason = "it has a successor. Use that" if self.has_successor else state.ended
            if cause is not None and not self.has_successor and not state.engine.is_forked:
                reason = "this rank has closed it, or failed in an earlier shrink"
            raise GroupClosedError(f"{name_call('shrink', state.group)}: {reason}.")
        self._has_stood = True
        late = set(cause.ranks if cause.is_timeout else ())

        def overdue() -> set[int]:
            """One that has said goodbye is alive, and may only have been waiting for another."""
            return late - control.goodbyes.keys()

        own = View(milestone=control.milestone, fewest_calls=state.succeeded)
        arguments = state.group, state.timeout, own, overdue, self._departures
        footing, view = state.engine.inside(shrink.succeed, self.footing, *arguments)
        self.has_successor = True
        return footing, view.milestone, own.fewest_calls > view.fewest_calls

    def _departures(self) -> View:
        """Of the ranks that left before they heard of the break."""
        with self.state.lock:
            if not self._is_retired:
                self.control.poll()
            left = {p: bye.milestone for p, bye in self.control.goodbyes.items() if not bye.cause}
        return View.without(left, max(left.values(), default=0))

    def resign(self) -> None:
        if self.may_shrink:
            self._has_stood = True
            shrink.resign(self.footing, self.control.milestone, self._departures())

    def awaits_survivors(self) -> bool:
        """A send to a stopped rank may never complete, so that is not waited for either."""
        roster, control = self.footing.roster, self.control
        if missing := roster.dead() | roster.lost():
            self.speak_up()
        if not control.news.is_loud:
            return not missing
        return not control.present | control.unreached <= missing

    def speak_up(self) -> None:
        with self.state.lock:
            self.control.speak_up()

    def retire(self) -> Leftovers | None:
        """Once this rank has left: frees the communicators, if all the others have too."""
        with self.state.lock:
            self.control.poll()
            if (leftovers := self.control.leftovers()) is None:
                return None
            self._is_retired = True
        self.state.abort_transports()
        # Then another library may hold the communicator, even by its handle.
        is_only_dropped = self.state.engine.is_dropped and not self.is_closed
        if self._has_lent_comm and (is_only_dropped or _free_may_wait()):
            self.footing.public_comm = None
        self.footing.free(may_hold_messages=leftovers.messages, may_hold_records=leftovers.records)
        return leftovers
