"""A call as a node of torch's graph. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpicoll._arrays.tensors import as_tensor
from mpicoll._calls.autograd.adjoints import Gradients
from mpicoll._calls.autograd.trees import Path, prefixes


@cache
def _seed() -> Tensor:
    return torch.empty(0, device="cpu", requires_grad=True)


def take_place() -> Tensor:
    """Where a call stands in its thread's graph. It also lets a result require grad with no input.

    A backward pass runs the latest node first. A nonblocking call ends at any time and on any
    thread, so its node takes this one's number, and all ranks go back in one order.
    """
    return _seed().clone()


class Collective(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        backward: Callable[[Gradients], Gradients],
        paths: list[Path],
        results: dict[Path, Tensor],
        place: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        context.adjoint, context.result_paths = backward, list(results)
        context.inputs = [
            (path, x.shape, x.dtype, x.device) for path, x in zip(paths, inputs, strict=True)
        ]
        return tuple(results.values())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = context.adjoint(dict(zip(context.result_paths, gradients, strict=True)))
        return None, None, None, None, *(_gradient(found, *x) for x in context.inputs)


def _gradient(
    found: Gradients, path: Path, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A tensor in a list was read as a part of one array, perhaps of a wider dtype."""
    for start in prefixes(path) if shape.numel() else ():
        if (whole := found.get(start)) is not None:
            part = whole[path[len(start) :]]
            return (part if dtype.is_complex else part.real).to(device, dtype)
    return torch.zeros(shape, dtype=dtype, device=device)


def _tensor(result: Any) -> Tensor:
    """A list gives a NumPy array; and the thread that allocated may have been in inference mode."""
    if isinstance(result, (np.ndarray, np.generic)):
        return as_tensor(np.asarray(result))
    tensor = result if isinstance(result, Tensor) else torch.from_dlpack(result)
    return tensor.clone() if tensor.is_inference() else tensor


def attach(
    backward: Callable[[Gradients], Gradients],
    inputs: Mapping[Path, Tensor],
    results: Mapping[Path, Any],
    place: Tensor,
) -> dict[Path, Tensor]:
    """The results, as tensors that depend on the inputs. For any thread."""
    with torch.inference_mode(False), torch.enable_grad():
        tensors = {path: _tensor(result) for path, result in results.items()}
        outputs = Collective.apply(backward, list(inputs), tensors, place, *inputs.values())
    outputs[0].grad_fn._set_sequence_nr(place.grad_fn._sequence_nr())
    return dict(zip(results, outputs, strict=True))
