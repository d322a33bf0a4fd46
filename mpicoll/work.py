"""The handle that nonblocking calls return."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Lock, get_ident
from typing import Any

from mpicoll._engine import progress
from mpicoll._engine.call import Kind
from mpicoll._gpu.kinds import order_streams_after
from mpicoll.errors import GroupClosedError
from mpicoll.operation import Operation
from mpicoll.step import failing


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
        return self._result()

    def wait_stream(self) -> Any:
        """The result, with the current CUDA stream made to wait for it.

        This waits for the other ranks to make the call, but not for the device. The result is for
        use on that stream only, until the work is done. For host arrays it is the same as `wait`.
        """
        operation = self._operation
        self._order_stream()
        return self.wait() if operation.done or operation.error is not None else operation.result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits as `wait` does, then returns the call's exception, or None if it succeeded."""
        self._await_or_raise(timeout)
        self._if_dropped.detach()
        return self._operation.error

    def done(self) -> bool:
        """Whether the call has ended, well or badly. Never blocks, and never raises its error."""
        if not self._has_ended() and get_ident() not in progress.waiting_threads:
            with suppress(GroupClosedError):
                self._await(0)
        return self._has_ended()

    def add_done_callback(self, callback: Callable[[Work], object]) -> None:
        """Calls `callback(work)` when the call ends, on whichever thread ends it; or now."""
        if not callable(callback):
            raise TypeError(f"callback must be callable; got {callback!r}")
        self._when_ended(lambda: callback(self))

    def __repr__(self) -> str:
        state = "pending" if not self._has_ended() else "failed" if self._failure() else "done"
        return f"<Work {self._operation.kind}: {state}>"

    # Wrappers build on the rest. None of it counts as the program's having seen a failure.

    def _has_ended(self) -> bool:
        return self._operation.done

    def _failure(self) -> BaseException | None:
        operation = self._operation
        return operation.error if operation.done else None

    def _result(self) -> Any:
        return self._operation.result

    def _await(self, timeout: float | None = None) -> bool:
        """False if the timeout passed first."""
        operation = self._operation
        return operation.done or progress.wait(operation, timeout)

    def _await_or_raise(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0 seconds; got {timeout!r}")
        try:
            has_ended = self._await(timeout)
        except BaseException:
            if self._has_ended():  # by this very exception, which the program now gets
                self._if_dropped.detach()
            raise
        if not has_ended:
            raise TimeoutError(f"{self._operation.kind} is still pending after {timeout:g} s")

    def _order_stream(self) -> None:
        operation = self._operation
        if not operation.done:
            progress.wait(operation, None, until_launched=True)
        if not operation.done and operation.error is None:
            for work in operation.works:
                order_streams_after(work)

    def _keep_quiet(self) -> None:
        """Logs neither that it is late, nor that it failed with nobody waiting."""
        self._if_dropped.detach()
        self._operation.warned = True

    def _when_ended(self, action: Callable[[], object]) -> None:
        operation = self._operation
        operation.callbacks.append(action)
        if operation.done:
            progress.release_callbacks(operation)
            progress.run_callbacks()


class RelayedWork(Work):
    """A wrapper's handle on its child's work."""

    __slots__ = ("_inner",)

    def __init__(self, inner: Work, if_dropped: Callable[[], object] | None = None) -> None:
        self._inner, self._operation = inner, inner._operation
        # Wrappers hold on to the inner handle, so only this one shows that the program let go.
        handed_over = inner._if_dropped.detach()
        assert handed_over is not None
        self._if_dropped = weakref.finalize(self, if_dropped or handed_over[1])

    def wait_stream(self) -> Any:
        self._order_stream()
        try:
            return self._inner.wait_stream()
        finally:
            if self._inner._has_ended():
                self._if_dropped.detach()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await_or_raise(timeout)
        self._if_dropped.detach()
        return self._inner.exception()

    def done(self) -> bool:
        return super().done() and self._inner.done()

    def _has_ended(self) -> bool:
        return self._inner._has_ended()

    def _failure(self) -> BaseException | None:
        return self._inner._failure()

    def _result(self) -> Any:
        return self._inner._result()

    def _await(self, timeout: float | None = None) -> bool:
        return self._inner._await(timeout)

    def _order_stream(self) -> None:
        self._inner._order_stream()

    def _when_ended(self, action: Callable[[], object]) -> None:
        self._inner._when_ended(action)


class _NothingToRun:
    lock = Lock()

    def advance(self) -> bool:
        return False

    def listen(self) -> None:
        pass

    def interrupt(self, error: BaseException) -> None:
        pass

    def check_process(self, kind: Kind) -> None:
        pass


def ended_work(kind: Kind, result: Any = None, error: BaseException | None = None) -> Work:
    """For a call that was settled without being run."""
    operation = Operation(kind, failing(AssertionError("never polled")), _NothingToRun())
    operation.result, operation.error, operation.done = result, error, True
    return Work(operation)


def wait_all(works: Iterable[Work]) -> list[Any]:
    """Finishes every work, then raises the first one's error or returns the results in order."""
    finished = list(works)
    for work in finished:
        work.exception()
    return [work.wait() for work in finished]
