"""A group that deals its collectives out to several groups of the same ranks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import RLock, get_ident
from time import monotonic
from typing import Any

from mpicoll._calls.recipe import Recipe
from mpicoll._engine._native import check_entry, is_in_callback
from mpicoll._engine.call import POINT_TO_POINT, Kind
from mpicoll._faults.cause import Cause
from mpicoll._groups.wrappers.base import Wrapper, checked_group, make_from_each
from mpicoll._trace.history import LENGTH, CallRecord
from mpicoll.errors import GroupClosedError, name_call, shorten
from mpicoll.group import Group
from mpicoll.work import RelayedWork, Work

_CONNECT = Kind.CONNECT  # a look at the enum takes a tenth of a small call
_MADE_ON_ALL = frozenset(map(str, (Kind.CONNECT, Kind.SPLIT, Kind.SPLIT_BY_NODE, Kind.DUP)))


def _after(works: Sequence[Work], action: Callable[[], object]) -> None:
    for work in works:
        if not work._has_ended():
            work._when_ended(partial(_after, works, action))
            return
    action()


def _spread_break_of(reference: weakref.ref[RoundRobin]) -> None:
    if (group := reference()) is not None:
        group._spread_break()


class _OrderedWork(RelayedWork):
    """Ends once its own call has, and the calls that went to other children before it."""

    __slots__ = ("_earlier", "_waits")

    def __init__(self, inner: Work, earlier: Sequence[Work], waits: dict[int, Work]) -> None:
        super().__init__(inner)
        self._earlier, self._waits = earlier, waits

    def _has_ended(self) -> bool:
        return self._inner._has_ended() and all(work._has_ended() for work in self._earlier)

    def _failure(self) -> BaseException | None:
        return self._inner._failure() if self._has_ended() else None

    def _await(self, timeout: float | None = None) -> bool:
        start = monotonic()
        is_own = (thread := get_ident()) == self._operation.thread and not is_in_callback()
        try:
            if is_own:
                self._waits[thread] = self._inner
            for work in (self._inner, *self._earlier):
                left = timeout and max(timeout - (monotonic() - start), min(timeout, 0))
                if not work._await(left):
                    return False
        finally:
            if is_own:
                self._waits.pop(thread, None)
        self._earlier = ()  # which hold their results
        return True

    def _order_stream(self) -> None:
        for work in (*self._earlier, self._inner):
            work._order_stream()

    def _when_ended(self, action: Callable[[], object]) -> None:
        self._inner._when_ended(lambda: _after(self._earlier, action))


class RoundRobin(Wrapper):
    """Gives each collective to the next of `groups`, so that nonblocking ones overlap.

    Point-to-point calls use the first. Collectives still complete in the order issued, and when
    one of the groups breaks, all do. The groups are now this one's: make no calls on them.
    """

    def __init__(self, groups: Iterable[Group]) -> None:
        if not isinstance(groups, Iterable):
            raise TypeError(
                f"groups must be a list, such as [world.dup(), world.dup()]; got {groups!r}"
            )
        children = [checked_group(group, f"groups[{i}]") for i, group in enumerate(groups)]
        if not children:
            raise ValueError(
                "groups is empty. Pass one or more, such as [world.dup(), world.dup()]"
            )
        for index, child in enumerate(children):
            if child.world_ranks != children[0].world_ranks:
                raise ValueError(
                    f"groups[{index}] has the world's ranks {shorten(str(child.world_ranks))}, but "
                    f"groups[0] has {shorten(str(children[0].world_ranks))}. All need the same "
                    "members in the same order: make them with dup()"
                )
        super().__init__(children)
        self._turn = 0
        self._count = len(children)
        self._pending: dict[int, Work] = {}  # by child: its latest collective, until that ends
        self._lock = RLock()  # callbacks change that from other threads
        self._caller = RLock()  # held by the thread that is inside a collective
        self._waits: dict[int, Work] = {}  # by thread: its own nonblocking one, while it waits

    def _wrap(self, children: Sequence[Group]) -> Group:
        return RoundRobin(children)

    def history(self) -> list[CallRecord]:
        """Takes the turns back. A message is listed after its group's collective before it."""
        stacks = {child: child.history() for child in self._children}
        for stack in list(stacks.values())[1:]:
            stack[:] = (call for call in stack if call.number is not None)
        calls: list[CallRecord] = []
        turn = self._turn
        while any(stacks.values()):
            turn = (turn - 1) % self._count
            stack = stacks[self._children[turn]]
            while stack and stack[-1].number is None:
                calls.append(stack.pop())
            if stack:
                calls.append(latest := stack.pop())
                for other in stacks.values() if latest.call in _MADE_ON_ALL else ():
                    if other is not stack and other and other[-1].call == latest.call:
                        other.pop()
        return calls[:LENGTH][::-1]

    def _run(self, *call: Any) -> Any:
        kind = call[0]
        if kind is _CONNECT:
            with self._turn_for(kind) as children:
                for child in children:
                    child._run(kind)
            return None
        if kind in POINT_TO_POINT:
            try:
                return self._first._run(*call)
            except BaseException:
                self._spread_break()
                raise
        has_entered = self._enter(kind)
        try:
            if self._pending:
                return self._submit(*call).wait()
            check_entry(None)
            turn = self._turn
            self._turn = (turn + 1) % self._count
            try:
                return self._children[turn]._run(*call)
            except BaseException as error:
                self._after_failure(turn, error)
                raise
        finally:
            if has_entered:
                self._caller.release()

    def _enter(self, kind: Kind) -> bool:
        """A group's check for a second thread. No child can make it, as each sees one of them."""
        if is_in_callback() or kind in POINT_TO_POINT:
            return False
        if not (self._waits and self._is_awaited_elsewhere()) and self._caller.acquire(False):
            return True
        cause = Cause.two_threads(self.rank)
        self._break(cause)
        raise cause.error(name_call(str(kind), self.name), self.rank)

    def _is_awaited_elsewhere(self) -> bool:
        waits = list(self._waits.items())
        return any(thread != get_ident() and not work._has_ended() for thread, work in waits)

    def _derive(self, recipe: Recipe) -> Group | None:
        with self._turn_for(recipe.kind) as children:
            derived = make_from_each(children, lambda child: child._derive(recipe))
        by_parent = dict(zip(children, derived, strict=False))
        return RoundRobin(by_parent[child] for child in self._children) if derived else None

    @contextmanager
    def _turn_for(self, kind: Kind) -> Iterator[Sequence[Group]]:
        """All children, from the one whose turn it is: there a rank in another call shows."""
        check_entry(None)
        has_entered = self._enter(kind)
        turn = start = self._turn
        try:
            if kind in POINT_TO_POINT:
                start = 0
            else:
                self._turn = (turn + 1) % self._count
            yield self._children[start:] + self._children[:start]
        except BaseException as error:
            self._after_failure(turn, error)
            raise
        finally:
            if has_entered:
                self._caller.release()

    def _after_failure(self, turn: int, error: BaseException) -> None:
        if isinstance(error, GroupClosedError):  # no peer saw this call
            self._turn = turn
        self._spread_break()

    def _submit(self, *call: Any) -> Work:
        if call[0] in POINT_TO_POINT:
            work = self._first._submit(*call)
            # This leaves the program free to drop the work, and the group.
            work._when_ended(partial(_spread_break_of, weakref.ref(self)))
            return work
        has_entered = self._enter(call[0])
        turn = self._turn
        try:
            self._turn = (turn + 1) % self._count  # first, as the call may run callbacks
            work = self._children[turn]._submit(*call)
        except BaseException:
            self._turn = turn
            raise
        finally:
            if has_entered:
                self._caller.release()
        # Each child keeps its own order, so the last call of each other one stands for them all.
        with self._lock:
            earlier = [other for child, other in self._pending.items() if child != turn]
            self._pending[turn] = work
        work.add_done_callback(partial(self._retire, turn, earlier))
        return _OrderedWork(work, earlier, self._waits)

    def _retire(self, turn: int, earlier: Sequence[Work], work: Work) -> None:
        with self._lock:
            if self._pending.get(turn) is work:
                del self._pending[turn]
        if work._failure() is not None and (cause := self._cause()):
            # A rank that left before this call may have done its part of the earlier ones.
            _after(() if cause.is_fault_of(self.rank) else earlier, self._spread_break)

    def _spread_break(self) -> None:
        """Else each child would wait out its own deadline, and some calls would still succeed."""
        if cause := self._cause():
            self._break(cause)

    def _shrink(self) -> Group:
        """A rank may be lost between one child's shrink and the next."""
        # All at once, since a peer may be waiting in any of them.
        self._break(self._cause() or Cause.fault_of(self.rank, "called shrink"))
        shrunk = make_from_each(self._children, lambda child: child._shrink())
        while len({child.world_ranks for child in shrunk}) > 1:
            stale = shrunk
            try:
                shrunk = make_from_each(stale, lambda child: child._shrink())
            finally:
                for child in stale:
                    child.close()
        return RoundRobin(shrunk)
