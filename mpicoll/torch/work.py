"""mpicoll's Work as torch's, with futures."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import cache
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpicoll._engine.progress import is_interruption
from mpicoll.errors import logger
from mpicoll.torch.plan import Plan
from mpicoll.torch.relief import keep_waiting_for, stand_by_until
from mpicoll.work import Work

_UNSEEN = "mpicoll: a torch Work that nobody waited for failed: %s"


class _WaitTimeout(TimeoutError, RuntimeError):
    """mpicoll's callers expect the first, and torch's the second."""


class _Thread(threading.local):
    is_completing = False  # it is running a future's callbacks


_thread = _Thread()


@cache
def _has_background_progress() -> bool:
    from mpi4py import MPI

    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


class BackwardOrder:
    """A process group's latest all_reduce whose future was taken in a backward pass.

    That future's callbacks may make calls, as PowerSGD's do. They run whenever the work happens to
    end, so unless the next call waits for them, each rank has an order of its own.
    """

    latest: TorchWork | None = None

    def catch_up(self) -> None:
        if (work := self.latest) is not None and not _thread.is_completing:
            work.join_callbacks()
            self.latest = None


def finish(outputs: Sequence[Tensor], results: Sequence[tuple[Plan, Any]]) -> None:
    """Runs the finishers of calls that have succeeded, on any thread, and waits for the GPU."""
    # The current stream may be waiting for a later call, which this thread has to advance.
    stream = torch.cuda.Stream(outputs[0].device) if outputs[0].is_cuda else None
    with (
        torch.inference_mode(any(tensor.is_inference() for tensor in outputs)),
        torch.no_grad(),
        nullcontext() if stream is None else torch.cuda.stream(stream),
    ):
        for plan, result in results:
            for finisher in plan.finishers:
                finisher(result)
    if stream is not None:
        stream.synchronize()


class TorchWork(dist.Work):  # type: ignore[misc]
    """The Group calls of one torch operation. With none, it has succeeded already."""

    def __init__(
        self,
        outputs: list[Tensor],
        calls: Sequence[tuple[Plan, Work]] = (),
        order: BackwardOrder | None = None,
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self._calls = calls
        self._order = order
        self._lock = threading.Lock()
        self._is_settled = not calls
        self._error: BaseException | None = None
        self._future: Any = None
        self._callbacks_done: threading.Event | None = None
        self._has_finishers = any(plan.finishers for plan, _ in calls)
        if self._has_finishers or len(calls) > 1:
            self._when_done(self._settle)

    @property
    def _is_on_gpu(self) -> bool:
        return bool(self._outputs and self._outputs[0].is_cuda)

    def _when_done(self, action: Callable[[], None]) -> None:
        # A group's collectives end in order, and a message is a single call.
        self._calls[-1][1].add_done_callback(lambda _: action())

    def _settle(self) -> None:
        """Once the calls have ended: notes the first error, or runs the finishers."""
        errors = [error for _, work in self._calls if (error := work.exception()) is not None]
        failure = None
        with self._lock:
            if self._is_settled:
                return
            if self._has_finishers and not errors:
                try:
                    finish(self._outputs, [(plan, work.wait()) for plan, work in self._calls])
                except BaseException as error:  # also Ctrl-C, since no finisher may run twice
                    errors.append(failure := error)
            if errors:
                self._error = errors[0]
                self._if_unseen = weakref.finalize(self, logger.error, _UNSEEN, str(errors[0]))
            self._is_settled = True
        if failure is not None and is_interruption(failure):
            self._if_unseen.detach()
            raise failure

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

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As on NCCL, with no timeout it orders the current stream and leaves the GPU running."""
        if self._is_on_gpu and not timeout and not self._has_finishers:
            for _, work in self._calls:
                work.wait_stream()
            return True
        self._join(timeout.total_seconds() if timeout else None)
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

    def get_future(self) -> Any:
        """Its value is the list of outputs. On a GPU it completes when the device has finished."""
        if self._future is None:
            devices = [self._outputs[0].device] if self._is_on_gpu else []
            ended = torch.futures.Future(devices=devices)
            # C++ callers, such as DDP, would take what `set_exception` stores for the result.
            self._future = ended.then(lambda _: self._outcome())
            # A wait on a torch future advances nothing, so some other thread has to be free to.
            if _thread.is_completing or not _has_background_progress():
                self._join()
            if self._is_settled:
                ended.set_result(None)
            else:
                done = self._callbacks_done = threading.Event()
                taker = threading.get_ident()
                self._when_done(lambda: self._complete(ended, done, taker))
                if self._calls[0][0].method == "recv":
                    keep_waiting_for(self._calls[0][1])
            self._join_backward_pass()
        return self._future

    def _complete(self, ended: Any, done: threading.Event, taker: int) -> None:
        was_completing, _thread.is_completing = _thread.is_completing, True
        try:
            self._settle()
            if threading.get_ident() != taker:
                stand_by_until(done)
            # Callbacks get this thread's current device, and it may be the background thread.
            with torch.cuda.device(self._outputs[0].device) if self._is_on_gpu else nullcontext():
                ended.set_result(None)
        finally:
            _thread.is_completing = was_completing
            done.set()

    def join_callbacks(self) -> None:
        self._join()
        if self._callbacks_done is not None:
            self._callbacks_done.wait()

    def _join_backward_pass(self) -> None:
        """DDP waits for its futures at the end of the pass. Waiting just before it does is quicker
        than the background thread, heeds Ctrl-C, and raises our error with its own type."""
        is_allreduce = self._calls and self._calls[0][0].method == "allreduce"
        if is_allreduce and torch._C._current_graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_pass)
            if self._order is not None and not _thread.is_completing:
                self._order.latest = self

    def _finish_pass(self) -> None:
        self._join()
        if self._order is not None:
            self._order.catch_up()
        self._outcome()
