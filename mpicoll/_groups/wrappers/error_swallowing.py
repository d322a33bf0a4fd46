"""A group that keeps its first failure instead of raising it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from mpicoll._calls.recipe import Recipe
from mpicoll._engine.call import Call
from mpicoll._groups.wrappers.base import Wrapper, checked_group
from mpicoll.errors import CollectiveError
from mpicoll.group import Group
from mpicoll.work import RelayedWork, Work, ended_work


def _stand_in(call: Call) -> Any:
    """The result of a failed call. A pair stays a pair, so that unpacking it raises nothing."""
    return (call.out, None) if call.with_details else call.out


class _Record:
    """The failures since one `configure`. Work from before that reports to its own record.

    Nonblocking calls fail at a different moment on each rank. If that moment decided which calls
    are skipped, some ranks would wait in calls that others never make. So such a failure is only
    `unseen` until the program looks, which it does at the same point on every rank.
    """

    def __init__(self, owner: ErrorSwallowing) -> None:
        self.error: Exception | None = None
        self.unseen: CollectiveError | None = None
        self.pending: dict[Work, None] = {}
        self._owner = weakref.ref(owner)  # so that a dropped group is freed

    def watch(self, work: Work) -> None:
        self.pending[work] = None
        # Not as a done callback, which would count as the program's waiting for a receive.
        work._when_ended(partial(self._retire, work))

    def _retire(self, work: Work) -> None:
        if isinstance(error := work._failure(), CollectiveError):
            self.unseen = self.unseen or error
        self.pending.pop(work, None)

    def look(self, latest: Exception | None = None) -> Exception | None:
        """Settles on the earliest failure so far."""
        if self.error is None:
            # Callbacks may lag behind on another thread.
            ended = [work._failure() for work in list(self.pending)]
            lagging = next((e for e in ended if isinstance(e, CollectiveError)), None)
            if (first := self.unseen or lagging or latest) is not None:
                self.error = first
                if (owner := self._owner()) is not None and owner._record is self:
                    owner._on_first_error(first)
        return self.error


class _SwallowedWork(RelayedWork):
    __slots__ = ("_record", "_stand_in")

    def __init__(self, inner: Work, record: _Record, stand_in: Any) -> None:
        super().__init__(inner)
        self._operation.excused = CollectiveError
        self._record, self._stand_in = record, stand_in

    def _swallows(self) -> bool:
        error = self._inner._failure()
        if isinstance(error, CollectiveError):
            self._record.look(error)
        return isinstance(error, CollectiveError)

    def _failure(self) -> BaseException | None:
        error = self._inner._failure()
        return None if isinstance(error, CollectiveError) else error

    def _result(self) -> Any:
        return self._stand_in if self._swallows() else self._inner._result()

    def _settle(self, timeout: float | None, /) -> BaseException | None:
        try:
            error = super()._settle(timeout)
            return None if self._swallows() else error
        finally:
            del self

    def wait_stream(self) -> Any:
        try:
            return super().wait_stream()
        except CollectiveError as error:
            self._record.look(error)
            return self._stand_in

    def done(self) -> bool:
        is_done = self._inner.done()
        if is_done:
            self._swallows()
        return is_done


class ErrorSwallowing(Wrapper):
    """Keeps the first `CollectiveError` of any call in `error`, and raises none.

    The call that failed, and every later one, returns its `out`, or None. The later ones do not
    communicate. A rank's own ValueError or TypeError is raised as usual.
    """

    def __init__(self, group: Group) -> None:
        self.configure(group)

    def _wrap(self, children: Sequence[Group]) -> Group:
        return ErrorSwallowing(*children)

    @property
    def error(self) -> Exception | None:
        """The first failure. That of a nonblocking call shows once the call has ended."""
        return self._record.look()

    def report_error(self, error: Exception) -> None:
        """Keeps `error` as if a call had raised it, unless one is kept already. Tells no peer."""
        if not isinstance(error, Exception):
            raise TypeError(f"error must be an exception object; got {error!r}")
        self._record.look(error)

    def configure(self, group: Group) -> None:
        """Swaps in `group`, and clears `error`. The old group is left as it is."""
        below = [checked_group(group)]
        for inner in below:
            if inner is self:
                raise ValueError("a wrapper cannot wrap itself. Pass the plain group")
            below += inner._children if isinstance(inner, Wrapper) else ()
        self._adopt([group])
        self._record = _Record(self)

    def _on_first_error(self, error: Exception) -> None:
        """For subclasses. Runs as `error` is set, at most once for each `configure`."""

    def _finish_pending(self) -> None:
        """Waits for all work since `configure`, after which `error` covers it."""
        record = self._record
        for work in list(record.pending):
            work._await()
        record.look()

    def _run(self, *call: Any) -> Any:
        record = self._record
        if record.error is None:
            try:
                return self._first._run(*call)
            except CollectiveError as error:
                record.look(error)
        return _stand_in(Call(*call))

    def _derive(self, recipe: Recipe) -> Group | None:
        record = self._record
        if record.error is None:
            try:
                return super()._derive(recipe)
            except CollectiveError as error:
                record.look(error)
        return None

    def _submit(self, *call: Any) -> Work:
        record = self._record
        if record.error is None:
            try:
                work = self._first._submit(*call)
            except CollectiveError as error:
                record.look(error)
            else:
                record.watch(work)
                return _SwallowedWork(work, record, _stand_in(Call(*call)))
        return ended_work(call[0], _stand_in(Call(*call)))
