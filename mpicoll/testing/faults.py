"""A wrapper that makes chosen calls go wrong, to test what a program does then."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import sleep
from typing import Any, Literal

from mpicoll import _settings as settings
from mpicoll._calls.recipe import Recipe, checked_ranks
from mpicoll._engine.call import Kind
from mpicoll._groups.wrappers.base import Wrapper, checked_group
from mpicoll.errors import CollectiveError, name_call
from mpicoll.group import Group
from mpicoll.work import Work, ended_work

FaultName = Literal["raise", "delay", "hang", "abort", "kill"]
_FAULTS = ("raise", "delay", "hang", "abort", "kill")
_OPERATIONS = tuple(map(str, Kind))


class InjectedFault(CollectiveError):
    """What a "raise" fault raises by default."""


@dataclass(eq=False)
class _Fault:
    name: str
    operation: str | None
    calls_to_go: int
    seconds: float | None
    error: BaseException | None


@dataclass(eq=False)
class _Plan:
    """Shared with the groups that are made from an injector."""

    faults: list[_Fault] = field(default_factory=list)
    hanging: list[threading.Event] = field(default_factory=list)
    calls: int = 0


class FaultInjector(Wrapper):
    """Behaves as `group` does, until a fault that `inject` has planned strikes."""

    def __init__(self, group: Group) -> None:
        super().__init__([checked_group(group)])
        self._plan = _Plan()

    def _wrap(self, children: Sequence[Group]) -> Group:
        relative = FaultInjector(*children)
        relative._plan = self._plan
        return relative

    @property
    def calls(self) -> int:
        """How many calls this rank has begun, on this group and on those made from it."""
        return self._plan.calls

    def inject(
        self,
        fault: FaultName,
        *,
        ranks: Iterable[int] | None = None,
        call: int = 1,
        operation: str | None = None,
        seconds: float | None = None,
        error: BaseException | None = None,
    ) -> FaultInjector:
        """Plans a fault that strikes once, before the call reaches the group. Returns self.

        Args:
            fault: "raise" fails the call on this rank, which does not join it. "delay" sleeps,
                and "hang" sleeps until `release`; the call then goes on. "abort" breaks the
                group. "kill" ends the process with SIGKILL.
            ranks: Where it strikes. Default: on every rank that calls this.
            call: At which call from now, counted from 1.
            operation: Count only these calls, such as "allreduce", with their nonblocking twins.
            seconds: For "delay".
            error: For "raise". Default: an `InjectedFault`.
        """
        settings.checked_choice(fault, "fault", _FAULTS)
        if operation is not None:
            settings.checked_choice(operation, "operation", _OPERATIONS)
        if isinstance(call, bool) or not hasattr(call, "__index__"):
            raise TypeError(f"call must be an integer; got {call!r}")
        if call < 1:
            raise ValueError(f"call counts from 1, which is the next; got {call}")
        seconds = settings.checked_timeout(seconds, "seconds")
        if (seconds is not None) != (fault == "delay"):
            raise ValueError('"delay" needs a finite seconds=, and no other fault takes it')
        if error is not None and fault != "raise":
            raise ValueError(f'error= is for "raise", not for {fault!r}')
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception object; got {error!r}")
        if ranks is None or self.rank in checked_ranks(ranks, self.size):
            self._plan.faults.append(_Fault(fault, operation, int(call), seconds, error))
        return self

    def release(self) -> None:
        """Ends the hangs that have begun. For another thread, or a signal handler."""
        for event in list(self._plan.hanging):
            event.set()

    def _strike(self, kind: Kind) -> BaseException | None:
        """Carries out the faults that are due, and returns the error that the call is to raise."""
        plan, error = self._plan, None
        plan.calls += 1
        for fault in [f for f in plan.faults if f.operation in (None, str(kind))]:
            fault.calls_to_go -= 1
            if fault.calls_to_go:
                continue
            plan.faults.remove(fault)
            if fault.name == "raise":
                text = f"{name_call(str(kind), self.name)}: a fault injected on rank {self.rank}."
                error = fault.error or InjectedFault(text, [self.rank])
            elif fault.name == "delay":
                sleep(fault.seconds or 0)
            elif fault.name == "hang":
                plan.hanging.append(event := threading.Event())
                event.wait()
                plan.hanging.remove(event)
            elif fault.name == "abort":
                self.abort()
            else:
                for stream in (sys.stdout, sys.stderr):
                    with suppress(AttributeError, OSError, ValueError):
                        stream.flush()
                os.kill(os.getpid(), signal.SIGKILL)
        return error

    def _run(self, *call: Any) -> Any:
        if error := self._strike(call[0]):
            raise error
        return super()._run(*call)

    def _submit(self, *call: Any) -> Work:
        if error := self._strike(call[0]):
            return ended_work(call[0], error=error)
        return super()._submit(*call)

    def _derive(self, recipe: Recipe) -> Group | None:
        if error := self._strike(recipe.kind):
            raise error
        return super()._derive(recipe)
