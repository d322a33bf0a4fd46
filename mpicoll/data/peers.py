"""A loader's dealings with the other ranks, on groups of its own."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from mpicoll import Managed
from mpicoll.data.comparison import Comparison
from mpicoll.data.dealer import Dealer, Reader
from mpicoll.data.fullsync import Lockstep
from mpicoll.data.group_calls import PendingCalls, said_of
from mpicoll.data.iterators import Iterators
from mpicoll.data.plan import Plan
from mpicoll.data.share import RemoteShare, Share
from mpicoll.data.trail import Trail
from mpicoll.errors import CollectiveError, quote
from mpicoll.group import Group

_EXIT_SECONDS = 2.0

_unclosed: list[Peers] = []


class Peers:
    """With one rank it makes no call at all."""

    def __init__(self, group: Group | None) -> None:
        _close_retired()
        self._parent = group
        self._process = os.getpid()
        self._groups: list[Group] = []
        self._reports, self._messages = PendingCalls(), PendingCalls()
        self._dispatch: Group | None = None
        self._fullsyncs: dict[int, Group] = {}
        self._locksteps: dict[int, Lockstep] = {}
        self._dealer: Dealer | None = None
        self._comparing: Group | None = None
        self.last_comparison: Comparison | None = None
        self._epochs = 0
        self._is_retired = False
        self._meeting = self._dup()
        if self._groups:
            _unclosed.append(self)

    def _dup(self) -> Group | None:
        if self._parent is None or self._parent.size == 1:
            return None
        group = self._parent.dup()
        if group is None and isinstance(self._parent, Managed) and (error := self._parent.error):
            raise CollectiveError(
                "Loader: this step has failed, so make the loader after the next begin_step(). "
                f"It failed with {quote(error)}",
                getattr(error, "ranks", ()),
            ) from error
        self._groups.append(group)
        return group

    def connect(self, plan: Plan) -> None:
        if plan.dealt is not None and (group := self._dup()):
            self._dispatch, group.timeout = group, None
        for number in plan.fullsyncs:
            if group := self._dup():
                self._fullsyncs[number] = group
        if plan.compared:
            self._comparing = self._dup()

    @property
    def _timeout(self) -> float | None:
        return None if self._parent is None else self._parent.timeout

    def exchange(self, facts: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's facts."""
        if self._meeting is None:
            return [facts]
        for group in filter(None, (self._meeting, self._comparing, *self._fullsyncs.values())):
            group.timeout = self._timeout
        with said_of("Loader, which all ranks make and start together"):
            return self._meeting.allgather_object(facts)

    def locksteps(self) -> dict[int, Lockstep]:
        """For a new epoch, by the number of the stage."""
        for lockstep in self._locksteps.values():
            lockstep.settle()
        self._locksteps = {n: Lockstep(g, self._reports) for n, g in self._fullsyncs.items()}
        return self._locksteps

    def comparison(self, trails: Mapping[int, Trail]) -> Comparison | None:
        """For a new epoch."""
        group = self._comparing if trails else None
        self.last_comparison = Comparison(group, self._reports, trails) if group else None
        return self.last_comparison

    def await_last_reader(self) -> None:
        """No worker may be forked, and no reader started, in the middle of its last read."""
        if self._dealer is not None:
            self._dealer.finish(self._timeout)
            if not self._dealer.reader.join(self._timeout):
                raise TimeoutError(
                    f"dispatch: after {self._timeout:g} s, the source is still in a read of the "
                    "last epoch. Look there for a hang"
                )

    def share(self, plan: Plan, build: Callable[[], Iterators]) -> Share:
        """For a new epoch."""
        self._epochs += 1
        tag = self._epochs % 2  # a rank may ask before rank 0 has heard all leave the last epoch
        if self._dispatch is not None and plan.rank != 0:
            return RemoteShare(self._dispatch, self._messages, tag, self._timeout)
        reader = Reader(build, plan.ranks, plan.span, plan.dispatch_buffer)
        self._dealer = Dealer(reader, self._dispatch, self._messages, tag)
        return self._dealer

    def close(self, error: BaseException | None) -> None:
        """Unless there is an error, waits on rank 0 of a dispatch, and briefly for a comparison."""
        self.retire()
        if self._dealer is not None and self._process == os.getpid():
            if error is None:
                self._dealer.finish(self._timeout)
            else:
                self._dealer.fail(error)
        try:
            if self.last_comparison and error is None and self._process == os.getpid():
                self.last_comparison.look_again()
        finally:
            _close_retired()

    def retire(self) -> None:
        """Makes no call, so the garbage collector may do it."""
        self._is_retired = True

    def _close_if_idle(self) -> bool:
        """Closing a group waits for its pending calls, so a later loader may have to do it."""
        if self._dealer is not None and self._dealer.needs_calls:
            return False
        if not (self._reports.are_done() and self._messages.are_done()):
            return False
        while self._groups:
            self._groups.pop().close()
        return True

    def _before_exit(self) -> None:
        if self._dealer is None:
            # Rank 0 may be answering an ASK, and would take a cancelled receive for a failure.
            self._messages.wait(_EXIT_SECONDS)
        elif not self._dealer.has_failed:
            with suppress(CollectiveError):
                self._dealer.finish(self._timeout)


def _own_unclosed() -> list[Peers]:
    return [peers for peers in _unclosed if peers._process == os.getpid()]


def _close_retired() -> None:
    for peers in _own_unclosed():
        if peers._is_retired and peers._close_if_idle():
            with suppress(ValueError):  # another thread was here too
                _unclosed.remove(peers)


def before_exit() -> None:
    """Rank 0 may exit with its loader open, while slower ranks still have items to fetch."""
    for peers in _own_unclosed():
        peers._before_exit()
