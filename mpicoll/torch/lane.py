"""Makes the Group calls of torch's operations, in an order that is the same on all ranks."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpicoll._engine.progress import poll_until
from mpicoll._faults.cause import Cause
from mpicoll.group import Group
from mpicoll.torch.plan import Plan
from mpicoll.torch.work import CallbackOrder, TorchWork, finish
from mpicoll.work import Work


class _Thread(threading.local):
    def __init__(self) -> None:
        """Runs within each thread's first call."""
        modules = (
            frame.f_globals.get("__name__", "")
            for frame, _ in traceback.walk_stack(sys._getframe())
        )
        self.saves_checkpoints = threading.current_thread() is not threading.main_thread() and any(
            module.startswith("torch.distributed.checkpoint._async_") for module in modules
        )


this_thread = _Thread()


def _gpu_of(tensors: Sequence[Tensor]) -> torch.device | None:
    return tensors[0].device if tensors and tensors[0].is_cuda else None


class Lane:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._order = CallbackOrder(group)
        self._last_gpu: torch.device | None = None

    def issue(
        self, outputs: list[Tensor], is_async: bool, steps: Sequence[Plan], inputs: Sequence[Tensor]
    ) -> TorchWork:
        """`inputs` only tell the device, on a rank that has no outputs."""
        self._order.catch_up()
        if (gpu := _gpu_of(outputs or inputs)) is not None:
            self._last_gpu = gpu
        # In a graph all has to go to the capturing stream, and from this thread.
        if is_async and not (gpu and torch.cuda.is_current_stream_capturing()):
            calls = [(plan, self._call("i", plan)) for plan in steps]
            if len(calls) > 1:
                calls[0][1].add_done_callback(self._break_if_failed)
            return TorchWork(outputs, gpu, calls, self._order)
        for plan in steps:
            result = self._call("i", plan).wait_stream() if gpu else self._call("", plan)
            if plan.finishers:
                finish(outputs, [(plan, result)])
        work = TorchWork(outputs, gpu)
        if is_async:
            work.mark_ready()
        return work

    def message(self, tensors: list[Tensor], plan: Plan) -> TorchWork:
        return TorchWork(tensors, _gpu_of(tensors), [(plan, self._call("i", plan))])

    def barrier(self, is_async: bool, seconds: float) -> TorchWork:
        """As on NCCL, one that blocks also waits for the current stream."""
        if self._last_gpu is not None and not is_async:
            # Not `synchronize`, in which no deadline would pass.
            poll_until(torch.cuda.current_stream(self._last_gpu).record_event().query, None)
        if seconds <= 0:
            return self.issue([], is_async, [Plan("barrier")], ())
        self._order.catch_up()
        usual, self.group.timeout = self.group.timeout, seconds
        try:
            return self.issue([], is_async, [Plan("barrier")], ())
        finally:
            self.group.timeout = usual

    def _break_if_failed(self, first: Work) -> None:
        """Ranks may have queued different numbers of calls, and later ones would pair wrongly."""
        if first.exception() is not None:
            deed = "failed in an operation of several calls, whose rest may pair wrongly"
            self.group._break(Cause.fault_of(self.group.rank, deed))

    def _call(self, prefix: str, plan: Plan) -> Any:
        group = self.group
        method = getattr(group, prefix + plan.method)
        if not plan.notes:
            return method(*plan.arguments, **plan.options)
        label = group.label
        group.label = ", ".join(filter(None, (label, *plan.notes)))
        try:
            return method(*plan.arguments, **plan.options)
        finally:
            group.label = label
