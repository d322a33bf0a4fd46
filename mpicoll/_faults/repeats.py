"""Keeps the survivors of a shrink from combining the data of different calls.

A call may succeed on some ranks and fail on others. If each then repeats the one that failed on it,
those that are ahead bring the next step's data. So they mark that call's label, and all ranks get a
MismatchError. A rank is level again once it has made a call that can agree on a step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from mpicoll._engine.call import POINT_TO_POINT, Call, Kind
from mpicoll._trace.history import LENGTH, CallRecord, described, details_of
from mpicoll.errors import MismatchError, name_call

MARK = "is ahead, and repeats its call"
HEADLINE = "ranks had got to different calls when the group broke, and now repeat them"
REMEDY = (
    "Use mpicoll.Managed; or after shrink() first agree on where to go on, by another kind of "
    "call, such as allgather_object(step)"
)

# A shape tells two calls apart only where it does not depend on the number of ranks.
_WITH_SHAPE = frozenset(map(str, (Kind.ALLREDUCE, Kind.REDUCE, Kind.BROADCAST)))
_MAKERS = Kind.CONNECT, Kind.SPLIT, Kind.SPLIT_BY_NODE, Kind.DUP, Kind.DECLARE_GROUPS
_WITHOUT_DATA = frozenset(map(str, (Kind.BARRIER, Kind.ZEROS_SHARED, Kind.GRID, *_MAKERS)))
_SUMS = ("sum", "mean", "avg", "add()")

_Key = tuple[str, Any, tuple[int, ...]]


def _key(record: CallRecord) -> _Key:
    op = "sum" if record.call == str(Kind.FSUM) else record.op
    return record.call, op, (record.shape or ()) if record.call in _WITH_SHAPE else ()


def _collectives(group: Any) -> list[CallRecord]:
    return [record for record in group.history() if record.number is not None]


def _can_level(key: _Key) -> bool:
    return key[0] not in (*_WITHOUT_DATA, str(Kind.FILL_HALO)) and key[1] not in _SUMS


class _Guard:
    """Stands in front of the calls of a rank that is ahead, until it is level."""

    def __init__(self, repeats: set[_Key]) -> None:
        self.repeats = repeats
        # The successor and the groups made from it, each with its own `_run` and `_submit`.
        self._groups: list[tuple[Any, Callable[..., Any], Callable[..., Any]]] = []
        self._levelling: set[_Key] = set()  # calls that were made, and do that if they succeed
        self._others = 0

    def cover(self, group: Any) -> None:
        run, submit = group._run, group._submit
        self._groups.append((group, run, submit))
        group._run, group._submit = (partial(self._call, group, make) for make in (run, submit))
        group._is_ahead, group._guard = True, self

    def lift_if_level(self) -> bool:
        calls = (c for group, *_ in self._groups if self._levelling for c in _collectives(group))
        is_level = any(call.state == "done" and _key(call) in self._levelling for call in calls)
        # After so many other calls, it is not retrying.
        if is_level := is_level or self._others > LENGTH:
            for group, run, submit in self._groups:
                group._run, group._submit = run, submit
                group._is_ahead, group._guard = False, None
        return is_level

    def _call(self, group: Any, make: Callable[..., Any], *fields: Any) -> Any:
        call = Call(*fields)
        if call.kind in POINT_TO_POINT or self.lift_if_level():
            return make(*fields)
        key = _key(described((0, 0, call.kind, details_of(call), "", 0.0, False, None)))
        if key not in self.repeats:
            self._others += 1
            self._levelling |= {key} if _can_level(key) else set()
            return make(*fields)
        # The program has now been told, so it may agree on a step by any other call.
        self.repeats = {other for other in self.repeats if other == key or not _can_level(other)}
        label = group.label
        group.label = f"(rank {group.rank} {MARK}) {label}".rstrip()
        try:
            return make(*fields)
        finally:
            group.label = label


def shrink(group: Any) -> Any:
    """`group._shrink()`, guarded."""
    calls = _collectives(group)
    if calls and HEADLINE in (calls[-1].error or "") and group._is_usable():
        # Else a loop that shrinks after any CollectiveError would never end.
        raise MismatchError(f"{name_call('shrink', group.name)}: {HEADLINE}. {REMEDY}.")
    if group._guard is not None:
        group._guard.lift_if_level()
    successor = group._shrink()
    if successor._is_ahead:
        _Guard(_repeats(group)).cover(successor)
    return successor


def pass_on(parent: Any, child: Any) -> None:
    if parent._guard is not None:
        parent._guard.cover(child)


def _repeats(group: Any) -> set[_Key]:
    """The calls of its loop, as far as they show: from the last success on, and any that recur."""
    calls = _collectives(group)
    last = max((index for index, call in enumerate(calls) if call.state == "done"), default=0)
    counts = Counter(map(_key, calls))
    keys = {key for key, count in counts.items() if count > 1 or key[1] in _SUMS}
    keys.update(map(_key, calls[last:]), () if group._guard is None else group._guard.repeats)
    return {key for key in keys if key[0] not in _WITHOUT_DATA}
