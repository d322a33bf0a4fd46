"""Who has left a group, and how far each got, so that only the calls which it never joins fail.

A rank that fails, or leaves a small group, is loud: it tells every peer. Any other tells only its
neighbours, the ranks that it has exchanged messages with, and those that ask. Each rank passes on
to its neighbours the earliest goodbye that it knows of, which is the one that dooms collectives.
"""

from __future__ import annotations

import math
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mpicoll._faults.cause import Cause
from mpicoll._faults.members import FEW_RANKS, neighbours


class Book(NamedTuple):
    """Of one rank with one peer."""

    sent: dict[int, int]  # messages by tag
    received: dict[int, int]
    packets: int  # that it sent by MPI


class Goodbye(NamedTuple):
    rank: int
    completed: int  # collectives
    books: dict[int, Book]  # by peer
    cause: Cause | None  # None if the rank simply left
    manner: str  # how it left, such as "closed the group"
    milestone: int
    is_whole: bool = True  # else it has its reader's book alone, and cannot be passed on
    is_loud: bool = False

    def book_of(self, peer: int) -> Book:
        return self.books.get(peer) or Book({}, {}, 0)


class Inquiry(NamedTuple):
    about: int  # the rank whose goodbye is wanted, now or once there is one


class Goodbyes:
    """A signal may cut any method short, and it can then be called again."""

    def __init__(
        self,
        rank: int,
        size: int,
        send: Callable[[int, bytes], None],
        dead: Callable[[], set[int]],
    ) -> None:
        self._rank, self._size, self._send, self._dead = rank, size, send, dead
        self.neighbours = neighbours(rank, size)
        self.known: dict[int, Goodbye] = {}  # of the peers, in the order of arrival
        self.own: Goodbye | None = None
        self.is_loud = size <= FEW_RANKS
        self.sent = 0  # records
        self._earliest = math.inf
        self._askers: defaultdict[int, set[int]] = defaultdict(set)
        self._asked: dict[bool, set[int]] = {False: set(), True: set()}  # of witnesses or not
        self._due: deque[tuple[int, Goodbye | Inquiry]] = deque()
        self._told: dict[tuple[int, int, bool], None] = {}

    def say(self, own: Goodbye, *, will_answer: bool) -> None:
        """A rank that may not answer inquiries for a long time tells every peer."""
        self.own = own
        if self.is_loud or own.cause is not None:
            self.speak_up()
        else:
            self._tell(own, own.books if will_answer else range(self._size))
            self._learn(own)

    def speak_up(self) -> None:
        """Every rank that hears this does the same, once it has left."""
        if self.own is not None:
            peers = (*range(self._rank + 1, self._size), *range(self._rank))
            self._tell(self.own._replace(is_loud=True), peers)
        self.is_loud = True

    def inquire(self, ranks: Iterable[int], *, of_witnesses: bool = False) -> None:
        """A rank's neighbours can answer for it if it is dead, or holds the GIL."""
        asked = self._asked[of_witnesses]
        for about in set(ranks) - asked - self.known.keys() - {*self.neighbours, self._rank}:
            witnesses = neighbours(about, self._size) if of_witnesses else []
            self._due += [(peer, Inquiry(about)) for peer in (about, *witnesses)]
            asked.add(about)

    def hear(self, peer: int, record: Goodbye | Inquiry) -> None:
        if isinstance(record, Inquiry):
            self._askers[record.about].add(peer)
            goodbye = self.own if record.about == self._rank else self.known.get(record.about)
            if goodbye is not None and goodbye.is_whole and not self.is_loud:
                self._tell(goodbye, [peer])
        elif record.rank != self._rank:
            if record.is_whole or record.rank not in self.known:
                self.known[record.rank] = record
            if record.is_loud and not self.is_loud:
                self.speak_up()
            elif record.is_whole and not self.is_loud:
                self._learn(record)

    def _learn(self, goodbye: Goodbye) -> None:
        if goodbye.completed < self._earliest or goodbye.rank == self._rank:
            self._due += [(peer, goodbye) for peer in self.neighbours]
            self._earliest = min(self._earliest, goodbye.completed)
        self._tell(goodbye, self._askers.get(goodbye.rank, ()))

    def _tell(self, goodbye: Goodbye, peers: Iterable[int]) -> None:
        # A neighbour gets the whole one, to pass on.
        skipped = self.neighbours if goodbye.rank == self._rank and not goodbye.is_loud else ()
        self._due += [
            (peer, goodbye._replace(books={peer: goodbye.book_of(peer)}, is_whole=False))
            for peer in peers
            if peer not in skipped
        ]

    def flush(self) -> None:
        dead = self._dead() if self._due else ()
        while self._due:
            peer, record = self._due[0]
            data = pickle.dumps(record)
            if isinstance(record, Inquiry):
                key = peer, ~record.about, False
            else:
                key = peer, record.rank, record.is_loud
            if key not in self._told and peer not in dead and peer not in (key[1], self._rank):
                # Handlers run only as a call returns, so none comes between these three.
                self._told[key] = None
                self.sent += 1
                self._send(peer, data)
            del self._due[0]
