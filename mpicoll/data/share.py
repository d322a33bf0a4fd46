"""A rank's share of the items that rank 0 deals, and the protocol by which it gets them.

A rank has at most one ASK open, and each gets one reply. It sends LEAVE once, when it has had the
last reply or wants no more. Epochs alternate between two tags.
"""

from __future__ import annotations

import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from mpicoll._settings import warn_after
from mpicoll.data.group_calls import PendingCalls, has_ended, said_of
from mpicoll.data.packing import RemoteTraceback
from mpicoll.errors import (
    CollectiveError,
    CollectiveTimeout,
    GroupClosedError,
    PeerError,
    logger,
    name_ranks,
)
from mpicoll.group import Group
from mpicoll.work import Work

# REMIND makes rank 0 look again, as it has no other clock while it waits in the program's own
# calls. STARVE adds that the sender has waited for PATIENCE_SECONDS.
ASK, REMIND, STARVE, LEAVE = range(4)
PATIENCE_SECONDS = 2.0
NAP_SECONDS = 1e-3
_LONGEST_REMINDER_SECONDS = 0.25
# Rank 0 gives up on a rank that it does not hear from, which may only be slow.
_LONGEST_SILENCE_SECONDS = 10.0
_SIGNS_OF_LIFE = 8  # at least, within a timeout


class Reply(NamedTuple):
    items: list[bytes]
    is_last: bool = False
    failure: tuple[str, str] | None = None  # in short, and its traceback


class Share(ABC):
    is_over = False
    """Whether `take` has returned the last item."""
    error: BaseException | None = None
    """To be raised after that item."""
    needs_calls = False
    """Whether other ranks depend on `advance`."""

    @abstractmethod
    def take(self, is_starving: bool) -> list[bytes]:
        """The pickled items that have come. `is_starving` says that the rank can only wait."""

    @abstractmethod
    def advance(self, seconds: float = 0) -> None:
        """Moves messages on, and waits at most that long for items."""

    @abstractmethod
    def leave(self) -> None:
        """Gives up the rest, without waiting. Idempotent."""

    def items(self, watch: Callable[[], None]) -> Iterator[Any]:
        """`watch` is called during a wait, and may raise."""
        advance_at = 0.0
        while not self.is_over:
            items = self.take(True)
            if not items and not self.is_over:
                self.advance(NAP_SECONDS)
                watch()
            for item in items:
                yield pickle.loads(item)
                if monotonic() > advance_at:
                    self.advance()
                    advance_at = monotonic() + NAP_SECONDS
        if self.error is not None:
            raise self.error


class RemoteShare(Share):
    """On the ranks other than 0. The group has no deadline, since a reply may be long in use."""

    def __init__(
        self, group: Group, pending_calls: PendingCalls, tag: int, timeout: float | None
    ) -> None:
        self._group, self._pending_calls, self._tag, self._timeout = (
            group,
            pending_calls,
            tag,
            timeout,
        )
        self._has_left = False
        self._starved_since: float | None = None
        self._remind_at = 0.0
        self._warn_after = warn_after()
        self._reply = self._ask()

    def _tell(self, word: int) -> None:
        self._told_at = monotonic()
        self._post(self._group.isend, word, 0)

    def _ask(self) -> Work:
        self._tell(ASK)
        return self._post(self._group.irecv, 0)

    def _post(self, call: Callable[..., Work], *arguments: int) -> Work:
        try:
            return self._pending_calls.add(call(*arguments, tag=self._tag))
        except GroupClosedError as error:
            if error.ranks in ((), (self._group.rank,)):
                raise
            # It broke in an earlier message, whose failure nobody was waiting for.
            raise PeerError(
                f"dispatch: {name_ranks(error.ranks)} failed. {error}", error.ranks
            ) from None

    def take(self, is_starving: bool) -> list[bytes]:
        if self.is_over:
            return []
        if not self._reply.done():
            if is_starving:
                self._starve(monotonic())
            else:
                self._starved_since = None
            return []
        self._starved_since = None
        with said_of("dispatch"):
            reply: Reply = pickle.loads(self._reply.wait())
        if reply.is_last:
            self.is_over = True
            if reply.failure is not None:
                summary, trace = reply.failure
                self.error = PeerError(f"dispatch: rank 0, which deals, raised {summary}.", [0])
                self.error.__cause__ = RemoteTraceback(f"on rank 0:\n{trace}")
            self.leave()
        else:
            self._reply = self._ask()
        return reply.items

    def _starve(self, now: float) -> None:
        if self._starved_since is None:
            self._starved_since, self._remind_at = now, now + 2 * NAP_SECONDS
        waited = now - self._starved_since
        if self._timeout is not None and waited > self._timeout:
            raise CollectiveTimeout(
                f"dispatch: rank 0 dealt no item within {self._timeout:g} s. Look there for a hang "
                "in the source; if it is only slow, raise group.timeout. If rank 0 waits in "
                "another library's collective, end the pipeline with fullsync().",
                [0],
            )
        if waited > self._warn_after:
            self._warn_after = math.inf
            logger.warning(
                "mpicoll: dispatch: rank %d has waited %.0f s for rank 0 to deal an item",
                self._group.rank,
                waited,
            )
        if now > self._remind_at:
            self._remind_at = now + min(NAP_SECONDS + waited / 4, _LONGEST_REMINDER_SECONDS)
            self._tell(STARVE if waited > PATIENCE_SECONDS else REMIND)

    def advance(self, seconds: float = 0) -> None:
        silence = min(_LONGEST_SILENCE_SECONDS, (self._timeout or math.inf) / _SIGNS_OF_LIFE)
        if not self._has_left and monotonic() - self._told_at > silence:
            self._tell(REMIND)
        if self._starved_since is not None and seconds:  # in one wait, so that it gets to sleep
            seconds = max(seconds, self._remind_at - monotonic())
        has_ended(self._reply, seconds)

    def leave(self) -> None:
        if not self._has_left:
            with suppress(CollectiveError):
                self._tell(LEAVE)
            self._has_left = True


def encoded(reply: Reply) -> Any:
    return np.frombuffer(pickle.dumps(reply, 5), np.uint8)
