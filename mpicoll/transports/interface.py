"""What the layers above ask of a transport."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mpicoll._arrays.buffers import Buffer
from mpicoll._engine.call import Kind
from mpicoll.step import Program, Step, Verdict

# Flat bytes, each with the peer that they go to or come from.
Messages = Sequence[tuple[int, Buffer]]
BlockingCall = Callable[[Kind, Any, Any, Any, Any], Any]


def peers_of(rank: int, size: int) -> list[int]:
    """Starting after its own rank, so that ranks do not all turn to rank 0 first."""
    return [*range(rank + 1, size), *range(rank)]


class FastPath(Protocol):
    """Runs plainly valid blocking calls without the schedule, posting what the schedule would."""

    direct: bool  # whether it may: nothing is queued, and the group is open
    label_key: int
    label: str
    issued: int  # the group's collectives so far, on whichever path

    @property
    def busy(self) -> bool:
        """Whether a step has begun and not ended."""

    def journal(self) -> list[tuple[int, int, Any, Any, int, int, str, float]]:
        """The last calls that it finished."""

    def bind(
        self,
        op_codes: dict[str, int],
        waiting_threads: set[int],
        general: BlockingCall,
        resume: BlockingCall,
        interrupted: Callable[[BaseException], None],
        /,
    ) -> None:
        """`general` gets the calls that it declines, `resume` those it began and cannot finish
        promptly, and `interrupted` an exception that left a step half done."""

    def call(self, kind: Kind, x: Any, out: Any, op: Any, root: Any, /) -> Any: ...


class Meeting(ABC):
    """How a group's ranks compare signatures."""

    name: str
    fast_path: FastPath | None = None

    @abstractmethod
    def meet(self, step: Step) -> Program[Verdict]:
        """Posts the step's signature and reads the others'. Moves the data too, if it can."""

    def behind(self) -> list[int]:
        """The ranks that the current step is seen to wait for, where that needs no asking."""
        return []

    @abstractmethod
    def abandon(self) -> None:
        """The group is broken: gives up the current step."""

    def release(self) -> None:  # noqa: B027
        """The group has ended: frees what the meeting holds."""


class Transport(ABC):
    """Moves the data of a call that ranks have agreed on."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.peers = peers_of(rank, size)

    @abstractmethod
    def exchange(
        self,
        sends: Messages,
        receives: Messages,
        copy: tuple[Buffer, Buffer] | None = None,
        *,
        in_place: bool = False,
    ) -> Program[None]:
        """Grouped send/recv: all proceed together, as does the local `copy` (to, from).

        Both ends know each message's length, and skip the empty ones. If `in_place`, a send may be
        the very memory of the receive from the same peer.
        """

    @abstractmethod
    def move(self, step: Step) -> Program[None]:
        """Carries out the step's movement."""
