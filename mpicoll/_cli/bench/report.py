"""Shows the benchmark's results: as a table while they come, as JSON, and as a plot."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from statistics import fmean, geometric_mean
from typing import Any

from mpicoll._cli.bench.cases import SETS
from mpicoll._cli.bench.plot import plot

FORMAT, FORMAT_VERSION = "mpicoll-bench", 1

# Heading, unit, width, and how a row's value is written.
_COLUMNS = {
    "size": ("size", "(B)", 12, "d"),
    "count": ("count", "(elements)", 11, "d"),
    "type": ("type", "", 10, "s"),
    "redop": ("redop", "", 5, "s"),
    "root": ("root", "", 4, "d"),
    "time_us": ("time", "(us)", 10, ".2f"),
    "algbw": ("algbw", "(GB/s)", 7, ".2f"),
    "busbw": ("busbw", "(GB/s)", 7, ".2f"),
    "wrong": ("#wrong", "", 6, "d"),
    "limit_us": ("local", "(us)", 10, ".2f"),
}


def _comparison_columns(setting: dict[str, Any]) -> dict[str, tuple[str, str, int, str]]:
    peers = ("cupyx", "torch") if setting["device"] == "cuda" else ()
    gloo = {"gloo_us": ("gloo", "(us)", 10, ".2f")} if "torch" in setting else {}
    return (
        {f"{name}_us": (name, "(us)", 10, ".2f") for name in peers}
        | gloo
        | {
            "baseline_us": (setting["baseline"], "(us)", 10, ".2f"),
            "speedup": ("speed-up", "(x)", 8, ".2f"),
        }
    )


@dataclass(frozen=True)
class Row:
    collective: str
    size: int
    piece_bytes: int
    count: int
    type: str | None
    redop: str | None
    root: int | None
    in_place: bool
    time_us: float
    algbw: float | None
    busbw: float | None
    wrong: int | None
    limit_us: float | None
    baseline_us: float | None
    cupyx_us: float | None
    speedup: float | None
    # Not in all files of version 1.
    gloo_us: float | None = None
    torch_us: float | None = None
    set: str = "fixed"
    baseline_wrong: int | None = None


class Results:
    def __init__(
        self, setting: dict[str, Any], cells: int, options: argparse.Namespace, speaks: bool
    ) -> None:
        self._setting, self._cells, self._options, self._speaks = setting, cells, options, speaks
        self._has_table = speaks and options.json != "-"
        self._on_terminal = self._has_table and options.on_terminal
        self._columns = _COLUMNS | (_comparison_columns(setting) if options.compare else {})
        self._rows: list[Row] = []
        self._print("# " + ", ".join(f"{name} {value}" for name, value in setting.items()))
        self._print("# local: one add or copy that writes as many bytes as the result has")

    def _print(self, line: str) -> None:
        if self._has_table:
            print("\r\x1b[K" * self._on_terminal + line, flush=True)

    def announce(self, collective: str, piece_bytes: int) -> None:
        """The progress indicator: on stderr, unless it can share the table's last line."""
        text = f"[{len(self._rows) + 1}/{self._cells}] {collective}, {piece_bytes} B a rank"
        if self._on_terminal:
            print(text, end="", flush=True)
        elif self._speaks:
            print(text, file=sys.stderr, flush=True)

    def add(self, row: Row) -> None:
        columns = self._columns
        if not self._rows or self._rows[-1].collective != row.collective:
            self._print(f"#\n# {row.collective}{', in place' * row.in_place}")
            for part in (0, 1):
                self._print("#" + " ".join(f"{c[part]:>{c[2]}}" for c in columns.values()).rstrip())
        self._rows.append(row)
        cells = (
            f"{'-' if (value := getattr(row, field)) is None else format(value, style):>{width}}"
            for field, (_, _, width, style) in columns.items()
        )
        self._print(" " + " ".join(cells))

    def finish(self) -> int:
        """The exit status: 1 if any value was wrong."""
        rows, options = self._rows, self._options
        wrong = sum(row.wrong or 0 for row in rows)
        summary, results = _summary(rows), list(map(asdict, rows))
        self._print("#")
        if options.check:
            theirs = sum(row.baseline_wrong or 0 for row in rows)
            blame = f" ({theirs} from {self._setting['baseline']})" if theirs else ""
            self._print(f"# Wrong values      : {wrong} {'FAILED' if wrong else 'OK'}{blame}")
        if bandwidths := [row.busbw or 0 for row in rows if row.set == "fixed"]:
            self._print(f"# Avg bus bandwidth : {fmean(bandwidths):.2f} GB/s")
        for word, part in summary.items():
            self._print(
                f"# Speed-up, {word:8}: geometric mean {part['geometric_mean_speedup']:.2f}, "
                + "least {speedup:.2f} ({collective}, {piece_bytes} B)".format(**part["worst"])
            )
        if self._speaks and options.json:
            document = {"format": FORMAT, "version": FORMAT_VERSION, "setting": self._setting}
            mean = summary.get("fixed", {}).get("geometric_mean_speedup")
            document |= {"results": results, "geometric_mean_speedup": mean, "sets": summary}
            text = json.dumps(document, indent=1)
            if options.json == "-":
                print(text, flush=True)
            else:
                with open(options.json, "w") as file:
                    print(text, file=file)
        if self._speaks and options.plot:
            plot(results, self._setting, options.plot)
        return int(wrong > 0)


def _summary(rows: list[Row]) -> dict[str, dict[str, Any]]:
    """The mean and the worst speed-up of each set that has been compared."""
    summary = {}
    for word in SETS:
        speedups = {row: row.speedup for row in rows if row.set == word and row.speedup}
        if speedups:
            worst = min(speedups, key=speedups.__getitem__)
            summary[word] = {
                "cells": len(speedups),
                "geometric_mean_speedup": geometric_mean(speedups.values()),
                "worst": {f: getattr(worst, f) for f in ("collective", "piece_bytes", "speedup")},
            }
    return summary
