"""A group of a job's ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import Any

from mpi4py import MPI

from mpicoll import _settings as settings
from mpicoll._calls import names
from mpicoll._calls.membership import Discord
from mpicoll._calls.recipe import Recipe
from mpicoll._engine.call import Kind
from mpicoll._gpu.device import DeviceChoice
from mpicoll._groups import departures
from mpicoll._groups.bootstrap import Footing
from mpicoll._groups.engine_group import EngineGroup
from mpicoll._groups.member import Member
from mpicoll._groups.shrink import Expelled
from mpicoll.errors import GroupClosedError, MismatchError
from mpicoll.group import Group

# Each is called with every new group. A notebook's engine follows its groups this way.
on_creation: list[Callable[[MpiGroup], None]] = []


class MpiGroup(EngineGroup):
    def __init__(
        self, footing: Footing, name: str, timeout: float | None, choice: DeviceChoice
    ) -> None:
        engine, roster = footing.engine, footing.roster
        super().__init__(
            engine, roster, name, timeout, choice, footing.gpu_policy, footing.link.tags
        )
        self.transport = footing.transport
        if folder := settings.trace_folder():
            from mpicoll._trace.writer import tracer_for  # slow to import

            job = MPI.COMM_WORLD
            engine.trace_to(tracer_for(folder, job.rank, job.size, name, self.world_ranks))
        self._member = Member(self, self._state, footing)
        self._is_given_up = False  # by the program itself, and not only broken by a failure
        departures.join(self._member)
        for follow in on_creation:
            follow(self)

    @property
    def gpu_transport(self) -> str | None:
        router = self._router
        return "nccl" if router.connection else "mpi" if router.has_tried else None

    @property
    def mpi_comm(self) -> MPI.Intracomm:
        if (reason := self._state.ended) is not None:
            raise GroupClosedError(f"group {self.name!r} has no mpi_comm: {reason}.")
        return self._member.public_comm()

    def _placement(self) -> dict[str, Any]:
        """For the doctor and the benchmark. It is the same on every rank."""
        footing = self._member.footing
        nodes, sharing = footing.roster.nodes, footing.sharing
        sizes = list(Counter(nodes).values())
        return {
            "ranks_by_node": sizes,
            "in_blocks": len(list(groupby(nodes))) == len(sizes),
            "shared_memory": sharing is not None and not any(sharing.problems),
            "single_copy": sharing is not None and sharing.copies_once,
        }

    def _derive(self, recipe: Recipe) -> Group | None:
        if recipe.kind is Kind.SPLIT_BY_NODE:
            recipe = recipe._replace(color=min(self._member.footing.roster.on_node))
        try:
            members = self._run(recipe.kind, recipe)
        except Discord as error:
            self._leave(error)
            raise MismatchError(str(error), error.ranks) from None
        if not members:
            return None
        name = recipe.title(self.name)
        footing = self._member.build_part(recipe.kind, members, name)
        return MpiGroup(footing, name, self.timeout, self._router.choice)

    def _shrink(self) -> Group:
        try:
            footing, milestone, is_ahead = self._member.shrink()
        except Expelled as error:
            departures.note_expulsion()
            raise GroupClosedError(str(error), error.ranks) from None
        successor = MpiGroup(footing, self.name, self.timeout, self._router.choice)
        successor._milestone, successor._is_ahead = milestone, is_ahead or self._is_ahead
        return successor

    def close(self) -> None:
        departures.close(self._member, "closed the group")
        self._is_given_up = True
        names.release(self)

    def abort(self) -> None:
        self._is_given_up = True
        super().abort()

    def _leave(self, error: BaseException) -> None:
        self._is_given_up = True
        super()._leave(error)
