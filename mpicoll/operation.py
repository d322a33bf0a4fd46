"""A call in flight, and what it needs of the schedule that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, Protocol

from mpicoll._engine.call import Kind
from mpicoll._gpu.work import DeviceWork
from mpicoll.errors import logger
from mpicoll.step import Program


class Runner(Protocol):
    lock: Lock

    def advance(self) -> bool:
        """Polls each pending operation once. True if any got further."""

    def listen(self) -> None:
        """Answers other ranks' questions."""

    def interrupt(self, error: BaseException) -> None:
        """Breaks the group, because a wait was cut short by this exception."""

    def check_process(self, kind: Kind) -> None:
        """Raises in a forked child, which must not touch its parent's work."""


@dataclass(slots=True)
class Transfer:
    """One direction of a point-to-point call."""

    peer: int | None  # None for any source, until one matches
    tag: int
    index: int | None = None  # of a send, among those with its peer and tag
    matched: bool = False
    finished: bool = False


class Operation:
    __slots__ = (
        *("kind", "program", "runner", "transfers", "number", "started", "timeout", "warned"),
        *("done", "result", "error", "callbacks", "dropped", "works", "launched", "on_end"),
        "__weakref__",
    )

    def __init__(
        self, kind: Kind, program: Program[Any], runner: Runner, transfers: Sequence[Transfer] = ()
    ) -> None:
        self.kind = kind
        self.program = program
        self.runner = runner
        self.transfers = transfers
        self.works: Sequence[DeviceWork] = ()
        self.launched = False  # its result is known, and only the device has yet to finish
        self.number = 0  # of a collective, counted from 1 in its group; 0 for point to point
        self.started = 0.0
        self.timeout: float | None = None
        self.warned = False
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.callbacks: list[Callable[[], object]] = []
        self.on_end: Callable[[BaseException | None], None] | None = None  # under the lock
        self.dropped = False  # nobody is left to see its outcome

    def end(self, result: object, error: BaseException | None) -> None:
        if self.on_end is not None:
            self.on_end(error)
        self.result, self.error, self.done = result, error, True

    def drop(self) -> None:
        self.dropped = True
        self.log_unseen_failure()

    def log_unseen_failure(self) -> None:
        if self.done and self.error is not None:
            logger.error("mpicoll: a Work that nobody waited for failed: %s", self.error)
