"""Python's part in progress: the operations that the engine hands over, and done callbacks.

Whichever thread waits does that part. While none does, the engine's own thread summons one.
"""

from __future__ import annotations

import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import pairwise
from types import FrameType

from mpicoll._engine import _native
from mpicoll.errors import logger, quote

# A dict as an ordered set. The engine adds and removes its keys.
_held: dict[_native.Operation, None] = {}
_due_callbacks: list[Callable[[], object]] = []
_helper: threading.Thread | None = None
# The program's done callbacks that have yet to return. Any of them may make calls.
promised: set[object] = set()

poll_until = _native.poll_until


def is_interruption(error: BaseException) -> bool:
    """Such an exception only happens to strike inside a call, and says nothing of its arguments."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Reading a running frame's locals would keep them alive: the error among them, in a cycle.
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
    if any(_was_given_its_caller(frame) for frame in frames if frame not in running):
        return True
    codes = {frame.f_code for frame in frames}
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    return bool(codes) and any(getattr(h, "__code__", None) in codes for h in handlers)


def _was_given_its_caller(frame: FrameType) -> bool:
    """As a signal handler is, after the signal's number.

    This finds one that is a `partial` or an object, or that has put another in its place.
    """
    code, values = frame.f_code, frame.f_locals
    given = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        given += rest if type(rest) is tuple else ()
    pairs = pairwise(given) if frame.f_back else ()
    return any(type(number) is int and caller is frame.f_back for number, caller in pairs)


def _waiting_for_other_ranks() -> None:
    """Signal handlers run in this frame, so a traceback or a profile shows where the time went."""


def _advance(may_call_mpi: bool) -> bool:
    mine = [operation for operation in list(_held) if may_call_mpi or operation.engine.size == 1]
    return any([operation.engine.adapter.advance(operation) for operation in mine])


def run_callback(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception as error:
        if is_interruption(error):
            raise
        logger.exception("mpicoll: a done callback raised")


def _run_callbacks() -> None:
    """Two threads may race here; each callback goes to one of them."""
    while _due_callbacks:
        try:
            callback = _due_callbacks.pop(0)
        except IndexError:
            return
        run_callback(callback)


def _log_unseen(error: BaseException) -> None:
    logger.error("mpicoll: a Work that nobody waited for failed: %s", error)


def _serve() -> None:
    while True:
        try:
            if not _native.serve_when_summoned():
                return
        except Exception:
            logger.exception("mpicoll: background progress failed")


def start() -> None:
    global _helper
    if _helper is None:
        _native.start_progress()
        _helper = threading.Thread(target=_serve, name="mpicoll-progress", daemon=True)
        _helper.start()


def is_running() -> bool:
    """Whether peers are answered while the program is outside mpicoll."""
    return _helper is not None


def stop() -> None:
    global _helper
    helper, _helper = _helper, None
    if helper is not None:
        _native.stop_progress()
        helper.join()


def _forget_parent() -> None:
    global _helper
    _held.clear()
    _due_callbacks.clear()
    promised.clear()
    _helper = None


os.register_at_fork(after_in_child=_forget_parent)
_native.install(
    held=_held,
    waiting=_waiting_for_other_ranks,
    advance=_advance,
    due_callbacks=_due_callbacks,
    run_callbacks=_run_callbacks,
    is_interruption=is_interruption,
    log_unseen=_log_unseen,
    quote=quote,
)
