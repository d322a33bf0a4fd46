"""A group whose calls go straight to an engine."""

from __future__ import annotations

import weakref
from functools import partial

from mpicoll import _settings as settings
from mpicoll._calls.adapter import Adapter
from mpicoll._engine import tags
from mpicoll._engine._native import Engine
from mpicoll._engine.inner import Inner
from mpicoll._faults.cause import Cause
from mpicoll._faults.control import Control
from mpicoll._faults.group_state import GroupState
from mpicoll._faults.late_ranks import Informant
from mpicoll._faults.members import Roster
from mpicoll._gpu.device import DeviceChoice
from mpicoll._gpu.routing import Router
from mpicoll._groups.wrappers.route import find_route
from mpicoll._trace.history import CallRecord, History
from mpicoll.group import Group


class EngineGroup(Group):
    __slots__ = ("_run", "_submit")  # which are found sooner than in a dict

    def __init__(
        self,
        engine: Engine,
        roster: Roster,
        name: str,
        timeout: float | None,
        choice: DeviceChoice,
        gpu_policy: str = "mpi",
        tag_count: int = tags.FIRST_PAYLOAD + 2,
    ) -> None:
        self.name, self.rank, self.size = name, engine.rank, engine.size
        self.local_rank, self.local_size = roster.local_rank, len(roster.on_node)
        self.world_ranks = roster.world_ranks
        self._engine, self._history = engine, History(engine)
        self._run, self._submit = engine.run, engine.start
        self._router = Router(name, Inner(engine), choice, gpu_policy, self.world_ranks)
        control = Control(engine, roster, Informant(name, self._history))
        self._state = GroupState(name, control, self._router.abort)
        self.timeout = timeout
        route = partial(find_route, weakref.ref(self))  # the engine must not keep its group alive
        engine.adapter = Adapter(name, self._router, self._state, tag_count, route)
        engine.supervisor = self._state

    def history(self) -> list[CallRecord]:
        return self._history.last()

    @property
    def device(self) -> int | None:
        return self._router.choice.index_if_any()

    @property
    def timeout(self) -> float | None:
        return self._state.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._engine.timeout = settings.checked_timeout(seconds) or 0

    @property
    def label(self) -> str:
        return self._engine.label

    @label.setter
    def label(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"label must be a string, such as str(step); got {text!r}")
        self._engine.label = text

    @property
    def _milestone(self) -> int:
        return self._state.control.milestone

    @_milestone.setter
    def _milestone(self, value: int) -> None:
        self._state.control.milestone = value

    def _has_ended(self) -> bool:
        return self._engine.is_halted

    def _cause(self) -> Cause | None:
        return self._state.cause

    def _break(self, cause: Cause) -> None:
        if not self._engine.is_halted:
            self._engine.inside(self._state.give_up, cause)

    def _is_usable(self) -> bool:
        if not self._engine.is_halted:
            self._engine.inside(self._state.heed_goodbyes)
        return not self._engine.is_halted

    def abort(self) -> None:
        self._state.abort()

    def _leave(self, error: BaseException) -> None:
        self._state.abort(error)
