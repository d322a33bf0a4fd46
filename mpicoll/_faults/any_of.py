"""Waits for whichever of several calls ends first.

The deadline of a receive among them counts the time in which none has ended. And that its sender
has left is a fault only if no other call is left that could end.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from time import monotonic

from mpicoll._engine._native import Operation, poll_until

_running: list[AnyOf] = []


class AnyOf:
    def __init__(self, operations: Collection[Operation]) -> None:
        self.operations, self.since = operations, 0.0
        self._stranded: set[Operation] = set()

    def wait(self, has_any_ended: Callable[[], object], timeout: float | None) -> bool:
        self.since = monotonic()
        self._stranded.clear()
        try:
            _running.append(self)
            return poll_until(has_any_ended, timeout)
        finally:
            if self in _running:
                _running.remove(self)

    def is_hopeless_without(self, stranded: Operation) -> bool:
        self._stranded.add(stranded)
        return len(self._stranded) >= len(self.operations)


def wait_with(operation: Operation) -> AnyOf | None:
    return next((wait for wait in list(_running) if operation in wait.operations), None)
