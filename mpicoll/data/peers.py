"""A loader's dealings with the other ranks, on groups of its own."""

from __future__ import annotations

import atexit
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mpicoll.data.circuit import Circuit
from mpicoll.data.dealer import Dealer, Reader
from mpicoll.data.errands import Errands, said_of
from mpicoll.data.fullsync import Lockstep
from mpicoll.data.plan import Plan
from mpicoll.data.share import RemoteShare, Share
from mpicoll.errors import CollectiveError, MismatchError, name_ranks
from mpicoll.group import Group

_TAGS = 32768
_MOST_VARIANTS = 4

# Closing a group waits for its pending calls, so those of a finished loader wait here instead.
_retired: list[Peers] = []
_dealing: dict[Dealer, Peers] = {}


class Peers:
    """With one rank it makes no call at all."""

    def __init__(self, group: Group | None) -> None:
        _close_retired()
        self._parent = group if group is not None and group.size > 1 else None
        self._process = os.getpid()
        self._groups: list[Group] = []
        self._errands = Errands()
        self._meeting = self._dup()
        self._dispatch: Group | None = None
        self._fullsyncs: dict[int, Group] = {}
        self._epochs = 0

    def _dup(self) -> Group | None:
        if self._parent is None:
            return None
        self._groups.append(self._parent.dup())
        return self._groups[-1]

    def connect(self, plan: Plan) -> None:
        if plan.dealt is not None and (group := self._dup()):
            self._dispatch, group.timeout = group, None
        for number in plan.fullsyncs:
            if group := self._dup():
                self._fullsyncs[number] = group

    @property
    def _timeout(self) -> float | None:
        return None if self._parent is None else self._parent.timeout

    def exchange(self, facts: dict[str, Any]) -> list[dict[str, Any]]:
        """Every rank's facts."""
        if self._meeting is None:
            return [facts]
        for group in (self._meeting, *self._fullsyncs.values()):
            group.timeout = self._timeout
        with said_of("Loader, which all ranks make and start together"):
            return self._meeting.allgather_object(facts)

    def locksteps(self) -> dict[int, Lockstep]:
        """For a new epoch, by the number of the stage."""
        self._epochs += 1
        return {number: Lockstep(group, self._errands) for number, group in self._fullsyncs.items()}

    def share(self, plan: Plan, build: Callable[[], Circuit]) -> Share:
        tag = self._epochs % _TAGS
        if self._dispatch is not None and plan.rank != 0:
            return RemoteShare(self._dispatch, self._errands, tag, self._timeout)
        reader = Reader(build, plan.ranks, plan.span, plan.dispatch_buffer)
        dealer = Dealer(reader, self._dispatch, self._errands, tag)
        for finished in [earlier for earlier in _dealing if not earlier.needs_calls]:
            del _dealing[finished]
        if dealer.needs_calls:
            _dealing[dealer] = self
        return dealer

    def _dealers(self) -> list[Dealer]:
        return [dealer for dealer, peers in _dealing.items() if peers is self]

    def close(self, error: BaseException | None) -> None:
        """Waits only on rank 0 of a dispatch, and only if there is no error."""
        try:
            for dealer in self._dealers():
                if error is None:
                    dealer.finish(self._timeout)
                else:
                    dealer.fail(error)
        finally:
            self.retire()
        _close_retired()

    def retire(self) -> None:
        """Makes no call, so the garbage collector may do it."""
        if self._groups and self not in _retired:
            _retired.append(self)

    def _close_if_idle(self) -> bool:
        dealers = self._dealers()
        if any(dealer.needs_calls for dealer in dealers) or not self._errands.are_done():
            return False
        for dealer in dealers:
            del _dealing[dealer]
        while self._groups:
            self._groups.pop().close()
        return True


def _close_retired() -> None:
    for peers in list(_retired):
        if peers._process == os.getpid() and peers._close_if_idle():
            with suppress(ValueError):  # another thread was here too
                _retired.remove(peers)


@atexit.register
def _deal_to_the_end() -> None:
    """Rank 0 may exit with its loader open, while slower ranks still have items to fetch."""
    for dealer, peers in list(_dealing.items()):
        if peers._process == os.getpid() and not dealer.has_failed:
            with suppress(CollectiveError):
                dealer.finish(peers._timeout)


def variants(everyone: Sequence[Mapping[str, Any]], name: str) -> list[tuple[Any, list[int]]]:
    """Each value of a fact, with the ranks that have it; the most common first."""
    holders = defaultdict(list)
    for rank, facts in enumerate(everyone):
        holders[facts[name]].append(rank)
    return sorted(holders.items(), key=lambda variant: -len(variant[1]))


def require_same(everyone: Sequence[Mapping[str, Any]], name: str, remedy: str) -> None:
    found = variants(everyone, name)
    if len(found) > 1:
        lines = [f"  {name_ranks(ranks)}: {value}\n" for value, ranks in found[:_MOST_VARIANTS]]
        raise MismatchError(
            f"Loader: ranks differ in {name}.\n{''.join(lines)}{remedy}.",
            [rank for _, ranks in found[1:] for rank in ranks],
        )
