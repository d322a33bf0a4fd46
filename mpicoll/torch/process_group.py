"""torch's ProcessGroup over a Group. The methods' names and arguments are torch's."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from mpicoll._engine.call import ANY_SOURCE
from mpicoll.group import Group
from mpicoll.torch import moves, reductions
from mpicoll.torch.plan import Plan, is_uneven, make
from mpicoll.torch.work import BackwardOrder, TorchWork, finish
from mpicoll.work import Work

BACKEND = "mpicoll"

Tensors = list[Tensor]

# These have every field that is read here, with the default that it has in all of torch's options.
_DEFAULTS = c10d.ReduceOptions()


def _joined(rows: Sequence[Tensors]) -> Tensors:
    return [tensor for row in rows for tensor in row]


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._rank, self._size = group.rank, group.size
        self._name = self._description = ""
        self._order = BackwardOrder()

    def __repr__(self) -> str:
        return f"<mpicoll process group over {self.group!r}>"

    # torch keeps these in a C++ backend, which a Python process group does not have.

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: object) -> SimpleNamespace:
        """Given a `device_id`, torch asks this whether to connect by splitting a communicator."""
        return SimpleNamespace(
            supports_splitting=False, supports_time_estimate=False, supports_shrinking=False
        )

    def set_timeout(self, timeout: Any) -> None:
        self.group.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self.group.close()

    def abort(self) -> None:
        self.group.abort()

    def _issue(self, outputs: Tensors, opts: Any, *steps: Plan) -> TorchWork:
        self._order.catch_up()
        if opts.asyncOp:
            calls = [(plan, self._call("i", plan)) for plan in steps]
            if len(calls) > 1:
                calls[0][1].add_done_callback(self._abort_if_failed)
            return TorchWork(outputs, calls, self._order)
        # A small blocking call costs a hundredth of its nonblocking twin.
        for plan in steps:
            result = self._call("", plan)
            if plan.finishers:
                finish(outputs, [(plan, result)])
        return TorchWork(outputs)

    def _abort_if_failed(self, first: Work) -> None:
        """Ranks may have queued different numbers of calls, and later ones would pair wrongly."""
        if first.exception() is not None:
            self.group.abort()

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

    def _issue_each(self, outputs: Tensors, opts: Any, steps: list[Plan]) -> TorchWork:
        """The calls of one operation are numbered, so that none can pair with another's."""
        if len(steps) > 1:
            for index, plan in enumerate(steps):
                plan.notes += (f"tensor {index + 1} of {len(steps)}",)
        return self._issue(outputs, opts, *steps)

    # Reductions

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = _DEFAULTS) -> TorchWork:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if not hasattr(opts, "reduceOp"):  # torch also takes the op alone
            op, opts = opts, c10d.AllreduceOptions()
            opts.reduceOp = op
        if len(tensors) == 1 and tensors[0].is_sparse:
            plan = make("allgatherv", reductions.allreduce_sparse, tensors[0], opts.reduceOp)
        else:
            plan = make("allreduce", reductions.allreduce, tensors, opts.reduceOp, self._size)
        return self._issue(tensors, opts, plan)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        plan = make(
            "allreduce_many", reductions.allreduce_coalesced, tensors, opts.reduceOp, self._size
        )
        return self._issue(tensors, opts, plan)

    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        where = opts.rootRank, self._rank, self._size
        plan = make("reduce", reductions.reduce, tensors, opts.reduceOp, *where)
        return self._issue(tensors, opts, plan)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = _DEFAULTS
    ) -> TorchWork:
        op, rank, size = opts.reduceOp, self._rank, self._size
        if len(inputs) == 1 and len(inputs[0]) == size and is_uneven(inputs[0]):
            steps = [
                make("reduce", reductions.reduce_piece, outputs, piece, op, root, rank, size)
                for root, piece in enumerate(inputs[0])
            ]
            return self._issue_each(outputs, opts, steps)
        plan = make("reduce_scatter", reductions.reduce_scatter, outputs, inputs, op, size)
        return self._issue(outputs, opts, plan)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS) -> TorchWork:
        return self._issue([out], opts, self._reduce_scatter_plan(out, x, opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        pairs = zip(outputs, inputs, strict=True)
        return self._issue_each(outputs, opts, [self._reduce_scatter_plan(*p, opts) for p in pairs])

    def _reduce_scatter_plan(self, out: Tensor, x: Tensor, opts: Any) -> Plan:
        planner = reductions.reduce_scatter_single
        return make("reduce_scatter", planner, out, x, opts.reduceOp, self._size)

    # Moves

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = _DEFAULTS) -> TorchWork:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        root, opts = (opts, _DEFAULTS) if isinstance(opts, int) else (opts.rootRank, opts)
        return self._issue(tensors, opts, make("broadcast", moves.broadcast, tensors, root))

    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        plan = make("allgather", moves.allgather, outputs, inputs, self._size)
        return self._issue(_joined(outputs), opts, plan)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        steps = [
            make("allgather", moves.allgather_column, outputs, inputs, index, self._size)
            for index in range(len(inputs))
        ]
        return self._issue_each(_joined(outputs), opts, steps)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS) -> TorchWork:
        plan = make("allgather", moves.allgather_single, out, x, self._size)
        return self._issue([out], opts, plan)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        pairs = zip(outputs, inputs, strict=True)
        steps = [make("allgather", moves.allgather_single, *pair, self._size) for pair in pairs]
        return self._issue_each(outputs, opts, steps)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        plan = make("gather", moves.gather, outputs, inputs, opts.rootRank, self._size)
        return self._issue(_joined(outputs), opts, plan)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _DEFAULTS) -> TorchWork:
        plan = make("scatter", moves.scatter, outputs, inputs, opts.rootRank, self._size)
        return self._issue(outputs, opts, plan)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        return self._issue(outputs, opts, make("alltoallv", moves.alltoall, outputs, inputs))

    def all_to_all_single(
        self,
        out: Tensor,
        x: Tensor,
        out_splits: list[int],
        splits: list[int],
        opts: Any = _DEFAULTS,
    ) -> TorchWork:
        plan = make("alltoall", moves.alltoall_single, out, x, out_splits, splits, self._size)
        return self._issue([out], opts, plan)

    def barrier(self, opts: Any = _DEFAULTS) -> TorchWork:
        group, seconds = self.group, opts.timeout.total_seconds()
        if seconds <= 0:
            return self._issue([], opts, Plan("barrier"))
        usual, group.timeout = group.timeout, seconds
        try:
            return self._issue([], opts, Plan("barrier"))
        finally:
            group.timeout = usual

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every late rank is named, whatever `wait_all_ranks` says."""
        opts = c10d.BarrierOptions()
        opts.asyncOp = False
        if timeout is not None:
            opts.timeout = timeout
        self.barrier(opts)

    # Point to point. torch never says that it will wait at once.

    def _message(self, tensors: Tensors, plan: Plan) -> TorchWork:
        return TorchWork(tensors, [(plan, self._call("i", plan))])

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> TorchWork:
        return self._message(tensors, moves.send(tensors, dst, tag))

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> TorchWork:
        return self._message(tensors, moves.recv(tensors, src, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        return self._message(tensors, moves.recv(tensors, ANY_SOURCE, tag))

    # Older names, which parts of torch still use.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
