"""A torch.distributed operation as a Group call, and the fitting of tensors to that call.

Which call a plan makes depends only on what torch requires to be the same on all ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

# Group calls refuse these. They are only ever moved, as integers of the same width.
CARRIERS = {torch.complex32: torch.int32} | {
    dtype: torch.uint8
    for name, dtype in vars(torch).items()
    if name.startswith(("float8_", "float4_")) and isinstance(dtype, torch.dtype)
}


@dataclass(slots=True)
class Plan:
    """One Group call. A planner fills in its arguments."""

    method: str
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    # What has to agree across ranks, though the call does not show it. It joins the label.
    notes: tuple[str, ...] = ()
    # Run in order once the call has succeeded, each on its result.
    finishers: tuple[Callable[[Any], object], ...] = ()

    def set(self, *arguments: Any, **options: Any) -> None:
        self.arguments, self.options = arguments, options

    def first(self, finisher: Callable[[Any], object]) -> None:
        self.finishers = (finisher, *self.finishers)

    def then(self, finisher: Callable[[Any], object]) -> None:
        self.finishers += (finisher,)


class _BadArgument:
    """Raises when it is read as an array, so that the group tells the other ranks of the error."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __array__(self, *_: object, **__: object) -> None:
        raise self._error


def make(method: str, planner: Callable[..., None], *arguments: Any) -> Plan:
    plan = Plan(method)
    try:
        planner(plan, *arguments)
    except (ValueError, TypeError, RuntimeError, MemoryError) as error:  # torch raises the third
        # These would not get as far as reading it: they look at it only on the root, or as a list.
        reader = {"scatter": "broadcast", "alltoallv": "alltoall", "allreduce_many": "allreduce"}
        return Plan(reader.get(plan.method, plan.method), (_BadArgument(error),))
    return plan


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(
            f"expected one tensor on each rank; got {len(items)}. Make a call for each"
        )
    return items[0]


def movable(tensor: Tensor) -> Tensor:
    carrier = CARRIERS.get(tensor.dtype)
    return tensor if carrier is None else tensor.detach().view(carrier)


def note_dtype(plan: Plan, *tensors: Tensor) -> None:
    """The group compares only the carrier, which several dtypes share."""
    for tensor in tensors:
        if tensor.dtype in CARRIERS:
            if others := {other.dtype for other in tensors} - {tensor.dtype}:
                raise TypeError(
                    f"inputs and outputs must have one dtype; got {tensor.dtype} and {others.pop()}"
                )
            plan.notes += (str(tensor.dtype),)
            return


def _check_count(tensor: Tensor, shape: Sequence[int], name: str) -> None:
    if tensor.numel() != prod(shape):
        raise ValueError(
            f"{name} must have {prod(shape)} elements, as for shape {tuple(shape)}; got shape "
            f"{tuple(tensor.shape)}"
        )


def source(tensor: Tensor, shape: Sequence[int], name: str = "the input") -> Tensor:
    """torch counts elements where Group calls compare shapes."""
    if tensor.shape == shape:
        return movable(tensor)
    _check_count(tensor, shape, name)
    return movable(tensor).detach().reshape(shape)


def target(plan: Plan, tensor: Tensor, shape: Sequence[int], name: str = "the output") -> Tensor:
    """A view of that shape; or, if the strides allow none, a stand-in that is copied back."""
    tensor = movable(tensor)
    if tensor.shape == shape:
        return tensor
    _check_count(tensor, shape, name)
    if tensor.is_contiguous():
        return tensor.detach().view(shape)
    stand_in = tensor.new_empty(shape)
    plan.then(lambda _: tensor.copy_(stand_in.view(tensor.shape)))
    return stand_in


def _check_pieces(pieces: Sequence[Tensor], like: Tensor, size: int, name: str) -> None:
    if len(pieces) != size:
        raise ValueError(f"expected {size} {name}s, one for each rank; got {len(pieces)}")
    for piece in pieces:
        _check_count(piece, like.shape, f"each {name}")
        if piece.dtype != like.dtype or piece.device != like.device:
            raise ValueError(
                f"each {name} must be of {like.dtype} on {like.device}; got {piece.dtype} on "
                f"{piece.device}"
            )


# A GPU sends and receives a list's tensors where they lie. On the host the group would stack them
# anyway, and stacking them here lets the engine read them itself.


def stacked_sources(pieces: Sequence[Tensor], like: Tensor, size: int) -> Any:
    _check_pieces(pieces, like, size, "input")
    sources = [source(piece, like.shape).detach() for piece in pieces]
    return sources if like.is_cuda else torch.stack(sources)


def stacked_targets(plan: Plan, pieces: Sequence[Tensor], like: Tensor, size: int) -> Any:
    _check_pieces(pieces, like, size, "output")
    targets = [target(plan, piece, like.shape) for piece in pieces]
    if like.is_cuda:
        return targets
    plan.first(lambda stack: [out.copy_(row) for out, row in zip(targets, stack, strict=True)])
    return targets[0].new_empty((size, *like.shape))


def flat_sources(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [source(tensor, (tensor.numel(),)) for tensor in tensors]


def flat_targets(plan: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [target(plan, tensor, (tensor.numel(),)) for tensor in tensors]


def is_uneven(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) > 1
