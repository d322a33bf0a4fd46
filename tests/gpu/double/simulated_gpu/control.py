"""What tests use to steer and inspect the double. Also importable as `cupy._double`."""

import contextlib
import threading

from . import devices, ledger, memory, scheduler, streams
from .ledger import Hang
from .nccl import calls as _calls
from .nccl import communicator as _communicator
from .nccl.faults import clear_faults, inject
from .scheduler import entry_point
from .settings import settings

__all__ = [
    "Hang",
    "assert_clean",
    "bytes_behind",
    "clear_faults",
    "configure",
    "configured",
    "contexts",
    "counters",
    "cuda_touched",
    "held_stream",
    "inject",
    "live_communicators",
    "nccl_calls",
    "reset",
    "settings",
    "violations",
]  # fmt: skip


def configure(**changes):
    if fixed := changes.keys() & {"version", "binding", "faults"}:
        raise ValueError(f"{sorted(fixed)} can only be set in the environment")
    for name, value in changes.items():
        setattr(settings, name, value)


@contextlib.contextmanager
def configured(**changes):
    before = {name: getattr(settings, name) for name in changes}
    configure(**changes)
    try:
        yield
    finally:
        configure(**before)


@entry_point
def violations():
    """Each misuse since `reset`, as (kind, message). A group that the caller left open counts."""
    return ledger.violations + _calls.open_groups()


def assert_clean():
    if found := violations():
        raise AssertionError("\n".join(f"{kind}: {message}" for kind, message in found))


def nccl_calls(*names):
    """Each call as (name, comm, arguments, depth, group); `group` numbers the outermost groups."""
    return [call for call in list(ledger.calls) if not names or call.name in names]


@entry_point
def counters():
    return ledger.counters.copy()


@contextlib.contextmanager
def held_stream(handle):
    """Keeps the stream from getting past this point until the block ends."""
    released = threading.Event()
    with scheduler.lock:
        scheduler.enqueue(streams.resolve(handle), "hold", released.is_set)
    try:
        yield
    finally:
        released.set()


def bytes_behind(pointer, length):
    """The storage of device memory, as a CUDA-aware MPI would reach it."""
    allocation = memory.find(pointer)
    return allocation.storage[pointer - allocation.ptr :][:length]


def contexts():
    """The devices on which this process has a context."""
    return set(devices.contexts)


def live_communicators():
    return list(_communicator.live.values())


def cuda_touched():
    """Whether this process has ever called the CUDA runtime or NCCL. `reset` leaves it alone."""
    return ledger.counters["cuda_calls"] > 0


@entry_point
def reset():
    """Forget violations, calls, counts and faults. Peaks start again from what is live."""
    ledger.violations.clear()
    ledger.calls.clear()
    clear_faults()
    before = ledger.counters.copy()
    ledger.counters.clear()
    ledger.counters["cuda_calls"] = before["cuda_calls"]
    for kind in ("device", "pinned"):
        live = before[f"{kind}_live_bytes"]
        ledger.counters.update({f"{kind}_live_bytes": live, f"{kind}_peak_bytes": live})
