"""A group's side channel: goodbyes, and roll calls that ask where the other ranks are.

A goodbye is the last thing that a rank sends on a group. It says how far the rank got, so that
only the calls which it will never join fail, and so that the communicators are freed only when no
message can be left on them for a later communicator to match.
"""

from __future__ import annotations

import pickle
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from mpi4py import MPI

from mpicoll.cause import Cause
from mpicoll.operation import Transfer
from mpicoll.transports.mpi.link import abandon


class Goodbye(NamedTuple):
    completed: int  # collectives
    sent: dict[int, int]  # messages by tag, to and from the rank that reads this
    received: dict[int, int]
    cause: Cause | None  # None if the rank simply left
    manner: str  # how it left, such as "closed the group"


class Question(NamedTuple):
    number: int  # of the collective in which the asker waits


class Answer(NamedTuple):
    number: int  # from the question
    entered: int  # how many collectives the answering rank has issued


@dataclass
class Ledger:
    """How many point-to-point messages this rank has sent and matched, by peer and tag."""

    sent: defaultdict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    received: defaultdict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))


class Control:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self.ledger = Ledger()
        self.goodbyes: dict[int, Goodbye] = {}  # in the order of arrival
        self.answers: dict[int, Answer] = {}
        self.lowest_asker: dict[int, int] = {}  # of the latest collective that was asked about
        self.own_goodbye: Goodbye | None = None
        self._status = MPI.Status()
        self._sending: list[tuple[int, MPI.Request]] = []
        self._arriving: deque[tuple[int, bytearray, MPI.Request]] = deque()

    @property
    def peers(self) -> list[int]:
        return [*range(self.rank + 1, self.size), *range(self.rank)]

    @property
    def is_flushed(self) -> bool:
        return not self._sending

    @property
    def all_have_left(self) -> bool:
        return len(self.goodbyes) == self.size - 1

    def _send(self, peer: int, record: object) -> None:
        self._sending.append((peer, self.comm.Isend(pickle.dumps(record), peer)))

    def ask(self, number: int) -> None:
        self.answers = {}
        for peer in self.peers:
            if peer not in self.goodbyes:
                self._send(peer, Question(number))

    def say_goodbye(self, completed: int, cause: Cause | None, manner: str) -> None:
        self.own_goodbye = Goodbye(completed, {}, {}, cause, manner)
        ledger = self.ledger
        for peer in self.peers:
            sent, received = dict(ledger.sent.get(peer, {})), dict(ledger.received.get(peer, {}))
            self._send(peer, self.own_goodbye._replace(sent=sent, received=received))

    def poll(self, entered: int) -> None:
        """Reads what has arrived, and answers questions."""
        comm, status = self.comm, self._status
        # Twice, because a probe may only set off the progress that the next one sees.
        while message := comm.Improbe(status=status) or comm.Improbe(status=status):
            data = bytearray(status.Get_count())
            self._arriving.append((status.Get_source(), data, message.Irecv(data)))
        for _ in range(len(self._arriving)):
            peer, data, request = self._arriving[0]
            if request.Test():
                self._read(peer, pickle.loads(data), entered)
                self._arriving.popleft()
            else:
                self._arriving.rotate(-1)
        if self._sending:
            self._sending = [(peer, sent) for peer, sent in self._sending if not sent.Test()]

    def _read(self, peer: int, record: object, entered: int) -> None:
        if isinstance(record, Goodbye):
            self.goodbyes[peer] = record
        elif isinstance(record, Answer):
            self.answers[peer] = record
        elif isinstance(record, Question) and self.own_goodbye is None:
            lowest = min(peer, self.lowest_asker.get(record.number, peer))
            self.lowest_asker = {record.number: lowest}
            self._send(peer, Answer(record.number, entered))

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
        abandon((), [*(sent for _, sent in self._sending), *(r for _, _, r in self._arriving)])
