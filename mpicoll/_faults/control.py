"""A group's side channel: goodbyes, and roll calls that ask where the other ranks are.

A goodbye is the last thing that a rank sends on a group. It says how far the rank got, so that
only the calls which it will never join fail, and so that the communicators are freed only when no
message can be left on them for a later communicator to match.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from mpicoll._faults.cause import Cause
from mpicoll._faults.late_ranks import Informant, Whereabouts
from mpicoll._faults.members import Roster
from mpicoll.operation import Transfer
from mpicoll.transports.interface import peers_of
from mpicoll.transports.mpi.link import CONTROL_TAG, Link
from mpicoll.transports.mpi.post import Post


class Goodbye(NamedTuple):
    completed: int  # collectives
    sent: dict[int, int]  # messages by tag, to and from the rank that reads this
    received: dict[int, int]
    cause: Cause | None  # None if the rank simply left
    manner: str  # how it left, such as "closed the group"
    milestone: int


class Question(NamedTuple):
    number: int  # of the collective in which the asker waits; 0 for a message


class Answer(NamedTuple):
    number: int  # from the question
    entered: int  # how many collectives the answering rank has issued
    whereabouts: Whereabouts


@dataclass
class Ledger:
    """How many point-to-point messages this rank has sent and matched, by peer and tag."""

    sent: defaultdict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    received: defaultdict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))


class Control:
    def __init__(self, link: Link, roster: Roster, informant: Informant) -> None:
        self.rank, self.size = link.rank, link.size
        self.peers = peers_of(link.rank, link.size)
        self.roster, self.informant = roster, informant
        self.ledger = Ledger()
        self.milestone = 0
        self.goodbyes: dict[int, Goodbye] = {}  # in the order of arrival
        self.answers: dict[int, dict[int, Answer]] = {}  # by the question's number, then by rank
        self.lowest_asker: dict[int, int] = {}  # of the latest collective that was asked about
        self.own_goodbye: Goodbye | None = None
        self._post = Post(link, CONTROL_TAG)

    @property
    def unreached(self) -> set[int]:
        """The peers for which a record has yet to leave."""
        return self._post.unreached

    @property
    def is_flushed(self) -> bool:
        unreached = self.unreached
        return not unreached or unreached <= self.roster.known_dead()

    @property
    def present(self) -> set[int]:
        """The peers that have not said goodbye."""
        return set(self.peers) - self.goodbyes.keys()

    def ask(self, number: int) -> None:
        self.answers = {n: said for n, said in self.answers.items() if 0 in (n, number)}
        self.answers[number] = {}
        self._post.send(Question(number), self.present - self.roster.known_dead())

    def say_goodbye(self, completed: int, cause: Cause | None, manner: str) -> None:
        self.own_goodbye = Goodbye(completed, {}, {}, cause, manner, self.milestone)
        ledger, dead = self.ledger, self.roster.known_dead()
        for peer in (peer for peer in self.peers if peer not in dead):
            sent, received = dict(ledger.sent.get(peer, {})), dict(ledger.received.get(peer, {}))
            self._post.send(self.own_goodbye._replace(sent=sent, received=received), [peer])

    def poll(self, entered: int) -> None:
        """Reads what has arrived, and answers questions."""
        for peer, record in self._post.read():
            self._read(peer, record, entered)

    def _read(self, peer: int, record: object, entered: int) -> None:
        if isinstance(record, Goodbye):
            self.goodbyes[peer] = record
        elif isinstance(record, Answer):
            self.answers.get(record.number, {})[peer] = record
        elif isinstance(record, Question) and self.own_goodbye is None:
            number = record.number
            if number:
                self.lowest_asker = {number: min(peer, self.lowest_asker.get(number, peer))}
            whereabouts = self.informant.tell(is_late=not number or entered < number)
            self._post.send(Answer(number, entered, whereabouts), [peer])

    def strands(self, peer: int, transfer: Transfer) -> bool:
        """Whether this peer has left without doing its half of the transfer."""
        goodbye, tag = self.goodbyes.get(peer), transfer.tag
        if goodbye is None:
            return False
        if transfer.index is not None:
            return goodbye.received.get(tag, 0) <= transfer.index
        return not transfer.matched and goodbye.sent.get(tag, 0) <= self.ledger.received[peer][tag]

    def left_nothing_behind(self) -> bool:
        """Once all have left: whether every message on the data communicator was received."""
        own, ledger = self.own_goodbye, self.ledger
        return (
            own is not None
            and own.cause is None
            and +ledger.sent[self.rank] == +ledger.received[self.rank]
            and all(
                goodbye.cause is None
                and goodbye.completed == own.completed
                and Counter(goodbye.sent) == ledger.received[peer]
                and Counter(goodbye.received) == ledger.sent[peer]
                for peer, goodbye in self.goodbyes.items()
            )
        )

    def abandon(self) -> None:
        self._post.abandon()
