"""One group's pending operations: runs them in order, and watches their deadlines."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from mpi4py import MPI

from mpicoll import _settings as settings
from mpicoll._engine import progress
from mpicoll._engine.call import POINT_TO_POINT, Kind
from mpicoll._engine.progress import busy_runners, waiting_threads
from mpicoll._faults.control import Control
from mpicoll._faults.group_state import Standing
from mpicoll._faults.watch import Watch
from mpicoll._gpu import order
from mpicoll._gpu.work import landed
from mpicoll.errors import (
    GroupClosedError,
    Refusal,
    TransportFailure,
    name_call,
)
from mpicoll.operation import Operation
from mpicoll.step import Program, failing
from mpicoll.transports.interface import Meeting

_is_thread_main = MPI.Is_thread_main

_WATCH_SECONDS = 5e-3
# A blocking call is polled for this long before it is queued and watched like any other.
_PATIENCE_SECONDS = 2e-3
_EXPLANATION_SECONDS = 0.5
_POLLS_BEFORE_YIELDING = 12


def _landing(operation: Operation) -> Program[Any]:
    yield from landed(operation.works)
    if isinstance(operation.error, Exception):
        raise Refusal(operation.error)
    return operation.result


def _awaiting_explanation(failure: MPI.Exception) -> Program[None]:
    """MPI's error usually follows a death, which that rank's neighbours are about to announce."""
    limit = monotonic() + _EXPLANATION_SECONDS
    while monotonic() < limit:
        yield False
    raise TransportFailure(f"MPI failed with {failure}") from failure


class Schedule(Standing):
    def __init__(
        self,
        group: str,
        control: Control,
        meeting: Meeting,
        timeout: float | None,
        abort_transports: Callable[[], None],
    ) -> None:
        super().__init__(group, control, meeting, abort_transports)
        self.timeout = timeout
        self._main_thread_only = MPI.Query_thread() < MPI.THREAD_SERIALIZED
        self._watch = Watch(group, control, meeting, settings.warn_after())
        self._collectives: deque[Operation] = deque()
        self._launched = 0  # how many of those, from the first, only wait for the device
        self._messages: dict[Operation, None] = {}
        self._unqueued = False  # a collective is counted, but in no queue
        self._watch_at = 0.0
        self._fast_path.direct = True
        progress.open_runners[self] = None

    @property
    def is_idle(self) -> bool:
        return not self._collectives and not self._messages

    @property
    def _unfinished(self) -> int:
        return len(self._collectives) or self._unqueued or self._fast_path.busy

    def count_calls(self) -> tuple[int, Counter[tuple[int, int]], Counter[tuple[int | None, int]]]:
        """Collectives, sends and receives so far, done or pending; the last two by peer and tag."""
        with self.lock:
            ledger = self._control.ledger
            sends, receives = (
                Counter({(peer, tag): n for peer, tags in book.items() for tag, n in tags.items()})
                for book in (ledger.sent, ledger.received)
            )
            transfers = (t for operation in self._messages for t in operation.transfers)
            waiting = Counter(
                (t.peer, t.tag) for t in transfers if t.index is None and not t.matched
            )
            return self.issued, sends, waiting + receives

    def check_free(self) -> None:
        """Raises, with the group unharmed, if this thread may not make a call now."""
        if self._main_thread_only and not _is_thread_main():
            raise RuntimeError(
                "MPI was started for its main thread only. Make the call there, or set "
                'mpi4py.rc.thread_level = "multiple" before MPI starts'
            )
        if (
            not self._collectives
            and (self._fast_path.busy or self._unqueued)
            and self.ended is None
        ):
            raise RuntimeError(
                f"group {self.group!r} is in the middle of a call. Do not call from a signal "
                "handler, and give each thread a group of its own"
            )

    def submit(self, operation: Operation, resumed: bool = False) -> None:
        """Queues the operation and polls it once. A `resumed` one is already counted and posted."""
        with self.lock:
            self.check_open(operation.kind)
            try:
                operation.started, operation.timeout = monotonic(), self.timeout
                busy_runners[self] = None
                if operation.works:
                    self._enlist_device_work(operation)
                if operation.kind in POINT_TO_POINT:
                    self._messages[operation] = None
                else:
                    self._fast_path.direct = False
                    operation.number = self.issued + (not resumed)
                    # No call comes between these two, so no signal leaves it counted but unqueued.
                    self._fast_path.issued += not resumed
                    self._collectives.append(operation)
                    self._unqueued = False
                if operation.number == 0 or len(self._collectives) == self._launched + 1:
                    self._poll(operation)
            except BaseException as error:
                self._crash(error)
                raise

    def _enlist_device_work(self, operation: Operation) -> None:
        for work in operation.works:
            work.call = name_call(str(operation.kind), self.group)
            work.deadline = operation.timeout and operation.started + operation.timeout
            work.mark_ready()
            if operation.kind not in POINT_TO_POINT:
                order.join(work)

    def complete(self, operation: Operation, resumed: bool = False) -> Any:
        """Runs a blocking call through the queue."""

        def submit_and_wait() -> None:
            self.submit(operation, resumed)
            if not operation.done:
                progress.poll_until(lambda: operation.done, None)

        progress.inside(self, submit_and_wait)
        if operation.error is not None:
            raise operation.error
        return operation.result

    def run_collective(self, kind: Kind, program: Program[Any], reads_peers_memory: bool) -> None:
        """Runs a blocking collective, and spares it the queue if it is alone and ends promptly."""
        thread = get_ident()
        if self._unqueued or (self._main_thread_only and not _is_thread_main()):
            self.check_free()
        if busy_runners or self.ended or thread in waiting_threads:
            self.complete(Operation(kind, program, self))
            return
        try:
            waiting_threads.add(thread)
            with self.lock:
                self._unqueued = True
                self._fast_path.issued += 1
                rest = self._poll_briefly(program, reads_peers_memory)
                if rest is None:
                    self._unqueued = False
                    return
            waiting_threads.discard(thread)
            self.complete(Operation(kind, rest, self), resumed=True)
        except BaseException as error:
            if self._unqueued:
                program.close()
                self.interrupt(error)
            raise
        finally:
            waiting_threads.discard(thread)

    def _poll_briefly(self, program: Program[Any], reads_peers_memory: bool) -> Program[Any] | None:
        """What is left of the program for the queue to see to, if anything."""
        polls, limit = 0, 0.0
        try:
            for _ in program:
                polls += 1
                if polls > _POLLS_BEFORE_YIELDING:
                    os.sched_yield()
                    now = monotonic()
                    limit = limit or now + _PATIENCE_SECONDS
                    if now > limit:
                        return program
        except (Refusal, MPI.Exception, MemoryError, TransportFailure) as error:
            return failing(error)
        if reads_peers_memory:
            self._control.poll(self.issued)  # as in _poll
        elif (now := monotonic()) > self._listen_at:
            self._listen_if_due(now)
        # A spent program ends at once, after the queue's look at who has left.
        return program if self._control.goodbyes or self.abort_requested else None

    def advance(self) -> bool:
        with self.lock:
            try:
                moved = False
                while len(self._collectives) > self._launched:
                    operation = self._collectives[self._launched]
                    moved |= self._poll(operation)
                    if not (operation.done or operation.launched):
                        break
                while self._launched:
                    operation = self._collectives[0]
                    moved |= self._poll(operation)
                    if not operation.done:
                        break
                for operation in list(self._messages):
                    moved |= not operation.done and self._poll(operation)
                if not self.is_idle and (now := monotonic()) > self._watch_at:
                    self._watch_pending(now)
                return moved
            except BaseException as error:
                self._crash(error)
                raise

    def _poll(self, operation: Operation) -> bool:
        result = error = None
        try:
            return next(operation.program)
        except StopIteration as stop:
            result = stop.value
        except Refusal as refusal:
            error = refusal.error
        except MPI.Exception as failure:
            operation.program = _awaiting_explanation(failure)
            return True
        except (MemoryError, TransportFailure) as failure:
            self._transport_failed(failure)
            return True
        if not operation.launched and self._awaits_device(operation):
            operation.result, operation.error, operation.launched = result, error, True
            operation.program = _landing(operation)
            self._launched += bool(operation.number)
            return True
        # A peer that gave this call up may have changed its buffer while MPI still read it. It said
        # goodbye first, perhaps since the last look, so this one cannot wait until it is due.
        self._control.poll(self.issued)
        if self.abort_requested:
            self._break(self._aborted())
        elif self._control.goodbyes and (cause := self._watch.departure(operation)):
            self._break(cause)
        else:
            self._finish(operation, result, error)
        return True

    def _awaits_device(self, operation: Operation) -> bool:
        """For its own work, or for that of an earlier collective, since they complete in order."""
        has_work = [work.seal() for work in operation.works]
        return any(has_work) or bool(operation.number and self._launched)

    def _finish(self, operation: Operation, result: object, error: BaseException | None) -> None:
        operation.end(result, error)
        if operation.number:
            self._collectives.popleft()
            self._launched -= operation.launched
        else:
            del self._messages[operation]
        if not self._collectives:
            self._fast_path.direct = self.ended is None and not self.abort_requested
            if not self._messages:
                busy_runners.pop(self, None)
        if operation.callbacks:
            progress.release_callbacks(operation)
        if operation.dropped:
            operation.log_unseen_failure()

    def _watch_pending(self, now: float) -> None:
        self._watch_at = now + _WATCH_SECONDS
        self._listen_if_due(now)
        try:
            # One half of a sendrecv may have failed on the device while the other waits for it.
            for work in (work for operation in self._messages for work in operation.works):
                if work.check is not None:
                    work.check()
        except TransportFailure as failure:
            self._transport_failed(failure)
            return
        watch = self._watch
        if self._breaks_by_death(
            watch.vanished(next(iter(self._collectives or self._messages)), now)
        ):
            return
        cause = self._aborted() if self.abort_requested else None
        cause = cause or watch.stranded_message(self._messages, bool(waiting_threads))
        for operation in self._messages:
            cause = cause or watch.late_message(operation, now)
        if self._collectives and not cause:
            head = self._collectives[0]
            overdue = (o for o in self._collectives if o.timeout and now - o.started > o.timeout)
            cause = watch.departure(head) or watch.late_collective(head, next(overdue, None), now)
        if cause:
            self._break(cause)

    def _fail_pending(self) -> None:
        for operation in (*self._collectives, *self._messages):
            operation.program.close()
            for work in operation.works:
                work.drain()
            if operation.done:  # a signal struck while it was being finished
                self._finish(operation, operation.result, operation.error)
            else:
                assert self.cause is not None
                context = name_call(str(operation.kind), self.group)
                self._finish(operation, None, self.cause.error(context, self._control.rank))
        busy_runners.pop(self, None)  # a signal may have struck before anything was queued

    def cancel_unmatched_receives(self) -> None:
        """At exit, nobody is left to read them."""
        with self.lock:
            for operation in list(self._messages):
                if all(t.index is None and not t.matched for t in operation.transfers):
                    operation.program.close()
                    context = name_call(str(operation.kind), self.group)
                    error = GroupClosedError(f"{context}: the rank exited before a message came.")
                    self._finish(operation, None, error)
