"""Builds what a group stands on: its communicators, its place on the node, its engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import starmap
from threading import Thread
from typing import TypeVar

from mpi4py import MPI

from mpicoll._engine import _native, progress, tags
from mpicoll._engine.call import ALLGATHER, BARRIER, Call
from mpicoll._engine.inner import Inner, Program
from mpicoll._engine.link import Lane, Link
from mpicoll._faults.members import Roster
from mpicoll._groups import segment
from mpicoll._groups.roll_call import RollCall
from mpicoll._launch.processes import this_process
from mpicoll.errors import (
    CollectiveError,
    MismatchError,
    TransportFailure,
    Unavailable,
    name_call,
    name_ranks,
    raise_first_problem,
    warn_once,
)

T = TypeVar("T")

_JOIN_SECONDS = 1e-3

# A copy that timed out cannot be cancelled. The next attempt takes it up, since that is the one
# which a late rank will join.
_unfinished_copies: dict[int, tuple[MPI.Intracomm, MPI.Request]] = {}


@dataclass
class Footing:
    link: Link
    control_link: Link
    public_comm: MPI.Intracomm | None  # it may be None until it is asked for
    engine: _native.Engine
    roster: Roster
    transports: frozenset[str]  # every option that some rank asked for
    sharing: segment.Sharing | None = None  # None if all has to go through MPI

    @property
    def transport(self) -> str:
        """What carries host arrays between the farthest ranks."""
        return "shm" if self.sharing and self.sharing.nodes == 1 else "mpi"

    @property
    def gpu_policy(self) -> str:
        return next((name for name in ("nccl", "mpi") if name in self.transports), "auto")

    def free(self, *, may_hold_messages: bool, may_hold_records: bool = False) -> None:
        """A communicator that may is leaked, so that no later one meets its stale messages."""
        self.engine.close()
        if self.public_comm is not None:
            self.public_comm.free()
        for link, is_stale in (self.control_link, may_hold_records), (self.link, may_hold_messages):
            if not is_stale and not isinstance(link, Lane):
                link.comm.Free()


def drive(
    program: Program[T], timeout: float | None, is_hopeless: Callable[[], bool] = bool
) -> T | None:
    """Runs a program that belongs to no call. None if it was given up."""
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


def build(
    comm: MPI.Intracomm, name: str, transport: str, timeout: float | None, *, lends: bool = True
) -> Footing:
    """Unless the group `lends` a communicator to its program, it takes one fewer of MPI's."""
    context = name_call("set-up", name)
    roll_call = RollCall(comm, timeout)
    building = _build(comm, context, transport, roll_call, lends)
    try:
        if footing := drive(building, None, roll_call.is_over):
            return footing
    except TransportFailure as failure:
        raise CollectiveError(f"{context}: {failure}.") from None
    raise roll_call.error(context)


def build_comm(parent: Footing, members: Sequence[int]) -> Program[MPI.Intracomm]:
    # A rank that failed in the call before never gets here, so none blocks in MPI waiting for it.
    engine = _native.Engine(parent.link.address(members, tags.READY), None, 0)
    try:
        yield from Inner(engine).run(Call(BARRIER))
    finally:
        engine.close()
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
    footing = yield from _footing_on(comm, parent.roster.among(members), parent.transports)
    with _freed_on_failure(footing):
        yield from _choose_link(footing, name_call("set-up", name))
    return footing


def build_on_lane(
    lane: Lane, roster: Roster, transports: frozenset[str], name: str
) -> Program[Footing]:
    footing = Footing(lane, lane, None, _engine_on(lane, lane), roster, transports)
    with _freed_on_failure(footing):
        yield from _choose_link(footing, name_call("shrink", name))
    return footing


def _engine_on(link: Link, control: Link) -> _native.Engine:
    return _native.Engine(link.address(), control.address(), tags.CONTROL)


@contextmanager
def _freed_on_failure(footing: Footing) -> Iterator[None]:
    try:
        yield
    except CollectiveError:  # which all ranks raise in step
        footing.free(may_hold_messages=False)
        raise
    except BaseException:
        footing.engine.close()
        raise


def _copy(comm: MPI.Intracomm) -> Program[MPI.Intracomm]:
    if comm.handle not in _unfinished_copies:
        # No bytecode runs between MPI's return and the dict, so no signal can lose the request.
        _unfinished_copies.update(zip([comm.handle], starmap(comm.Idup, [()]), strict=True))
    copy, request = _unfinished_copies[comm.handle]
    while not request.Test():
        yield False
    del _unfinished_copies[comm.handle]
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy


def ranks_in(outer: MPI.Intracomm, inner: MPI.Comm) -> tuple[int, ...]:
    members, everyone = inner.Get_group(), outer.Get_group()
    ranks = tuple(members.Translate_ranks(None, everyone))
    members.Free()
    everyone.Free()
    return ranks


def _footing_on(
    comm: MPI.Intracomm, roster: Roster, transports: frozenset[str], lends: bool = True
) -> Program[Footing]:
    link, control = Link(comm), Link((yield from _copy(comm)))
    public = (yield from _copy(comm)) if lends else None
    return Footing(link, control, public, _engine_on(link, control), roster, transports)


def _build(
    parent: MPI.Intracomm, context: str, transport: str, roll_call: RollCall, lends: bool
) -> Program[Footing]:
    comm = yield from _copy(parent)
    roster = Roster(comm.rank, ranks_in(MPI.COMM_WORLD, comm), {}, ())
    footing = yield from _footing_on(comm, roster, frozenset(), lends)
    with _freed_on_failure(footing):
        offer = transport, this_process(), roll_call.sent()
        offers = yield from Inner(footing.engine).allgather_objects(offer)
        asked, processes, sent = zip(*offers, strict=True)
        yield from roll_call.clear(sent)
        against_mpi = [rank for rank, wish in enumerate(asked) if wish in ("shm", "nccl")]
        if "mpi" in asked and against_mpi:
            raise MismatchError(
                f'{context}: some ranks asked for transport "mpi", but not '
                f"{name_ranks(against_mpi)}. Pass the same transport, and set MPICOLL_TRANSPORT "
                "alike, on every rank.",
                against_mpi,
            )
        # All ranks are here now, so the one call without a nonblocking form cannot wait long.
        node = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
        roster.on_node.update({rank: processes[rank] for rank in ranks_in(comm, node)})
        node.Free()
        leaders = yield from Inner(footing.engine).run(Call(ALLGATHER, min(roster.on_node)))
        footing.roster = replace(roster, nodes=tuple(leaders.tolist()))
        footing.transports = frozenset(asked)
        yield from _choose_link(footing, context)
    return footing


def _choose_link(footing: Footing, context: str) -> Program[None]:
    link, transports = footing.link, footing.transports
    insisting, spans_nodes = "shm" in transports, len(footing.roster.on_node) < link.size
    if "mpi" in transports:
        return
    try:
        if spans_nodes and insisting:
            raise Unavailable('the group spans nodes. Use transport="auto"')
        footing.sharing = yield from segment.share_memory(footing.engine, footing.roster)
        raise_first_problem(footing.sharing.problems, range(link.size))
    except Unavailable as reason:
        if insisting:
            raise CollectiveError(f'{context}: transport "shm" is unavailable: {reason}.') from None
        if link.rank == 0 and link.size > 1:
            warn_once(f"mpicoll: using MPI, which is slower than shared memory: {reason}.")
