"""How many cores a process may use, and how many threads BLAS starts on them.

    python cores.py PROGRAM...

runs a rank with its share of its node, where the launching host cannot know that. So this file
imports nothing from mpicoll.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

# OpenBLAS, MKL, BLIS and torch all read it, and prefer a variable of their own.
THREADS_VARIABLE = "OMP_NUM_THREADS"
LOCAL_SIZE_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")

# By a controller in /proc/self/cgroup: the files with the quota and its period. For versions 2, 1.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def _quotas(root: Path) -> Iterator[int]:
    """Containers set these, on any of the groups above this process."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / controller / group
                with suppress(OSError):
                    texts = [(folder / file).read_text() for file in _QUOTA_FILES[controller]]
                    quota, period = " ".join(texts).split()
                    if quota.isdecimal():  # else "max" or -1
                        yield max(int(quota) // int(period), 1)


def within_quota(cores: int, root: Path = Path("/")) -> int:
    with suppress(OSError):
        return min([cores, *_quotas(root)])
    return cores


def share(cores: int, ranks: int) -> int:
    return max(within_quota(cores) // ranks, 1)


def blas_threads(env: Mapping[str, str]) -> int:
    """It counts the CPUs of its affinity, and knows nothing of quotas or of other ranks."""
    names = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", THREADS_VARIABLE)
    values = (env.get(name, "").partition(",")[0] for name in names)
    asked = (int(value) for value in values if value.isdecimal())
    return next(filter(None, asked), len(os.sched_getaffinity(0)))


def main(program: list[str]) -> None:
    own, of_launcher = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
    ranks = next((int(os.environ[n]) for n in LOCAL_SIZE_VARIABLES if n in os.environ), 1)
    if not os.environ.get(THREADS_VARIABLE):
        os.environ[THREADS_VARIABLE] = str(min(share(len(own | of_launcher), ranks), len(own)))
    os.execv(program[0], program)


if __name__ == "__main__":
    main(sys.argv[1:])
