"""HTML tables, for notebooks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape

_MOST_ROWS = 16
_MOST_RUNS = 8


def table(caption: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """All text is escaped. A long table loses its middle."""
    lines = [_row("td", row) for row in rows]
    if len(lines) > _MOST_ROWS:
        kept = _MOST_ROWS // 2
        gap = f'<tr><td colspan="{len(header)}">{len(lines) - 2 * kept} more</td></tr>'
        lines[kept:-kept] = [gap]
    return (
        f'<table><caption style="text-align: left; white-space: nowrap">{escape(caption)}</caption>'
        f"<thead>{_row('th', header)}</thead><tbody>{''.join(lines)}</tbody></table>"
    )


def record(caption: str, fields: Mapping[str, object]) -> str:
    """A table of one row."""
    return table(caption, list(fields), [list(fields.values())])


def in_order(ranks: Iterable[int]) -> str:
    """For example "4-7, 0". It keeps the order, which sets a group's ranks, and stays short."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs[:_MOST_RUNS])
    unnamed = sum(map(len, runs[_MOST_RUNS:]))
    return f"{text} and {unnamed} more" if unnamed else text


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"
