"""The handle that nonblocking calls return."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import get_ident
from typing import Any

from mpicoll import progress
from mpicoll.errors import GroupClosedError
from mpicoll.gpu.kinds import order_streams_after
from mpicoll.operation import Operation


class Work:
    """A nonblocking call. Its input and `out` are not the caller's to touch until it is done."""

    __slots__ = ("__weakref__", "_if_dropped", "_operation")

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        # Not `__del__`, which runs for every Work, and swallows a KeyboardInterrupt.
        self._if_dropped = weakref.finalize(self, operation.drop)

    def wait(self, timeout: float | None = None) -> Any:
        """The call's result, or its exception raised; the same each time.

        If `timeout` seconds pass first, raises plain `TimeoutError` and leaves the work pending.
        """
        error = self.exception(timeout)
        if error is not None:
            raise error
        return self._operation.result

    def wait_stream(self) -> Any:
        """The result, with the current CUDA stream made to wait for it.

        This waits for the other ranks to make the call, but not for the device. The result is for
        use on that stream only, until the work is done. For host arrays it is the same as `wait`.
        """
        operation = self._operation
        if not operation.done:
            progress.wait(operation, None, until_launched=True)
        if operation.done or operation.error is not None:
            return self.wait()
        result = operation.result
        for work in operation.works:
            order_streams_after(work)
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits as `wait` does, then returns the call's exception, or None if it succeeded."""
        operation = self._operation
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0 seconds; got {timeout!r}")
        if not operation.done and not progress.wait(operation, timeout):
            raise TimeoutError(f"{operation.kind} is still pending after {timeout:g} s")
        self._if_dropped.detach()
        return operation.error

    def done(self) -> bool:
        """Whether the call has ended, well or badly. Never blocks, and never raises its error."""
        operation = self._operation
        if not operation.done and get_ident() not in progress.waiting_threads:
            with suppress(GroupClosedError):
                progress.wait(operation, 0)
        return operation.done

    def add_done_callback(self, callback: Callable[[Work], object]) -> None:
        """Calls `callback(work)` when the call ends, on whichever thread ends it; or now."""
        if not callable(callback):
            raise TypeError(f"callback must be callable; got {callback!r}")
        operation = self._operation
        operation.callbacks.append(lambda: callback(self))
        if operation.done:
            progress.release_callbacks(operation)
            progress.run_callbacks()

    def __repr__(self) -> str:
        operation = self._operation
        state = "pending" if not operation.done else "failed" if operation.error else "done"
        return f"<Work {operation.kind}: {state}>"


def wait_all(works: Iterable[Work]) -> list[Any]:
    """Finishes every work, then raises the first one's error or returns the results in order."""
    finished = list(works)
    for work in finished:
        work.exception()
    return [work.wait() for work in finished]
