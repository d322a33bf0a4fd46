"""The clock of deadlines. It stands while this process is stopped, as by `scontrol suspend`.

A stop shows as a long gap between two readings in which the process used no processor. So a wait
has to read the clock several times a second.
"""

from __future__ import annotations

from bisect import bisect
from time import monotonic, process_time
from typing import NamedTuple

_LONGEST_GAP = 0.25
_MOST_STOPS = 4096  # that are remembered


class _Stop(NamedTuple):
    end: float
    length: float
    total: float  # of all stops so far


# Replaced in one step, as any thread or signal handler may read the clock.
_last = monotonic(), process_time(), 0.0
_stops: list[_Stop] = []


def awake() -> float:
    """Seconds, from an arbitrary start."""
    global _last
    before, used_before, total = _last
    now, used = monotonic(), process_time()
    if (length := now - before - max(_LONGEST_GAP, used - used_before)) > 0:
        total += length
        _stops.append(_Stop(now, length, total))
        del _stops[:-_MOST_STOPS]
    _last = now, used, total
    return now - total


def awake_at(moment: float) -> float:
    """What `awake` would have said at that time of `time.monotonic`, before its last reading."""
    for stop in _stops[(index := bisect(_stops, (moment,))) : index + 1]:
        return moment - stop.total + min(stop.length, stop.end - moment)
    return moment - _last[2]
