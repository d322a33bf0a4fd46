"""Calls during the capture of a CUDA graph: all ranks capture, and none needs the host."""

from __future__ import annotations

from mpicoll._engine._native import HOST
from mpicoll._engine.inner import Inner, Program
from mpicoll._gpu.work import DeviceWork
from mpicoll.errors import MismatchError, Refusal, name_ranks

# A flag of the signature that only Python reads: this rank's stream is capturing.
CAPTURES = 1 << 14


def flag_of(work: DeviceWork | None) -> int:
    return CAPTURES if work is not None and work.captured_on is not None else 0


def compare(work: DeviceWork | None, met: int, inner: Inner, context: str) -> Program[None]:
    """Once some rank is known to capture. Raises on all unless all do, with GPU arrays only."""
    flags = yield from inner.allgather_objects(flag_of(work))
    if others := [rank for rank, flag in enumerate(flags) if not flag]:
        raise Refusal(
            MismatchError(
                f"{context}: only some ranks are capturing it in a CUDA graph, and not "
                f"{name_ranks(others)}. Capture it with GPU arrays on every rank, or on none. "
                "Nothing was written.",
                others,
            )
        )
    if met & HOST:
        raise Refusal(needs_host("a call with a host array on some rank"))


def needs_host(what: str, remedy: str = "Make the call outside the capture") -> RuntimeError:
    return RuntimeError(
        f"the current stream is capturing a CUDA graph, but {what} needs the host, which a graph "
        f"does not replay. {remedy}"
    )
