"""Draws the benchmark's results."""

from __future__ import annotations

from typing import Any


def plot(rows: list[dict[str, Any]], setting: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row["collective"] for row in rows))
    across = min(len(names), 4)
    down = -(-len(names) // across)
    figure = Figure(figsize=(max(3.6 * across, 5), 3.2 * down), layout="constrained")
    lines = (
        ("mpicoll", "time_us", "o-"),
        (setting["baseline"], "baseline_us", "s-"),
        ("cupyx.distributed", "cupyx_us", "^-"),
        ("gloo", "gloo_us", "v-"),
        ("local", "limit_us", "k:"),
    )
    for index, name in enumerate(names):
        axes = figure.add_subplot(down, across, index + 1)
        own = [row for row in rows if row["collective"] == name]
        sizes = [row["piece_bytes"] for row in own]
        has_sizes = own[0]["algbw"] is not None
        for label, field, style in lines:
            times = [row[field] for row in own]
            if times[0] is None:
                continue
            if has_sizes:
                axes.loglog(sizes, times, style, label=label, markersize=4)
            else:
                axes.bar(label, times[0], label=label)
        axes.set(title=name, xlabel="bytes a rank" * has_sizes, ylabel="µs a call")
        axes.grid(alpha=0.3)
        if index == 0:
            axes.legend()
    figure.suptitle("{ranks} ranks on {nodes} node(s), {transport}, {mpi}".format(**setting))
    figure.savefig(path, dpi=120)
