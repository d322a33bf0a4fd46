"""Plans for the operations that only move data."""

from __future__ import annotations

from math import prod

from torch import Tensor

from mpicoll.errors import shorten
from mpicoll.torch.plan import (
    Plan,
    flat_sources,
    flat_targets,
    is_uneven,
    movable,
    note_dtype,
    only,
    source,
    stacked_sources,
    stacked_targets,
    target,
)


def broadcast(plan: Plan, tensors: list[Tensor], root: int) -> None:
    note_dtype(plan, *tensors)
    tensor = movable(only(tensors))
    plan.set(tensor, root=root, out=tensor)


def allgather(plan: Plan, outputs: list[list[Tensor]], inputs: list[Tensor], size: int) -> None:
    x, pieces = only(inputs), only(outputs)
    note_dtype(plan, x, *pieces)
    if is_uneven(pieces):
        plan.method = "alltoallv"
        plan.set(flat_sources([x]) * size, out=flat_targets(plan, pieces))
    else:
        plan.set(movable(x), out=stacked_targets(plan, pieces, x, size))


def allgather_single(plan: Plan, out: Tensor, x: Tensor, size: int) -> None:
    note_dtype(plan, x, out)
    plan.set(movable(x), out=target(plan, out, (size, *x.shape)))


def allgather_column(
    plan: Plan, outputs: list[list[Tensor]], inputs: list[Tensor], index: int, size: int
) -> None:
    """One input of all_gather_coalesced, whose outputs are listed by rank and then by input."""
    if any(len(row) != len(inputs) for row in outputs):
        raise ValueError(f"each list of outputs must have {len(inputs)} tensors, as the inputs do")
    allgather(plan, [[row[index] for row in outputs]], [inputs[index]], size)


def gather(
    plan: Plan, outputs: list[list[Tensor]], inputs: list[Tensor], root: int, size: int
) -> None:
    x = only(inputs)
    note_dtype(plan, x)
    pieces = stacked_targets(plan, only(outputs), x, size) if any(outputs) else None
    plan.set(movable(x), root=root, out=pieces)


def scatter(
    plan: Plan, outputs: list[Tensor], inputs: list[list[Tensor]], root: int, size: int
) -> None:
    out = only(outputs)
    note_dtype(plan, out)
    pieces = stacked_sources(only(inputs), out, size) if any(inputs) else None
    plan.set(pieces, root=root, out=movable(out))


def alltoall(plan: Plan, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    note_dtype(plan, *inputs, *outputs)
    plan.set(flat_sources(inputs), out=flat_targets(plan, outputs))


def alltoall_single(
    plan: Plan, out: Tensor, x: Tensor, out_splits: list[int], splits: list[int], size: int
) -> None:
    note_dtype(plan, x, out)
    counts = _counts(x, splits, size, "input")
    out_counts = _counts(out, out_splits, size, "output")
    # No rank can tell from its own sizes that all are even, and the even call is far quicker.
    if splits or out_splits:
        plan.notes += ("split sizes: give them on all ranks or on none",)
        plan.method = "alltoallv"
        (flat,), (flat_out,) = flat_sources([x]), flat_targets(plan, [out])
        plan.set(flat.detach().split(counts), out=flat_out.detach().split(out_counts))
    else:
        shape = (size, counts[0])
        plan.set(source(x, shape), out=target(plan, out, shape))


def _counts(tensor: Tensor, splits: list[int], size: int, name: str) -> list[int]:
    """The elements for each rank, from the rows for each."""
    if not tensor.dim():
        raise ValueError(f"the {name} is 0-d, but needs a first dimension to split")
    rows = len(tensor)
    if not splits and rows % size:
        raise ValueError(
            f"the {name}'s {rows} rows do not divide among {size} ranks. Give {name}_split_sizes"
        )
    if splits and (len(splits) != size or min(splits) < 0 or sum(splits) != rows):
        raise ValueError(
            f"{name}_split_sizes must be {size} counts, one for each rank, that add up to the "
            f"{name}'s {rows} rows; got {shorten(str(splits))}"
        )
    row = prod(tensor.shape[1:])
    return [count * row for count in splits or [rows // size] * size]


def send(tensors: list[Tensor], dst: int, tag: int) -> Plan:
    return Plan("send", (movable(only(tensors)), dst), {"tag": tag})


def recv(tensors: list[Tensor], src: object, tag: int) -> Plan:
    options = {"tag": tag, "out": movable(only(tensors)), "return_source": True}
    return Plan("recv", (src,), options)
