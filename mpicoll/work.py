"""The handle that nonblocking calls return."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic

from mpicoll._calls.messages import checked_seconds
from mpicoll._engine import _native, progress
from mpicoll._engine.call import Kind
from mpicoll._engine.frameless import frameless
from mpicoll._faults.any_of import AnyOf
from mpicoll.errors import Withdrawn

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")


class Work(_native.Handle, Generic[T]):
    """A nonblocking call. Its input and `out` are not the caller's to touch until it is done."""

    __slots__ = ("__weakref__",)

    @frameless
    def wait(self, timeout: float | None = None) -> T:
        """The call's result, or its exception raised; the same each time.

        If `timeout` seconds pass first, raises plain `TimeoutError` and leaves the work pending.
        A receive that is then dropped is withdrawn, and its message goes to the next one.
        """
        return self._take(timeout)  # type: ignore[no-any-return]

    @frameless
    def wait_stream(self) -> T:
        """The result, with the current CUDA stream made to wait for it.

        This waits for the other ranks to make the call, but not for the device. The result is for
        use on that stream only, until the work is done. For host arrays it is the same as `wait`.
        """
        return self._take_for_stream()  # type: ignore[no-any-return]

    @frameless
    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits as `wait` does, then returns the call's exception, or None if it succeeded."""
        return self._settle(timeout)

    def done(self) -> bool:
        """Whether the call has ended, well or badly. Never blocks, and never raises its error."""
        return self._operation.poll()

    def cancel(self) -> bool:
        """Withdraws a receive that no message has matched, and says whether it is now withdrawn.

        If so, `wait` raises `concurrent.futures.CancelledError`. Any other call goes on.
        """
        from concurrent.futures import CancelledError  # slow to import

        operation = self._operation
        if not operation.done and operation.kind in (Kind.RECV, Kind.RECV_OBJECT):
            _native.check_entry(operation.engine)
            receive = operation.receive or operation
            if receive.withdraw(CancelledError(f"{operation.kind} was cancelled")):
                self._reports = False
                self._await()
        return isinstance(operation.error, CancelledError)

    def add_done_callback(self, callback: Callable[[Work[T]], object]) -> None:
        """Calls `callback(work)` when the call ends, on whichever thread ends it; or now."""
        if not callable(callback):
            raise TypeError(f"callback must be callable; got {callback!r}")
        self._operation.is_followed = True
        self._operation.insist(True)
        progress.promised.add(promise := object())

        def keep_promise() -> None:
            try:
                callback(self)
            finally:
                progress.promised.discard(promise)

        self._when_ended(keep_promise)

    def __repr__(self) -> str:
        state = "pending" if not self._has_ended() else "failed" if self._failure() else "done"
        return f"<Work {self._operation.kind}: {state}>"

    # Wrappers build on the rest. None of it counts as the program's having seen a failure.

    def _has_ended(self) -> bool:
        _native.catch_up()
        return self._operation.done

    def _failure(self) -> BaseException | None:
        return self._operation.error if self._has_ended() else None

    def _result(self) -> Any:
        return self._operation.result

    def _await(self, timeout: float | None = None) -> bool:
        """False if the timeout passed first."""
        return self._operation.wait(timeout)

    def _keep_quiet(self) -> None:
        """Logs neither that it is late, nor that it failed with nobody waiting."""
        self._reports, self._operation.warned = False, True

    def _when_ended(self, action: Callable[[], object]) -> None:
        if self._operation.add_callback(action):
            _native.catch_up()  # it may have ended while no thread looked
        else:
            progress.run_callback(action)


class RelayedWork(Work[T]):
    """A wrapper's handle on its child's work."""

    __slots__ = ("_inner",)

    def __init__(self, inner: Work[T]) -> None:
        self._inner = inner

    def _settle(self, timeout: float | None, /) -> BaseException | None:
        try:
            has_ended = self._await(timeout)
        finally:
            # Also by an exception, which the program then gets.
            self._reports &= not self._has_ended()
        if not has_ended:
            kind = self._operation.kind
            del self  # else the traceback would keep a receive from being withdrawn
            raise TimeoutError(f"{kind} is still pending after {timeout:g} s")
        return self._inner.exception()

    def _take(self, timeout: float | None, /) -> Any:
        try:
            if (error := self._settle(timeout)) is not None:
                raise error
            return self._result()
        finally:
            del self

    def wait_stream(self) -> T:
        self._order_stream()
        try:
            return self._inner.wait_stream()
        finally:
            self._reports &= not self._inner._has_ended()

    def done(self) -> bool:
        if not self._has_ended() and self._operation.poll():
            _native.poll_once()  # for any other call that it stands for
        return self._has_ended() and self._inner.done()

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


def ended_work(kind: Kind, result: Any = None, error: BaseException | None = None) -> Work:
    """For a call that was settled without being run."""
    work: Work = _native.ended_work(kind, result, error)
    return work


def wait_all(works: Iterable[Work[T]]) -> list[T]:
    """Finishes every work, then raises the first one's error or returns the results in order."""
    finished = list(works)
    for work in finished:
        work._settle(None)
    return [work._take(None) for work in finished]


def as_completed(works: Iterable[Work[T]], timeout: float | None = None) -> Iterator[Work[T]]:
    """Each work once, as it ends, well or badly.

    If `timeout` seconds pass from this call, raises plain `TimeoutError`, as `wait` does.
    """
    seconds, listed = checked_seconds(timeout), list(works)
    for work in listed:
        if not isinstance(work, Work):
            raise TypeError(f"works must come from calls such as irecv; got {work!r}")
    pending = {work._operation: work for work in listed}
    return _as_completed(pending, None if seconds is None else monotonic() + seconds)


def _as_completed(
    pending: dict[_native.Operation, Work[T]], ends_at: float | None
) -> Iterator[Work[T]]:
    ended: deque[_native.Operation] = deque()  # though a wrapper's work may end later
    signals = {operation: partial(ended.append, operation) for operation in pending}
    any_of, total = AnyOf(pending), len(pending)

    def first_ended() -> Work[T] | None:
        while ended and ended[0] not in pending:
            ended.popleft()
        # By index, since another thread may append meanwhile.
        works = (pending.get(ended[index]) for index in range(len(ended)))
        return next((work for work in works if work and work._has_ended()), None)

    try:
        for operation, signal in signals.items():
            if not operation.done and operation.engine.is_forked:
                operation.wait(0)  # which raises
            if operation.add_callback(signal):
                _native.check_entry(operation.engine)
                operation.insist(True)
            else:
                signal()
        while pending:
            left = None if ends_at is None else max(ends_at - monotonic(), 0)
            if not first_ended() and not any_of.wait(first_ended, left):
                # Receives lapse here, so that one that is now dropped loses no message.
                if not (last := [o for o, work in pending.items() if work._await(0)]):
                    raise TimeoutError(f"{len(pending)} of {total} works are still pending")
                ended.extend(last)
            if work := first_ended():
                del pending[work._operation], signals[work._operation]
                work.done()
                yield work
    finally:
        for operation, signal in signals.items():
            with suppress(ValueError):
                (operation.callbacks or []).remove(signal)
        pending.clear()  # else a traceback would keep receives from being withdrawn


_native.install(work_type=Work, withdrawn=Withdrawn)
