"""Reads the ranks' trace files, and puts their calls on one clock."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mpicoll._engine.call import Kind
from mpicoll._trace.writer import FORMAT, VERSION
from mpicoll.errors import name_ranks

_MOST_RANKS = 1 << 22
_DAMAGE = ValueError, KeyError, TypeError, RecursionError


class TraceError(Exception):
    """The files cannot be read. Its message has the remedy."""


class TracedGroup(NamedTuple):
    members: tuple[int, ...]
    nth: int
    name: str


@dataclass(slots=True)
class TracedCall:
    rank: int
    group: TracedGroup
    number: int | None
    name: str
    arguments: str
    begin: int  # nanoseconds
    end: int | None = None  # None if the file stops first
    error: str | None = None


@dataclass
class RankTrace:
    path: Path
    rank: int
    size: int
    host: str
    epoch_ns: int
    clock_ns: int
    calls: list[TracedCall] = field(default_factory=list)


@dataclass
class Trace:
    ranks: list[RankTrace]
    notes: list[str]  # what was missing or left out

    @property
    def calls(self) -> Iterator[TracedCall]:
        return (call for rank in self.ranks for call in rank.calls)

    def collectives(self) -> list[list[TracedCall]]:
        """Each collective as the calls of the ranks that entered it."""
        meetings: defaultdict[object, list[TracedCall]] = defaultdict(list)
        for call in self.calls:
            if call.number is not None:
                meetings[call.group[:2], call.number].append(call)
        return list(meetings.values())


def read_trace(folder: Path) -> Trace:
    """The latest run in the folder."""
    if not os.path.isdir(folder):
        raise TraceError(f"{folder} is not a folder. Name the one that MPICOLL_TRACE named")
    notes: list[str] = []
    found = [trace for path in sorted(folder.glob("rank-*.jsonl")) if (trace := _head(path, notes))]
    if not found:
        advice = f"{folder} holds no trace. Run the job with MPICOLL_TRACE={folder} on every rank"
        raise TraceError("\n".join([advice, *notes]))
    latest: dict[int, RankTrace] = {}
    for trace in sorted(found, key=lambda trace: -trace.epoch_ns):
        if trace.rank in latest or any(trace.size != other.size for other in latest.values()):
            break
        latest[trace.rank] = trace
    if earlier := len(found) - len(latest):
        notes.append(f"{earlier} files of earlier runs are left out. Read them in another folder")
    ranks = [latest[rank] for rank in sorted(latest)]
    if missing := set(range(ranks[0].size)) - latest.keys():
        notes.append(f"there is no file from {name_ranks(missing)}")
    for trace in ranks:
        _read_calls(trace, notes)
    whole = Trace(ranks, notes)
    _align_clocks(whole)
    return whole


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


def _whole(value: object, least: int = -(1 << 63), beyond: int = 1 << 63) -> int:
    if type(value) is not int or not least <= value < beyond:
        raise ValueError(value)
    return value


def _head(path: Path, notes: list[str]) -> RankTrace | None:
    try:
        header = json.loads(next(_lines(path))[1])
        if header["format"] != FORMAT:
            raise KeyError("format")
        if _whole(header["version"], 1) != VERSION:
            raise TraceError(
                f"{path} has format version {header['version']}, and this mpicoll reads version "
                f"{VERSION}. Upgrade mpicoll"
            )
        size = _whole(header["size"], 1, _MOST_RANKS + 1)
        rank = _whole(header["rank"], 0, size)
        epoch, clock = _whole(header["epoch_ns"]), _whole(header["clock_ns"])
        return RankTrace(path, rank, size, str(header["host"]), epoch, clock)
    except (StopIteration, *_DAMAGE):
        notes.append(f"{path.name} does not start as a trace does, and is left out")
        return None


def _read_calls(trace: RankTrace, notes: list[str]) -> None:
    groups: dict[int, TracedGroup] = {}
    pending: dict[int, TracedCall] = {}
    damaged, lines = [], _lines(trace.path)
    line_number, _ = next(lines, (0, b""))
    for line_number, line in lines:
        try:
            _read_event(json.loads(line), trace, groups, pending)
        except _DAMAGE:
            damaged.append(line_number)
    if damaged == [line_number]:
        notes.append(f"{trace.path.name} is cut off in its last line")
    elif damaged:
        count = f"{len(damaged)} damaged lines are" if len(damaged) > 1 else "a damaged line is"
        notes.append(f"in {trace.path.name}, {count} left out, from line {damaged[0]}")


def _read_event(
    event: Any, trace: RankTrace, groups: dict[int, TracedGroup], pending: dict[int, TracedCall]
) -> None:
    match event:
        case ["begin", int(key), int(at), int(group), int() | None as number, str(name), str(text)]:
            pending[key] = TracedCall(trace.rank, groups[group], number, name, text, _whole(at))
            trace.calls.append(pending[key])
        case ["end", int(key), int(at), str() | None as error]:
            call = pending[key]
            call.end, call.error = _whole(at, call.begin), error
            del pending[key]
        case ["group", int(key), str(name), list(members), int(nth)]:
            groups[key] = TracedGroup(tuple(_whole(m, 0, trace.size) for m in members), nth, name)
        case _:
            raise ValueError(event)


def _align_clocks(trace: Trace) -> None:
    """No rank ends a collective before all have begun it, which bounds how far two hosts' clocks
    differ. A host that shares none with the first goes by its wall clock."""
    host_of = {rank.rank: rank.host for rank in trace.ranks}
    reference = trace.ranks[0]
    offsets = {r.host: r.epoch_ns - r.clock_ns for r in reversed(trace.ranks)}
    least: dict[str, int] = {}
    most: dict[str, int] = {}
    for calls in trace.collectives() if len(offsets) > 1 else ():
        if calls[0].name == str(Kind.FILL_HALO):  # which waits only for neighbours
            continue
        ended = [(call, call.end) for call in calls if call.end is not None and not call.error]
        for anchor, anchor_end in [e for e in ended if host_of[e[0].rank] == reference.host][:1]:
            for call, end in ended:
                host, low, high = host_of[call.rank], anchor.begin - end, anchor_end - call.begin
                least[host], most[host] = (
                    max(least.get(host, low), low),
                    min(most.get(host, high), high),
                )
    for host in least.keys() - {reference.host}:
        offsets[host] = offsets[reference.host] + (least[host] + most[host]) // 2
    for call in trace.calls:
        offset = offsets[host_of[call.rank]]
        call.begin += offset
        call.end = None if call.end is None else call.end + offset
