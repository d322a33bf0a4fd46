"""The backward passes of a grid's calls."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from mpicoll._arrays.tensors import TORCH
from mpicoll._calls.grid_layout import Halo
from mpicoll._engine.call import Kind


def scatter(group: Any, root: int, halo: Halo, gradient: Any) -> Any:
    return group._run(Kind.GRID_GATHER, gradient, None, None, root, halo)


def allgather(group: Any, halo: Halo, gradient: Any) -> Any:
    if (total := group.allreduce(gradient)) is None:
        return None
    layout, widths = halo.layout, halo.layout.checked_widths(halo.widths)
    own = total.new_zeros(layout.padded_shape(group.rank, widths) + total.shape[len(widths) :])
    own[layout.interior_of(group.rank, widths)] = total[layout.block_of(group.rank)]
    return own


def bar_gradients(x: Any, context: str) -> None:
    """For a call in place: the gradient of the ghost cells would go to what they held before."""
    torch = sys.modules.get(TORCH)
    if not (torch and isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()):
        return

    def fail(_: object) -> NoReturn:
        raise RuntimeError(
            f"backward() through {context}: it has no gradient. If none is meant to pass, "
            "detach() the input."
        )

    # A write gives a view a new node, with no hooks.
    if (owner := x if x._base is None else x._base).grad_fn is not None:
        owner.register_hook(fail)
