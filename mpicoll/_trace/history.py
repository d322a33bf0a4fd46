"""The flight recorder: a group's last calls, kept cheaply and described on demand."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable
from time import time
from typing import Any, NamedTuple

from mpicoll._arrays.dtypes import OPS
from mpicoll._engine.call import FROM_ROOT, POINT_TO_POINT, REDUCTIONS, TO_ROOT, Call, Kind
from mpicoll._engine.progress import is_from_signal_handler
from mpicoll.errors import quote, shorten

LENGTH = 64  # as in the native module

_WITH_ARRAYS = frozenset(kind for kind in Kind if kind < Kind.BROADCAST_OBJECT) | {
    Kind.SEND,
    Kind.RECV,
    Kind.SENDRECV,
}
_WITH_OP = REDUCTIONS | {Kind.ALLREDUCE_MANY}
_WITH_ROOT = FROM_ROOT | TO_ROOT | {Kind.BROADCAST_MANY}

# The collectives so far, kind, dtype, shape, op, root, (dst, src, tag) or None, label, start time,
# and a list that gains None or the error's text when the call ends. It holds no array.
Entry = tuple[int, int, Any, Any, Any, Any, Any, str, float, list[str | None]]


class CallRecord(NamedTuple):
    """One call of `Group.history()`. None stands for what the call does not have."""

    call: str
    number: int | None
    """Of a collective: counted from 1 in its group, so that it is the same on every rank."""
    dtype: str | None
    shape: tuple[int, ...] | None
    """With `dtype`, that of the input, or else of `out`."""
    op: str | None
    root: int | None
    dst: int | None
    src: Any
    tag: int | None
    label: str
    started: float
    """As `time.time()`, to a few milliseconds."""
    state: str
    """"pending", "done" or "failed"."""
    error: str | None

    @property
    def arguments(self) -> str:
        values = zip(self._fields[2:10], (*self[2:9], self.label and repr(self.label)), strict=True)
        return ", ".join(f"{name}={shorten(str(v))}" for name, v in values if v not in (None, ""))

    def __str__(self) -> str:
        number = "" if self.number is None else f"#{self.number} "
        return f"{number}{self.call}({self.arguments}): {self.state}"


def _plain(value: Any) -> Any:
    """Arguments are recorded before they are checked, so they may be anything."""
    if value is None or type(value) in (int, str):
        return value
    try:
        return operator.index(value)
    except TypeError:
        return shorten(repr(value))


def described(entry: Entry) -> CallRecord:
    number, code, dtype, shape, op, root, peers, label, started, outcome = entry
    kind, error = Kind(code), outcome[0] if outcome else None
    dst, src, tag = map(_plain, peers or (None, None, None))
    return CallRecord(
        str(kind),
        None if kind in POINT_TO_POINT else number,
        None if dtype is None else str(dtype).removeprefix("torch."),
        tuple(shape) if isinstance(shape, tuple) else None,
        _plain(op) if kind in _WITH_OP else None,
        _plain(root) if kind in _WITH_ROOT else None,
        dst,
        src,
        tag,
        label,
        started,
        "pending" if not outcome else "done" if error is None else "failed",
        error,
    )


class Recorder:
    def __init__(self, journal: Callable[[], Iterable[tuple[Any, ...]]] = tuple) -> None:
        """`journal` gives the calls that the native module made without any Python."""
        self.label = ""
        self._entries: deque[Entry] = deque(maxlen=LENGTH)
        self.keep = self._entries.append  # for a path that cannot afford `begin`
        self._journal = journal

    def begin(
        self, number: int, kind: Kind, x: Any, out: Any, op: Any, root: Any, peers: Any = None
    ) -> Entry:
        dtype = shape = None
        if kind in _WITH_ARRAYS and (array := out if x is None else x) is not None:
            try:
                dtype, shape = array.dtype, array.shape
            except Exception as error:  # a list, a number, a nested tensor
                if not isinstance(error, AttributeError) and is_from_signal_handler(error):
                    raise
                dtype = type(array).__name__
        entry: Entry = (number, kind, dtype, shape, op, root, peers, self.label, time(), [])
        self._entries.append(entry)
        return entry

    def begin_call(self, issued: int, call: Call) -> Entry:
        """`issued` counts the group's collectives before this call."""
        kind = call.kind
        if kind not in POINT_TO_POINT:
            return self.begin(issued + 1, kind, call.x, call.out, call.op, call.root)
        peers = None if kind is Kind.SUBGROUP else (call.dst, call.src, call.tag)
        return self.begin(issued, kind, call.x, call.out, None, None, peers)

    def end(self, entry: Entry, error: BaseException | None) -> None:
        entry[-1].append(None if error is None else quote(error))

    def history(self, length: int = LENGTH) -> list[CallRecord]:
        entries: list[Entry] = [
            (number, kind, dtype, shape, OPS[op], root, None, label, started, [None])
            for number, kind, dtype, shape, op, root, label, started in self._journal()
        ]
        entries += self._entries.copy()
        entries.sort(key=lambda entry: (entry[0], entry[1] in POINT_TO_POINT))
        return [described(entry) for entry in entries[-length:]]

    def oldest_pending(self) -> CallRecord | None:
        return next((described(entry) for entry in self._entries.copy() if not entry[-1]), None)
