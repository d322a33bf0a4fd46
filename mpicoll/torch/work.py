"""mpicoll's Work as torch's, with futures. On a GPU both order streams, as NCCL's do."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpicoll._engine import progress
from mpicoll._engine.progress import is_interruption
from mpicoll.errors import logger
from mpicoll.group import Group
from mpicoll.torch import futures
from mpicoll.torch.compiling import untraced
from mpicoll.torch.plan import Plan
from mpicoll.torch.relief import keep_waiting_for, stand_by_until
from mpicoll.work import Work

_UNSEEN = "mpicoll: a torch Work that nobody waited for failed: %s"


class _WaitTimeout(TimeoutError, RuntimeError):
    """mpicoll's callers expect the first, and torch's the second."""


class _Thread(threading.local):
    is_completing = False  # it is running a future's callbacks


_thread = _Thread()


class CallbackOrder:
    """A group's collectives whose futures were given callbacks that have yet to return.

    A callback may make calls, as PowerSGD's do. It runs whenever the work happens to end, so unless
    the next call and the next callback wait for it, each rank has an order of its own.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.works: dict[TorchWork, None] = {}  # as an ordered set

    def catch_up(self) -> None:
        while self.works and not _thread.is_completing:
            for work in list(self.works):
                if not work.join_callbacks(self._group.timeout):
                    raise _WaitTimeout(
                        f"on group {self._group.name!r}, a callback of an earlier call's future "
                        f"has not returned in {self._group.timeout:g} s. Later collectives wait "
                        "for it, so it must not wait for them"
                    )
                self.works.pop(work, None)


def finish(outputs: Sequence[Tensor], results: Sequence[tuple[Plan, Any]]) -> None:
    """Runs the finishers of calls that have succeeded, on any thread, on its current stream."""
    with torch.inference_mode(any(tensor.is_inference() for tensor in outputs)), torch.no_grad():
        for plan, result in results:
            for finisher in plan.finishers:
                finisher(result)


@untraced
class TorchWork(dist.Work):  # type: ignore[misc]
    """The Group calls of one torch operation. With none, it has succeeded already."""

    _is_settled = True  # its calls and finishers have ended, on the device too
    _has_finishers = _has_begun_finishers = False
    _error: BaseException | None = None
    _ready: Any = None  # a CUDA event that follows the finishers
    _future: Any = None

    def __init__(
        self,
        outputs: list[Tensor],
        gpu: torch.device | None,
        calls: Sequence[tuple[Plan, Work]] = (),
        order: CallbackOrder | None = None,
    ) -> None:
        super().__init__()
        self._outputs, self._gpu, self._calls, self._order = outputs, gpu, calls, order
        if calls:
            self._lock = threading.Lock()
            self._is_settled = False
            self._has_finishers = any(plan.finishers for plan, _ in calls)
            if self._has_finishers or len(calls) > 1:
                self._when_done(self._settle)

    def _when_done(self, action: Callable[[], None]) -> None:
        # A group's collectives end in order, and a message is a single call.
        self._calls[-1][1].add_done_callback(lambda _: action())

    def _side_stream(self) -> AbstractContextManager[Any]:
        """The caller's stream must not be held up, and may itself be waiting for a later call."""
        if self._gpu is None or not self._calls:
            return nullcontext()
        if threading.current_thread().name.startswith("mpicoll-"):
            torch.cuda.set_device(self._gpu)  # going back to GPU 0 would make a context there
        stream: AbstractContextManager[Any] = torch.cuda.stream(torch.cuda.Stream(self._gpu))
        return stream

    def mark_ready(self) -> None:
        """The outputs are ready once the current stream has got this far."""
        if self._gpu is not None:
            self._ready = torch.cuda.current_stream(self._gpu).record_event()

    def _finish(self) -> None:
        """Runs the finishers once. On a GPU they are queued behind the calls."""
        with self._side_stream():
            results = [(plan, work.wait_stream()) for plan, work in self._calls]
            with self._lock:
                if self._has_begun_finishers:
                    return
                self._has_begun_finishers = True
                try:
                    finish(self._outputs, results)
                    self.mark_ready()
                except BaseException as error:  # also Ctrl-C, since no finisher may run twice
                    self._fail(error)
                    if is_interruption(error):
                        self._seen_error()
                        raise

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._if_unseen = weakref.finalize(self, logger.error, _UNSEEN, str(error))
            self._error = error

    def _settle(self) -> None:
        """Once the calls have ended: notes the first error, or runs the finishers."""
        if errors := [error for _, work in self._calls if (error := work.exception()) is not None]:
            with self._lock:
                self._fail(errors[0])
        elif self._has_finishers and not self._is_settled:
            self._finish()
            if self._ready is not None:
                self._ready.synchronize()
        self._is_settled = True

    def _outcome(self) -> list[Tensor]:
        if (error := self._seen_error()) is not None:
            raise error
        return self._outputs

    def _seen_error(self) -> BaseException | None:
        if self._error is not None:
            self._if_unseen.detach()
        return self._error

    def _join(self, seconds: float | None = None) -> None:
        if self._is_settled:
            return
        start = monotonic()
        try:
            for _, work in self._calls:
                work.exception(seconds and max(start + seconds - monotonic(), 0))
        except TimeoutError as error:
            if is_interruption(error):
                raise
            method = self._calls[0][0].method
            raise _WaitTimeout(f"{method} is still pending after {seconds:g} s") from None
        self._settle()

    def _order_stream(self) -> None:
        """As `_join`, but only the current stream waits for the device."""
        try:
            if self._has_finishers:
                self._finish()
            else:
                for _, work in self._calls:
                    work.wait_stream()
        except Exception as error:
            if is_interruption(error) or not any(work.done() for _, work in self._calls):
                raise
            self._join()
            if self._error is None:
                raise
        if self._ready is not None:
            torch.cuda.current_stream(self._gpu).wait_event(self._ready)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As on NCCL, with no timeout it orders the current stream and leaves the GPU running."""
        if self._gpu is not None and not timeout:
            self._order_stream()
        elif not self._is_settled:
            self._join(timeout.total_seconds() if timeout else None)
        if self._error is not None:
            self._outcome()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        if all(work.done() for _, work in self._calls):
            self._settle()
        return self._is_settled

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._seen_error() if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        if not self._calls or self._calls[0][0].method != "recv":
            raise RuntimeError("only the work of a recv has a source rank")
        source: int = self._calls[0][1].wait()[1]
        return source

    source_rank = _source_rank

    # The future. It completes when the calls end; on a GPU, as soon as anyone needs it.

    def get_future(self) -> Any:
        """Its value is the list of outputs."""
        if self._future is None:
            self._ended = torch.futures.Future(devices=[] if self._gpu is None else [self._gpu])
            # C++ callers, such as DDP, would take what `set_exception` stores for the result.
            self._future = self._ended.then(untraced(lambda _: self._outcome()))
            self._completing, self._callbacks_done = threading.Lock(), threading.Event()
            self._taker = threading.get_ident()
            # A wait in C++ advances nothing, so some other thread has to be free to.
            if self._is_settled or _thread.is_completing or not progress.is_running():
                self._complete()
            else:
                futures.follow(self._future, self)
                self._when_done(self._complete_at_end)
                if self._calls[0][0].method == "recv":
                    keep_waiting_for(self._calls[0][1])
            self._join_backward_pass()
        return self._future

    def _complete_at_end(self) -> None:
        self._settle()
        self._complete()

    def _complete(self) -> None:
        """Completes the future and runs its callbacks, unless another thread has begun to."""
        if self._completing.locked():
            return
        # The future marks the current stream of its value's tensors, for its users to wait for.
        with self._side_stream():
            if self._gpu is not None and self._outputs:
                self._order_stream()
            else:
                self._join()
            if not self._completing.acquire(blocking=False):
                return
            was_completing, _thread.is_completing = _thread.is_completing, True
            try:
                if threading.get_ident() != self._taker:
                    stand_by_until(self._callbacks_done)
                self._ended.set_result(self._outputs)
            finally:
                _thread.is_completing = was_completing
                futures.forget(self)
                if self._order is not None:
                    self._order.works.pop(self, None)
                self._callbacks_done.set()

    def join_callbacks(self, seconds: float | None) -> bool:
        """False if they take longer than that."""
        self._complete()
        return self._callbacks_done.wait(seconds)

    def expect_wait(self) -> None:
        """Quicker than the background thread, and heeds Ctrl-C."""
        if not _thread.is_completing:
            self._complete()

    def expect_callback(self) -> None:
        if (order := self._order) is not None and self not in order.works:
            order.catch_up()
            order.works[self] = None

    def _join_backward_pass(self) -> None:
        """DDP waits for its futures at the end of the pass. Waiting just before it does is quicker
        than the background thread, heeds Ctrl-C, and raises our error with its own type."""
        is_allreduce = self._calls and self._calls[0][0].method == "allreduce"
        if is_allreduce and torch._C._current_graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_pass)

    def _finish_pass(self) -> None:
        self._complete()
        if self._order is not None:
            self._order.catch_up()
        self._outcome()
