"""Keeps the ranks in step through one epoch.

Before each item the ranks agree, in one small allreduce, on whether all have one. The first other
outcome is the last such call. Every epoch closes with one allgather of how it ended on each rank.
A rank that fails or leaves issues both without waiting, so it holds nobody up.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from mpicoll.data.group_calls import PendingCalls, has_ended, said_of
from mpicoll.errors import CollectiveError, MismatchError, PeerError, name_ranks, quote
from mpicoll.group import Group
from mpicoll.work import Work

# The highest wins. BYSTANDER is a rank that failed only because another did.
_READY, _ENDED, _BYSTANDER, _LEFT, _FAILED = range(5)
_UNUSED = "had data, and delivered none"
_REPORT = np.dtype([("status", "u1"), ("text", "S511")])
_WATCH_SECONDS = 0.2


class Lockstep:
    def __init__(self, group: Group, pending_calls: PendingCalls) -> None:
        self._group, self._pending_calls = group, pending_calls
        self._flag = np.empty(1, np.int32)
        self._is_stepping, self._is_settling = True, False
        self._reports: Work | None = None
        self._open_step: Work | None = None
        self._last_words: tuple[int, str] | None = None
        self._ending = ""
        self._leaving = threading.RLock()

    def steps(
        self,
        items: Iterator[Any],
        raise_own_fault: Callable[[], None],
        watch: Callable[[], None] | None,
        *,
        is_fresh: bool,
        has_data: bool,
    ) -> Iterator[Any]:
        """`raise_own_fault` raises an error of this rank's that another rank has met first.
        `watch` is called during a wait for the other ranks, and may raise. `is_fresh` says that
        no earlier run delivered a part of the epoch, and `has_data` that a source is not empty."""
        for item in items:
            if (outcome := self._step(_READY, watch)) != _READY:
                has_data = True
                break
            is_fresh = False
            yield item
        else:
            outcome = self._step(_ENDED, watch)
        self._ending = _UNUSED if is_fresh and has_data else ""
        self._is_stepping = False
        if outcome == _BYSTANDER:
            raise_own_fault()
        if outcome != _ENDED:
            self.end()
            self.check()

    def _step(self, status: int, watch: Callable[[], None] | None) -> int:
        flag = self._flag
        flag[0] = status
        try:
            if watch is None:
                return int(self._group.allreduce(flag, op="max", out=flag)[0])
            step = self._open_step = self._group.iallreduce(flag, op="max", out=flag)
            while not has_ended(step, _WATCH_SECONDS):
                watch()
            self._open_step = None
            return int(step.wait()[0])
        except CollectiveError:
            with said_of("fullsync"):  # not around the call, which takes less time than a `with`
                raise

    def end(self) -> None:
        """This rank has reached the end of the epoch."""
        self._report(_ENDED, self._ending)

    def leave(self, error: BaseException | None) -> None:
        if self._last_words is None:
            if error is None:
                self._last_words = _LEFT, "left the loop early, by a break or an exception"
            else:
                status = _BYSTANDER if isinstance(error, CollectiveError) else _FAILED
                self._last_words = status, f"raised {quote(error)}"
        if (step := self._open_step) is None:
            self.settle()
        else:  # its outcome decides which calls come next
            step.add_done_callback(lambda _: self.settle())
            self._pending_calls.add(step)

    def settle(self) -> None:
        """After `leave`: makes the epoch's last calls, once a step that is still open has ended."""
        with self._leaving, suppress(CollectiveError):  # the others see a broken group too
            if (words := self._last_words) is None or self._is_settling:
                return
            self._is_settling = True  # any call made here may run the step's callback
            try:
                if self._open_step is not None:
                    self._is_stepping = self._open_step.wait()[0] == _READY
                    self._open_step = None
                self._report(*words)
            finally:
                self._is_settling = False

    def _report(self, status: int, text: str) -> None:
        group = self._group
        if self._is_stepping:
            self._pending_calls.add(group.iallreduce(np.array([status], np.int32), op="max"))
            self._is_stepping = False
        if self._reports is None:
            report = np.array([(status, text.encode(errors="replace"))], _REPORT)
            self._reports = self._pending_calls.add(group.iallgather(report))

    def check(self) -> None:
        """After `end`: waits for the other ranks, and raises unless all ended well."""
        assert self._reports is not None
        with said_of("fullsync"):
            reports = self._reports.wait()[:, 0]
        worst = reports["status"].max()
        if worst != _ENDED:
            ranks = np.flatnonzero(reports["status"] == worst).tolist()
            texts = reports["text"]
            alike = [rank for rank in ranks if texts[rank] == texts[ranks[0]]]
            raise PeerError(
                f"fullsync: {name_ranks(alike)} {texts[ranks[0]].decode(errors='replace')}. The "
                "epoch is cut short; the loader can start another, or load a state.",
                ranks,
            )
        if (is_unused := reports["text"] == _UNUSED.encode()).any():
            empty = np.flatnonzero(~is_unused).tolist()
            raise MismatchError(
                f"fullsync: the epoch delivered nothing, though there is data: "
                f"{name_ranks(empty) if empty else 'some rank'} had no item. Give each rank at "
                "least one: use fewer ranks or smaller batches, or shard records instead of files.",
                empty,
            )
