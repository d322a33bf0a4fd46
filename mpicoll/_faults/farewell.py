"""Finds out that all ranks have left a group, and that no message of theirs is still on its way.

Counts of messages go up a tree in waves, the first once a rank and all below it have left. If a
wave's sends are as many as the receives of the wave before, none is left (Mattern's four counters).
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import NamedTuple

_FAN_OUT = 4


class Tally(NamedTuple):
    sent: int
    received: int
    least: int  # collectives that any of the ranks has completed
    most: int


class Report(NamedTuple):
    wave: int
    tally: Tally


class Order(NamedTuple):
    wave: int  # to report next
    verdict: bool | None = None  # or the end: whether all ranks completed the same collectives


class Farewell:
    """A signal may cut any method short, and it can then be called again."""

    def __init__(self, rank: int, size: int, send: Callable[[int, bytes], None]) -> None:
        self._rank, self._send = rank, send
        self._children = range(_FAN_OUT * rank + 1, min(_FAN_OUT * (rank + 1) + 1, size))
        self._order = Order(1)
        self._reports: dict[int, Report] = {}
        self._reported = 0
        self._received_before = -1
        self._outbox: list[tuple[int, bytes]] = []

    @property
    def have_all_left(self) -> bool:
        return self._order.wave > 1

    @property
    def verdict(self) -> bool | None:
        return None if self._outbox else self._order.verdict

    def hear(self, peer: int, record: Report | Order) -> None:
        if isinstance(record, Report):
            self._reports[peer] = record
        elif record.wave > self._order.wave:
            self._outbox += self._for_children(record)
            self._order = record

    def _for_children(self, order: Order) -> list[tuple[int, bytes]]:
        return [(child, pickle.dumps(order)) for child in self._children]

    def advance(self, own: Tally) -> None:
        """For a rank that has left, and has answered all that it has received."""
        wave, verdict = self._order
        below = [report.tally for report in self._reports.values() if report.wave == wave]
        if verdict is None and self._reported < wave and len(below) == len(self._children):
            sent, received, least, most = zip(own, *below, strict=True)
            tally = Tally(sum(sent), sum(received), min(least), max(most))
            if self._rank:
                self._outbox += [((self._rank - 1) // _FAN_OUT, pickle.dumps(Report(wave, tally)))]
            else:
                is_over = tally.sent == self._received_before
                order = Order(wave + 1, tally.least == tally.most if is_over else None)
                self._outbox += self._for_children(order)
                self._order, self._received_before = order, tally.received
            self._reported = wave
        while self._outbox:
            peer, record = self._outbox[0]
            del self._outbox[0]
            self._send(peer, record)
