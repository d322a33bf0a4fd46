"""Plans for the reductions, with the meaning that torch gives each ReduceOp."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from mpicoll.torch.plan import (
    CARRIERS,
    Plan,
    only,
    source,
    stacked_sources,
    target,
)

# The Group's op, and whether the inputs are scaled first.
_OPS = {
    ReduceOp.SUM: ("sum", False),
    ReduceOp.AVG: ("mean", False),
    ReduceOp.PRODUCT: ("prod", False),
    ReduceOp.MIN: ("min", False),
    ReduceOp.MAX: ("max", False),
    ReduceOp.BAND: ("and", False),
    ReduceOp.BOR: ("or", False),
    ReduceOp.BXOR: ("xor", False),
    ReduceOp.PREMUL_SUM: ("sum", True),
}


def _reduction(
    plan: Plan,
    op: ReduceOp,
    size: int,
    dtype: torch.dtype,
    inputs: list[Tensor],
    results: Sequence[Tensor],
) -> tuple[str, list[Tensor]]:
    """The Group's op, and the inputs to give it."""
    kind = op.op
    if (meaning := _OPS.get(kind)) is None:
        raise ValueError(f"op must be one of {', '.join(known.name for known in _OPS)}")
    name, is_scaled = meaning
    if dtype in CARRIERS:
        raise TypeError(f"tensors of {dtype} cannot be reduced. Cast them to a wider dtype")
    if dtype.is_complex and name not in ("sum", "mean"):
        raise ValueError(f"ReduceOp.{kind.name} does not apply to complex tensors. Use SUM or AVG")
    if dtype.is_floating_point or dtype.is_complex:
        if is_scaled:
            factor = op.__getstate__()[1]  # before torch 2.13 it has no attribute
            scale = factor.detach().reshape(()) if isinstance(factor, Tensor) else factor
            inputs = [tensor.detach() * scale for tensor in inputs]
    elif is_scaled or (name == "mean" and dtype in (torch.bool, torch.uint64)):
        raise TypeError(f"ReduceOp.{kind.name} does not apply to {dtype}. Cast to a float first")
    elif name == "sum" and dtype == torch.bool:
        name = "or"
    elif name == "mean":
        name = "sum"
        plan.notes += ("ReduceOp.AVG",)
        plan.then(lambda _: _divide(results, size))
    return name, inputs


def _divide(totals: Sequence[Tensor], size: int) -> None:
    """Rounds toward zero, as NCCL does. The group's size need not fit the tensor's dtype."""
    # All are read before any is written, since a tensor may be listed twice.
    means = [total.long().div(size, rounding_mode="trunc") for total in totals]
    for total, mean in zip(totals, means, strict=True):
        total.copy_(mean)


def allreduce(plan: Plan, tensors: list[Tensor], op: ReduceOp, size: int) -> None:
    tensor = only(tensors)
    name, (x,) = _reduction(plan, op, size, tensor.dtype, tensors, tensors)
    plan.set(x, op=name, out=tensor)


def allreduce_coalesced(plan: Plan, tensors: list[Tensor], op: ReduceOp, size: int) -> None:
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise ValueError("expected at least one tensor, and all of one dtype")
    name, inputs = _reduction(plan, op, size, tensors[0].dtype, tensors, tensors)
    plan.set(inputs, op=name, out=tensors)


def allreduce_sparse(plan: Plan, tensor: Tensor, op: ReduceOp) -> None:
    """Gathers every rank's entries, each as the bytes of its indices and then of its values."""
    if op.op != ReduceOp.SUM:
        raise ValueError(f"sparse tensors take only ReduceOp.SUM; got {op.op.name}")
    own = tensor.detach().coalesce()
    dimensions, value_shape = own.sparse_dim(), own.values().shape[1:]
    plan.notes += (f"sparse {own.dtype} {tuple(own.shape)}, {dimensions} sparse dimensions",)
    widths = [dimensions * torch.int64.itemsize, prod(value_shape) * own.dtype.itemsize]
    parts = zip((own.indices().T, own.values()), widths, strict=True)
    count = len(own.values())
    plan.set(torch.cat([_as(p, torch.uint8).view(count, width) for p, width in parts], dim=1))
    stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

    def add_up(entries: Tensor) -> None:
        indices, values = entries.split(widths, dim=1)
        total = torch.sparse_coo_tensor(
            _as(indices, torch.int64).view(len(entries), dimensions).T,
            _as(values, own.dtype).view(len(entries), *value_shape),
            own.shape,
            check_invariants=False,
        )
        tensor.copy_(total.coalesce())
        if stream is not None:  # these were allocated on another, which could reuse them too early
            tensor._indices().record_stream(stream)
            tensor._values().record_stream(stream)

    plan.then(add_up)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A flat copy of the same bytes."""
    flat = tensor.new_empty(tensor.numel())
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(dtype)


def reduce(
    plan: Plan, tensors: list[Tensor], op: ReduceOp, root: int, rank: int, size: int
) -> None:
    tensor = only(tensors)
    name, (x,) = _reduction(plan, op, size, tensor.dtype, tensors, tensors if rank == root else ())
    plan.set(x, op=name, root=root, out=tensor)


def reduce_piece(
    plan: Plan, outputs: list[Tensor], piece: Tensor, op: ReduceOp, root: int, rank: int, size: int
) -> None:
    """One rank's share of an uneven reduce_scatter."""
    out = target(plan, only(outputs), piece.shape) if rank == root else None
    name, (x,) = _reduction(plan, op, size, piece.dtype, [piece], outputs if rank == root else ())
    plan.set(x, op=name, root=root, out=out)


def reduce_scatter(
    plan: Plan, outputs: list[Tensor], inputs: list[list[Tensor]], op: ReduceOp, size: int
) -> None:
    out = only(outputs)
    name, pieces = _reduction(plan, op, size, out.dtype, only(inputs), outputs)
    plan.set(stacked_sources(pieces, out, size), op=name, out=out)


def reduce_scatter_single(plan: Plan, out: Tensor, x: Tensor, op: ReduceOp, size: int) -> None:
    name, (x,) = _reduction(plan, op, size, x.dtype, [x], [out])
    plan.set(source(x, (size, *out.shape)), op=name, out=out)
