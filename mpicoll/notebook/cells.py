"""Runs cells one at a time, sees that each ends on all ranks, and repairs the groups after it.

All of it happens on one thread of its own, so that an interrupt in the notebook can never leave a
cell sent to half of the engines.
"""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import copy
from functools import partial
from queue import SimpleQueue
from typing import Any

from mpicoll._clock import awake
from mpicoll._faults.cause import Cause
from mpicoll.errors import logger, name_ranks, quote
from mpicoll.notebook import engine
from mpicoll.notebook.balance import Unmatched, by_group, is_whole, unmatched_calls
from mpicoll.notebook.connection import Connection, Listener
from mpicoll.notebook.failures import cell_error, consequences, skipped_call
from mpicoll.notebook.output import Output
from mpicoll.notebook.reports import Blame, Failure, GroupKey, Status

# From the first failure: until the other ranks are interrupted, and until the cell ends without
# those that take no notice.
_GRACE_SECONDS = 1.0
PATIENCE_SECONDS = 2.0
# How often running ranks are asked for their calls, or interrupted.
_TICK_SECONDS = 0.1
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


class Cell:
    """Code for some of the engines: a %%px cell, or a call of `Cluster.run`."""

    def __init__(
        self, targets: Sequence[int], send: Callable[[int, Listener], Future[Any]]
    ) -> None:
        self.targets = targets
        self.send = send
        self.output = Output()
        self.replies: dict[int, Any] = {}  # ipyparallel's futures, by rank
        self.is_interrupted = False
        self.last_words: list[str] = []  # where an interrupt found each rank
        self.error: Exception | None = None
        self.sent = threading.Event()  # or never will be
        self.ended = threading.Event()


class _Supervision:
    """Follows one cell until every rank has ended it."""

    def __init__(self, connection: Connection, cell: Cell) -> None:
        self._connection, self._cell = connection, cell
        self.statuses: dict[int, Status] = {}
        self.failures: dict[int, Failure] = {}  # in order of arrival
        self.running = set(connection.ranks)  # until a rank's last status is in
        self.unmatched: dict[GroupKey, Unmatched] = {}
        self._skipped: list[Unmatched] = []
        self._asked: dict[int, tuple[Future[Any], bool]] = {}  # and whether that is the last
        self._news = threading.Event()
        self._failed_at = math.inf
        self._tick_at = awake() + _TICK_SECONDS

    def run(self) -> None:
        cell = self._cell
        for rank in cell.targets:
            cell.replies[rank] = cell.send(rank, partial(cell.output.add, rank))
            cell.replies[rank].add_done_callback(lambda _: self._news.set())
        cell.sent.set()
        while self.running:
            self._news.wait(max(0, self._tick_at - awake()))
            self._news.clear()
            self._connection.check()
            now = awake()
            is_tick = now >= self._tick_at
            if is_tick:
                self._tick_at = now + _TICK_SECONDS
            self._survey(is_tick)
            if is_tick or not self.running:
                self._break_unmatched()
            if self.failures or self.unmatched or cell.is_interrupted:
                self._failed_at = min(self._failed_at, now)
            # Again and again, since a rank ignores it until it has begun the cell.
            if is_tick and (cell.is_interrupted or now > self._failed_at + _GRACE_SECONDS):
                self._connection.interrupt(r for r in self.running if not self._has_replied(r))
            if self.running and now > self._failed_at + PATIENCE_SECONDS:
                self._conclude()
                cell.ended.set()
        self._conclude()

    def _has_replied(self, rank: int) -> bool:
        return rank not in self._cell.replies or self._cell.replies[rank].done()

    def _survey(self, is_tick: bool) -> None:
        """Asks ranks that have ended for their status and, once any has, the others too."""
        for rank, (asked, is_last) in list(self._asked.items()):
            if asked.done():
                del self._asked[rank]
                self.statuses[rank] = self._connection.answer(asked)
                if is_last:
                    self.running.remove(rank)
                    if failure := self._failure(rank):
                        self.failures[rank] = failure
        any_has_ended = len(self.running) < len(self._connection.ranks)
        for rank in self.running - self._asked.keys():
            if (is_last := self._has_replied(rank)) or (is_tick and any_has_ended):
                asked = self._connection.ask(rank, "status")
                asked.add_done_callback(lambda _: self._news.set())
                self._asked[rank] = asked, is_last

    def _failure(self, rank: int) -> Failure | None:
        if rank not in self._cell.replies:
            return None
        failure, reply = self.statuses[rank].failure, self._cell.replies[rank].result()
        if failure is None and isinstance(reply, Exception):  # as from a result's repr
            text = _COLOURS.sub("", getattr(reply, "traceback", "") or quote(reply)).strip()
            return Failure(Blame.OWN, text.splitlines()[-1], f"{text}\n")
        return failure

    def _break_unmatched(self) -> None:
        """Ranks that wait in such a call get a PeerError."""
        ended = self.statuses.keys() - self.running
        for call in unmatched_calls(self.statuses, ended):
            if call.group in self.unmatched:
                continue
            self.unmatched[call.group] = call
            if raised := [rank for rank in self.failures if rank in call.absent]:
                text = f"rank {raised[0]} raised {self.failures[raised[0]].summary}"
            else:
                text = skipped_call(call, self._cell.targets)
                self._skipped.append(call)
            members = call.group.world_ranks
            absent = tuple(map(members.index, call.absent))
            cause = Cause(text, "Those are ranks of the world", absent)
            for rank in members:
                self._connection.ask(rank, "break_group", call.group, cause)

    def _conclude(self) -> None:
        cell = self._cell
        if cell.ended.is_set():
            return
        busy = [rank for rank in self.running if not self._has_replied(rank)]
        cell.last_words = consequences(self.failures, busy)
        if self.failures or self._skipped or busy:
            cell.error = cell_error(self.failures, self._skipped, cell.targets, busy)


class Conductor:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._queue: SimpleQueue[Cell | None] = SimpleQueue()
        self._unfinished: dict[Cell, None] = {}  # in order
        self.statuses: dict[int, Status] = {}  # after the last cell
        threading.Thread(target=self._serve, name="mpicoll-cells", daemon=True).start()

    def submit(self, cell: Cell) -> None:
        self._connection.check()
        self._unfinished[cell] = None
        self._queue.put(cell)

    def interrupt(self) -> None:
        for cell in list(self._unfinished):
            cell.is_interrupted = True

    def busy_ranks(self) -> list[int]:
        replies = [item for cell in list(self._unfinished) for item in list(cell.replies.items())]
        return [rank for rank, reply in replies if not reply.done()]

    def stop(self) -> None:
        self._queue.put(None)
        self._connection.close("the cluster is stopped", gently=not self.busy_ranks())

    def _serve(self) -> None:
        while cell := self._queue.get():
            try:
                if not cell.is_interrupted:
                    supervision = _Supervision(self._connection, cell)
                    supervision.run()
                    self.statuses = supervision.statuses
                    cell.ended.set()
                    self._repair(supervision)
            except Exception as error:
                # What state the engines are in is no longer known.
                self._connection.close(f"the cluster has ended on {quote(error)}")
                if not cell.ended.is_set():
                    cell.error = copy(self._connection.closed)
            finally:
                del self._unfinished[cell]
                cell.sent.set()
                cell.ended.set()
            del cell  # and with it its arguments and results

    def _repair(self, last: _Supervision) -> None:
        """Decided here for all ranks at once, since each of them may not have heard of a break."""
        renew, drop = [], []
        for key, tallies in by_group(last.statuses).items():
            if len(tallies) < len(key.world_ranks):
                drop.append(key)  # Some members closed it, or never finished building it.
            elif key in last.unmatched or not is_whole(key, tallies):
                renew.append(key)
        if not (renew or drop or last.failures):
            return
        connection, news = self._connection, threading.Event()
        replies = [connection.apply(rank, engine.repair, renew, drop) for rank in connection.ranks]
        for reply in replies:
            reply.add_done_callback(lambda _: news.set())
        while not all(reply.done() for reply in replies):
            news.wait(_TICK_SECONDS)
            news.clear()
            connection.check()
        if problems := {rank: r.result() for rank, r in enumerate(replies) if r.result()}:
            logger.warning(
                "mpicoll: %s could not rebuild %s. Save the engines' variables, which are "
                "unharmed, and start a new cluster.",
                name_ranks(problems),
                problems[min(problems)],
            )
