"""The order in which this process launches NCCL work, which launch_order.c keeps and explains."""

from __future__ import annotations

import os
from functools import cache
from typing import Protocol

from mpicoll._engine import _native


class Entry(Protocol):
    launch: _native.Launch


def join_if_empty(entry: Entry) -> bool:
    """For a point-to-point transfer. A collective joins as the engine queues it."""
    return entry.launch.join_if_empty()


def leave(entry: Entry | None) -> None:
    if entry is not None:
        entry.launch.leave()


def is_first(entry: Entry | None) -> bool:
    return _native.is_first_to_launch(None if entry is None else entry.launch)


def has_collectives() -> bool:
    return _native.waiting_to_launch()[0] > 0


def is_empty() -> bool:
    return not any(_native.waiting_to_launch())


@cache
def is_shared() -> bool:
    """Whether NCCL orders all libraries' kernels by their launches, which then must not be late."""
    return os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT", "0") not in ("", "0")
