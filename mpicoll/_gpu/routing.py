"""Picks the transport for a call with GPU arrays, from what the ranks have agreed on."""

from __future__ import annotations

from typing import Any

from mpicoll._calls.arguments import Arrays
from mpicoll._gpu import order
from mpicoll._gpu.device import DeviceChoice
from mpicoll._gpu.nccl.connection import Connection, Party, connect
from mpicoll._gpu.nccl.transport import NcclTransport
from mpicoll._gpu.staged import StagedTransport
from mpicoll._gpu.work import DeviceWork
from mpicoll.errors import CollectiveError, Refusal, Unavailable, warn_once
from mpicoll.step import HOST, IN_PLACE, Program
from mpicoll.transports.interface import Transport
from mpicoll.transports.mpi.awareness import is_cuda_aware
from mpicoll.transports.mpi.transport import MpiTransport


class Router:
    """A group's NCCL communicators: its own, and those of pairs that talk before it has one."""

    def __init__(
        self,
        group: str,
        host: MpiTransport,
        choice: DeviceChoice,
        policy: str,
        world_ranks: tuple[int, ...],
    ) -> None:
        self._world_ranks = world_ranks
        self.host, self.choice = host, choice
        self.connection: Connection | None = None
        self.has_tried = False
        self._group, self._policy = group, policy
        self._problem: Unavailable | None = None
        self._cuda_aware = False  # on every rank
        self._pairs: dict[int, Connection | None] = {}

    def for_collective(self, arrays: Arrays | None, flags: int) -> Program[Transport]:
        """`flags` are those of all ranks. It is this call's turn, if it has GPU arrays here."""
        work = None if arrays is None else arrays.work
        if not flags & HOST:
            yield from self.connect()
            if self.connection is not None and work is not None:
                any_in_place = bool(flags & IN_PLACE)
                return NcclTransport(self.host, self.connection, work, any_in_place=any_in_place)
        if work is not None:
            order.leave(work.turn)
        return self.staged(arrays)

    def staged(self, arrays: Arrays | None) -> StagedTransport:
        work = arrays.work if arrays is not None and arrays.on_device else None
        return StagedTransport(self.host, work, cuda_aware=self._cuda_aware)

    def connect(self) -> Program[None]:
        if not self.has_tried:
            link = self.host.link
            allgather = link.allgather_objects
            self._cuda_aware = all((yield from allgather(is_cuda_aware())))
            if self._policy != "mpi":
                party = Party(list(range(link.size)), link.rank, allgather)
                self.connection = yield from self._connect(party)
            self.has_tried = True
        if self._policy == "nccl" and self.connection is None and self._problem is not None:
            message = f'group {self._group!r}: transport "nccl" is unavailable: {self._problem}.'
            raise Refusal(CollectiveError(message, self._problem.ranks))

    def _connect(self, party: Party) -> Program[Connection | None]:
        try:
            return (yield from connect(self.choice, party))
        except Unavailable as problem:
            self._problem = problem
            if party.rank == 0 and self._policy != "nccl":
                warn_once(
                    f"mpicoll: GPU arrays go through MPI, which is slower than NCCL: {problem}."
                )
            return None

    def for_message(self, work: DeviceWork, peer: int, tag: int) -> Program[Transport | None]:
        """For a transfer with a GPU array at both ends, whose other end is calling this too.

        Returns NCCL with the turn taken, or None for the fallback. Nothing else orders a transfer
        among the two ranks' other launches, so it takes a turn at which both have nothing running.
        The lower rank of the job takes its turn first; so a ring of them cannot deadlock.
        """
        link = self.host.link
        is_first = self._world_ranks[link.rank] < self._world_ranks[peer]
        if not is_first and not (yield from link.receive_object(peer, tag)):
            return None
        has_turn = yield from self._take_turn(work)
        if is_first:
            yield from link.send_object(has_turn, peer, tag)
            if not has_turn:
                return None

        def allgather(value: Any) -> Program[list[Any]]:
            if is_first:
                theirs = yield from link.receive_object(peer, tag)
                yield from link.send_object(value, peer, tag)
                return [value, theirs]
            yield from link.send_object(value, peer, tag)
            return [(yield from link.receive_object(peer, tag)), value]

        turns, connected = zip(
            *(yield from allgather((has_turn, bool(self.connection)))), strict=True
        )
        connection = None
        if all(turns) and all(connected):
            connection = self.connection
        elif all(turns):
            if peer not in self._pairs:
                members = [link.rank, peer] if is_first else [peer, link.rank]
                self._pairs[peer] = yield from self._connect(
                    Party(members, int(not is_first), allgather)
                )
            connection = self._pairs[peer]
        if connection is None:
            order.leave(work)
            return None
        return NcclTransport(self.host, connection, work, any_in_place=False)

    def _take_turn(self, work: DeviceWork) -> Program[bool]:
        if self._policy == "mpi" or (self.has_tried and self.connection is None):
            return False
        gpu = work.gpu
        # A collective that has yet to meet may be waiting for this very message.
        while not order.has_collectives():
            if gpu.is_nccl_idle() and order.join_if_empty(work, is_transfer=True):
                if gpu.is_nccl_idle():
                    return True
                order.leave(work)
            yield False
        return False

    def abort(self) -> None:
        for connection in (self.connection, *self._pairs.values()):
            if connection is not None:
                connection.abort()
