"""Builds what a group stands on: its communicators, its place on the node, its meeting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread
from typing import TypeVar

from mpi4py import MPI

from mpicoll._engine import progress
from mpicoll._faults.members import Roster
from mpicoll._launch.processes import this_process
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
from mpicoll.transports.mpi.lane import Lane
from mpicoll.transports.mpi.link import Link
from mpicoll.transports.mpi.meeting import MpiMeeting
from mpicoll.transports.shm import segment

T = TypeVar("T")

_JOIN_SECONDS = 1e-3

# A copy that timed out cannot be cancelled. The next attempt takes it up, since that is the one
# which a late rank will join.
_unfinished_copies: dict[int, tuple[MPI.Intracomm, MPI.Request]] = {}


@dataclass
class Footing:
    link: Link
    control_link: Link
    public_comm: MPI.Intracomm | None  # on a lane, None until it is asked for
    meeting: Meeting
    roster: Roster
    transports: frozenset[str]  # every option that some rank asked for

    @property
    def gpu_policy(self) -> str:
        return next((name for name in ("nccl", "mpi") if name in self.transports), "auto")

    def free(self, *, may_hold_messages: bool) -> None:
        if self.public_comm is not None:
            self.public_comm.free()
        if not isinstance(self.link, Lane):
            self.control_link.comm.Free()
            # Else it is leaked, so that no later communicator meets its stale messages.
            if not may_hold_messages:
                self.link.comm.Free()


def drive(
    program: Program[T], timeout: float | None, is_hopeless: Callable[[], bool] = bool
) -> T | None:
    """Runs a program that belongs to no group's schedule. None if it was given up."""
    outcome: list[T] = []

    def finished() -> bool:
        try:
            next(program)
        except StopIteration as stop:
            outcome.append(stop.value)
        return bool(outcome) or is_hopeless()

    try:
        progress.poll_until(finished, timeout)
    finally:
        program.close()
    return outcome[0] if outcome else None


def build(comm: MPI.Intracomm, name: str, transport: str, timeout: float | None) -> Footing:
    context = name_call("set-up", name)
    if footing := drive(_build(comm, context, transport), timeout):
        return footing
    raise CollectiveTimeout(
        f"{context}: not every rank arrived within {timeout:g} s. All of them have to call init or "
        "from_mpi, in the same order.",
        (rank for rank in range(comm.size) if rank != comm.rank),
    )


def build_comm(parent: Footing, members: Sequence[int]) -> Program[MPI.Intracomm]:
    # A rank that failed in the call before never gets here, so none blocks in MPI waiting for it.
    yield from parent.link.await_members(members)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        return parent.link.create_comm(members)
    # If a member dies now, MPI never returns. Then only that thread is lost.
    made: Future[MPI.Intracomm] = Future()

    def make() -> None:
        try:
            made.set_result(parent.link.create_comm(members))
        except Exception as error:
            made.set_exception(error)

    maker = Thread(target=make, name="mpicoll-create", daemon=True)
    maker.start()
    while maker.is_alive():
        maker.join(_JOIN_SECONDS)
        yield False
    return made.result()


def build_part(parent: Footing, members: Sequence[int], name: str) -> Program[Footing]:
    comm = yield from build_comm(parent, members)
    roster = parent.roster.among(members)
    return (yield from _complete(comm, roster, parent.transports, name_call("set-up", name)))


def build_on_lane(
    lane: Lane, roster: Roster, transports: frozenset[str], name: str
) -> Program[Footing]:
    meeting = yield from _meeting(lane, roster, transports, name_call("shrink", name))
    return Footing(lane, lane, None, meeting, roster, transports)


def _copy(comm: MPI.Intracomm) -> Program[MPI.Intracomm]:
    if comm.handle not in _unfinished_copies:
        _unfinished_copies[comm.handle] = comm.Idup()
    copy, request = _unfinished_copies[comm.handle]
    while not request.Test():
        yield False
    del _unfinished_copies[comm.handle]
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy


def _ranks_in(outer: MPI.Intracomm, inner: MPI.Comm) -> tuple[int, ...]:
    members, everyone = inner.Get_group(), outer.Get_group()
    ranks = tuple(members.Translate_ranks(None, everyone))
    members.Free()
    everyone.Free()
    return ranks


def _build(parent: MPI.Intracomm, context: str, transport: str) -> Program[Footing]:
    comm = yield from _copy(parent)
    offers = yield from Link(comm).allgather_objects((transport, this_process()))
    asked, processes = zip(*offers, strict=True)
    against_mpi = [rank for rank, transport in enumerate(asked) if transport in ("shm", "nccl")]
    if "mpi" in asked and against_mpi:
        comm.Free()
        raise MismatchError(
            f'{context}: some ranks asked for transport "mpi", but not {name_ranks(against_mpi)}. '
            "Pass the same transport, and set MPICOLL_TRANSPORT alike, on every rank.",
            against_mpi,
        )
    # All ranks are here now, so the one call without a nonblocking form cannot wait long.
    node = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
    on_node = {rank: processes[rank] for rank in _ranks_in(comm, node)}
    node.Free()
    roster = Roster(comm.rank, _ranks_in(MPI.COMM_WORLD, comm), on_node)
    return (yield from _complete(comm, roster, frozenset(asked), context))


def _complete(
    comm: MPI.Intracomm, roster: Roster, transports: frozenset[str], context: str
) -> Program[Footing]:
    link = Link(comm)
    try:
        meeting = yield from _meeting(link, roster, transports, context)
    except CollectiveError:
        comm.Free()
        raise
    control, public = (yield from _copy(comm)), (yield from _copy(comm))
    return Footing(link, Link(control), public, meeting, roster, transports)


def _meeting(
    link: Link, roster: Roster, transports: frozenset[str], context: str
) -> Program[Meeting]:
    insisting, spans_nodes = "shm" in transports, len(roster.on_node) < link.size
    if "mpi" in transports or (spans_nodes and not insisting):
        return MpiMeeting(link)
    try:
        if spans_nodes:
            raise Unavailable('the group spans nodes. Use transport="auto"')
        return (yield from segment.open_meeting(link))
    except Unavailable as reason:
        if insisting:
            raise CollectiveError(f'{context}: transport "shm" is unavailable: {reason}.') from None
        if link.rank == 0 and link.size > 1:
            warn_once(f"mpicoll: using MPI, which is slower than shared memory: {reason}.")
        return MpiMeeting(link)
