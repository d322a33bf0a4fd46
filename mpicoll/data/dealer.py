"""Rank 0's part in dispatch: reads the stages once, and deals their items to the ranks.

A thread reads, and never touches MPI. Requests are answered from the callback of a receive, which
runs in the background or in any wait on any group. So rank 0 goes on dealing while it waits in the
program's own collectives, at every thread level, and after it has left the epoch.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing
from time import monotonic

from mpicoll import ANY_SOURCE
from mpicoll.data.backlog import Backlog
from mpicoll.data.group_calls import PendingCalls, has_ended
from mpicoll.data.iterators import Iterators
from mpicoll.data.packing import pack, trace_of
from mpicoll.data.share import ASK, LEAVE, PATIENCE_SECONDS, STARVE, Reply, Share, encoded
from mpicoll.errors import CollectiveError, CollectiveTimeout, name_ranks, quote
from mpicoll.group import Group
from mpicoll.work import Work

_JOIN_SECONDS = 0.5


class Reader:
    """Keeps a backlog for each rank, and pauses when the next item's is full."""

    def __init__(self, build: Callable[[], Iterators], ranks: int, span: int, buffer: int) -> None:
        self.error: BaseException | None = None
        self._failure: tuple[str, str] | None = None
        self._ranks, self._span = ranks, span
        self._changed = threading.Condition()
        self._backlogs = {rank: Backlog(buffer) for rank in range(ranks)}
        self._has_ended = self._is_paused = False
        self._stretch, self._stretch_at = 1, 0.0
        self._thread = threading.Thread(
            target=self._read, args=(build,), name="mpicoll-dispatch", daemon=True
        )
        self._thread.start()

    def _read(self, build: Callable[[], Iterators]) -> None:
        try:
            with closing(build()) as iterators:
                for index, item in enumerate(iterators.outputs[0]):
                    rank = index // self._span % self._ranks
                    if rank in self._backlogs:
                        self._put(rank, pack(item, whole=True)[0])
                    if self._has_ended or not self._backlogs:
                        break
        except BaseException as error:
            self.end(error)
        self.end(None)

    def _put(self, rank: int, item: bytes) -> None:
        with self._changed:
            while (backlog := self._backlogs.get(rank)) is not None and not self._has_ended:
                self._is_paused = backlog.is_full(self._stretch)
                if not self._is_paused:
                    backlog.append(item)
                    if len(backlog) == 1:
                        self._changed.notify_all()
                    return
                self._changed.wait()
            self._is_paused = False

    def end(self, error: BaseException | None) -> None:
        with self._changed:
            if not self._has_ended:
                self._has_ended, self.error = True, error
                if error is not None:
                    self._failure = quote(error), trace_of(error)
                self._changed.notify_all()

    def take(self, rank: int) -> Reply:
        with self._changed:
            backlog = self._backlogs[rank]
            if items := backlog.pop_some():
                self._changed.notify_all()
            if backlog or not self._has_ended:
                return Reply(items)
            return Reply(items, True, self._failure)

    def wait(self, rank: int, seconds: float) -> None:
        with self._changed:
            if not self._backlogs.get(rank) and not self._has_ended:
                self._changed.wait(seconds)

    def stretch(self) -> None:
        """Lets the backlogs double, onto disk: the slow rank may be waiting for the starved one."""
        with self._changed:
            if self._is_paused and monotonic() > self._stretch_at:
                self._stretch *= 2
                self._stretch_at = monotonic() + PATIENCE_SECONDS / 2
                self._changed.notify_all()

    def drop(self, rank: int) -> None:
        with self._changed:
            if (backlog := self._backlogs.pop(rank, None)) is not None:
                backlog.close()
                self._changed.notify_all()

    def join(self, seconds: float | None = _JOIN_SECONDS) -> bool:
        """Waits for the stages' `finally` blocks. False if the source is still in a read."""
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)
        return not self._thread.is_alive()


class Dealer(Share):
    def __init__(
        self, reader: Reader, group: Group | None, pending_calls: PendingCalls, tag: int
    ) -> None:
        self.reader, self._group, self._pending_calls, self._tag = reader, group, pending_calls, tag
        self.has_failed = False
        self._present = set(range(1, group.size if group else 1))
        self._asking: set[int] = set()
        self._heard: deque[Work | None] = deque()
        self._heard_at = monotonic()
        self._serving = threading.Lock()
        self._listening: Work | None = None
        self._starved_since: float | None = None
        self._serve(None)

    @property
    def needs_calls(self) -> bool:  # type: ignore[override]
        return bool(self._present)

    def _serve(self, request: Work | None) -> None:
        """Any thread may come here, and a call made here may come here again."""
        self._heard.append(request)
        while self._heard and self._serving.acquire(blocking=False):
            try:
                while self._heard:
                    if (request := self._heard.popleft()) is not None:
                        self._listening = None
                        self._heed(*request.wait())
                self._answer()
            except Exception as error:
                self.reader.end(error)
                if isinstance(error, CollectiveError):  # the group is broken, as all ranks know
                    while self._present:
                        self.reader.drop(self._present.pop())
                    self._asking.clear()
            finally:
                self._serving.release()

    def _heed(self, word: int, rank: int) -> None:
        self._heard_at = monotonic()
        if word == ASK:
            self._asking.add(rank)
        elif word == STARVE and rank in self._asking:
            self.reader.stretch()
        elif word == LEAVE:
            if rank in self._asking:
                self._reply(rank, Reply([], True))
            self.reader.drop(rank)
            self._present.discard(rank)

    def _answer(self) -> None:
        if self._group is not None and self._present and self._listening is None:
            request = self._group.irecv(ANY_SOURCE, tag=self._tag, return_source=True)
            self._listening = request
            request.add_done_callback(self._serve)
        for rank in list(self._asking):
            reply = self.reader.take(rank)
            if reply.items or reply.is_last:
                self._reply(rank, reply)

    def _reply(self, rank: int, reply: Reply) -> None:
        assert self._group is not None
        self._asking.remove(rank)
        self._pending_calls.add(self._group.isend(encoded(reply), rank, tag=self._tag))

    def take(self, is_starving: bool) -> list[bytes]:
        reply = self.reader.take(0)
        if reply.is_last:
            self.is_over, self.error = True, self.reader.error
        if reply.items or not is_starving:
            self._starved_since = None
        elif self._starved_since is None:
            self._starved_since = monotonic()
        elif monotonic() - self._starved_since > PATIENCE_SECONDS:
            self.reader.stretch()
        return reply.items

    def advance(self, seconds: float = 0) -> None:
        if seconds:
            self.reader.wait(0, seconds)
        if (listening := self._listening) is not None:
            listening.done()
        if self._asking:
            self._serve(None)

    def leave(self) -> None:
        self.reader.drop(0)
        if not self._present:
            self.reader.join()

    def fail(self, error: BaseException) -> None:
        """Tells the ranks that want more that they will get none."""
        self.has_failed = True
        self.reader.end(error)
        self._serve(None)

    def finish(self, timeout: float | None) -> None:
        """Deals until every rank has had its share or has left."""
        self._heard_at = monotonic()
        while present := set(self._present):
            if timeout is not None and monotonic() - self._heard_at > timeout:
                error = CollectiveTimeout(
                    f"dispatch: {name_ranks(present)} neither took more items nor left the epoch "
                    f"within {timeout:g} s. Close the loader on every rank.",
                    present,
                )
                self.fail(error)
                raise error
            self._serve(None)
            if (listening := self._listening) is not None:
                has_ended(listening, 0.1)
        self.reader.join()
