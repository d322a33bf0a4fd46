"""How much more memory this process may take before the kernel ends some process for it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By a line's controllers in /proc/self/cgroup: the folder, the file with the limit, and the
# entries of memory.stat that cannot be given back. For versions 2 and 1.
_CGROUPS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
# Not any OSError, since a signal handler's TimeoutError is one.
_HIDDEN = FileNotFoundError, PermissionError


def _numbers(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Slurm and containers set these limits, on any of the groups above this process."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        mount, limit, held = _CGROUPS[controllers]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(*_HIDDEN):
                if (most := (folder / limit).read_text().strip()).isdigit():  # else "max"
                    used = _numbers(folder / "memory.stat")
                    yield int(most) - sum(used.get(entry, 0) for entry in held)


def available_memory(root: Path = Path("/")) -> float:
    """In bytes. Infinite where Linux does not say."""
    rooms: list[float] = [math.inf]
    with suppress(*_HIDDEN, KeyError):
        rooms.append(_numbers(root / "proc/meminfo")["MemAvailable:"] << 10)
    with suppress(*_HIDDEN):
        rooms.extend(_room_in_cgroups(root))
    return max(min(rooms), 0)
