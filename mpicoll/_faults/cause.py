"""Why a group broke, and the error that this gives on each rank."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from mpicoll.errors import (
    CollectiveError,
    CollectiveTimeout,
    GroupClosedError,
    MismatchError,
    PeerError,
    name_ranks,
)

REBUILD = "mpicoll.init() on all ranks builds a fresh one"
RECOVER = f"{REBUILD}, and shrink() one of the ranks that are left"


class Cause(NamedTuple):
    """Ranks pass it on unchanged, so all blame the same ones."""

    text: str
    remedy: str
    ranks: tuple[int, ...]
    is_timeout: bool = False
    details: str = ""  # lines on where the ranks stand
    is_mismatch: bool = False

    @classmethod
    def fault_of(cls, rank: int, deed: str) -> Cause:
        return cls(f"rank {rank} {deed}", f"See what rank {rank} printed", (rank,))

    @classmethod
    def death_of(cls, ranks: Collection[int]) -> Cause:
        remedy = "Look for a crash there, or a kill for lack of memory"
        return cls(f"{name_ranks(ranks)} died", remedy, tuple(sorted(ranks)))

    @classmethod
    def two_threads(cls, rank: int) -> Cause:
        """The first thread's call fails too: on another rank it may have met the second's."""
        deed = "issued collectives from two threads at once, which ranks may pair wrongly"
        return cls.fault_of(rank, f"{deed}. Give each thread a group of its own, made with dup()")

    def is_fault_of(self, rank: int) -> bool:
        return self.ranks == (rank,) and not self.is_timeout

    def error(self, context: str, rank: int) -> CollectiveError:
        state = f"The group is broken; {RECOVER}."
        if self.is_fault_of(rank):
            return GroupClosedError(f"{context}: {self.text}. {state}", self.ranks)
        otherwise = MismatchError if self.is_mismatch else PeerError
        error_type = CollectiveTimeout if self.is_timeout else otherwise
        return error_type(
            f"{context}: {self.text}. {self.remedy}. {state}{self.details}", self.ranks
        )
