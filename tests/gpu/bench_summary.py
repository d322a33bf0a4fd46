"""Sums up a JSON file of `mpicoll bench --device cuda --compare` for on_hardware.sh.

It says whether the bar is met, and fails only if there was no raw NCCL to compare with.
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

BAR, FROM_BYTES = 0.98, 1 << 20
PEERS = {"raw NCCL": "baseline_us", "cupyx": "cupyx_us", "torch": "torch_us"}


def describe(row):
    times = [f"{name} {row[key]:.1f}" for name, key in PEERS.items() if row[key]]
    cell = f"{row['collective']} of {row['piece_bytes']} B"
    return f"{cell}: mpicoll {row['time_us']:.1f} us, {', '.join(times)}"


def summary(document):
    rows, lead = document["results"], f"bench on {document['setting']['ranks']}:"
    if not all(row["baseline_us"] for row in rows):
        sys.exit(f"{lead} raw NCCL did not run")
    for row in rows:
        if row["collective"] == "allreduce":
            yield f"{lead} {describe(row)}"
    if absent := [name for name, key in PEERS.items() if not any(row[key] for row in rows)]:
        yield f"{lead} did not run: {', '.join(absent)}"
    # Both move the same bytes, so the ratio of times is that of bus bandwidths.
    if large := [row for row in rows if row["piece_bytes"] >= FROM_BYTES]:
        worst = min(large, key=lambda row: row["speedup"])
        mean = geometric_mean(row["speedup"] for row in large)
        verdict = "met" if worst["speedup"] >= BAR else "MISSED"
        yield f"{lead} the bar, {BAR:.0%} of raw NCCL's bus bandwidth from 1 MiB, is {verdict}"
        yield f"{lead} mean {mean:.1%}, least {worst['speedup']:.1%} at {describe(worst)}"


if __name__ == "__main__":
    print(*summary(json.loads(Path(sys.argv[1]).read_text())), sep="\n")
