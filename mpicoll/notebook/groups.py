"""An engine's groups: counts their calls, and rebuilds them in place. Importing it starts MPI."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterable
from types import FrameType

from mpi4py import MPI

from mpicoll._calls import names
from mpicoll._faults.cause import Cause
from mpicoll._faults.control import Transfer
from mpicoll._groups import bootstrap, mpi_group
from mpicoll._groups.mpi_group import MpiGroup
from mpicoll.errors import CollectiveError, quote
from mpicoll.notebook.reports import GroupKey, Tally

_REBUILD_SECONDS = 60  # All ranks are idle when they get the order.


class Groups:
    """Follows every group that is made from now on, whoever makes it."""

    def __init__(self) -> None:
        self._groups: dict[GroupKey, MpiGroup] = {}
        self._made: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._repairs = 0
        self._world: MpiGroup | None = None
        mpi_group.on_creation.append(self._add)

    @property
    def world(self) -> MpiGroup:
        """The newest one that has all ranks, even if it is closed."""
        named = names.find(names.WORLD)
        if named is not None and named.size == MPI.COMM_WORLD.size:
            self._world = named
        assert self._world is not None
        return self._world

    @staticmethod
    def is_set_up(frame: FrameType) -> bool:
        return frame.f_code is bootstrap.drive.__code__

    def _add(self, group: MpiGroup) -> None:
        if group not in self._groups.values():
            kind = group.name, group.world_ranks
            serial = self._repairs, self._made[kind]
            self._groups[GroupKey(*kind, serial, _is_made_by_loader())] = group
            self._made[kind] += 1

    def tallies(self) -> dict[GroupKey, Tally]:
        tallies, world = {}, self.world
        for key, group in self._groups.copy().items():
            if group._is_given_up and group is not world:
                del self._groups[key]
            else:
                tallies[key] = _tally(group)
        return tallies

    def break_one(self, key: GroupKey, cause: Cause) -> None:
        if group := self._groups.get(key):
            group._break(cause)

    def repair(self, renew: Iterable[GroupKey], drop: Iterable[GroupKey]) -> str | None:
        """All ranks call this with the same lists. Returns what could not be rebuilt, and why."""
        # A failure may have let only some members finish a group, so the count starts afresh.
        self._repairs += 1
        self._made.clear()
        world, problem = self.world, None
        for key in drop:
            if (group := self._groups.get(key)) and group is not world:
                group.abort()
                group.close()
        for key in renew:
            if group := self._groups.get(key):
                try:
                    _renew(group)
                except (CollectiveError, MPI.Exception) as error:
                    problem = problem or f"group {key.name!r} ({quote(error)})"
        names.register(world)
        for group in self._groups.copy().values():
            group.label = ""  # Ranks stopped at different ones.
        return problem


def _tally(group: MpiGroup) -> Tally:
    """Calls so far, done or pending. A receive that matches meanwhile is missed, never doubled."""
    engine = group._engine
    sent: Counter[tuple[int, int]] = Counter()
    receives: Counter[tuple[int | None, int]] = Counter()
    for peer, tag, sends, matches in engine.ledger():
        sent[peer, tag], receives[peer, tag] = sends, matches
    for operation in engine.pending():
        for transfer in map(Transfer._make, operation.transfers):
            if transfer.place < 0 and not transfer.matched and not operation.has_limit:
                receives[None if transfer.peer < 0 else transfer.peer, transfer.tag] += 1
    return Tally(engine.issued, +sent, +receives, group._has_ended())


def _is_made_by_loader() -> bool:
    callers = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_stack(None))
    return "mpicoll.data" in callers


def _renew(group: MpiGroup) -> None:
    """On new communicators, but as the same object, so that whatever holds it works again."""
    group._state.abort()
    asked = group._member.footing.transports
    transport = next((name for name in ("mpi", "nccl", "shm") if name in asked), "auto")
    everyone = MPI.COMM_WORLD.Get_group()
    members = everyone.Incl(group.world_ranks)
    try:
        comm = MPI.COMM_WORLD.Create_group(members)
    finally:
        members.Free()
        everyone.Free()
    try:
        footing = bootstrap.build(comm, group.name, transport, _REBUILD_SECONDS)
    finally:
        comm.Free()
    MpiGroup.__init__(group, footing, group.name, group.timeout, group._router.choice)
