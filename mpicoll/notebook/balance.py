"""Finds calls that nobody will answer, because their partners have ended the cell.

Left alone, such a call would hang its cell, or pair with a call of the next one. A running rank's
tallies only grow, so whatever is found here stays true, however old they are.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from mpicoll._engine._native import ANY_TAG
from mpicoll.errors import name_ranks
from mpicoll.notebook.reports import GroupKey, Status, Tally


class Unmatched(NamedTuple):
    """Its ranks are those of the world."""

    group: GroupKey
    absent: tuple[int, ...]  # those that did not do their part
    omission: str  # such as "joined a collective that rank 0 started"


def by_group(statuses: Mapping[int, Status]) -> dict[GroupKey, dict[int, Tally]]:
    """Each group's tallies, by world rank."""
    groups: defaultdict[GroupKey, dict[int, Tally]] = defaultdict(dict)
    for rank, status in statuses.items():
        for key, tally in status.tallies.items():
            groups[key][rank] = tally
    return groups


def is_whole(key: GroupKey, tallies: Mapping[int, Tally]) -> bool:
    """Whether the group is open and unbroken on all of its members."""
    return len(tallies) == len(key.world_ranks) and not any(t.is_broken for t in tallies.values())


def unmatched_calls(statuses: Mapping[int, Status], ended: Collection[int]) -> list[Unmatched]:
    """One finding for each group that has any. `ended` ranks will make no more calls."""
    found = []
    for key, tallies in by_group(statuses).items():
        # On a group that is not whole, the calls fail by themselves.
        if is_whole(key, tallies) and not key.is_loaders:
            waiting = {rank for rank in tallies if statuses[rank].is_waiting}
            findings = [
                *_collectives(key, tallies, ended),
                *_messages(key, tallies, ended, waiting),
            ]
            found += findings[:1]
    return found


def _collectives(
    key: GroupKey, tallies: Mapping[int, Tally], ended: Collection[int]
) -> Iterator[Unmatched]:
    most = max(tally.collectives for tally in tallies.values())
    if behind := [r for r, tally in tallies.items() if r in ended and tally.collectives < most]:
        ahead = [rank for rank, tally in tallies.items() if tally.collectives == most]
        omission = f"joined a collective that {name_ranks(ahead)} started"
        yield Unmatched(key, tuple(sorted(behind)), omission)


def _messages(
    key: GroupKey, tallies: Mapping[int, Tally], ended: Collection[int], waiting: Collection[int]
) -> Iterator[Unmatched]:
    members = key.world_ranks
    # By receiver and tag, then by sender: messages sent, less receives that name that sender.
    surplus: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    wildcards: Counter[tuple[int, int]] = Counter()
    # The messages of a rank that asks for any tag are counted together.
    pooled = {r for r, t in tallies.items() if any(tag == ANY_TAG for _, tag in t.receives)}
    for rank, tally in tallies.items():
        for (peer, tag), count in tally.sent.items():
            surplus[members[peer], ANY_TAG if members[peer] in pooled else tag][rank] += count
        for (source, asked), count in tally.receives.items():
            tag = ANY_TAG if rank in pooled else asked
            if source is None:
                wildcards[rank, tag] += count
            else:
                surplus[rank, tag][members[source]] -= count

    for receiver, tag in sorted({*surplus, *wildcards}):
        senders = surplus[receiver, tag]
        message = "the message" if tag == ANY_TAG else f"the message with tag {tag}"
        unsent = f"sent {message} that rank {receiver} asked for"
        if silent := [rank for rank in -senders if rank in ended]:
            yield Unmatched(key, tuple(sorted(silent)), unsent)
        unread = (+senders).total() - wildcards[receiver, tag]
        if unread > 0 and receiver in ended:
            omission = f"received {message} from {name_ranks(+senders)}"
            yield Unmatched(key, (receiver,), omission)
        others = sorted(rank for rank in members if rank != receiver)
        # Until it waits, a rank may yet send to itself.
        is_stuck = receiver in ended or receiver in waiting
        if unread < 0 and is_stuck and all(rank in ended for rank in others):
            yield Unmatched(key, tuple(others or [receiver]), unsent)
