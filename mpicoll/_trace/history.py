"""The flight recorder: a group's last calls, kept cheaply and described on demand."""

from __future__ import annotations

import operator
from time import monotonic, time
from typing import Any, NamedTuple

from mpicoll._arrays.dtypes import REDUCIBLE, name_of_op
from mpicoll._engine import _native
from mpicoll._engine.call import (
    FROM_ROOT,
    OF_ONE_ARRAY,
    POINT_TO_POINT,
    REDUCTIONS,
    TO_ROOT,
    Call,
    Kind,
)
from mpicoll._engine.progress import is_interruption
from mpicoll.errors import shorten

LENGTH = _native.JOURNAL_LENGTH

_WITH_ARRAYS = OF_ONE_ARRAY | {Kind.SEND, Kind.RECV, Kind.SENDRECV}
_WITH_OP = REDUCTIONS | {Kind.ALLREDUCE_MANY, Kind.ALLREDUCE_OBJECT}
_WITH_ROOT = FROM_ROOT | TO_ROOT | {Kind.BROADCAST_MANY}


class Alias(str):
    """In place of a label: the name that the call has in another library, by which it is shown."""


def name_of(kind: Kind, label: str) -> str:
    return str(label if isinstance(label, Alias) else kind)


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
    axis: Any = None
    """Unless it is 0. Of a redistribute, the pair of its from_axis and to_axis."""

    @property
    def arguments(self) -> str:
        names = *self._fields[2:9], "axis", "label"
        values = zip(names, (*self[2:9], self.axis, self.label and repr(self.label)), strict=True)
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


def details_of(call: Call) -> tuple[Any, ...]:
    """What the engine notes of a call, for one that it cannot read. It holds no array."""
    dtype = shape = None
    if call.kind in _WITH_ARRAYS and (array := call.out if call.x is None else call.x) is not None:
        try:
            dtype, shape = str(array.dtype), array.shape
        except Exception as error:  # a list, a number, a nested tensor
            if not isinstance(error, AttributeError) and is_interruption(error):
                raise
            dtype = type(array).__name__
    op = name_of_op(call.op) if callable(call.op) else call.op
    dst = None if call.kind is Kind.EXCHANGE else _plain(call.dst)
    others = *map(_plain, (op, call.root, dst, call.src, call.tag)), (_plain(call.axis), dst)
    return dtype, tuple(shape) if isinstance(shape, tuple) else None, *others


def described(entry: _native.Entry) -> CallRecord:
    _, number, kind, (dtype, shape, op, root, *peers, axes), label, started, has_ended, error = (
        entry
    )
    if kind not in _WITH_ARRAYS:
        dtype = shape = None
    is_message = kind in POINT_TO_POINT and kind is not Kind.SUBGROUP
    dst, src, tag = map(_plain, peers) if is_message else (None, None, None)
    return CallRecord(
        name_of(kind, label),
        None if kind in POINT_TO_POINT else number,
        REDUCIBLE[dtype]
        if type(dtype) is int
        else dtype
        if dtype is None
        else str(dtype).removeprefix("torch."),
        shape,
        op if kind in _WITH_OP else None,
        root if kind in _WITH_ROOT else None,
        dst,
        src,
        tag,
        "" if isinstance(label, Alias) else label,
        started + time() - monotonic(),
        "pending" if not has_ended else "done" if error is None else "failed",
        error,
        axes if kind is Kind.REDISTRIBUTE else axes[0] or None,
    )


class History:
    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine

    def _entries(self) -> list[_native.Entry]:
        _native.catch_up()
        return sorted(self._engine.journal(), key=operator.itemgetter(0))

    def last(self, length: int = LENGTH) -> list[CallRecord]:
        return list(map(described, self._entries()[-length:]))

    def oldest_pending(self) -> CallRecord | None:
        return next((described(entry) for entry in self._entries() if not entry[6]), None)
