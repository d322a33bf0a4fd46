"""What a trace shows: where the time went, who was waited for, and where the job stopped."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from mpicoll._trace.reader import Trace, TracedCall
from mpicoll.errors import name_ranks

_MOST_ROWS = 10


def summarise(trace: Trace) -> str:
    collectives = trace.collectives()
    sections = [_by_operation(trace), _waited_for(collectives), _unfinished(trace, collectives)]
    return "\n\n".join(filter(None, sections)) or "The ranks made no call."


def _duration(nanoseconds: float) -> str:
    unit, scale = next(u for u in (("s", 1e9), ("ms", 1e6), ("us", 0)) if nanoseconds >= u[1])
    return f"{nanoseconds / (scale or 1e3):.1f} {unit}"


def _table(title: str, head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    cells = [head, *([str(cell) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells]
    return "\n  ".join([title, *lines])


def _by_operation(trace: Trace) -> str:
    times: defaultdict[str, list[int]] = defaultdict(list)
    failed: Counter[str] = Counter()
    for call in trace.calls:
        if call.end is not None:
            times[call.name].append(call.end - call.begin)
            failed[call.name] += call.error is not None
    rows = [
        (name, len(spent), failed[name], *(_duration(f(spent)) for f in (sum, median, max)))
        for name, spent in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]
    head = ("call", "count", "failed", "total", "median", "longest")
    return _table("Time by operation, over all ranks", head, rows)


def _waited_for(collectives: list[list[TracedCall]]) -> str:
    waited: Counter[int] = Counter()
    times_last: Counter[int] = Counter()
    for calls in collectives:
        if len(calls) == len(calls[0].group.members) > 1:
            last = max(calls, key=lambda call: call.begin)
            times_last[last.rank] += 1
            ends = (last.begin if c.end is None else min(c.end, last.begin) for c in calls)
            waited[last.rank] += sum(ends) - sum(call.begin for call in calls)
    total = waited.total() or 1
    rows = [
        (f"rank {rank}", times_last[rank], _duration(spent), f"{spent / total:.0%}")
        for rank, spent in waited.most_common(_MOST_ROWS)
    ]
    head = ("waited for", "times last", "others waited", "share")
    return _table("Who entered collectives last", head, rows)


def _unfinished(trace: Trace, collectives: list[list[TracedCall]]) -> str:
    """The first collective of each group that some rank did not finish, and open messages."""
    with_files, lines, seen = {rank.rank for rank in trace.ranks}, [], set()
    for calls in sorted(collectives, key=lambda calls: calls[0].number or 0):
        first = calls[0]
        inside = [call.rank for call in calls if call.end is None]
        absent = with_files.intersection(first.group.members) - {call.rank for call in calls}
        if (inside or absent) and first.group[:2] not in seen:
            seen.add(first.group[:2])
            facts = [f"{name_ranks(absent)} never entered it"] if absent else []
            facts += [f"{name_ranks(inside)} ended inside it"] if inside else []
            where = f"#{first.number} {first.name} on group {first.group.name!r}"
            lines.append(f"{where}: {'; '.join(facts)}")
    lines += (
        f"{call.name}({call.arguments}) on group {call.group.name!r}: "
        f"rank {call.rank} ended inside it"
        for call in trace.calls
        if call.number is None and call.end is None
    )
    if len(lines) > _MOST_ROWS:
        lines[_MOST_ROWS:] = [f"and {len(lines) - _MOST_ROWS} more"]
    return "\n  ".join(["Unfinished", *lines]) if lines else ""
