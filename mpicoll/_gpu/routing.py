"""Picks the transport for a call with GPU arrays, from what the ranks have agreed on."""

from __future__ import annotations

from typing import Any

from mpicoll import _settings as settings
from mpicoll._engine._native import DEVICE, HOST, IN_PLACE
from mpicoll._engine.call import ALLTOALL, Kind
from mpicoll._engine.inner import Inner, Program
from mpicoll._gpu import capture, order
from mpicoll._gpu.device import DeviceChoice
from mpicoll._gpu.nccl.connection import Connection, Party, connect
from mpicoll._gpu.nccl.transport import NcclTransport
from mpicoll._gpu.staged import StagedTransport
from mpicoll._gpu.transport import Transport
from mpicoll._gpu.work import DeviceWork, drain
from mpicoll.errors import CollectiveError, Refusal, Unavailable, name_call, warn_once


class Router:
    """A group's NCCL communicators: its own, and those of pairs that talk before it has one."""

    def __init__(
        self,
        group: str,
        inner: Inner,
        choice: DeviceChoice,
        policy: str,
        world_ranks: tuple[int, ...],
    ) -> None:
        self._world_ranks = world_ranks
        self.inner, self.choice, self._engine = inner, choice, inner._engine
        self.connection: Connection | None = None
        self.has_tried = False
        self._group, self._policy = group, policy
        self._problem: Unavailable | None = None
        self._cuda_aware = False  # on every rank
        self._pairs: dict[int, Connection | None] = {}

    def for_collective(
        self, work: DeviceWork | None, on_device: bool, met: int
    ) -> Program[Transport]:
        """`met` has the flags of all ranks. It is this call's turn, if it has GPU arrays here."""
        if capture.flag_of(work):  # then on every rank
            self._check_capture()
        if met & (HOST | DEVICE) == DEVICE:
            yield from self.connect()
            if self.connection is not None and work is not None:
                any_in_place = bool(met & IN_PLACE)
                return NcclTransport(self.inner, self.connection, work, any_in_place=any_in_place)
        order.leave(work)
        return self.staged(work if on_device else None)

    def _check_capture(self) -> None:
        if not self.has_tried and self._policy != "mpi":
            raise Refusal(capture.needs_host("starting NCCL", "Call group.connect() before it"))
        if self.connection is None:
            raise Refusal(capture.needs_host(f"group {self._group!r} has no NCCL, and so"))

    def staged(self, work: DeviceWork | None) -> StagedTransport:
        return StagedTransport(self.inner, work, cuda_aware=self._cuda_aware)

    def connect(self) -> Program[None]:
        if not self.has_tried:
            inner = self.inner
            allgather = inner.allgather_objects
            is_asked = settings.cuda_aware_mpi()
            self._cuda_aware = inner.size > 1 and all((yield from allgather(is_asked)))
            if self._policy != "mpi":
                party = Party(list(range(inner.size)), inner.rank, allgather)
                self.connection = yield from self._connect(party)
            if self.connection is not None:
                kinds = [kind for kind in Kind if kind <= ALLTOALL]
                self.connection.call_names = [name_call(str(k), self._group) for k in kinds]
                self._engine.connection = self.connection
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
        inner = self.inner
        is_first = self._world_ranks[inner.rank] < self._world_ranks[peer]
        if not is_first and not (yield from inner.receive_object(peer, tag)):
            return None
        has_turn = yield from self._take_turn(work)
        if is_first:
            yield from inner.send_object(has_turn, peer, tag)
            if not has_turn:
                return None

        def allgather(value: Any) -> Program[list[Any]]:
            if is_first:
                theirs = yield from inner.receive_object(peer, tag)
                yield from inner.send_object(value, peer, tag)
                return [value, theirs]
            yield from inner.send_object(value, peer, tag)
            return [(yield from inner.receive_object(peer, tag)), value]

        turns, connected = zip(
            *(yield from allgather((has_turn, bool(self.connection)))), strict=True
        )
        connection = None
        if all(turns) and all(connected):
            connection = self.connection
        elif all(turns):
            if peer not in self._pairs:
                members = [inner.rank, peer] if is_first else [peer, inner.rank]
                self._pairs[peer] = yield from self._connect(
                    Party(members, int(not is_first), allgather)
                )
            connection = self._pairs[peer]
        if connection is None:
            order.leave(work)
            return None
        return NcclTransport(self.inner, connection, work, any_in_place=False)

    def _take_turn(self, work: DeviceWork) -> Program[bool]:
        if self._policy == "mpi" or (self.has_tried and self.connection is None):
            return False
        # Its launch would come at a time of its own among other libraries'.
        if order.is_shared() and not work.launch.is_blocking:
            return False
        gpu = work.gpu
        # A collective that has yet to meet may be waiting for this very message.
        while not order.has_collectives():
            if gpu.is_nccl_idle() and order.join_if_empty(work):
                if gpu.is_nccl_idle():
                    return True
                order.leave(work)
            yield False
        return False

    def abort(self) -> None:
        for connection in (self.connection, *self._pairs.values()):
            if connection is not None:
                connection.abort()
        # Those that Python runs are drained with their tasks.
        for operation in self._engine.pending() if self.connection else ():
            for launch in (operation.task is None and operation.launches) or ():
                drain(launch)
