"""Nonblocking messages on a group's data communicator, safe to abandon at any point."""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import starmap
from typing import Any

import numpy as np
from mpi4py import MPI

from mpicoll._arrays.buffers import NOTHING, Buffer
from mpicoll._gpu.grouped import split
from mpicoll.step import Program
from mpicoll.transports.interface import Messages

MEETING_TAG, TRANSFER_TAG, ENVELOPE_TAG, CONTROL_TAG = range(4)
READY_TAG, CREATE_TAG, ELECTION_TAG, CONFIRMATION_TAG, FIRST_PAYLOAD_TAG = range(4, 9)

# The longest single message. MPI may copy one whole without returning, so this bounds the wait
# for a signal handler or a deadline, and keeps counts below 2^31.
WAVE_BYTES = 16 << 20

RECORD_BYTES = 8 << 10

_BYTE = MPI.BYTE
_test_all = MPI.Request.Testall


def keep_for_ever(*objects: object) -> None:
    """Through interpreter shutdown too, which comes before MPI_Finalize."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


# A late peer may still complete these, so they hold their buffers.
_abandoned: dict[int, MPI.Request] = {}
keep_for_ever(_abandoned)


def abandon(receives: Iterable[MPI.Request], others: Iterable[MPI.Request] = ()) -> None:
    """Cancels what can be cancelled, and keeps every buffer alive until MPI has done with it."""
    pending = [request for request in receives if request]
    try:
        for request in () if MPI.Is_finalized() else pending:
            with suppress(MPI.Exception):
                request.Cancel()
    finally:
        _abandoned.update({id(request): request for request in (*pending, *others) if request})


def is_over(request: MPI.Request) -> bool:
    """Well or badly."""
    try:
        return request.Test()
    except MPI.Exception:
        return True


def release_abandoned() -> None:
    """Lets go of the buffers that MPI has done with."""
    for key, request in _abandoned.copy().items():
        with suppress(MPI.Exception):
            if request.Test() and _abandoned.pop(key, None) is request:
                request.free()  # a persistent one outlives its transfer


def collective(start: Callable[..., MPI.Request], *arguments: Any) -> Program[None]:
    """Runs one of MPI's own nonblocking collectives."""
    requests: list[MPI.Request] = []
    try:
        # No bytecode runs between MPI's return and the list, so no signal can lose the request.
        requests.extend(starmap(start, [arguments]))
        while not requests[0].Test():
            yield False
    except BaseException:
        abandon((), requests)
        raise


def tag_count() -> int:
    return int(MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) + 1


class Link:
    has_collectives = True  # whether MPI's own can run on it

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self.comm_ranks: Sequence[int] = range(self.size)
        self.first_tag, self.tags = 0, tag_count() // 2  # the other half is for lanes
        self.isend: Callable[[Any, int, int], MPI.Request] = comm.Isend
        self.irecv: Callable[[Any, int, int], MPI.Request] = comm.Irecv

    def persistent(self, data: Any, peer: int, tag: int, *, sends: bool) -> MPI.Prequest:
        make = self.comm.Send_init if sends else self.comm.Recv_init
        return make(data, self.comm_ranks[peer], self.first_tag + tag)

    def accept(self, tag: int, status: MPI.Status) -> tuple[int, bytearray, MPI.Request] | None:
        """Starts to receive a message of any length from any rank, if one is there."""
        if message := self.comm.Improbe(MPI.ANY_SOURCE, tag, status):
            data = bytearray(status.Get_count())
            return status.Get_source(), data, message.Irecv(data)
        return None

    def discard_unread(self) -> None:
        """At exit, since some MPIs warn of each message that a broken group left behind."""
        status = MPI.Status()
        # Only the short ones: a long one would need its sender's help.
        for tag in (MEETING_TAG, READY_TAG, ELECTION_TAG, CONFIRMATION_TAG):
            with suppress(MPI.Exception):
                while arrival := self.accept(tag, status) or self.accept(tag, status):
                    abandon((), [arrival[2]])
        release_abandoned()

    def allgather_objects(self, value: Any) -> Program[list[Any]]:
        """For the library's own small records."""
        mine = np.frombuffer(pickle.dumps(value), np.uint8)
        lengths = np.empty(self.size, np.int64)
        yield from collective(self.comm.Iallgather, np.array([mine.size], np.int64), lengths)
        joined = np.empty(lengths.sum(), np.uint8)
        yield from collective(self.comm.Iallgatherv, mine, (joined, lengths.tolist()))
        return [pickle.loads(piece.data) for piece in split(joined, lengths.tolist())]

    def await_members(self, members: Sequence[int]) -> Program[None]:
        """A barrier among these ranks alone."""
        place, count = members.index(self.rank), len(members)
        for distance in (1 << bit for bit in range((count - 1).bit_length())):
            after, before = members[(place + distance) % count], members[place - distance]
            yield from self.trade([(after, NOTHING)], [(before, NOTHING)], READY_TAG)

    def create_comm(self, members: Sequence[int]) -> MPI.Intracomm:
        """Blocks beyond any deadline, so only once all the members are known to be about to."""
        everyone = self.comm.Get_group()
        group = everyone.Incl([self.comm_ranks[member] for member in members])
        comm = self.comm.Create_group(group, self.first_tag + CREATE_TAG)
        group.Free()
        everyone.Free()
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        return comm

    def trade(
        self,
        sends: Sequence[tuple[int, Any]],
        receives: Messages,
        tag: int = TRANSFER_TAG,
        copy: tuple[Buffer, Buffer] | None = None,
    ) -> Program[None]:
        """Messages of at most WAVE_BYTES, all in flight at once, beside a local copy."""
        requests: list[MPI.Request] = []
        try:
            # starmap, as in `collective`, so that no signal can lose a request.
            if receives:
                messages = [((data, _BYTE), peer, tag) for peer, data in receives]
                requests += starmap(self.irecv, messages)
            if sends:
                messages = [((data, _BYTE), peer, tag) for peer, data in sends]
                requests += starmap(self.isend, messages)
            if copy is not None:
                copy[0][:] = copy[1]
            if not _test_all(requests):
                yield True
                while not _test_all(requests):
                    yield False
        except BaseException:
            abandon(requests[: len(receives)], requests[len(receives) :])
            raise

    def send_object(self, value: Any, peer: int, tag: int) -> Program[None]:
        """For the library's own records, of at most RECORD_BYTES."""
        return self.trade([(peer, pickle.dumps(value))], (), tag)

    def receive_object(self, peer: int, tag: int) -> Program[Any]:
        inbox = np.empty(RECORD_BYTES, np.uint8)
        yield from self.trade((), [(peer, inbox)], tag)
        return pickle.loads(inbox.data)
