"""torch's ProcessGroup over a Group. The methods' names and arguments are torch's."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from mpicoll._engine.call import ANY_SOURCE
from mpicoll.group import Group
from mpicoll.torch import futures, moves, reductions
from mpicoll.torch.compiling import serve_all_gather_out, untraced
from mpicoll.torch.lane import Lane, this_thread
from mpicoll.torch.plan import Plan, is_uneven, make
from mpicoll.torch.work import TorchWork

BACKEND = "mpicoll"

Tensors = list[Tensor]

# These have every field that is read here, with the default that it has in all of torch's options.
_DEFAULTS = c10d.ReduceOptions()


def _joined(rows: Sequence[Tensors]) -> Tensors:
    return [tensor for row in rows for tensor in row]


def _keep_backward_on_this_thread_if_mpi_needs_it() -> None:
    """Autograd runs the hooks of CUDA tensors, and so DDP's calls, on a thread of its own."""
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Query_thread() < mpi.THREAD_SERIALIZED:
        torch.autograd.set_multithreading_enabled(False)


@untraced
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, group: Group, spare: Group, ranks: Sequence[int] = ()) -> None:
        """`spare` is a duplicate of torch's world for `_lane`, and `ranks` a subgroup's in that."""
        super().__init__(group.rank, group.size)
        self.group, self.spare, self._ranks = group, spare, ranks
        self._rank, self._size = group.rank, group.size
        self._name = self._description = ""
        self._usual_lane = Lane(group)
        self._checkpoint_lane = None if ranks else Lane(spare)
        futures.watch()
        serve_all_gather_out(ProcessGroup)
        _keep_backward_on_this_thread_if_mpi_needs_it()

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

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: object) -> SimpleNamespace:
        """Given a `device_id`, torch asks this whether to connect by splitting a communicator."""
        return SimpleNamespace(
            supports_splitting=False, supports_time_estimate=False, supports_shrinking=False
        )

    def set_timeout(self, timeout: Any) -> None:
        self.group.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self.group.close()
        if self._checkpoint_lane is not None:
            self._checkpoint_lane.group.close()

    def abort(self) -> None:
        self.group.abort()
        if self._checkpoint_lane is not None:
            self._checkpoint_lane.group.abort()

    def _lane(self) -> Lane:
        """`dcp.async_save` makes calls from a thread, in no order with those of the training."""
        if not this_thread.saves_checkpoints:
            return self._usual_lane
        if self._checkpoint_lane is None:
            group = self.spare.subgroup(self._ranks)
            assert group is not None
            self._checkpoint_lane = Lane(group)
        self._checkpoint_lane.group.timeout = self.group.timeout
        return self._checkpoint_lane

    def _issue(
        self, outputs: Tensors, opts: Any, *steps: Plan, inputs: Sequence[Tensor] = ()
    ) -> TorchWork:
        return self._lane().issue(outputs, opts.asyncOp, steps, inputs)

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
        return self._issue(_joined(outputs), opts, plan, inputs=inputs)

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
        return self._lane().barrier(opts.asyncOp, opts.timeout.total_seconds())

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

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> TorchWork:
        return self._lane().message(tensors, moves.send(tensors, dst, tag))

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> TorchWork:
        return self._lane().message(tensors, moves.recv(tensors, src, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        return self._lane().message(tensors, moves.recv(tensors, ANY_SOURCE, tag))

    # Older names, which parts of torch still use.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
