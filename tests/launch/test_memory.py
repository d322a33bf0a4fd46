import math

import pytest

from mpicoll._launch.memory import available_memory

GIB = 1 << 30
MEMINFO = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {50 << 20} kB\nHugePages: 0\n"}


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, math.inf),
        (MEMINFO, 50 * GIB),
        (
            {
                **MEMINFO,
                "proc/self/cgroup": "0::/job_7/step_0/task_3\n",
                "sys/fs/cgroup/job_7/memory.max": f"{8 * GIB}\n",
                # Cached files can be given back, unless they are shared memory.
                "sys/fs/cgroup/job_7/memory.stat": f"anon {GIB}\nfile {7 * GIB}\nshmem {2 * GIB}\n",
                "sys/fs/cgroup/job_7/step_0/task_3/memory.max": "max\n",
                "sys/fs/cgroup/job_7/step_0/task_3/memory.stat": "anon 5\nshmem 0\n",
            },
            5 * GIB,
        ),
        (
            {
                **MEMINFO,
                "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/a:b\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
                "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}\ntotal_shmem 0\n",
            },
            3 * GIB,
        ),
    ],
    ids=["no Linux", "no limit", "Slurm on version 2", "a container on version 1"],
)
def test_the_tightest_limit_counts(tmp_path, files, wanted):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == wanted
