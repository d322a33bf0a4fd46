"""A group's side channel: goodbyes, and roll calls that ask where the other ranks are."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mpicoll._engine._native import ANY_TAG, BARE_ANSWER, LAST_TAG, QUESTION, Engine, Operation
from mpicoll._engine.call import Kind
from mpicoll._faults.cause import Cause
from mpicoll._faults.farewell import Farewell, Order, Report, Tally
from mpicoll._faults.goodbyes import Book, Goodbye, Goodbyes, Inquiry
from mpicoll._faults.late_ranks import Informant, Whereabouts, held_up
from mpicoll._faults.members import FEW_RANKS, Roster
from mpicoll._faults.unreceived import Unreceived
from mpicoll.errors import logger

# The number of the collective in which the asker waits; 0 for a message.
_QUESTION = struct.Struct("=BQ")
# The engine's own answer, which needs no GIL: its last call's kind, then as in Answer.
_BARE_ANSWER = struct.Struct("=BbQQ")


class Answer(NamedTuple):
    number: int  # from the question
    entered: int  # how many collectives the answering rank has issued
    whereabouts: Whereabouts
    is_bare: bool = False
    joining: int = 0  # a hash of the members of the large subgroup that it is making


class Transfer(NamedTuple):
    """One direction of a point-to-point call."""

    peer: int  # -1 for any source, until one matches
    tag: int
    place: int  # of a send, among those with its peer and tag; else -1
    matched: int  # of a send: unless it is known to wait for its receive
    finished: int

    def takes(self, tag: int) -> bool:
        return tag == self.tag or (self.tag == ANY_TAG and tag <= LAST_TAG)


def transfers_of(operation: Operation) -> list[Transfer]:
    return list(map(Transfer._make, operation.transfers))


class Probe(NamedTuple):
    """Each rank on the path is stuck in a send to the next, and the last in one to the reader."""

    path: tuple[int, ...]
    first: Transfer
    last: Transfer
    is_certain: bool


class Reminder:
    """To a rank that is exiting: the sender waits for one of MPI's own messages from it."""


class Leftovers(NamedTuple):
    """What may still be on a group's communicators, now that all ranks have left."""

    messages: bool
    records: bool


def invited_by(operation: Operation) -> tuple[int, ...]:
    """The members of a subgroup in which a rank waits for others that may only be waiting too."""
    return () if (task := operation.task) is None else task.plan.invited


class Control:
    def __init__(self, engine: Engine, roster: Roster, informant: Informant) -> None:
        self.engine, self.rank, self.size = engine, engine.rank, engine.size
        self.peers = [*range(self.rank + 1, self.size), *range(self.rank)]
        self.roster, self.informant = roster, informant
        self.milestone = 0
        self.is_reminded = False
        self.building: tuple[int, ...] = ()  # the members of what this rank is setting up
        self.news = Goodbyes(self.rank, self.size, engine.send, roster.known_dead)
        self.goodbyes = self.news.known
        self.answers: dict[int, dict[int, Answer]] = {}  # by the question's number, then by rank
        self.lowest_asker: dict[int, int] = {}  # of the latest collective that was asked about
        self.probes: dict[tuple[int, int], Probe] = {}  # the latest, by first and last rank
        self._unreceived = Unreceived(informant.group, engine)
        self._farewell = Farewell(self.rank, self.size, engine.send)
        self._inbox: list[tuple[int, bytes]] = []
        # Records, but for the farewell's, and for bare answers, which a counted one follows.
        self._sent = self._received = 0
        self._sent_blindly: set[int] = set()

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
        """The peers that are not known to have left."""
        return set(self.peers) - self.goodbyes.keys()

    def ask(self, number: int, only: Collection[int] | None = None) -> None:
        self.answers = {n: said for n, said in self.answers.items() if 0 in (n, number)}
        self.answers[number] = {}
        asked = self.present if only is None else self.present.intersection(only)
        for peer in asked - self.roster.known_dead():
            self._send(peer, _QUESTION.pack(QUESTION, number))

    def probe(self, peer: int, probe: Probe) -> None:
        if peer not in self.goodbyes and peer not in self.roster.known_dead():
            self._send(peer, pickle.dumps(probe))

    def remind(self, peer: int) -> None:
        self._send(peer, pickle.dumps(Reminder()))

    def _send(self, peer: int, record: bytes) -> None:
        self._sent += 1
        self.engine.send(peer, record)

    def inquire(self, ranks: Collection[int], *, of_witnesses: bool = False) -> None:
        """Asks for the goodbyes of these ranks, now or when they leave."""
        self.news.inquire(ranks, of_witnesses=of_witnesses)
        self.news.flush()

    def say_goodbye(self, cause: Cause | None, manner: str, *, will_answer: bool) -> None:
        """If a signal cuts this short, it goes on from there when it is called again."""
        engine, books = self.engine, dict[int, Book]()
        for peer, tag, sent, received in engine.ledger():
            book = books.setdefault(peer, Book({}, {}, engine.packets(peer)[0]))
            book.sent[tag], book.received[tag] = sent, received
        own = Goodbye(self.rank, engine.completed, books, cause, manner, self.milestone)
        self.news.say(own, will_answer=will_answer)
        self.news.flush()
        if cause is None:
            self._unreceived.report(self.goodbyes.values(), with_arrived=True)

    def speak_up(self) -> None:
        """For a rank that has left, and cannot count on the farewell to come to its end."""
        # Else the others may be freeing the communicator already.
        if not self.news.is_loud and not self._farewell.have_all_left:
            self.news.speak_up()
            self.news.flush()

    def poll(self) -> None:
        """Reads what has arrived, and answers it."""
        self.engine.read_into(self._inbox)
        while self._inbox:
            is_counted = self._read(*self._inbox[0])
            self._received += is_counted
            del self._inbox[0]  # only now, so that no signal can lose it
        self.news.flush()
        if (own := self.news.own) is not None and not self.news.is_loud:
            sent, received = self.engine.packets(None)
            sent, received = sent + self._sent + self.news.sent, received + self._received
            self._farewell.advance(Tally(sent, received, own.completed, own.completed))

    def _read(self, peer: int, data: bytes) -> bool:
        if data[0] == QUESTION:
            self._answer(peer, _QUESTION.unpack(data)[1])
            return True
        if data[0] == BARE_ANSWER:
            _, kind, number, entered = _BARE_ANSWER.unpack(data)
            whereabouts = held_up(entered, Kind(kind) if kind >= 0 else None)
            self.answers.get(number, {})[peer] = Answer(number, entered, whereabouts, True)
            return False
        record = pickle.loads(data)
        if isinstance(record, (Report, Order)):
            self._farewell.hear(peer, record)
            return False
        if isinstance(record, Answer):
            self.answers.get(record.number, {})[peer] = record
        elif isinstance(record, Reminder):
            self.is_reminded = True
        elif isinstance(record, Probe):
            self.probes[record.path[0], peer] = record
        else:
            if isinstance(record, Goodbye):
                self.engine.become_wary()
                if self.news.own is not None and self.news.own.cause is None:
                    self._unreceived.report([record])
            self.news.hear(peer, record)
            if isinstance(record, Goodbye) and record.rank in self._sent_blindly:
                self._report_losses(record)
        return True

    def note_send(self, peer: int) -> None:
        """It has ended after some rank's goodbye, and its peer may have left as well."""
        if not self.news.is_loud and peer not in self._sent_blindly:
            self._sent_blindly.add(peer)
            self.inquire([peer])

    def _report_losses(self, goodbye: Goodbye) -> None:
        peer, received = goodbye.rank, goodbye.book_of(self.rank).received
        sent = sum(sent for to, _, sent, _ in self.engine.ledger() if to == peer)
        self._sent_blindly.discard(peer)
        if lost := sent - sum(received.values()):
            logger.error(
                "mpicoll: rank %d %s without receiving %d of rank %d's messages on group %r.",
                *(peer, goodbye.manner, lost, self.rank, self.informant.group),
            )

    def _answer(self, peer: int, number: int) -> None:
        if self.engine.is_halted:
            self.news.hear(peer, Inquiry(self.rank))
            return
        if number:
            self.lowest_asker = {number: min(peer, self.lowest_asker.get(number, peer))}
        entered = self.engine.issued
        whereabouts = self.informant.tell(is_late=not number or entered < number)
        invited = () if number else next(filter(None, map(invited_by, self.engine.pending())), ())
        joining = hash(self.building or invited)
        self._send(peer, pickle.dumps(Answer(number, entered, whereabouts, False, joining)))

    def strands(self, peer: int, transfer: Transfer) -> bool:
        """Whether this peer has left without doing its half of the transfer."""
        goodbye, tag = self.goodbyes.get(peer), transfer.tag
        if goodbye is None:
            return False
        book = goodbye.book_of(self.rank)
        if transfer.place >= 0:
            return book.received.get(tag, 0) <= transfer.place
        return not transfer.matched and not self._awaits(transfer, peer, book.sent)

    def has_sent_to_itself(self, receive: Transfer) -> bool:
        sent = {tag: count for peer, tag, count, _ in self.engine.ledger() if peer == self.rank}
        return self._awaits(receive, self.rank, sent)

    def _awaits(self, receive: Transfer, sender: int, sent: Mapping[int, int]) -> bool:
        """Whether a message that suits it was sent, and not yet received."""
        tags = filter(receive.takes, sent) if receive.tag == ANY_TAG else [receive.tag]
        return any(sent.get(tag, 0) > self.engine.counts(sender, tag)[1] for tag in tags)

    def leftovers(self) -> Leftovers | None:
        """None while any rank may still need this one, or a packet that will come is on its way."""
        own = self.news.own
        if own is None or not self.is_flushed:
            return None
        if not self.news.is_loud:
            is_in_step = self._farewell.verdict
            return None if is_in_step is None else Leftovers(not is_in_step, False)
        if self.present:
            return None
        # Only in a small group is a goodbye the last record that a rank sends.
        if self.size > FEW_RANKS:
            return Leftovers(True, True)
        byes = self.goodbyes.values()
        if any(bye.cause or bye.completed != own.completed for bye in (own, *byes)):
            return Leftovers(True, False)
        packets = self.engine.packets
        has_all = all(packets(bye.rank)[1] >= bye.book_of(self.rank).packets for bye in byes)
        return Leftovers(False, False) if has_all else None
