"""A group's side channel: goodbyes, and roll calls that ask where the other ranks are.

A goodbye is the last thing that a rank sends on a group. It says how far the rank got, so that
only the calls which it will never join fail, and so that the communicators are freed only when no
message can be left on them for a later communicator to match.
"""

from __future__ import annotations

import pickle
import struct
from collections import defaultdict
from typing import NamedTuple

from mpicoll._engine._native import BARE_ANSWER, QUESTION, Engine
from mpicoll._engine.call import Kind
from mpicoll._faults.cause import Cause
from mpicoll._faults.late_ranks import Informant, Whereabouts, held_up
from mpicoll._faults.members import Roster

# The number of the collective in which the asker waits; 0 for a message.
_QUESTION = struct.Struct("=BQ")
# The engine's own answer, which needs no GIL: its last call's kind, then as in Answer.
_BARE_ANSWER = struct.Struct("=BbQQ")


class Goodbye(NamedTuple):
    completed: int  # collectives
    sent: dict[int, int]  # messages by tag, to and from the rank that reads this
    received: dict[int, int]
    packets: int  # that were sent to that rank
    cause: Cause | None  # None if the rank simply left
    manner: str  # how it left, such as "closed the group"
    milestone: int


class Answer(NamedTuple):
    number: int  # from the question
    entered: int  # how many collectives the answering rank has issued
    whereabouts: Whereabouts
    is_bare: bool = False


class Transfer(NamedTuple):
    """One direction of a point-to-point call."""

    peer: int  # -1 for any source, until one matches
    tag: int
    place: int  # of a send, among those with its peer and tag; else -1
    matched: int
    finished: int


class Control:
    def __init__(self, engine: Engine, roster: Roster, informant: Informant) -> None:
        self.engine, self.rank, self.size = engine, engine.rank, engine.size
        self.peers = [*range(self.rank + 1, self.size), *range(self.rank)]
        self.roster, self.informant = roster, informant
        self.milestone = 0
        self.goodbyes: dict[int, Goodbye] = {}  # in the order of arrival
        self.answers: dict[int, dict[int, Answer]] = {}  # by the question's number, then by rank
        self.lowest_asker: dict[int, int] = {}  # of the latest collective that was asked about
        self.own_goodbye: Goodbye | None = None
        self._inbox: list[tuple[int, bytes]] = []
        self._told = 0  # how many of `peers` have been sent the goodbye

    @property
    def unreached(self) -> set[int]:
        """The peers for which a record has yet to leave."""
        return self.engine.unreached()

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
        for peer in self.present - self.roster.known_dead():
            self.engine.send(peer, _QUESTION.pack(QUESTION, number))

    def say_goodbye(self, cause: Cause | None, manner: str) -> None:
        """If a signal cuts this short, it goes on from there when it is called again."""
        engine, dead = self.engine, self.roster.known_dead()
        own = self.own_goodbye = Goodbye(engine.completed, {}, {}, 0, cause, manner, self.milestone)
        books: defaultdict[int, tuple[dict[int, int], dict[int, int]]]
        books = defaultdict(lambda: ({}, {}))
        for peer, tag, sent, received in engine.ledger():
            books[peer][0][tag], books[peer][1][tag] = sent, received
        for peer in self.peers[self._told :]:
            (sent_there, received_there), (packets, _) = books[peer], engine.packets(peer)
            record = pickle.dumps(
                own._replace(sent=sent_there, received=received_there, packets=packets)
            )
            # Handlers run only as a call returns, so none comes between the count and the send.
            self._told += 1
            if peer not in dead:
                engine.send(peer, record)

    def poll(self) -> None:
        """Reads what has arrived, and answers questions."""
        self.engine.read_into(self._inbox)
        while self._inbox:
            self._read(*self._inbox[0])
            del self._inbox[0]  # only now, so that no signal can lose it

    def _read(self, peer: int, data: bytes) -> None:
        if data[0] == QUESTION:
            self._answer(peer, _QUESTION.unpack(data)[1])
            return
        if data[0] == BARE_ANSWER:
            _, kind, number, entered = _BARE_ANSWER.unpack(data)
            record = Answer(
                number, entered, held_up(entered, Kind(kind) if kind >= 0 else None), True
            )
        else:
            record = pickle.loads(data)
        if isinstance(record, Answer):
            self.answers.get(record.number, {})[peer] = record
        else:
            self.engine.become_wary()
            self.goodbyes[peer] = record

    def _answer(self, peer: int, number: int) -> None:
        if not self.engine.is_halted:
            if number:
                self.lowest_asker = {number: min(peer, self.lowest_asker.get(number, peer))}
            entered = self.engine.issued
            whereabouts = self.informant.tell(is_late=not number or entered < number)
            self.engine.send(peer, pickle.dumps(Answer(number, entered, whereabouts)))

    def strands(self, peer: int, transfer: Transfer) -> bool:
        """Whether this peer has left without doing its half of the transfer."""
        goodbye, tag = self.goodbyes.get(peer), transfer.tag
        if goodbye is None:
            return False
        if transfer.place >= 0:
            return goodbye.received.get(tag, 0) <= transfer.place
        return not transfer.matched and goodbye.sent.get(tag, 0) <= self.engine.counts(peer, tag)[1]

    def all_left_in_step(self) -> bool:
        """Once all have left: whether only packets can still be on the data communicator."""
        own = self.own_goodbye
        return own is not None and all(
            goodbye.cause is None and goodbye.completed == own.completed
            for goodbye in (own, *self.goodbyes.values())
        )

    def has_all_packets(self) -> bool:
        return all(self.engine.packets(p)[1] >= bye.packets for p, bye in self.goodbyes.items())
