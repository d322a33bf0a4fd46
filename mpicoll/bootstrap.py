"""Builds what a group stands on: its communicators, its place on the node, its meeting."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from mpi4py import MPI

from mpicoll import progress
from mpicoll.errors import (
    CollectiveError,
    CollectiveTimeout,
    MismatchError,
    Unavailable,
    name_call,
    name_ranks,
    warn_once,
)
from mpicoll.step import Program
from mpicoll.transports.interface import Meeting
from mpicoll.transports.mpi.link import Link, allgather_objects
from mpicoll.transports.mpi.meeting import MpiMeeting
from mpicoll.transports.shm import segment

T = TypeVar("T")

# A copy that timed out cannot be cancelled. The next attempt takes it up, since that is the one
# which a late rank will join.
_unfinished_copies: dict[int, tuple[MPI.Intracomm, MPI.Request]] = {}


@dataclass
class Footing:
    link: Link
    control_comm: MPI.Intracomm
    public_comm: MPI.Intracomm
    meeting: Meeting
    local_rank: int
    local_size: int
    world_ranks: tuple[int, ...]
    gpu_policy: str  # "nccl" or "mpi" if any rank asked for it, else "auto"


def build(comm: MPI.Intracomm, name: str, transport: str, timeout: float | None) -> Footing:
    context = name_call("set-up", name)
    program = _build(comm, context, transport)
    outcome: list[Footing] = []

    def finished() -> bool:
        try:
            next(program)
        except StopIteration as stop:
            outcome.append(stop.value)
        return bool(outcome)

    try:
        if progress.poll_until(finished, timeout):
            return outcome[0]
    finally:
        program.close()
    raise CollectiveTimeout(
        f"{context}: not every rank arrived within {timeout:g} s. All of them have to call init or "
        "from_mpi, in the same order.",
        (rank for rank in range(comm.size) if rank != comm.rank),
    )


def _copy(comm: MPI.Intracomm) -> Program[MPI.Intracomm]:
    if comm.handle not in _unfinished_copies:
        _unfinished_copies[comm.handle] = comm.Idup()
    copy, request = _unfinished_copies[comm.handle]
    while not request.Test():
        yield False
    del _unfinished_copies[comm.handle]
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy


def _build(parent: MPI.Intracomm, context: str, transport: str) -> Program[Footing]:
    comm = yield from _copy(parent)
    asked = yield from allgather_objects(comm, transport)
    # All ranks are here now, so the one call without a nonblocking form cannot wait long.
    node = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
    local_rank, local_size = node.rank, node.size
    node.Free()

    link = Link(comm)
    try:
        meeting = yield from _meeting(link, asked, local_size, context)
    except CollectiveError:
        comm.Free()
        raise
    members, everyone = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    world_ranks = tuple(members.Translate_ranks(None, everyone))
    members.Free()
    everyone.Free()
    control, public = (yield from _copy(comm)), (yield from _copy(comm))
    gpu_policy = next((name for name in ("nccl", "mpi") if name in asked), "auto")
    return Footing(link, control, public, meeting, local_rank, local_size, world_ranks, gpu_policy)


def _meeting(link: Link, asked: list[Any], local_size: int, context: str) -> Program[Meeting]:
    """`asked` is each rank's transport option; "auto" goes along with the others."""
    against_mpi = [rank for rank, transport in enumerate(asked) if transport in ("shm", "nccl")]
    if "mpi" in asked and against_mpi:
        raise MismatchError(
            f'{context}: some ranks asked for transport "mpi", but not {name_ranks(against_mpi)}. '
            "Pass the same transport, and set MPICOLL_TRANSPORT alike, on every rank.",
            against_mpi,
        )
    insisting = "shm" in asked
    if "mpi" in asked or (local_size < link.size and not insisting):
        return MpiMeeting(link)
    try:
        if local_size < link.size:
            raise Unavailable('the group spans nodes. Use transport="auto"')
        return (yield from segment.open_meeting(link))
    except Unavailable as reason:
        if insisting:
            raise CollectiveError(f'{context}: transport "shm" is unavailable: {reason}.') from None
        if link.rank == 0 and link.size > 1:
            warn_once(f"mpicoll: using MPI, which is slower than shared memory: {reason}.")
        return MpiMeeting(link)
