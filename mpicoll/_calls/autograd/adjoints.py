"""The backward pass of each call: another collective, on the gradients of its results."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays.dtypes import name_of_op
from mpicoll._arrays.tensors import TORCH
from mpicoll._calls.autograd import grid_adjoints
from mpicoll._calls.autograd.trees import Path
from mpicoll._engine.call import OF_BLOCKS, REDUCTIONS, Call, Kind

# By where each lies in the result, or in the input.
Gradients = Mapping[Path, Any]

_MEANS = "mean", "avg"
_WITH_AXIS = Kind.GATHERV, Kind.ALLGATHERV, Kind.SCATTERV, Kind.REDISTRIBUTE
# Some ranks get None, and so have nothing to call backward() on. Each with what to use.
_ONE_SIDED = {
    Kind.REDUCE: "allreduce",
    Kind.GATHER: "allgather",
    Kind.GATHERV: "allgatherv",
    Kind.GRID_GATHER: "allgather",
    Kind.EXSCAN: "scan, or exscan with initial=0",
}


class Forward(NamedTuple):
    """What an adjoint needs to know of its call. It holds none of the caller's arrays."""

    kind: Kind
    is_mean: bool
    root: int
    in_pieces: bool  # the input was a list with an array for each rank
    axis: Any
    to_axis: Any
    with_counts: bool
    halo: Any = None  # of a grid's call
    shape: tuple[int, ...] = ()  # of the input of an fsum, or of an exscan's initial
    # Once the call has learned them: what came from each rank, and the order in which rows left.
    counts: Sequence[int] = ()
    order: Any = None

    @classmethod
    def of(cls, call: Call, *, in_pieces: bool) -> Forward:
        to_axis = operator.index(call.dst) if call.kind is Kind.REDISTRIBUTE else None
        axes = operator.index(call.axis) if call.kind in _WITH_AXIS else None, to_axis
        is_mean, with_counts = call.op in _MEANS, bool(call.with_details)
        halo = call.counts if call.kind in OF_BLOCKS else None
        shape = _shape_of({Kind.FSUM: call.x, Kind.EXSCAN: call.counts}.get(call.kind))
        return cls(call.kind, is_mean, call.root, in_pieces, *axes, with_counts, halo, shape)

    @property
    def op(self) -> str:
        return "mean" if self.is_mean else "sum"


def _shape_of(x: Any) -> tuple[int, ...]:
    if isinstance(x, (list, tuple)):
        return (len(x), *(_shape_of(x[0]) if x else ()))
    return tuple(getattr(x, "shape", ()))


# `group` may be a wrapper that swallows errors, so that any call may give None.


def _allreduce(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    return {(): group.allreduce(gradients[()], op=forward.op)}


def _scan(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    """Each rank sums the later ones. As a total less the earlier ones, that would lose digits."""
    count, gradient = group.rank + 1, gradients[()]
    share = gradient / count if forward.is_mean else gradient
    pieces = [share] * count + [share.new_zeros(share.shape)] * (group.size - count)
    return {(): group.reduce_scatter(pieces)}


def _exscan(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    """Its inputs are `x` and `initial`, which is one of the terms on each rank."""
    rank, gradient = group.rank, gradients[()]
    pieces = [gradient] * rank + [gradient.new_zeros(gradient.shape)] * (group.size - rank)
    return {(0,): group.reduce_scatter(pieces), (1,): gradient.sum_to_size(forward.shape)}


def _fsum(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    total = group.allreduce(gradients[()])
    return {} if total is None or 0 in forward.shape else {(): total.expand(forward.shape)}


def _reduce_scatter(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    gradient = gradients[()]
    return {(): group.allgather(gradient / group.size if forward.is_mean else gradient)}


def _broadcast(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    return {(): group.reduce(gradients[()], root=forward.root)}


def _allgather(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    return {(): group.reduce_scatter(gradients[()])}


def _scatter(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    return {(): group.gather(gradients[()], root=forward.root)}


def _alltoall(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    return {(): group.alltoall(gradients[()])}


def _allgatherv(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    (gradient,) = gradients.values()
    pieces = group.alltoallv(gradient.movedim(forward.axis, 0).split(forward.counts))
    return {(): pieces and sys.modules[TORCH].stack(pieces).sum(0).movedim(0, forward.axis)}


def _scatterv(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    joined = group.gatherv(gradients[()], root=forward.root, axis=forward.axis, return_counts=True)
    rows, counts = joined or (None, [])
    if rows is None or not forward.in_pieces:
        return {(): rows}
    return {(rank,): piece for rank, piece in enumerate(rows.split(counts, forward.axis))}


def _alltoallv(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    pieces = group.alltoallv(list(gradients.values()))
    if pieces is None or not forward.in_pieces:
        return {(): pieces and sys.modules[TORCH].stack(pieces)}
    return {(rank,): piece for rank, piece in enumerate(pieces)}


def _grid_scatter(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    return {(): grid_adjoints.scatter(group, forward.root, forward.halo, gradients[()])}


def _grid_allgather(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    return {(): grid_adjoints.allgather(group, forward.halo, gradients[()])}


def _redistribute(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    axes = forward.to_axis, forward.axis
    return {(): group.redistribute(gradients[()], *axes, counts=forward.counts)}


# With paths for keys, ranks compare which entries require grad.


def _exchange(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    """Each row goes back to its sender, where the rows arrive in the order in which they left."""
    rows = {path[forward.with_counts :]: gradient for path, gradient in gradients.items()}
    returned = group.exchange(rows, np.repeat(np.arange(group.size), forward.counts)) or {}
    places = np.empty_like(forward.order)
    places[forward.order] = np.arange(len(places))
    return {path: gradient[places] for path, gradient in returned.items()}


def _allreduce_many(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    return group.allreduce_many(gradients, op=forward.op) or {}


def _broadcast_many(group: Any, forward: Forward, gradients: Gradients) -> Gradients:
    totals = group.allreduce_many(gradients) or {}
    return totals if group.rank == forward.root else {}


# Each gives None, or nothing, for a gradient of zero.
ADJOINTS: dict[Kind, Callable[[Any, Forward, Gradients], Gradients]] = {
    Kind.ALLREDUCE: _allreduce,
    Kind.SCAN: _scan,
    Kind.EXSCAN: _exscan,
    Kind.FSUM: _fsum,
    Kind.REDUCE_SCATTER: _reduce_scatter,
    Kind.BROADCAST: _broadcast,
    Kind.ALLGATHER: _allgather,
    Kind.SCATTER: _scatter,
    Kind.ALLTOALL: _alltoall,
    Kind.ALLGATHERV: _allgatherv,
    Kind.SCATTERV: _scatterv,
    Kind.ALLTOALLV: _alltoallv,
    Kind.REDISTRIBUTE: _redistribute,
    Kind.EXCHANGE: _exchange,
    Kind.ALLREDUCE_MANY: _allreduce_many,
    Kind.BROADCAST_MANY: _broadcast_many,
    Kind.GRID_SCATTER: _grid_scatter,
    Kind.GRID_ALLGATHER: _grid_allgather,
    # In a group of one.
    Kind.GRID_GATHER: _grid_allgather,
    Kind.REDUCE: _allreduce,
    Kind.GATHER: _allgather,
    Kind.GATHERV: _allgatherv,
}


def obstacle(call: Call, size: int) -> str | None:
    """Why this call has no adjoint, and the remedy; None if it has one."""
    is_reduction = call.kind in REDUCTIONS or call.kind is Kind.ALLREDUCE_MANY
    if is_reduction and call.op not in ("sum", *_MEANS):
        op = name_of_op(call.op) if callable(call.op) else repr(call.op)
        return (
            f'op={op} has no gradient; only "sum" and "mean" have. Use allgather, and '
            "combine its rows with torch"
        )
    has_initial = call.kind is Kind.EXSCAN and call.counts is not None
    if call.kind in _ONE_SIDED and size > 1 and not has_initial:
        return (
            "the ranks that got None cannot take part in backward(), so their gradients would be "
            f"lost. Use {_ONE_SIDED[call.kind]}, and call backward() on every rank"
        )
    if call.kind not in ADJOINTS:
        return "it has no gradient. Use a collective such as alltoallv, or send the gradient back"
    return None
