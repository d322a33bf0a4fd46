"""Matches the envelopes of point-to-point messages with receives, by MPI's own rules.

MPI could do this itself, but MPICH 5.0 now and then loses a message to a receive that is posted
for any source, in a job with ranks both on this node and on others. Its probes do not.
"""

from __future__ import annotations

import struct
from collections import defaultdict, deque

from mpi4py import MPI

from mpicoll._faults.control import Ledger
from mpicoll.operation import Transfer
from mpicoll.step import Program
from mpicoll.transports.mpi.link import ENVELOPE_TAG, Link, keep_for_ever

_TAG = struct.Struct("<H6x")


class Mailbox:
    def __init__(self, link: Link, ledger: Ledger) -> None:
        self._link, self._ledger = link, ledger
        self._status = MPI.Status()
        self._arriving: dict[int, deque[tuple[bytearray, MPI.Request]]] = {}  # by sender
        # By tag, oldest first.
        self._unclaimed: defaultdict[int, deque[tuple[int, bytearray]]] = defaultdict(deque)
        self._waiting: defaultdict[int, dict[int, Transfer]] = defaultdict(dict)
        self._claimed: dict[int, bytearray] = {}

    def send(self, transfer: Transfer, contents: bytes) -> Program[None]:
        dst, tag = transfer.peer, transfer.tag
        assert dst is not None
        transfer.index = self._ledger.sent[dst][tag]
        self._ledger.sent[dst][tag] += 1
        envelope = _TAG.pack(tag) + contents
        if dst == self._link.rank:
            self._sort(dst, bytearray(envelope))
        else:
            yield from self._link.trade([(dst, envelope)], (), ENVELOPE_TAG)

    def receive(self, transfer: Transfer) -> Program[memoryview]:
        """The contents of the first envelope that suits; `transfer.peer` is then its sender."""
        key, tag = id(transfer), transfer.tag
        for index, (src, envelope) in enumerate(self._unclaimed.get(tag, ())):
            if transfer.peer in (None, src):
                del self._unclaimed[tag][index]
                self._match(transfer, src, envelope)
                break
        else:
            self._waiting[tag][key] = transfer
        try:
            while not transfer.matched:
                has_news = self._collect()
                if not transfer.matched:
                    yield has_news
        except BaseException:
            self._waiting[tag].pop(key, None)
            if self._arriving:
                keep_for_ever(self._arriving)
            raise
        return memoryview(self._claimed.pop(key))[_TAG.size :]

    def _collect(self) -> bool:
        """Sorts what has come. False if nothing has."""
        has_news = False
        if arrival := self._link.accept(ENVELOPE_TAG, self._status):
            self._arriving.setdefault(arrival[0], deque()).append(arrival[1:])
        for src, queue in list(self._arriving.items()) if self._arriving else ():
            while queue and queue[0][1].Test():
                self._sort(src, queue.popleft()[0])
                has_news = True
            if not queue:
                del self._arriving[src]
        return has_news

    def _sort(self, src: int, envelope: bytearray) -> None:
        (tag,) = _TAG.unpack_from(envelope)
        for key, transfer in self._waiting.get(tag, {}).items():
            if transfer.peer in (None, src):
                del self._waiting[tag][key]
                self._match(transfer, src, envelope)
                return
        self._unclaimed[tag].append((src, envelope))

    def _match(self, transfer: Transfer, src: int, envelope: bytearray) -> None:
        self._claimed[id(transfer)] = envelope
        self._ledger.received[src][transfer.tag] += 1
        transfer.peer, transfer.matched = src, True
