"""Tells autograd of writes, so that backward() raises if it needs what was overwritten.

tensors.c does the same for the calls that never reach Python.
"""

from __future__ import annotations

import sys
from typing import Any

from mpicoll._arrays.tensors import TORCH
from mpicoll._calls.autograd.trees import leaves
from mpicoll._engine.call import TO_ROOT, Call, Kind


def written_by(call: Call, rank: int) -> list[Any]:
    """The tensors that a valid call changes on this rank."""
    if call.out is None or not (torch := sys.modules.get(TORCH)):
        return []
    kind = call.kind
    if (
        (kind in TO_ROOT and rank != call.root)
        or (kind is Kind.EXSCAN and rank == 0 and call.counts is None)
        or (kind in (Kind.RECV, Kind.SENDRECV) and call.src is None)
    ):
        return []
    is_source = kind in (Kind.BROADCAST, Kind.BROADCAST_MANY) and rank == call.root
    kept = dict(leaves(call.x, torch.Tensor)) if is_source else {}
    return [out for path, out in leaves(call.out, torch.Tensor) if kept.get(path) is not out]


def bump(tensors: list[Any]) -> None:
    """Inference tensors have no version, and torch passes over them."""
    if tensors:
        sys.modules[TORCH].autograd.graph.increment_version(tensors)
