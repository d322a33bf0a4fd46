"""A trace in Chrome's JSON format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from mpicoll._trace.reader import RankTrace, Trace, TracedGroup
from mpicoll._trace.writer import VERSION


def write_perfetto(trace: Trace, file: TextIO) -> None:
    start = min((call.begin for call in trace.calls), default=0)
    stop = max((call.end or call.begin for call in trace.calls), default=0)
    about = json.dumps({"format": "mpicoll-perfetto", "version": VERSION, "epoch_ns": start})
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {about}, "traceEvents": [')
    track_ids, separator = count(trace.ranks[0].size + 1), "\n"
    for rank in trace.ranks:
        for event in _events(rank, start, stop, track_ids):
            file.write(separator + json.dumps({"pid": rank.rank + 1, **event}))
            separator = ",\n"
    file.write("\n]}\n")


def _events(
    rank: RankTrace, start: int, stop: int, track_ids: Iterator[int]
) -> Iterator[dict[str, Any]]:
    """A rank is a process, and a group a thread; or several, where its calls overlap."""
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank.rank} on {rank.host}"}}
    yield {"ph": "M", "name": "process_sort_index", "args": {"sort_index": rank.rank}}
    busy_until: dict[TracedGroup, dict[int, int]] = {}
    for call in rank.calls:
        tracks = busy_until.setdefault(call.group, {})
        track = next((track for track, end in tracks.items() if end <= call.begin), None)
        if track is None:
            track = next(track_ids)
            yield {
                "ph": "M",
                "tid": track,
                "name": "thread_name",
                "args": {"name": call.group.name},
            }
        tracks[track] = stop + 1 if call.end is None else call.end
        state = " (unfinished)" if call.end is None else " (failed)" if call.error else ""
        details = {"number": call.number, "arguments": call.arguments, "error": call.error}
        yield {
            "ph": "X",
            "tid": track,
            "name": call.name + state,
            "ts": (call.begin - start) / 1000,
            "dur": (tracks[track] - call.begin) / 1000,
            "args": {name: value for name, value in details.items() if value},
        }
