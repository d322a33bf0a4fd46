"""Takes the survivors of a broken group to a new one.

They elect the members, build the group, and hold a second election among themselves. If that finds
everyone present and built, all of them return the group. Otherwise it has elected the next members.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic

from mpicoll._clock import awake
from mpicoll._engine import progress, tags
from mpicoll._engine.link import Lane, Link, Post
from mpicoll._faults.election import Election, View
from mpicoll._faults.members import Roster, dead_ranks, lost_ranks
from mpicoll._groups import bootstrap
from mpicoll._groups.bootstrap import Footing
from mpicoll._launch.resilience import report_left, report_lost
from mpicoll.errors import (
    CollectiveTimeout,
    GroupClosedError,
    TransportFailure,
    name_call,
    name_ranks,
)

# For a rank that has already missed a deadline. Any other gets the group's timeout.
_LAST_CHANCE_SECONDS = 0.75
_LOOK_SECONDS = 0.02
# A longer gap between two polls is this rank's own silence, and not its peers'.
_STALL_SECONDS = 0.25
_READS_TO_CATCH_UP = 64
_FLUSH_SECONDS = 0.1


class Expelled(GroupClosedError):
    """The other ranks went on without this one."""


class _Round:
    """One election, over MPI and against the clock."""

    def __init__(
        self, link: Link, tag: int, roster: Roster, view: View, before: _Round | None = None
    ) -> None:
        self.link, self.roster, self._tag = link, roster, tag
        # A rank that stalled as it decided may have been put out of that election after all.
        earlier, earlier_tag = (before.link, before._tag) if before else (link, tags.CONFIRMATION)
        self._earlier_post, self._earlier_rank = Post(earlier, earlier_tag), earlier.rank
        self.election = Election(link.rank, link.size, view)
        self._post = Post(link, tag)
        self._look_at = 0.0

    def listen(self) -> View:
        now, dead = monotonic(), set()
        if now > self._look_at:
            self._look_at = now + _LOOK_SECONDS
            dead = self.roster.dead() - self.election.view.dead
        # Before they died they may have decided, and that has to be read first.
        for _ in range(_READS_TO_CATCH_UP if dead else 1):
            for peer, view in self._post.read():
                self.election.hear(peer, view)
            self._heed_expulsion(self._earlier_post, self._earlier_rank)
        self.election.learn(View.mourning(dead))
        return self.election.view

    def _heed_expulsion(self, post: Post, rank: int) -> None:
        """In an election that this rank thinks is over."""
        if any(view.is_decided and rank in view.out for _, view in post.read()):
            self.election.view = View(frozenset([self.link.rank]), is_decided=True)

    def is_upset(self) -> bool:
        view = self.listen()
        return bool(view.out) or view.needs_group

    def decide(
        self,
        context: str,
        timeout: float | None,
        overdue: Callable[[], Collection[int]] = set,
        departures: Callable[[], View] = View,
    ) -> View:
        election, patience = self.election, timeout or math.inf
        started = changed = polled = monotonic()
        last_view = election.view

        def is_decided() -> bool:
            nonlocal started, changed, polled, last_view
            now = monotonic()
            if now - polled > _STALL_SECONDS:
                started, changed = started + now - polled, changed + now - polled
            polled = now
            self.listen()
            election.learn(departures())
            if now - started > min(_LAST_CHANCE_SECONDS, patience):
                unheard = {peer for peer in election.awaited if peer not in election.heard}
                election.suspect(unheard if now - started > patience else unheard & {*overdue()})
            if election.view != last_view:
                last_view, changed = election.view, now
            elif now - changed > patience and not election.suspect(election.awaited):
                raise self._no_quorum(context, patience)
            for view, peers in election.announcements():
                self._post.send(view, peers)
            return election.view.is_decided

        try:
            progress.poll_until(is_decided, None)
            self._flush(election.members)
        except BaseException:
            self.resign()
            raise
        return election.view

    def _no_quorum(self, context: str, patience: float) -> CollectiveTimeout:
        election = self.election
        silent = {*election.awaited, *(election.view.out - election.view.gone)}
        return CollectiveTimeout(
            f"{context}: no word from {name_ranks(silent)} within {patience:g} s. They may be "
            "alive and going on, so the rest must outnumber them, or equal them and have the "
            "lowest rank. Restart the job from a checkpoint.",
            silent,
        )

    def resign(self) -> None:
        view, rank = self.election.view, self.link.rank
        if not view.is_decided:
            peers = set(range(self.link.size)) - view.gone - self.roster.lost() - {rank}
            self._post.send(View.without([rank], view.milestone), peers)
            self._flush(peers)

    def _flush(self, peers: Collection[int]) -> None:
        def has_left() -> bool:
            self._heed_expulsion(self._post, self.link.rank)
            return self._post.unreached.isdisjoint(peers)

        progress.poll_until(has_left, _FLUSH_SECONDS)


def resign(footing: Footing, milestone: int, departures: View) -> None:
    """Spares the ranks that shrink this broken group the wait for this one."""
    voting = _Round(footing.link, tags.ELECTION, footing.roster, View(milestone=milestone))
    voting.election.learn(departures)
    for _ in range(_READS_TO_CATCH_UP):  # nothing is sent to a rank that will never read it
        voting.listen()
    voting.resign()


def succeed(
    old: Footing,
    name: str,
    timeout: float | None,
    own: View,
    overdue: Callable[[], set[int]],
    departures: Callable[[], View],
) -> tuple[Footing, View]:
    """The survivors' footing, and how far they had got."""
    context = name_call("shrink", name)
    voting = _Round(old.link, tags.ELECTION, old.roster, own)
    view = voting.decide(context, timeout, lambda: overdue() | old.roster.lost(), departures)
    while True:
        members, roster = voting.election.members, voting.roster
        if roster.rank not in members:
            raise Expelled(
                f"{context}: rank {old.roster.rank} is out. It was silent for too long, and the "
                "others went on without it. End this process, and save none of its state.",
                [old.roster.rank],
            )
        _record_losses(roster, view)
        lane = Lane(voting.link, members)
        carried = View(milestone=view.milestone, fewest_calls=view.fewest_calls)
        voting = _Round(lane, tags.CONFIRMATION, roster.among(members), carried, voting)
        footing, started = None, awake()
        try:
            with suppress(TransportFailure):
                building = bootstrap.build_on_lane(lane, voting.roster, old.transports, name)
                footing = bootstrap.drive(building, timeout, voting.is_upset)
        except BaseException:
            voting.resign()
            raise
        voting.election.learn(View(needs_group=footing is None))
        has_expired = timeout is not None and awake() - started >= timeout
        view = voting.decide(context, timeout, set(range(lane.size)).copy if has_expired else set)
        if footing is not None:
            if not view.out and not view.needs_group:
                return footing, view
            footing.engine.close()


def _record_losses(roster: Roster, view: View) -> None:
    in_job = roster.world_ranks.__getitem__
    dead_ranks.update(map(in_job, view.dead))
    lost_ranks.update(map(in_job, view.out - view.gone))
    report_lost(map(in_job, view.out - view.gone))
    report_left(map(in_job, view.gone))
