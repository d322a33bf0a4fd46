"""The one order in which this process launches NCCL work, across all of its groups.

NCCL kernels wait for their peers, so two ranks that launched in different orders would deadlock. A
collective joins this queue when it is issued, and meets its peers only once it is at the head.
"""

from __future__ import annotations

from threading import Lock

# A dict as an ordered set. The value says whether the entry is a point-to-point transfer.
queue: dict[object, bool] = {}
_lock = Lock()


def join(entry: object) -> None:
    with _lock:
        queue[entry] = False


def join_if_empty(entry: object) -> bool:
    """For a point-to-point transfer."""
    with _lock:
        if queue:
            return False
        queue[entry] = True
        return True


def leave(entry: object) -> None:
    queue.pop(entry, None)


def is_first(entry: object) -> bool:
    return next(iter(queue.copy()), entry) is entry


def has_collectives() -> bool:
    return not all(queue.copy().values())
