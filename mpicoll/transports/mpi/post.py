"""Small pickled records among a link's ranks, sent and read without ever waiting."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mpi4py import MPI

from mpicoll.transports.mpi.link import Link, abandon, is_over


class Post:
    """What goes to or comes from a dead rank is dropped, whatever MPI makes of it."""

    def __init__(self, link: Link, tag: int) -> None:
        self._link, self._tag = link, tag
        self._status = MPI.Status()
        self._sending: list[tuple[int, MPI.Request]] = []
        self._arriving: deque[tuple[int, bytearray, MPI.Request]] = deque()

    @property
    def unreached(self) -> set[int]:
        """The ranks for which a record has yet to leave."""
        return {peer for peer, _ in self._sending}

    def send(self, record: object, peers: Iterable[int]) -> None:
        data = pickle.dumps(record)
        for peer in peers:
            with suppress(MPI.Exception):
                self._sending.append((peer, self._link.isend(data, peer, self._tag)))

    def read(self) -> list[tuple[int, Any]]:
        """What has arrived since the last call, with its senders."""
        accept, tag, status, arriving = self._link.accept, self._tag, self._status, self._arriving
        # Twice, because a probe may only set off the progress that the next one sees.
        try:
            while arrival := accept(tag, status) or accept(tag, status):
                arriving.append(arrival)
        except MPI.Exception:
            pass
        records = []
        for _ in range(len(arriving)):
            peer, data, request = arriving[0]
            try:
                if not request.Test():
                    arriving.rotate(-1)
                    continue
                records.append((peer, pickle.loads(data)))
            except MPI.Exception:
                pass
            arriving.popleft()
        if self._sending:
            self._sending = [(peer, sent) for peer, sent in self._sending if not is_over(sent)]
        return records

    def abandon(self) -> None:
        abandon((), [*(sent for _, sent in self._sending), *(r for _, _, r in self._arriving)])
