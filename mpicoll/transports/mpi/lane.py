"""A link among some ranks of a communicator, on a range of its tags.

MPI makes a communicator of fewer ranks only in blocking calls, which never return if a member dies
meanwhile. So the survivors of a failure make none: they take a lane on the one that they had.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from mpicoll.errors import CollectiveError
from mpicoll.step import Program
from mpicoll.transports.mpi.link import Link, abandon, tag_count

_FEWEST_TAGS = 1024
_MOST_LANES = 1 << 16


class Lane(Link):
    has_collectives = False

    def __init__(self, parent: Link, members: Sequence[int]) -> None:
        """Takes the tags that follow the parent's, which may still hold stale messages."""
        super().__init__(parent.comm)
        self.rank, self.size = members.index(parent.rank), len(members)
        self.comm_ranks = [parent.comm_ranks[member] for member in members]
        self.first_tag = parent.first_tag + parent.tags
        self.tags = max(_FEWEST_TAGS, tag_count() // 2 // _MOST_LANES)
        if self.first_tag + self.tags > tag_count():
            raise CollectiveError(
                "shrink has used up MPI's tags. Restart the job, or replace a shrunken group with "
                "its dup() now and then"
            )
        self._places = {comm_rank: place for place, comm_rank in enumerate(self.comm_ranks)}
        self.isend, self.irecv = self._isend, self._irecv

    def _isend(self, data: Any, peer: int, tag: int) -> MPI.Request:
        return self.comm.Isend(data, self.comm_ranks[peer], self.first_tag + tag)

    def _irecv(self, data: Any, peer: int, tag: int) -> MPI.Request:
        return self.comm.Irecv(data, self.comm_ranks[peer], self.first_tag + tag)

    def accept(self, tag: int, status: MPI.Status) -> tuple[int, bytearray, MPI.Request] | None:
        while arrival := super().accept(self.first_tag + tag, status):
            sender, data, request = arrival
            if sender in self._places:
                return self._places[sender], data, request
            abandon((), [request])  # from a rank that has yet to learn that it is out
        return None

    def allgather_objects(self, value: Any) -> Program[list[Any]]:
        """Each round doubles what a rank has: its own value, and those of the ranks after it."""
        rank, size, values = self.rank, self.size, [value]
        while (have := len(values)) < size:
            before, after = (rank - have) % size, (rank + have) % size
            mine, length = pickle.dumps(values[: size - have]), np.empty(1, np.int64)
            yield from self.trade([(before, np.array([len(mine)], np.int64))], [(after, length)])
            theirs = np.empty(length[0], np.uint8)
            yield from self.trade([(before, mine)], [(after, theirs)])
            values += pickle.loads(theirs.data)
        return values[size - rank :] + values[: size - rank]
