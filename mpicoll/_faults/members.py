"""Who a group's ranks are, and which of them this process knows to be gone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mpicoll._launch.processes import Process
from mpicoll._launch.resilience import ended_ranks

# By rank in the job, since a rank that is gone from one group is gone from all.
dead_ranks: set[int] = set()  # certainly
lost_ranks: set[int] = set()  # put out by a shrink for their silence, though they may be alive

# Up to this many, a message to every peer costs no more than a tree's.
FEW_RANKS = 8


def neighbours(rank: int, size: int) -> list[int]:
    """Those a power of two away, round a ring; so each is a neighbour of its neighbours."""
    steps = [1 << power for power in range((size - 1).bit_length())]
    distances = range(1, size) if size <= FEW_RANKS else [*steps, *(-step for step in steps)]
    return list(dict.fromkeys((rank + distance) % size for distance in distances))


@dataclass(frozen=True)
class Roster:
    rank: int
    world_ranks: tuple[int, ...]
    on_node: dict[int, Process | None]  # in rank order
    nodes: tuple[int, ...]  # by rank: a number that only the ranks of one node share

    @property
    def local_rank(self) -> int:
        return list(self.on_node).index(self.rank)

    def among(self, members: Sequence[int]) -> Roster:
        return Roster(
            members.index(self.rank),
            tuple(self.world_ranks[member] for member in members),
            {place: self.on_node[old] for place, old in enumerate(members) if old in self.on_node},
            tuple(self.nodes[member] for member in members),
        )

    def dead(self) -> set[int]:
        """Looks at each process of the node, which takes some 20 microseconds."""
        if own := self.on_node[self.rank]:
            for rank, process in self.on_node.items():
                if process and process.scope == own.scope and process.has_ended():
                    dead_ranks.add(self.world_ranks[rank])
        if len(self.on_node) < len(self.world_ranks):
            dead_ranks.update(ended_ranks())
        return self.known_dead()

    def known_dead(self) -> set[int]:
        return self._members_in(dead_ranks)

    def lost(self) -> set[int]:
        return self._members_in(lost_ranks)

    def _members_in(self, job_ranks: set[int]) -> set[int]:
        if not job_ranks:
            return set()
        return {rank for rank, job_rank in enumerate(self.world_ranks) if job_rank in job_ranks}
