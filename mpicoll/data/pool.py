"""The rank's side of its workers, for one epoch. It has no thread: the loop's calls drive it."""

from __future__ import annotations

import select
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from time import monotonic
from typing import Any

from mpicoll.data.backlog import Backlog
from mpicoll.data.channel import END, ERROR, ITEM, SEEN, Channel
from mpicoll.data.packing import LARGE_BYTES, pack, unpack
from mpicoll.data.process import Child
from mpicoll.data.share import Share
from mpicoll.data.trail import Trail
from mpicoll.data.worker import FEED, FeedFailed, WorkerError, raise_again

_TEND_SECONDS = 1e-3
_REAP_SECONDS = 0.2
_GRACE_SECONDS = 0.5  # for the `finally` blocks of a worker's stages


class _Worker:
    def __init__(self, name: str, streams: list[int], channel: Channel) -> None:
        self.name, self.streams, self.channel = name, streams, channel
        self.child = Child()

    @property
    def has_finished(self) -> bool:
        return all(self.channel.streams[number].is_complete for number in self.streams)


class Pool:
    def __init__(self, rank: int, window: int, trails: Mapping[int, Trail]) -> None:
        self._rank, self._window, self._trails = rank, window, trails
        self._workers: list[_Worker] = []
        self._live: dict[int, _Worker] = {}  # by socket
        self._poller = select.poll()
        self._feed: _Feed | None = None
        self._tend_at = self._reap_at = 0.0

    def add(self, main: Callable[[Channel], None], streams: list[int]) -> None:
        near, far = Channel.pair()
        worker = _Worker(f"worker {len(self._workers)} of rank {self._rank}", streams, near)
        self._workers.append(worker)
        with far.socket:
            worker.child.start(lambda: main(far))
        self._live[near.socket.fileno()] = worker
        self._poller.register(near.socket, select.POLLIN)

    def feed_from(self, share: Share, buffer: int, unit: int) -> None:
        self._feed = _Feed(share, self._workers, buffer, unit)

    def collect(self, number: int) -> Iterator[Any]:
        """A stream's items, from each worker in turn, so that their order is always the same."""
        turns = deque(worker for worker in self._workers if number in worker.streams)
        while turns:
            worker = turns[0]
            inbox = worker.channel.streams[number].inbox
            if monotonic() > self._tend_at:
                self._tend(None)
            while not inbox:
                self._tend(worker)
            kind, parts = worker.channel.take(number, self._window)
            if kind == ITEM:
                turns.rotate(-1)
                yield unpack(parts)
            elif kind == SEEN:
                for split, start, checksums in unpack(parts):
                    self._trails[split].add(start, checksums)
            elif kind == END:
                turns.popleft()
            else:
                try:
                    raise_again(parts, worker.name)
                except FeedFailed:
                    assert self._feed is not None and self._feed.share.error is not None
                raise self._feed.share.error

    def watch(self) -> None:
        """For a rank that is waiting for something else: raises if a worker has died."""
        self._tend(None)

    def _tend(self, awaited: _Worker | None) -> None:
        """Feeds the workers, reads what they sent, and raises if one has died."""
        patience = _REAP_SECONDS if awaited else 0
        if self._feed is not None and self._feed.top_up(awaited):
            patience = min(patience, _TEND_SECONDS)
        if awaited is not None:
            awaited.channel.flush()  # it may be waiting for acknowledgements that found no room
        for descriptor, events in self._poller.poll(patience * 1000):
            worker = self._live[descriptor]
            worker.channel.receive()
            if events & select.POLLHUP:
                self._retire(descriptor)
        now = monotonic()
        self._tend_at = now + _TEND_SECONDS
        if now > self._reap_at:
            self._reap_at = now + _REAP_SECONDS
            # A process that the worker forked may be keeping its socket open.
            for descriptor in [d for d, w in self._live.items() if w.child.has_ended()]:
                self._retire(descriptor)

    def _retire(self, descriptor: int) -> None:
        worker = self._live.pop(descriptor)
        self._poller.unregister(descriptor)
        while worker.channel.receive():
            pass
        if not worker.has_finished:
            worker.child.end_by(monotonic() + _GRACE_SECONDS)
            raise WorkerError(
                f"{worker.name} (process {worker.child.pid}) {worker.child.fate}. Look for a lack "
                "of memory or a crash in a stage; with workers=0 the stages run in the rank itself"
            )

    def close(self) -> None:
        workers, self._workers = self._workers, []
        deadline = monotonic() + _GRACE_SECONDS
        with ExitStack() as stack:
            for worker in workers:
                stack.callback(worker.channel.close)
                stack.callback(worker.child.end_by, deadline)
            if self._feed is not None:
                stack.callback(self._feed.close)
            for worker in workers:
                worker.channel.hang_up()


class _Feed:
    """Deals the rank's share to its workers, `unit` items to each in turn."""

    def __init__(self, share: Share, workers: list[_Worker], buffer: int, unit: int) -> None:
        self.share = share
        self._buffer, self._unit, self._dealt = max(buffer, unit), unit, 0
        self._backlogs = {worker: Backlog(self._buffer) for worker in workers}
        self._turns = deque(workers)

    def top_up(self, awaited: _Worker | None) -> bool:
        """Never waits. False once there is nothing more to see to."""
        backlogs, share = self._backlogs, self.share
        for worker in [w for w in backlogs if w.has_finished]:
            backlogs.pop(worker).close()
        # The rank reads no other worker before this one, so their full backlogs cannot hold it up.
        is_starving = (
            awaited in backlogs and not backlogs[awaited] and not awaited.channel.streams[FEED].sent
        )
        share.advance()
        if backlogs and (is_starving or not any(b.is_full() for b in backlogs.values())):
            for item in share.take(is_starving):
                if (backlog := backlogs.get(self._turns[0])) is not None:
                    backlog.append(item)
                self._dealt += 1
                if self._dealt % self._unit == 0:
                    self._turns.rotate(-1)
        for worker, backlog in list(backlogs.items()):
            channel = worker.channel
            while backlog and channel.streams[FEED].has_room(self._buffer):
                bundle = backlog.pop_some(LARGE_BYTES)
                channel.put(ITEM, FEED, pack(bundle), len(bundle))
            if share.is_over and not backlog:
                channel.put(END if share.error is None else ERROR, FEED, [b""])
                backlogs.pop(worker).close()
        for worker in self._turns:
            worker.channel.flush()
        return bool(backlogs) or share.needs_calls or any(w.channel.outbox for w in self._turns)

    def close(self) -> None:
        for backlog in self._backlogs.values():
            backlog.close()
