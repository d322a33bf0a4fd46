"""What carries a call that has a GPU array on some rank."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mpicoll._arrays.buffers import Buffer
from mpicoll._engine.inner import Messages, Program
from mpicoll._gpu.step import Step


def peers_of(rank: int, size: int) -> list[int]:
    """Starting after its own rank, so that ranks do not all turn to rank 0 first."""
    return [*range(rank + 1, size), *range(rank)]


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

    def can_group(self, step: Step) -> bool:
        """Whether `move_together` does better for such steps than packing them would."""
        return False

    def move_together(self, steps: Sequence[Step]) -> Program[None]:
        """For steps of which none reads what another writes."""
        for step in steps:
            yield from self.move(step)
