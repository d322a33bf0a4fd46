"""One rank of a cluster: an ipyparallel engine that reports its calls and takes interrupts safely.

The notebook imports this too, to name the functions that it sends. That starts no MPI.
"""

from __future__ import annotations

import faulthandler
import json
import linecache
import math
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import Any

import cloudpickle

import mpicoll
from mpicoll._calls import names
from mpicoll._engine import _native
from mpicoll._faults.cause import Cause
from mpicoll.errors import CollectiveError, GroupClosedError, PeerError, quote
from mpicoll.notebook.reports import GREETING, REPLY, REQUEST, Blame, Failure, GroupKey, Status

# The notebook repeats its interrupt. This leaves `finally` blocks time to run.
_CLEAN_UP_SECONDS = 5
_SET_UP_SECONDS = 0.7
_PACKAGE = f"{Path(mpicoll.__file__).parent}{os.sep}"

_engine: Engine


class Engine:
    def __init__(self, options: Mapping[str, Any]) -> None:
        from mpicoll.notebook.groups import Groups

        self.groups = Groups()
        # Before IPython starts, so a cell that raises does not abort all groups. The notebook
        # breaks only those in which a rank waits for it.
        mpicoll.init(**options, on_exception="leave")
        self.failure: Failure | None = None
        self._cell_names: set[str] = set()
        self._interrupted_at = self._spared_at = -math.inf
        self._spared: FrameType | None = None

    def attach(self, kernel: Any, loop: Any) -> None:
        self.shell, self._kernel, self._loop = kernel.shell, kernel, loop
        kernel.control_handlers[REQUEST] = self._answer
        kernel.pre_handler_hook, kernel.post_handler_hook = self._begin, self._take_signals
        self._take_signals()
        sys.unraisablehook = self._on_unraisable
        shell = self.shell
        shell.autoawait = False  # Under ipyparallel such a cell never replies.
        shell.ask_exit = sys.exit  # So exit() fails its cell, and leaves no job short of a rank.
        shell.compile.get_code_name = self._name_cell
        # The notebook shows the tracebacks, in its own order.
        shell.set_custom_exc((BaseException,), lambda *_, **__: None)
        # IPython 9 would still format each one for its history, which can take a second.
        shell._format_exception_for_storage = lambda *_, **__: {}
        shell.events.register("post_run_cell", self._after_cell)

    def _take_signals(self) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)

    def _begin(self) -> None:
        self.failure, self._spared, self._interrupted_at = None, None, -math.inf
        self._take_signals()
        self.shell.user_ns.setdefault("world", self.groups.world)
        self.shell.user_ns.setdefault("mpicoll", mpicoll)

    def _name_cell(self, *_: object) -> str:
        name = f"<{self._kernel.get_parent('shell')['metadata']['label']}>"
        while name in self._cell_names:
            name = f"{name[:-1]}'>"  # Functions of the earlier cell keep their lines.
        self._cell_names.add(name)
        return name

    def _is_users(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename in self._cell_names or frame.f_code is _invoke.__code__

    def _on_interrupt(self, _number: int, innermost: FrameType | None) -> None:
        """Only the user's code is interrupted. In ipykernel's, the reply would be lost."""
        frames, now = [frame for frame, _ in traceback.walk_stack(innermost)], monotonic()
        if not any(map(self._is_users, frames)) or now < self._interrupted_at + _CLEAN_UP_SECONDS:
            return
        # Other ranks may be about to enter one of MPI's blocking calls, which they could never
        # leave without this one. So a group's set-up is cut short only once it is stuck.
        if set_up := next((frame for frame in frames if self.groups.is_set_up(frame)), None):
            if set_up is not self._spared:
                self._spared, self._spared_at = set_up, now
            if now < self._spared_at + _SET_UP_SECONDS:
                return
        self._interrupted_at = now
        raise KeyboardInterrupt

    def _on_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:  # It struck a finalizer, so take the next.
            self._interrupted_at = -math.inf
        else:
            sys.__unraisablehook__(unraisable)

    def _after_cell(self, result: Any) -> None:
        if result is None:
            return
        if result.error_before_exec is not None:
            self.record(result.error_before_exec.with_traceback(None))
        elif result.error_in_exec is not None:
            self.record(result.error_in_exec)

    def record(self, error: BaseException) -> None:
        trace = error.__traceback__
        while trace is not None and not self._is_users(trace.tb_frame):
            trace = trace.tb_next
        if trace is not None and trace.tb_frame.f_code is _invoke.__code__:
            trace = trace.tb_next
        report = traceback.TracebackException(type(error), error, trace)
        own = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE)]
        if own and isinstance(error, (CollectiveError, KeyboardInterrupt)):
            del report.stack[report.stack.index(own[-1]) + 1 :]
        in_cells = [frame for frame in own if frame.filename in self._cell_names] or own
        line = "".join(f"{f.filename}, line {f.lineno}: {f.line}" for f in in_cells[-1:])
        try:
            summary = quote(error)
        except Exception:
            summary = type(error).__name__
        self.failure = Failure(self._blame(error), summary, "".join(report.format()), line)

    def _blame(self, error: BaseException) -> Blame:
        for link in _chain(error):
            if isinstance(link, KeyboardInterrupt) and self._interrupted_at > -math.inf:
                return Blame.INTERRUPTED
            if isinstance(link, (PeerError, GroupClosedError)) and link.ranks:
                return Blame.BYSTANDER
        return Blame.SHARED if isinstance(error, CollectiveError) else Blame.OWN

    # On the kernel's control thread

    def _answer(self, stream: Any, address: Any, request: dict[str, Any]) -> None:
        try:
            method, args = pickle.loads(request["buffers"][0])
            answer = getattr(self, method)(*args)
        except Exception as error:
            answer = error
        self._kernel.session.send(
            stream, REPLY, {}, parent=request, ident=address, buffers=[pickle.dumps(answer)]
        )

    def status(self) -> Status:
        is_waiting = _native.is_waiting()
        return Status(self.groups.tallies(), self.failure, is_waiting, tuple(names.known()))

    def break_group(self, key: GroupKey, cause: Cause) -> None:
        self.groups.break_one(key, cause)

    def exit(self) -> None:
        self._loop.add_callback(self._loop.stop)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def main(options: Mapping[str, Any]) -> None:
    global _engine
    # A copy, since ipykernel redirects the original to a thread, which a crash ends too.
    faulthandler.enable(os.dup(2), all_threads=False)
    _engine = Engine(options)
    world = _engine.groups.world
    timeout, world.timeout = world.timeout, None  # The notebook watches over the start.
    places = world.gather_object((socket.gethostname(), os.getpid()))
    if world.rank == 0:
        sys.stdout.write(f"{GREETING}{json.dumps(places)}\n")
        sys.stdout.flush()

    from ipyparallel.engine.app import IPEngine

    class Application(IPEngine):  # type: ignore[misc]
        def init_signal(self) -> None:
            """Runs once the kernel exists. SIGTERM stays fatal, for a busy engine too."""
            _engine.attach(self.kernel, self.loop)

    connection = world.broadcast_object(sys.stdin.readline() if world.rank == 0 else None)
    world.timeout = timeout
    application = Application.instance(connection_info_env=connection, id=world.rank, timeout=600)
    application.initialize(["--log-level=ERROR"])
    application.start()
    application.restore_output()


# What the notebook sends


def call(function: bytes, sources: Mapping[str, list[str]]) -> bytes | None:
    """`sources` are the notebook's cells by file name, for the lines of a traceback."""
    for name, lines in sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    try:
        return _invoke(function)
    except BaseException as error:
        _engine.record(error)
        return None


def _invoke(pickled: bytes) -> bytes:
    function, args, kwargs = pickle.loads(pickled)
    result = function(_engine.groups.world, *args, **kwargs)
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:
        raise TypeError(
            f"the result cannot go to the notebook ({quote(error)}). Return plain data, such as "
            "arrays, lists and dicts"
        ) from None


def repair(renew: Sequence[GroupKey], drop: Sequence[GroupKey]) -> str | None:
    problem = _engine.groups.repair(renew, drop)
    if "mpicoll.torch" in sys.modules:
        from mpicoll.notebook.training import reset_models

        try:
            reset_models()
        except Exception as error:
            problem = problem or f"the state of torch's models ({quote(error)})"
    return problem


def declare(world: mpicoll.Group, groups: Mapping[str, tuple[int, ...]]) -> None:
    """A notebook's cells run again and again, so a name may be declared already."""
    held = {name: names.find(name) for name in groups if not names.is_free(name)}
    differing = {
        name
        for name, ranks in groups.items()
        if (held[name].world_ranks != ranks if name in held else world.rank in ranks)
    }
    changed = set().union(*world.allgather_object(differing))
    for name in changed & held.keys():
        held[name].close()
    mpicoll.declare_groups({name: groups[name] for name in changed})


def get_variable(_world: mpicoll.Group, name: str) -> Any:
    if name not in _engine.shell.user_ns:
        raise NameError(f"name {name!r} is not defined")
    return _engine.shell.user_ns[name]


def set_variable(_world: mpicoll.Group, name: str, value: Any) -> None:
    _engine.shell.user_ns[name] = value
